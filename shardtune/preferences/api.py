"""What dpo.py uses of this package. These names stay: see docs/api.md."""

from shardtune.preferences.load import describe_reference, load_pair_format, plan_pair_steps
from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import METRICS, PairPlan, Pairs, average_metrics, check_rope, measure_pairs, plan_pairs
from shardtune.preferences.reference import Reference
