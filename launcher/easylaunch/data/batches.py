"""Cuts rows into batches, and warns if a run repeats its data too often.

`own` holds the indices of this host's rows within a batch. The other rows are not read.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.iterable import IterableRows
from easylaunch.data.mixture.rows import Mixture
from easylaunch.data.order import mix, rows_at
from easylaunch.data.position import DataPosition, IteratorState, SourcePosition, Stage
from easylaunch.data.rows import Batch, RandomRows, Rows, sampled_digest

MANY_EPOCHS = 100
"""From this many epochs on, a model is likely to memorize its data, and the run gets a warning."""


def padded(rows: Rows, indices: np.ndarray, size: int, own: np.ndarray | None = None) -> Batch:
    """Takes a batch, padded to `size` with copies of its first row. Copies are not `valid`, and their `mask` is 0."""
    own = np.arange(size) if own is None else own
    valid = own < len(indices)
    batch = rows.take(indices[np.where(valid, own, 0)])
    if "mask" in batch:
        batch["mask"][~valid] = 0
    return batch | {"valid": valid}


class Loader:
    """Makes the training batches. `cursor` counts the rows consumed; with the seed, it determines all later batches."""

    def __init__(self, rows: Any, sizes: BatchSizes, seed: int, epochs: float | None = None) -> None:
        self.rows = rows
        """`Rows` or `IterableRows`."""
        self.sizes, self.seed, self.epochs = sizes, seed, epochs
        self.prepare: Callable[[Batch, int], Batch] | None = None
        """Computes extra arrays to add to each batch, given its size."""
        self._unprepared = rows
        self._shift = 0
        """The place in the source's order at cursor 0. A mix keeps this for each of its sources."""
        self._origin = 0
        self._dropped: list[SourcePosition] = []

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.rows, IterableRows)

    @property
    def is_streamed(self) -> bool:
        return self.is_iterable and self.rows.is_streamed

    @property
    def limit(self) -> float:
        """The cursor at which the epochs end."""
        if self.epochs is None:
            return math.inf
        return max(round(self.epochs * len(self.rows)), 1) + self._origin - self._shift

    def batch(self, cursor: int, own: np.ndarray | None = None, step: int = 0) -> tuple[Batch, int]:
        """The batch that follows `cursor` once `step` steps are done, and the cursor after it."""
        size = self.sizes.at(step)
        start = cursor + self.sizes.skipped_rows(step)
        end = int(min(start + size, self.limit))
        if self.is_iterable:
            if isinstance(self.rows, Mixture):
                self.rows.begin_step(step, cursor)
            self.rows.forget(cursor + self._shift)
            places = np.arange(start, end) + self._shift
            places = places[np.argsort(places % self.rows.num_readers, kind="stable")]  # Each reader's together.
            places = places if own is None else places[own]
            batch = self.rows.take(places) | {"valid": np.ones(len(places), bool)}
        else:
            batch = padded(self.rows, self._indices(start, end), size, own)
            if hasattr(self.rows, "expect") and end < self.limit:
                following = self._indices(end, end + size)
                self.rows.expect(following if own is None else following[own])
        if self.prepare:
            batch = batch | self.prepare(batch, size)
        return batch, end

    def _indices(self, start: int, stop: int) -> np.ndarray:
        return rows_at(start + self._shift, stop + self._shift, len(self.rows), self.seed)

    def epochs_at(self, cursor: int) -> dict[str, float]:
        place = cursor + self._shift
        return dict(self.rows.epochs(place)) if self.is_iterable else {"epoch": (place - self._origin) / len(self.rows)}

    def iterator_state(self) -> IteratorState:
        """The iterator state. With it, a stream resumes at the last batch made, or a later one, without rereading."""
        return dict(self.rows.iterator_state()) if self.is_iterable else {}

    def seek(self, iterator_state: IteratorState) -> None:
        if self.is_iterable:
            self.rows.seek(iterator_state)

    @functools.cached_property
    def _identity(self) -> str:
        return sampled_digest(self._unprepared)

    def position(self, cursor: int) -> DataPosition:
        """Where each source stands at `cursor`, without the iterator state."""
        place = cursor + self._shift
        if self.is_iterable:
            return replace(self.rows.position(place), dropped=self._dropped)
        return DataPosition([SourcePosition("", self._identity, self.seed, place, self._origin)], None, self._dropped)

    def restore_position(
        self, cursor: int, sources: Mapping[str, SourcePosition], stage: Stage | None, dropped: list[SourcePosition]
    ) -> None:
        """From `cursor` on, continues the named sources from their positions. The others start at their beginnings."""
        self._dropped = dropped
        if not isinstance(self.rows, Mixture):
            position = sources.get("") or SourcePosition("", "", self.seed)
            self.seed, self._shift, self._origin = position.seed, position.place - cursor, position.origin
        if self.is_iterable:
            self.rows.restore_position(cursor, sources, stage)


def evaluation_batches(
    rows: Rows, batch_size: int, max_batches: int | None, own: np.ndarray | None = None
) -> Iterator[Batch]:
    count = len(rows) if max_batches is None else min(max_batches * batch_size, len(rows))
    for start in range(0, count, batch_size):
        places = np.arange(start, min(start + batch_size, count))
        yield padded(rows, _sampled(places, count, len(rows)), batch_size, own)


def _sampled(places: np.ndarray, count: int, total: int) -> np.ndarray:
    """Picks one fixed row from each of `count` equal ranges. The first rows are biased: packing sorts by length."""
    starts = places * total // count
    ends = (places + 1) * total // count
    return starts + (mix(places.astype(np.uint64)) % (ends - starts).astype(np.uint64)).astype(np.int64)


def repeat_warning(fact: str) -> str:
    return f"{fact}, so the model is likely to learn it by heart. Give more data, or shorten the run."


def repeat_warnings(loader: Loader, total_steps: int, first_step: int = 0) -> Iterator[str]:
    """Warnings for data that is not streamed. A stream's size is not known ahead, so it warns during the run."""
    rows = loader.rows
    if isinstance(rows, Mixture):
        by_source = rows.expected_epochs(loader.sizes.rows, first_step, total_steps)
        epochs = {f"data.sources.{name}": count for name, count in by_source.items()}
    elif isinstance(rows, IterableRows | RandomRows):
        epochs = {}
    else:
        epochs = {"its data": loader.epochs or loader.sizes.rows(first_step, total_steps) / len(rows)}
    for name, count in epochs.items():
        if count >= MANY_EPOCHS:
            yield repeat_warning(f"The run makes {count:,.0f} epochs over {name}")
