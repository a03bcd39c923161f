"""Train a causal language model on its own scored replies with FSDP2: GRPO, fully or with LoRA.

    python grpo.py --config grpo_demo
    torchrun --nproc-per-node 8 grpo.py --config grpo --model_name_or_path MODEL --train_dataset FILE --reward REWARD

Each step samples a group of replies to each prompt, scores them, and trains on each group as one tree.
The repository's docs/grpo.md explains the rows, the loss and the metrics. It shares the functions of sft.py.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import sft
import shardtune.api as st
from shardtune.grpo.api import GrpoOptions, PromptPlan, Scorer, keep_reference, list_prompts, load_prompt_format


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(GrpoOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, sft.build_weightless, load_data)
        with sft.init_distributed() as world, st.start_run(options, sft.build_weightless, world) as (options, folder):
            train(options, world, folder)


def compute_advantages(rewards: Tensor) -> Tensor:
    """Standardise each group. `rewards` are [prompts, replies], and NaN for a reply that no reward applies to."""
    rewards = rewards - rewards.nan_to_num(-math.inf).amax(1, keepdim=True)  # so that equal ones give exactly 0
    centred = rewards - rewards.nanmean(1, keepdim=True)
    variance = centred.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)
    return (centred / (variance.sqrt() + 1e-4)).nan_to_num(0)


def compute_logps(model: st.TokenLosses, batch: st.Batch, temperature: float) -> Tensor:
    """Return the log-probability with which each token of the replies was sampled."""
    if temperature == 1:
        return -model(batch)  # by the fused loss
    return -model(batch, lambda logits, targets: F.cross_entropy(logits / temperature, targets, reduction="none"))


def compute_losses(logps: Tensor, reference_logps: Tensor, advantages: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and its estimate of the KL divergence from the reference. All are [labels]."""
    ratio = (logps - logps.detach()).exp()  # 1, since these very weights sampled, so there is nothing to clip
    gap = reference_logps - logps
    kl = ratio * (gap.exp() - gap - 1)
    return beta * kl - ratio * advantages, kl


def load_data(options: GrpoOptions, password: str | None, world: st.World) -> tuple[Any, Any, Any]:
    """Return the plan of steps of prompts, the evaluation sets by name, and the format of the rows."""
    with world.together():
        prompt_format = load_prompt_format(options)
    train_set, eval_sets = st.load_datasets(options, prompt_format, password, world)
    steps = (train_set, options.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    return PromptPlan(*steps, options.num_generations, options.max_new_tokens), eval_sets, prompt_format


def train(options: GrpoOptions, world: st.World, folder: st.OutputFolder) -> None:
    password = st.ask_password(options, world)
    plan, eval_sets, prompt_format = load_data(options, password, world)
    options = options.replace(has_images=plan.has_images(eval_sets))  # the model then loads with its vision tower
    scorer = Scorer(plan, eval_sets, prompt_format, password is not None, options, world)
    resume = st.find_resume(options, plan, eval_sets, folder, world, scorer.metric_names)
    resume.warn_if_changed("the code of --reward", scorer.code_hash)
    loss_scale = resume.state.loss_scale

    policy = sft.load_model(options, world)
    resume.require_same_model(policy)
    new_token_ids = st.fit_vocabulary(policy, prompt_format, options, world)
    adapter, liger = sft.adapt(policy, new_token_ids, prompt_format.tokenizer, resume.read_lora_start(), options, world)
    exporter = st.ModelExporter(policy, adapter, prompt_format, options, world)
    model = st.TokenLosses(policy, liger, options.compute_dtype(world.device), world)
    packing = sft.shard_and_check(model, plan, eval_sets, resume, options, world)
    model.train(options.lora_dropout > 0)  # dropout would set the model that trains apart from the one that sampled
    as_reference = keep_reference(model, options)  # the model as the run began: `model.as_base` for a new adapter
    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume)
    generations = st.Generations(model, eval_sets, prompt_format, packing, password, options, folder)

    def make_sampler(temperature: float) -> st.Sampler:
        sizes = {"batch_size": options.sampling_batch_size, "micro_batch_tokens": packing.micro_batch_tokens}
        return st.Sampler(model, prompt_format, options.max_new_tokens, temperature, **sizes)

    sampler = make_sampler(options.temperature)
    eval_sampler = sampler if options.num_generations_eval else make_sampler(0)

    def evaluate() -> dict[str, float]:
        return scorer.evaluate(eval_sampler, options.num_generations_eval or 1, options.seed, checkpoints.state.step)

    with st.RunLog(sft.init_wandb, model, plan, checkpoints.state, options, folder, generations) as log, checkpoints:
        if log.should_evaluate_first:
            log.write_evaluation(evaluate())
        for step in log.take_steps(packing):
            prompts, seed = list_prompts(step.rows), (options.seed, step.number)
            groups = sampler.sample(prompts, options.num_generations, seed, should_stop=lambda: log.stop_signal)
            checkpoints.stop_on(log.stop_signal)  # sampling can take longer than a scheduler waits
            rewards, metrics = scorer.score(step.rows, groups, step.number - 1)  # every rank has all of both
            advantages = compute_advantages(torch.from_numpy(rewards))
            is_trained = (advantages != 0) | (options.beta > 0)  # any other reply has no gradient
            step = step.deal_replies(groups, advantages, is_trained, world)
            num_tokens = sum(len(reply.token_ids) for group in groups for reply in group)  # trained or not

            references = []
            if options.beta:
                with as_reference():
                    for batch in step.micro_batches:
                        references.append(compute_logps(model, batch.to(world.device), options.temperature))
            sums = torch.zeros(3, device=world.device)
            for number, batch in enumerate(st.accumulate(model, step, loss_scale)):
                logps = compute_logps(model, batch, options.temperature)
                reference_logps = references[number] if options.beta else logps.detach()
                losses, kl = compute_losses(logps, reference_logps, batch.weights, options.beta)
                loss = losses.sum() / num_tokens
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, kl.sum() / num_tokens, model.balancing_loss]).detach()
            dist.all_reduce(sums)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm or math.inf)
            step_loss, step_kl, balancing_loss, grad_norm = st.read_scalars(*sums, norm)

            metrics |= {"loss": step_loss, "learning_rate": optimizer.param_groups[0]["lr"]}
            metrics["total_grad_norm"] = grad_norm
            if options.beta:
                metrics["kl"] = step_kl
            if model.balancing_weight:
                metrics["balancing_loss"] = balancing_loss
            if loss_scale.accepts(step_loss, grad_norm, step, options.max_skipped_steps):  # if they are finite
                optimizer.step()
            if not st.follows_metric(scheduler):  # one that does is stepped after each evaluation
                scheduler.step()
            model.zero_grad()

            if log.should_evaluate(step):
                metrics |= log.evaluate(step, metrics, evaluate)  # which logs the step even if a reward fails
            log.write(step, metrics)  # to metrics.jsonl, and to wandb
            checkpoints.save_if_due(step, metrics, log.stop_signal)  # and ends the run on a signal
        sft.save_model(exporter, checkpoints, evaluate, options, folder)
    sft.share_model(exporter, options, folder)


if __name__ == "__main__":
    main()
