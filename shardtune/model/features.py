"""Keep a frozen tower's features on the disk, for later steps, other ranks and the next run.

Every file is encrypted, under a name and a key that take the tower's weights, the picture and any secret of its data
to work out. So one path serves plain and protected data, and a damaged file is noticed and written again.
"""

import contextlib
import hashlib
import hmac
import io
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from shardtune.data.pictures import Picture
from shardtune.errors import say_once
from shardtune.files.age import Damaged, open_payload, write_payload
from shardtune.files.atomic import open_atomically

MOST_BYTES = 32 * 2**30  # for all towers together, and never more than a quarter of the disk's room
_STALE_SECONDS = 7 * 24 * 3600

Features = dict[str, Any]  # fields of what `get_image_features` returns for one picture


class FeatureCache:
    """Once it is full it takes no more: an epoch would have pushed out each entry just before its next use."""

    def __init__(self, folder: Path, tower: str, num_writers: int = 1, most_bytes: int = MOST_BYTES) -> None:
        """`tower` is a hash of all that decides the features besides the picture."""
        self.folder, self._tower, self.variant = folder, tower, ""
        self._prefix = hashlib.sha256(tower.encode()).hexdigest()[:16]
        self.budget_bytes = self._room_bytes = 0
        with contextlib.suppress(OSError):  # `write` will say so
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            files = self._list_files()
            used = sum(size for _, size, _ in files)
            self.budget_bytes = min(most_bytes, (used + shutil.disk_usage(folder).free) // 4)
            for last_use, size, name in files:
                is_spare = not name.startswith(self._prefix) or time.time() - last_use > _STALE_SECONDS
                if used > self.budget_bytes or (is_spare and used > self.budget_bytes // 2):
                    (folder / name).unlink(missing_ok=True)
                    used -= size
            self._room_bytes = (self.budget_bytes - used) // num_writers

    def read(self, picture: Picture) -> Features | None:
        """Any thread may call this."""
        path, key = self._locate(picture)
        try:
            with path.open("rb") as file:
                shutil.copyfileobj(open_payload(file, key, str(path)), content := io.BytesIO())
        except (OSError, Damaged):
            return None
        with contextlib.suppress(OSError):
            path.touch()
        content.seek(0)
        return dict(torch.load(content, map_location="cpu", weights_only=True))

    def write(self, picture: Picture, features: Features) -> None:
        path, key = self._locate(picture)
        torch.save(features, content := io.BytesIO())
        fault = "is full" if self.budget_bytes else "cannot be written"
        if content.tell() < self._room_bytes:
            try:
                with open_atomically(path, 0o600, sync=False) as file:
                    write_payload(content.getvalue(), key, file)
                    self._room_bytes -= file.tell()
                return
            except OSError as error:
                fault = f"cannot be written ({error.strerror})"
        say_once(f"note: the feature cache {self.folder} {fault}, so further images are encoded at each use.")

    def _locate(self, picture: Picture) -> tuple[Path, bytes]:
        subject = f"{self._tower} {self.variant} {picture.digest}"
        name = hmac.digest(picture.secret or b"", f"name {subject}".encode(), "sha256")
        key = hmac.digest(picture.secret or b"", f"key {subject}".encode(), "sha256")
        return self.folder / f"{self._prefix}-{name.hex()[:32]}", key

    def _list_files(self) -> list[tuple[float, int, str]]:
        """Return each file's last use, size and name, the oldest first."""
        files = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # another rank has removed it
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        return sorted(files)
