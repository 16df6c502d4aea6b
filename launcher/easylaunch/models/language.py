"""The base class of the built-in language models: a body with an LM head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.errors import ConfigError
from easylaunch.models.layers import Linear, TiedHead, linear, members_by_path
from easylaunch.models.quantization import Format, is_quantizable
from easylaunch_kernels.scores import soft_capped

LayerCache = tuple[Array, ...]
"""One layer's KV cache or recurrent state during generation. Each array has the slots as its first axis."""


class CacheSpec(NamedTuple):
    """The shape, dtype and mesh axes of one array of a `LayerCache`, without the slot axis."""

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[str | None, ...]


class DecodeBatch(NamedTuple):
    """The cache slot and the token positions of each row in a generation step."""

    slots: Array
    """[rows]: out of range for a padding row, so that JAX drops its writes."""
    positions: Array
    """[rows, length]: -1 for padding."""
    ends: Array
    """The last position of each row's whole prompt."""
    per_layer_input: Array | None = None
    """The running layer's part of `per_layer_inputs`."""


class LanguageModel(nnx.Module):
    """A body and an LM head or, with `labels`, a score head. The body maps ids and their embeddings to hidden states.

    The body has `config`, `embed_tokens`, `layers` and `norm`. For generation it also has:

    - `has_cache`. If it is false, the rest is not used, and each token is generated from the whole sequence.
    - `first_layer_input(embeddings, positions)`, and `per_layer_inputs(ids, embeddings)`, which may be None.
    - `layer_types`, with one hashable value for each layer. Layers of one type share a compiled program.
    - `cache_specs(layer_type, context, chunk)`, which describes a layer's cache.
    - `cache_owners`: for each layer, the layer whose cache it uses.
    - `decode_step(layer_type, x, cache, batch)`, which runs one layer and updates its cache. It is called while
      `layers` holds only that layer's weights.
    """

    def __init__(self, body: Any, rngs: nnx.Rngs, logit_soft_cap: float | None = None) -> None:
        self.model = body
        config = body.config
        sizes = config.hidden_size, config.vocab_size
        has_no_matrix = config.tie_word_embeddings or config.labels
        self.lm_head = TiedHead(*sizes) if has_no_matrix else linear(config, rngs, *sizes)
        self.score: Linear | None = None
        if config.labels:  # It starts at zero: a pretrained model's hidden states would make random scores large.
            self.score = nnx.data(Linear(sizes[0], len(config.labels), std=0, dtype=config.param_dtype, rngs=rngs))
        self.logit_soft_cap = logit_soft_cap

    def quantize(self, format: Format, skip: Callable[[str], bool]) -> None:
        """Quantizes the layers' matrices, except a stacked matrix for which `skip(name)` is true in any layer.

        The LM head is not quantized, since that would lose too much accuracy.
        """
        members = members_by_path(self)
        for path, node in list(nnx.iter_graph(self.model.layers)):
            name = ".".join(map(str, ("model", "layers", *path, "weight")))
            if (
                isinstance(node, Linear)
                and is_quantizable(name)
                and not any(map(skip, members(name, len(node.weight))))
            ):
                if node.weight.shape[-1] % format.per_byte:
                    fault = f"{format.name} packs weights in pairs, but {path[-1]} has an odd width"
                    raise ConfigError(f"model.quantization {fault}. Use int8.")
                node.quantize(format)

    def hidden_states(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """The hidden states that `output_matrix` multiplies.

        If the head has LoRA, its low-rank features are appended.
        """
        return self._for_head(self.model(ids, self.model.embed_tokens(ids), positions, segments, keys), keys)

    def _for_head(self, hidden: Array, keys: Array | None) -> Array:
        return jnp.concatenate([hidden, self.lm_head.low_rank(hidden, keys)], -1) if self.lm_head.adaptation else hidden

    def output_matrix(self) -> Array:
        """[vocabulary, hidden]"""
        if self.score is not None:
            raise ConfigError("The model has a score head, and predicts no tokens. Use objective reward or classify.")
        owner = self.model.embed_tokens if isinstance(self.lm_head, TiedHead) else self.lm_head
        matrix = owner.with_token_rows(owner.weight[...])
        return jnp.concatenate([matrix, self.lm_head.lora_B[...]], -1) if self.lm_head.adaptation else matrix

    def __call__(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """Returns the full logits, in float32. Training uses `hidden_states` instead, and never materializes them."""
        return self.logits(self.model(ids, self.model.embed_tokens(ids), positions, segments, keys), keys)

    def logits(self, hidden: Array, keys: Array | None = None) -> Array:
        """Computes float32 logits from the body's output."""
        matrix = self.output_matrix().astype(hidden.dtype)
        cap = self.logit_soft_cap
        logits = jnp.einsum("...d,vd->...v", self._for_head(hidden, keys), matrix, preferred_element_type=jnp.float32)
        return soft_capped(logits, cap)
