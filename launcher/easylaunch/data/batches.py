"""Cuts rows into batches of one shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from easylaunch.data.order import rows_at
from easylaunch.data.rows import Batch, Rows


def padded(rows: Rows, indices: np.ndarray, size: int) -> Batch:
    """A short batch is filled with copies of its first row, which are not `valid` and have an empty `mask`."""
    batch = rows.take(np.concatenate([indices, np.full(size - len(indices), indices[0])]))
    if "mask" in batch:
        batch["mask"][len(indices) :] = 0
    return batch | {"valid": np.arange(size) < len(indices)}


@dataclass(frozen=True)
class Loader:
    """The training batches. A cursor counts the rows consumed; it and the seed fix all that follows."""

    rows: Rows
    batch_size: int
    seed: int
    epochs: float | None = None

    @property
    def limit(self) -> float:
        return math.inf if self.epochs is None else max(round(self.epochs * len(self.rows)), 1)

    def steps_left(self, cursor: int) -> int:
        return math.ceil((self.limit - cursor) / self.batch_size)

    def batch(self, cursor: int) -> tuple[Batch, int]:
        """The batch at `cursor`, and the cursor after it."""
        end = int(min(cursor + self.batch_size, self.limit))
        return padded(self.rows, rows_at(cursor, end, len(self.rows), self.seed), self.batch_size), end


def evaluation_batches(rows: Rows, batch_size: int, max_batches: int | None) -> Iterator[Batch]:
    for start in range(0, len(rows), batch_size)[:max_batches]:
        yield padded(rows, np.arange(start, min(start + batch_size, len(rows))), batch_size)
