"""Puts a model's weights on the devices: from a checkpoint, from a pretrained model, or new."""

from collections.abc import Collection, Sequence

import jax
import numpy as np

from easylaunch.context import Context
from easylaunch.errors import RunError
from easylaunch.hub.checkpoint import base_tensors
from easylaunch.hub.names import EMBEDDING, HEAD
from easylaunch.hub.pretrained import Run
from easylaunch.hub.tensors import Tensor, Tensors
from easylaunch.models.lora import ADDED
from easylaunch.parallel.layout import Weights
from easylaunch.runs.checkpoints import Saved
from easylaunch.training.restoring import read_item


def left_to_base(context: Context, start: Saved | None) -> set[str]:
    """The weights that an adapter's checkpoints leave out: frozen ones that came from the pretrained model."""
    lora, layout = context.config.lora, context.layout
    if not lora.rank or not getattr(context.config.model, "pretrained", None):
        return set()
    own = {name for name in layout.shapes if name.endswith(ADDED) or any(map(lora.trains, layout.members(name)))}
    return layout.shapes.keys() - own - set(start.facts()["shapes"]["weights"] if start else ())


def load_weights(context: Context, saved: Saved | None, names: Collection[str] | None = None) -> Weights:
    """Each comes from the first that has it: `saved`, the pretrained model, the seed."""
    layout = context.layout
    wanted = {name: shape for name, shape in layout.shapes.items() if names is None or name in names}
    stored = _fitting(context, saved) if saved else ()
    found = read_item(saved, "weights", {name: wanted[name] for name in stored if name in wanted}) if saved else {}
    from_base = [name for name in wanted if name not in found and not name.endswith(ADDED)]
    if from_base and (base := context.pretrained):
        tensors = base_tensors(base, context.config.model.new_tokens)
        if saved is None and context.training and names is None:
            _advise(context, tensors)
        with context.log.task("Loading weights", sum(wanted[name].size for name in from_base)) as advance:
            for name in from_base:
                found[name] = _placed(
                    [tensors[one] for one in layout.members(name)], wanted[name], layout.is_stacked(name)
                )
                advance(wanted[name].size)
    if new := [name for name in wanted if name not in found]:
        found |= layout.initialize(context.seed, new)
    return {name: found[name] for name in wanted}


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


def _advise(context: Context, tensors: Tensors) -> None:
    config, base = context.config, context.pretrained
    if base and base.dropout:
        rates = ", ".join(f"{key} {rate}" for key, rate in base.dropout.items())
        context.log.info(
            f"The pretrained model's dropout ({rates}) is not used: model.dropout is {config.model.dropout}."
        )
    if isinstance(base, Run) and config.lora.rank:
        context.log.info(f"The adapter will always need {base.saved}. If that run trains on, export this step first.")
    matrices = [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors and not config.lora.trains(name)]
    frozen = {
        token: one for token, one in context.facts.get("chat_tokens", {}).items() if token not in config.lora.tokens
    }
    added = list(context.tokenizer.for_transformers.added_tokens_decoder) if frozen and matrices else []
    if idle := [
        token for token, one in frozen.items() if any(_is_untrained(matrix, one, added) for matrix in matrices)
    ]:
        flags = " ".join(map(repr, [*config.lora.tokens, *idle]))
        context.log.warning(
            f"The chat template writes {', '.join(idle)}, which the pretrained model seems never to have learned, and "
            f"LoRA leaves their rows frozen. To train those rows: --lora.tokens {flags}"
        )


def _is_untrained(matrix: Tensor, token: int, added: list[int]) -> bool:
    """A row that no text has used is nearly zero, or the mean row, or has drifted together with other unused ones."""

    def row(number: int) -> np.ndarray:
        return matrix.rows(number, number + 1).whole()[0].astype(np.float32)

    if token >= matrix.shape[0]:
        return False
    sample = np.stack([row(number) for number in np.linspace(0, matrix.shape[0] - 1, 64, dtype=int)])
    others = [0 * sample[0], *(row(one) for one in added[-64:] if one != token and one < matrix.shape[0])]
    spread = np.median(np.linalg.norm(sample - sample.mean(0), axis=1))
    return bool(np.linalg.norm(np.stack([*others, sample.mean(0)]) - row(token), axis=1).min() < 0.1 * spread)
