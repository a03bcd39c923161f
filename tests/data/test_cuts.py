"""What cutting loses, against the same rows left whole; `--max_length auto` without a model; and `inspect`."""

import re

import pytest
from data.data_kit import Labeller, chat, load, make_tokenizer, write_rows
from data.test_labels import FORGETFUL, think_tokenizer
from data.test_long_rows import make_chat
from transformers import LlamaConfig

import mydataset
from shardtune.data import tally as cuts
from shardtune.data.length import FITS
from shardtune.data.load import measure_longest
from shardtune.errors import UserError
from shardtune.files.rows import Row
from shardtune.options.data import DatasetOptions

ROWS = [
    {"messages": chat("q", "7" * (n % 5), "7" * 9 * (n % 7), "7" * 10 * (n % 4 + 1))} for n in range(1, 141) if n % 5
]


def list_samples(rows):
    return [sample for row in range(len(rows)) for sample in rows.samples(row)]


def count_labels(rows):
    return sum(sample.num_labels for sample in list_samples(rows))


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.jsonl", ROWS)


@pytest.fixture
def model(tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    LlamaConfig(max_position_embeddings=80).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("options", [{}, {"overlong": "drop"}, {"last_turn_only": True}, {"no_mask": True}])
def test_the_losses_are_the_difference_from_whole_rows(path, options):
    (whole, _), (kept, _) = load(path, **options), load(path, max_length=64, **options)
    counts = kept.count_cuts()
    assert counts["lost_labels"] == count_labels(whole) - count_labels(kept) > 0
    lengths = cuts.restore_lengths(kept.measure_sequences().tolist(), counts)
    assert sorted(lengths.elements()) == sorted(map(len, list_samples(whole)))
    warning = cuts.describe_losses(counts, DatasetOptions(train_dataset=(path,), max_length=64))
    assert f"loses {1 - count_labels(kept) / count_labels(whole):.0%} of the labels" in warning
    assert cuts.describe_losses(whole.count_cuts(), None) is None
    assert load(path, max_length=64, streaming=True, **options)[0].count_cuts() == counts


def test_a_sample_stands_for_a_large_file_and_inspect_measures_it_all(path, model, monkeypatch, capsys):
    monkeypatch.setattr(cuts, "NUM_MEASURED_ROWS", 32)
    (whole, _), (kept, _) = load(path), load(path, max_length=64)
    counts, num_lost = kept.count_cuts(), count_labels(whole) - count_labels(kept)
    assert counts["unmeasured"] > 20 and counts["lost_labels"] == pytest.approx(num_lost, rel=0.2)
    mydataset.main(["inspect", path, "--tokenizer_path", model, "--max_length", "64"])
    text, lengths = capsys.readouterr().out, [len(sample) for sample in list_samples(whole)]
    assert f"lost       {num_lost:,} labels" in text and f"longest {max(lengths)}, before cutting" in text
    bins = [(int(a), int(b), int(n), over) for a, b, n, over in re.findall(r"(\d+) to (\d+) +(\d+) #+( over)?", text)]
    assert sum(count for _, _, count, _ in bins) == len(ROWS)
    for start, end, count, over in bins:
        assert count == sum(start <= length <= end for length in lengths) and bool(over) == (end > 64)


def test_measuring_a_row_whose_history_is_rewritten_is_bounded(monkeypatch):
    monkeypatch.setattr(cuts, "NO_LIMIT", 3000)
    label = Labeller(think_tokenizer(FORGETFUL), max_length=100)
    label.encoder.encode_row(Row(0, "", {"messages": make_chat(300, reasoning_content="hm")}), label.tally, (), 1)
    assert 2000 < label.tally.counts["lost_tokens"] < 4000


def test_the_longest_is_of_sequences_and_not_of_rows(tmp_path):
    rows = [{"messages": make_chat(4, reasoning_content="hm")}]
    train, _ = load(write_rows(tmp_path / "a.jsonl", rows), tokenizer=think_tokenizer(FORGETFUL))
    assert len(train.samples(0)) == 4 and measure_longest(train, {}, 10**5) == max(map(len, train.samples(0)))


def test_inspect_takes_a_runs_config_and_options(path, model, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {model}\ntrain_dataset: {path}\nlora: true\nmax_length: auto\neval_fraction: 0.25\n"
    )
    mydataset.main(["inspect", "--config", str(config), "--learning_rate", "1", "--gradient_accumulation_steps", "3"])
    output = capsys.readouterr()
    assert "rows       112, and 84 in an epoch" in output.out and "a step of 6 rows" in output.out
    assert "--max_length auto is 80: the model's positions." in output.err and "--max_length 80 cuts" in output.out
    mydataset.main(["inspect", write_rows(tmp_path / "b.jsonl", ROWS[:4]), "--config", str(config), "--json"])
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_auto_is_a_frozen_folders_own_length_and_freezing_warns(path, model, tmp_path, capsys):
    mydataset.main(
        ["freeze", path, "--tokenizer_path", model, "--max_length=64", f"--output_dir={tmp_path / 'frozen'}"]
    )
    assert "warning: --max_length 64 cuts" in capsys.readouterr().err
    assert load(tmp_path / "frozen", max_length="auto")[0].fingerprint["--max_length"] == "64"
    assert max(len(item["labels"]) for item in mydataset.SupervisedDataset(path, model, "auto")) == 80


def test_by_default_a_long_row_is_whole_even_late_in_a_stream(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [*ROWS[:1] * 1001, {"messages": chat("q", "7" * 5000)}])
    streamed = load(path, streaming=True, shuffle_buffer=1)[0].take(1002)[-1][0]
    item = mydataset.SupervisedDataset(path, make_tokenizer())[1001]
    assert len(streamed) == len(item["labels"]) == load(path)[0].measure_longest() > 5000


def test_a_frozen_row_that_memory_has_no_room_for_is_refused(path, model, tmp_path):
    mydataset.main(["freeze", path, "--tokenizer_path", model, f"--output_dir={tmp_path / 'frozen'}"])
    settings = {"auto_length": True, "length_reason": FITS}
    with pytest.raises(UserError, match="Freeze it again with --max_length 64, or give --max_length 80 "):
        load(tmp_path / "frozen", max_length=64, **settings)
    assert load(tmp_path / "frozen", max_length=96, **settings)[0].measure_longest() == 80
