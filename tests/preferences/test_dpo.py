"""dpo.py against each loss's formula and TRL's trainers, and its reference through interruptions."""

import io
import json
import math
import shutil
import signal
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from files.file_kit import PASSWORD, make_age
from support import faults, pairs, plain, tiny
from support.copies import copy_with_a_change

import mydataset

PAIRS, HELD_OUT = pairs.make_pairs(6), pairs.make_pairs(3, seed=1)
RATED = pairs.rate(PAIRS)
COUNTED = [(pairs.count_reference_steps,)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    rows = {"pairs": PAIRS, "rated": RATED, "val": HELD_OUT}
    return {name: tiny.write_rows(folder / f"{name}.jsonl", own) for name, own in rows.items()}


@pytest.fixture(scope="module")
def dpo(train, files):
    def run(num_ranks=1, **settings):
        usual = {"train_dataset": files["pairs"], "global_batch_size": 6, "save_steps": 0}
        return train(num_ranks, script="dpo", **usual | settings)

    return run


@pytest.fixture(scope="module")
def tuned(train, files):
    """A model and an adapter that differ from their base. They like the replies more, so KTO's estimate is above 0."""
    settings = {
        "train_dataset": files["pairs"],
        "columns": "completion=chosen",
        "global_batch_size": 3,
        "save_steps": 0,
    }
    return {lora: train(lora=lora, lora_init="standard", **settings).folder / "final" for lora in (False, True)}


@pytest.mark.parametrize(
    ("loss", "num_ranks", "lora", "others"),
    [
        ({"label_smoothing": 0.1, "sft_weight": 0.3}, 1, False, {}),
        ({"beta": 0.05}, 2, True, {"micro_batch_tokens": 64, "cpu_offload": "on", "activation_checkpointing": "on"}),
        ({"length_normalize": True}, 2, False, {"cp_size": 2}),
        ({"loss_type": "ipo"}, 1, True, {"batching": "padded"}),
        ({"loss_type": "ipo", "length_normalize": True}, 2, False, {"faults": [(faults.shrink_rank_groups,)]}),
        ({"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1.0, "label_smoothing": 0.2}, 1, True, {}),
        ({"loss_type": "simpo", "beta": 2.0}, 2, False, {"batching": "packed"}),
        ({"loss_type": "orpo"}, 1, False, {"micro_batch_tokens": 64}),
        ({"loss_type": "orpo", "beta": 0.5, "sft_weight": 0.5}, 2, True, {}),
        ({"loss_type": "kto", "undesirable_weight": 1.5}, 1, True, {}),
        ({"loss_type": "kto", "desirable_weight": 0.7, "rated": True}, 2, False, {"micro_batch_tokens": 64}),
    ],
)
def test_loss_and_gradient_are_the_papers(dpo, models, tuned, files, loss, num_ranks, lora, others):
    loss = dict(loss)
    name, rows = ("rated", RATED) if loss.pop("rated", False) else ("pairs", PAIRS)
    start = {"init_adapter" if lora else "model_name_or_path": tuned[lora], "ref_model_name_or_path": models()}
    run = dpo(num_ranks, record_gradients=True, train_dataset=files[name], **start, **loss, **others)
    expected, gradients, kl = pairs.compute_gradients(tuned[lora], models(), rows, **loss)
    assert run.column("loss") == [pytest.approx(expected, rel=2e-5)]
    plain.assert_close(run.gradients[0], gradients)
    assert kl is None or (kl > 0.1 and run.column("kl") == [pytest.approx(kl, rel=1e-4)])


def test_trls_trainers_give_the_same_losses(models, tuned, tmp_path):
    import datasets
    import trl
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    tokenizer, (model, frozen) = tiny.make_tokenizer(), map(plain.load, (tuned[False], models()))

    def run_trl(kind, rows, **settings):
        rendered = [
            row | {"prompt": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)}
            for row in rows
        ]
        table = datasets.Dataset.from_list(rendered)
        config = getattr(trl, f"{kind}Config")(
            tmp_path, use_cpu=True, bf16=False, report_to="none", per_device_train_batch_size=len(rows),
            per_device_eval_batch_size=len(rows), **settings,
        )  # fmt: skip
        trainer = getattr(trl, f"{kind}Trainer")(
            plain.load(tuned[False]), plain.load(models()), config,
            train_dataset=table, eval_dataset=table, processing_class=tokenizer,
        )  # fmt: skip
        return trainer.compute_loss(trainer.model, next(iter(trainer.get_eval_dataloader()))).item()  # in order

    def run_ours(rows=PAIRS, **settings):  # the formulas that dpo.py is held to above
        return pytest.approx(pairs.compute_gradients(tuned[False], models(), rows, **settings)[0], rel=1e-4)

    assert run_trl("DPO", PAIRS, loss_type=["sigmoid"]) == run_ours()
    assert run_trl("DPO", PAIRS, loss_type=["ipo"]) == run_ours(loss_type="ipo", length_normalize=True)
    assert run_trl("KTO", pairs.shuffle(RATED)) == run_ours(RATED, loss_type="kto")
    means = [
        torch.stack([torch.div(*pairs.score(model, row["prompt"], row[side])) for row in PAIRS]).detach()
        for side in ("chosen", "rejected")
    ]
    settings = {"beta": 0.7, "simpo_gamma": 0.4, "label_smoothing": 0.0}
    trainer = types.SimpleNamespace(loss_type="simpo", alpha=0.0, accelerator=frozen, **settings)
    assert CPOTrainer.cpo_loss(trainer, *means)[0].mean().item() == run_ours(loss_type="simpo", **settings)
    # Its plain loss also counts the prompt's tokens, so only the odds ratio is the same.
    assert -ORPOTrainer.odds_ratio_loss(trainer, *means)[0].mean().item() == run_ours(
        loss_type="orpo", sft_weight=0, **settings
    )


def test_metrics_count_each_pair_once_and_each_prompt_is_computed_once(dpo, models, tuned, files):
    settings = {"eval_dataset": files["val"], "eval_on_start": True, "eval_generations": 1, "eval_generation_tokens": 2}
    run = dpo(2, ref_model_name_or_path=tuned[True], **settings)
    assert (
        json.loads((run.folder / "generations.jsonl").read_text().splitlines()[0])["reference"] == HELD_OUT[0]["chosen"]
    )
    model, frozen = plain.load(models()), plain.load(tuned[True])
    with torch.no_grad():
        now, was = (
            np.array([[pairs.score(own, row["prompt"], row[s])[0] for s in ("chosen", "rejected")] for row in HELD_OUT])
            for own in (model, frozen)
        )
    rewards = 0.1 * (now - was)
    margins = rewards[:, 0] - rewards[:, 1]
    expected = {
        "loss": np.logaddexp(0, -margins), "reward_accuracy": margins > 0, "reward_margin": margins,
        "chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1],
        "chosen_logp": now[:, 0], "rejected_logp": now[:, 1],
    }  # fmt: skip
    for name, values in expected.items():
        assert run.metrics[0][f"eval_val_{name}"] == pytest.approx(values.mean(), rel=1e-4), name
        assert name in run.metrics[1]

    (step,) = dpo(lora=True, lora_init="olora", config_overrides="attention_dropout=0.5").metrics
    assert step["loss"] == pytest.approx(math.log(2), abs=1e-12) and step["chosen_reward"] == 0
    chats = (
        [*row["prompt"], {"role": "assistant", "content": row[s]}] for row in PAIRS for s in ("chosen", "rejected")
    )
    sequences = [plain.encode(tiny.make_tokenizer(), {"messages": chat})[0] for chat in chats]
    assert step["tokens"] == sum(map(len, sequences))
    assert step["computed_tokens"] == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})


