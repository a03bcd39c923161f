"""distill.py on real ranks, against the formula through both models' own logits."""

import contextlib
import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from files.file_kit import make_age
from support import faults, plain, tiny
from support.ranks import ROOT

import distill
import infer
from shardtune.distillation.teacher import Teacher
from shardtune.model.kernels import loss
from shardtune.options.parse import spell_options

ROWS, HELD_OUT = tiny.make_rows(10), tiny.make_rows(3, seed=1)
WIDER = {"hidden_size": 48, "num_hidden_layers": 3}


@pytest.fixture(scope="module")
def teacher(models):
    return models("llama", **WIDER)


@pytest.fixture
def run(train, teacher):
    usual = {"script": "distill", "teacher_model_name_or_path": teacher, "global_batch_size": 10, "save_steps": 0}
    return lambda *args, **settings: train(*args, **usual | settings)


def compute_losses(student, teacher, rows, kl_direction="forward", temperature=1.0):
    """Return the mean plain loss and KL, one sequence at a time."""
    plains, kls = [], []
    for ids, labels in (plain.encode(tiny.make_tokenizer(), row) for row in rows):
        targets = torch.tensor(labels[1:])
        own, theirs = (
            model(input_ids=torch.tensor([ids])).logits[0, :-1][targets >= 0] for model in (student, teacher)
        )
        plains.append(F.cross_entropy(own, targets[targets >= 0], reduction="none"))
        shared = min(own.size(1), theirs.size(1))
        q, p = (torch.distributions.Categorical(logits=x[:, :shared] / temperature) for x in (own, theirs))
        kls.append(torch.distributions.kl_divergence(*((p, q) if kl_direction == "forward" else (q, p))))
    return torch.cat(plains).mean(), torch.cat(kls).mean()


def assert_follows_formula(run, student, teacher, kl_weight=0.5, **kl_options):
    student, teacher = plain.load(student, trainable=True), plain.load(teacher).requires_grad_(False)
    plain_loss, kl = compute_losses(student, teacher, ROWS, **kl_options)
    total = (1 - kl_weight) * plain_loss + kl_weight * kl_options.get("temperature", 1) ** 2 * kl
    total.backward()
    found = [run.column(name)[0] for name in ("loss", "plain_loss", "kl_loss")]
    assert kl > 0.05 and found == pytest.approx([total.item(), plain_loss.item(), kl.item()], rel=1e-5)
    named = ((name.removeprefix("base_model.model."), weight.grad) for name, weight in student.named_parameters())
    plain.assert_close(run.gradients[0], {name: gradient for name, gradient in named if gradient is not None})


def add_adapter(base, folder):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(plain.load(base), config).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def watch_chunks(world, run):
    """Make chunks small, and note each one's size, and whether the teacher's layers were cut up."""
    compute_logits, sizes = Teacher.compute_logits, run.notes.setdefault("sizes", [])

    def note(teacher, states):
        sizes.append(len(states))
        run.notes["is_sharded"] = all(hasattr(w, "to_local") for w in teacher.list_layers()[0].parameters())
        return compute_logits(teacher, states)

    with mock.patch.object(loss, "count_chunk_rows", lambda *_: 50), mock.patch.object(Teacher, "compute_logits", note):
        yield


def test_a_full_student_on_one_rank_and_its_held_out_losses(run, models, teacher, data):
    done = run(record_gradients=True, eval_dataset=data / "val.jsonl", max_length="auto", faults=[(watch_chunks,)])
    assert_follows_formula(done, models(), teacher)
    assert done.column("token_accuracy") and done.column("eval_val_token_accuracy")
    assert done.path["batching"] == "tree" and done.column("computed_tokens") < done.column("tokens")
    assert max(done.notes["sizes"]) == 50 and done.output.count("Self-check passed with shared prefixes") == 2
    expected = compute_losses(plain.load(done.folder / "final"), plain.load(teacher), HELD_OUT)
    found = done.column("eval_val_loss") + done.column("eval_val_kl_loss")
    assert found == pytest.approx([value.item() for value in expected], rel=1e-5)


def test_a_lora_student_on_two_ranks_from_a_sharded_teacher_with_capped_logits_and_a_padded_head(run, models, tmp_path):
    adapter, teacher = add_adapter(models(), tmp_path), models("gemma2", vocab_size=272)
    mix = {"kl_direction": "reverse", "temperature": 2.0, "kl_weight": 0.7}
    settings = {"teacher_model_name_or_path": teacher, "init_adapter": adapter, "lora_r": None, "reshard": "on"}
    settings |= {"micro_batch_tokens": 200, "activation_checkpointing": "on", "faults": [(watch_chunks,)]}
    done = run(2, record_gradients=True, **settings | mix)
    assert_follows_formula(done, adapter, teacher, **mix)
    assert done.notes["is_sharded"] and "Turned off" not in done.output


