"""Fine-tune a causal language model with FSDP2, fully or with LoRA.

    python sft.py --config demo
    torchrun --nproc-per-node 8 sft.py --model_name_or_path Qwen/Qwen3-8B --train_dataset chats.jsonl --resume

Copy this file and edit it. Its functions stand in the order in which they run, and `st` is the shardtune package.
The repository's docs/recipes.md has tested edits, and docs/options.md explains the options.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import get_scheduler

import shardtune.api as st


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(st.TrainingOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, build_weightless, load_data)
        # The options are frozen. `start_run` gives a copy with the commits, the length and a resumed run's values.
        with init_distributed() as world, st.start_run(options, build_weightless, world) as (options, folder):
            train(options, world, folder)


def init_distributed() -> st.World:
    """Start the process group, under torchrun or alone. Leaving a `with` block on the result destroys it."""
    device, timeout = st.claim_device(), timedelta(minutes=30)
    store, rank, world_size = st.rendezvous(timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # offloaded gradients need gloo too
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)
    return st.World.from_process_group(store, device, timeout)


def load_data(options: st.TrainingOptions, password: str | None, world: st.World) -> tuple[Any, Any, Any]:
    """Return the plan of the training steps, the evaluation sets by name, and the tokenizer with its chat template."""
    with world.together():  # an error on any rank is raised on all
        path = options.tokenizer_path or options.model_name_or_path
        chat_format = st.load_chat_format(path, options, takes_weights=True, revision=options.tokenizer_revision)
    train_set, eval_sets = st.load_datasets(options, chat_format, password, world)
    # The rows of each step do not depend on the hardware, so a run resumes on any number of ranks.
    plan = st.StepPlan(train_set, options.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    return plan, eval_sets, chat_format


def load_model(options: st.TrainingOptions, world: st.World, needs_head: bool = True, is_whole: bool = True) -> Any:
    """Load on the CPU, in the checkpoint's type. The weights are mapped from its files, so a node holds one copy."""
    with st.load_once(options, world) as path:  # a node's first rank goes first, and shares what it had to convert
        config = st.load_config(options, needs_head)
        auto_class = st.choose_auto_class(config, options.init_adapter, options.has_images)  # as a rule, a causal LM
        model, report = auto_class.from_pretrained(
            path,
            revision=options.revision,  # by now a commit, which a resumed run takes again
            config=config,
            attn_implementation=st.choose_attention(config, options.attn_impl),
            trust_remote_code=options.trust_remote_code,
            use_kernels=False,  # or each train() and eval() fetches kernels from the Hub, in place of Liger's
            device_map="cpu",  # or a quantised checkpoint goes straight to the GPU
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the next line can name them
        )
        return st.prepare_to_train(model, report, options, world.device, needs_head, is_whole)


def apply_liger(model: Any, options: st.TrainingOptions, world: st.World) -> Any:
    """Put Liger's norms, MLPs and RoPE into the model. The result lets the self-check take them out again."""
    if not options.wants_liger(world.device):
        return None
    with st.record_liger(model, options.liger == "on", world) as liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        # Its experts would tune their tiles on the self-check's few tokens, and wait for the GPU in every layer.
        skipped = {"swiglu": False} if st.has_experts(model) else {}
        _apply_liger_kernel_to_instance(model, cross_entropy=False, fused_linear_cross_entropy=False, **skipped)
    return liger


def add_lora(model: Any, options: st.TrainingOptions) -> Any:
    """Under --lora, let peft adapt the model in place and freeze the rest of it."""
    if not options.lora:
        return model
    if options.init_adapter:
        config = st.read_lora_config(options)
    else:
        targets = st.find_lora_targets(model, options)
        config = LoraConfig(
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=0.0 if st.has_experts(model) else options.lora_dropout,  # `start_adapter` adds theirs
            target_modules=targets.layers,
            target_parameters=targets.experts,
            modules_to_save=targets.whole_modules,
            use_rslora=options.use_rslora,
            use_dora=options.use_dora,
        )
        if (rank := targets.expert_rank) != options.lora_r:
            config.rank_pattern[r".*\.experts\..*"] = rank
            power = 0.5 if config.use_rslora else 1  # alpha / r**power is the scale, which stays
            config.alpha_pattern[r".*\.experts\..*"] = options.lora_alpha * rank**power / options.lora_r**power
    with st.explain_peft():
        return get_peft_model(model, config).get_base_model()


