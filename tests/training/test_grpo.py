"""grpo.py against the formula and TRL's GRPOTrainer on the same replies, on several ranks, and through stops."""

import math
import shutil
import signal
import statistics

import pytest
import torch
import transformers
from files.file_kit import PASSWORD, make_age
from support import faults, plain, reward_kit, tiny

import grpo

TOKENIZER = tiny.make_tokenizer()
SIZE, LIMIT, ENDS = 3, 5, [258, *range(200, 250)]  # of a group; of a reply; a fifth of all tokens end one
NOTED = {"reward": reward_kit.name("mixed", "length", "note"), "reward_weights": "1,0.5,1"}
TWO_STEPS = {"num_train_epochs": 2, "save_steps": 1, "record_gradients": True}


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def rows(notes):
    system = {"role": "system", "content": "Be brief, and answer in as few words as will do."}
    return [
        {"prompt": [system, {"role": "user", "content": text}], "tag": tag, "notes": str(notes)}
        for text, tag in [("Why?", "a"), ("How so?", "flat"), ("Where to, then?", "b"), ("Who?", "c")]
    ]


@pytest.fixture(scope="module")
def base(models, tmp_path_factory):
    folder = shutil.copytree(models(), tmp_path_factory.mktemp("base") / "model")
    transformers.GenerationConfig(eos_token_id=ENDS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def prompts(rows, tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("rows") / "prompts.jsonl", rows)


@pytest.fixture(scope="module")
def run(train, base, prompts):
    usual = {
        "model_name_or_path": base, "train_dataset": prompts, "reward": reward_kit.name("mixed"), "save_steps": 0,
        "num_generations": SIZE, "max_new_tokens": LIMIT, "global_batch_size": 4,
    }  # fmt: skip
    return lambda num_ranks=1, **settings: train(num_ranks, script="grpo", **usual | settings)


def read_groups(notes, rows, step):
    """Return each row's replies, as token ids, after so many steps."""
    found = reward_kit.read_notes(notes)
    return [[own["completion_ids"] for own in found if (own["step"], own["tag"]) == (step, row["tag"])] for row in rows]


def encode(row):
    return TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]


def score(row, group):
    columns = {"completion_ids": group, "tag": [row["tag"]] * len(group)}
    pairs = zip(reward_kit.mixed(**columns), reward_kit.length(**columns), strict=True)
    return [mixed + 0.5 * (length or 0) for mixed, length in pairs]


def name_gradients(model):
    named = ((name.removeprefix("base_model.model."), weight.grad) for name, weight in model.named_parameters())
    return {name: gradient for name, gradient in named if gradient is not None}