@pytest.mark.parametrize(
    ("student", "teacher", "who"), [("llama", "no_sdpa", "student"), ("no_sdpa", "moe", "teacher")]
)
def test_both_step_down_if_one_cannot_run_a_tree(run, models, student, teacher, who):
    paths = {"model_name_or_path": models(student), "teacher_model_name_or_path": models(teacher)}
    done = run(record_gradients=True, kl_weight=1, temperature=0.5, **paths)
    assert_follows_formula(done, *paths.values(), kl_weight=1, temperature=0.5)
    assert f"the {who} takes padded rows too" in done.output


def test_the_students_table_may_be_the_larger(run, models):
    student, teacher = models("llama", vocab_size=320), models("gemma2", vocab_size=272)
    done = run(record_gradients=True, model_name_or_path=student, teacher_model_name_or_path=teacher)
    assert_follows_formula(done, student, teacher)


@contextlib.contextmanager
def break_the_loss(world, run):
    with mock.patch.object(Teacher, "compute_logits", side_effect=IndexError("no such row")):
        yield


def test_an_error_in_the_trial_step_is_not_blamed_on_memory(run):
    failed = run(faults=[(break_the_loss,)], fails="made-up tokens fails: IndexError: no such row.")
    assert "--micro_batch_tokens" not in failed.output


def test_a_teacher_may_be_an_adapter(run, models, teacher, tmp_path):
    adapter = add_adapter(teacher, tmp_path)
    assert_follows_formula(run(record_gradients=True, teacher_model_name_or_path=adapter), models(), adapter)


def test_a_dump_stands_in_for_the_teachers_layers(run, models, teacher, data, tmp_path):
    source = {"model_name_or_path": teacher, "train_dataset": data / "train.jsonl", "eval_fraction": 0}
    infer.main(["dump", *spell_options(source | {"method": "standalone", "output_dir": tmp_path / "states"})])
    for num_ranks in (1, 2):
        done = run(num_ranks, cp_size=num_ranks, record_gradients=True, train_dataset=tmp_path / "states")
        assert_follows_formula(done, models(), teacher)
    run(train_dataset=tmp_path / "states", teacher_model_name_or_path=models(), fails="comes from another target")
    infer.main(["dump", *spell_options(source | {"top_k": 5, "output_dir": tmp_path / "top"})])
    run(train_dataset=tmp_path / "top", fails="KL needs whole logits")


def test_encrypted_data_resumes_exactly_with_the_same_teacher_and_loss(run, models, data, tmp_path):
    (tmp_path / "rows.jsonl.age").write_bytes(make_age((data / "train.jsonl").read_bytes(), "open"))
    (tmp_path / "password").write_text("open")
    settings = {"train_dataset": tmp_path / "rows.jsonl.age", "password_file": tmp_path / "password"}
    settings |= {"lora": True, "lora_dropout": 0.1, "global_batch_size": 4, "save_steps": 1}
    whole = run(2, faults=[(faults.save_only_at, 1)], **settings)
    settings |= {"resume": whole.folder / "step_1", "save_steps": 0}
    resumed = run(2, **settings)
    assert len(resumed.column("kl_loss")) == 3 and resumed.column("kl_loss") == whole.column("kl_loss")
    plain.assert_close(resumed.weights(), whole.weights(), tolerance=0)
    run(temperature=2, fails="--temperature changed", **settings)
    run(teacher_model_name_or_path=models(), fails="the teacher changed", **settings)


def test_what_cannot_teach_is_refused(run, models, teacher, tmp_path):
    def respell(name, old, new):
        folder = shutil.copytree(teacher, tmp_path / name)
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace(json.dumps(old), json.dumps(new)))
        return folder

    foreign, renamed = respell("foreign", "z", "zz"), respell("renamed", "<|endoftext|>", "<think>")
    run(2, teacher_model_name_or_path=foreign, fails="1 of the tokens of")
    run(teacher_model_name_or_path=foreign, tokenizer_path=foreign, fails="another id or none in the teacher")
    run(teacher_model_name_or_path=renamed, fails=f"--tokenizer_path {renamed}")
    run(teacher_model_name_or_path=renamed, tokenizer_path=renamed, dry_run=True)
    run(sample_format="fourfourml", fails="a Jinja file that needs no new token")
    run(teacher_model_name_or_path=tmp_path / "absent", fails="absent is not a folder")
    short = {"teacher_model_name_or_path": models("gpt2", max_position_embeddings=32)}
    run(fails="only 32 positions", max_length=1024, **short)
    assert "auto is 32: the teacher's positions" in run(max_length="auto", dry_run=True, **short).output
    run(kl_weight=1.5, fails="at most 1")


def test_the_estimate_counts_the_teacher_as_frozen(models, teacher, capsys):
    paths = {"model_name_or_path": models(), "teacher_model_name_or_path": teacher}
    distill.main(spell_options(paths | {"config": ROOT / "configs/distill_demo.yaml", "estimate": True}))
    num_frozen = sum(plain.load(path).num_parameters() for path in paths.values())
    assert f"and {num_frozen:,} frozen" in capsys.readouterr().out
