"""Rows from several sources, each with its share. Which source a place has, and which of its rows, is computed."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from easylaunch.data.endless import FROM_SOURCE, Bookmarks, Endless, blank
from easylaunch.data.order import shuffled
from easylaunch.errors import ConfigError

_BITS = 30


class Mixture(Endless):
    """The first source takes its share of the places, evenly spaced; the second its share of the rest; and so on."""

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float], seed: int) -> None:
        self.sources, self._weights, self._seed = dict(sorted(sources.items())), weights, seed
        self._streams = {name: rows for name, rows in self.sources.items() if isinstance(rows, Endless)}
        self.cursors = math.lcm(*(stream.cursors for stream in self._streams.values()))
        self.is_streamed = bool(self._streams)
        left = np.cumsum([weights[name] for name in self.sources][::-1])[::-1]
        self._shares = [round(weights[name] / rest * 2**_BITS) for name, rest in zip(self.sources, left, strict=True)]
        self._blank = _covering({name: blank(rows) for name, rows in self.sources.items()})

    def of(self, sources: Mapping[str, Any]) -> "Mixture":
        return Mixture(sources, self._weights, self._seed)

    def _draws(self, numbers: np.ndarray, cursors: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each source: whether these rows are its, and how many it has had before them from the same cursor."""
        # The cursors are out of step with each other, so that each batch has about the right shares.
        phase, is_free = (2 * cursors + 1) * 2 ** (_BITS - 1) // self.cursors, np.ones(len(numbers), bool)
        for name, share in zip(self.sources, self._shares, strict=True):
            before, after = (((numbers + ahead) * share + phase) >> _BITS for ahead in (0, 1))
            yield name, is_free & (after > before), before
            numbers, is_free = numbers - before, is_free & (after == before)

    def _counts(self, place: int) -> dict[str, np.ndarray]:
        draws = self._draws(np.full(self.cursors, place // self.cursors), np.arange(self.cursors))
        return {name: before for name, _, before in draws}

    def take(self, places: np.ndarray) -> dict[str, Any]:
        numbers, cursors = np.divmod(places, self.cursors)
        batch = {key: np.zeros((len(places), *like.shape[1:]), like.dtype) for key, like in self._blank.items()}
        for name, chosen, before in self._draws(numbers, cursors):
            # Neighbours among our cursors share one of a stream's, so that a host needs few of those.
            rows = self.sources[name]
            theirs, turn = np.divmod(cursors, self.cursors // getattr(rows, "cursors", 1))
            own = (before * self.cursors + turn * getattr(rows, "cursors", 1) + theirs)[chosen]
            batch[FROM_SOURCE + name] = chosen
            if len(own):
                seed = self._seed + (zlib.crc32(name.encode()) << 32)
                _fill(batch, chosen, rows.take(own if name in self._streams else shuffled(own, len(rows), seed)))
        return batch

    def forget(self, place: int) -> None:
        for name, counts in self._counts(place).items() if self._streams else ():
            if name in self._streams:
                self._streams[name].forget(int(counts.min()) * self.cursors)

    def bookmarks(self) -> Bookmarks:
        return {f"{name}/{key}": at for name, rows in self._streams.items() for key, at in rows.bookmarks().items()}

    def seek(self, bookmarks: Bookmarks) -> None:
        for name, stream in self._streams.items():
            own = {key.rpartition("/")[2]: at for key, at in bookmarks.items() if key.rpartition("/")[0] == name}
            stream.seek(own)

    def epochs(self, place: int) -> dict[str, float]:
        found = {}
        for name, counts in self._counts(place).items():
            rows, drawn = self.sources[name], int(counts.sum())
            found[f"epoch/{name}"] = rows.epochs(drawn)["epoch"] if name in self._streams else drawn / len(rows)
        return found

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()


def _covering(blanks: Mapping[str, dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """A batch of no rows, as wide as the widest source's."""
    (first, keys), *others = ((name, batch.keys() - {"segments", "pixels"}) for name, batch in blanks.items())
    if odd := [name for name, own in others if own != keys]:
        raise ConfigError(f"data.sources.{odd[0]} and {first} have rows of different kinds. Mix only one kind.")
    found: dict[str, np.ndarray] = {}
    for key, like in (pair for batch in blanks.values() for pair in batch.items()):
        found[key] = np.zeros(np.maximum(like.shape, found.get(key, like).shape), like.dtype)
    return found | ({"segments": np.zeros(found["inputs"].shape, np.int32)} if "segments" in found else {})


def _fill(batch: dict[str, np.ndarray], chosen: np.ndarray, rows: dict[str, np.ndarray]) -> None:
    if "segments" in batch:  # What widens a row is a segment of its own.
        batch["segments"][chosen] = rows["segments"][:, -1:] + 1 if "segments" in rows else 1
    for key, array in rows.items():
        corner: Any = (chosen, *map(slice, array.shape[1:]))
        batch[key][corner] = array
