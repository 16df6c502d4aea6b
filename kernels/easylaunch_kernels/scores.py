"""What every attention back end agrees on: how scores are formed, and which of them are masked."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

# Finite, so that a block in which a query sees no key gives no NaN.
MASKED = -1e30
SAVED = "attention"
"""The `checkpoint_name` of a back end's results. A remat policy that saves it need not run the forward kernel again."""


@dataclass(frozen=True)
class Tuning:
    """How a call is computed. None of it changes the result, beyond rounding."""

    block_size: int | None = None
    axis_name: str | None = None
    interpret: bool = False


@dataclass(frozen=True)
class Scoring:
    """The static options of one attention call."""

    scale: float
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None

    def logits(self, products: jax.Array) -> jax.Array:
        scaled = products * self.scale
        return soft_capped(scaled, self.soft_cap)

    def slope(self, logits: jax.Array) -> jax.Array | float:
        """The derivative of the `logits` method with respect to `products`, computed from the logits."""
        return self.scale if self.soft_cap is None else self.scale * (1 - jnp.square(logits / self.soft_cap))

    def reaches(self, nearest: jax.Array, farthest: jax.Array) -> jax.Array:
        """Whether the mask allows any distance (query index minus key index) from `nearest` to `farthest`."""
        seen = jnp.ones(nearest.shape, bool)
        if self.causal:
            seen &= farthest >= 0
        if self.window is not None:
            seen &= (nearest < self.window) & (farthest > -self.window)
        return seen

    def mask(self, q_index: jax.Array, k_index: jax.Array, q_segments: jax.Array, k_segments: jax.Array) -> jax.Array:
        """[batch, queries, keys]: true where the query sees the key."""
        distance = q_index[:, None] - k_index[None, :]
        return self.reaches(distance, distance) & (q_segments[:, :, None] == k_segments[:, None, :])


def with_sinks(out: jax.Array, log_total: jax.Array, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Adds a logit with no value to each softmax. Returns the new output and log-sum-exp. The arrays must broadcast.

    With those two, a kernel's backward pass gives the right dq, dk and dv unchanged.
    """
    if sinks is None:
        return out, log_total
    merged = jnp.logaddexp(log_total, sinks)
    return (out * jnp.exp(log_total - merged)).astype(out.dtype), merged


def sinks_gradient(sinks: jax.Array | None, out: jax.Array, log_total: jax.Array, d_out: jax.Array) -> jax.Array | None:
    """The gradient of `sinks`, from the results of `with_sinks`."""
    if sinks is None:
        return None
    each = -jnp.exp(sinks - log_total) * jnp.sum(d_out.astype(jnp.float32) * out, -1, keepdims=True)
    return each.sum([axis for axis, size in enumerate(sinks.shape) if size == 1], keepdims=True)


def soft_capped(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
