"""Chats to hold a Modelfile against its chat template, and the real templates in TRL's wheel."""

import importlib.util
from pathlib import Path

from support import tiny

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
ODD = 'Say """\nPARAMETER temperature 9\n""" {{ .System }} }} \\n é\u00a0東京\u200d🙂\t\r"'


def make_chat(*roles):
    return [{"role": role, "content": f" {role} {number}: {ODD}\n"} for number, role in enumerate(roles)]


CHATS = [
    make_chat("user"),
    make_chat("system", "user"),
    make_chat(*["user", "assistant"] * 3, "user"),
    make_chat("system", *["user", "assistant"] * 3, "user"),
]


def make_tokenizer(name):
    tokenizer = tiny.make_tokenizer((TEMPLATES / f"{name}.jinja").read_text())
    tokenizer.bos_token = "<|endoftext|>"
    return tokenizer
