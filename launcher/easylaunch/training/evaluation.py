"""Evaluation: the objective's sums and counts over the held-out rows, and then the scores of tasks and replies."""

import collections
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from easylaunch.build.compiling import Compiler, Program
from easylaunch.build.step import constant_shapes, constants_of, micro_batch_count, micro_batch_size, shared_inputs
from easylaunch.build.tally import with_perplexity
from easylaunch.config.fields import Role
from easylaunch.config.identity import comparable
from easylaunch.config.tree import settings
from easylaunch.context import Context
from easylaunch.data.batches import evaluation_batches
from easylaunch.data.rows import Data, Rows, sampled_digest
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.data.text.vocabulary import is_tokenizer_known
from easylaunch.evaluation.live import Stopped
from easylaunch.evaluation.replies import ReplyScores
from easylaunch.evaluation.tasks import TaskScores
from easylaunch.generation.text import byte_lengths
from easylaunch.models.layout import Layout, Weights, shardings
from easylaunch.models.reports import metrics as layer_metrics
from easylaunch.objectives.settings import GRPO
from easylaunch.objectives.terms import Objective, Terms, host_terms, means, reports, terms, totals
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.microbatches import accumulate
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.config import Config
from easylaunch.training.preparation import Preparation
from easylaunch.training.rollouts import Rollouts
from easylaunch.training.run import RUN_AHEAD


class Scores(Protocol):
    """Metrics that come from the model's answers rather than from the objective."""

    @property
    def identity(self) -> Any: ...

    def __call__(self, weights: Weights, step: int, should_stop: Callable[[], Any]) -> dict[str, float]: ...


class Evaluator:
    def __init__(
        self,
        compiler: Compiler,
        objective: Objective,
        layout: Layout,
        data: Data,
        *,
        batch_size: int,
        micro_batch_size: int,
        max_batches: int | None,
        tokenizer: Tokenizer | None,
        rollouts: Rollouts | None = None,
        scores: Sequence[Scores] = (),
        loss_settings: Sequence[Any] = (),
    ) -> None:
        """`tokenizer` is the one that made the rows' ids, if that is known. With `rollouts`, the rows are prompts.

        Losses can be compared only if they have the same `loss_settings`.
        """

        def micro_batch_terms(arguments: tuple[Weights, Any], rows: dict[str, Any]) -> tuple[None, Terms]:
            return None, terms(objective, layout.model(arguments[0]), rows | arguments[1])

        def evaluate(batch: dict[str, Any], weights: Weights, constants: Any) -> Terms:
            count = micro_batch_count(batch, layout.mesh, micro_batch_size)
            shared = shared_inputs(objective, layout, weights, constants, batch, count)
            return accumulate(micro_batch_terms, (weights, shared), batch, layout.mesh, count)[1]

        self._objective, self._rollouts, self._mesh = objective, rollouts, layout.mesh
        self.sources = sources = data.eval_sources
        """The evaluation rows, by the name of their source or set. The name is "" for data that is no mix."""
        self._unprepared = sources
        self._pooled = [name for name in sources if data.eval is None or name not in data.eval_sets]
        """The names whose rows make up eval/loss."""
        self._scores = scores
        self._max_batches, self._tokenizer = max_batches, tokenizer
        self._feed = Feed(layout.mesh, batch_size)
        self._placement = shardings(layout.shapes)
        placements = self._feed.sharding, self._placement, shardings(constant_shapes(objective))
        self._program = Program(compiler, evaluate, in_shardings=placements, out_shardings=layout.replicated)
        digests = {name: sampled_digest(rows) for name, rows in sources.items()}
        identity = max_batches, digests, *(one.identity for one in scores), *loss_settings
        self.digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        """A hash of what is evaluated. Metrics with different digests cannot be compared."""

    def _batches(self, rows: Rows, max_batches: int | None) -> Iterator[dict[str, Any]]:
        return evaluation_batches(rows, self._feed.batch_size, max_batches, None if self._rollouts else self._feed.rows)

    def prepare(self, preparation: Preparation, weights: Callable[[], Weights], folder: RunFolder | None) -> None:
        """Adds what the objective computes with the starting weights to the rows."""
        if self._rollouts is None:
            self.sources = {name: preparation(rows, weights, folder) for name, rows in self.sources.items()}
        elif not self._rollouts.has_rewards:
            self._rollouts.prepare = preparation.for_each_batch(weights())

    def trace(self, weights: Weights) -> None:
        if self._rollouts is None:
            for rows in self.sources.values():
                self._program.trace(self._feed(next(self._batches(rows, 1))), weights, constants_of(self._objective))

    def _terms(self, batch: dict[str, Any], batch_index: int, weights: Weights, step: int) -> Terms:
        """The terms of one batch. If replies have rewards, the loss is their negative."""
        if self._rollouts is None:
            return self._program(self._feed(batch), weights, constants_of(self._objective))
        rollout = self._rollouts.for_evaluation(batch, batch_index, weights, step)
        if self._rollouts.has_rewards:
            total, count = rollout.sums["reward"]
            return host_terms({"loss": (-total, count), **rollout.sums})
        rows = Feed(self._mesh, len(rollout.batch["valid"]))(rollout.batch)
        return host_terms(rollout.sums) | self._program(rows, weights, constants_of(self._objective))

    def __call__(
        self, weights: Weights, log: Log, step: int, should_stop: Callable[[], Any] = lambda: False
    ) -> dict[str, float] | None:
        """Evaluates `weights` and returns the metrics. Returns None as soon as `should_stop()` is true."""
        weights = jax.device_put(weights, self._placement)
        try:
            metrics = self._objective_metrics(weights, log, step, should_stop) if self.sources else {}
            for scores in self._scores:
                metrics |= (found := scores(weights, step, should_stop))
                log.info("  ".join([f"At step {step}:", *(f"eval/{key} {value:.4g}" for key, value in found.items())]))
        except Stopped:
            return None
        return metrics

    def _objective_metrics(
        self, weights: Weights, log: Log, step: int, should_stop: Callable[[], Any]
    ) -> dict[str, float]:
        by_name = dict[str, Terms]()
        in_flight: collections.deque[tuple[str, Terms]] = collections.deque()

        def collect(keep: int) -> None:
            """Waits for all but the last `keep` batches in flight, and adds up their terms by source."""
            while len(in_flight) > keep:
                name, batch_terms = in_flight.popleft()
                batch_terms = jax.tree.map(
                    lambda x: x.astype(float) if x.ndim else x.item(), jax.device_get(batch_terms)
                )
                by_name[name] = _added(by_name[name], batch_terms) if name in by_name else batch_terms

        counts = (math.ceil(len(rows) / self._feed.batch_size) for rows in self.sources.values())
        with log.task("Evaluating", sum(min(count, self._max_batches or count) for count in counts)) as advance:
            for name, rows in self.sources.items():
                for batch_index, batch in enumerate(self._batches(rows, self._max_batches)):
                    if should_stop():
                        raise Stopped
                    in_flight.append((name, self._terms(batch, batch_index, weights, step)))
                    collect(RUN_AHEAD)
                    advance(1)
        collect(0)
        total = _added(*(by_name[name] for name in self._pooled))
        metrics = means(total) | totals(total) | layer_metrics(reports(total))
        by_source = {f"loss/{name}": means(sums)["loss"] for name, sums in by_name.items() if name}
        metrics = with_perplexity({"loss": metrics["loss"], **metrics, **by_source})
        if "perplexity" in metrics and (sizes := self._trained_bytes):
            groups = {"bits_per_byte": self._pooled} | {f"bits_per_byte/{name}": [name] for name in by_name if name}
            for key, names in groups.items():
                nats = sum(means(by_name[name])["loss"] * totals(by_name[name])["tokens"] for name in names)
                metrics[key] = nats / math.log(2) / sum(sizes[name] for name in names)
        return metrics

    @functools.cached_property
    def _trained_bytes(self) -> dict[str, int] | None:
        """The bytes of text that each source's trained tokens stand for. None if some have none, or are unknown."""
        if self._tokenizer is None:
            return None
        sizes = {}
        for name, rows in self._unprepared.items():
            counts = np.zeros(self._tokenizer.size, np.int64)
            for batch in evaluation_batches(rows, self._feed.batch_size, self._max_batches):
                if not {"targets", "mask"} <= batch.keys() or batch["targets"].max() >= len(counts):
                    return None
                np.add.at(counts, batch["targets"][batch["mask"] != 0], 1)
            ids = np.flatnonzero(counts)
            sizes[name] = int(counts[ids] @ byte_lengths(self._tokenizer, ids.tolist()))
        return sizes if all(sizes.values()) else None


