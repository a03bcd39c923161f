import dataclasses
import functools
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from support.ranks import ROOT

# Nothing leaves the machine. vLLM's Triton kernels are interpreted: its compiler for CPUs is on no package index.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_RUST_FRONTEND": "0", "PYTHONPATH": "",
}  # fmt: skip
# What a tiny model on a CPU needs, beside the command that we print.
FLAGS = {
    "vllm": "--host 127.0.0.1 --dtype float32 --enforce-eager --kv-cache-memory-bytes 64M --max-model-len 256 "
    "--max-num-batched-tokens 256 --max-num-seqs 4",
    "sglang": "--host 127.0.0.1 --dtype float32 --device cpu --attention-backend torch_native --lora-backend "
    "torch_native --max-total-tokens 512 --max-running-requests 4",
}


@dataclasses.dataclass
class Engine:
    """Runs jobs by run_NAME.py, in the environment .venv-NAME."""

    name: str
    folder: Path
    numbers: itertools.count = dataclasses.field(default_factory=itertools.count)

    def start(self, *words, **settings):
        python = ROOT / f".venv-{self.name}/bin/python"
        return subprocess.Popen([python, *words], env=os.environ | ENVIRONMENT, text=True, **settings)

    def complete(self, command):
        return f"{command} {FLAGS[self.name]}"

    @functools.cached_property
    def process(self):
        return self.start(
            Path(__file__).with_name(f"run_{self.name}.py"), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def run(self, command, folders, prompts=(), count=0, fails=None):
        """Return what the engine answers, once every tensor of `folders` is in it, and no other weight is."""
        (folder := self.folder / str(next(self.numbers))).mkdir()
        job = {"command": self.complete(command), "folders": folders, "prompts": prompts, "count": count}
        (folder / "job.json").write_text(json.dumps(job, default=str))
        print(folder, file=self.process.stdin, flush=True)
        assert "answered\n" in self.process.stdout
        log, result = (folder / "log").read_text(), folder / "result.json"
        assert result.exists() != bool(fails) and (fails or "") in log, f"{folder}\n{log[-1500:]}"
        return None if fails else json.loads(result.read_text())


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    found = {name: Engine(name.lower(), tmp_path_factory.mktemp(name)) for name in ("vLLM", "SGLang")}
    yield found
    for engine in (engine for engine in found.values() if "process" in vars(engine)):
        engine.process.communicate()