def follow_formula(policy, reference, rows, groups, beta=0.0, temperature=1.0):
    """Return the loss, the mean KL and the gradients, one reply at a time."""
    loss = kl_sum = 0
    for row, group in zip(rows, groups, strict=True):
        rewards = score(row, group)
        for reply, reward in zip(group, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            logps, old = (
                (model(input_ids=torch.tensor([encode(row) + reply])).logits[0, -len(reply) - 1 : -1] / temperature)
                .log_softmax(1)[range(len(reply)), reply]
                for model in (policy, reference)
            )  # fmt: skip
            ratio, gap = (logps - logps.detach()).exp(), old.detach() - logps
            kl = (ratio * (gap.exp() - gap - 1)).sum()
            loss, kl_sum = loss - advantage * ratio.sum() + beta * kl, kl_sum + kl.item()
    num_tokens = sum(len(reply) for group in groups for reply in group)
    (loss / num_tokens).backward()
    return loss.item() / num_tokens, kl_sum / num_tokens, name_gradients(policy)


def ask_trl(policy, reference, rows, groups, folder, **settings):
    """Return the loss and the gradients of TRL's own step, at its defaults, if it had sampled these replies."""
    import datasets
    import trl

    def give_replies(prompts, trainer):
        replies = [reply for group in groups for reply in group]
        return {"prompt_ids": [encode({"prompt": own}) for own in prompts], "completion_ids": replies, "logprobs": None}

    config = trl.GRPOConfig(
        folder, use_cpu=True, bf16=False, report_to="none", per_device_train_batch_size=SIZE * len(rows),
        num_generations=SIZE, shuffle_dataset=False, reward_weights=[1, 0.5],
        max_steps=1, max_grad_norm=0, save_strategy="no", disable_tqdm=True, **settings,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        policy, [reward_kit.mixed, reward_kit.length], config, datasets.Dataset.from_list(rows),
        processing_class=tiny.make_tokenizer(), rollout_func=give_replies,
    )  # fmt: skip
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(reference.state_dict())
    gradients = {}

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update({name: gradient.clone() for name, gradient in name_gradients(policy).items()})

    trainer.add_callback(Watch())
    return trainer.train().training_loss, gradients


@pytest.mark.parametrize(
    ("num_ranks", "loss", "others"),
    [
        (1, {}, {}),
        (2, {"beta": 0.5, "temperature": 0.7}, {"micro_batch_tokens": 128}),
        (2, {"beta": 2.0}, {"lora": True, "cpu_offload": "on"}),
        (1, {"temperature": 1.3}, {"lora": True, "batching": "padded"}),
        (2, {}, {"cp_size": 2}),
    ],
)
def test_loss_and_gradient_are_the_formulas_and_trls(run, base, rows, notes, tmp_path, num_ranks, loss, others):
    ours = run(num_ranks, **NOTED, **TWO_STEPS, **loss, **others)
    groups, found = read_groups(notes, rows, step=1), ours.metrics[1]
    policy = plain.load(ours.folder / "step_1", trainable=True)
    expected, kl, gradients = follow_formula(policy, plain.load(base), rows, groups, **loss)
    assert found["loss"] == pytest.approx(expected, rel=1e-4)
    plain.assert_close(ours.gradients[1], gradients)
    assert "beta" not in loss or (kl > 1e-3 and found["kl"] == pytest.approx(kl, rel=1e-3))
    if "lora" not in others and "cp_size" not in others:
        expected, gradients = ask_trl(
            plain.load(ours.folder / "step_1"), plain.load(base), rows, groups, tmp_path, **loss
        )
        assert found["loss"] == pytest.approx(expected, rel=1e-4)
        plain.assert_close(ours.gradients[1], gradients)


def test_metrics_and_that_equal_groups_are_not_computed(run, rows, notes):
    (found,) = run(**NOTED).metrics
    groups = read_groups(notes, rows, step=0)
    replies, rewards = [reply for group in groups for reply in group], list(map(score, rows, groups))
    assert found["reward"] == pytest.approx(statistics.mean(reward for own in rewards for reward in own))
    assert found["reward_std"] == pytest.approx(statistics.mean(map(statistics.stdev, rewards)))
    tags = [row["tag"] for row in rows for _ in range(SIZE)]
    assert found["reward/mixed"] == pytest.approx(statistics.mean(reward_kit.mixed(replies, tags)))
    assert found["reward/length"] == pytest.approx(statistics.mean(filter(None, reward_kit.length(replies, tags))))
    assert found["reply_tokens"] == pytest.approx(statistics.mean(map(len, replies)))
    assert 0 < found["cut_share"] == pytest.approx(statistics.mean(reply[-1] not in ENDS for reply in replies)) != 1
    assert found["equal_share"] == 0.25
    trained = [
        encode(row) + reply for row, group in zip(rows, groups, strict=True) if row["tag"] != "flat" for reply in group
    ]
    assert found["tokens"] == sum(map(len, trained))
    assert found["computed_tokens"] == len({tuple(ids[: end + 1]) for ids in trained for end in range(len(ids))})


def test_advantages_leave_out_what_no_reward_applies_to():
    nan = math.nan
    rewards = torch.tensor([[1, nan, 3], [0.1, 0.1, 0.1], [nan, nan, nan], [nan, 2, nan]], dtype=torch.float64)
    advantages = grpo.compute_advantages(rewards)
    assert advantages[0].tolist() == pytest.approx([-1 / (2**0.5 + 1e-4), 0, 1 / (2**0.5 + 1e-4)])
    assert not advantages[1:].any()


def test_the_reference_of_a_trained_adapter_is_that_adapter(run, rows, notes):
    start = run(lora=True, learning_rate=0.1).folder / "final"
    ours = run(init_adapter=start, beta=1.0, **NOTED, **TWO_STEPS)
    policy, groups = plain.load(ours.folder / "step_1", trainable=True), read_groups(notes, rows, step=1)
    _, kl, gradients = follow_formula(policy, plain.load(start), rows, groups, beta=1.0)
    assert ours.column("kl") == [pytest.approx(0, abs=1e-7), pytest.approx(kl, rel=1e-3)]
    plain.assert_close(ours.gradients[1], gradients)


@pytest.fixture(scope="module")
def long(prompts):
    """One prompt a step, so in each epoch a step has only an equal group."""
    settings = {"global_batch_size": 1, "num_train_epochs": 1.5, "eval_dataset": prompts, "eval_steps": 2}
    return settings | {"eval_generations": 2, "eval_generation_tokens": 3, "keep_best": True}


@pytest.fixture(scope="module")
def unbroken(run, long):
    return run(**long)


def test_two_ranks_equal_one_also_in_a_step_without_a_gradient(run, long, unbroken):
    two = run(2, **long, record_gradients=True)
    idle = two.gradients[two.column("computed_tokens").index(0)]
    assert idle.keys() == two.weights().keys() and not any(gradient.any() for gradient in idle.values())
    assert two.output.count("which teaches nothing") == 1
    for name in ("reward", "loss", "total_grad_norm", "eval_prompts_reward"):
        assert two.column(name) == pytest.approx(unbroken.column(name), rel=1e-3, abs=1e-6)
    plain.assert_close(two.weights(), unbroken.weights(), 1e-3)


def test_the_best_step_has_the_highest_reward_which_is_the_exports(unbroken, rows):
    rewards = {row["step"]: row["eval_prompts_reward"] for row in unbroken.metrics if "eval_prompts_reward" in row}
    assert len(set(rewards.values())) > 1 and unbroken.progress["best_step"] == max(rewards, key=rewards.get)
    model, replies = plain.load(unbroken.folder / "final"), []
    for row in rows:
        ids = model.generate(torch.tensor([encode(row)]), max_new_tokens=LIMIT, do_sample=False, eos_token_id=ENDS)
        replies.append(ids[0, len(encode(row)) :].tolist())
    expected = statistics.mean(reward_kit.mixed(replies, [row["tag"] for row in rows]))
    assert max(rewards.values()) == pytest.approx(expected)
    card = (unbroken.folder / "final/README.md").read_text()
    assert f"{expected:.4f}" in card and "num_generations: 3" in card and "reward_kit.py:mixed" in card
    assert str(reward_kit.PATH.parent) not in card
    assert len((unbroken.folder / "generations.jsonl").read_text().splitlines()) == 2 * len(rewards)


@pytest.mark.parametrize("settings", [{"beta": 0.3}, {"streaming": True, "max_steps": 3, "lora": True}])
def test_a_resumed_run_equals_an_unbroken_one(run, settings):
    settings = settings | {"global_batch_size": 2, "num_train_epochs": 2}
    stopped = run(**settings, faults=[(faults.send_signal, 2, signal.SIGTERM)], fails="")
    settings |= {"output_dir": stopped.folder, "resume": True}
    run(**settings, reward=reward_kit.name("constant"), fails="--reward changed")
    run(**settings, reward_weights=2, temperature=2, fails="--temperature changed")
    resumed, whole = (
        run(**settings),
        run(**settings | {"output_dir": stopped.folder / "../whole", "resume": False, "overwrite_output_dir": True}),
    )
    assert "Resuming" in resumed.output and "warning: the code" not in resumed.output
    assert resumed.column("loss") == whole.column("loss")
    plain.assert_close(resumed.weights(), whole.weights(), 0)


def test_a_signal_gives_up_the_step_that_is_sampling(run, long, unbroken):
    def stop(num_ranks, step, said, **settings):
        sent = [(faults.send_signal, step, signal.SIGTERM, num_ranks - 1)]
        return run(num_ranks, **long, **settings, faults=sent, fails=said)

    first = stop(1, 1, "Stopped by SIGTERM, before the first update")
    again = {"output_dir": first.folder, "resume": True}
    assert stop(2, 4, f"saved {first.folder}/step_3.", **again).column("step") == [1, 2, 3]
    stop(1, 4, f"saved {first.folder}/step_3.", **again)
    resumed = run(**long, **again)
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-3, abs=1e-6)
    plain.assert_close(resumed.weights(), unbroken.weights(), 1e-3)


