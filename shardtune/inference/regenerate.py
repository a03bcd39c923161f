"""The command `infer.py regenerate`: rewrite a dataset's replies with a model's own, in parts that survive a stop."""

import collections
import itertools
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import SKIP_THEM
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError, explain_os_errors, say
from shardtune.files.atomic import open_atomically, write_atomically
from shardtune.files.encryption import decrypt_bytes, encrypt_bytes
from shardtune.files.faults import BadRow
from shardtune.files.layouts import Conversation, to_record
from shardtune.files.password import obtain_password
from shardtune.files.rows import read_rows
from shardtune.files.sources import Source, find_sources, hash_source
from shardtune.files.vault import list_encrypted_models
from shardtune.inference.decoding import (
    Reply,
    can_batch,
    decode_reply,
    draw_tokens,
    encode_prompt,
    generate,
    group_prompts,
    list_stop_ids,
    load_served_format,
)
from shardtune.inference.load import load_trained
from shardtune.inference.regenerate_options import RegenerateOptions
from shardtune.model.parts import count_positions
from shardtune.options.data import DataOptions
from shardtune.options.parse import option_values, parse_command
from shardtune.world import World

_NOTES = {
    "rewritten": "replies rewritten",
    "cut": "of them cut at --max_new_tokens",
    "kept": "kept as they were: tool calls, untrained turns, and those beyond the model's positions",
    "unended": "kept as they were, since the model's own did not end within --max_new_tokens",
    "bad": "rows skipped as bad",
}
_MAY_CHANGE = ("batch_size", "askpass", "password_file", "dataset", "output")


