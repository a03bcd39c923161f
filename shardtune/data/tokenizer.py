"""Load a tokenizer and give it the chat template that training uses, so that an export serves the same way."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken

from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import Encoder
from shardtune.data.processor import Processor
from shardtune.data.template import Template, TemplateFailure
from shardtune.data.text import TextEncoder, compile_tokens
from shardtune.errors import BAD_JSON, UserError, explain_errors, suggest, summarise
from shardtune.files.faults import notify
from shardtune.files.paths import find_file, refuse_mistyped
from shardtune.files.sources import Source
from shardtune.options.data import DataOptions
from shardtune.options.names import suggest_path

# The built-in formats differ only in their markers. Tools, calls and reasoning are written as plain text.
_TEMPLATE = r"""
{%- if tools %}
    {{- 'OPENsystemSAYSYou can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>CLOSE\n' }}
{%- endif %}
{%- for message in messages %}
    {%- set content = (message.content or '')STRIP %}
    {{- 'OPEN' + message.role + 'SAYS' }}
    {%- if 'reasoning_content' in message and message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- content }}
    {%- if 'tool_calls' in message and message.tool_calls %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function %}
            {{- '\n' if content or not loop.first else '' }}
            {{- '<tool_call>\n{"name": ' + function.name | tojson + ', "arguments": ' }}
            {{- function.arguments if function.arguments is string else function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- 'CLOSE\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'OPENassistantSAYS' }}{% endif %}
""".strip()
_FORMATS = {
    "fourfourml": {"OPEN": "<|role|>", "SAYS": "<|says|>", "CLOSE": "<|end|>", "STRIP": " | trim"},
    "chatml": {"OPEN": "<|im_start|>", "SAYS": r"\n", "CLOSE": "<|im_end|>", "STRIP": ""},
}
_PROBE = " The  quick fox's 12345 jumps,\n\n\tnaïve Ｆｕｌｌ e\u0301 東京 🙂 x=[1.5];\r\n"


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """How one kind of row becomes tokens. Caching, freezing, mixing and streaming work for any kind."""

    tokenizer: Any  # holds the template and markers that training uses
    text: TextEncoder
    added_token_ids: list[int]  # the markers and other tokens that the tokenizer lacked
    takes_weights: bool = dataclasses.field(default=False, kw_only=True)  # else rows that have any are refused
    named_token_ids: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)  # by --eos_token, --added_tokens
    processor: Processor = dataclasses.field(default_factory=lambda: Processor(""), kw_only=True)  # for images

    @property
    def stop_token_ids(self) -> list[int]:
        return []

    @property
    def warning(self) -> str | None:
        return None

    @property
    def template_token_ids(self) -> list[int]:
        return []

    @property
    def extras(self) -> dict[str, Any]:
        """What it has learnt from the data, for a frozen folder to keep unless that data is protected."""
        return {}

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        raise NotImplementedError

    def make_encoder(self, options: DataOptions, sources: Sequence[Source]) -> Encoder:
        """Return the encoder of one entry of a dataset option."""
        raise NotImplementedError

    def hash_tokenizer(self) -> str:
        """Hash what the tokenizer holds and does, not its files, which saving and upgrading rewrite."""
        merges = json.loads(self.text.describe_backend()).get("model", {}).get("merges", [])
        return hash_json([
            sorted(self.tokenizer.get_vocab().items()),
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            sorted(self.text.special),
            [self.text.prefix_ids, self.text.encode(_PROBE), self.text.suffix_ids],
            [self.tokenizer.bos_token, self.tokenizer.eos_token],
        ])  # fmt: skip

    @functools.cached_property
    def cache_key(self) -> str:
        """Stricter than the fingerprint, since a needless miss only costs time."""
        return hash_json([self.fingerprint, self.text.describe_backend(), str(self.tokenizer.special_tokens_map)])


@dataclasses.dataclass(frozen=True)
class ChatFormat(RowFormat):
    template: Template

    @classmethod
    def extend(cls, chats: "ChatFormat", **own_fields: Any) -> Self:
        """Return the same tokenizer and template as a subclass, for a kind of row that takes no weights."""
        fields = {field.name: getattr(chats, field.name) for field in dataclasses.fields(chats)}
        return dataclasses.replace(cls(**fields), takes_weights=False, **own_fields)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a turn, then EOS."""
        ends = [self.text.added[stop] for stop in self.template.stops if stop in self.text.added]
        return list(dict.fromkeys([*ends, self.tokenizer.eos_token_id]))

    @property
    def warning(self) -> str | None:
        eos, end = self.tokenizer.eos_token, self.template.stops[0]
        if self.tokenizer.eos_token_id in self.named_token_ids and eos not in self.template.stops:
            return (
                f"warning: the chat template ends a turn with {end}, so only plain text teaches the model to write "
                f"{eos}. To end turns with it, give a template that does as --sample_format."
            )
        if end in self.text.added:
            return None
        return (
            f"warning: the chat template ends a turn with {end}, which is not a token of this "
            "tokenizer. It is trained as text, so serving needs it as a stop string."
        )

    @property
    def template_token_ids(self) -> list[int]:
        """The added tokens that the template writes, for chats with and without reasoning and tools."""
        texts = [*self.template.stops, self.template.generation_prompt, *self.template.render_examples()]
        return sorted({self.text.added[token] for token in compile_tokens(self.text.added).findall(" ".join(texts))})

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return {"tokenizer": self.hash_tokenizer(), "chat template": hash_json(self.template.source)}

    def make_encoder(self, options: DataOptions, sources: Sequence[Source]) -> Encoder:
        protected = any(source.protected for source in sources)
        return RowEncoder(self.text, self.template, options, protected, self.takes_weights, self.processor)


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def load_chat_format(
    path: str, options: DataOptions, takes_weights: bool = False, revision: str | None = None
) -> ChatFormat:
    """`takes_weights` promises that the loss uses `batch.weights`. Without it, rows that have any are refused."""
    tokenizer = load_tokenizer(path, options.trust_remote_code, revision)
    return make_chat_format(tokenizer, options, takes_weights, revision)


def load_tokenizer(path: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    """Load the tokenizer at `path`, a folder or a Hub name."""
    from transformers import AutoTokenizer  # takes seconds, which `--help` and `encrypt` need not wait

    refuse_mistyped(path := os.path.expanduser(path), "tokenizer")
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises many kinds, by what is missing
        needs_code = "trust_remote_code" in str(error)
        fix = "Pass --trust_remote_code if you trust it." if needs_code else "Check the name, or set --tokenizer_path."
        raise UserError(
            f"Cannot load a tokenizer from {path} ({summarise(error)}). {fix}{suggest_path(path)}"
        ) from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # built empty from a config.json alone
        raise UserError(f"{path} holds no tokenizer files. Set --tokenizer_path.")
    _take_processors_template(tokenizer, revision)
    return tokenizer


def _take_processors_template(tokenizer: Any, revision: str | None = None) -> None:
    """A vision-language model may keep its template only where its processor looks, and its tokenizer does not."""
    for name in ("chat_template.json", "processor_config.json"):
        if not tokenizer.chat_template and (file := find_file(tokenizer.name_or_path, name, revision)):
            with explain_errors(f"{file} is damaged", "Copy it again, or remove it.", (*BAD_JSON, AttributeError)):
                tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")


def make_chat_format(
    tokenizer: Any, options: DataOptions, takes_weights: bool = False, revision: str | None = None
) -> ChatFormat:
    """Set the template that `--sample_format` names on `tokenizer`, and add the tokens that it lacks."""
    name, added_token_ids = options.sample_format, []
    if name == "auto" and tokenizer.name_or_path and Path(tokenizer.name_or_path).is_dir():  # the caller's own
        _take_processors_template(tokenizer)
    if name == "auto" and not tokenizer.chat_template:
        name = "fourfourml"
    if not (tokenizer.eos_token or options.eos_token) and name not in _FORMATS:
        raise UserError("The tokenizer has no EOS token. Give --eos_token, or set it in tokenizer_config.json.")
    new_eos = None if options.eos_token == tokenizer.eos_token else options.eos_token
    if name in _FORMATS:
        added_token_ids = _install_format(tokenizer, _FORMATS[name])
    elif name != "auto":
        tokenizer.chat_template = _read_template(name)
    elif isinstance(tokenizer.chat_template, dict) and "default" not in tokenizer.chat_template:
        raise UserError("The tokenizer has several chat templates and no default. Choose one with --sample_format.")
    named = list(options.added_tokens) if new_eos is None else [new_eos, *options.added_tokens]
    if named:
        added_token_ids += _add_named_tokens(tokenizer, new_eos, named)
    named_token_ids = tuple(tokenizer.convert_tokens_to_ids(named))
    text = TextEncoder(tokenizer)
    try:
        template = Template(tokenizer, text.added, options.template_kwargs)
    except TemplateFailure as error:
        raise UserError(f"The chat template fails on a plain chat ({error}). See --sample_format.") from None
    for key in options.template_kwargs:
        if key not in (words := re.findall(r"\w+", template.source)):
            if key == "enable_thinking":  # no slip: other trainers' configs set it for any model
                notify("the chat template never reads enable_thinking, so that has no effect.")
                continue
            hint = suggest(key, words) or " Remove it."
            raise UserError(f"--template_kwargs sets {key}, which the chat template never reads.{hint}")
    processor = Processor(tokenizer.name_or_path, options.processor_kwargs, revision, options.trust_remote_code)
    if options.processor_kwargs:
        processor.check_settings()
    chat_format = ChatFormat(tokenizer, text, added_token_ids, template, processor=processor)
    return dataclasses.replace(chat_format, takes_weights=takes_weights, named_token_ids=named_token_ids)


def _add_named_tokens(tokenizer: Any, new_eos: str | None, tokens: Sequence[str]) -> list[int]:
    """Return the ids of those that are new. Only EOS is special, or a row that spells one would mean text."""
    known = tokenizer.get_vocab()
    if new_eos is not None:
        add_markers(tokenizer, [new_eos])
        tokenizer.eos_token = new_eos
    present = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in present])
    return [tokenizer.convert_tokens_to_ids(token) for token in dict.fromkeys(tokens) if token not in known]


def add_markers(tokenizer: Any, markers: Sequence[str]) -> list[int]:
    """Make them special tokens, and return the ids of those that are new."""
    known = tokenizer.get_vocab()
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if missing := [marker for marker in markers if marker not in special]:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)
    return [tokenizer.convert_tokens_to_ids(marker) for marker in markers if marker not in known]


def _install_format(tokenizer: Any, parts: dict[str, str]) -> list[int]:
    added_token_ids = add_markers(tokenizer, [part for part in parts.values() if part.startswith("<")])
    if tokenizer.eos_token is None:
        tokenizer.eos_token = parts["CLOSE"]
    adds_bos = tokenizer.bos_token is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    body = re.sub("|".join(parts), lambda match: parts[match[0]], _TEMPLATE)
    tokenizer.chat_template = ("{{- bos_token }}\n" if adds_bos else "") + body
    return added_token_ids


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UserError(
            f"--sample_format {path} is neither auto, fourfourml, chatml nor a readable Jinja file."
            + suggest(path, ["auto", *_FORMATS])
        ) from None
