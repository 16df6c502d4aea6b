"""Runs an objective's `prepare` on each row with the run's starting weights, as for DPO's reference log-probs."""

import collections
import contextlib
import functools
import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from easylaunch.build.compiling import Compiler
from easylaunch.build.step import forward_program, micro_batch_size
from easylaunch.context import Context
from easylaunch.data.batches import evaluation_batches
from easylaunch.data.mixture.rows import Mixture
from easylaunch.data.rows import Batch, Rows
from easylaunch.distributed.hosts import Hosts
from easylaunch.errors import RunError
from easylaunch.models.layout import Layout, Weights
from easylaunch.parallel.feed import Feed
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import PREPARED, RunFolder
from easylaunch.training.run import RUN_AHEAD


@dataclass(frozen=True)
class PreparedRows:
    rows: Rows
    extra: Callable[[np.ndarray, Batch], Batch]

    def __len__(self) -> int:
        return len(self.rows)

    def expect(self, indices: np.ndarray) -> None:
        if hasattr(self.rows, "expect"):
            self.rows.expect(indices)

    def take(self, indices: np.ndarray) -> Batch:
        batch = self.rows.take(indices)
        return batch | self.extra(indices, batch)


class Preparation:
    """Adds the results of `objective.prepare` to rows.

    Results cached in the run folder are reused, and `weights()` is called only if something must be computed.
    """

    def __init__(
        self,
        compiler: Compiler,
        objective: Any,
        layout: Layout,
        batch_size: int,
        micro_batch_size: int,
        log: Log,
        hosts: Hosts,
    ) -> None:
        self._feed_of = functools.cache(functools.partial(Feed, layout.mesh))
        self._feed = self._feed_of(batch_size)
        self._batch_size = batch_size
        self._log = log
        self._program = forward_program(compiler, layout, objective.prepare, micro_batch_size)
        self.prepares_each_batch = getattr(objective, "prepares_each_batch", False)
        self._hosts = hosts
        self.unsaved: dict[str, Batch] = {}

    def for_each_batch(self, weights: Weights) -> Callable[[Batch, int], Batch]:
        """Returns a function that prepares one batch on demand, given this host's rows and the whole batch's size."""
        return lambda batch, size: self._launch({"valid": np.ones(size, bool)} | batch, size, weights)

    def __call__(self, rows: Any, weights: Callable[[], Weights], folder: RunFolder | None) -> Any:
        if isinstance(rows, Mixture):
            return rows.of({name: self(source, weights, folder) for name, source in rows.sources.items()})
        if self.prepares_each_batch:
            prepare = self.for_each_batch(weights())
            return PreparedRows(rows, lambda _, batch: prepare(batch, self._batch_size))
        name = f"{PREPARED}/{_digest(rows)[:32]}.npz"
        values = _read_cached(folder, name) if folder else None
        # The pass is collective: if any process lacks the cached results, all recompute them.
        if any(self._hosts.all_gather_object("prepared", values is None)) or values is None:
            values = self.unsaved[name] = self._prepare_all(rows, weights())
        return PreparedRows(rows, lambda indices, _: {key: array[indices] for key, array in values.items()})

    def save(self, folder: RunFolder) -> None:
        while self.unsaved:
            name, values = self.unsaved.popitem()
            content = io.BytesIO()
            np.savez(content, allow_pickle=False, **values)
            try:
                folder.write(name, content.getvalue())
            except OSError as error:
                raise RunError(f"{folder}/{name} cannot be written: {error.strerror}. Make room.") from None

    def _launch(self, batch: Batch, size: int, weights: Weights) -> Batch:
        return dict(self._program(self._feed_of(size)(batch), weights))

    def _prepare_all(self, rows: Rows, weights: Weights) -> Batch:
        done = []
        in_flight = collections.deque[Batch]()
        with self._log.task("Preparing the objective", len(rows)) as advance:
            for batch in evaluation_batches(rows, self._batch_size, None, self._feed.rows):
                in_flight.append(self._launch(batch, self._batch_size, weights))
                if len(in_flight) > RUN_AHEAD:
                    done.append(jax.device_get(in_flight.popleft()))
                advance(self._batch_size)
        done += jax.device_get(list(in_flight))
        return {key: np.concatenate([part[key] for part in done])[: len(rows)] for key in done[0]}


def _digest(rows: Rows) -> str:
    if known := getattr(rows, "digest", None):
        return str(known)
    digest = hashlib.sha256()
    for batch in evaluation_batches(rows, 256, None):
        digest.update(b"".join(np.ascontiguousarray(batch[key]).tobytes() for key in sorted(batch)))
    return digest.hexdigest()


def _read_cached(folder: RunFolder, name: str) -> Batch | None:
    with contextlib.suppress(Exception):  # A missing or damaged file is recomputed.
        return dict(np.load(io.BytesIO(folder.read(name))))
    return None


def build_preparation(context: Context, compiler: Compiler, objective: Any) -> Preparation | None:
    if not hasattr(objective, "prepare"):
        return None
    train = context.config.train
    return Preparation(
        compiler, objective, context.layout, train.batch_size, micro_batch_size(context), context.log, context.hosts
    )
