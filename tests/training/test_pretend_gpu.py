"""Whole commands on a pretend GPU: a CPU that takes every `cuda` branch, and notes what a real card would punish."""

import itertools
import re

import pytest
import torch
import transformers
from support import groups, pairs, plain, quantized, reward_kit, tiny, toy
from support.pretend_gpu import jobs, mistakes
from support.pretend_gpu.card import NCCL_BYTES
from support.ranks import ROOT

ROWS = [tiny.make_rows(7)[number] for number in (1, 2, 5, 6)]  # chats with a system prompt, a text, and a repeat
LIGER = {"Liger's loss", "Liger's norm", "Liger's MLP", "Liger's RoPE"}
OFFLOAD = {"cpu_offload": "on", "activation_checkpointing": "on", "micro_batch_tokens": 100}
PLAIN_MASK = "transformers/masking_utils.py"  # which waits as it prepares the model's own attention
QUICK = {"attn_impl": "sdpa", "liger": "off", "max_steps": 1}


@pytest.fixture(scope="module")
def process():
    with jobs.start_process() as executor:
        yield executor


@pytest.fixture(scope="module")
def command(process):
    """command(script, word..., **options) must end well and without a fault, unless it `is_faulty`."""

    def run(script, *words, faults=(), card=None, is_faulty=False, **settings):
        job = process.submit(jobs.run_job, script, words, settings, faults, **card or {}).result(240)
        assert is_faulty or (job.error is None and not job.faults), "\n".join(
            [job.output, job.error or "", *job.faults]
        )
        return job

    return run


