"""Tell one model's weights from another's.

A fingerprint is SAMPLE:WHOLE. WHOLE hashes every value. SAMPLE hashes each tensor's first values, and is all that
checkpoints of versions 1 and 2, and dumps and reference tables of version 1, hold.
"""

import collections
import hashlib
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from shardtune.world import World

_PIECE_VALUES = 2**24


def fits(stored: str, fingerprint: str) -> bool:
    """Return whether `stored` is the `fingerprint`, or its sample alone. It may be several, joined."""
    return stored in (fingerprint, re.sub(r"(?<=[0-9a-f]{32}):[0-9a-f]{32}", "", fingerprint))


def hash_tensors(tensors: dict[str, Tensor], source: str, world: World) -> str:
    """Hash all names, shapes, types and values. Every rank must call this.

    The ranks of a node that have the tensors from one `source` share the reading. So the result is that of the node's
    own copy, and does not depend on the number of ranks.
    """
    names = sorted(tensors)
    layout = hashlib.sha256(repr([(name, list(tensors[name].shape), tensors[name].dtype) for name in names]).encode())
    copies = world.gather((socket.gethostname(), os.environ.get("GROUP_RANK"), source, layout.digest()))
    sharers = [rank for rank, copy in enumerate(copies) if copy == copies[world.rank]]
    pieces = [piece for name in names for piece in tensors[name].detach().flatten().split(_PIECE_VALUES)]
    by_size = sorted(range(len(pieces)), key=lambda number: pieces[number].nbytes)
    own = sorted(by_size[sharers.index(world.rank) :: len(sharers)])
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        shares = world.gather(dict(zip(own, pool.map(_hash_piece, [pieces[number] for number in own]), strict=True)))
    digests = collections.ChainMap(*(shares[rank] for rank in sharers))
    layout.update(b"".join(digests[number] for number in range(len(pieces))))
    return layout.hexdigest()[:32]


def _hash_piece(piece: Tensor) -> bytes:
    return hashlib.sha256(piece.contiguous().view(torch.uint8).numpy().data).digest()
