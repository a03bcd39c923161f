"""--where, --skip_rows and --deduplicate give the rows of a file that was cleaned by hand, and repeats are counted."""

import json
import re

import pytest
from data.data_kit import all_rows, as_lists, chat, load, make_tokenizer, write_chats, write_rows
from files.file_kit import PASSWORD, make_age

import mydataset
from shardtune.data.load import load_datasets
from shardtune.data.pairs import PairFormat
from shardtune.data.tokenizer import make_chat_format
from shardtune.errors import UserError
from shardtune.files.rows import read_rows
from shardtune.files.sources import find_sources
from shardtune.options.data import DatasetOptions
from shardtune.options.files import FileOptions
from shardtune.options.parse import parse_options
from shardtune.world import World

ROWS = [
    {"text": "0", "public": True, "status": "Open", "score": 10, "meta": {"lang": "en"}, "tags": ["vip", "a"]},
    {"text": "1", "public": "FALSE", "status": "SPAM ", "score": "9", "meta": '{"lang": "de"}', "tags": []},
    {"text": "2", "public": "t", "status": None, "score": 2.5, "meta.lang": "EN", "tags": '["VIP"]'},
    {"text": "3", "Public": 0, "status": "in progress", "score": "", "id": 9007199254740993},
    {"text": "4", "id": 9007199254740992},
]


def keep(path, where, *others):
    options = parse_options(FileOptions, ["--where", where, *others])
    return list(read_rows(find_sources(str(path))[0], options, None))


def list_numbers(dataset):
    return [dataset.locate(row)[1] for row in range(len(dataset))]


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def run_command(tokenizer, tmp_path, capsys):
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    def run(*words):
        capsys.readouterr()
        mydataset.main([*map(str, words), "--tokenizer_path", str(tmp_path / "tokenizer")])
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("public=true", "02"), ("public!=true", "134"), ("PUBLIC = no", "13"), ("public?=1", "024"),
        ("status!=spam", "0234"), ("status=open|In Progress", "03"), ("status=null", "24"), ("status!=", "013"),
        ("score>9", "0"), ("score<=9", "12"), ("score==2.50", "2"), ("score?>=1e1", "034"),
        ("id=9007199254740993", "3"), ("meta.lang=en", "02"), ("meta.lang='de'", "1"), ("tags=vip", "02"),
        ("tags!=vip", "134"), ("tags[1]=a", "0"), ("public=true,score<5", "2"), ("status=__import__('os')", ""),
    ],
)  # fmt: skip
def test_conditions(tmp_path, where, expected):
    assert "".join(row.fields["text"] for row in keep(write_rows(tmp_path / "a.jsonl", ROWS), where)) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("score", "in quotes"), ("=3", "is none"), ("score=>3", "is none"), ("score>high", "one number"),
        ("a=1 and b=2", "two conditions"), ("staus!=spam", "Did you mean status?"), ("meta.land=en", "No row of"),
        ("status!=spam public=true", "two conditions"), ("status!=spam & score > 3", "two conditions"),
    ],
)  # fmt: skip
def test_a_condition_that_cannot_be_meant_is_refused(tmp_path, where, message):
    with pytest.raises(UserError, match=re.escape(message)):
        keep(write_rows(tmp_path / "a.jsonl", ROWS), where)


@pytest.mark.parametrize("positional", [(), ("train_dataset",)])
def test_where_and_skip_rows_add_up_if_given_twice(positional):
    words = ["--train_dataset"] if not positional else []
    words += ["a.jsonl", "--where", "a=1", "--skip_rows", "1", "--where=b=2,c=3", "--skip_rows", "4-5"]
    options = parse_options(DatasetOptions, words, positional=positional)
    assert (options.where, options.skip_rows) == (("a=1", "b=2", "c=3"), ("1", "4-5"))


