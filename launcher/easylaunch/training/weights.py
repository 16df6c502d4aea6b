"""Puts a model's weights on the devices: from a checkpoint, from a pretrained model, or new."""

from collections.abc import Collection, Sequence

import jax
import numpy as np

from easylaunch.context import Context
from easylaunch.errors import RunError
from easylaunch.hub.checkpoint import base_tensors, stored_tensors
from easylaunch.hub.pretrained import Run
from easylaunch.hub.quantizing import quantized, whole_name
from easylaunch.hub.tensors import Tensor, Tensors
from easylaunch.models.layout import Weights
from easylaunch.models.lora import ADDED
from easylaunch.models.quantization import CODES, FORMATS, SCALES
from easylaunch.persistence.items import read_item
from easylaunch.runs.checkpoints import Saved
from easylaunch.training.advice import advise


def left_to_base(context: Context, start: Saved | None) -> set[str]:
    """The weights that an adapter's checkpoints leave out: frozen ones that came from the pretrained model."""
    lora, layout = context.config.lora, context.layout
    if not lora.rank or not getattr(context.config.model, "pretrained", None):
        return set()
    own = {name for name in layout.shapes if name.endswith(ADDED) or any(map(lora.trains, layout.members(name)))}
    stored = start.facts()["shapes"]["weights"] if start else ()
    return {name for name in layout.shapes.keys() - own if name not in stored and whole_name(name) not in stored}


def load_weights(context: Context, saved: Saved | None, names: Collection[str] | None = None) -> Weights:
    """Each comes from the first that has it: `saved`, the pretrained model, the seed."""
    layout = context.layout
    wanted = {name: shape for name, shape in layout.shapes.items() if names is None or name in names}
    stored = _fitting(context, saved) if saved else ()
    found = read_item(saved, "weights", {name: wanted[name] for name in stored if name in wanted}) if saved else {}
    if saved and (unrounded := [name for name in wanted if name not in found and whole_name(name) in stored]):
        tensors = stored_tensors(Run(saved, str(saved.folder)))
        found |= _loaded(context, tensors, {name: wanted[name] for name in unrounded})
    from_base = [name for name in wanted if name not in found and not name.endswith(ADDED)]
    if from_base and (base := context.pretrained):
        tensors = base_tensors(base, getattr(context.config.model, "new_tokens", 0))
        if saved is None and context.training and names is None:
            advise(context, tensors)
        found |= _loaded(context, tensors, {name: wanted[name] for name in from_base})
    if new := [name for name in wanted if name not in found]:
        found |= layout.initialize(context.seed, new)
    return {name: found[name] for name in wanted}


def _loaded(context: Context, tensors: Tensors, wanted: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    layout, found = context.layout, {}

    def tensor(name: str) -> Tensor:
        return (
            tensors[name] if name in tensors else quantized(tensors, name, FORMATS[context.config.model.quantization])
        )

    with context.log.task("Loading weights", sum(shape.size for shape in wanted.values())) as advance:
        for name, shape in wanted.items():
            found[name] = _placed(list(map(tensor, layout.members(name))), shape, layout.is_stacked(name))
            advance(shape.size)
    return found


def _fitting(context: Context, saved: Saved) -> Collection[str]:
    """The names in a checkpoint. It may lack a new adapter, and the base of its own."""
    facts, ours = saved.facts(), {name: list(shape.shape) for name, shape in context.layout.shapes.items()}
    theirs, advice = facts["shapes"]["weights"], f"Give the model's settings from {saved.folder}/config.toml."
    if any(name.endswith(ADDED) for name in theirs):
        advice = f"Give the model's and LoRA's settings from {saved.folder}/config.toml, or use it as model.pretrained."
    if facts.get("without_base"):
        base = context.pretrained
        if base is None or base.digest != (saved.folder.record() or {})["base"]["digest"]:
            raise RunError(f"{saved} is an adapter on another model.pretrained. {advice}")
    for name in [name for name in ours if name.endswith(CODES) and whole_name(name) in theirs]:  # It will be rounded.
        *rows, columns = ours.pop(name)
        del ours[whole_name(name) + SCALES]
        ours[whole_name(name)] = [*rows, columns * context.layout.density[name]]
    trained_as = (
        saved.folder.saved_config()["model"].get("quantization")
        if any(name.endswith(CODES) for name in theirs)
        else None
    )
    if trained_as not in (None, getattr(context.config.model, "quantization", None)):
        raise RunError(f"{saved} holds weights of model.quantization {trained_as}. {advice}")
    may_lack = {name for name in ours if name.endswith(ADDED) or facts.get("without_base")} - theirs.keys()
    if differing := [
        name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name) and name not in may_lack
    ]:
        lines = (
            f"  {name}: {theirs.get(name, 'absent')} there, {ours.get(name, 'absent')} here" for name in differing[:5]
        )
        raise RunError("\n".join([f"The weights of {saved} do not fit this model:", *lines, advice]))
    return list(theirs)


def _placed(members: Sequence[Tensor], like: jax.ShapeDtypeStruct, stacked: bool) -> jax.Array:
    """The host holds one device's shard of one weight at a time."""
    devices: dict[tuple[tuple[int, int], ...], list[jax.Device]] = {}
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, like.shape, strict=True))
        devices.setdefault(bounds, []).append(device)
    shards = []
    for bounds, holders in devices.items():
        block = np.empty([stop - start for start, stop in bounds], like.dtype)
        for layer, member in zip(block if stacked else block[None], members, strict=True):
            layer[...] = member.read(tuple(slice(*pair) for pair in bounds[stacked:]))
        shards += jax.block_until_ready([jax.device_put(block, device) for device in holders])
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
