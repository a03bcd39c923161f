"""Real ranks under torchrun that stay up and run one function after another, since starting torch takes seconds."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

from support.forks import ROOT, Fork


class Ranks:
    def __init__(self, size, **environment):
        self.size, self.environment, self.process = size, environment, None

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        addresses = [f"{self.folder.name}/{rank}" for rank in range(self.size)]
        self.process = (subprocess.Popen if self.environment else Fork)(  # a fork's imports have read the variables
            [sys.executable, "-m", "support.ranks", str(self.size), self.folder.name],
            env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "OMP_NUM_THREADS": "1"} | self.environment,
            stdin=subprocess.DEVNULL,
        )
        while not all(map(os.path.exists, addresses)):
            assert self.process.poll() is None, "the ranks did not start"
            time.sleep(0.02)
        self.connections = [Client(address) for address in addresses]

    def call(self, function, *args, **kwargs):
        """Return what `function(world, ...)`, which must live in the support package, gives on each rank."""
        if self.process is None:
            self._start()
        try:
            for connection in self.connections:
                connection.send((function.__module__, function.__name__, args, kwargs))
            results = []
            for connection in self.connections:
                assert connection.poll(240), "a rank hangs"
                failure, result = pickle.loads(connection.recv_bytes())
                assert failure is None, failure
                results.append(result)
        except BaseException:
            self.close()
            raise
        return results

    def close(self):
        if self.process is not None:
            for connection in self.connections:
                connection.close()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.terminate()
                self.process.wait()
            self.process = None
            self.folder.cleanup()


def launch(size, folder):
    """torchrun forks the ranks from this process, so a pool pays for its imports once."""
    from torch.distributed import run

    from shardtune.model.load import quieten_transformers

    importlib.import_module("support.preloaded")
    quieten_transformers()
    words = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}", "--start-method=fork"]
    words.append("--monitor-interval=0.5")  # it would poll ten times a second
    run.main([*words, "--run-path", __file__, folder])


def serve(folder):
    from torch.distributed.distributed_c10d import _world, destroy_process_group

    import sft

    # The launcher's store looks up each caller's name, and a rank forked meanwhile would inherit the resolver's lock.
    Path(folder, f"forked_{os.environ['RANK']}").touch()
    while len(list(Path(folder).glob("forked_*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    with (
        sft.init_distributed() as world,
        Listener(f"{folder}/{world.rank}") as listener,
        listener.accept() as connection,
    ):
        while True:
            try:
                module, name, args, kwargs = connection.recv()
            except EOFError:
                return
            earlier = set(_world.pg_map)
            try:
                reply = None, getattr(importlib.import_module(module), name)(world, *args, **kwargs)
            except BaseException:
                reply = traceback.format_exc(), None
            connection.send_bytes(pickle.dumps(reply))
            # A run that fails leaves its groups, each of which polls. torch's caches still use those of meshes.
            for group in [group for group in _world.pg_map if group not in earlier]:
                if not group.group_desc.startswith("mesh"):
                    destroy_process_group(group)


if __name__ == "__main__":
    (serve if "RANK" in os.environ else launch)(*sys.argv[1:])
