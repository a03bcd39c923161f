"""What the training scripts use of the package. These names stay, wherever their code moves: see docs/api.md."""

from shardtune.data.batching.dealing import Step
from shardtune.data.batching.packing import Batch
from shardtune.data.batching.plan import StepPlan
from shardtune.data.load import ask_password, load_datasets, measure_longest, reads_protected
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import Stopped, UserError, exit_on_user_error
from shardtune.inference.generations import Generations
from shardtune.inference.held_out import spell_chat, spell_comparison
from shardtune.model.fast_path import prove_fast_path
from shardtune.model.footprint import Footprint, MemoryPlan
from shardtune.model.freezing import freeze_weights
from shardtune.model.kernels.liger import Liger, record_liger
from shardtune.model.load import (
    check_loaded,
    choose_attention,
    choose_auto_class,
    explain_loading,
    load_config,
    prepare_to_train,
)
from shardtune.model.lora.adapter import start_adapter
from shardtune.model.lora.load import fit_to_adapter, read_lora_config
from shardtune.model.lora.targets import choose_expert_rank, explain_peft, find_lora_targets, find_whole_modules
from shardtune.model.memory import plan_memory
from shardtune.model.objective import Objective
from shardtune.model.optimizers import AdamW8bit, Muon
from shardtune.model.parts import check_positions, fingerprint_weights, has_experts
from shardtune.model.rehearsal import rehearse
from shardtune.model.sharding import WeightPlacer, accumulate, read_scalars
from shardtune.model.token_losses import TokenLosses
from shardtune.model.vocabulary import fit_vocabulary
from shardtune.options.config_file import spell_command
from shardtune.options.parse import option, parse_options
from shardtune.options.training import TrainingOptions, follows_metric
from shardtune.run.advice import warn_of_settings
from shardtune.run.checkpoints.resume import find_resume
from shardtune.run.checkpoints.save import Checkpoints
from shardtune.run.checkpoints.state import RunState
from shardtune.run.estimate import build_weightless, limit_length, print_estimate
from shardtune.run.evaluation import EarlyStopping, evaluate, list_metrics
from shardtune.run.export.engines import say_how_to_serve
from shardtune.run.export.exporter import ModelExporter
from shardtune.run.folder import OutputFolder
from shardtune.run.hardware import claim_device, rendezvous
from shardtune.run.log import RunLog, profile_steps
from shardtune.run.start import defer_signals, start_run
from shardtune.run.trackers import Tracker
from shardtune.world import World, announce