@pytest.fixture(scope="module")
def gpu(command, defaults, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("gpu"), itertools.count()
    usual = defaults | {"train_dataset": tiny.write_rows(folder / "rows.jsonl", ROWS), "save_steps": 0}
    return lambda script="sft", **settings: command(
        script, **usual | {"output_dir": folder / str(next(numbers))} | settings
    )


def assert_first_step_is_plain(job, folder):
    """Within bf16's rounding, which on these large random weights is a few parts in a hundred of the gradient."""
    loss, gradients = plain.compute_gradients(folder, tiny.make_tokenizer(), ROWS)
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().item()
    assert job.column("loss")[0] == pytest.approx(loss, rel=2e-3)
    assert job.column("total_grad_norm")[0] == pytest.approx(norm, rel=3e-2)


def test_the_defaults_with_evaluation_saving_resuming_and_chat(gpu, command, models, data):
    settings = {"eval_dataset": data / "val.jsonl", "num_train_epochs": 2, "save_steps": 1}
    settings |= {"eval_generations": 3, "eval_generation_tokens": 2}
    settings |= {"card": {"sums_in_any_order": False}}  # for the resumed run to be bit-identical
    job = gpu(**settings, faults=[(mistakes.note_free_bytes,)])
    assert job.kernels == job.checked == {"flash", *LIGER} and job.config["choices"]["dtype"] == "bfloat16"
    assert re.findall(r"Compiling (.*?)\.", job.output) == ["Liger's kernels"] and job.path["batching"] == "tree"
    assert "own generate" not in job.output
    assert job.config["hardware"]["device"] == "a pretend GPU" and job.column("peak_memory_bytes")[-1] > 0
    assert job.notes["free_bytes"] <= job.card.size - NCCL_BYTES, "the plan comes after NCCL's buffers"
    assert_first_step_is_plain(job, models())
    resumed = gpu(**settings, resume=job.folder / "step_1")
    assert resumed.column("eval_val_loss") == job.column("eval_val_loss")
    plain.assert_close(resumed.weights(), job.weights(), 0)
    command("infer", "chat", model_name_or_path=job.folder / "final", prompt="Hi", max_new_tokens=2)
    command("infer", "evaluate", model_name_or_path=job.folder / "final", held_out=True, max_new_tokens=2)


@pytest.mark.parametrize(
    ("family", "settings", "kernels"),
    [
        ("llama", OFFLOAD | {"card": {"may_wait": ("/fsdp/",)}}, {"flash", *LIGER}),
        ("mistral", {"attn_impl": "flash_attention_2"}, {"flash", *LIGER}),
        ("gemma2", {}, {"flex", *LIGER}),
        ("sinks", {}, {"flex", *LIGER} - {"Liger's MLP"}),
        ("moe", {"config_overrides": "router_aux_loss_coef=1e-6"}, {"flash", *LIGER} - {"Liger's MLP"}),
        ("hybrid", {}, {"flash", *LIGER}),
    ],
    ids=["offload", "window", "soft-capping", "sinks", "experts", "hybrid"],
)
def test_a_kind_of_job(gpu, models, family, settings, kernels):
    job = gpu(model_name_or_path=models(family), **settings)
    assert job.kernels == kernels and ("Compiling FlexAttention" in job.output) == ("flex" in kernels), job.output
    assert_first_step_is_plain(job, models(family))


@pytest.mark.parametrize(("kernel", "name"), [("cuDNN", "cuDNN for long rows"), ("flex", "FlexAttention for large")])
def test_a_kernel_that_the_rows_gain_by_runs_if_it_passes_the_check(gpu, models, kernel, name):
    job = gpu(liger="off", faults=[(mistakes.favour, kernel)])
    assert job.kernels == {kernel} and job.path[kernel.lower()] and name in job.output, job.output
    assert_first_step_is_plain(job, models())
    wrong = gpu(liger="off", faults=[(mistakes.favour, kernel), (mistakes.spoil, kernel)])
    assert wrong.kernels == {"flash"} and wrong.path["batching"] == "tree" and f"Turned off {name}" in wrong.output


def test_the_check_runs_flex_attention_on_rows_too_short_to_choose_it(gpu):
    job = gpu(liger="off", faults=[(mistakes.foresee_flex,), (mistakes.spoil, "flex")])
    assert "Turned off FlexAttention for large trees" in job.output and job.checked == {"flash", "flex"}


@pytest.mark.parametrize("settings", [{"deterministic": True}, {"card": {"capability": (8, 0)}}])
def test_cudnn_is_for_hopper_and_not_for_a_deterministic_run(gpu, settings):
    assert gpu(liger="off", faults=[(mistakes.favour, "cuDNN")], **settings).checked == {"flash"}


def test_a_right_run_passes_the_check_whatever_the_order_of_its_sums(gpu, models):
    target = models("llama", num_hidden_layers=4)
    settings = {"method": "dflash", "model_name_or_path": target, "num_train_epochs": 1, **toy.SHAPES["dflash"]}
    assert "Turned off" not in gpu("draft", dtype="fp32", liger="off", **settings).output
    assert "Turned off" not in gpu(liger="off", faults=[(mistakes.round_at_random, 0.5)]).output


def test_a_card_older_than_ampere_takes_fp16_and_blockwise_attention(gpu, models):
    job = gpu(card={"capability": (7, 5)})
    assert job.kernels == LIGER and job.column("loss_scale") == [2**16] and job.path["attention"] == "blocks"
    assert_first_step_is_plain(job, models())


def test_ligers_real_kernels_pass_the_check_in_tritons_interpreter(gpu, models, tmp_path):
    rows, model = tiny.write_rows(tmp_path / "rows.jsonl", [{"txt": "abcdef"}]), models("llama", num_hidden_layers=1)
    settings = {"model_name_or_path": model, "train_dataset": rows, "dtype": "fp16", "attn_impl": "sdpa", "liger": "on"}
    ran = " ".join(gpu(**settings, card={"interprets_liger": True}).kernels)
    assert all(name in ran for name in ("rms_norm_backward", "swiglu_backward", "rope", "cross_entropy")), ran


def test_lora_with_new_tokens_merged(gpu):
    job = gpu(lora=True, lora_dropout=0.1, sample_format="fourfourml", save_merged=True, dtype="fp16", reshard="on")
    assert job.path["fused_linears"] and (job.folder / "merged").exists()


def test_muon_and_dora_in_4_bits_with_dropout_and_a_whole_norm(gpu):
    settings = {"lora": True, "use_dora": True, "load_in_4bit": True, "lora_modules_to_save": "input_layernorm"}
    job = gpu(optim="muon", lora_dropout=0.1, **settings)
    assert job.kernels >= LIGER and "Turned off" not in job.output, job.output


def test_an_fp8_mixture_trains_in_4_bits_and_never_waits(gpu, tmp_path):
    model = quantized.save_fp8("moe", tmp_path)[0]
    settings = {
        "model_name_or_path": model,
        "lora": True,
        "load_in_4bit": True,
        "save_merged": True,
        "learning_rate": 1e-9,
    }
    job = gpu(**settings)
    assert job.path["fused_linears"] and job.path["batching"] == "tree", job.output
    loss = plain.compute_loss(plain.load(job.folder / "merged"), tiny.make_tokenizer(), ROWS)
    assert job.column("loss")[0] == pytest.approx(loss.item(), rel=2e-3)


def test_adapters_on_16_bit_experts_never_wait(gpu, models):
    assert gpu(model_name_or_path=models("moe"), lora=True, **QUICK).path["fused_linears"]


@pytest.mark.parametrize("method", ["eagle3", "dflash", "standalone"])
def test_a_draft_trains_and_decodes(gpu, command, models, data, method):
    target = models("llama", num_hidden_layers=4)
    decoding = {"eval_dataset": data / "val.jsonl", "acceptance_prompts": 1, "acceptance_tokens": 3}
    job = gpu("draft", method=method, model_name_or_path=target, num_train_epochs=1, **toy.SHAPES[method] | decoding)
    assert job.kernels >= ({"flash"} if method == "standalone" else {"flash", "flex"})
    if method == "eagle3":
        paths = {"model_name_or_path": target, "draft_model_path": job.folder / "final", "dataset": data / "val.jsonl"}
        command("infer", "speculate", max_new_tokens=2, **paths)


def test_pairs_train_without_a_wait_within_a_step(gpu, models, tmp_path):
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(4))
    settings = {"train_dataset": rows, "eval_dataset": rows, "lora": True, "ref_model_name_or_path": models("qwen3")}
    job = gpu("dpo", loss_type="kto", **settings)
    assert "flash" in job.kernels and "Turned off" not in job.output and job.column("eval_pairs_loss")[-1] > 0