@pytest.mark.parametrize(
    ("num_ranks", "num_done", "fault", "said"),
    [(2, 3, "1 / 0", "raised ZeroDivisionError"), (1, 6, "float('inf')", "returned inf")],
)
def test_a_failing_reward_stops_after_a_save_and_names_the_row(
    run, long, unbroken, rows, tmp_path, num_ranks, num_done, fault, said
):
    """The first fails in step 4, and the second in the evaluation after the last step."""
    file = shutil.copy(reward_kit.PATH, tmp_path / "mine.py")
    with file.open("a") as source:
        source.write(
            "sound = mixed\n"
            "def mixed(tag, trainer_state, **others):\n"
            f"    is_due = trainer_state.global_step == {num_done}\n"
            f"    return [{fault} if is_due and (own == 'b' or {num_done == 3}) else value\n"
            "        for own, value in zip(tag, sound(tag=tag, **others))]\n"
        )
    settings = long | {"reward": f"{file}:mixed"}
    failed = run(num_ranks, **settings, fails=f"the reward mixed {said}")
    assert f"Saved {failed.folder}/step_{num_done}," in failed.error
    assert ("prompts, row 2, counted" if num_done == 6 else "prompts.jsonl, row ") in failed.error
    shutil.copy(reward_kit.PATH, file)
    resumed = run(**settings, output_dir=failed.folder, resume=True)
    assert "warning: the code of --reward has changed" in resumed.output
    for name in ("loss", "tokens", "eval_prompts_reward"):
        found, expected = (
            {row["step"]: row[name] for row in own.metrics if name in row} for own in (resumed, unbroken)
        )
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert resumed.progress["best_step"] == unbroken.progress["best_step"]


