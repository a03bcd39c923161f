"""Train a scorer that picks one of several options, with FSDP2, fully or with LoRA.

    python decide.py --config decide_demo
    torchrun --nproc-per-node 8 decide.py --model_name_or_path Qwen/Qwen3-8B --train_dataset decisions.jsonl --resume

The repository's docs/decisions.md explains the rows and the metrics.
It is sft.py with another head and loss, and shares its functions.
"""

import math
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F

import sft
import shardtune.api as st
import shardtune.decisions.api as decisions


def main(argv: Sequence[str] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(decisions.DecideOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, build_weightless(options), read_data=decisions.plan_group_steps)
        with sft.init_distributed() as world, st.start_run(options, world) as folder:
            train(options, world, folder)


def build_weightless(options: decisions.DecideOptions) -> torch.nn.Module:
    with torch.device("meta"):
        return decisions.replace_head(sft.build_weightless(options))


def train(options: decisions.DecideOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    with world.together():
        st.load_config(options)
        source, revision = options.tokenizer_path or options.model_name_or_path, options.tokenizer_revision
        row_format = decisions.load_decision_format(source, options, password, world.local_rank, revision)
        branching, is_protected = row_format.branching, st.reads_protected(options)
    st.limit_length(options, build_weightless, world)
    train_set, eval_sets = st.load_datasets(options, row_format, password, world)
    longest_branch, largest_tree = decisions.measure_groups(train_set, eval_sets, branching, options.max_length)
    evaluation = decisions.EvalSets(eval_sets, train_set, branching, is_protected, world)

    resume = st.find_resume(options, (train_set, eval_sets), evaluation.list_metrics(), folder, world)
    state, loss_scale = resume.state, resume.state.loss_scale
    plan = decisions.GroupPlan(
        train_set, state.global_batch_size, options.seed, options.num_train_epochs, options.max_steps, branching
    )
    early_stopping = st.EarlyStopping.from_options(state.best, options)
    dtype, eval_steps = options.compute_dtype(world.device), options.count_eval_steps(plan.num_steps)

    # The model, with rows for the marker tokens, and a scalar head in place of the vocabulary's.
    model = sft.load_model(options, world, needs_head=False)
    st.check_positions(model, longest_branch)
    st.fit_to_adapter(model, row_format.tokenizer, options, world)
    token_ids = [*st.fit_vocabulary(model, row_format, world), *branching.marker_ids]
    with world.together():
        head = decisions.read_head(options.init_adapter or options.model_name_or_path, options.revision)
        decisions.replace_head(model, head)
    resume.require_same("the model", st.fingerprint_weights(model))
    liger = sft.apply_liger(model, options, world)
    model, adapter = sft.add_lora(model, options), None
    if options.lora:
        start = resume.read_lora_start()
        adapter = st.start_adapter(model, token_ids, row_format.tokenizer, options, world, start, has_head=False)
        resume.require_same("the adapter", adapter.fingerprint())
        model.get_output_embeddings().requires_grad_(True)
    st.freeze_weights(model, token_ids, options, world)
    exporter = decisions.ScorerExporter(model, adapter, row_format, state, is_protected, options, world)
    st.warn_of_settings(options, plan, world)

    footprint = st.Footprint(model, options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, min(largest_tree, 2 * longest_branch), None, world, resume.memory)
    model = decisions.BranchScores(model, liger, dtype, world)  # from here on, model(batch) is each branch's score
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
    resume.begin(folder, memory, model.fast_path, dtype=dtype, save_dtype=exporter.dtype, eval_steps=eval_steps)
    st.announce(plan.describe("group"))

    def evaluate() -> dict[str, float]:
        return evaluation.evaluate(model, packing, options.max_eval_samples, state.fitted)

    with (
        st.defer_signals() as signals,
        st.Tracker(sft.init_wandb, options, state, folder, world) as tracker,
        st.RunLog(state, plan.num_steps, footprint, options, folder, world) as log,
        checkpoints,
    ):
        if options.eval_on_start and state.step == 0:
            tracker.log(log.write(0, evaluate()))
        is_done = options.dry_run or early_stopping.should_stop
        steps = () if is_done else plan.steps(state.step, state.stream, packing, world)
        for step in st.profile_steps(steps, options.profile_step, options.memory_snapshot_step, folder.path, world):
            started = time.perf_counter()
            torch.manual_seed(step.seed)  # the same dropout after any resume
            sums = torch.zeros(2, device=world.device)
            micro_batches = decisions.preview_split_groups(model, step, world)
            for batch in st.accumulate(model, micro_batches, memory.reshard, world.device):
                scores = batch.tabulate(model(batch))  # [the step's groups, options]
                group_losses = F.cross_entropy(scores, batch.answers, reduction="none")
                loss = batch.sum_own(group_losses) / step.num_labels  # which counts the groups of all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, model.balancing_loss]).detach()
            dist.all_reduce(sums)
            loss_scale.unscale(model.parameters())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, balancing_loss, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync

            metrics = {
                "loss": step_loss,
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
    st.announce(f"Saved {saved}. Use it: {st.spell_command('score', folder.final)} --dataset FILE")


if __name__ == "__main__":
    main()
