"""Load the functions that --reward names, call them whether or not they are async, and say how one failed."""

import asyncio
import functools
import importlib.util
import inspect
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from shardtune.errors import UserError, explain_errors, suggest, summarise


def load_functions(names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Each name is FILE.py:FUNCTION or MODULE:FUNCTION. A file is run once, however many of them it holds."""
    functions, load_module = {}, functools.cache(_load_module)
    for name in names:
        place, _, attribute = name.rpartition(":")
        known = vars(module := load_module(place))
        if not callable(function := getattr(module, attribute, None)):
            raise UserError(f"--reward {name}: {place} has no function {attribute}.{suggest(attribute, known)}")
        functions[name] = function
    return functions


def _load_module(place: str) -> ModuleType:
    """A file finds its neighbours as when it is run, and its own name leads to it, as pickle needs."""
    with explain_errors(f"--reward cannot load {place}", "Correct it."):
        if not place.endswith(".py"):
            return importlib.import_module(place)
        path = Path(place).expanduser().resolve()
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
        spec = importlib.util.spec_from_file_location(f"reward_{id(path)}" if is_taken else path.stem, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except SystemExit:  # as argparse does, on our options; the run would end without a word of why
            fix = 'Put its own program under `if __name__ == "__main__":`.'
            raise UserError(f"--reward cannot load {place}, which calls exit(). {fix}") from None
        return module


def call_function(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = function(**arguments)
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(_keep_loop_alive(result), _start_loop()).result()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    """One loop lasts the run, since clients are bound to theirs. It has a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _keep_loop_alive(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """A call of exit() would end the loop's thread, and leave the run waiting."""
    try:
        return await coroutine
    except SystemExit:
        raise RuntimeError("it called exit()") from None


def describe_failure(error: BaseException, is_protected: bool) -> str:
    """Name the exception of `call_function`, and the last line of the user's own code that it came through."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if Path(frame.filename).parent != Path(__file__).parent]
    if not frames:  # the call itself failed, and Python's message names a parameter, or else a column
        reason = "" if is_protected and " required " not in str(error) else f" ({error})"
        return f"cannot be called{reason}. It gets completions, prompts and each column by name, and needs **kwargs."
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    frame = ([frame for frame in frames if not frame.filename.startswith(libraries)] or frames)[-1]
    what = type(error).__name__ if is_protected else summarise(error)  # its text may quote the row
    return f"raised {what} ({frame.filename}, line {frame.lineno}). Correct it, or the row."