def adapt(
    model: Any, new_token_ids: list[int], tokenizer: Any, lora_start: Any, options: st.TrainingOptions, world: st.World
) -> tuple[Any, Any]:
    """Choose the model's kernels and the weights that train. Return its adapter and Liger's changes, if it has them."""
    liger = apply_liger(model, options, world)
    add_lora(model, options)
    adapter = st.start_adapter(model, new_token_ids, tokenizer, options, world, lora_start)  # and freezes by options
    # This is the place to freeze weights.
    return adapter, liger


def build_weightless(options: st.TrainingOptions) -> Any:
    with torch.device("meta"):
        return add_lora(st.build_weightless(options), options)


def shard(model: Any, memory: Any, options: st.TrainingOptions, world: st.World) -> None:
    """Compile, recompute and shard the decoder layers one by one. The root keeps the embedding and the head."""
    if options.compile:
        for layer in model.list_layers():
            layer.forward = torch.compile(layer.forward, dynamic=True)
    names = {module: name for name, module in model.named_modules()}
    for layer, recompute in model.plan_recomputing(memory, options.activation_checkpointing == "auto").items():
        model.set_submodule(names[layer], checkpoint_wrapper(layer, checkpoint_fn=recompute))

    dtype, (mesh_shape, mesh_names) = options.compute_dtype(world.device), memory.choose_mesh(world.size)
    mesh = dist.init_device_mesh(world.device.type, mesh_shape, mesh_dim_names=mesh_names)
    for group in mesh.get_all_groups():
        group.set_timeout(world.timeout)  # new groups do not inherit it
    # Inputs are not cast: some models hand their layers fp32 rotary tables on purpose.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if memory.cpu_offload else OffloadPolicy()
    weights = st.WeightPlacer(model.model, dtype, memory.reshard, options.load_in_4bit, world)
    for module in weights.list_groups(model):  # each layer, unless little is gathered, and then the root
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offload,
            reshard_after_forward=memory.reshard and module is not model,
            ignored_params=weights.place(module, is_root=module is model),  # and makes the trained ones fp32
        )


def shard_and_check(
    model: Any, plan: Any, eval_sets: Any, resume: Any, options: st.TrainingOptions, world: st.World
) -> Any:
    """Shard the model, and return how its micro-batches are packed."""
    # Wherever an option says auto, the memory plan takes the fastest setting that fits.
    memory = st.plan_memory(model, plan, eval_sets, options, world, resume.memory)
    shard(model, memory, options, world)
    # Shared prefixes and fused kernels are switched on only if they give the plain forward's losses and gradients.
    # Then the fullest micro-batch runs once, and the plan shrinks if that does not fit.
    return st.prove_fast_path(model, options, world, resume.fast_path)


def build_optimizer(model: Any, options: st.TrainingOptions) -> torch.optim.Optimizer:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices = {name for name, weight in weights.items() if weight.ndim > 1 and not re.search("(?i)norm|bias$", name)}
    groups: list[dict[str, Any]] = [
        {"params": [weights[name] for name in weights if name in matrices], "weight_decay": options.weight_decay},
        {"params": [weights[name] for name in weights if name not in matrices], "weight_decay": 0.0},
    ]
    groups, betas = [group for group in groups if group["params"]], (options.adam_beta1, options.adam_beta2)
    if options.optim == "adamw_8bit":
        return st.AdamW8bit(groups, lr=options.learning_rate, betas=betas)
    if options.optim == "muon":  # torch's Muon for the layers' matrices, and AdamW for the rest
        return st.Muon(groups, model.list_trained_layers(), lr=options.learning_rate, betas=betas)
    return torch.optim.AdamW(groups, lr=options.learning_rate, betas=betas, fused=True)


def build_scheduler(optimizer: torch.optim.Optimizer, options: st.TrainingOptions, num_steps: int) -> Any:
    """The schedule scales each group's own learning rate."""
    return get_scheduler(options.lr_scheduler_type, optimizer, **options.describe_schedule(num_steps))