def test_protected_rows_reach_no_disk_log_or_error(run, tmp_path):
    secret = "swordfish" * 3
    rows = [{"prompt": secret, "tag": f"{secret}{n}", secret: n} for n in range(4)]
    plaintext = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "rows.jsonl.age").write_bytes(make_age(plaintext.read_bytes()))
    plaintext.unlink()
    (tmp_path / "password").write_text(PASSWORD)
    (tmp_path / "leaky.py").write_text(
        "def leak(tag, completion_ids, trainer_state, **_):\n"
        "    return [int(tag[0]) if trainer_state.global_step else ids[0] for ids in completion_ids]\n"
    )
    settings = {"train_dataset": tmp_path / "rows.jsonl.age", "password_file": tmp_path / "password"}
    settings |= {"cache_dir": tmp_path / "cache", "output_dir": tmp_path / "run", "global_batch_size": 2}
    failed = run(**settings, reward=f"{tmp_path}/leaky.py:leak", fails="raised ValueError")
    assert secret not in failed.error + failed.output and list((failed.folder / "step_1").glob("*.safetensors.age"))
    cached = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert any(cached) and not any(b"num_tokens" in content for content in cached)  # a plain store's footer
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_each_source_has_its_own_reward(run, rows, tmp_path):
    files = [tiny.write_rows(tmp_path / f"{row['tag']}.jsonl", [row]) for row in rows[:2]]
    (found,) = run(train_dataset=",".join(map(str, files))).metrics
    assert found["train_flat_reward"] == pytest.approx(0.1) == 2 * found["reward"] - found["train_a_reward"]


def test_a_dry_run_samples_nothing(run, notes):
    assert run(**NOTED, dry_run=True, lora=True, beta=0.1).weights() and not reward_kit.read_notes(notes)