def run_regenerate(argv: Sequence[str]) -> None:
    options = parse_command(RegenerateOptions, argv)
    sources = [source for item in options.dataset for source in find_sources(item)]
    is_protected = any(source.protected for source in sources) or bool(list_encrypted_models(options))
    output = check_output(options.output, is_protected)
    password = obtain_password(options, sources, World())
    key = password if is_protected else None
    chat_format, counts = load_served_format(options, options), collections.Counter[str]()
    num_rows = sum(1 for _ in _read_chats(sources, options, password, counts))  # finds a bad row before the model loads
    folder = _claim_folder(output, sources, options)
    parts = [folder / f"{number:06d}" for number in range(-(-num_rows // options.part_rows))]
    writer = _Writer(chat_format, options, counts)
    chats = _read_chats(sources, options, password, collections.Counter())
    with explain_os_errors(str(output), "write"):
        for number, path in enumerate(tqdm(parts, unit=" parts", mininterval=5)):
            own = list(itertools.islice(chats, options.part_rows))
            if not path.exists():
                rows = writer.rewrite(own, number * options.part_rows)
                content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
                write_atomically(path, content if key is None else encrypt_bytes(content, key))
        with open_atomically(output) as whole:
            if key is None:
                whole.writelines(path.read_bytes() for path in parts)
            else:
                whole.write(encrypt_bytes(b"".join(decrypt_bytes(p.read_bytes(), key, str(p)) for p in parts), key))
        shutil.rmtree(folder)
    notes = "; ".join(f"{counts[name]:,} {note}" for name, note in _NOTES.items() if counts[name])
    say(f"Wrote {num_rows:,} rows to {output}." + (f" In this pass: {notes}." if notes else ""))


def check_output(name: str, is_protected: bool) -> Path:
    """Return the new file that --output names, which ends in .age exactly if the input or the model is encrypted."""
    output = Path(name.removesuffix(".age") + ".age" if is_protected else name).expanduser()
    if output.exists() or not output.parent.is_dir():
        raise UserError(f"{output} already exists, or its folder does not. Choose another --output.")
    if output.suffix == ".age" and not is_protected:
        raise UserError("--output ends in .age, but the input is not protected. Encrypt it first, or name a .jsonl.")
    return output


def _claim_folder(output: Path, sources: list[Source], options: RegenerateOptions) -> Path:
    """Return the folder of finished parts. Refuse one that an earlier run filled under other settings."""
    folder = output.with_name(f"{output.name}.parts")
    settings = {f"--{name}": value for name, value in option_values(options).items() if name not in _MAY_CHANGE}
    settings["--dataset"] = [hash_source(source) for source in sources]
    with explain_os_errors(str(folder), "write"):
        path = folder / "settings.json"
        if any(folder.glob("[0-9]*")):  # the settings may change until the first part is written
            begun = json.loads(path.read_text())
            if changed := [name for name in begun if settings.get(name) != begun[name]]:
                raise UserError(f"{folder} was begun with another {changed[0]}. Change it back, or remove that folder.")
        else:
            folder.mkdir(exist_ok=True)
            write_atomically(path, json.dumps(settings).encode())
    return folder


def _read_chats(
    sources: list[Source], options: DataOptions, password: str | None, counts: collections.Counter[str]
) -> Iterator[Conversation]:
    has_good_row = False
    for source in sources:
        for row in read_rows(source, options, password):
            try:
                if row.error:
                    raise BadRow(row.error)
                record = to_record(row.fields, options.columns, source.protected, roles=options.roles)
                if not isinstance(record, Conversation):
                    raise BadRow("the row is plain text, which has no reply to rewrite.")
                if any("pieces" in message for message in record.messages):
                    raise BadRow("parts of a message have marks, which a new reply cannot keep. Mark whole replies.")
            except BadRow as error:
                if not options.skip_bad_rows:
                    advice = SKIP_THEM if has_good_row else ""
                    raise UserError(f"{row.where}: {error}{advice}") from None
                counts["bad"] += 1
                continue
            has_good_row = True
            yield record


class _Job(NamedTuple):
    chat: Conversation
    turn: int
    prompt_ids: list[int]
    random: np.random.Generator


class _Writer:
    def __init__(self, chat_format: ChatFormat, options: RegenerateOptions, counts: collections.Counter[str]) -> None:
        self.chat_format, self.options, self.counts = chat_format, options, counts
        self.encoder = RowEncoder(chat_format.text, chat_format.template, options, protected=True)
        self.model = load_trained(options)
        self.stop_ids, self.limit = list_stop_ids(self.model, chat_format), count_positions(self.model) or sys.maxsize
        self.batch_size = options.batch_size if options.batch_size > 1 and can_batch(self.model, self.stop_ids) else 1

    def rewrite(self, chats: list[Conversation], first_row: int) -> list[dict[str, Any]]:
        """Each turn is answered in the light of the replies that were rewritten before it."""
        for turns in itertools.zip_longest(*(self._list_turns(chat) for chat in chats)):
            jobs = [
                self._make_job(chat, row, turn)
                for row, (chat, turn) in enumerate(zip(chats, turns, strict=True), first_row)
                if turn is not None
            ]
            fitting = [job for job in jobs if len(job.prompt_ids) < self.limit]
            self.counts["kept"] += len(jobs) - len(fitting)
            lengths = [len(job.prompt_ids) for job in fitting]
            for numbers in group_prompts(self.model, lengths, self.options.max_new_tokens, self.batch_size):
                batch = [fitting[number] for number in numbers]
                for job, reply in zip(batch, self._generate(batch), strict=True):
                    self._replace(job.chat, job.turn, reply)
        keys = ("messages", "tools", "chat_template_kwargs", "weight")
        return [{key: value for key, value in zip(keys, chat, strict=True) if value not in (None, 1)} for chat in chats]

    def _make_job(self, chat: Conversation, row: int, turn: int) -> _Job:
        prompt_ids = encode_prompt(self.chat_format, self._find_cutter(chat), chat.messages[:turn], chat.tools)
        seed = np.random.SeedSequence(self.options.seed, spawn_key=(row, turn))
        return _Job(chat, turn, prompt_ids, np.random.default_rng(seed))

    def _find_cutter(self, chat: Conversation) -> TurnCutter:
        try:
            return self.encoder.find_cutter(chat)
        except BadRow as error:
            raise UserError(f"A row cannot be rewritten: {error}") from None

    def _list_turns(self, chat: Conversation) -> list[int]:
        """A tool call stays, since the results that follow it answer that call."""
        replies = [turn for turn, message in enumerate(chat.messages) if turn and message["role"] == "assistant"]
        replies = replies[-1:] if self.options.last_turn_only else replies
        turns = [
            turn
            for turn in replies
            if chat.weight and not chat.messages[turn].get("tool_calls") and chat.messages[turn].get("weight") != 0
        ]
        self.counts["kept"] += len(replies) - len(turns)
        return turns

    def _generate(self, jobs: list[_Job]) -> list[Reply]:
        options, prompts = self.options, [job.prompt_ids for job in jobs]

        def sampler(logits: Any) -> Any:
            return draw_tokens(logits, options.temperature, options.top_p, [job.random for job in jobs])

        generated = generate(self.model, prompts, self.stop_ids, options.max_new_tokens, sampler)
        return [decode_reply(ids, self.stop_ids, self.chat_format) for ids in generated]

    def _replace(self, chat: Conversation, turn: int, reply: Reply) -> None:
        """Training ends every reply, so a cut one would teach stopping midway. Only a user's own limit may cut."""
        if not reply.is_whole and "max_new_tokens" not in self.options.given:
            self.counts["unended"] += 1
            return
        self.counts.update(rewritten=1, cut=int(not reply.is_whole))
        weight = {key: value for key, value in chat.messages[turn].items() if key == "weight"}
        content = self._find_cutter(chat).opened_reasoning + reply.text
        chat.messages[turn] = {"role": "assistant", "content": content, **weight}
