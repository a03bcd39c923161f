import functools
import gc
import itertools
import os

import pytest
import torch
from support import tiny
from support.ranks import ROOT, Ranks
from support.runs import run_script


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the tests on the CPU, away from the user's token cache and wandb account."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_")) or name == "PASS"]:
            patch.delenv(name)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "NETRC"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def cheap_collections():
    gc.freeze()  # of all that has been imported
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny products gain nothing from threads, and lose much when another test has the other core."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def no_preemption():
    """With more ranks than cores, a waking gloo thread ousts the one whose lock it then spins on. Children inherit."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session")
def ranks(private_environment):
    pools = {size: Ranks(size) for size in (1, 2, 3, 4)} | {"triton": Ranks(2, TRITON_INTERPRET="1")}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module", autouse=True)
def no_idle_pools(ranks):
    """Idle ranks poll, so the pools that few files need do not outlive them."""
    yield
    for name in (3, 4, "triton"):
        ranks[name].close()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family, ...) is the folder of a tiny model with its tokenizer."""

    @functools.cache
    def save(family="llama", *args, **changes):
        return tiny.save_model(family, tmp_path_factory.mktemp(family), *args, **changes)

    return save


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with train.jsonl (10 rows) and val.jsonl (3 rows)."""
    folder = tmp_path_factory.mktemp("data")
    tiny.write_rows(folder / "train.jsonl", tiny.make_rows(10))
    tiny.write_rows(folder / "val.jsonl", tiny.make_rows(3, seed=1))
    return folder


@pytest.fixture(scope="session")
def defaults(models, data):
    return {
        "model_name_or_path": models(), "train_dataset": data / "train.jsonl", "report_to": "none", "cpu_threads": 1,
        "learning_rate": 1e-2, "warmup_steps": 0, "lora_r": 3, "lora_dropout": 0,
    }  # fmt: skip


@pytest.fixture(scope="session")
def train(ranks, defaults, tmp_path_factory):
    """train(num_ranks, **options) runs sft.py and returns rank 0's Run. With `fails`, every rank must say that."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(num_ranks=1, *, fails=None, faults=(), record_gradients=False, per_rank=None, script="sft", **settings):
        settings = defaults | {"output_dir": folder / str(next(numbers))} | settings
        runs = ranks[num_ranks].call(run_script, settings, script, faults, record_gradients, per_rank)
        for each in runs:
            assert each.error is None if fails is None else fails in (each.error or ""), (each.error, runs[0].output)
        assert not any(each.output for each in runs[1:]), "only rank 0 speaks"
        return runs[0]

    return run
