"""Command lines: python, torchrun and the launch scripts."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from shardtune.options.parse import spell_options
from support.forks import ROOT, Fork


def environment(**variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return (
        os.environ
        | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        | {name: str(value) for name, value in variables.items()}
    )


def start(launcher, settings, cwd=ROOT, script="sft.py", is_forked=True, **variables):
    """Start `launch/LAUNCHER`, or plain python. Unless it `is_forked`, each process imports for itself, in seconds."""
    command = [
        str(ROOT / "launch" / launcher) if launcher else sys.executable,
        str(ROOT / script),
        *spell_options(settings),
    ]
    return (Fork if is_forked else subprocess.Popen)(
        command,
        cwd=cwd,
        env=environment(**variables),
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def fork_python(*words):
    return Fork([sys.executable, *words], environment())


def finish(process):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    return process.poll(), output


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
