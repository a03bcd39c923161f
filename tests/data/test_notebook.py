"""What a Python caller may pass: numbers and paths as arguments, and rows in place of a file."""

import json
from pathlib import Path

import numpy as np
import pytest
from data.data_kit import make_tokenizer

import mydataset
from shardtune.errors import UserError
from shardtune.options.parse import option_values, read_options
from shardtune.options.training import TrainingOptions


def call_tool(name, arguments):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": name}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


ROWS = [
    call_tool("find", {"city": "Oslo"}),
    call_tool("sail", {"port": "Lima"}),
    {"messages": [{"role": "user", "content": "é\u2028?"}, {"role": "assistant", "content": "Aye"}], "tools": None},
]


@pytest.fixture
def tokens(tmp_path):
    tokenizer = make_tokenizer()

    def read(data, **options):
        dataset = mydataset.SupervisedDataset(data, tokenizer, sample_format="chatml", cache_dir=tmp_path, **options)
        return [(item["input_ids"].tolist(), item["labels"].tolist()) for item in dataset]

    return read


def test_rows_give_the_tokens_of_their_file(tokens, tmp_path):
    datasets = pytest.importorskip("datasets")
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    expected, table = tokens(path), datasets.Dataset.from_list(ROWS)
    assert len(expected) == 3
    assert tokens(ROWS) == tokens(table) == tokens(table.with_format("torch")) == expected
    assert tokens(tmp_path.glob("*.jsonl")) == expected
    # These share the table's files and differ in their rows, which the cache must see.
    assert tokens(table.select([2, 0])) == tokens([ROWS[2], ROWS[0]]) == [expected[2], expected[0]]
    assert tokens(table.with_transform(lambda batch: {"messages": [ROWS[2]["messages"]] * len(batch["tools"])})) == [
        expected[2]
    ] * len(ROWS)
    many = [{"prompt": f"q{number}", "completion": "a"} for number in range(600)]
    assert tokens(datasets.Dataset.from_list(many).select(range(599, -1, -1))) == tokens(many[::-1])
    with pytest.raises(UserError, match="the dataset, row 601: "):
        tokens(datasets.Dataset.from_list([*many, {"prompt": "q", "completion": None}]))
    with pytest.raises(UserError, match=r'DatasetDict.*splits\["train"\]'):
        tokens(datasets.DatasetDict(train=table))


def test_a_list_takes_numpys_values_and_names_a_bad_row(tokens):
    good = {"prompt": "q", "completion": "7"}
    assert tokens([{"prompt": np.str_("q"), "completion": np.int64(7), "note": float("nan")}]) == tokens([good])
    assert tokens([good | {"a": object(), "b": b""}], ignore_columns=["a", "b"]) == tokens([good])
    assert tokens([good, {"prompt": "q"}], skip_bad_rows=True) == tokens([good])
    for rows, message in [
        ([good, {"prompt": "q"}], "the list, row 2: .* no completion"),
        ([good, good | {"image": b"\x89PNG"}], "the list, row 2 holds .* bytes.*sft.py"),
        ([], "holds no rows"),
    ]:
        with pytest.raises(UserError, match=message):
            tokens(rows)


def test_a_system_prompt_opens_each_chat_that_has_none(tokens, tmp_path):
    plain, own = {"prompt": "q", "completion": "a"}, {"system": "Own.", "prompt": "q", "completion": "a"}
    given = [plain | {"system": "Be brief."}, own, {"text": "t"}]
    assert (
        tokens([plain, own, {"text": "t"}], system_prompt="Be brief.") == tokens(given) != tokens([plain, *given[1:]])
    )
    for name in "ab":  # the same bytes, so the cache must go by the prompt
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(plain)}\n{json.dumps(own)}")
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    chosen = {str(paths[1]): {"system_prompt": "Be brief."}}
    assert tokens(paths, dataset_options=chosen, max_samples=1) == tokens([plain, given[0]])
    assert tokens(paths, dataset_options={str(paths[1]): {"max_samples": 1}}) == tokens([plain, own, plain])
    with pytest.raises(UserError, match="takes system_prompt"):
        tokens(paths, dataset_options={"a.jsonl": {"roles": {}}})


def test_arguments_may_be_numbers_paths_lists_and_dicts():
    words = "--model_name_or_path m --train_dataset a,b --learning_rate 1e-5 --max_steps -1 --seed 3 --lora false"
    values = ["--model_name_or_path", Path("m"), "--train_dataset", [Path("a"), "b"], "--learning_rate", 1e-5]
    values += ["--max_steps", -1, "--seed", np.int64(3), "--lora", False, "--columns", {"text": "t"}]
    expected = option_values(read_options(TrainingOptions, [*words.split(), "--columns", "text=t"]))
    assert option_values(read_options(TrainingOptions, values)) == expected
    assert option_values(read_options(TrainingOptions, f"{words} --columns 'text=t'")) == expected
    with pytest.raises(UserError, match="of the type NoneType"):
        read_options(TrainingOptions, [*values, "--output_dir", None])


def test_a_command_takes_them_too(tmp_path, capsys):
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[2]))
    mydataset.main(["inspect", path, "--tokenizer_path", tmp_path / "tokenizer", "--max_length", 64, "--json"])
    assert json.loads(capsys.readouterr().out)["input_ids"]
