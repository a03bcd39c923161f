"""What dpo.py uses of this package. These names stay: see docs/api.md."""

from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import METRICS, Pairs, average_metrics, load_pair_format, plan_pairs
from shardtune.preferences.reference import Reference
from shardtune.preferences.reference_model import describe_reference
