"""What the training scripts use of the package. These names stay, wherever their code moves: see docs/api.md."""

from shardtune.batching.dealing import Step
from shardtune.batching.packing import Batch
from shardtune.batching.plan import StepPlan
from shardtune.checkpoints.resume import find_resume
from shardtune.checkpoints.save import Checkpoints
from shardtune.checkpoints.state import RunState
from shardtune.cli import option, parse_options
from shardtune.data.load import ask_password, load_datasets, measure_longest, reads_protected
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import Stopped, UserError, exit_on_user_error
from shardtune.estimate import build_weightless, print_estimate
from shardtune.evaluation import EarlyStopping, evaluate, list_metrics
from shardtune.fastpath.choose import prove_fast_path
from shardtune.fastpath.objective import Objective
from shardtune.fastpath.rehearsal import rehearse
from shardtune.fastpath.token_losses import TokenLosses
from shardtune.kernels.liger import Liger, record_liger
from shardtune.lora.adapter import start_adapter
from shardtune.lora.load import fit_to_adapter, read_lora_config
from shardtune.lora.targets import choose_expert_rank, explain_peft, find_lora_targets, find_whole_modules
from shardtune.memory.footprint import Footprint, MemoryPlan
from shardtune.memory.plan import plan_memory
from shardtune.models.freezing import freeze_weights
from shardtune.models.load import (
    check_loaded,
    choose_attention,
    choose_auto_class,
    explain_loading,
    load_config,
    prepare_to_train,
)
from shardtune.models.parts import check_positions, fingerprint_weights, has_experts
from shardtune.models.vocabulary import fit_vocabulary
from shardtune.optim.adam8bit import AdamW8bit
from shardtune.optim.muon import Muon
from shardtune.optim.schedule import follows_metric
from shardtune.options import TrainingOptions
from shardtune.output.engines import say_how_to_serve
from shardtune.output.export import ModelExporter
from shardtune.output.folder import OutputFolder
from shardtune.places import spell_command
from shardtune.run.advice import warn_of_settings
from shardtune.run.length import limit_length
from shardtune.run.start import defer_signals, start_run
from shardtune.serving.generations import Generations
from shardtune.serving.held_out import spell_chat, spell_comparison
from shardtune.sharding.fsdp import accumulate, read_scalars
from shardtune.sharding.weights import WeightPlacer
from shardtune.tracking.log import RunLog
from shardtune.tracking.profile import profile_steps
from shardtune.tracking.tracker import Tracker
from shardtune.world import World, claim_device, rendezvous