def test_sampled_replies_train_against_the_starting_weights(gpu, tmp_path):
    rows = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Why?", "tag": "a"}, {"prompt": "How?", "tag": "b"}])
    settings = {"train_dataset": rows, "eval_dataset": rows, "num_generations": 2, "max_new_tokens": 3, "beta": 0.1}
    job = gpu("grpo", reward=reward_kit.name("mixed"), num_train_epochs=2, **settings)
    assert "flash" in job.kernels and "own generate" not in job.output and job.column("kl")[1] > 0


def test_a_student_learns_from_a_teacher(gpu, models, data):
    job = gpu("distill", teacher_model_name_or_path=models("qwen3"), eval_dataset=data / "val.jsonl", reshard="on")
    assert "flash" in job.kernels and "Turned off" not in job.output and job.column("eval_val_kl_loss")[-1] > 0


def test_a_scorer_trains_and_scores(gpu, command, tmp_path):
    rows = tiny.write_rows(tmp_path / "groups.jsonl", groups.make_rows([2, 8, 3]))
    job = gpu("decide", train_dataset=rows, eval_dataset=rows, micro_batch_tokens=160)
    assert "flash" in job.kernels
    command("infer", "score", model_name_or_path=job.folder / "final", dataset=rows)


def test_the_gpu_check(command):
    output = command("benchmarks.gpu_check", "defaults", "kernels", "--small", card={"may_wait": (PLAIN_MASK,)}).output
    assert output.count("| ok |") >= 13 and "FAILED" not in output and "On a pretend GPU" in output, output


def test_the_gpu_check_starts_its_drafts_alike(command):
    faults, card = [(mistakes.keep_one_check, "drafts", "EAGLE-3")], {"may_wait": (PLAIN_MASK,)}
    output = command("benchmarks.gpu_check", "drafts", "--small", faults=faults, card=card).output
    (row,) = [line.split(" | ") for line in output.splitlines() if "EAGLE-3" in line]
    assert float(row[2]) < float(row[3]) < 3e-2, "from different scales, the error and its limit are ten times that"


