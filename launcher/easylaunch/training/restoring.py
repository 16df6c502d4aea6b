"""Reads a checkpoint straight into the shards of this mesh, whichever mesh wrote it."""

import errno
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.errors import Error, RunError, StorageError
from easylaunch.models.quantization import CODES
from easylaunch.optim.updater import Updater
from easylaunch.parallel.layout import Layout, Weights
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import Damaged, Saved
from easylaunch.training import hook_state
from easylaunch.training.saving import by_path
from easylaunch.training.state import State
from easylaunch.training.tally import Tally

_NO_DAMAGE = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|Permission denied")


def read_item(saved: Saved, item: str, wanted: dict[str, Any]) -> dict[str, Any]:
    """`wanted` holds shapes. Those with no sharding are read as NumPy arrays."""
    from easylaunch.training.arrays import is_key

    def words(like: Any) -> jax.ShapeDtypeStruct:
        shape = jax.eval_shape(jax.random.key_data, like)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=like.sharding)

    stored = {name: words(x) if is_key(x) else x for name, x in wanted.items() if math.prod(x.shape)}
    found = {
        name: np.zeros(x.shape, x.dtype) if x.sharding is None else jnp.zeros(x.shape, x.dtype, device=x.sharding)
        for name, x in wanted.items()
        if name not in stored
    }
    for name, array in _read(saved, item, stored).items() if stored else ():
        found[name] = jax.random.wrap_key_data(array, dtype=wanted[name].dtype) if is_key(wanted[name]) else array
    return found


def _read(saved: Saved, item: str, wanted: dict[str, Any], again: bool = True) -> dict[str, Any]:
    from easylaunch.training.arrays import read

    try:
        return read(f"{saved.folder.location}/{saved.name}/{item}", wanted)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if "RESOURCE_EXHAUSTED" in f"{error} {cause}":
            raise
        if again:  # An outage can look like a missing file. This question waits for its end.
            saved.has(item)
            return _read(saved, item, wanted, again=False)
        if _NO_DAMAGE.search(str(cause)) or getattr(cause, "errno", None) not in (None, errno.ENOENT):
            reason = saved.damaged(cause).reason
            raise StorageError(f"{saved} cannot be read ({reason}). Run the command again.") from error
        raise saved.damaged(cause) from error


def restore_optimizer(saved: Saved, updater: Updater, weights: Weights, log: Log, compatible: bool = True) -> Any:
    """What the checkpoint lacks starts fresh: a momentum that has just been switched on, say."""
    wanted, theirs = by_path(updater.shapes), saved.facts()["shapes"]["optimizer"]
    usable = compatible and saved.has("optimizer")
    there = {name: shape for name, shape in wanted.items() if usable and theirs.get(name) == list(shape.shape)}
    found = {}
    if len(there) < len(wanted):
        log.warning(
            f"{saved} has {'only part of the' if there else 'no'} state for this optimizer. What it lacks starts fresh."
        )
        found = {name: leaf for name, leaf in by_path(updater.initialize(weights)).items() if name not in there}
    found |= read_item(saved, "optimizer", there)
    return jax.tree.unflatten(jax.tree.structure(updater.shapes), [found[name] for name in wanted])


def restore_hooks(saved: Saved, layout: Layout, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A copy of a weight that is now quantized is None. An average was rounded in the weight's place as that loaded."""
    stored = {"dict": [pair for pair in saved.facts()["hooks"]["dict"] if pair[0] in names]}
    wanted: dict[str, Any] = {}

    def want(about: dict[str, Any], key: Any) -> None:
        if f"{key}{CODES}" in layout.shapes:
            return
        shape = jax.ShapeDtypeStruct(tuple(about["shape"]), jnp.dtype(about["dtype"]))
        wanted[about["array"]] = layout.placed({str(key): shape})[str(key)] if about["kind"] == "jax" else shape

    def take(about: dict[str, Any], key: Any) -> Any:
        if (array := arrays.get(about["array"])) is None:
            return None
        return array if about["kind"] == "jax" else np.array(array)[() if about["kind"] == "scalar" else ...]

    hook_state.join(stored, want)
    arrays = read_item(saved, "hooks", wanted)
    return dict(hook_state.join(stored, take))


def separated(weights: Weights, updater: Updater) -> tuple[Weights, Weights]:
    """Those that train, and the frozen ones."""
    frozen = {name: weight for name, weight in weights.items() if name not in updater.trainable}
    return {name: weights[name] for name in updater.trainable}, frozen


def restore_state(saved: Saved, updater: Updater, loaded: Weights, hook_names: Iterable[str], log: Log) -> State:
    facts = saved.facts()
    if any(map(math.prod, facts["shapes"]["optimizer"].values())) and not saved.has("optimizer"):
        if not saved.folder.saved_config().get("checkpoint", {}).get("weights_only"):
            raise Damaged(saved, "it has no optimizer state")
        raise RunError(f"{saved} holds weights only, so it cannot resume. Start from it with train.fork_from.")
    weights, frozen = separated(loaded, updater)
    optimizer, hooks = restore_optimizer(saved, updater, weights, log), restore_hooks(saved, updater.layout, hook_names)
    return State(weights, frozen, optimizer, saved.step, facts["cursor"], hooks, Tally(**facts["tally"]))
