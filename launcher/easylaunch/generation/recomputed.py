"""Runs a model that has no cache, by giving it the whole sequence again for each token."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from easylaunch.build.compiling import Compiler, Program
from easylaunch.generation.runner import SlotInput, Weights, bucket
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
        logits = []
        for _, ids, _, end, _ in slot_inputs:
            inputs = np.zeros((1, bucket(end, self.chunk, least=32)), np.int32)
            inputs[0, :end] = ids[:end]
            logits.append(np.asarray(self._program({"inputs": inputs, "last": np.int32(end - 1)}, self._weights)))
        return np.pad(np.concatenate(logits), [(0, bucket(len(slot_inputs), self._slots) - len(slot_inputs)), (0, 0)])

    def copy(self, sources: Mapping[int, int]) -> None:
        """Does nothing, since there is no cache to copy."""
