"""Puts a model's weights on the devices: from a checkpoint, from a pretrained model, or new."""

import re
from collections.abc import Collection, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.build.base_model import log_unused_dropout
from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.checkpoint.items import read_item
from easylaunch.context import Context
from easylaunch.errors import ConfigError, RunError
from easylaunch.hub.checkpoint import base_tensors, stored_tensors
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.hub.quantizing import quantized, whole_name
from easylaunch.hub.tensors import Tensor, Tensors
from easylaunch.models.layout import Weights
from easylaunch.models.lora import ADDED
from easylaunch.models.quantization import CODES, FORMATS, SCALES
from easylaunch.models.settings.score_head import SCORE


def use_checkpoint(context: Context, checkpoint: CheckpointRef, is_own: bool) -> None:
    """Sets up the context to rebuild the model of `checkpoint`, with its base model, tokenizer and trained token rows.

    `is_own` means that the config is that run's own. Otherwise the config only starts from the checkpoint, and may name
    another tokenizer.
    """
    folder, record = checkpoint.folder, checkpoint.folder.record()
    context.inherited.base_ref = (
        folder.base_model_ref() if is_own else checkpoint.base_model_ref_for(context.config.model)
    )
    context.inherited.tokenizer_path = folder.tokenizer_for(context.config.data, always=is_own)
    context.record.token_ids = record.token_ids
    if is_own:
        context.inherited.record = record
        context.record.revisions = dict(record.revisions)


def base_only_weights(context: Context, start: CheckpointRef | None) -> set[str]:
    """The weights that an adapter's checkpoints leave out: frozen ones that came from the pretrained model."""
    lora, layout = context.config.lora, context.layout
    if not lora.rank or not getattr(context.config.model, "pretrained", None):
        return set()
    new = set(context.record.new_weights)
    own = {name for name in layout.shapes if any(lora.trains(member, new) for member in layout.members(name))}
    own |= {name for name in layout.shapes if name.endswith(ADDED) or name in layout.buffers}
    stored = start.metadata()["shapes"]["weights"] if start else ()
    return {name for name in layout.shapes.keys() - own if name not in stored and whole_name(name) not in stored}


def load_weights(context: Context, checkpoint: CheckpointRef | None, names: Collection[str] | None = None) -> Weights:
    """Loads each weight from `checkpoint` if it is there, else from the pretrained model, else initializes it."""
    layout = context.layout
    wanted = {name: shape for name, shape in layout.shapes.items() if names is None or name in names}
    found: Weights = {}
    if checkpoint:
        stored = _check_shapes(context, checkpoint)
        found = read_item(checkpoint, "weights", {name: wanted[name] for name in stored if name in wanted})
        if to_quantize := [name for name in wanted if name not in found and whole_name(name) in stored]:
            tensors = stored_tensors(PretrainedRun(checkpoint, str(checkpoint.folder)))
            found |= _loaded(context, tensors, {name: wanted[name] for name in to_quantize})
    from_base = [name for name in wanted if name not in found and not name.endswith(ADDED)]
    if from_base and (base := context.pretrained):
        tensors = base_tensors(base, getattr(context.config.model, "new_tokens", 0))
        if SCORE in tensors and SCORE in wanted and tensors[SCORE].shape != wanted[SCORE].shape:  # Other labels.
            del tensors[SCORE]
        if checkpoint is None and context.training and names is None:
            log_unused_dropout(context)
            _log_differences(context, tensors)
        found |= _from_base(context, tensors, {name: wanted[name] for name in from_base})
    if new := [name for name in wanted if name not in found]:
        found |= layout.initialize(context.seed, new)
    return {name: found[name] for name in wanted}


def _log_differences(context: Context, base: Tensors) -> None:
    layout = context.layout
    ours = [whole_name(one) for name in layout.shapes if not name.endswith(ADDED) for one in layout.members(name)]

    def listed(names: Iterable[str]) -> str:
        return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name, count=1) for name in names))

    if new := listed(name for name in ours if name not in base):
        context.log.info(f"The pretrained model lacks these weights, which start from their initializers: {new}.")
    if unused := listed(sorted(base.keys() - ours)):
        context.log.info(f"These weights of the pretrained model are not used: {unused}.")


