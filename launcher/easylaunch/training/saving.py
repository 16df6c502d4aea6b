"""Writes checkpoints through Orbax, in the background.

A checkpoint has the items `weights`, `optimizer` and `hooks`, each a flat table of arrays, and `facts`, which is JSON.
"""

import dataclasses
import glob
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from easylaunch.errors import TrainingError
from easylaunch.runs.checkpoints import Saved
from easylaunch.training import hook_state
from easylaunch.training.state import State


def by_path(tree: Any) -> dict[str, Any]:
    """An optimizer's state as a flat table."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Saver:
    def __init__(self, folder: Path, base: Collection[str] = ()) -> None:
        """`base` names the weights that are left out, since the pretrained model has them."""
        self._base = base
        # Orbax finds the parts of its compact format by a glob. In a folder like `lr[3]` it would find none, silently.
        self._compact = not glob.has_magic(str(folder))
        self._worker = ThreadPoolExecutor(1, "checkpoint")
        self._pending: tuple[Saved, Future[None]] | None = None

    @cached_property
    def _orbax(self) -> Any:
        import orbax.checkpoint as ocp

        handlers = ocp.DefaultCheckpointHandlerRegistry()
        handlers.add("facts", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        for item in ("weights", "optimizer", "hooks"):
            handlers.add(item, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_ocdbt=self._compact))
        return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))

    def save(self, target: Saved, state: State, facts: dict[str, Any], afterwards: Callable[[], None]) -> None:
        """Returns once the arrays are on the host. `afterwards` runs when the checkpoint is whole."""
        import orbax.checkpoint as ocp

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
        saves = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items() if arrays}

        def finish() -> None:
            self._orbax.wait_until_finished()
            afterwards()

        try:
            self._orbax.save(target.path, args=ocp.args.Composite(facts=ocp.args.JsonSave(facts), **saves))
        except Exception as error:
            raise _failure(target, error) from error
        self._pending = target, self._worker.submit(finish)

    def wait(self, block: bool = True) -> None:
        """Raises the error of a save that failed in the background."""
        if self._pending and (block or self._pending[1].done()):
            (target, future), self._pending = self._pending, None
            if error := future.exception():
                raise _failure(target, error) from error

    def close(self) -> None:
        """Lets a save that is under way finish."""
        self._worker.shutdown()
        if "_orbax" in vars(self):
            self._orbax.close()


def _failure(target: Saved, error: BaseException) -> TrainingError:
    reason = str(error).split(" [")[0][:300] or type(error).__name__
    return TrainingError(f"{target} could not be saved ({reason}). Make room, then run the command again.")
