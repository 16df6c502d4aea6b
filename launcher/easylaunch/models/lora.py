"""Adds LoRA's weights to a model that has been built."""

import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.config.tree import dotted
from easylaunch.errors import ConfigError
from easylaunch.models.language import LanguageModel
from easylaunch.models.layers import Adaptable, Adaptation, Linear, TiedHead, members_by_path
from easylaunch.models.settings import Lora

ADDED = (".lora_A", ".lora_B", ".token_rows")
"""The name suffixes of the weights that LoRA adds."""


class _AdaptedFlaxLinear(nnx.Linear, Adaptable):
    def __call__(self, inputs: Array, *args: Any, **options: Any) -> Array:
        out = super().__call__(inputs, *args, **options)
        return out + (self.low_rank(inputs, None) @ self.lora_B[...].T).astype(out.dtype)


def attach(model: nnx.Module, lora: Lora, token_ids: Sequence[int], new: Collection[str], rngs: nnx.Rngs) -> None:
    """`new` names the weights that the pretrained model lacks. They train whole, so they need no adapter."""
    nodes = {dotted(path): node for path, node in nnx.iter_graph(model)}
    members = members_by_path(model)
    linear_layers = dict(_linear_layers(nodes))
    if isinstance(model, LanguageModel) and model.score is not None:  # Its LM head is only a placeholder.
        del linear_layers["lm_head"]
    layers = {name: members(f"{name}.weight", shape[0]) for name, shape in linear_layers.items()}
    _check(lora, layers)
    for name, (*stacked, outputs, inputs) in linear_layers.items():
        is_new = all(one in new or one.removesuffix("weight") + "kernel" in new for one in layers[name])
        if any(map(lora.adapts, layers[name])) and not is_new:
            layer = nodes[name]
            if isinstance(layer, nnx.Linear):
                if lora.dropout or type(layer) is not nnx.Linear:
                    fault = "lora.dropout needs easylaunch's own linear layer" if lora.dropout else "it is a subclass"
                    raise ConfigError(f"{name} cannot be adapted: {fault}. Leave it out of lora.targets.")
                layer.__class__ = _AdaptedFlaxLinear
            bound = inputs**-0.5
            down = jax.random.uniform(rngs.params(), (*stacked, lora.rank, inputs), minval=-bound, maxval=bound)
            layer.lora_A = nnx.Param(down)
            layer.lora_B = nnx.Param(jnp.zeros((*stacked, outputs, lora.rank)))
            layer.adaptation = Adaptation(lora.scale, lora.dropout, zlib.crc32(name.encode()) >> 1)
    for name, node in nodes.items():  # Small updates would be lost in a narrower dtype.
        if isinstance(node, nnx.Param) and any(
            lora.trains(one, new) for one in members(name, len(node) if node.shape else 0)
        ):
            node.set_value(node[...].astype(jnp.float32))
    if token_ids:
        _add_token_rows(nodes, tuple(token_ids))


def _linear_layers(nodes: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each linear layer's name and its weight's shape, as [..., outputs, inputs]."""
    for name, node in nodes.items():
        if isinstance(node, Linear | TiedHead):
            yield name, node.weight.shape if isinstance(node, Linear) else node.shape
        elif isinstance(node, nnx.Linear):
            yield name, (*node.kernel.shape[:-2], node.out_features, node.in_features)


def _check(lora: Lora, layers: dict[str, list[str]]) -> None:
    if not layers:
        raise ConfigError("lora.rank is set, but the model has no linear layer. Build it from nnx.Linear.")
    names = [member for members in layers.values() for member in members]
    examples = ", ".join(members[0] for members in list(layers.values())[:16])
    if unmatched := [pattern for pattern in lora.targets if not any(re.search(pattern, name) for name in names)]:
        raise ConfigError(
            *(f"lora.targets: {one!r} matches no linear layer. They are named {examples}." for one in unmatched)
        )


def _add_token_rows(nodes: dict[str, Any], ids: tuple[int, ...]) -> None:
    owners = [nodes.get(name) for name in ("model.embed_tokens", "lm_head")]
    if not all(isinstance(owner, Adaptable) for owner in owners):
        raise ConfigError("lora.tokens needs a built-in model of text. Name the embedding in lora.also_train instead.")
    for owner in owners:
        if owner is not None and not isinstance(owner, TiedHead):
            if max(ids) >= len(owner.weight):
                raise ConfigError(f"lora.tokens: id {max(ids)} is past the vocabulary. Raise model.new_tokens.")
            owner.token_ids = ids
            owner.token_rows = nnx.Param(jnp.zeros((len(ids), owner.weight.shape[1])))
