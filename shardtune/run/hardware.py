"""Give a starting rank its GPU, its share of the host's cores and memory, and its way to the other ranks."""

import contextlib
import ctypes
import ipaddress
import os
import secrets
import socket
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shardtune.errors import UserError, explain_errors
from shardtune.world import World, count_cores, read_local_place, set_gpu_defaults

_OR_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def claim_device() -> torch.device:
    """Return this rank's GPU, which becomes the current one, or the CPU if the machine has none."""
    set_gpu_defaults()
    if not has_gpu():
        return torch.device("cpu")
    local_rank, local_size = read_local_place()
    if local_size > torch.cuda.device_count():
        raise UserError(
            f"This node runs {local_size} ranks but has {torch.cuda.device_count()} GPUs. "
            "Lower --nproc-per-node, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(local_rank)
    require_kernels(device := torch.device("cuda", local_rank))
    return device


def has_gpu(root: Path = Path("/")) -> bool:
    """Return whether torch has a GPU.

    Raise if only the machine, whose files are under `root`, has one: the run would be hundreds of times slower.
    """
    with warnings.catch_warnings(record=True) as complaints:  # torch only warns of an old driver, and only once
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not (complaints or torch.cuda.device_count() or _shows_card(root)):
        return False
    if complaints:
        cause = str(complaints[0].message)
    elif not torch.backends.cuda.is_built():
        raise UserError(
            f"This machine has a GPU, but torch {torch.__version__} is built for the CPU alone. "
            f"Install a CUDA build of torch. {_OR_CPU}"
        )
    else:
        try:
            torch.cuda.init()
            return True
        except RuntimeError as error:
            cause = str(error)
    raise UserError(
        f"This machine has a GPU that torch {torch.__version__} cannot use ({cause.splitlines()[0]}). Check that "
        "nvidia-smi shows it to this job or container, and that CUDA_VISIBLE_DEVICES names it. If the driver is too "
        f"old, upgrade it, or install a torch built for the CUDA version that nvidia-smi shows. {_OR_CPU}"
    )


def _shows_card(root: Path) -> bool:
    """Look for the driver's files, also under WSL, and for a card that has no driver."""
    if any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*")):
        return True
    return any(
        vendor.read_text().strip() == _NVIDIA and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def require_kernels(device: torch.device) -> None:
    """Run one, since torch calls a card available even if it was built without code for that architecture."""
    fix = f"If it has no kernel image, install a torch built for this card. Otherwise see nvidia-smi. {_OR_CPU}"
    with explain_errors(f"torch {torch.__version__} cannot run on this machine's GPU", fix, (RuntimeError,)):
        torch.ones(1, device=device).item()


def share_cores(num_threads: int | None, numa_affinity: bool, world: World) -> None:
    """Set torch's thread count. torchrun's OMP_NUM_THREADS=1 would leave a CPU-offloaded optimizer on one core."""
    num_cores = count_cores()
    if numa_affinity:
        cores = _find_near_cores(world)
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)
    asked = os.environ.get("OMP_NUM_THREADS")
    if num_threads or asked is None or (asked == "1" and "RANK" in os.environ):
        torch.set_num_threads(num_threads or max(1, num_cores // world.local_size))


def _find_near_cores(world: World) -> set[int]:
    """Return the cores of the GPU's NUMA node. Ranks without a GPU are spread over the nodes.

    torch.numa cannot do this: its public form is a flag of torchrun, which needs a GPU and the numactl program.
    """
    try:
        if world.device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(world.device)
            address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
            listing = Path(f"/sys/bus/pci/devices/{address}/local_cpulist").read_text()
        else:
            listings = [path.read_text() for path in sorted(Path("/sys/devices/system/node").glob("node*/cpulist"))]
            listings = [listing for listing in listings if listing.strip()]
            listing = listings[world.local_rank * len(listings) // world.local_size]
        spans = [[int(end) for end in span.split("-")] for span in listing.split(",")]
    except (OSError, IndexError, ValueError):
        raise UserError("--numa_affinity needs Linux's description of the NUMA nodes, under /sys. Drop it.") from None
    cores = {core for span in spans for core in range(span[0], span[-1] + 1)} & os.sched_getaffinity(0)
    if not cores:
        raise UserError(f"This job was given no core near rank {world.rank}'s device. Drop --numa_affinity.")
    return cores


def keep_freed_memory(world: World) -> None:
    """Have glibc reuse a micro-batch's memory for the next. It would hand it back, and fault every page in again."""
    if world.device.type == "cpu":
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "48")  # shapes seldom recur, and each kept kernel pins a piece of the heap
        with contextlib.suppress(OSError, AttributeError):  # another C library
            mallopt = ctypes.CDLL("libc.so.6").mallopt
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
            mallopt(_M_MMAP_THRESHOLD, 2**26)


def rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Return a store that is this attempt's alone, the rank and the number of ranks, under torchrun or alone.

    torchrun's store outlives a restart, and ranks would find the addresses of the dead in it. Nodes count restarts
    differently, so rank 0 draws a name, and sends it in answer to each rank's own fresh one.
    """
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    name = secrets.token_hex(8)
    if rank > 0:
        store.set(f"caller/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
    else:
        waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
        while waiting := [other for other in waiting if not store.check([f"{name}/heard/{other}"])]:
            if time.monotonic() > deadline:
                raise UserError(f"Rank {waiting[0]} never started. See its node's output for the cause.")
            for other in waiting:
                store.set(f"answer/{store.get(f'caller/{other}').decode()}", name)
            time.sleep(0.02)
    store = dist.PrefixStore(name, store)
    if size > read_local_place()[1] and (interface := find_interface(store, rank, size, os.environ["MASTER_ADDR"])):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store, rank, size


def find_interface(store: dist.Store, rank: int, size: int, master: str) -> str | None:
    """Return the network interface that leads to the other nodes. Every rank must call this.

    gloo would listen wherever the host's name leads, and on Debian and Ubuntu that is a loopback address. For the
    same reason the master's own node may not find the way out, and then takes the way to another node.
    """
    store.set(f"address/{rank}", own := _find_own_address(master))
    if not own:
        others = (store.get(f"address/{other}").decode() for other in range(size))
        own = next(map(_find_own_address, filter(None, others)), "")
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)


def _find_own_address(peer: str) -> str:
    """Return the address that packets to `peer` would come from, unless it is a loopback one. None is sent."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, place in socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(place)
                if not ipaddress.ip_address(address := probe.getsockname()[0]).is_loopback:
                    return address
    return ""
