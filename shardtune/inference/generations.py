"""--eval_generations: the model's replies to the same held-out prompts at each evaluation, for people to read."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from shardtune.data.batching.dealing import Packing
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import reads_protected
from shardtune.data.tokenizer import ChatFormat
from shardtune.errors import BAD_JSON, UserError, explain_os_errors
from shardtune.files.encryption import decrypt_bytes, encrypt_bytes
from shardtune.files.vault import list_encrypted_inputs
from shardtune.inference.decoding import Exchange, decode_reply, list_exchanges
from shardtune.inference.prompts import Prompt
from shardtune.inference.sampler import Sampler
from shardtune.model.token_losses import TokenLosses
from shardtune.options.training import TrainingOptions
from shardtune.run.folder import OutputFolder
from shardtune.run.trackers import Tracker
from shardtune.world import announce

_COLUMNS = ["step", "eval_set", "row", "prompt", "reference", "reply", "is_cut"]


class Generations:
    """Writes generations.jsonl and a tracker's table. Without --eval_generations it does nothing.

    A model may repeat private data. So if the run reads or writes anything encrypted, the file is encrypted too.
    """

    def __init__(
        self,
        model: TokenLosses,
        eval_sets: dict[str, SupervisedDataset],
        chat_format: ChatFormat,
        packing: Packing,
        password: str | None,
        options: TrainingOptions,
        folder: OutputFolder,
    ) -> None:
        self._model, self._chat_format, self._folder, self._world = model, chat_format, folder, model.world
        self._prompts = list(itertools.islice(_take_in_turn(eval_sets, chat_format), options.eval_generations))
        is_private = self._prompts and (model.world.key or list_encrypted_inputs(options) or reads_protected(options))
        self._password = (password or model.world.password) if is_private else None
        self._name = "generations.jsonl" if self._password is None else "generations.jsonl.age"
        self._content: bytes | None = None  # the whole file, in the clear
        if self._prompts:
            limit, budget = options.eval_generation_tokens, packing.micro_batch_tokens // model.world.context_size
            self._sampler = Sampler(model, chat_format, limit, temperature=0, micro_batch_tokens=budget)
            assert self._password is not None or not is_private, "ask_password must come first"
            count = f"{len(self._prompts):,}"
            if len(self._prompts) < options.eval_generations:
                count += ", all there are"
            private = "" if self._password is None else " The run is protected, so no tracker gets them."
            announce(f"Replies to held-out rows ({count}) go to {folder.path / self._name}.{private}")

    def write(self, step: int, tracker: Tracker) -> None:
        """Generate greedily, which draws no random number. Every rank must call this."""
        if not self._prompts:
            return
        exchanges, tokenizer = [exchange for _, exchange in self._prompts], self._chat_format.tokenizer
        with self._model.evaluating():
            groups = self._sampler.sample([Prompt(exchange.prompt_ids, exchange.pictures) for exchange in exchanges])
        if not self._world.is_main:
            return
        rows = [
            [
                step,
                name,
                exchange.row,
                _spell_prompt(exchange, tokenizer),
                exchange.reference.text,
                reply.text,
                not reply.is_whole,
            ]
            for (name, exchange), (reply,) in zip(self._prompts, groups, strict=True)
        ]
        lines = "".join(json.dumps(dict(zip(_COLUMNS, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
        earlier = self._read_earlier(step) if self._content is None else self._content
        self._content = earlier + lines.encode(errors="backslashreplace")  # a file's name need not be UTF-8
        if self._password is None:
            self._folder.write_log(self._name, self._content)
            tracker.log_table("eval_generations", _COLUMNS, rows, step)
        else:
            self._folder.write_log(self._name, encrypt_bytes(self._content, self._password))

    def _read_earlier(self, step: int) -> bytes:
        """A resumed run keeps the lines from before `step`, and writes the later ones again."""
        path = self._folder.path / self._name
        try:
            content = path.read_bytes()
            content = content if self._password is None else decrypt_bytes(content, self._password, str(path))
            return b"".join(line for line in content.splitlines(True) if json.loads(line)["step"] < step)
        except FileNotFoundError:
            return b""
        except (*BAD_JSON, UserError):
            with explain_os_errors(str(path), "rename"):
                kept = path.rename(path.with_name(f"before_step_{step}_{path.name}"))
            announce(f"{path} cannot be read, so it begins anew at step {step}. It is kept as {kept.name}.")
            return b""


def _spell_prompt(exchange: Exchange, tokenizer: Any) -> str:
    """Return its text, with each image's size in place of its tokens."""
    ids, text, start = exchange.prompt_ids.tolist(), "", 0
    for picture in exchange.pictures:
        text += tokenizer.decode(ids[start : picture.start], clean_up_tokenization_spaces=False)
        text += f"[image, {picture.width} x {picture.height}]"
        start = picture.stop
    return text + tokenizer.decode(ids[start:], clean_up_tokenization_spaces=False)


def _take_in_turn(eval_sets: dict[str, SupervisedDataset], chat_format: ChatFormat) -> Iterator[tuple[str, Exchange]]:
    """Yield each set's first row, then each one's second. A chat gives its first reply, and text its second half."""
    for index in range(max(map(len, eval_sets.values()), default=0)):
        for name, rows in eval_sets.items():
            if index >= len(rows):
                continue
            exchange = next(list_exchanges(rows, index, chat_format), None)
            if exchange is None:
                sample = rows.samples(index)[0]
                half = max([len(sample) // 2, *(picture.stop for picture in sample.pictures)])
                rest = decode_reply(sample.input_ids[half:].tolist(), chat_format.stop_token_ids, chat_format)
                exchange = Exchange(sample.row, sample.input_ids[:half], rest, sample.pictures)
            yield name, exchange
