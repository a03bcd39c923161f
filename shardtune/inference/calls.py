"""Read tool calls out of a reply's text, in the spelling that the chat template writes them in.

There is a reader for each family of spellings. A template gets the first that reads a made-up call back correctly, so
a call in another spelling is no call, as it would be none to a server. Nor is a call that is cut short or malformed.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardtune.data.template import TOOLS, USER, Message, TemplateFailure, make_call
from shardtune.data.turns import TurnCutter
from shardtune.files.faults import BadRow

_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>")
_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_JSON = json.JSONDecoder(strict=False)
_CONSTANTS = {"true": True, "false": False, "null": None}

Pairs = Iterator[tuple[Any, Any]]  # what may be a call's name and arguments


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def spell(self) -> str:
        """Return text that is the same for equal calls: the keys' order does not count, nor 2 against 2.0."""
        plain = json.loads(json.dumps(self), parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
        return json.dumps(plain, sort_keys=True)


class CallReader(NamedTuple):
    find_pairs: Callable[[str], Pairs]
    opening: str  # the text with which calls begin

    def read(self, reply: str) -> list[Call]:
        calls = []
        for name, arguments in self.find_pairs(drop_reasoning(reply)):
            with contextlib.suppress(*_MALFORMED):
                arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
                if isinstance(name, str) and isinstance(arguments, dict):
                    calls.append(Call(name, arguments))
        return calls

    def to_message(self, reply: str) -> Message | None:
        """Return a reply as the message that a template takes as history, if it calls a tool."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.read(reply)]
        content = reply.partition(self.opening)[0].strip()
        return {"role": "assistant", "content": content, "tool_calls": calls} if calls else None


def drop_reasoning(reply: str) -> str:
    return _END_OF_REASONING.split(reply)[-1].strip()


def choose_reader(cutter: TurnCutter) -> CallReader | None:
    """Return None for a template whose calls no reader understands.

    Under one that writes no calls at all, a reply may still spell them out, and the commonest spelling is assumed.
    """
    text, call = "", {"role": "assistant", "content": "", "tool_calls": [make_call("Zq6value")]}
    with contextlib.suppress(TemplateFailure, BadRow):
        text = drop_reasoning(cutter.cut_reply([USER], call, TOOLS)[1])
    if "Zq6value" not in text:
        return CallReader(_read_tagged_json, "<tool_call>")
    opening = re.findall(r"^(?:<[^<>]*>|\[[A-Z_]+\]|\S{1,7})", text.partition("zq_tool")[0] or "[")[0]
    readers = (CallReader(find_pairs, opening) for find_pairs in _SPELLINGS)
    return next((reader for reader in readers if reader.read(text) == [("zq_tool", {"key": "Zq6value"})]), None)


def _read_objects(text: str) -> Pairs:
    """{"name": ..., "arguments": ...}, wherever it stands."""
    end = 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        if start >= end:
            with contextlib.suppress(*_MALFORMED):
                fields, end = _JSON.raw_decode(text, start)
                fields = fields["function"] if isinstance(fields.get("function"), dict) else fields
                if keys := [key for key in ("arguments", "parameters", "args") if key in fields]:
                    yield fields.get("name", fields.get("tool_name")), fields[keys[0]]


def _read_tagged_json(text: str) -> Pairs:
    for body in re.findall(r"(?s)<tool_call>\s*([\[{].*?)</tool_call>", text):
        with contextlib.suppress(*_MALFORMED):
            _JSON.decode(body)
            yield from _read_objects(body)


def _read_named_json(header: str, text: str) -> Pairs:
    """A `header` that holds the name, and then the arguments as JSON."""
    for match in re.finditer(header + r"\s*", text):
        with contextlib.suppress(*_MALFORMED):
            yield match[1], _JSON.raw_decode(text, match.end())[0]


def _read_tags(call: str, argument: str, text: str) -> Pairs:
    """A tag for each argument. These spellings quote no strings, so a value is whatever it can be read as."""
    for name, body in re.findall(call, text, re.DOTALL):
        yield name, {key: _read_value(value) for key, value in re.findall(argument, body, re.DOTALL)}


def _read_value(text: str) -> Any:
    with contextlib.suppress(*_MALFORMED):
        return _JSON.decode(text)
    with contextlib.suppress(*_MALFORMED):
        return _evaluate(ast.parse(text, mode="eval").body) if re.match(r"[\[{]|True$|False$|None$", text) else text
    return text


def _read_gemma(text: str) -> Pairs:
    """JSON with bare keys, and a token in place of each quotation mark."""
    for name, body in re.findall(r"(?s)<\|tool_call>call:([^{]+)(\{.*?\})<tool_call\|>", text):
        parts = body.split('<|"|>')
        parts[0::2] = [re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', part) for part in parts[0::2]]
        parts[1::2] = map(json.dumps, parts[1::2])
        yield name, "".join(parts)


def _read_python(pattern: str, text: str) -> Pairs:
    """name(key=value), in a list or one a line. It is parsed, and never run."""
    for body in re.findall(pattern, text, re.DOTALL):
        with contextlib.suppress(*_MALFORMED):
            for node in ast.walk(ast.parse(body.strip())):
                if isinstance(node, ast.Call) and not node.args:
                    yield ast.unparse(node.func).replace(" ", ""), {k.arg: _evaluate(k.value) for k in node.keywords}


def _evaluate(node: ast.expr) -> Any:
    """A Python literal, which may hold JSON's constants."""
    if isinstance(node, ast.List):
        return list(map(_evaluate, node.elts))
    if isinstance(node, ast.Dict):
        return {ast.literal_eval(key or ""): _evaluate(item) for key, item in zip(node.keys, node.values, strict=True)}
    return _CONSTANTS[node.id] if isinstance(node, ast.Name) and node.id in _CONSTANTS else ast.literal_eval(node)


_SPELLINGS: list[Callable[[str], Pairs]] = [
    _read_tagged_json,  # Hermes, Qwen 2.5 and 3, and the built-in formats
    functools.partial(  # Qwen 3.5, Qwen3-Coder and Nemotron
        _read_tags, r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    ),
    functools.partial(  # DeepSeek V4 and MiniMax
        _read_tags,
        r'invoke name="([^"]+)">(.*?)</[^<>]*invoke>',
        r'parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>',
    ),
    functools.partial(  # GLM
        _read_tags, r"<tool_call>([^\s<]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    ),
    functools.partial(_read_named_json, r"\[TOOL_CALLS\]([^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"),  # Mistral
    functools.partial(_read_named_json, r"(?s)to=functions\.([^\s<]+).*?<\|message\|>"),  # gpt-oss
    functools.partial(_read_named_json, r"<｜tool▁sep｜>([^\s<{]+)\s*```json"),  # DeepSeek V3
    functools.partial(_read_named_json, r"<｜tool▁call▁begin｜>([^\s<]+)<｜tool▁sep｜>"),  # DeepSeek V3.1
    _read_gemma,
    functools.partial(_read_python, r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>"),  # LFM2
    functools.partial(_read_python, r"<function_calls>(.*?)</function_calls>"),  # OLMo 3
    functools.partial(_read_python, r"^\[.*\)\]"),  # Llama 4
    _read_objects,  # Llama 3, older Mistral and Command R
]
