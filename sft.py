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
import time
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


def main(argv: Sequence[str] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(st.TrainingOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, build_weightless(options))
        with init_distributed() as world, st.start_run(options, world) as folder:
            train(options, world, folder)


def init_distributed() -> st.World:
    """Start the process group, under torchrun or alone. Leaving a `with` block on the result destroys it."""
    device, timeout = st.claim_device(), timedelta(minutes=30)
    store, rank, world_size = st.rendezvous(timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # offloaded gradients need gloo too
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)
    return st.World.from_process_group(store, device, timeout)


def load_data(options: st.TrainingOptions, world: st.World, takes_weights: bool = False) -> tuple[Any, Any, Any]:
    """Return the tokenised training set, the evaluation sets by name, and the tokenizer with its chat template."""
    password = st.ask_password(options, world)  # typed on rank 0, and only if a file is encrypted
    with world.together():  # an error on any rank is raised on all
        st.load_config(options)  # a mistyped model fails now, not after tokenising
        path = options.tokenizer_path or options.model_name_or_path
        chat_format = st.load_chat_format(path, options, takes_weights, options.tokenizer_revision)
    st.limit_length(options, build_weightless, world)  # under --max_length auto
    return *st.load_datasets(options, chat_format, password, world), chat_format


def load_model(options: st.TrainingOptions, world: st.World, needs_head: bool = True, is_whole: bool = True) -> Any:
    """Load on the CPU, in the checkpoint's type. The weights are mapped from its files, so a node holds one copy."""
    path = options.model_name_or_path
    with world.together(), st.explain_loading(path, options.revision):
        config = st.load_config(options, needs_head)
        model, report = st.choose_auto_class(config, options.init_adapter).from_pretrained(  # as a rule, a causal LM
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
        unused = st.check_loaded(model, report, path, needs_head, options.load_in_4bit)
    if unused and is_whole:
        st.announce(f"The model has no place for {len(unused)} of the checkpoint's weights, such as {unused[0]}.")
    st.prepare_to_train(model, options.attn_impl, options.compute_dtype(world.device), world)
    return model


def apply_liger(model: Any, options: st.TrainingOptions, world: st.World) -> st.Liger | None:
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
        layers, experts = st.find_lora_targets(model, options.lora_target_modules, options.lora_target_parameters)
        config = LoraConfig(
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=0.0 if st.has_experts(model) else options.lora_dropout,  # `start_adapter` adds theirs
            target_modules=layers,
            target_parameters=experts,
            modules_to_save=st.find_whole_modules(model, options.lora_modules_to_save),
            use_rslora=options.use_rslora,
            use_dora=options.use_dora,
        )
        if (rank := options.lora_expert_r or st.choose_expert_rank(model, options.lora_r)) != options.lora_r:
            config.rank_pattern[r".*\.experts\..*"] = rank
            power = 0.5 if config.use_rslora else 1  # alpha / r**power is the scale, which stays
            config.alpha_pattern[r".*\.experts\..*"] = options.lora_alpha * rank**power / options.lora_r**power
    with st.explain_peft():
        return get_peft_model(model, config).get_base_model()


def build_weightless(options: st.TrainingOptions) -> Any:
    with torch.device("meta"):
        return add_lora(st.build_weightless(options), options)


def shard(model: st.Objective, memory: st.MemoryPlan, options: st.TrainingOptions, world: st.World) -> None:
    """Compile, recompute and shard the decoder layers one by one. The root keeps the embedding and the head."""
    for layer in model.list_layers() if options.compile else ():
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
    for module in [*model.list_layers(), model]:
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offload,
            reshard_after_forward=memory.reshard and module is not model,
            ignored_params=weights.place(module, is_root=module is model),  # and makes the trained ones fp32
        )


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


def init_wandb(options: st.TrainingOptions, state: st.RunState, folder: st.OutputFolder, mode: Any) -> Any:
    import wandb

    return wandb.init(
        project=options.wandb_project or os.environ.get("WANDB_PROJECT") or "shardtune",
        name=options.run_name,
        id=state.run_id,  # a resumed run goes on in the same one
        resume="allow",
        dir=os.environ.get("WANDB_DIR") or folder.path,
        config=state.options | {"global_batch_size": state.global_batch_size},
        allow_val_change=True,
        mode=mode,  # st.Tracker makes it offline without a login or a connection
        # The console stays out of wandb, like everything else that could quote private data.
        settings=wandb.Settings(console="off", silent=True, save_code=False, init_timeout=30, finish_timeout=120),
    )


def train(options: st.TrainingOptions, world: st.World, folder: st.OutputFolder) -> None:
    train_set, eval_sets, chat_format = load_data(options, world, takes_weights=True)  # the loss applies them
    longest = st.measure_longest(train_set, eval_sets, options.max_length)

    # Where the run stands. The rows of each step do not depend on the hardware, so it resumes on any number of ranks.
    resume = st.find_resume(options, (train_set, eval_sets), st.list_metrics(eval_sets), folder, world)
    state, loss_scale = resume.state, resume.state.loss_scale  # the scale is 1, except in fp16
    plan = st.StepPlan(train_set, state.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    early_stopping = st.EarlyStopping.from_options(state.best, options)
    dtype, eval_steps = options.compute_dtype(world.device), options.count_eval_steps(plan.num_steps)

    # The model, on the CPU.
    model = load_model(options, world)
    st.check_positions(model, longest)
    resume.require_same("the model", st.fingerprint_weights(model))
    st.fit_to_adapter(model, chat_format.tokenizer, options, world)  # --init_adapter may have another vocabulary
    new_token_ids = st.fit_vocabulary(model, chat_format, world)  # rows for chat tokens that it has never learnt
    liger = apply_liger(model, options, world)
    model, adapter = add_lora(model, options), None
    if options.lora:
        adapter = st.start_adapter(
            model, new_token_ids, chat_format.tokenizer, options, world, resume.read_lora_start()
        )
        resume.require_same("the adapter", adapter.fingerprint())
    # This is the place to freeze weights.
    st.freeze_weights(model, new_token_ids, options, world)
    exporter = st.ModelExporter(model, adapter, chat_format, options, world)
    st.warn_of_settings(options, plan, world)

    # Wherever an option says auto, the memory plan takes the fastest setting that fits.
    footprint = st.Footprint(model, options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, longest, plan.count_most_tokens(world), world, resume.memory)
    model = st.TokenLosses(model, liger, dtype, world)  # from here on, model(batch) is -log p of each label
    shard(model, memory, options, world)
    # Shared prefixes and fused kernels are switched on only if they give the plain forward's losses and gradients.
    packing = st.prove_fast_path(model, options, memory.micro_batch_tokens, world, resume.fast_path)
    # The fullest micro-batch may come hours in, so one like it runs now. If that does not fit, the plan shrinks.
    memory, packing = st.rehearse(model, footprint, memory, packing, options, world)

    optimizer = build_optimizer(model, options)
    scheduler = build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(exporter, [optimizer], [scheduler], options, folder, world)
    checkpoints.require_room(plan, state)
    if resume.checkpoint:
        checkpoints.load(resume.checkpoint)
        if options.dry_run:
            return st.announce(f"All is ready to resume from {resume.checkpoint.path}. Nothing was written.")
    resume.begin(folder, memory, model.fast_path, dtype=dtype, save_dtype=exporter.dtype, eval_steps=eval_steps)
    st.announce(plan.describe())
    generations = st.Generations(eval_sets, chat_format, options, folder, world)  # for --eval_generations
    evaluate = functools.partial(st.evaluate, model, eval_sets, packing, options.max_eval_samples, world)

    with (
        st.defer_signals() as signals,
        st.Tracker(init_wandb, options, state, folder, world) as tracker,
        st.RunLog(state, plan.num_steps, footprint, options, folder, world) as log,
        checkpoints,
    ):
        if options.eval_on_start and state.step == 0:
            tracker.log(log.write(0, evaluate()))
            generations.write(model, packing, 0, tracker)
        is_done = options.dry_run or early_stopping.should_stop
        steps = () if is_done else plan.steps(state.step, state.stream, packing, world)
        for step in st.profile_steps(steps, options.profile_step, options.memory_snapshot_step, folder.path, world):
            started = time.perf_counter()
            torch.manual_seed(step.seed)  # the same dropout after any resume
            sums = torch.zeros(3, device=world.device)
            for batch in st.accumulate(model, step.micro_batches, memory.reshard, world.device):
                token_losses = model(batch)  # [labels], as are batch.labels, .label_samples and .label_rows
                loss = (token_losses * batch.weights).sum() / step.num_labels  # counted over all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, model.balancing_loss, model.token_hits.sum()]).detach()
            dist.all_reduce(sums)
            loss_scale.unscale(model.parameters())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, balancing_loss, hits, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync

            metrics = {
                "loss": step_loss,
                "token_accuracy": hits / step.num_labels,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "total_grad_norm": grad_norm,
            }
            metrics |= {"balancing_loss": balancing_loss} if model.balancing_weight else {}
            metrics |= {"loss_scale": loss_scale.value} if loss_scale.is_dynamic else {}
            if loss_scale.accepts(step_loss, grad_norm, step.number, options.max_skipped_steps, world):  # if finite
                optimizer.step()
            if not st.follows_metric(scheduler):
                scheduler.step()
            model.zero_grad()
            state.advance(step)
            metrics |= log.measure(step, time.perf_counter() - started)

            should_evaluate = eval_sets and options.evaluates_after(step, eval_steps)
            if should_evaluate:
                metrics |= evaluate()
                generations.write(model, packing, step.number, tracker)
                cost = early_stopping.update(metrics, step.number)
                if st.follows_metric(scheduler):
                    scheduler.step(cost)
            is_last = step.is_last or early_stopping.should_stop
            if step.number % options.logging_steps == 0 or should_evaluate or is_last:
                tracker.log(log.write(step.number, metrics))  # to metrics.jsonl, and to wandb
            log.show_progress(step.number, step_loss)
            if options.save_epochs and step.finished_epoch:
                exporter.save_pretrained(folder.path / f"epoch_{step.finished_epoch}", exporter.full_state_dict())
            should_save, stop_signal = world.agree(checkpoints.is_due(state, is_last), signals.received)
            if should_save or stop_signal:
                path = checkpoints.save(state)
            if is_last:
                break
            if stop_signal:
                raise st.Stopped(stop_signal, path, options.describe_resuming())
        plan.report_stream(world)
        if options.timed_steps:
            return
        saved = save_model(exporter, checkpoints, state, options, folder, evaluate)
    st.say_how_to_serve(folder, options.save_merged, world)
    st.announce(f"Compare it with the base: {st.spell_comparison(options, folder, bool(eval_sets))}")
    st.announce(f"Saved {saved}. Talk to it: {st.spell_chat(options, folder)}")


def save_model(
    exporter: Any,
    checkpoints: st.Checkpoints,
    state: st.RunState,
    options: st.TrainingOptions,
    folder: st.OutputFolder,
    evaluate: Callable[[], dict[str, float]] | None = None,
) -> str:
    """Export the result, and return where it is."""
    checkpoints.finish()  # waits for the last one, and frees the optimizers' state
    if options.keep_best:
        checkpoints.load_best(state)
    state_dict = exporter.full_state_dict()  # on rank 0's CPU; under LoRA, only the adapter
    exporter.save_pretrained(folder.final, state_dict)  # in transformers' or peft's format, with the tokenizer
    if not options.save_merged:
        return str(folder.final)
    folder.report(
        merged=exporter.save_merged(folder.final, folder.path / "merged", evaluate if state.best.step else None)
    )
    return f"{folder.final} and {folder.path / 'merged'}"


if __name__ == "__main__":
    main()
