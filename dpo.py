"""Tune a causal language model on preferences with FSDP2: DPO, IPO, SimPO, ORPO or KTO, fully or with LoRA.

    python dpo.py --config dpo_demo
    torchrun --nproc-per-node 8 dpo.py --config dpo --model_name_or_path Qwen/Qwen3-8B --train_dataset pairs.jsonl

The repository's docs/preferences.md explains the rows, the losses and the reference.
It is sft.py with another loss, and shares its functions.
"""

import gc
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import sft
import shardtune.api as st
import shardtune.preferences.api as preferences
from shardtune.preferences.api import Pairs, PreferenceOptions, Reference


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(PreferenceOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, sft.build_weightless, load_data)
        with sft.init_distributed() as world, st.start_run(options, sft.build_weightless, world) as (options, folder):
            train(options, world, folder)


def compute_losses(
    logps: Tensor, reference_logps: Tensor, pairs: Pairs, kl: Tensor, options: PreferenceOptions
) -> tuple[Tensor, Tensor]:
    """Return each pair's loss, and the rewards. Those and the log-probabilities are [pairs, 2]: chosen, rejected."""
    means, beta = logps / pairs.lengths, options.beta
    if options.loss_type in ("simpo", "orpo"):  # these have no reference
        rewards = beta * means
    else:
        rewards = beta * (logps - reference_logps) / (pairs.lengths if options.length_normalize else 1)
    margins = rewards[:, 0] - rewards[:, 1]

    def logistic(margins: Tensor) -> Tensor:
        return torch.lerp(-F.logsigmoid(margins), -F.logsigmoid(-margins), options.label_smoothing)

    if options.loss_type == "dpo":
        losses = logistic(margins)
    elif options.loss_type == "ipo":
        losses = ((margins - 0.5) / beta) ** 2
    elif options.loss_type == "simpo":
        losses = logistic(margins - options.simpo_gamma)
    elif options.loss_type == "orpo":
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))
        losses = beta * logistic(log_odds[:, 0] - log_odds[:, 1])
    else:  # KTO judges each reply on its own, against `kl`, and a row may have only one
        desirable = options.desirable_weight * torch.sigmoid(beta * kl - rewards[:, 0])
        undesirable = options.undesirable_weight * torch.sigmoid(rewards[:, 1] - beta * kl)
        losses = (torch.stack([desirable, undesirable], dim=1) * pairs.is_present).sum(1) / pairs.is_present.sum(1)
    return losses - options.sft_weight * means[:, 0], rewards


def load_data(options: PreferenceOptions, password: str | None, world: st.World) -> tuple[Any, Any, Any]:
    """Return the plan of steps of whole pairs, the evaluation sets by name, and the format of the rows."""
    with world.together():
        pair_format = preferences.load_pair_format(options)
    train_set, eval_sets = st.load_datasets(options, pair_format, password, world)
    return preferences.plan_pairs(train_set, options), eval_sets, pair_format


def load_model(options: PreferenceOptions, pair_format: Any, lora_start: Any, world: st.World) -> Any:
    """Return the model on the CPU, its adapter and Liger's changes, if any, and a hash of its starting weights."""
    model = sft.load_model(options, world)
    fingerprint = "" if options.init_adapter else st.fingerprint_weights(model)
    new_token_ids = st.fit_vocabulary(model, pair_format, options, world)
    adapter, liger = sft.adapt(model, new_token_ids, pair_format.tokenizer, lora_start, options, world)
    return model, adapter, liger, fingerprint or st.fingerprint_weights(model)  # with --init_adapter's weights


def run_named_reference(
    reference: Reference, plan: Any, eval_sets: Any, pair_format: Any, options: PreferenceOptions, world: st.World
) -> None:
    """Compute the log-probabilities of --ref_model_name_or_path, which is gone again before the policy loads."""
    options = preferences.describe_reference(options, pair_format, world)
    frozen, _, liger, fingerprint = load_model(options, pair_format, None, world)
    model = st.TokenLosses(frozen.requires_grad_(False), liger, options.compute_dtype(world.device), world).eval()
    sft.shard(model, st.plan_memory(model, plan, eval_sets, options, world), options, world)
    reference.compute(model, st.prove_fast_path(model, options, world), fingerprint)


