"""Train a scorer that picks one of several options, with FSDP2, fully or with LoRA.

    python decide.py --config decide_demo
    torchrun --nproc-per-node 8 decide.py --model_name_or_path Qwen/Qwen3-8B --train_dataset decisions.jsonl --resume

The repository's docs/decisions.md explains the rows and the metrics.
It is sft.py with another head and loss, and shares its functions.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import sft
import shardtune.api as st
import shardtune.decisions.api as decisions


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(decisions.DecideOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, build_weightless, load_data)
        with sft.init_distributed() as world, st.start_run(options, build_weightless, world) as (options, folder):
            train(options, world, folder)


def build_weightless(options: decisions.DecideOptions) -> torch.nn.Module:
    with torch.device("meta"):
        return decisions.replace_head(sft.build_weightless(options))


def load_data(options: decisions.DecideOptions, password: str | None, world: st.World) -> tuple[Any, Any, Any]:
    """Return the plan of steps of whole groups, the evaluation sets by name, and the format of the rows."""
    with world.together():
        source, revision = options.tokenizer_path or options.model_name_or_path, options.tokenizer_revision
        row_format = decisions.load_decision_format(source, options, password, world.local_rank, revision)
    train_set, eval_sets = st.load_datasets(options, row_format, password, world)
    plan = decisions.GroupPlan(
        train_set, options.global_batch_size, options.seed, options.num_train_epochs, options.max_steps,
        row_format.branching,
    )  # fmt: skip
    return plan, eval_sets, row_format


def train(options: decisions.DecideOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    plan, eval_sets, row_format = load_data(options, password, world)
    is_protected = st.reads_protected(options)
    evaluation = decisions.EvalSets(eval_sets, plan.rows, row_format.branching, is_protected, world)
    resume = st.find_resume(options, plan, eval_sets, folder, world, evaluation.list_metrics())
    state, loss_scale = resume.state, resume.state.loss_scale

    # The model, with rows for the marker tokens, and a scalar head in place of the vocabulary's.
    scorer = sft.load_model(options, world, needs_head=False)
    token_ids = [*st.fit_vocabulary(scorer, row_format, options, world), *row_format.branching.marker_ids]
    with world.together():
        head = decisions.read_head(options.init_adapter or options.model_name_or_path, options.revision)
        decisions.replace_head(scorer, head)
    resume.require_same_model(scorer)
    adapter, liger = sft.adapt(scorer, token_ids, row_format.tokenizer, resume.read_lora_start(), options, world)
    exporter = decisions.ScorerExporter(scorer, adapter, row_format, state, is_protected, options, world)

    model = decisions.BranchScores(scorer, liger, options.compute_dtype(world.device), world)
    packing = sft.shard_and_check(model, plan, eval_sets, resume, options, world)
    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume)

    def evaluate() -> dict[str, float]:
        return evaluation.evaluate(model, packing, options.max_eval_samples, state.fitted)

    with st.RunLog(sft.init_wandb, model, plan, checkpoints.state, options, folder) as log, checkpoints:
        if log.should_evaluate_first:
            log.write_evaluation(evaluate())
        for step in log.take_steps(packing):
            sums = torch.zeros(2, device=world.device)
            for batch in st.accumulate(model, decisions.preview_split_groups(model, step, world), loss_scale):
                scores = batch.tabulate(model(batch))  # [the step's groups, options]
                group_losses = F.cross_entropy(scores, batch.answers, reduction="none")
                loss = batch.sum_own(group_losses) / step.num_labels  # which counts the groups of all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, model.balancing_loss]).detach()
            dist.all_reduce(sums)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, balancing_loss, grad_norm = st.read_scalars(*sums, norm)  # the step's only GPU-to-CPU sync

            metrics = {
                "loss": step_loss,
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
                metrics |= evaluate()
            log.write(step, metrics)  # to metrics.jsonl, and to wandb
            checkpoints.save_if_due(step, metrics, log.stop_signal)  # and ends the run on a signal
        sft.save_model(exporter, checkpoints, evaluate, options, folder)
    sft.share_model(exporter, options, folder)


if __name__ == "__main__":
    main()
