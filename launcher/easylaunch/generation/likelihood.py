"""Computes how likely continuations are after their contexts, in packed batches on the whole mesh."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.build.compiling import Compiler
from easylaunch.build.step import forward_program
from easylaunch.data.chat.packing import pack, packed_batch
from easylaunch.generation.runner import bucket
from easylaunch.models.layout import Layout, Weights
from easylaunch.objectives.head import choice_log_probs
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.microbatches import batch_devices

EFFICIENT_ROW = {"cpu": 256, "gpu": 8192, "tpu": 8192}
"""The tokens at which one row keeps a device busy."""
_WIDTH_UNIT = {"cpu": 64, "gpu": 512, "tpu": 512}


class Continuation(NamedTuple):
    ids: Sequence[int]
    """The context, and then the continuation."""
    length: int
    """How many of the last ids are the continuation."""


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool
    """Whether each token is the likeliest in its place."""


class Likelihoods:
    def __init__(self, compiler: Compiler, layout: Layout, packs: bool) -> None:
        self._platform = compiler.mesh.devices.flat[0].platform
        self._packs = packs
        self._feed = Feed(compiler.mesh, batch_devices(compiler.mesh))
        self._program = forward_program(compiler, layout, choice_log_probs, 1)

    def __call__(
        self, continuations: Sequence[Continuation], weights: Weights, max_length: int, advance: Callable[[int], Any]
    ) -> list[Likelihood]:
        """Continuations that differ only in their last id, as the letters of a multiple choice do, are read once."""
        by_inputs: dict[tuple[int, ...], list[int]] = {}
        for index, (ids, length) in enumerate(continuations):
            if length:
                by_inputs.setdefault(tuple(ids[:-1]), []).append(index)
        found = [Likelihood(0.0, True)] * len(continuations)
        if not by_inputs:
            return found
        groups = list(by_inputs.values())
        lengths = np.array(list(map(len, by_inputs)))
        width, rows = self._packed(lengths, max_length)
        members = np.split(np.argsort(rows, kind="stable"), np.cumsum(np.bincount(rows))[:-1])
        most_choices = bucket(max(map(len, groups)), len(continuations))

        for first in range(0, len(members), self._feed.batch_size):
            own = members[first : first + self._feed.batch_size]
            texts = [[np.array(continuations[groups[one][0]].ids) for one in row] for row in own]
            batch = packed_batch(texts + [[]] * (self._feed.batch_size - len(own)), width)
            batch["mask"][:] = False
            batch["choices"] = np.zeros((*batch["mask"].shape, most_choices), np.int32)
            places = {}
            for row, packed in enumerate(own):
                for group, end in zip(packed, np.cumsum(lengths[packed]), strict=True):
                    for choice, index in enumerate(groups[group]):
                        ids, length = continuations[index]
                        places[index] = place = row, slice(end - length, end), choice
                        batch["mask"][place[:2]] = True
                        batch["choices"][place] = ids[-length:]
            batch["valid"] = np.ones(self._feed.batch_size, bool)
            log_probs, likeliest = map(np.asarray, self._program(self._feed(batch), weights))
            for index, place in places.items():
                is_greedy = np.array_equal(likeliest[place[:2]], batch["choices"][place])
                found[index] = Likelihood(float(log_probs[place].sum(dtype=float)), is_greedy)
            advance(len(places))
        return found

    def _packed(self, lengths: np.ndarray, max_length: int) -> tuple[int, np.ndarray]:
        """The width that wastes the fewest positions, and the row of each text."""
        unit, longest = _WIDTH_UNIT[self._platform], int(lengths.max())
        if not self._packs:
            return bucket(longest, max_length, least=unit), np.arange(len(lengths))
        least = max(longest, min(EFFICIENT_ROW[self._platform], int(lengths.sum()) // self._feed.batch_size))
        widths = {min(-(-least * eighths // (8 * unit)) * unit, max_length) for eighths in range(8, 17)}
        options = [(width, pack(lengths, width)) for width in sorted(widths)]
        size = self._feed.batch_size
        return min(options, key=lambda option: option[0] * (option[1].max() // size + 1))
