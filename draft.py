"""Train a draft model for speculative decoding, with FSDP2, against a frozen target.

    python draft.py --config eagle3 --model_name_or_path TARGET --train_dataset own.jsonl
    torchrun --nproc-per-node 8 draft.py --method dflash --model_name_or_path TARGET --train_dataset own.jsonl --resume

The repository's docs/drafts.md explains the methods, and which engines serve them.
It shares the functions of sft.py.
"""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import sft
import shardtune.api as st
import shardtune.drafts.api as drafts


def main(argv: Sequence[str] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(drafts.DraftOptions, argv, __doc__)
        if options.estimate:
            draft = build_weightless(options)
            return st.print_estimate(
                options, draft, drafts.DraftFootprint, functools.partial(drafts.plan_draft_steps, draft)
            )
        with sft.init_distributed() as world, st.start_run(options, world) as folder:
            train(options, world, folder)


def build_weightless(options: drafts.DraftOptions) -> Any:
    draft = drafts.build_weightless_draft(options)
    with torch.device("meta"):
        sft.add_lora(draft.target.model, options)
    return draft


def train(options: drafts.DraftOptions, world: st.World, folder: st.OutputFolder) -> None:
    # The teacher is the target itself, unless a `provider` has its hidden states from a dump or another process.
    st.announce(drafts.describe_engines(options))
    password = st.ask_password(options, world)
    st.limit_length(options, build_weightless, world, drafts.DraftFootprint)
    with world.together():
        st.load_config(drafts.locate_base(options))
        provider, chat_format = drafts.choose_teacher(options, drafts.load_target_format(options), password, world)
    with provider or contextlib.nullcontext():
        train_with(provider, chat_format, password, options, world, folder)


def train_with(
    provider: drafts.StateProvider | None,
    chat_format: Any,
    password: str | None,
    options: drafts.DraftOptions,
    world: st.World,
    folder: st.OutputFolder,
) -> None:
    train_set, eval_sets = st.load_datasets(options, chat_format, password, world)
    longest = st.measure_longest(train_set, eval_sets, options.max_length)
    evaluation = drafts.Evaluation(eval_sets, train_set, chat_format.stop_token_ids, provider is None, options, world)
    if provider:
        for name, rows in {"--train_dataset": train_set, **eval_sets}.items():
            provider.check_samples(drafts.list_samples(rows), name)

    resume = st.find_resume(options, (train_set, eval_sets), evaluation.list_metrics(), folder, world)
    state, loss_scale = resume.state, resume.state.loss_scale
    plan = st.StepPlan(train_set, state.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    early_stopping = st.EarlyStopping.from_options(state.best, options)
    dtype, eval_steps = options.compute_dtype(world.device), options.count_eval_steps(plan.num_steps)

    # The frozen target and the draft, on the CPU. LoRA on the target is for co-training, or is itself the draft.
    base = sft.load_model(drafts.locate_base(options, has_layers=provider is None), world, is_whole=provider is None)
    with world.together():
        target = drafts.make_target(base, options, chat_format.tokenizer)
        torch.manual_seed(options.seed)  # however the target was loaded
        draft = options.method_class.build(options, target)
        lookahead = draft.choose_lookahead(options.lookahead)
        drafts.require_guesses(draft, train_set)
        for each in (target.model, *draft.list_models()):
            st.check_positions(each, longest)
            if evaluation.prompts:
                drafts.require_rollback(each)
    resume.require_same("the model", target.fingerprint(world) + st.fingerprint_weights(draft))
    if provider:
        with world.together():
            provider.connect(target, draft.taps)
    if resume.checkpoint:
        draft.restore_constants(resume.read_constants())  # a reduced vocabulary is never chosen again
    elif not options.draft_model_path:
        samples = functools.partial(drafts.list_samples, train_set)
        if note := draft.start_from(
            drafts.Census(samples, chat_format.template_token_ids, st.reads_protected(options))
        ):
            st.announce(note)
    liger, adapter = sft.apply_liger(target.model, options, world), None
    if options.lora:
        adapter = st.start_adapter(sft.add_lora(target.model, options), [], chat_format.tokenizer, options, world)
        resume.require_same("the adapter", adapter.fingerprint())
    st.warn_of_settings(options, plan, world)

    # FSDP shards each of the target's layers. The draft goes with the root.
    model = drafts.DraftLoss(draft, provider, liger, dtype, world)
    exporter = drafts.DraftExporter(model, adapter, chat_format, options, world)
    footprint = drafts.DraftFootprint(draft, options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, longest, plan.count_most_tokens(world), world, resume.memory)
    sft.shard(model, memory, options, world)
    packing = st.prove_fast_path(model, options, memory.micro_batch_tokens, world, resume.fast_path)
    memory, packing = st.rehearse(model, footprint, memory, packing, options, world)

    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(exporter, [optimizer], [scheduler], options, folder, world)
    checkpoints.require_room(plan, state)
    if resume.checkpoint:
        checkpoints.load(resume.checkpoint)
        if options.dry_run:
            return st.announce(f"All is ready to resume from {resume.checkpoint.path}. Nothing was written.")
    else:
        model.calibrate(list(drafts.list_samples(train_set, 4)))
    resume.begin(folder, memory, model.fast_path, dtype=dtype, save_dtype=exporter.dtype, eval_steps=eval_steps)
    plan = drafts.DraftPlan(**vars(plan), draft=draft, provider=provider)
    st.announce(plan.describe())

    with (
        st.defer_signals() as signals,
        st.Tracker(sft.init_wandb, options, state, folder, world) as tracker,
        st.RunLog(state, plan.num_steps, footprint, options, folder, world) as log,
        checkpoints,
    ):
        if options.eval_on_start and state.step == 0:
            decoded = evaluation.decode(model, lookahead) if evaluation.prompts else {}
            tracker.log(log.write(0, evaluation.evaluate(model, packing, lookahead) | decoded))
        is_done = options.dry_run or early_stopping.should_stop
        steps = () if is_done else plan.steps(state.step, state.stream, packing, world)
        for step in st.profile_steps(steps, options.profile_step, options.memory_snapshot_step, folder.path, world):
            started = time.perf_counter()
            torch.manual_seed(step.seed)  # the same dropout after any resume
            assert isinstance(step, drafts.DraftStep)
            sums = torch.zeros(model.num_sums, device=world.device)
            for batch in st.accumulate(model, step.micro_batches, memory.reshard, world.device):
                losses = model(batch)  # the mix of --losses, summed over the draft's guesses
                (losses.total / step.denominator * loss_scale.value * world.size).backward()  # FSDP averages over ranks
                sums += losses.sums
            dist.all_reduce(sums)
            loss_scale.unscale(model.parameters())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            *totals, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync
            step_loss = totals[0] / step.denominator

            metrics = {
                "loss": step_loss,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "total_grad_norm": grad_norm,
            }
            metrics |= model.describe(totals, lookahead)
            metrics |= {"loss_scale": loss_scale.value} if loss_scale.is_dynamic else {}
            if loss_scale.accepts(step_loss, grad_norm, step.number, options.max_skipped_steps, world):  # if finite
                optimizer.step()
            if not st.follows_metric(scheduler):
                scheduler.step()
            model.zero_grad()
            state.advance(step)
            metrics |= log.measure(step, time.perf_counter() - started)

            is_eval_step = options.evaluates_after(step, eval_steps)
            should_decode = not options.timed_steps and evaluation.decodes_after(
                step.number, is_eval_step, step.is_last
            )
            should_evaluate = eval_sets and is_eval_step
            if should_decode:
                metrics |= evaluation.decode(model, lookahead)
            if should_evaluate:
                metrics |= evaluation.evaluate(model, packing, lookahead)
                cost = early_stopping.update(metrics, step.number)
                if st.follows_metric(scheduler):
                    scheduler.step(cost)
            is_last = step.is_last or early_stopping.should_stop
            if step.number % options.logging_steps == 0 or should_decode or should_evaluate or is_last:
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
        sft.save_model(exporter, checkpoints, state, options, folder)
        served = exporter.save_target(folder.final, folder.path / "merged")
    st.announce(drafts.describe_serving(folder.final, served, lookahead, draft, options))


if __name__ == "__main__":
    main()
