"""Mixes rows from several sources by weight. The source and the row at each position are computed, not sampled."""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from easylaunch.data.iterable import FROM_SOURCE, IterableRows, blank
from easylaunch.data.order import shuffled
from easylaunch.data.position import DataPosition, IteratorState, SourcePosition, Stage, iterator_state_of
from easylaunch.data.rows import sampled_digest
from easylaunch.errors import ConfigError

_BITS = 30


class Mixture(IterableRows):
    """Interleaves sources. The first takes its share of positions, evenly spaced; the second of the rest; and so on."""

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float],
        seed: int,
        later_weights: Mapping[int, Mapping[str, float]] | None = None,
    ) -> None:
        """The weights are shares of the rows. `later_weights` replace them once so many steps are done."""
        self.sources = dict(sorted(sources.items()))
        self._weights_by_step = {0: weights, **(later_weights or {})}
        self._streams = {name: rows for name, rows in self.sources.items() if isinstance(rows, IterableRows)}
        self.is_streamed = bool(self._streams)
        self._blank = _covering({name: blank(rows) for name, rows in self.sources.items()})
        self._seeds = {name: seed + (zlib.crc32(name.encode()) << 32) for name in self.sources}
        self._origins = dict.fromkeys(self.sources, 0)
        self._start_at(0, self._origins)

    def _start_at(self, place: int, source_places: Mapping[str, int]) -> None:
        """Begins the mix at `place`, with each source at or just past its own place."""
        self.num_readers = math.lcm(*(stream.num_readers for stream in self._streams.values()))
        counts = {name: [-(-source_places[name] // self.num_readers)] * self.num_readers for name in self.sources}
        self._stages = [Stage(place, self.weights_at(0), counts)]

    def of(self, sources: Mapping[str, Any]) -> "Mixture":
        """The same mix at the same position, with other cached rows in place of its sources."""
        other = copy.copy(self)
        other.sources = dict(sources)
        other._identities = self._identities
        other._blank = _covering({name: blank(rows) for name, rows in sources.items()})
        return other

    def weights_at(self, step: int) -> dict[str, float]:
        return dict(self._weights_by_step[max(start for start in self._weights_by_step if start <= step)])

    def begin_step(self, step: int, place: int) -> None:
        """Applies, from `place` on, the weights for when `step` steps are done."""
        earlier = self._stage_before(place)
        self._stages = [stage for stage in self._stages if stage.start < place] or [earlier]
        if (weights := self.weights_at(step)) != earlier.weights:
            counts = {name: counts.tolist() for name, counts in self._counts(place).items()}
            self._stages.append(Stage(place, weights, counts))

    def _stage_before(self, place: int) -> Stage:
        return next((stage for stage in reversed(self._stages) if stage.start < place), self._stages[0])

    def _rows_before(self, place: int, readers: np.ndarray) -> np.ndarray:
        return (place - readers + self.num_readers - 1) // self.num_readers

    def _draws(
        self, stage: Stage, indices: np.ndarray, readers: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields each source's name, a mask of the rows that it supplies, and its count of earlier rows per reader."""
        # Each reader has a different phase, so that every batch has about the right proportions.
        phase = (2 * readers + 1) * 2 ** (_BITS - 1) // self.num_readers
        indices = indices - self._rows_before(stage.start, readers)
        is_free = np.ones(len(indices), bool)
        rests = np.cumsum([stage.weights[name] for name in self.sources][::-1])[::-1]
        for name, rest in zip(self.sources, rests, strict=True):
            share = round(stage.weights[name] / rest * 2**_BITS) if rest else 0
            before, after = (((indices + ahead) * share + phase) >> _BITS for ahead in (0, 1))
            yield name, is_free & (after > before), before + np.array(stage.counts[name])[readers]
            indices = indices - before
            is_free = is_free & (after == before)

    def _counts(self, place: int) -> dict[str, np.ndarray]:
        """For each source, the rows that each reader has taken before `place`."""
        readers = np.arange(self.num_readers)
        draws = self._draws(self._stage_before(place), self._rows_before(place, readers), readers)
        return {name: before for name, _, before in draws}

    def take(self, places: np.ndarray) -> dict[str, Any]:
        """All the `places` must be in the stage that was begun last."""
        indices, readers = np.divmod(places, self.num_readers)
        batch = {key: np.zeros((len(places), *like.shape[1:]), like.dtype) for key, like in self._blank.items()}
        for name, chosen, before in self._draws(self._stages[-1], indices, readers):
            rows = self.sources[name]
            source_readers = rows.num_readers if name in self._streams else 1
            # Adjacent readers of the mix share one reader of a stream, so that a host runs few of the stream's.
            source_reader, turn = np.divmod(readers, self.num_readers // source_readers)
            own = (before * self.num_readers + turn * source_readers + source_reader)[chosen]
            batch[FROM_SOURCE + name] = chosen
            if len(own):
                is_stream = name in self._streams
                _fill(batch, chosen, rows.take(own if is_stream else shuffled(own, len(rows), self._seeds[name])))
        return batch

    def forget(self, place: int) -> None:
        if not self._streams:
            return
        for name, counts in self._counts(place).items():
            if name in self._streams:
                self._streams[name].forget(int(counts.min()) * self.num_readers)

    def iterator_state(self) -> IteratorState:
        return {
            f"{name}/{key}": at for name, rows in self._streams.items() for key, at in rows.iterator_state().items()
        }

    def seek(self, iterator_state: IteratorState) -> None:
        for name, stream in self._streams.items():
            stream.seek(iterator_state_of(name, iterator_state))

    @functools.cached_property
    def _identities(self) -> dict[str, str]:
        return {name: sampled_digest(rows) for name, rows in self.sources.items() if name not in self._streams}

    def position(self, place: int) -> DataPosition:
        sources = []
        for name, counts in self._counts(place).items():
            own_place = int(counts.max()) * self.num_readers
            if name in self._streams:
                sources.append(replace(self._streams[name].position(own_place).sources[0], name=name))
            else:
                sources.append(
                    SourcePosition(name, self._identities[name], self._seeds[name], own_place, self._origins[name])
                )
        return DataPosition(sources, self._stage_before(place))

    def restore_position(self, place: int, sources: Mapping[str, SourcePosition], stage: Stage | None) -> None:
        for name, position in sources.items():
            if name in self._streams:
                self._streams[name].restore_position(position.place, {"": position}, None)
            else:
                self._seeds[name], self._origins[name] = position.seed, position.origin
        self._start_at(place, {name: sources[name].place if name in sources else 0 for name in self.sources})
        if stage:
            self._stages = [stage]

    def expected_epochs(self, rows_by_step: Callable[[int, int], int], start: int, stop: int) -> dict[str, float]:
        """The epochs that the steps from `start` to `stop` make over each source that is not streamed."""
        bounds = [start, *sorted(step for step in self._weights_by_step if start < step < stop), stop]
        epochs = {name: 0.0 for name in self.sources if name not in self._streams}
        for begin, end in itertools.pairwise(bounds):
            weights = self.weights_at(begin)
            for name in epochs:
                epochs[name] += (
                    rows_by_step(begin, end) * weights[name] / sum(weights.values()) / len(self.sources[name])
                )
        return epochs

    def epochs(self, place: int) -> dict[str, float]:
        found = {}
        for name, counts in self._counts(place).items():
            if name in self._streams:
                found[f"epoch/{name}"] = self._streams[name].epochs(int(counts.sum()))["epoch"]
            else:
                found[f"epoch/{name}"] = (int(counts.sum()) - self._origins[name]) / len(self.sources[name])
        return found

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()


def _covering(blanks: Mapping[str, dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """An empty batch with the arrays of all the sources, each as wide as the widest source's."""
    (first, keys), *others = ((name, batch.keys() - {"segments", "pixels"}) for name, batch in blanks.items())
    if odd := [name for name, own in others if own != keys]:
        raise ConfigError(f"data.sources.{odd[0]} and {first} have rows of different kinds. Mix only one kind.")
    found: dict[str, np.ndarray] = {}
    for key, like in (pair for batch in blanks.values() for pair in batch.items()):
        found[key] = np.zeros(np.maximum(like.shape, found.get(key, like).shape).tolist(), like.dtype)
    if "segments" in found:
        found["segments"] = np.zeros(found["inputs"].shape, np.int32)
    return found


def _fill(batch: dict[str, np.ndarray], chosen: np.ndarray, rows: dict[str, np.ndarray]) -> None:
    for key in batch.keys() & {"segments", "kl_segments"}:  # The padding that widens a row is a segment of its own.
        batch[key][chosen] = rows[key][:, -1:] + 1 if key in rows else 1
    for key, array in rows.items():
        corner: Any = (chosen, *map(slice, array.shape[1:]))
        batch[key][corner] = array
