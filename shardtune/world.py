"""This rank among the others: its device, and how the ranks exchange small objects and fail together."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shardtune.errors import UserError, say

T = TypeVar("T")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ROLL_CALL = timedelta(seconds=60)  # how long `require_every_rank` waits
_SECONDS_TO_LEAVE = 10


@dataclasses.dataclass
class World:
    """This rank's place among the others. `World()` is a lone process without a process group.

    Every rank must call gather, broadcast, agree and together. They wait as long as the slowest rank needs, since
    it may be tokenising, saving, or waiting for a password. As a context manager, it destroys the process group.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    host_group: dist.ProcessGroup | None = None  # gloo, with a time-out of days
    store: dist.Store | None = None
    timeout: timedelta = dist.default_pg_timeout  # of the collectives in a step
    context_size: int = 1  # consecutive ranks that split the same micro-batches between them
    context_group: dist.ProcessGroup | None = None
    password: str | None = dataclasses.field(default=None, init=False, repr=False)  # once all ranks have it
    key: Any = dataclasses.field(default=None, init=False, repr=False)  # a files.vault.Key, if the run encrypts

    @classmethod
    def from_process_group(cls, store: dist.Store, device: torch.device, timeout: timedelta = timeout) -> Self:
        """Describe the process group that was just started on `store`. Every rank must call this."""
        host_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        _connect(None, device)
        return cls(dist.get_rank(), dist.get_world_size(), *read_local_place(), device, host_group, store, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
        leaving.start()
        leaving.join(None if error is None else _SECONDS_TO_LEAVE)  # NCCL may wait for a rank that never comes

    def split_contexts(self, context_size: int) -> None:
        """Group consecutive ranks to share each sequence. Every rank must call this, with one size."""
        self.context_size, self.context_group = context_size, None
        if context_size > 1:
            self.context_group = dist.new_subgroups(context_size, timeout=self.timeout)[0]
            _connect(self.context_group, self.device)

    @property
    def data_rank(self) -> int:
        return self.rank // self.context_size

    @property
    def context_rank(self) -> int:
        return self.rank % self.context_size

    @property
    def data_size(self) -> int:
        return self.size // self.context_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_failures(self, failure: str | None) -> list[str | None]:
        """Like `gather`. As a rule no rank has one, and finding that out takes a sixth of the time."""
        return self.gather(failure) if self.agree(failure is not None)[0] else [None] * self.size

    def find_failure(self, failure: str | None) -> str | None:
        """Return the first rank's that has one, on every rank."""
        return next(filter(None, self.gather_failures(failure)), None)

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the source rank's value on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self.host_group)
        return box[0]

    def require_same(self, values: dict[str, Any]) -> None:
        """Refuse, by name, the values in which a rank differs from the first. Every rank must call this."""
        everyone = self.gather(values)
        for rank, theirs in enumerate(everyone):
            if names := list_differences(everyone[0], theirs):
                raise UserError(f"Rank {rank} differs from rank 0 in {', '.join(names)}. Give every node the same.")

    def agree(self, *values: int) -> list[int]:
        """Return the largest that any rank gives of each flag or number. This does not wait for the GPU."""
        largest = torch.tensor(values, dtype=torch.int64, device="cpu")  # whatever a script's default is
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.host_group)
        return largest.tolist()

    def find_largest(self, values: np.ndarray) -> np.ndarray:
        """Like `agree`, for each entry of an array. Every rank must call this."""
        largest = torch.tensor(values)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.host_group)
        return largest.numpy()

    def fork_rng(self) -> contextlib.AbstractContextManager[Any]:
        """Put the random state of the host and of this rank's GPU back after the block."""
        return torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else [])

    def require_every_rank(self, call: str) -> None:
        """Wait for the other ranks to reach the same `call`, and explain the mistake if they do not come."""
        if self.store is None or self.size == 1:
            return
        num_arrived = self.store.add(call, 1)
        key = f"{call}/{(num_arrived - 1) // self.size}"
        if num_arrived % self.size == 0:
            self.store.set(key, "")
        try:
            self.store.wait([key], _ROLL_CALL)
        except dist.DistError:
            raise UserError(
                f"Rank {self.rank} called {call}, and not all the others did. Each holds only a shard of the weights, "
                "so call it on every rank, and use the result on one."
            ) from None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """End the block with a barrier, and raise on every rank a UserError that any rank met in it.

        The block must hold no collective of its own, since a rank that fails would skip it.
        """
        message = None
        try:
            yield
        except UserError as error:
            if self.size == 1:
                raise
            message = str(error)
        for rank, failure in enumerate(messages := self.gather_failures(message)):
            if failure is not None:
                everywhere = rank == 0 or all(messages)
                raise UserError(failure if everywhere else f"On rank {rank}: {failure}")


def announce(message: str) -> None:
    """Print a line once for the whole job, on rank 0."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        say(message)


def _connect(group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Run a first collective, at which NCCL takes its buffers. The memory plan must not count them as free."""
    if device.type == "cuda":
        dist.all_reduce(torch.zeros(2**20, device=device), group=group)  # large enough to go by FSDP's ring


def list_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


def has_modern_gpu(device: torch.device) -> bool:
    """Ampere or newer, which flash attention and products with a wider result need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_local_place() -> tuple[int, int]:
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def set_gpu_defaults() -> None:
    """Suit CUDA to tensors whose shapes seldom recur. The allocator reads its setting once, when CUDA starts."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # PYTORCH_CUDA_ALLOC_CONF wins too
    torch.backends.cuda.enable_cudnn_sdp(False)  # SDPA's first choice on Hopper, which plans anew for each shape
