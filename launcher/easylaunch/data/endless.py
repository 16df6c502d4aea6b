"""Rows without an end, which bring their own order: streams and mixes.

Such rows come from a fixed number of cursors, side by side. Place p is row p // cursors of cursor p % cursors. Each
cursor fills one stretch of every batch, so a host reads only the cursors of its own rows, however many hosts there are.
"""

import abc
from collections.abc import Iterable
from typing import Any

import numpy as np

Bookmarks = dict[str, list[Any]]
"""By cursor, where it can go on from, as JSON. The first number is the count of rows before that place."""
FROM_SOURCE = "from/"
"""With a source's name, the key of a batch that marks that source's rows."""


class Endless(abc.ABC):
    cursors: int
    is_streamed: bool

    @abc.abstractmethod
    def take(self, places: np.ndarray) -> dict[str, Any]:
        """With no places, it gives the arrays' shapes and reads nothing."""

    @abc.abstractmethod
    def forget(self, place: int) -> None:
        """Nothing before `place` will be taken again."""

    @abc.abstractmethod
    def bookmarks(self) -> Bookmarks:
        """They serve for all that has not been forgotten."""

    @abc.abstractmethod
    def seek(self, bookmarks: Bookmarks) -> None: ...

    @abc.abstractmethod
    def epochs(self, place: int) -> dict[str, float]:
        """The passes over the data up to `place`, by the name of the metric."""

    @abc.abstractmethod
    def close(self) -> None: ...


def blank(rows: Any) -> dict[str, Any]:
    """A batch of no rows."""
    return {name: array[:0] for name, array in rows.take(np.arange(0 if isinstance(rows, Endless) else 1)).items()}


def merged(of_hosts: Iterable[Bookmarks]) -> Bookmarks:
    """For each cursor the furthest, which is that of a host that reads it."""
    return dict(sorted((pair for own in of_hosts for pair in own.items()), key=lambda pair: pair[1]))
