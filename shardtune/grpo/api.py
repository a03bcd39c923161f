"""What grpo.py uses of this package. These names stay: see docs/api.md."""

from shardtune.grpo.options import GrpoOptions
from shardtune.grpo.plan import PromptPlan, list_prompts
from shardtune.grpo.reference import keep_reference
from shardtune.grpo.rows import load_prompt_format
from shardtune.grpo.scoring import Scorer