def test_the_gpu_check_fails_a_gradient_that_is_two_percent_too_large(command):
    faults = [(mistakes.inflate_fast_gradients, 1.02)]
    job = command("benchmarks.gpu_check", "defaults", "--small", faults=faults, is_faulty=True)
    assert job.error and re.findall(r"\| (ok|FAILED) \|", job.output) == ["ok", "FAILED"]


def test_flash_attention_3_runs_if_it_passes_the_check(gpu, models):
    settings = {"batching": "packed", "liger": "off"}
    job = gpu(**settings, faults=[(mistakes.install_flash_3,)])
    assert job.kernels == {"flash 3"} and job.path["flash_3"] and "FlashAttention-3" in job.output
    wrong = gpu(**settings, faults=[(mistakes.install_flash_3, 0.5)])
    assert wrong.kernels == {"flash"} and "FlashAttention-3: losses off by" in wrong.output
    assert gpu(**settings, card={"capability": (8, 0)}, faults=[(mistakes.install_flash_3,)]).kernels == {"flash"}


def test_attention_dropout_keeps_clear_of_flash_attention_3(gpu, models):
    model = models("llama", attention_dropout=0.1)
    job = gpu(model_name_or_path=model, batching="packed", liger="off", faults=[(mistakes.install_flash_3,)])
    assert job.path["flash_3"] and not job.kernels


def test_a_full_card_ends_the_run_with_advice(gpu):
    job = gpu(**QUICK, card={"size": NCCL_BYTES + 2**19}, cpu_offload="off", is_faulty=True)
    assert "memory" in job.error and "Try, in this order" in job.error


def test_a_plan_that_overfills_the_card_shrinks_before_step_1(gpu, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"txt": letter * 100} for letter in "abcdefgh"])
    settings = QUICK | {"train_dataset": rows, "cpu_offload": "off", "faults": [(mistakes.undercount_memory,)]}
    roomy = gpu(**settings, card={"size": NCCL_BYTES + 2**23})
    job = gpu(**settings, card={"size": NCCL_BYTES + roomy.card.peak * 3 // 4})
    assert "does not fit in memory, so the plan is now" in job.output.partition("Training for")[0]
    assert job.column("loss") == pytest.approx(roomy.column("loss"), rel=2e-3)


def test_tiled_layers_with_their_inputs_on_the_host_wait_only_for_those_copies(gpu, models):
    job = gpu(liger="off", tiled_mlp="on", activation_offloading="on", is_faulty=True)
    assert job.error is None and job.faults and all("copy" in fault for fault in job.faults), job.faults
    assert_first_step_is_plain(job, models())


def test_the_self_checks_pinned_gradients_go_back_to_the_system(gpu):
    job = gpu(**QUICK | OFFLOAD, card={"may_wait": ("/fsdp/",)}, faults=[(mistakes.note_calls_before_training,)])
    assert "empty_host_cache" in job.notes["calls"]


def test_it_catches_a_tensor_on_the_wrong_device(gpu):
    job = gpu(liger="off", faults=[(mistakes.leave_masks_on_host,)], card={"may_wait": (PLAIN_MASK,)}, is_faulty=True)
    assert job.error is None and job.path["batching"] == "padded", "the self-check hides it"
    assert job.faults and all("a tensor on the wrong device" in fault for fault in job.faults)


def test_it_catches_each_wait_inside_a_micro_batch(gpu):
    faults = gpu(**QUICK, faults=[(mistakes.wait_in_every_way,)], is_faulty=True).faults
    assert len(faults) == len(mistakes.WAITS) and all("a wait for the device" in fault for fault in faults)


def test_it_catches_a_kernel_that_changes_after_the_check(gpu):
    (fault,) = gpu(**QUICK, faults=[(mistakes.swap_norms_after_check,)], is_faulty=True).faults
    assert "changed after the self-check" in fault and "model.norm" in fault


@pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="older transformers do not bring `kernels`")
def test_it_catches_the_download_of_kernels_from_the_hub(gpu, tmp_path):
    text = (ROOT / "sft.py").read_text().replace("kernels=False", "kernels=True")
    (script := tmp_path / "edited.py").write_text(text.replace('device_map="cpu",', ""))  # or it picks the CPU's
    assert any("a download" in fault for fault in gpu(script, **QUICK, is_faulty=True).faults)
