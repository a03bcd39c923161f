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
    system_prompts: dict[str, Any] = option({}, "the same for single files, folders or Hub names: DATA=PROMPT, or JSON")
    max_samples: int | None = option(None, "read only this many rows from the start of each file", at_least=1)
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
        if not all(isinstance(prompt, str) for prompt in self.system_prompts.values()):
            raise UserError('--system_prompts takes a text for each dataset, as in {"a.jsonl": "Be brief."}.')
        for condition in self.where:
            Condition.parse(condition)
        if self.order_by and not self.group_by:
            raise UserError("--order_by orders the messages that --group_by gathers. Add that, or remove this.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1251 or gbk.") from None

    def find_system_prompt(self, path: str) -> str | None:
        """`path` is a source's: a file, or a Hub name with its split."""
        for name, prompt in self.system_prompts.items():
            own, named = (os.path.abspath(os.path.expanduser(each)) for each in (path, name))
            if own in (named, f"{named}@train") or own.startswith(f"{named}/") or fnmatch.fnmatchcase(own, named):
                return prompt
        return self.system_prompt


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