@pytest.mark.parametrize("others", [{"lora": True}, {"loss_type": "kto", "streaming": True, "max_steps": 6}])
def test_a_run_that_is_stopped_twice_ends_as_an_unbroken_one(dpo, files, tmp_path, others):
    settings = {"global_batch_size": 2, "num_train_epochs": 2, "eval_dataset": files["val"], "eval_steps": 3} | others
    unbroken = dpo(faults=COUNTED, **settings)
    num_steps = unbroken.notes["reference_steps"]
    assert num_steps == (3 if "lora" in others else 6) + 2

    settings |= {"output_dir": tmp_path / "run", "resume": True}
    stop = [*COUNTED, (faults.send_signal, 2, signal.SIGTERM)]
    in_the_pass = dpo(faults=stop, fails="reference.partial. Run the same command", **settings)
    stop = [*COUNTED, (pairs.signal_in_training, 2)]
    in_training = dpo(faults=stop, fails="step_2", **settings)
    assert (in_the_pass.notes["reference_steps"], in_training.notes["reference_steps"]) == (2, num_steps - 2)
    assert not (tmp_path / "run/reference.partial").exists()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    resumed = dpo(faults=COUNTED, **settings)
    assert "reference_steps" not in resumed.notes and resumed.column("loss") == unbroken.column("loss")
    assert all(map(torch.equal, resumed.weights().values(), unbroken.weights().values()))
    on_two = dpo(2, **settings | {"output_dir": tmp_path / "copy"})
    assert on_two.column("eval_val_loss") == pytest.approx(unbroken.column("eval_val_loss"), rel=1e-3)
    dpo(fails="--beta changed", beta=0.2, **settings)


