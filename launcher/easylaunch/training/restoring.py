"""Reads a checkpoint straight into the shards of this mesh, whichever mesh wrote it."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.errors import RunError
from easylaunch.models.layout import Layout, Weights
from easylaunch.models.quantization import CODES
from easylaunch.optim.updater import Updater
from easylaunch.persistence import hook_state
from easylaunch.persistence.items import read_item
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import Damaged, Saved
from easylaunch.training.saving import by_path
from easylaunch.training.state import State
from easylaunch.training.tally import Tally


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