def train(options: PreferenceOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    plan, eval_sets, pair_format = load_data(options, password, world)
    options = options.replace(has_images=plan.has_images(eval_sets))  # the model then loads with its vision tower
    eval_plans = {name: plan.pass_once_over(rows) for name, rows in eval_sets.items()}
    metric_names = [f"eval_{name}_{metric}" for name in eval_sets for metric in preferences.METRICS]
    resume = st.find_resume(options, plan, eval_sets, folder, world, metric_names)
    loss_scale = resume.state.loss_scale

    reference = Reference([plan, *eval_plans.values()], resume, password, options, folder, world)
    if options.ref_model_name_or_path and reference.needs_model:
        with torch.random.fork_rng(devices=[]):  # the adapter starts the same, whether or not this has run
            run_named_reference(reference, plan, eval_sets, pair_format, options, world)
        gc.collect()
        torch.cuda.empty_cache()

    policy, adapter, liger, fingerprint = load_model(options, pair_format, resume.read_lora_start(), world)
    resume.require_same("the model", fingerprint)
    exporter = st.ModelExporter(policy, adapter, pair_format, options, world)
    model = st.TokenLosses(policy, liger, options.compute_dtype(world.device), world)
    packing = sft.shard_and_check(model, plan, eval_sets, resume, options, world)
    model.train(options.lora_dropout > 0)  # dropout would set the policy apart from its reference
    if not options.ref_model_name_or_path:
        reference.compute(model, packing, fingerprint)  # whatever it still lacks, while the model is as the run began
    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume, reference.name_constants())
    generations = st.Generations(model, eval_sets, pair_format, packing, password, options, folder)

    def run(batch: st.Batch, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and the sums behind the metrics."""
        pairs = Pairs(batch, world)
        logps = pairs.sum(-model(batch))  # [pairs, 2]; a prompt is computed once for both of its replies
        losses, rewards = compute_losses(logps, reference.look_up(pairs), pairs, kl, options)
        return losses, pairs.tally(losses, rewards, logps)

    def evaluate() -> dict[str, float]:
        metrics: dict[str, float] = {}
        with model.evaluating():
            for name, eval_plan in eval_plans.items():
                sums: Any = 0
                for step in eval_plan.steps(0, None, packing, world):
                    kl = reference.estimate_kl(model, step.mismatched)
                    sums += sum(run(batch.to(world.device), kl)[1] for batch in step.micro_batches)
                dist.all_reduce(sums)
                metrics |= preferences.average_metrics(sums.tolist(), f"eval_{name}_")
        return metrics

    with (
        reference,
        st.RunLog(sft.init_wandb, model, plan, checkpoints.state, options, folder, generations) as log,
        checkpoints,
    ):
        if log.should_evaluate_first and not options.dry_run:  # which computes no reference
            log.write_evaluation(evaluate())
        for step in log.take_steps(packing):
            kl = reference.estimate_kl(model, step.mismatched)  # 0, except for KTO
            sums: Any = 0
            for batch in st.accumulate(model, step, loss_scale):
                losses, tally = run(batch, kl)
                loss = losses.sum() / step.num_pairs  # counted over all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.cat([tally, model.balancing_loss.detach()[None]])
                log.add_losses(batch, losses, Pairs.locate(batch))  # by source, if --train_dataset mixes several
            dist.all_reduce(sums)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            *totals, balancing_loss, step_kl, grad_norm = st.read_scalars(*sums, kl, norm)  # the only GPU-to-CPU sync

            metrics = preferences.average_metrics(totals)
            metrics |= {"learning_rate": optimizer.param_groups[0]["lr"], "total_grad_norm": grad_norm}
            if options.loss_type == "kto":
                metrics["kl"] = step_kl
            if model.balancing_weight:
                metrics["balancing_loss"] = balancing_loss
            if loss_scale.accepts(metrics["loss"], grad_norm, step, options.max_skipped_steps):  # if they are finite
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
