"""What all the built-in models of text share: an output matrix on a body."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.errors import ConfigError
from easylaunch.models.layers import Linear, TiedHead, linear
from easylaunch.models.quantization import Format

Store = tuple[Array, ...]
"""What one layer remembers during generation. Each array has the slots as its first axis."""


class Part(NamedTuple):
    """One of a store's arrays, for one slot."""

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[str | None, ...]


class Fed(NamedTuple):
    """Where a batch of generation's rows belong."""

    slots: Array
    positions: Array
    """[rows, length]: -1 for padding."""
    ends: Array
    """The last position of each row's whole prompt."""


class LanguageModel(nnx.Module):
    """The body has `shape`, `embed_tokens`, `layers` and `norm`, and maps embeddings to hidden states.

    For generation it also has `placed(embeddings, positions)`, which gives the first layer's input; `kinds`, one for
    each layer; `store(kind, context, chunk)`, which gives `Part`s; and `advance(kind, x, store, fed)`, which is called
    while `layers` has one layer's weights.
    """

    def __init__(self, body: Any, rngs: nnx.Rngs, logit_soft_cap: float | None = None) -> None:
        self.model, shape = body, body.shape
        sizes = shape.hidden_size, shape.vocab_size
        self.lm_head = TiedHead(*sizes) if shape.tie_word_embeddings else linear(shape, rngs, *sizes)
        self.logit_soft_cap = logit_soft_cap

    def quantize(self, format: Format, stays: Callable[[str], bool]) -> None:
        """The layers' matrices, but for those of which one `stays`. Rounding the head would cost too much."""
        for path, node in list(nnx.iter_graph(self.model.layers)):
            names = (
                f"model.layers.{n}.{'.'.join(map(str, path))}.weight" for n in range(self.model.shape.num_hidden_layers)
            )
            if isinstance(node, Linear) and not any(map(stays, names)):
                if node.weight.shape[-1] % format.per_byte:
                    fault = f"{format.name} packs weights in pairs, but {path[-1]} has an odd width"
                    raise ConfigError(f"model.quantization {fault}. Use int8.")
                node.quantize(format)

    def hidden_states(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """What `output_matrix` multiplies. An adapted head's low-rank features come after the model's own."""
        return self._for_head(self.model(self.model.embed_tokens(ids), positions, segments, keys), keys)

    def _for_head(self, hidden: Array, keys: Array | None) -> Array:
        return jnp.concatenate([hidden, self.lm_head.low_rank(hidden, keys)], -1) if self.lm_head.adaptation else hidden

    def output_matrix(self) -> Array:
        """[vocabulary, hidden]"""
        owner = self.model.embed_tokens if isinstance(self.lm_head, TiedHead) else self.lm_head
        matrix = owner.with_token_rows(owner.weight[...])
        return jnp.concatenate([matrix, self.lm_head.lora_B[...]], -1) if self.lm_head.adaptation else matrix

    def __call__(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """All the logits, in float32. Training takes `hidden_states` instead, and never holds these."""
        return self.logits(self.model(self.model.embed_tokens(ids), positions, segments, keys), keys)

    def logits(self, hidden: Array, keys: Array | None = None) -> Array:
        """From the decoder's output."""
        matrix, cap = self.output_matrix().astype(hidden.dtype), self.logit_soft_cap
        logits = jnp.einsum("...d,vd->...v", self._for_head(hidden, keys), matrix, preferred_element_type=jnp.float32)
        return logits if cap is None else cap * jnp.tanh(logits / cap)