def test_text_is_not_compared_as_a_number(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a", "n": "secret", "kind": "x"}])
    (row,) = keep(path, "n>1")
    assert "no number" in row.error and "secret" not in row.error and keep(path, "n>1,kind=y") == []


@pytest.mark.parametrize(("reply", "others"), [("assistant", ()), ("said", ("--columns", "completion=said"))])
def test_a_path_through_a_chat_chooses_its_exchanges(tmp_path, reply, others):
    turns = [{"user": "Q", reply: "A", "public": True}, {"user": "Q", reply: "hush", "public": False}]
    (row,) = keep(write_rows(tmp_path / "a.jsonl", [{"turns": turns}]), "turns.public=true", *others)
    assert row.fields == {"turns": turns[:1]}


def test_internal_notes_are_left_out_of_an_encrypted_export(tmp_path, tokenizer, capsys):
    table = (
        "ticket,role,body,public\n7,assistant,hush,false\n8,user,Q,true\n8,assistant,hush,false\n8,assistant,A,TRUE\n"
    )
    (tmp_path / "a.csv.age").write_bytes(make_age(table.encode()))
    options = {"tokenizer": tokenizer, "password": PASSWORD, "group_by": ("ticket",)}
    whole, _ = load(tmp_path / "a.csv.age", **options)
    rows, _ = load(tmp_path / "a.csv.age", where=("public=true",), **options)
    expected, _ = load(write_rows(tmp_path / "b.jsonl", [{"messages": chat("Q", "A")}]), tokenizer=tokenizer)
    assert all_rows(rows) == all_rows(expected) != all_rows(whole) and list_numbers(rows) == [1]
    printed = capsys.readouterr().err
    assert "leaves out 2 messages" in printed and "1 left out by --where" in printed and "hush" not in printed


@pytest.mark.parametrize("store", [list, json.dumps])
def test_a_path_through_a_chat_chooses_its_messages(tmp_path, store):
    messages = [message | {"public": number != 1} for number, message in enumerate(chat("Q", "hush", "R", "A"))]
    path = write_rows(tmp_path / "a.jsonl", [{"messages": store(own)} for own in (messages, messages[1:2])])
    assert [row.fields for row in keep(path, "messages.public=true")] == [{"messages": messages[:1] + messages[2:]}]


def test_a_ticket_whose_only_reply_is_an_internal_note_is_left_out(tmp_path):
    tickets = [[message | {"public": message["content"] != "hush"} for message in chat("Q", a)] for a in ("hush", "A")]
    nested = write_rows(tmp_path / "a.jsonl", [{"messages": messages} for messages in tickets])
    flat = write_rows(
        tmp_path / "b.jsonl", [each | {"id": n} for n, messages in enumerate(tickets) for each in messages]
    )
    for rows in (keep(nested, "messages.public=true"), keep(flat, "public=true", "--group_by", "id")):
        assert [(row.index, row.error) for row in rows] == [(1, None)]


def test_a_key_of_the_messages_is_asked_for_by_its_path(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [message | {"public": True} for message in chat("Q", "A")]}])
    with pytest.raises(UserError, match=r"whole path, as in messages\.public\.$"):  # public?=true would keep every note
        keep(path, "public=true")


def test_a_stream_and_prepared_rows_leave_out_the_same(tmp_path, tokenizer):
    rows = [{"text": f"row {number}", "n": number % 4} for number in range(12)]
    (tmp_path / "folder").mkdir()
    for name, own in (("folder/a", rows[:3]), ("folder/b", rows[3:7]), ("c", rows[7:])):
        write_rows(tmp_path / f"{name}.jsonl", own)
    paths, options = (tmp_path / "folder", tmp_path / "c.jsonl"), {"where": ("n!=1",), "skip_rows": ("7-8", "4", "11")}
    prepared, _ = load(*paths, tokenizer=tokenizer, **options)
    assert list_numbers(prepared) == [0, 2, 3, 6, 10]
    first, second = (load(*paths, tokenizer=tokenizer, streaming=True, shuffle_buffer=2, **options)[0] for _ in "12")
    taken = first.take(2)
    second.restore(first.state())
    assert sorted(map(as_lists, taken + second.take(9))) == sorted(all_rows(prepared))
    with pytest.raises(UserError, match="names row 12, and the last row of the data is 11"):
        load(*paths, tokenizer=tokenizer, skip_rows=("12",))
    with pytest.raises(UserError, match="--deduplicate must remember"):
        load(*paths, tokenizer=tokenizer, streaming=True, deduplicate=True)


