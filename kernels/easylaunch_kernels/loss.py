"""Losses over a vocabulary, computed a chunk of tokens at a time, so the full logits are never materialized.

`hidden` is [..., size], `head` is [vocabulary, size] and `targets` is [...]. Matmuls run in `hidden`'s dtype and give
float32 logits, which tanh limits to ±`soft_cap` if that is set. The vocabulary may be sharded: only one number per
token then crosses devices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from easylaunch_kernels.scores import soft_capped
from easylaunch_kernels.target import target

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


class CrossEntropy(NamedTuple):
    """Weighted sums over tokens. Gradients flow through `total` alone."""

    total: Array
    """`nll` plus `z_loss`."""
    nll: Array
    z_loss: Array
    correct: Array
    """Tokens whose target has a higher logit than any other id. A tie is not correct."""


class FusedLoss(NamedTuple):
    """A loss whose gradient is formed chunk by chunk in the forward pass, while the logits are at hand."""

    of_chunk: Callable[..., tuple[Any, Array]]
    """From (head, constants, hidden, weights, *per_token) to the sums, and the gradient for the uncapped logits."""
    sums: Any
    """The named tuple of those sums. Its first field is `total`."""
    sparse: bool

    def zeros(self) -> Any:
        return self.sums(*jnp.zeros(len(self.sums._fields)))

    def __call__(
        self, hidden: Array, head: Array, weights: Array, *per_token: Array, constants: Any, chunk_size: int | None
    ) -> Any:
        weights, per_token, constants = lax.stop_gradient((weights.astype(jnp.float32), per_token, constants))
        order = _wanted_first(weights) if self.sparse else None
        hidden, *others = _chunks(chunk_size, order, hidden, weights, *per_token)
        total, *rest = _summed(self, head, constants, hidden, others)
        return self.sums(total, *lax.stop_gradient(rest))


def token_log_probs(
    hidden: Array,
    head: Array,
    targets: Array,
    *,
    mask: Array | None = None,
    soft_cap: float | None = None,
    temperature: float = 1.0,
    chunk_size: int | None = None,
) -> Array:
    """Each target's log-probability at `temperature`. The backward pass computes each chunk's logits again.

    With `mask`, the other tokens get 0 and cost next to nothing.
    """

    def log_probs(hidden: Array, targets: Array) -> Array:
        logits = logits_of(hidden, head.astype(hidden.dtype), soft_cap)
        return _log_probs(logits if temperature == 1 else logits / temperature, targets)

    def if_wanted(hidden: Array, targets: Array, mask: Array) -> Array:
        return mask * lax.cond(mask.any(), log_probs, lambda *_: jnp.zeros(mask.shape), hidden, targets)

    if mask is None:
        order = None
        chunks = _chunks(chunk_size, order, hidden, targets)
    else:
        order = _wanted_first(mask)
        chunks = _chunks(chunk_size, order, hidden, targets, mask != 0)
    chunk = log_probs if mask is None else if_wanted
    policy = jax.checkpoint_policies.save_only_these_names("softmax")
    found = lax.map(jax.checkpoint(lambda xs: chunk(*xs), policy=policy), chunks).reshape(-1)[: targets.size]
    return (found if order is None else _permuted(found, jnp.argsort(order))).reshape(targets.shape)


def log_probs_of_choices(
    hidden: Array, head: Array, choices: Array, mask: Array, *, soft_cap: float | None = None, sparse: bool = False
) -> tuple[Array, Array]:
    """The log-probabilities of several ids at each position, shaped like `choices`, and the likeliest id there.

    With `sparse`, positions outside `mask` cost next to nothing, and their results mean nothing.
    """

    def chunk(hidden: Array, mask: Array, choices: Array) -> tuple[Array, Array]:
        def computed() -> tuple[Array, Array]:
            logits = logits_of(hidden, head.astype(hidden.dtype), soft_cap)
            picked = jnp.take_along_axis(logits, choices, -1)
            return picked - jax.nn.logsumexp(logits, -1, keepdims=True), logits.argmax(-1)

        if not sparse:
            return computed()
        return lax.cond(mask.any(), computed, lambda: (jnp.zeros(choices.shape), jnp.zeros(mask.shape, int)))

    order = _wanted_first(mask)
    found = lax.map(lambda xs: chunk(*xs), _chunks(None, order, hidden, mask, choices))
    log_probs, likeliest = (_permuted(x.reshape(-1, *x.shape[2:]), jnp.argsort(order)) for x in found)
    return log_probs.reshape(choices.shape), likeliest.reshape(mask.shape)


def cross_entropy(
    hidden: Array,
    head: Array,
    targets: Array,
    weights: Array,
    *,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    sparse: bool = False,
    chunk_size: int | None = None,
) -> CrossEntropy:
    """The negative log-likelihood, plus `z_loss` times the squared log of the softmax's denominator.

    Under differentiation each chunk's gradient is formed while its logits are at hand, which saves a quarter
    of the matrix products that `token_log_probs` needs. `weights` are constants. If `sparse`, tokens of weight 0
    cost next to nothing.
    """
    loss = FusedLoss(partial(_cross_entropy_chunk, z_loss, soft_cap), CrossEntropy, sparse)
    return loss(hidden, head, weights, targets, constants=None, chunk_size=chunk_size)


def _wanted_first(wanted: Array) -> Array:
    """A permutation that puts the wanted tokens first, so that whole chunks have none and can be skipped."""
    return jnp.argsort(wanted.reshape(-1) == 0, stable=True)


def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")


def chunk_shape(tokens: int, platform: str, chunk_size: int | None = None) -> tuple[int, int]:
    """Returns the number of chunks, and the tokens in each."""
    count = -(-tokens // (chunk_size or (256 if platform == "cpu" else 2048)))
    return count, -(-tokens // count)


def _chunks(chunk_size: int | None, order: Array | None, hidden: Array, *per_token: Array) -> tuple[Array, ...]:
    """Flattens the tokens and splits them into equal chunks, padded with zeros."""
    tokens = per_token[0].size
    count, size = chunk_shape(tokens, target().platform, chunk_size)

    def split(x: Array) -> Array:
        x = x if order is None else _permuted(jnp.asarray(x), order)
        return jnp.pad(x, [(0, count * size - tokens)] + [(0, 0)] * (x.ndim - 1)).reshape(count, size, *x.shape[1:])

    return tuple(split(x.reshape(tokens, *x.shape[per_token[0].ndim :])) for x in (hidden, *per_token))


def logits_of(hidden: Array, head: Array, soft_cap: float | None) -> Array:
    logits = _product("td,vd->tv", hidden, head)
    return soft_capped(logits, soft_cap)


def is_target(logits: Array, targets: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, 1) == targets[:, None]


def _picked(logits: Array, targets: Array) -> Array:
    return jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]


def _statistics(logits: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Returns, per token, the highest logit, the sum of exp(logits - highest), and the highest non-target logit.

    An accelerator is memory-bound here, so it finds all three in one pass, as an online softmax. A CPU is bound by the
    exponentials, and vectorizes only plain sums.
    """
    lowest = jnp.finfo(jnp.float32).min
    others = jnp.where(is_target(logits, targets), lowest, logits)
    if target().platform == "cpu":
        rival = others.max(-1)
        peak = jnp.maximum(rival, _picked(logits, targets))
        return peak, jnp.exp(logits - peak[:, None]).sum(-1), rival

    def merge(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        (left_peak, left_sum, left_rival), (right_peak, right_sum, right_rival) = left, right
        shrink = jnp.exp(-jnp.abs(left_peak - right_peak))
        total = jnp.where(left_peak > right_peak, left_sum + shrink * right_sum, right_sum + shrink * left_sum)
        return jnp.maximum(left_peak, right_peak), total, jnp.maximum(left_rival, right_rival)

    return lax.reduce((logits, jnp.ones_like(logits), others), (lowest, jnp.float32(0), lowest), merge, (1,))


@jax.custom_vjp
def _log_probs(logits: Array, targets: Array) -> Array:
    return _log_probs_forward(logits, targets)[0]


def _log_probs_forward(logits: Array, targets: Array) -> tuple[Array, tuple[Array, ...]]:
    peak, denominator = (checkpoint_name(x, "softmax") for x in _statistics(logits, targets)[:2])
    return _picked(logits, targets) - peak - jnp.log(denominator), (logits, targets, peak, denominator)


def _log_probs_backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array, None]:
    logits, targets, peak, denominator = saved
    probabilities = jnp.exp(logits - peak[:, None]) / denominator[:, None]
    return d_out[:, None] * (is_target(logits, targets) - probabilities), None


