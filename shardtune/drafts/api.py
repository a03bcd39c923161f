"""What draft.py uses of this package. These names stay: see docs/api.md."""

from shardtune.drafts.evaluate import Evaluation
from shardtune.drafts.export import DraftExporter, describe_engines
from shardtune.drafts.objective import DraftLoss
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.plan import DraftFootprint, DraftPlan, build_weightless_draft, require_guesses, start_draft
from shardtune.drafts.rows import list_samples
from shardtune.drafts.target import load_target_format, locate_base, make_target, require_rollback
from shardtune.drafts.teachers.choose import choose_teacher
from shardtune.drafts.teachers.provider import StateProvider
