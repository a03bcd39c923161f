"""What decide.py uses of this package. These names stay: see docs/api.md."""

from shardtune.decisions.batches import GroupPlan
from shardtune.decisions.encode import load_decision_format
from shardtune.decisions.export import ScorerExporter
from shardtune.decisions.metrics import EvalSets
from shardtune.decisions.model import BranchScores, preview_split_groups, read_head, replace_head
from shardtune.decisions.options import DecideOptions
