"""What dpo.py uses of this package. These names stay: see docs/api.md."""

from shardtune.preferences.load import describe_reference, load_pair_format, plan_pair_steps
from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import METRICS, Pairs, average_metrics
from shardtune.preferences.plan import PairPlan, check_rope, measure_pairs, plan_pairs
from shardtune.preferences.reference import Reference