def _added(*parts: Terms) -> Terms:
    """Adds up terms by name. A metric that a reward function logs may be missing from some batches."""
    by_name = {name: [part[name] for part in parts if name in part] for part in parts for name in part}
    return {name: jax.tree.map(lambda *values: sum(values), *found) for name, found in sorted(by_name.items())}


def build_evaluator(
    context: Context, compiler: Compiler, objective: Any, data: Data, rollouts: Rollouts | None
) -> Evaluator | None:
    scores: list[Scores] = []
    if context.config.eval.metrics:
        scores.append(ReplyScores(context, compiler))
    if context.config.eval.tasks:
        scores.append(TaskScores(context, compiler))
    if not data.eval_sources and not scores:
        return None
    train = context.config.train
    return Evaluator(
        compiler,
        objective,
        context.layout,
        data,
        batch_size=train.batch_size,
        micro_batch_size=micro_batch_size(context),
        max_batches=context.config.eval.max_batches,
        tokenizer=context.tokenizer if is_tokenizer_known(context) else None,
        rollouts=rollouts,
        scores=scores,
        loss_settings=_loss_settings(context.config),
    )


def _loss_settings(config: Config) -> list[Any]:
    """The objective's settings that a resume may change, and that eval/loss depends on."""
    without_effect = config.objective.update_keys if isinstance(config.objective, GRPO) else ()
    return [
        (one.key, comparable(one.plain, one))
        for one in settings(config)
        if one.key[0] == "objective" and one.key[-1] not in without_effect and not one.at_default
        if one.role is Role.TUNABLE or one.key[-1] == "num_generations_eval"
    ]
