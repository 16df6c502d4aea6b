"""Writes checkpoints in the background. Every process writes its shards, and then the first process commits.

A checkpoint has the items `weights`, `optimizer` and `hooks`, each a flat dict of arrays. Its metadata is in
the subfolder `METADATA_FOLDER`.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.data.iterable import merged
from easylaunch.data.position import IteratorState
from easylaunch.distributed.hosts import Hosts
from easylaunch.errors import Error, RunError, TrainingError
from easylaunch.reporting.log import Log


def by_path(tree: Any) -> dict[str, Any]:
    """Flattens a pytree, such as the optimizer state, into a dict keyed by dotted path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Saver:
    def __init__(self, hosts: Hosts, log: Log, retries: int) -> None:
        self._hosts, self._log, self._retries = hosts, log, retries
        self._worker = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self,
        target: CheckpointRef,
        items: dict[str, dict[str, Any]],
        metadata: dict[str, Any],
        iterator_state: IteratorState,
        on_commit: Callable[[], None],
    ) -> None:
        """Starts a background save, and returns once the arrays are copied to the host.

        The first process calls `on_commit` once the checkpoint is committed.
        """
        from easylaunch.checkpoint.arrays import snapshot

        self.wait()
        # Orbax refuses an empty array, and an empty table.
        items = {item: {name: x for name, x in arrays.items() if x.size} for item, arrays in items.items()}
        tables = {item: snapshot(arrays, self._hosts.is_first) for item, arrays in items.items() if arrays}
        self._pending = self._worker.submit(self._write, target, tables, metadata, iterator_state, on_commit)

    def _write(
        self,
        target: CheckpointRef,
        tables: dict[str, Any],
        metadata: Any,
        iterator_state: IteratorState,
        on_commit: Callable[[], None],
    ) -> None:
        from easylaunch.checkpoint.arrays import write

        hosts = self._hosts
        metadata["bookmarks"] = merged(hosts.all_gather_object("save", iterator_state))

        def write_shards() -> None:
            target.folder.upload()  # The metrics up to a checkpoint are stored before it is.
            for item, table in tables.items():
                write(f"{target.folder.location}/{target.unfinished_name}/{item}", table, hosts.is_first)

        for tries_left in range(self._retries, -1, -1):
            fault = self._on_all(write_shards) or self._on_first(lambda: target.commit(metadata))
            if not fault:
                break
            if not tries_left:
                with contextlib.suppress(Error, OSError):
                    if hosts.is_first and not target.folder.is_remote:  # Free the space, as the disk may be full.
                        target.folder.remove(target.unfinished_name)
                advice = "Make room, or wait for the storage, then run the command again."
                raise TrainingError(f"{target} could not be saved ({fault}). {advice}")
            pause = min(4 ** (self._retries - tries_left), 120)
            self._log.warning(f"{target} could not be saved ({fault}). Trying again in {pause} s.")
            time.sleep(pause)
        tables.clear()
        if fault := self._on_first(on_commit):
            self._log.warning(f"{target} is saved, but the folder could not be tidied ({fault}).")

    def _on_all(self, action: Callable[[], None]) -> str | None:
        """Runs `action` on every process. Returns the error message of the first process that failed, or None."""
        fault = None
        try:
            action()
        except RunError:
            raise
        except Exception as error:  # TensorStore and the clients raise many kinds.
            fault = str(error).split(" [")[0][:300] or type(error).__name__
            fault = f"{self._hosts.name}: {fault}" if self._hosts.count > 1 else fault
        return next(filter(None, self._hosts.all_gather_object("save", fault)), None)

    def _on_first(self, action: Callable[[], None]) -> str | None:
        return self._on_all(action if self._hosts.is_first else lambda: None)

    def then(self, tidy: Callable[[], None]) -> None:
        """The first process calls `tidy` in the background, after any save that is under way."""

        def call() -> None:
            try:
                tidy()
            except (Error, OSError) as error:
                self._log.warning(f"The run folder could not be tidied ({error}).")

        if self._hosts.is_first:
            self._worker.submit(call)

    def wait(self, block: bool = True) -> None:
        """Raises the error of a save that failed in the background."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Waits for any save in progress to finish."""
        self._worker.shutdown()