def test_only_where_makes_a_new_cache_entry_and_each_changes_the_fingerprint(tmp_path, tokenizer, preparations):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    choices = [{}, {"skip_rows": ("1", "2")}, {"deduplicate": True}, {"where": ("score>1",)}, {"skip_rows": ("1-2",)}]
    plain, *others, again = (load(path, tokenizer=tokenizer, **each)[0].fingerprint for each in choices)
    assert [each.keys() - plain.keys() for each in others] == [{"--skip_rows"}, {"--deduplicate"}, {"--where"}]
    assert again == others[0] and len(preparations) == 2


def test_copies_are_whole_rows_with_the_same_labels(tmp_path, tokenizer, capsys):
    question, answer = chat("q", "a")
    rows = [
        {"messages": [question, answer]}, {"prompt": "q", "completion": "a"}, {"messages": chat("q", "b")},
        {"messages": [question, answer], "weight": 2}, {"text": "x" * 200}, {"text": "x" * 200}, {"text": "x" * 199},
        {"text": "xy" * 100}, {"text": "yx" * 100},
    ]  # fmt: skip
    paths = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[2:3])
    options = {"tokenizer": tokenizer, "takes_weights": True, "max_length": 50}
    counted, _ = load(*paths, **options)
    assert counted.num_copies == 3 and "3 of 10, such as row 1 of row 0. --dedup" in capsys.readouterr().err
    assert set(list_numbers(counted)) == set(range(10)) and load(*paths, streaming=True, **options)[0].num_copies == 3
    assert set(list_numbers(load(*paths, deduplicate=True, **options)[0])) == {0, 2, 3, 4, 6, 7, 8}
    assert set(list_numbers(load(*paths, deduplicate=True, skip_rows=("0",), **options)[0])) == {1, 2, 3, 4, 6, 7, 8}
    items = mydataset.SupervisedDataset(paths[1:] * 3, tokenizer, deduplicate=True, skip_rows=0)
    assert list_numbers(items) == [1]


def test_skipping_moves_no_other_row_across_the_split(tmp_path, tokenizer):
    path = write_chats(tmp_path / "a.jsonl", 20)
    train, held = load(path, tokenizer=tokenizer, eval_fraction=0.2)
    before = list_numbers(train), list_numbers(held["validation"])
    train, held = load(path, tokenizer=tokenizer, eval_fraction=0.2, skip_rows=tuple(str(own[0]) for own in before))
    assert (list_numbers(train), list_numbers(held["validation"])) == (before[0][1:], before[1][1:])
    assert train.overlaps.count() == {"validation": {"rows": 3, "trained": 0, "copies": 0}}
    with pytest.raises(UserError, match="one side"):
        load(path, tokenizer=tokenizer, eval_fraction=0.2, skip_rows=tuple(map(str, before[1])))


@pytest.mark.parametrize("streaming", [False, True])
def test_eval_rows_whose_prompt_is_trained_are_counted(tmp_path, tokenizer, capsys, streaming):
    trained = [{"messages": chat("Hello", "Hi", f"q{number}", "a")} for number in range(20)]
    trained += [{"messages": chat("rare", "a")}, {"text": "some text"}, {"messages": chat("skipped", "a")}]
    leaked = [trained[0], trained[21], {"messages": chat("Hello", "Hi", "q1", "other")}]
    leaked.append({"messages": chat("rare", "a", "and then", "b")})
    new = [{"messages": chat("Hello", "Hi", "new", "a")}, {"text": "some other text"}, trained[22]]
    evals = write_rows(tmp_path / "val.jsonl", leaked + new), write_rows(tmp_path / "test.jsonl", new)
    options = {"streaming": streaming, "shuffle_buffer": 2, "eval_dataset": evals, "skip_rows": ("22",)}
    rows, _ = load(write_rows(tmp_path / "a.jsonl", trained), tokenizer=tokenizer, **options)
    printed = capsys.readouterr().err
    assert "warning: val: " in printed and "\ntest: 0 of its 3 rows" in printed
    if streaming:
        rows.take(99)
    more = {"streamed": 22} if streaming else {}
    expected = {"val": {"rows": 7, "trained": 4, "copies": 2}, "test": {"rows": 3, "trained": 0, "copies": 0}}
    assert rows.overlaps.count() == {name: counts | more for name, counts in expected.items()}


