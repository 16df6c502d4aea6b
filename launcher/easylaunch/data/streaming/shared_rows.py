"""Rows that every process of a job needs, which one reads and sends to the others."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from easylaunch.data.chat.packing import RECORD
from easylaunch.data.rows import Batch, BuiltIn, Rows
from easylaunch.distributed.once import has_peers, once_per_job

_MOST_BYTES = 1 << 29
"""The most bytes of rows to send, since the coordinator keeps them. Above this, each process reads for itself."""


@dataclass(frozen=True)
class ArrayRows(BuiltIn):
    arrays: Batch

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def take(self, indices: np.ndarray) -> Batch:
        return {name: array[indices] for name, array in self.arrays.items()}


def read_once(key: list[Any], read: Callable[[], Rows]) -> Rows:
    """Calls `read` in one process and sends the rows to the others. `key` is JSON that identifies them."""
    if not has_peers():
        return read()
    own: list[Rows] = []

    def packed() -> str | None:
        own.append(rows := read())
        if len(rows) * sum(array.nbytes for array in rows.take(np.arange(1)).values()) > _MOST_BYTES:
            return None
        arrays = rows.take(np.arange(len(rows)))
        if RECORD in arrays:  # A record is JSON, which has no line end.
            arrays[RECORD] = np.frombuffer(b"\n".join(arrays[RECORD]), np.uint8)
        np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **arrays)
        return base64.b64encode(content.getvalue()).decode()

    text = once_per_job(key, packed)
    if own:
        return own[0]
    if not text:
        return read()
    arrays = dict(np.load(io.BytesIO(base64.b64decode(text))))
    if RECORD in arrays:
        arrays[RECORD] = np.array(arrays[RECORD].tobytes().split(b"\n"), object)
    return ArrayRows(arrays)
