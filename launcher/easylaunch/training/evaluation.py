"""Evaluation: the objective's sums and counts over the held-out rows, divided once at the end."""

import collections
from collections.abc import Callable
from typing import Any

import jax

from easylaunch.data.batches import evaluation_batches
from easylaunch.data.rows import Rows
from easylaunch.objectives.terms import Objective, Terms, means, terms, totals
from easylaunch.parallel.layout import Layout, Weights, shardings
from easylaunch.parallel.pieces import batch_sharding, summed
from easylaunch.reporting.log import Log
from easylaunch.training.compiling import Compiler, Program
from easylaunch.training.run import RUN_AHEAD
from easylaunch.training.tally import with_perplexity


class Evaluator:
    def __init__(
        self,
        compiler: Compiler,
        objective: Objective,
        layout: Layout,
        rows: Rows,
        *,
        batch_size: int,
        micro_batches: int,
        max_batches: int | None,
    ) -> None:
        def piece(weights: Weights, rows: dict[str, Any]) -> tuple[None, Terms]:
            return None, terms(objective, layout.model(weights), rows)

        def evaluate(batch: dict[str, Any], weights: Weights) -> Terms:
            return summed(piece, weights, batch, layout.mesh, micro_batches)[1]

        self.rows, self._batch_size, self._max_batches = rows, batch_size, max_batches
        self._placement = batch_sharding(layout.mesh), shardings(layout.shapes)
        self._program = Program(compiler, evaluate, in_shardings=self._placement, out_shardings=layout.replicated)

    def trace(self, weights: Weights) -> None:
        self._program.trace(
            jax.device_put(next(evaluation_batches(self.rows, self._batch_size, 1)), self._placement[0]), weights
        )

    def __call__(
        self, weights: Weights, log: Log, abandon: Callable[[], Any] = lambda: False
    ) -> dict[str, float] | None:
        """The metrics, or None as soon as `abandon` says so."""
        weights = jax.device_put(weights, self._placement[1])
        in_flight: collections.deque[Terms] = collections.deque()
        total: Any = None

        def absorb(keep: int) -> None:
            nonlocal total
            while len(in_flight) > keep:
                found = jax.tree.map(lambda x: x.item(), jax.device_get(in_flight.popleft()))
                total = found if total is None else jax.tree.map(lambda a, b: a + b, total, found)

        batches = range(0, len(self.rows), self._batch_size)[: self._max_batches]
        with log.task("Evaluating", len(batches)) as advance:
            for batch in evaluation_batches(self.rows, self._batch_size, self._max_batches):
                if abandon():
                    return None
                in_flight.append(self._program(jax.device_put(batch, self._placement[0]), weights))
                absorb(RUN_AHEAD)
                advance(1)
        absorb(0)
        metrics = means(total) | totals(total)
        return with_perplexity({"loss": metrics["loss"], **metrics})
