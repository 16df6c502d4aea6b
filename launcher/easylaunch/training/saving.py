"""Writes checkpoints in the background. All processes write their shards, and then the first marks the whole.

A checkpoint has the items `weights`, `optimizer` and `hooks`, each a flat table of arrays, and `facts`, which is JSON.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from easylaunch.data.endless import Bookmarks, merged
from easylaunch.errors import Error, RunError, TrainingError
from easylaunch.parallel.hosts import Hosts
from easylaunch.persistence import hook_state
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import Saved
from easylaunch.training.state import State


def by_path(tree: Any) -> dict[str, Any]:
    """An optimizer's state as a flat table."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Saver:
    def __init__(self, hosts: Hosts, log: Log, retries: int, base: Collection[str] = ()) -> None:
        """`base` names the weights that are left out, since the pretrained model has them."""
        self._hosts, self._log, self._retries, self._base = hosts, log, retries, base
        self._worker = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self, target: Saved, state: State, facts: dict[str, Any], bookmarks: Bookmarks, afterwards: Callable[[], None]
    ) -> None:
        """Returns once the arrays are on the host. The first process calls `afterwards` when all is in place."""
        from easylaunch.persistence.arrays import snapshot

        self.wait()
        weights = {name: x for name, x in (state.frozen | state.weights).items() if name not in self._base}
        items = {"weights": weights, "optimizer": by_path(state.optimizer), "hooks": {}}
        facts = {
            **facts,
            "without_base": bool(self._base),
            "cursor": state.cursor,
            "tally": dataclasses.asdict(state.tally),
            "hooks": hook_state.split(state.hooks, items["hooks"]),
            "shapes": {
                item: {name: list(x.shape) for name, x in items[item].items()} for item in ("weights", "optimizer")
            },
        }
        # Orbax refuses an empty array, and an empty table.
        items = {item: {name: x for name, x in arrays.items() if x.size} for item, arrays in items.items()}
        tables = {item: snapshot(arrays, self._hosts.is_first) for item, arrays in items.items() if arrays}
        self._pending = self._worker.submit(self._write, target, tables, facts, bookmarks, afterwards)

    def _write(
        self, target: Saved, tables: dict[str, Any], facts: Any, bookmarks: Bookmarks, afterwards: Callable[[], None]
    ) -> None:
        from easylaunch.persistence.arrays import write

        hosts = self._hosts
        facts["bookmarks"] = merged(hosts.share("save", bookmarks))

        def write_shards() -> None:
            target.folder.upload()  # The metrics up to a checkpoint are stored before it is.
            for item, table in tables.items():
                write(f"{target.folder.location}/{target.unfinished_name}/{item}", table, hosts.is_first)

        for tries_left in range(self._retries, -1, -1):
            if not (fault := self._on_all(write_shards) or self._on_first(lambda: target.commit(facts))):
                break
            if not tries_left:
                with contextlib.suppress(Error, OSError):
                    if hosts.is_first and not target.folder.is_remote:  # That gives a full disk its room back.
                        target.folder.remove(target.unfinished_name)
                advice = "Make room, or wait for the storage, then run the command again."
                raise TrainingError(f"{target} could not be saved ({fault}). {advice}")
            pause = min(4 ** (self._retries - tries_left), 120)
            self._log.warning(f"{target} could not be saved ({fault}). Trying again in {pause} s.")
            time.sleep(pause)
        tables.clear()
        if fault := self._on_first(afterwards):
            self._log.warning(f"{target} is saved, but the folder could not be tidied ({fault}).")

    def _on_all(self, act: Callable[[], None]) -> str | None:
        """The first fault of any process."""
        fault = None
        try:
            act()
        except RunError:
            raise
        except Exception as error:  # TensorStore and the clients raise many kinds.
            fault = str(error).split(" [")[0][:300] or type(error).__name__
            fault = f"{self._hosts.name}: {fault}" if self._hosts.count > 1 else fault
        return next(filter(None, self._hosts.share("save", fault)), None)

    def _on_first(self, act: Callable[[], None]) -> str | None:
        return self._on_all(act if self._hosts.is_first else lambda: None)

    def wait(self, block: bool = True) -> None:
        """Raises the error of a save that failed in the background."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Lets a save that is under way finish."""
        self._worker.shutdown()
