"""What the parts of a block are told about the tokens, besides their hidden states."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from easylaunch.models.rope import Rotation

KeysAndValues = tuple[Array, Array]
"""Each [rows, length, heads, head_dim], after any norm and RoPE."""


@dataclass(frozen=True)
class Tokens:
    """The arrays are [rows, length], unless they say otherwise."""

    valid: Array
    """False for padding, which is any token that no loss depends on."""
    positions: Array | None = None
    """Each token's position in its document."""
    segments: Array | None = None
    """Each token's document, or None if every row is one document."""
    rotation: Rotation | None = None
    """RoPE's cosines and sines, or None if this layer has no RoPE."""
    window: int | None = None
    """This layer's sliding window."""
    keys: Array | None = None
    """[rows]: this layer's PRNG key for each row in training, and None otherwise."""
    per_layer_input: Array | None = None
    """[rows, length, size]: this layer's own embedding of the tokens, if the model has such."""
    shared_kv: KeysAndValues | None = None
    """The keys and values to attend to, in a layer that shares them with others."""

    def sum(self, values: Array) -> Array:
        """Sums `values` [rows, length, ...] over the valid tokens, in float32."""
        valid = self.valid.reshape(*self.valid.shape, *[1] * (values.ndim - 2))
        return jnp.where(valid, values.astype(jnp.float32), 0).sum((0, 1))

    @property
    def count(self) -> Array:
        """The number of valid tokens."""
        return self.valid.sum()