@pytest.mark.parametrize("encrypts", [True, False])
def test_protected_data_has_an_encrypted_reference_that_extending_completes(dpo, files, tmp_path, encrypts):
    (tmp_path / "pairs.jsonl.age").write_bytes(make_age(files["pairs"].read_bytes()))
    (tmp_path / "password").write_text(PASSWORD)
    settings = {
        "train_dataset": tmp_path / "pairs.jsonl.age", "password_file": tmp_path / "password", "global_batch_size": 2,
        "output_dir": tmp_path / "run", "resume": True, "save_steps": 2, "faults": COUNTED, "lora": True,
        "encrypt_weights": encrypts,
    }  # fmt: skip
    assert dpo(2, max_steps=2, **settings).notes["reference_steps"] == 2
    assert not any(b"logps" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    extended = dpo(2, extend=True, **settings)
    assert extended.notes["reference_steps"] == 1
    assert extended.column("loss") == dpo(2, global_batch_size=2, lora=True).column("loss")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_table_is_taken_only_if_whole_and_of_this_model(dpo, models, tmp_path, version):
    content = (Path(__file__).parent / f"reference_v{version}.npz").read_bytes()
    assert json.loads(np.load(io.BytesIO(content))["progress"].item())["version"] == version
    stretched = shutil.copytree(models(), tmp_path / "stretched")
    config = json.loads((stretched / "config.json").read_text())
    (stretched / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    cases = {
        "whole": {}, "cut": {}, "overwritten": {"overwrite_output_dir": True}, "dtype": {"dtype": "bf16"},
        "weights": {"model_name_or_path": copy_with_a_change(models(), tmp_path / "tuned")},
        "config": {"model_name_or_path": stretched},
    }  # fmt: skip
    for name, settings in cases.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "reference.partial").write_bytes(content[:-40] if name == "cut" else content)
        run = dpo(output_dir=tmp_path / name, faults=COUNTED, max_length=1024, **settings)
        assert run.notes.get("reference_steps") == (None if name == "whole" else 1), name
        assert run.column("loss") == [pytest.approx(math.log(2), abs=1e-4)], name


def test_a_resume_in_another_type_computes_the_table_again(dpo):
    settings = {"learning_rate": 0, "global_batch_size": 3}
    checkpoint = dpo(dtype="bf16", save_steps=1, **settings).folder / "step_1"
    run = dpo(resume=checkpoint, dtype="fp32", **settings)
    assert "computed in bfloat16" in run.output and run.column("loss")[1] == pytest.approx(math.log(2), abs=1e-6)


def test_any_script_s_overwrite_removes_an_interrupted_pass(train, tmp_path):
    stored = Path(shutil.copy(Path(__file__).parent / "reference_v2.npz", tmp_path / "reference.partial"))
    train(output_dir=tmp_path, overwrite_output_dir=True, max_steps=1)
    assert not stored.exists()


def test_a_dry_run_keeps_an_interrupted_pass(dpo, tmp_path):
    stored = Path(shutil.copy(Path(__file__).parent / "reference_v1.npz", tmp_path / "reference.partial"))
    dpo(output_dir=tmp_path, dry_run=True)
    assert stored.exists()


def test_a_named_reference_is_freed_and_may_move_but_not_change(dpo, models, tuned, tmp_path):
    first, second = (shutil.copytree(tuned[True], tmp_path / name) for name in ("first", "second"))
    settings = {"lora": True, "lora_r": 2, "global_batch_size": 3, "save_steps": 1, "ref_model_name_or_path": first}
    on_nodes = {1: {"ref_model_name_or_path": second}}
    whole = dpo(2, per_rank=on_nodes, faults=[(pairs.count_live_models,)], **settings)
    assert whole.notes["live_models"] == [0, 0]
    assert "loss_type: dpo" in (whole.folder / "final/README.md").read_text()
    for other in (first, tuned[False]):
        on_nodes = {1: {"ref_model_name_or_path": other}}
        dpo(2, ref_model_name_or_path=models(), per_rank=on_nodes, fails="differs from rank 0 in the reference")

    shutil.rmtree(first)
    settings |= {"resume": whole.folder / "step_1", "save_steps": 0, "faults": COUNTED}
    for path in (first, second):  # gone, and moved
        resumed = dpo(**settings | {"ref_model_name_or_path": path})
        assert "reference_steps" not in resumed.notes
        assert resumed.column("loss") == pytest.approx(whole.column("loss"), rel=1e-4)
    dpo(fails="not the one that this run began with", **settings | {"ref_model_name_or_path": models()})
    dpo(fails="--ref_model_name_or_path changed", **settings | {"ref_model_name_or_path": None})
    dpo(fails="This run would remove --ref_model_name_or_path", output_dir=whole.folder, overwrite_output_dir=True,
        ref_model_name_or_path=whole.folder / "final")  # fmt: skip


def test_four_bits_and_a_model_with_few_positions_train(dpo, models):
    run = dpo(lora=True, load_in_4bit=True, num_train_epochs=3)
    assert run.column("loss")[0] == pytest.approx(math.log(2)) and run.column("loss")[2] < 0.6
    assert dpo(model_name_or_path=models("gpt2", max_position_embeddings=100), max_length=100).metrics


def test_mistakes_are_named(dpo, train, models, files, tmp_path):
    dpo(2, train_dataset=files["rated"], fails="line 1: the row rates one reply, and this loss compares two. Use")
    dpo(model_name_or_path=models("long_rope"), loss_type="simpo", dry_run=True, fails="Set --max_length 80")
    one_row = {"global_batch_size": None, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    dpo(loss_type="kto", fails="--global_batch_size of 2 or more", **one_row)
    absent = dpo(ref_model_name_or_path=tmp_path / "absent", per_device_eval_batch_size=1, fails="The reference path")
    assert "--per_device_eval_batch_size has no effect" in absent.output
    assert "dpo.py`" in train(train_dataset=files["pairs"], fails="the row is a preference pair").error
    other = shutil.copytree(models(), tmp_path / "other")
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    dpo(2, ref_model_name_or_path=other, fails="has another tokenizer")


def test_inspect_shows_both_sides_and_frozen_pairs_train_alike(dpo, train, models, files, tmp_path, capsys):
    mydataset.main(["inspect", str(files["pairs"]), "--tokenizer_path", str(models()), "--num_shown", "1"])
    shown = capsys.readouterr().out
    assert all(
        f"row 0, {side}, " in shown and f"[[{PAIRS[0][side]}<|im_end|>]]" in shown for side in ("chosen", "rejected")
    )
    tokenizer = ["--tokenizer_path", str(models())]
    mydataset.main(["inspect", "--preferences", str(files["rated"]), *tokenizer, "--loss_type", "kto", "--json"])
    sides = [json.loads(line)["side"] for line in capsys.readouterr().out.splitlines()]
    assert sides == ["chosen" if row["label"] else "rejected" for row in RATED]
    for name, flags in (("pairs", []), ("rated", ["--preferences"])):
        frozen = ["--eval_fraction", "0", "--output_dir", str(tmp_path / name)]
        mydataset.main(["freeze", *flags, str(files[name]), *tokenizer, *frozen])
    losses = [dpo(train_dataset=rows, loss_type="orpo").column("loss") for rows in (files["pairs"], tmp_path / "pairs")]
    assert losses[0] == losses[1]
    dpo(2, train_dataset=tmp_path / "rated", fails="Use --loss_type kto")
    train(train_dataset=tmp_path / "pairs", fails="holds preferences")


def test_the_budget_holds_the_largest_pair_and_grows_no_further(dpo, tmp_path):
    row = {"prompt": "p", "chosen": "a" * 700, "rejected": "b" * 600}
    run = dpo(train_dataset=tiny.write_rows(tmp_path / "long.jsonl", [row]), loss_type="simpo")
    assert run.config["choices"]["memory"]["micro_batch_tokens"] == run.column("tokens")[0]