def test_pairs(tmp_path, tokenizer):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b", "ok": True}
    swapped, other = pair | {"chosen": "b", "rejected": "a"}, pair | {"prompt": "r", "ok": False}
    options = DatasetOptions(
        train_dataset=(write_rows(tmp_path / "a.jsonl", [pair, other, swapped, pair]),),
        eval_dataset=(write_rows(tmp_path / "b.jsonl", [pair, pair | {"chosen": "c"}, other | {"ok": True}]),),
        where=("ok=true",), deduplicate=True,
    )  # fmt: skip
    options.check()
    rows, _ = load_datasets(
        options, PairFormat.extend(make_chat_format(tokenizer, options), takes_rated=False), None, World()
    )
    assert list_numbers(rows) == [0, 2] and rows.overlaps.count() == {"b": {"rows": 3, "trained": 2, "copies": 1}}


def test_frozen_rows_keep_their_numbers_and_a_weights_repeats_are_no_copies(tmp_path, run_command):
    path, frozen = write_rows(tmp_path / "a.jsonl", [{"text": text, "n": 1} for text in "abcb"]), tmp_path / "frozen"
    run_command("freeze", path, "--output_dir", frozen, "--dataset_weights", 2, "--eval_dataset", path)
    shown = run_command("inspect", frozen).out
    assert "copies     1 rows" in shown and "a: 4 of its 4 rows have a prompt that is also trained, and 4 are" in shown
    lines = run_command("inspect", frozen, "--deduplicate", "--skip_rows", 0, "--json").out.splitlines()
    assert [json.loads(line)["row"] for line in lines] == [1, 2, 1, 2]
    with pytest.raises(UserError, match="frozen with --where"):
        load(frozen, where=("n=1",))


def test_only_inspect_names_the_columns_of_a_protected_file_in_no_known_layout(tmp_path, run_command, capsys):
    path, key = tmp_path / "a.csv.age", tmp_path / "key"
    path.write_bytes(make_age(b"complaint,diagnosis\ncough,flu\n"))
    key.write_text(PASSWORD)
    for name, *others in (["inspect"], ["freeze", "--output_dir", tmp_path / "frozen"]):
        with pytest.raises(SystemExit):
            run_command(name, path, "--password_file", key, *others)
        printed = capsys.readouterr().err
        assert ("diagnosis" in printed) == (name == "inspect") and "cough" not in printed


def test_only_inspect_names_a_protected_files_unused_columns_and_every_run_has_its_notes(
    tmp_path, run_command, token_cache, preparations
):
    path, key = tmp_path / "a.csv.age", tmp_path / "key"
    path.write_bytes(make_age(b"prompt,completion,diagnosis,public\nq,a,flu,true\n"))
    key.write_text(PASSWORD)
    words = path, "--password_file", key, "--where", "public=true"
    frozen = run_command("freeze", *words, "--output_dir", tmp_path / "frozen", "--eval_fraction", 0)
    assert "not used: the column in place 3" in frozen.err and "diagnosis" not in frozen.err + frozen.out
    for _ in range(2):
        assert "not used: the column diagnosis. " in run_command("inspect", *words).err
    stored = [file.read_bytes() for folder in (token_cache, tmp_path / "frozen") for file in folder.iterdir()]
    assert len(preparations) == 1 and b"diagnosis" not in b"".join(stored)
