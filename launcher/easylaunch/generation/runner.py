"""The interface that generation needs of a model: slots that each cache one sequence, and next-token logits."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

import numpy as np

Weights = dict[str, Any]
"""Weights by stored name. A stacked weight may instead be a list of per-layer arrays, which is faster."""
LOGITS_BLOCK = 64


class SlotInput(NamedTuple):
    """One row of input: `ids[start:end]`, for the cache slot `slot`, which already holds the tokens before them."""

    slot: int
    ids: list[int]
    start: int
    end: int
    pixels: Any = None
    """The tiles of the images among `ids`."""


class Runner(Protocol):
    chunk: int
    """The most tokens in one `SlotInput`."""

    def __call__(self, slot_inputs: Sequence[SlotInput]) -> Any:
        """Runs the inputs, and returns float32 next-token logits [rows, vocabulary].

        `padded_rows` says which row each input has. A replica's inputs are one token long, unless it has only one.
        """

    def all_logits(self, slot_input: SlotInput) -> Iterator[Any]:
        """Runs one input, and yields the logits after each of its tokens, in padded blocks of `LOGITS_BLOCK` rows."""

    def compile_prefill_in(self, pool: Executor) -> None:
        """Starts to compile enough programs for a prompt of any length."""

    def compile_in(self, pool: Executor, rows: int, length: int) -> int:
        """Starts to compile the programs for inputs of this shape. Returns the width of the logits."""

    def valid_prefix(self, num_cached: int, length: int) -> int:
        """How many of the `num_cached` tokens in a slot are still valid, now that the sequence is `length` long.

        Call it once for each new token.
        """

    def copy(self, sources: Mapping[int, int]) -> None:
        """Fills each slot that is a key with a copy of its source, which is of the same replica."""

    def set_weights(self, weights: Weights | None) -> None:
        """Replaces the weights, and empties the slots. None frees their memory."""


def bucket(size: int, most: int, least: int = 1) -> int:
    """Rounds `size` up to a power of two, clamped to `least` and `most`, so that few shapes need compiling."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def row_bucket(rows: int, most: int) -> int:
    """The size of a decoding batch. Four rows take no longer than two, since both wait for the weights to be read."""
    return 1 if rows == 1 else bucket(rows, most, least=4)


def padded_rows(slots: Sequence[int], slots_each: int, replicas: int) -> tuple[int, np.ndarray]:
    """The size of a batch for these slots, and the row of each. Every replica has an equal part of the batch.

    Replica r has the slots from r × `slots_each` on. With one replica, the rows are simply 0, 1, 2 and so on.
    """
    owners = np.asarray(slots) // slots_each
    counts = np.bincount(owners, minlength=replicas)
    each = row_bucket(int(counts.max()), slots_each)
    ranks = np.argsort(np.argsort(owners, kind="stable")) - (np.cumsum(counts) - counts)[owners]
    return replicas * each, owners * each + ranks
