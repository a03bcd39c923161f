"""The options that say how files are opened and read."""

import fnmatch
import os
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

from shardtune.errors import UserError, suggest
from shardtune.options.conditions import Condition
from shardtune.options.parse import Options, option

ROW_PARTS = (
    "messages", "prompt", "completion", "text", "input", "system", "history", "reasoning", "tools", "template_kwargs",
    "weight", "images", "role", "content",  # the last two are keys of a message
)  # fmt: skip
CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(kw_only=True)
class PasswordOptions(Options):
    askpass: bool = option(False, "ask once for the password of protected files and encrypted models")
    password_file: str | None = option(None, "a file whose first line is the password; the PASS variable also works")

    def check(self) -> None:
        super().check()
        if self.askpass and self.password_file:
            raise UserError("--askpass and --password_file both supply the password. Keep one.")


@dataclass(kw_only=True)
class FileOptions(PasswordOptions):
    row_parts: ClassVar[tuple[str, ...]] = ROW_PARTS  # what --columns may map; other kinds of row override it
    more_columns: ClassVar[tuple[str, ...]] = ()  # names besides a chat's by which a table's header is recognised

    columns: dict[str, Any] = option(
        {}, f"which columns hold a row's parts, as in prompt=Frage,completion=reply.text. Parts: {', '.join(ROW_PARTS)}"
    )
    ignore_columns: tuple[str, ...] = option((), "columns to leave out; messages.weight names a key of every message")
    where: tuple[str, ...] = option(
        (), "keep only the rows, or messages under --group_by, that meet all of these: 'public=true,status!=spam,n>=3'"
    )
    roles: dict[str, Any] = option({}, "what your roles mean, as in customer=user,agent=assistant,note=skip")
    group_by: tuple[str, ...] = option((), "for a row per message: the columns that name its chat, or whole_file")
    order_by: str | None = option(None, "the numbers or times that order a grouped chat (default: the file's order)")
    system_prompt: str | None = option(None, "the system prompt of each chat that has none of its own")
    max_samples: int | None = option(None, "read only this many rows from the start of each file", at_least=1)
    dataset_options: dict[str, Any] = option(
        {}, 'system_prompt, max_samples or columns for single datasets, as in {"a.jsonl": {"max_samples": 100}}'
    )
    encoding: str | None = option(None, "the encoding of files that are not Unicode, as in cp1251 (default: detected)")
    text_rows: Literal["file", "paragraph", "line"] = option("file", "what makes one row of a plain text file")

    def check(self) -> None:
        super().check()
        for part, column in self.columns.items():
            if part not in self.row_parts:
                raise UserError(
                    f"--columns takes PART=COLUMN, and {part} is not a part. "
                    f"The parts are {', '.join(self.row_parts)}.{suggest(str(part), self.row_parts)}"
                )
            if not isinstance(column, str | int) or column == "":
                raise UserError(f"--columns {part}= needs the name of one column.")
        for name, role in self.roles.items():
            if role not in (*CHAT_ROLES, "skip"):
                raise UserError(
                    f"--roles takes YOURS=ROLE, as in agent=assistant, and {role} in {name}={role} is not a role. "
                    f"Use {', '.join(CHAT_ROLES)} or skip."
                )
        for name, own in self.dataset_options.items():
            self._check_own(name, own)
        for condition in self.where:
            Condition.parse(condition)
        if self.order_by and not self.group_by:
            raise UserError("--order_by orders the messages that --group_by gathers. Add that, or remove this.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1251 or gbk.") from None

    def _check_own(self, name: str, own: Any) -> None:
        kinds = {"system_prompt": str, "max_samples": int, "columns": dict}
        is_typed = isinstance(own, dict) and all(type(value) is kinds.get(key) for key, value in own.items())
        if not is_typed or own.get("max_samples", 1) < 1:
            raise UserError(
                f"--dataset_options for {name} takes system_prompt (a text), max_samples (1 or more) and columns."
            )
        for part, column in own.get("columns", {}).items():
            if part not in self.row_parts or part in ("role", "content") or not isinstance(column, str):
                raise UserError(
                    f"--dataset_options for {name} maps {part}, and takes only the parts of a row, with names."
                )
        named = [*getattr(self, "train_dataset", ()), *getattr(self, "eval_dataset", ())]
        if named and not any(_is_within(name, item) or _is_within(item, name) for item in named):
            self.notes.append(
                f"warning: --dataset_options names {name}, which is none of the data: {', '.join(named)}."
            )

    def find_own(self, path: str) -> dict[str, Any]:
        """Return what --dataset_options can set, for a source: a file, or a Hub name with its split."""
        own: Any = next((own for name, own in self.dataset_options.items() if _is_within(path, name)), {})
        return {"system_prompt": self.system_prompt, "max_samples": self.max_samples, "columns": {}} | own


def _is_within(path: str, name: str) -> bool:
    path, name = (os.path.abspath(os.path.expanduser(str(each))) for each in (path, name))
    return path in (name, f"{name}@train") or path.startswith(f"{name}/") or fnmatch.fnmatchcase(path, name)


@dataclass(kw_only=True)
class EncryptOptions(PasswordOptions):
    """Encrypt a file or a folder with a password, as age."""

    command_name: ClassVar = "encrypt"
    positional_name: ClassVar = "file"

    file: str = option(MISSING, "a file, or a folder of data or of a model; an .enc file is converted")
    output: str | None = option(None, "where to write it (default: FILE.age)")
    armor: bool = option(False, "write text that survives mail and copy-and-paste")


@dataclass(kw_only=True)
class DecryptOptions(PasswordOptions):
    """Write out the plaintext of a protected file, or the ordinary folder of an encrypted one."""

    command_name: ClassVar = "decrypt"
    positional_name: ClassVar = "file"

    file: str = option(MISSING, "an age file, a zip with a password, an .enc file, or a folder such as final/")
    output: str | None = option(None, "where to write it, or - for standard output (default: FILE without its suffix)")
