"""What the training scripts use of the package. These names stay, wherever their code moves: see docs/api.md."""

from shardtune.data.batching.dealing import Step
from shardtune.data.batching.made_samples import deal_samples
from shardtune.data.batching.packing import Batch
from shardtune.data.batching.plan import StepPlan
from shardtune.data.load import ask_password, load_datasets, reads_protected
from shardtune.data.sample import Sample
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import UserError, exit_on_user_error
from shardtune.inference.generations import Generations
from shardtune.inference.prompts import Prompt
from shardtune.inference.sampler import Sampler
from shardtune.model.gradients import accumulate, read_scalars
from shardtune.model.kernels.liger import Liger, record_liger
from shardtune.model.load import choose_attention, choose_auto_class, load_config, load_once
from shardtune.model.lora.adapter import start_adapter
from shardtune.model.lora.load import fit_vocabulary, read_lora_config
from shardtune.model.lora.targets import explain_peft, find_lora_targets
from shardtune.model.memory import plan_memory
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.objective import Objective
from shardtune.model.optimizers import AdamW8bit, Muon
from shardtune.model.parts import fingerprint_weights, has_experts
from shardtune.model.preparing import prepare_to_train
from shardtune.model.rehearsal import prove_fast_path
from shardtune.model.sharding import WeightPlacer
from shardtune.model.token_losses import TokenLosses
from shardtune.options.parse import option, parse_options
from shardtune.options.schedule import follows_metric
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.resume import find_resume
from shardtune.run.checkpoints.save import Checkpoints
from shardtune.run.checkpoints.state import RunState
from shardtune.run.estimate import build_weightless, print_estimate
from shardtune.run.evaluation import evaluate, list_metrics
from shardtune.run.export.exporter import ModelExporter
from shardtune.run.folder import OutputFolder
from shardtune.run.hardware import claim_device, rendezvous
from shardtune.run.log import RunLog
from shardtune.run.start import start_run
from shardtune.world import World, announce
