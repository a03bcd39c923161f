"""Distil a large model into a small one with FSDP2, fully or with LoRA.

    python distill.py --config distill_demo
    torchrun --nproc-per-node 8 distill.py --model_name_or_path Qwen/Qwen3-0.6B \\
        --teacher_model_name_or_path Qwen/Qwen3-8B --train_dataset chats.jsonl --resume

The repository's docs/distill.md explains the loss and the metrics.
It is sft.py with a teacher in the loss, and shares its functions.
"""

import functools
import math
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import sft
import shardtune.api as st
import shardtune.distillation.api as distillation


def main(argv: Sequence[str] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(distillation.DistillOptions, argv, __doc__)
        if options.estimate:
            count = functools.partial(distillation.DistillFootprint, distillation.find_teacher(options))
            return st.print_estimate(options, sft.build_weightless(options), count)
        with sft.init_distributed() as world, st.start_run(options, world) as folder:
            train(options, world, folder)


def compare_logits(
    options: distillation.DistillOptions, logits: Tensor, teacher_logits: Tensor, targets: Tensor
) -> Tensor:
    """Return the plain loss and the KL divergence of a chunk of n labels, as [n, 2]. Logits are [n, vocabulary]."""
    size = min(logits.size(1), teacher_logits.size(1))  # the two heads may be padded to different sizes
    student, teacher = (F.log_softmax(each[:, :size] / options.temperature, dim=1) for each in (logits, teacher_logits))
    log_p, log_q = (teacher, student) if options.kl_direction == "forward" else (student, teacher)
    kl = (log_p.exp() * (log_p - log_q)).sum(1)
    return torch.stack([F.cross_entropy(logits, targets, reduction="none"), kl], dim=1)


def train(options: distillation.DistillOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    with world.together():
        st.load_config(options)
        teacher_options = distillation.find_teacher(options)
        source = options.tokenizer_path or options.model_name_or_path
        chat_format = st.load_chat_format(source, options, takes_weights=True, revision=options.tokenizer_revision)
        distillation.require_same_vocabulary(chat_format.tokenizer, options, teacher_options)
    count = functools.partial(distillation.DistillFootprint, teacher_options)
    st.limit_length(options, sft.build_weightless, world, count)
    train_set, eval_sets = st.load_datasets(options, chat_format, password, world)
    longest = st.measure_longest(train_set, eval_sets, options.max_length)

    metric_names = st.list_metrics(eval_sets) + [f"eval_{name}_kl_loss" for name in eval_sets]
    resume = st.find_resume(options, (train_set, eval_sets), metric_names, folder, world)
    state, loss_scale = resume.state, resume.state.loss_scale
    plan = st.StepPlan(train_set, state.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    early_stopping = st.EarlyStopping.from_options(state.best, options)
    dtype, eval_steps = options.compute_dtype(world.device), options.count_eval_steps(plan.num_steps)

    # The student, and then the frozen teacher, on the CPU.
    model = sft.load_model(options, world)
    st.check_positions(model, longest)
    resume.require_same("the model", st.fingerprint_weights(model))
    st.fit_to_adapter(model, chat_format.tokenizer, options, world)  # --init_adapter may have another vocabulary
    new_token_ids = st.fit_vocabulary(model, chat_format, world)  # rows for chat tokens that it has never learnt
    liger = sft.apply_liger(model, options, world)
    model, adapter = sft.add_lora(model, options), None
    if options.lora:
        adapter = st.start_adapter(
            model, new_token_ids, chat_format.tokenizer, options, world, resume.read_lora_start()
        )
        resume.require_same("the adapter", adapter.fingerprint())
    st.freeze_weights(model, new_token_ids, options, world)
    exporter = st.ModelExporter(model, adapter, chat_format, options, world)
    st.warn_of_settings(options, plan, world)
    base = sft.load_model(teacher_options.base, world, is_whole=teacher_options.dumps is None)
    st.check_positions(base, longest)
    teacher_liger = sft.apply_liger(base, options, world)
    teacher = distillation.Teacher(base, teacher_liger, teacher_options, (train_set, eval_sets), world)
    resume.require_same("the teacher", teacher.fingerprint)

    footprint = count(model, options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, longest, plan.count_most_tokens(world), world, resume.memory)
    model = distillation.Student(model, teacher, functools.partial(compare_logits, options), liger, dtype, world)
    sft.shard(model, memory, options, world)
    sft.shard(teacher, memory, teacher_options, world)
    packing = st.prove_fast_path(model, options, memory.micro_batch_tokens, world, resume.fast_path)
    st.announce("Checking the teacher.")
    teacher_packing = st.prove_fast_path(teacher, options, memory.micro_batch_tokens, world)
    packing = distillation.join_packings(model, packing, teacher_packing, options, world)
    memory, packing = st.rehearse(model, footprint, memory, packing, options, world)

    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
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
        st.Tracker(sft.init_wandb, options, state, folder, world) as tracker,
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
            sums = torch.zeros(5, device=world.device)
            for batch in st.accumulate(model, step.micro_batches, memory.reshard, world.device):
                token_losses = model.compare(batch)  # [labels, 2], from `compare_logits`
                plain, kl = (token_losses * batch.weights[:, None]).sum(0) / step.num_labels  # counted over all ranks
                # The square of the temperature keeps the KL's gradient about as large at any temperature.
                loss = (1 - options.kl_weight) * plain + options.kl_weight * options.temperature**2 * kl
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, plain, kl, model.balancing_loss, model.token_hits.sum()]).detach()
            dist.all_reduce(sums)
            loss_scale.unscale(model.parameters())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, plain_loss, kl_loss, balancing_loss, hits, grad_norm = st.read_scalars(*sums, norm)

            metrics = {
                "loss": step_loss,
                "plain_loss": plain_loss,
                "kl_loss": kl_loss,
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
        saved = sft.save_model(exporter, checkpoints, state, options, folder, evaluate)
    st.say_how_to_serve(folder, options.save_merged, world)
    st.announce(f"Compare it with the base: {st.spell_comparison(options, folder, bool(eval_sets))}")
    st.announce(f"Saved {saved}. Talk to it: {st.spell_chat(options, folder)}")


if __name__ == "__main__":
    main()