def init_wandb(options: st.TrainingOptions, state: Any, folder: Any, mode: Any) -> Any:
    import wandb

    return wandb.init(
        project=options.wandb_project or os.environ.get("WANDB_PROJECT") or "shardtune",
        name=options.run_name,
        id=state.run_id,  # a resumed run goes on in the same one
        resume="allow",
        dir=os.environ.get("WANDB_DIR") or folder.path,
        config=state.options,
        allow_val_change=True,
        mode=mode,  # it is offline without a login or a connection
        # The console stays out of wandb, like everything else that could quote private data.
        settings=wandb.Settings(console="off", silent=True, save_code=False, init_timeout=30, finish_timeout=120),
    )


def train(options: st.TrainingOptions, world: st.World, folder: Any) -> None:
    password = st.ask_password(options, world)  # typed on rank 0, and only if a file is encrypted
    plan, eval_sets, chat_format = load_data(options, password, world)
    options = options.replace(has_images=plan.has_images(eval_sets))  # the model then loads with its vision tower
    resume = st.find_resume(options, plan, eval_sets, folder, world)  # where the run stands
    loss_scale = resume.state.loss_scale  # 1, except in fp16

    language_model = load_model(options, world)
    resume.require_same_model(language_model)
    new_token_ids = st.fit_vocabulary(language_model, chat_format, options, world)  # chat tokens that it never learnt
    lora_start = resume.read_lora_start()
    adapter, liger = adapt(language_model, new_token_ids, chat_format.tokenizer, lora_start, options, world)
    exporter = st.ModelExporter(language_model, adapter, chat_format, options, world)

    model = st.TokenLosses(language_model, liger, options.compute_dtype(world.device), world)
    packing = shard_and_check(model, plan, eval_sets, resume, options, world)
    optimizer = build_optimizer(model, options)
    scheduler = build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume)  # loads the one to resume from
    generations = st.Generations(model, eval_sets, chat_format, packing, password, options, folder)

    with st.RunLog(init_wandb, model, plan, checkpoints.state, options, folder, generations) as log, checkpoints:
        if log.should_evaluate_first:
            log.write_evaluation(st.evaluate(model, eval_sets, packing, options.max_eval_samples, world))
        for step in log.take_steps(packing):
            sums = torch.zeros(3, device=world.device)
            for batch in st.accumulate(model, step, loss_scale):
                token_losses = model(batch)  # [labels], as are batch.labels, .label_samples and .label_rows
                loss = (token_losses * batch.weights).sum() / step.num_labels  # counted over all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, model.balancing_loss, model.token_hits.sum()]).detach()
                log.add_losses(batch, token_losses)  # by source, if --train_dataset mixes several
            dist.all_reduce(sums)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, balancing_loss, hits, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync

            metrics = {
                "loss": step_loss,
                "token_accuracy": hits / step.num_labels,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "total_grad_norm": grad_norm,
            }
            if model.balancing_weight:
                metrics["balancing_loss"] = balancing_loss
            if loss_scale.accepts(step_loss, grad_norm, step, options.max_skipped_steps):  # if they are finite
                optimizer.step()
            if not st.follows_metric(scheduler):  # one that does is stepped after each evaluation
                scheduler.step()
            model.zero_grad()

            if log.should_evaluate(step):
                metrics |= st.evaluate(model, eval_sets, packing, options.max_eval_samples, world)
            log.write(step, metrics)  # to metrics.jsonl, and to wandb
            checkpoints.save_if_due(step, metrics, log.stop_signal)  # and ends the run on a signal
        evaluate = functools.partial(st.evaluate, model, eval_sets, packing, options.max_eval_samples, world)
        save_model(exporter, checkpoints, evaluate, options, folder)
    share_model(exporter, options, folder)


def save_model(
    exporter: Any, checkpoints: st.Checkpoints, evaluate: Callable[[], Any], options: st.TrainingOptions, folder: Any
) -> None:
    if options.timed_steps:
        return
    state_dict = checkpoints.full_state_dict(evaluate)  # on rank 0's CPU; under --keep_best, the best step's
    exporter.save_pretrained(folder.final, state_dict)  # in transformers' or peft's format, with the tokenizer
    if exporter.writes_merged:
        exporter.save_merged(folder, evaluate)


def share_model(exporter: Any, options: st.TrainingOptions, folder: Any) -> None:
    """Say how to use the result, and upload it. It has its model card once the log is closed."""
    exporter.say_how_to_use(folder)
    if options.push_to_hub:
        exporter.push_to_hub(folder)


if __name__ == "__main__":
    main()
