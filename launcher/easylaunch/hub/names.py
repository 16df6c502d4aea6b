"""Converts a built-in model's per-layer weights to and from a family's names, fused layers and transposes."""

import itertools
import re

import jax
import numpy as np
from flax import nnx

from easylaunch.config.tree import dotted
from easylaunch.errors import ConfigError
from easylaunch.hub import experts
from easylaunch.hub.multimodal import published_name
from easylaunch.hub.tensors import Tensor, Tensors, joined
from easylaunch.models.families import FAMILIES
from easylaunch.models.settings import Network
from easylaunch.models.settings.score_head import SCORE
from easylaunch.models.stack_names import built_in_stack, member_names

EMBEDDING, HEAD, STACK = "model.embed_tokens.weight", "lm_head.weight", "model.layers."
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
BY_TOKEN = EMBEDDING, HEAD, PER_LAYER_EMBEDDING
"""The weights that have a row for each token."""
_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)$")
"""Constants that older files store beside the weights."""


def unstacked(tensors: Tensors) -> Tensors:
    found: Tensors = {}
    for name, tensor in tensors.items():
        if stack := built_in_stack(name):
            found |= {one: tensor.layer(n) for n, one in enumerate(member_names(name, stack, tensor.shape[0]))}
        else:
            found[name] = tensor
    return found


class Names:
    def __init__(self, model_config: Network, family: str) -> None:
        self.family = FAMILIES[family]
        self._tied = getattr(model_config, "tie_word_embeddings", False)
        stored = nnx.to_flat_state(jax.eval_shape(lambda: nnx.state(model_config.module(nnx.Rngs(0)))))
        empty = {dotted(path): Tensor(leaf.shape, np.zeros) for path, leaf in stored}  # type: ignore[arg-type]
        self._layers = model_config.num_hidden_layers
        self._empty = unstacked(empty)
        self.has_experts = any(map(experts.fused_name, self._empty))
        self.shapes = {name: tensor.shape for name, tensor in self._empty.items()}
        self.parts: dict[str, list[str]] = {}
        """Maps each of the family's weight names to our weights that it holds: several, if it is fused."""
        order = {layer: rank for rank, layer in enumerate(self.family.module_names)}
        for name in sorted(self.shapes, key=lambda name: order.get(name.split(".")[-2], -1)):
            self.parts.setdefault(self.theirs(name), []).append(name)

    def theirs(self, name: str) -> str:
        name = experts.fused_name(name) or name
        for pattern, replacement in self.family.renames.items():
            name = re.sub(pattern, replacement, name)
        return ".".join(self.family.module_names.get(part, part) for part in name.split("."))

    def is_transposed(self, ours: str) -> bool:
        return self.family.transposed and ours.startswith(STACK)

    def _fused(self, parts: list[str], tensors: Tensors) -> Tensor:
        if experts.fused_name(parts[0]):
            return experts.fused([tensors[part] for part in parts], self.family)
        tensor = joined([tensors[part] for part in parts])
        return tensor.transposed() if self.is_transposed(parts[0]) else tensor

    def _split(self, parts: list[str], tensor: Tensor) -> list[Tensor]:
        if experts.fused_name(parts[0]):
            return experts.split(tensor, len(parts), self.family)
        tensor = tensor.transposed() if self.is_transposed(parts[0]) else tensor
        bounds = itertools.accumulate((self.shapes[part][0] for part in parts), initial=0)
        return [tensor.rows(*pair) for pair in itertools.pairwise(bounds)]

    def to_theirs(self, tensors: Tensors) -> Tensors:
        """The weights as the family's modules in transformers hold them."""
        return {name: self._fused(parts, tensors) for name, parts in self.parts.items()}

    def to_files(self, tensors: Tensors) -> Tensors:
        """The weights as the family's published files hold them."""
        stored = experts.to_files(self.to_theirs(tensors), self.family)
        return {published_name(name, self.family): tensor for name, tensor in stored.items()}

    def to_ours(self, tensors: Tensors, where: str) -> Tensors:
        tensors = self._tidied(tensors, where)
        found: Tensors = {}
        faults = []
        for name, parts in self.parts.items():
            wanted = self._fused(parts, self._empty).shape
            if (tensor := tensors.pop(name, None)) is None or tensor.shape != wanted:
                faults.append(f"{name} is missing" if tensor is None else f"{name} is {tensor.shape}, not {wanted}")
            else:
                found |= dict(zip(parts, self._split(parts, tensor), strict=True))
        faults += [f"{name} is unexpected" for name in tensors]
        if faults:
            more = f", and {len(faults) - 8} more" if len(faults) > 8 else ""
            raise ConfigError(
                f"{where}: the weights do not fit its config.json: {', '.join(faults[:8])}{more}. "
                f"Use a whole {self.family.architecture}."
            )
        return found

    def _tidied(self, tensors: Tensors, where: str) -> Tensors:
        embedding, output = self.theirs(EMBEDDING), self.theirs(HEAD)
        root, _, inner = embedding.partition(".")
        if inner in tensors and embedding in self.parts:  # The body was saved alone.
            tensors = {name if name == output else f"{root}.{name}": tensor for name, tensor in tensors.items()}
        tensors = {name: tensor for name, tensor in tensors.items() if not _BUFFERS.search(name)}
        if self.family.has_extra_layers:
            layers = {name: re.match(r"model\.layers\.(\d+)\.", name) for name in tensors}
            tensors = {name: tensors[name] for name, at in layers.items() if not at or int(at[1]) < self._layers}
        if self.family.experts:
            tensors = experts.from_files(tensors, self.family)
        if SCORE in self.shapes:
            tensors.pop(output, None)
        if self._tied and (head := tensors.pop(output, None)):
            same = tensors.setdefault(embedding, head)
            if same.shape != head.shape or not all(map(np.array_equal, same.blocks(), head.blocks())):
                raise ConfigError(
                    f"{where}: {output} differs from the embedding. Set tie_word_embeddings to false there."
                )
        return tensors
