"""Runs a model that has no cache, by giving it the whole sequence again for each token."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from easylaunch.build.compiling import Compiler, Program
from easylaunch.generation.runner import LOGITS_BLOCK, SlotInput, Weights, bucket, row_bucket
from easylaunch.models.layout import Layout
from easylaunch.objectives.head import logits_at


class Recomputed:
    def __init__(self, compiler: Compiler, layout: Layout, slots: int, context: int) -> None:
        def next_logits(batch: dict[str, Array], weights: Weights) -> Array:
            ids = batch["inputs"]
            row = {"inputs": ids, "positions": jnp.arange(ids.shape[1])[None], "segments": jnp.ones_like(ids)}
            return logits_at(layout.model(weights), row, batch["last"])

        self._slots = slots
        self.chunk = context
        self._program = Program(compiler, next_logits, out_shardings=layout.replicated)

    def set_weights(self, weights: Weights | None) -> None:
        self._weights = weights

    def valid_prefix(self, num_cached: int, length: int) -> int:
        return num_cached

    def __call__(self, slot_inputs: Sequence[SlotInput]) -> Any:
        logits = [self._logits(ids[:end], np.int32(end - 1)) for _, ids, _, end, _ in slot_inputs]
        return np.pad(np.concatenate(logits), [(0, row_bucket(len(logits), self._slots) - len(logits)), (0, 0)])

    def all_logits(self, slot_input: SlotInput) -> Iterator[Any]:
        _, ids, start, end, _ = slot_input
        for first in range(start, end, LOGITS_BLOCK):
            positions = np.arange(first, first + LOGITS_BLOCK, dtype=np.int32).clip(max=end - 1)
            yield self._logits(ids[: positions[-1] + 1], positions)[0]

    def _padded_length(self, length: int) -> int:
        return bucket(length, self.chunk, least=32)

    def compile_prefill_in(self, pool: Executor) -> None:
        for length in {self._padded_length(count + 1) for count in range(self.chunk)}:
            self.compile_in(pool, 1, length)

    def compile_in(self, pool: Executor, rows: int, length: int) -> int:
        for positions in (np.zeros(LOGITS_BLOCK, np.int32), np.int32(0)):
            logits = self._program.compile_in(pool, self._batch([0] * length, positions), self._weights)
        return int(logits.shape[-1])

    def _logits(self, ids: list[int], positions: Any) -> np.ndarray:
        return np.asarray(self._program(self._batch(ids, positions), self._weights))

    def _batch(self, ids: list[int], positions: Any) -> dict[str, Any]:
        inputs = np.zeros((1, self._padded_length(len(ids))), np.int32)
        inputs[0, : len(ids)] = ids
        return {"inputs": inputs, "last": positions}

    def copy(self, sources: Mapping[int, int]) -> None:
        """Does nothing, since there is no cache to copy."""
