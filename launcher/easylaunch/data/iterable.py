"""The interface of endless rows that choose their own order: streams and mixes.

The rows come from a fixed number of parallel readers (`data.cursors`). With n readers, place p in the sequence is row
p // n of reader p % n. Each reader fills a fixed slice of every batch, so a host runs only the readers of its own rows,
however many hosts there are.
"""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from easylaunch.data.position import DataPosition, IteratorState, SourcePosition, Stage

FROM_SOURCE = "from/"
"""Prefix of the batch keys that mark which rows came from each source of a mix, as in from/web."""


class IterableRows(abc.ABC):
    num_readers: int
    is_streamed: bool

    @abc.abstractmethod
    def take(self, places: np.ndarray) -> dict[str, Any]:
        """The rows at `places`. If `places` is empty, it returns empty arrays of the right shapes and reads nothing."""

    @abc.abstractmethod
    def forget(self, place: int) -> None:
        """Nothing before `place` will be taken again."""

    @abc.abstractmethod
    def iterator_state(self) -> IteratorState:
        """The iterator state. After `seek` to it, every row that has not been forgotten can be taken."""

    @abc.abstractmethod
    def seek(self, iterator_state: IteratorState) -> None: ...

    @abc.abstractmethod
    def position(self, place: int) -> DataPosition:
        """Where each source stands at `place`, without the iterator state."""

    @abc.abstractmethod
    def restore_position(self, place: int, sources: Mapping[str, SourcePosition], stage: Stage | None) -> None:
        """From `place` on, continues the named sources from their positions. The others start at their beginnings.

        `stage` is given if a mix has the very sources that it had.
        """

    @abc.abstractmethod
    def epochs(self, place: int) -> dict[str, float]:
        """The epochs completed up to `place`, by metric name."""

    @abc.abstractmethod
    def close(self) -> None: ...


def blank(rows: Any) -> dict[str, Any]:
    """A batch of no rows."""
    sample = rows.take(np.arange(0 if isinstance(rows, IterableRows) else 1))
    return {name: array[:0] for name, array in sample.items()}


def merged(of_hosts: Iterable[IteratorState]) -> IteratorState:
    """Merges the hosts' iterator states. Each reader gets its furthest position, which is from a host that runs it."""
    return dict(sorted((pair for own in of_hosts for pair in own.items()), key=lambda pair: pair[1]))