def _from_base(context: Context, base: Tensors, wanted: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    """Loads those of the `wanted` weights that the base has. Layers of a stack that it lacks are initialized."""
    layout = context.layout
    in_base = {name: layout.where(name, lambda member: whole_name(member) in base) for name in wanted}
    wanted = {name: shape for name, shape in wanted.items() if in_base[name].any()}
    tensors = dict(base)
    for name in wanted:
        shape = layout.member_shape(name)
        for member in layout.members(name):
            if whole_name(member) not in base:
                tensors[member] = Tensor.of(np.broadcast_to(np.float32(0), shape))
            elif member in base and base[member].shape != shape:
                fault = f"{member} is {base[member].shape} in model.pretrained, but {shape} in this model"
                raise ConfigError(f"{fault}. Give it that shape to load it, or another name to start it anew.")
    found = _loaded(context, tensors, wanted)
    if mixed := [name for name in wanted if not in_base[name].all()]:
        for name, new in layout.initialize(context.seed, mixed).items():
            found[name] = jax.jit(jnp.where, out_shardings=wanted[name].sharding)(in_base[name], found[name], new)
    return found


def _loaded(context: Context, tensors: Tensors, wanted: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    layout = context.layout
    found = {}

    def tensor(name: str) -> Tensor:
        if name in tensors:
            return tensors[name]
        return quantized(tensors, name, FORMATS[context.config.model.quantization])

    with context.log.task("Loading weights", sum(shape.size for shape in wanted.values())) as advance:
        for name, shape in wanted.items():
            found[name] = _placed(list(map(tensor, layout.members(name))), shape, layout.is_stacked(name))
            advance(shape.size)
    return found


def _check_shapes(context: Context, checkpoint: CheckpointRef) -> Collection[str]:
    """Checks that a checkpoint's weights fit the model, and returns their names.

    The checkpoint may lack a newly added adapter or, if it holds only an adapter, the base weights.
    """
    metadata = checkpoint.metadata()
    ours = {name: list(shape.shape) for name, shape in context.layout.shapes.items()}
    theirs = metadata["shapes"]["weights"]
    config_file = f"{checkpoint.folder}/config.toml"
    advice = f"Give the model's settings from {config_file}."
    if any(name.endswith(ADDED) for name in theirs):
        advice = f"Give the model's and LoRA's settings from {config_file}, or use it as model.pretrained."
    if metadata.get("without_base"):
        base = context.pretrained
        base_ref = checkpoint.folder.base_model_ref()
        if base is None or (base_ref and base.digest != base_ref["digest"]):
            raise RunError(f"{checkpoint} is an adapter on another model.pretrained. {advice}")
    for name in [name for name in ours if name.endswith(CODES) and whole_name(name) in theirs]:  # Quantized on load.
        *rows, columns = ours.pop(name)
        del ours[whole_name(name) + SCALES]
        ours[whole_name(name)] = [*rows, columns * context.layout.density[name]]
    if any(name.endswith(CODES) for name in theirs):
        trained_as = checkpoint.folder.saved_config()["model"].get("quantization")
        if trained_as not in (None, getattr(context.config.model, "quantization", None)):
            raise RunError(f"{checkpoint} holds weights of model.quantization {trained_as}. {advice}")
    may_lack = {name for name in ours if name.endswith(ADDED) or metadata.get("without_base")} - theirs.keys()
    differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name) and name not in may_lack]
    if differing:
        lines = (
            f"  {name}: {theirs.get(name, 'absent')} there, {ours.get(name, 'absent')} here" for name in differing[:5]
        )
        raise RunError("\n".join([f"The weights of {checkpoint} do not fit this model:", *lines, advice]))
    return list(theirs)


def _placed(members: Sequence[Tensor], like: jax.ShapeDtypeStruct, stacked: bool) -> jax.Array:
    """Builds a sharded array from `members`, one tensor per layer. The host holds only one shard at a time."""
    devices: dict[tuple[tuple[int, int], ...], list[jax.Device]] = {}
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, like.shape, strict=True))
        devices.setdefault(bounds, []).append(device)
    shards = []
    for bounds, holders in devices.items():
        block = np.empty([stop - start for start, stop in bounds], like.dtype)
        member_bounds = bounds[1:] if stacked else bounds
        layers = block if stacked else block[None]
        for layer, member in enumerate(members):
            layers[layer] = member.read(tuple(slice(*pair) for pair in member_bounds))
        shards += jax.block_until_ready([jax.device_put(block, device) for device in holders])
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
