"""What dpo.py uses of this package. These names stay: see docs/api.md."""

from shardtune.preferences.load import describe_reference, load_pair_format
from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import METRICS, Pairs, average_metrics, plan_pairs
from shardtune.preferences.reference import Reference