_log_probs.defvjp(_log_probs_forward, _log_probs_backward)


def _cross_entropy_chunk(
    z_loss: float, soft_cap: float | None, head: Array, _: None, hidden: Array, weights: Array, targets: Array
) -> tuple[CrossEntropy, Array]:
    logits = logits_of(hidden, head, soft_cap)
    peak, denominator, rival = _statistics(logits, targets)
    picked = _picked(logits, targets)
    exps = jnp.exp(logits - peak[:, None])
    log_z = peak + jnp.log(denominator)
    nll = jnp.sum(weights * (log_z - picked))
    z = z_loss * jnp.sum(weights * jnp.square(log_z))
    scale = weights * (1 + 2 * z_loss * log_z) / denominator
    d_logits = exps * scale[:, None] - jnp.where(is_target(logits, targets), weights[:, None], 0)
    if soft_cap is not None:
        d_logits *= 1 - jnp.square(logits / soft_cap)
    return CrossEntropy(nll + z, nll, z, jnp.sum(weights * (picked > rival))), d_logits


def _sweep(loss: FusedLoss, head: Array, constants: Any, hidden: Array, others: Any) -> tuple[Any, tuple[Array, Array]]:
    """Returns the loss sums, and the gradients for `head` and `hidden`. JAX skips the work for an unused gradient."""
    matrix = head.astype(hidden.dtype)
    # A CPU's fast matmul takes no transposed left operand, so there the head's gradient is accumulated transposed.
    # Its rows get a cache line of padding: at a power-of-two stride, they would evict each other when transposed back.
    is_transposed = target().platform == "cpu"
    padding = ((0, 0), (0, 16))

    def chunk(d_head: Array, xs: tuple[Array, ...]) -> tuple[Array, tuple[Any, Array]]:
        sums, d_logits = loss.of_chunk(matrix, constants, *xs)
        d_logits = d_logits.astype(hidden.dtype)
        d_hidden = jnp.einsum("tv,vd->td", d_logits, matrix)
        if is_transposed:
            part = _product("dt,tv->dv", lax.optimization_barrier(xs[0].T), d_logits)
            return d_head + jnp.pad(part, padding), (sums, d_hidden)
        return d_head + _product("tv,td->vd", d_logits, xs[0]), (sums, d_hidden)

    def if_wanted(d_head: Array, xs: tuple[Array, ...]) -> tuple[Array, tuple[Any, Array]]:
        nothing = loss.zeros(), jnp.zeros_like(xs[0])
        return lax.cond(xs[1].any(), chunk, lambda d_head, _: (d_head, nothing), d_head, xs)

    zeros = jnp.zeros_like(jnp.pad(head.T, padding) if is_transposed else head, jnp.float32)
    d_head, per_chunk = lax.scan(if_wanted if loss.sparse else chunk, zeros, (hidden, *others))
    sums, d_hidden = per_chunk
    sums = jax.tree.map(jnp.sum, sums)
    if is_transposed:
        d_head = d_head[:, : len(head)].T
    return sums, (d_head.astype(head.dtype), d_hidden)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(loss: FusedLoss, head: Array, constants: Any, hidden: Array, others: Any) -> Any:
    matrix = head.astype(hidden.dtype)

    def chunk(xs: tuple[Array, ...]) -> Any:
        return loss.of_chunk(matrix, constants, *xs)[0]

    def if_wanted(xs: tuple[Array, ...]) -> Any:
        return lax.cond(xs[1].any(), chunk, lambda _: loss.zeros(), xs)

    return jax.tree.map(jnp.sum, lax.map(if_wanted if loss.sparse else chunk, (hidden, *others)))


def _backward(loss: FusedLoss, saved: tuple[Array, Array], d_sums: Any) -> tuple[Array, None, Array, None]:
    d_head, d_hidden = ((d_sums.total * gradient).astype(gradient.dtype) for gradient in saved)
    return d_head, None, d_hidden, None


_summed.defvjp(_sweep, _backward)
