"""Losses over a vocabulary, a chunk of tokens at a time, so that the whole logits never exist.

`hidden` is [..., size], `head` is [vocabulary, size] and `targets` is [...]. Products run in `hidden`'s
number type and give float32 logits. The vocabulary may be sharded: only one number a token then crosses devices.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.target import target

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


class CrossEntropy(NamedTuple):
    """Weighted sums over tokens. Gradients flow through `total` alone."""

    total: Array
    """`nll` plus `z_loss`."""
    nll: Array
    z_loss: Array
    correct: Array
    """Tokens whose target has the highest logit."""


def token_log_probs(hidden: Array, head: Array, targets: Array, *, chunk_size: int | None = None) -> Array:
    """Each target's log-probability. The backward pass computes each chunk's logits again."""

    @jax.checkpoint
    def chunk(inputs: tuple[Array, ...]) -> Array:
        logits = _product("td,vd->tv", inputs[0], head.astype(hidden.dtype))
        return _picked(logits, inputs[1]) - jax.nn.logsumexp(logits, -1)

    log_probs = lax.map(chunk, _chunks(chunk_size, hidden, targets))
    return log_probs.reshape(-1)[: targets.size].reshape(targets.shape)


def cross_entropy(
    hidden: Array, head: Array, targets: Array, weights: Array, *, z_loss: float = 0.0, chunk_size: int | None = None
) -> CrossEntropy:
    """The negative log-likelihood, plus `z_loss` times the squared log of the softmax's denominator.

    Under differentiation each chunk's gradient is formed while its logits are at hand, which saves a quarter
    of the matrix products that `token_log_probs` needs. `weights` are constants.
    """
    chunks = _chunks(chunk_size, hidden, targets, lax.stop_gradient(weights.astype(jnp.float32)))
    total, *others = _cross_entropy(head, chunks[0], chunks[1], chunks[2], z_loss)
    return CrossEntropy(total, *lax.stop_gradient(others))


def _chunks(chunk_size: int | None, hidden: Array, *per_token: Array) -> tuple[Array, ...]:
    """Flattens the tokens and splits them into equal chunks, padded with zeros."""
    tokens = per_token[0].size
    count = -(-tokens // (chunk_size or (256 if target().platform == "cpu" else 2048)))
    size = -(-tokens // count)

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, count * size - tokens)] + [(0, 0)] * (x.ndim - 1)).reshape(count, size, *x.shape[1:])

    return split(hidden.reshape(tokens, -1)), *(split(x.reshape(tokens)) for x in per_token)


def _is_target(logits: Array, targets: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, 1) == targets[:, None]


def _picked(logits: Array, targets: Array) -> Array:
    """An accelerator fuses the comparison into its other passes over the logits. A CPU would write it all out."""
    if target().platform == "cpu":
        return jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
    return jnp.where(_is_target(logits, targets), logits, 0).sum(-1)


def _chunk(head: Array, hidden: Array, targets: Array, weights: Array, z_loss: float) -> tuple[CrossEntropy, Array]:
    """One chunk's sums, and the gradient of their total by its logits."""
    logits = _product("td,vd->tv", hidden, head)
    peak, picked = logits.max(-1), _picked(logits, targets)
    exps = jnp.exp(logits - peak[:, None])
    denominator = exps.sum(-1)
    log_z = peak + jnp.log(denominator)
    nll, z = jnp.sum(weights * (log_z - picked)), z_loss * jnp.sum(weights * jnp.square(log_z))
    scale = weights * (1 + 2 * z_loss * log_z) / denominator
    d_logits = exps * scale[:, None] - jnp.where(_is_target(logits, targets), weights[:, None], 0)
    return CrossEntropy(nll + z, nll, z, jnp.sum(weights * (picked >= peak))), d_logits.astype(hidden.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _cross_entropy(head: Array, hidden: Array, targets: Array, weights: Array, z_loss: float) -> CrossEntropy:
    head = head.astype(hidden.dtype)
    sums = lax.map(lambda xs: _chunk(head, xs[0], xs[1], xs[2], z_loss)[0], (hidden, targets, weights))
    return jax.tree.map(jnp.sum, sums)


def _forward(
    head: Array, hidden: Array, targets: Array, weights: Array, z_loss: float
) -> tuple[CrossEntropy, tuple[Array, Array]]:
    matrix = head.astype(hidden.dtype)
    # A CPU's fast product takes no transposed left side, so there the head's gradient is summed transposed.
    turned = target().platform == "cpu"

    def chunk(d_head: Array, xs: tuple[Array, Array, Array]) -> tuple[Array, tuple[CrossEntropy, Array]]:
        sums, d_logits = _chunk(matrix, *xs, z_loss)
        d_hidden = jnp.einsum("tv,vd->td", d_logits, matrix)
        if turned:
            return d_head + _product("dt,tv->dv", lax.optimization_barrier(xs[0].T), d_logits), (sums, d_hidden)
        return d_head + _product("tv,td->vd", d_logits, xs[0]), (sums, d_hidden)

    d_head, per_chunk = lax.scan(
        chunk, jnp.zeros_like(head.T if turned else head, jnp.float32), (hidden, targets, weights)
    )
    sums, d_hidden = per_chunk
    return jax.tree.map(jnp.sum, sums), ((d_head.T if turned else d_head).astype(head.dtype), d_hidden)


def _backward(z_loss: float, saved: tuple[Array, Array], d_sums: CrossEntropy) -> tuple[Array, Array, None, None]:
    d_head, d_hidden = ((d_sums.total * gradient).astype(gradient.dtype) for gradient in saved)
    return d_head, d_hidden, None, None


_cross_entropy.defvjp(_forward, _backward)
