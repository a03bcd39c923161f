"""Train a draft model for speculative decoding, with FSDP2, against a frozen target.

    python draft.py --config eagle3 --model_name_or_path TARGET --train_dataset own.jsonl
    torchrun --nproc-per-node 8 draft.py --method dflash --model_name_or_path TARGET --train_dataset own.jsonl --resume

The repository's docs/drafts.md explains the methods, and which engines serve them.
It shares the functions of sft.py.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import sft
import shardtune.api as st
import shardtune.drafts.api as drafts


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(drafts.DraftOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, build_weightless, load_data_to_estimate, drafts.DraftFootprint)
        with (
            sft.init_distributed() as world,
            st.start_run(options, build_weightless, world, drafts.DraftFootprint) as (options, folder),
        ):
            train(options, world, folder)


def build_weightless(options: drafts.DraftOptions) -> Any:
    draft = drafts.build_weightless_draft(options)
    with torch.device("meta"):
        sft.add_lora(draft.target.model, options)
    return draft


def load_data(options: drafts.DraftOptions, chat_format: Any, password: str | None, world: st.World) -> tuple[Any, Any]:
    """Return the plan of the training steps, and the evaluation sets by name."""
    train_set, eval_sets = st.load_datasets(options, chat_format, password, world)
    plan = st.StepPlan(train_set, options.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    return plan, eval_sets


def load_data_to_estimate(options: drafts.DraftOptions, password: str | None, world: st.World) -> tuple[Any, Any, Any]:
    """An estimate asks no teacher for states."""
    chat_format = drafts.load_target_format(options)
    plan, eval_sets = load_data(options, chat_format, password, world)
    return drafts.DraftPlan(**vars(plan), draft=build_weightless(options), provider=None), eval_sets, chat_format


def train(options: drafts.DraftOptions, world: st.World, folder: st.OutputFolder) -> None:
    # The teacher is the target itself, unless a `provider` has its hidden states from a dump or another process.
    st.announce(drafts.describe_engines(options))
    password = st.ask_password(options, world)
    with world.together():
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
    plan, eval_sets = load_data(options, chat_format, password, world)
    train_set = plan.rows
    evaluation = drafts.Evaluation(eval_sets, train_set, chat_format.stop_token_ids, provider is None, options, world)
    if provider:
        for name, rows in {"--train_dataset": train_set, **eval_sets}.items():
            provider.check_samples(drafts.list_samples(rows), name)

    resume = st.find_resume(options, plan, eval_sets, folder, world, evaluation.list_metrics())
    loss_scale = resume.state.loss_scale

    # The frozen target and the draft, on the CPU. LoRA on the target is for co-training, or is itself the draft.
    base = sft.load_model(drafts.locate_base(options, has_layers=provider is None), world, is_whole=provider is None)
    with world.together():
        target = drafts.make_target(base, options, chat_format.tokenizer)
        torch.manual_seed(options.seed)  # however the target was loaded
        draft = options.method_class.build(options, target)
        lookahead = draft.choose_lookahead(options.lookahead)
        drafts.require_guesses(draft, train_set)
        if evaluation.prompts:
            for each in (target.model, *draft.list_models()):
                drafts.require_rollback(each)
    resume.require_same("the model", target.fingerprint(world) + st.fingerprint_weights(draft))
    if provider:
        with world.together():
            provider.connect(target, draft.taps)
    drafts.start_draft(draft, chat_format, resume, options)  # such as its reduced vocabulary
    adapter, liger = sft.adapt(target.model, [], chat_format.tokenizer, None, options, world)

    # FSDP shards each of the target's layers. The draft goes with the root.
    model = drafts.DraftLoss(draft, provider, liger, options.compute_dtype(world.device), world)
    exporter = drafts.DraftExporter(model, adapter, chat_format, options, world)
    plan = drafts.DraftPlan(**vars(plan), draft=draft, provider=provider)
    packing = sft.shard_and_check(model, plan, eval_sets, resume, options, world)
    if not resume.checkpoint:
        model.calibrate(list(drafts.list_samples(train_set, 4)))
    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume)

    def evaluate() -> dict[str, float]:
        return evaluation.evaluate(model, packing, lookahead)

    with st.RunLog(sft.init_wandb, model, plan, checkpoints.state, options, folder) as log, checkpoints:
        if log.should_evaluate_first:
            decoded = evaluation.decode(model, lookahead) if evaluation.prompts else {}
            log.write_evaluation(evaluate() | decoded)
        for step in log.take_steps(packing):
            sums = torch.zeros(model.num_sums, device=world.device)
            for batch in st.accumulate(model, step, loss_scale):
                losses = model(batch)  # the mix of --losses, summed over the draft's guesses
                (losses.total / step.denominator * loss_scale.value * world.size).backward()  # FSDP averages over ranks
                sums += losses.sums
            dist.all_reduce(sums)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            *totals, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync
            step_loss = totals[0] / step.denominator

            metrics = {
                "loss": step_loss,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "total_grad_norm": grad_norm,
            }
            metrics |= model.describe(totals, lookahead)
            if loss_scale.accepts(step_loss, grad_norm, step, options.max_skipped_steps):  # if they are finite
                optimizer.step()
            if not st.follows_metric(scheduler):  # one that does is stepped after each evaluation
                scheduler.step()
            model.zero_grad()

            should_evaluate = log.should_evaluate(step)
            if evaluation.decodes_after(step.number, should_evaluate, step.is_last):
                metrics |= evaluation.decode(model, lookahead)
            if should_evaluate:
                metrics |= evaluate()
            log.write(step, metrics)  # to metrics.jsonl, and to wandb
            checkpoints.save_if_due(step, metrics, log.stop_signal)  # and ends the run on a signal
        sft.save_model(exporter, checkpoints, evaluate, options, folder)
    sft.share_model(exporter, options, folder)


if __name__ == "__main__":
    main()
