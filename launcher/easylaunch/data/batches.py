"""Cuts rows into batches of one shape. `own` picks the rows of a batch that are wanted, and no others are read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from easylaunch.data.endless import Bookmarks, Endless
from easylaunch.data.order import rows_at
from easylaunch.data.rows import Batch, Rows


def padded(rows: Rows, indices: np.ndarray, size: int, own: np.ndarray | None = None) -> Batch:
    """A short batch is filled with copies of its first row, which are not `valid` and have an empty `mask`."""
    own = np.arange(size) if own is None else own
    valid = own < len(indices)
    batch = rows.take(indices[own * valid])
    if "mask" in batch:
        batch["mask"][~valid] = 0
    return batch | {"valid": valid}


@dataclass(frozen=True)
class Loader:
    """The training batches. A cursor counts the rows consumed; it and the seed fix all that follows."""

    rows: Any
    """`Rows`, or `Endless` ones."""
    batch_size: int
    seed: int
    epochs: float | None = None
    prepare: Callable[[Batch], Batch] | None = None
    """Gives more arrays for each batch."""

    @property
    def is_endless(self) -> bool:
        return isinstance(self.rows, Endless)

    @property
    def is_streamed(self) -> bool:
        return self.is_endless and self.rows.is_streamed

    @property
    def limit(self) -> float:
        return math.inf if self.epochs is None else max(round(self.epochs * len(self.rows)), 1)

    def steps_left(self, cursor: int) -> int:
        return math.ceil((self.limit - cursor) / self.batch_size)

    def batch(self, cursor: int, own: np.ndarray | None = None) -> tuple[Batch, int]:
        """The batch at `cursor`, and the cursor after it."""
        end = int(min(cursor + self.batch_size, self.limit))
        if self.is_endless:
            own = np.arange(self.batch_size) if own is None else own
            reader, number = np.divmod(own, self.batch_size // self.rows.cursors)
            self.rows.forget(cursor)
            batch = self.rows.take(cursor + number * self.rows.cursors + reader) | {"valid": np.ones(len(own), bool)}
        else:
            batch = padded(self.rows, rows_at(cursor, end, len(self.rows), self.seed), self.batch_size, own)
            if hasattr(self.rows, "expect") and end < self.limit:
                following = rows_at(end, end + self.batch_size, len(self.rows), self.seed)
                self.rows.expect(following if own is None else following[own])
        return batch | self.prepare(batch) if self.prepare else batch, end

    def epochs_at(self, cursor: int) -> dict[str, float]:
        return dict(self.rows.epochs(cursor)) if self.is_endless else {"epoch": cursor / len(self.rows)}

    def bookmarks(self) -> Bookmarks:
        """With these, a stream finds the last batch that was made, or any later one, without reading from its start."""
        return dict(self.rows.bookmarks()) if self.is_endless else {}

    def seek(self, bookmarks: Bookmarks) -> None:
        if self.is_endless:
            self.rows.seek(bookmarks)


def evaluation_batches(
    rows: Rows, batch_size: int, max_batches: int | None, own: np.ndarray | None = None
) -> Iterator[Batch]:
    for start in range(0, len(rows), batch_size)[:max_batches]:
        yield padded(rows, np.arange(start, min(start + batch_size, len(rows))), batch_size, own)
