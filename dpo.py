"""Tune a causal language model on preferences with FSDP2: DPO, IPO, SimPO, ORPO or KTO, fully or with LoRA.

    python dpo.py --config dpo_demo
    torchrun --nproc-per-node 8 dpo.py --config dpo --model_name_or_path Qwen/Qwen3-8B --train_dataset pairs.jsonl

The repository's docs/preferences.md explains the rows, the losses and the reference.
It is sft.py with another loss, and shares its functions.
"""

import gc
import math
import time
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


def main(argv: Sequence[str] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(PreferenceOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, sft.build_weightless(options), read_data=preferences.plan_pair_steps)
        with sft.init_distributed() as world, st.start_run(options, world) as folder:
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


def load_model(options: PreferenceOptions, pair_format: Any, longest: int, lora_start: Any, world: st.World) -> Any:
    """Return the model on the CPU, its adapter and Liger's changes, if any, and a hash of its starting weights."""
    model = sft.load_model(options, world)
    st.check_positions(model, longest)
    fingerprint = st.fingerprint_weights(model)
    st.fit_to_adapter(model, pair_format.tokenizer, options, world)  # --init_adapter may have another vocabulary
    new_token_ids = st.fit_vocabulary(model, pair_format, world)  # rows for chat tokens that it has never learnt
    liger = sft.apply_liger(model, options, world)
    model, adapter = sft.add_lora(model, options), None
    if options.lora:
        adapter = st.start_adapter(model, new_token_ids, pair_format.tokenizer, options, world, lora_start)
    st.freeze_weights(model, new_token_ids, options, world)
    return model, adapter, liger, st.fingerprint_weights(model) if options.init_adapter else fingerprint


def run_named_reference(
    reference: Reference, options: PreferenceOptions, pair_format: Any, longest: int, largest_pair: int, world: st.World
) -> None:
    """Compute the log-probabilities of --ref_model_name_or_path, which is gone again before the policy loads."""
    options = preferences.describe_reference(options, pair_format, world)
    model, _, liger, fingerprint = load_model(options, pair_format, longest, None, world)
    dtype = options.compute_dtype(world.device)
    footprint = st.Footprint(model.requires_grad_(False), options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, largest_pair, None, world, None)
    model = st.TokenLosses(model, liger, dtype, world).eval()
    sft.shard(model, memory, options, world)
    packing = st.prove_fast_path(model, options, memory.micro_batch_tokens, world)
    preferences.check_rope(packing, longest)
    reference.compute(model, packing, fingerprint)


def train(options: PreferenceOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    with world.together():
        st.load_config(options)
        pair_format = preferences.load_pair_format(options)
    st.limit_length(options, sft.build_weightless, world)  # under --max_length auto
    datasets = st.load_datasets(options, pair_format, password, world)
    longest, largest_pair = preferences.measure_pairs(datasets, options)

    metric_names = [f"eval_{name}_{metric}" for name in datasets[1] for metric in preferences.METRICS]
    resume = st.find_resume(options, datasets, metric_names, folder, world)
    state, loss_scale = resume.state, resume.state.loss_scale
    plan, eval_plans = preferences.plan_pairs(datasets, state.global_batch_size, options)
    early_stopping = st.EarlyStopping.from_options(state.best, options)
    dtype, eval_steps = options.compute_dtype(world.device), options.count_eval_steps(plan.num_steps)
    reference = Reference([plan, *eval_plans.values()], resume, password, options, folder, world)
    if options.ref_model_name_or_path and reference.needs_model:
        with torch.random.fork_rng(devices=[]):  # the adapter starts the same, whether or not this has run
            run_named_reference(reference, options, pair_format, longest, largest_pair, world)
        gc.collect()
        torch.cuda.empty_cache()

    model, adapter, liger, fingerprint = load_model(options, pair_format, longest, resume.read_lora_start(), world)
    resume.require_same("the model", fingerprint)
    if adapter:
        resume.require_same("the adapter", adapter.fingerprint())
    exporter = st.ModelExporter(model, adapter, pair_format, options, world)
    st.warn_of_settings(options, plan, world)

    footprint = st.Footprint(model, options, dtype, world.device.type)
    memory = st.plan_memory(footprint, options, largest_pair, plan.count_most_tokens(world), world, resume.memory)
    model = st.TokenLosses(model, liger, dtype, world)  # from here on, model(batch) is -log p of each label
    sft.shard(model, memory, options, world)
    packing = st.prove_fast_path(model, options, memory.micro_batch_tokens, world, resume.fast_path)
    preferences.check_rope(packing, longest)
    memory, packing = st.rehearse(model, footprint, memory, packing, options, world)
    model.train(options.lora_dropout > 0)  # dropout would set the policy apart from its reference

    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(exporter, [optimizer], [scheduler], options, folder, world)
    checkpoints.require_room(plan, state)
    if not options.ref_model_name_or_path:
        reference.compute(model, packing, fingerprint)  # whatever it still lacks, while the model is as the run began
    exporter.constants = reference.name_constants()  # every checkpoint keeps them
    if resume.checkpoint:
        checkpoints.load(resume.checkpoint)
        if options.dry_run:
            return st.announce(f"All is ready to resume from {resume.checkpoint.path}. Nothing was written.")
    resume.begin(folder, memory, model.fast_path, dtype=dtype, save_dtype=exporter.dtype, eval_steps=eval_steps)
    st.announce(plan.describe("pair"))
    generations = st.Generations(datasets[1], pair_format, options, folder, world)  # for --eval_generations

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
        st.defer_signals() as signals,
        st.Tracker(sft.init_wandb, options, state, folder, world) as tracker,
        st.RunLog(state, plan.num_steps, footprint, options, folder, world) as log,
        checkpoints,
    ):
        if options.eval_on_start and state.step == 0 and not options.dry_run:
            tracker.log(log.write(0, evaluate()))
            generations.write(model, packing, 0, tracker)
        is_done = options.dry_run or early_stopping.should_stop
        steps = () if is_done else plan.steps(state.step, state.stream, packing, world)
        for step in st.profile_steps(steps, options.profile_step, options.memory_snapshot_step, folder.path, world):
            started = time.perf_counter()
            torch.manual_seed(step.seed)  # the same dropout after any resume
            kl = reference.estimate_kl(model, step.mismatched)  # 0, except for KTO
            sums: Any = 0
            for batch in st.accumulate(model, step.micro_batches, memory.reshard, world.device):
                losses, tally = run(batch, kl)
                loss = losses.sum() / step.num_pairs  # counted over all ranks
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.cat([tally, model.balancing_loss.detach()[None]])
            dist.all_reduce(sums)
            loss_scale.unscale(model.parameters())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            *totals, balancing_loss, step_kl, grad_norm = st.read_scalars(*sums, kl, norm)  # the only GPU-to-CPU sync

            metrics = preferences.average_metrics(totals)
            metrics |= {"learning_rate": optimizer.param_groups[0]["lr"], "total_grad_norm": grad_norm}
            metrics |= {"kl": step_kl} if options.loss_type == "kto" else {}
            metrics |= {"balancing_loss": balancing_loss} if model.balancing_weight else {}
            metrics |= {"loss_scale": loss_scale.value} if loss_scale.is_dynamic else {}
            if loss_scale.accepts(metrics["loss"], grad_norm, step.number, options.max_skipped_steps, world):
                optimizer.step()
            if not st.follows_metric(scheduler):
                scheduler.step()
            model.zero_grad()
            state.advance(step)
            metrics |= log.measure(step, time.perf_counter() - started)

            should_evaluate = eval_plans and options.evaluates_after(step, eval_steps)
            if should_evaluate:
                metrics |= evaluate()
                generations.write(model, packing, step.number, tracker)
                cost = early_stopping.update(metrics, step.number)
                if st.follows_metric(scheduler):
                    scheduler.step(cost)
            is_last = step.is_last or early_stopping.should_stop
            if step.number % options.logging_steps == 0 or should_evaluate or is_last:
                tracker.log(log.write(step.number, metrics))  # to metrics.jsonl, and to wandb
            log.show_progress(step.number, metrics["loss"])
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
    st.announce(f"Saved {saved}. Talk to it: {st.spell_chat(options, folder)}")


if __name__ == "__main__":
    main()
