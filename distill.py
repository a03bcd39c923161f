"""Distil a large model into a small one with FSDP2, fully or with LoRA.

    python distill.py --config distill_demo
    torchrun --nproc-per-node 8 distill.py --model_name_or_path Qwen/Qwen3-0.6B \\
        --teacher_model_name_or_path Qwen/Qwen3-8B --train_dataset chats.jsonl --resume

The repository's docs/distill.md explains the loss and the metrics.
It is sft.py with a teacher in the loss, and shares its functions.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import sft
import shardtune.api as st
import shardtune.distillation.api as distillation


def main(argv: Sequence[object] | None = None) -> None:
    with st.exit_on_user_error():
        options = st.parse_options(distillation.DistillOptions, argv, __doc__)
        if options.estimate:
            return st.print_estimate(options, sft.build_weightless, sft.load_data, distillation.DistillFootprint)
        with (
            sft.init_distributed() as world,
            st.start_run(options, sft.build_weightless, world, distillation.DistillFootprint) as (options, folder),
        ):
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
    teacher_options = distillation.find_teacher(options, world)  # which must have the student's tokens
    plan, eval_sets, chat_format = sft.load_data(options, password, world)
    metric_names = st.list_metrics(eval_sets) + [f"eval_{name}_kl_loss" for name in eval_sets]
    resume = st.find_resume(options, plan, eval_sets, folder, world, metric_names)
    loss_scale = resume.state.loss_scale

    # The student, and then the frozen teacher, on the CPU.
    student = sft.load_model(options, world)
    resume.require_same_model(student)
    new_token_ids = st.fit_vocabulary(student, chat_format, options, world)
    adapter, liger = sft.adapt(student, new_token_ids, chat_format.tokenizer, resume.read_lora_start(), options, world)
    exporter = st.ModelExporter(student, adapter, chat_format, options, world)
    base = sft.load_model(teacher_options.base, world, is_whole=teacher_options.dumps is None)
    teacher_liger = sft.apply_liger(base, options, world)
    teacher = distillation.Teacher(base, teacher_liger, teacher_options, (plan.rows, eval_sets), resume, world)

    dtype = options.compute_dtype(world.device)
    model = distillation.Student(student, teacher, functools.partial(compare_logits, options), liger, dtype, world)
    memory = st.plan_memory(model, plan, eval_sets, options, world, resume.memory)
    sft.shard(model, memory, options, world)
    sft.shard(teacher, memory, teacher_options, world)
    packing = distillation.prove_fast_paths(model, options, world, resume.fast_path)
    optimizer = sft.build_optimizer(model, options)
    scheduler = sft.build_scheduler(optimizer, options, plan.num_steps)
    checkpoints = st.Checkpoints(model, exporter, [optimizer], [scheduler], resume)
    generations = st.Generations(model, eval_sets, chat_format, packing, password, options, folder)

    def evaluate() -> dict[str, float]:
        return st.evaluate(model, eval_sets, packing, options.max_eval_samples, world)

    with st.RunLog(sft.init_wandb, model, plan, checkpoints.state, options, folder, generations) as log, checkpoints:
        if log.should_evaluate_first:
            log.write_evaluation(evaluate())
        for step in log.take_steps(packing):
            sums = torch.zeros(5, device=world.device)
            for batch in st.accumulate(model, step, loss_scale):
                plain, kl = model.compare(batch).unbind(1)  # [labels] each, from `compare_logits`
                # The square of the temperature keeps the KL's gradient about as large at any temperature.
                token_losses = (1 - options.kl_weight) * plain + options.kl_weight * options.temperature**2 * kl
                loss, plain, kl = (torch.stack([token_losses, plain, kl]) * batch.weights).sum(1) / step.num_labels
                total = loss + model.balancing_weight * model.balancing_loss  # a mixture of experts' router loss
                (total * loss_scale.value * world.size).backward()  # FSDP averages over ranks, and the parts must add
                sums += torch.stack([loss, plain, kl, model.balancing_loss, model.token_hits.sum()]).detach()
                log.add_losses(batch, token_losses)  # by source, if --train_dataset mixes several
            dist.all_reduce(sums)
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
