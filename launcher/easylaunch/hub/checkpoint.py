"""A run's weights as tensors on the host, read one stored weight at a time."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from easylaunch.checkpoint import hook_state
from easylaunch.checkpoint.items import read_item
from easylaunch.hub.configs import family_of
from easylaunch.hub.names import BY_TOKEN, EMBEDDING, HEAD, Names, unstacked
from easylaunch.hub.quantizing import as_trained
from easylaunch.hub.tensors import Tensor, Tensors, dtype_for, grown
from easylaunch.models.lora import ADDED

if TYPE_CHECKING:
    from easylaunch.hub.pretrained import Pretrained, PretrainedRun


def base_tensors(base: "Pretrained", new_tokens: int) -> Tensors:
    return {name: grown(x, new_tokens) if name in BY_TOKEN else x for name, x in base.tensors().items()}


def weight_names(base: "Pretrained") -> set[str]:
    """The names of a pretrained model's weights. Unless it has parts of its own, none is downloaded for this."""
    return set(base.tensors() if base.has_parts else Names(base.model_config, family_of(base.model_config)).shapes)


def rows_of(matrix: Tensor, ids: Sequence[int]) -> np.ndarray:
    return np.concatenate([matrix.rows(one, one + 1).whole() for one in ids]).astype(np.float32)


def stored_tensors(run: "PretrainedRun", for_evaluation: bool = True) -> Tensors:
    """The checkpoint's weights. With `for_evaluation`, a hook's averaged weights, if any, replace the trained ones."""
    metadata = run.checkpoint.metadata()
    locations = {name: ("weights", name) for name in metadata["shapes"]["weights"]}
    hooks = hook_state.join(metadata["hooks"], lambda about, _: about["array"]) if for_evaluation else {}
    for hook in hooks.values():
        locations |= {name: ("hooks", array) for name, array in hook.get("eval_weights", {}).items()}

    @functools.lru_cache(3)  # A fused layer reads up to three weights.
    def load(name: str) -> np.ndarray:
        item, array = locations[name]
        shape = metadata["shapes"]["weights"][name]
        return np.asarray(read_item(run.checkpoint, item, {array: jax.ShapeDtypeStruct(shape, np.float32)})[array])

    def tensor(name: str, shape: Any) -> Tensor:
        if name.endswith(ADDED):
            return Tensor.of(load(name))
        return Tensor(tuple(shape), lambda index: load(name)[index])

    found = {name: tensor(name, shape) for name, shape in metadata["shapes"]["weights"].items()}
    return unstacked(found) if run.is_built_in or run.needs_base else found


def merged_tensors(run: "PretrainedRun", base: Tensors) -> Tensors:
    """The checkpoint's weights with any adapter merged in. `base` has the weights that the checkpoint leaves out."""
    weights = stored_tensors(run)
    model = run.config["model"]
    base = {name: base[name] for name in sorted(base.keys() - set(run.record.unused_base_weights))}
    if (run.is_built_in or run.needs_base) and model.get("quantization", "none") != "none":
        weights = as_trained(weights, base, model["quantization"])
    weights = {name: tensor.rounded(dtype_for(name, model["param_dtype"])) for name, tensor in base.items()} | weights
    added = {name: weights.pop(name).whole() for name in list(weights) if name.endswith(ADDED)}
    for name in (EMBEDDING, HEAD):
        if (changes := added.get(name.replace("weight", "token_rows"))) is not None:
            ids = run.record.token_ids
            weights[name] = weights[name].with_rows(ids, rows_of(weights[name], ids) + changes)
    for layer in (name.removesuffix("lora_A") for name in added if name.endswith("lora_A")):
        up = np.float32(run.lora.scale) * added[f"{layer}lora_B"]
        down = added[f"{layer}lora_A"]
        if f"{layer}kernel" in weights:
            weights[f"{layer}kernel"] = weights[f"{layer}kernel"].plus_product(down.mT, up.mT)
        else:  # A tied head has no weight, and gets one here.
            weights[f"{layer}weight"] = (weights.get(f"{layer}weight") or weights[EMBEDDING]).plus_product(up, down)
    return weights
