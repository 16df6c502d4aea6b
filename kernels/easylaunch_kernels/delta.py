"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), computed in chunks with matrix products.

Each head has a state S [key size, value size]. At each token, S decays, and then what it holds under the token's key
moves toward the token's value:

    S = exp(log_decay) S;    S += k (beta (v - k S));    out = q S

Within a chunk, the writes `beta (v - k S)` solve one triangular system, so only the step from chunk to chunk is
sequential. Chunks are computed a span at a time. The backward pass keeps the state at each span's start, and recomputes
one span at a time. The state, the decays and the triangular inverse are float32, whatever the inputs' dtype.

In the subscripts, n is the chunk, b the row, h the key head, g the value head within it, i and j are tokens of a chunk,
and k and v are the features of a key and a value.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from easylaunch_kernels.scores import SAVED
from easylaunch_kernels.target import target

CHUNK = 64
_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Span(NamedTuple):
    """The inputs for several chunks."""

    q: Array
    """nbhik"""
    k: Array
    v: Array
    """nbhgiv"""
    log_decay: Array
    """nbhgi"""
    beta: Array
    document: Array
    """nbi: how many documents have started in the chunk, up to and including this token."""


def span_tokens(platform: str) -> int:
    """An accelerator needs many chunks at once to be busy. A CPU is fastest with what fits its cache."""
    return CHUNK if platform == "cpu" else 16 * CHUNK


@jax.custom_vjp
def _unit_lower_inverse(lower: Array) -> Array:
    """The inverse of I + `lower`, which is strictly lower triangular and has a side that is a power of two.

    It joins the inverses of the diagonal blocks in pairs. The shorter way, a product of powers, cancels catastrophically
    when the keys are alike.
    """
    *batch, side, _ = lower.shape
    inverses = jnp.ones((*batch, side, 1, 1), lower.dtype)
    while (size := inverses.shape[-1]) < side:
        pairs = side // (2 * size)
        blocks = lower.reshape(*batch, pairs, 2, size, pairs, 2, size)[..., 1, :, :, 0, :]
        between = jnp.where(jnp.eye(pairs, dtype=bool)[:, None, :, None], blocks, 0).sum(-2)
        first, second = inverses[..., 0::2, :, :], inverses[..., 1::2, :, :]
        corner = -_exact_product(_exact_product(second, between), first)
        inverses = jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    return inverses[..., 0, :, :]


def _exact_product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= 8:  # Too small for a matrix unit.
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision="highest")


def _inverse_forward(lower: Array) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(lower)
    return inverse, inverse


def _inverse_backward(inverse: Array, d_inverse: Array) -> tuple[Array]:
    return (-inverse.mT @ d_inverse @ inverse.mT,)


_unit_lower_inverse.defvjp(_inverse_forward, _inverse_backward)


def _decays(log_decay: Array, document: Array) -> tuple[Array, Array]:
    """How much reaches token i: of token j's write (nbhgij), and of the state before the chunk (nbhgi).

    Nothing crosses a document's start. The sums are within a document too, so not even rounding depends on another.
    """
    document = document[:, :, None, None]
    reaches = jnp.tri(document.shape[-1], dtype=bool) & (document[..., :, None] == document[..., None, :])
    total = jnp.where(reaches, log_decay[..., None, :], 0).sum(-1)
    between = jnp.exp(jnp.where(reaches, total[..., :, None] - total[..., None, :], -jnp.inf))
    return between, jnp.where(document == 0, jnp.exp(total), 0)


def _run_span(state: Array, span: _Span) -> tuple[Array, Array]:
    """Returns the state after the span, and its outputs (nbhgiv)."""
    q, k, v, log_decay, beta, document = span
    dtype = v.dtype
    between, carried = _decays(log_decay, document)
    overlaps = _product("nbhik,nbhjk->nbhij", k, k)[:, :, :, None]
    solver = _unit_lower_inverse(jnp.tril(beta[..., None] * overlaps * between, -1)) * beta[..., None, :]

    def chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        k, v, solver, carried, to_end = inputs
        before = state.astype(dtype)
        errors = v - carried[..., None] * _product("bhik,bhgkv->bhgiv", k, before)
        writes = _product("bhgij,bhgjv->bhgiv", solver, errors.astype(dtype))
        added = _product("bhik,bhgiv->bhgkv", k, (to_end[..., None] * writes).astype(dtype))
        return carried[..., -1, None, None] * state + added, (before, writes.astype(dtype))

    state, (states, writes) = lax.scan(chunk, state, (k, v, solver.astype(dtype), carried, between[..., -1, :]))
    scores = (_product("nbhik,nbhjk->nbhij", q, k)[:, :, :, None] * between).astype(dtype)
    earlier = carried[..., None] * _product("nbhik,nbhgkv->nbhgiv", q, states)
    return state, (earlier + _product("nbhgij,nbhgjv->nbhgiv", scores, writes)).astype(dtype)


@jax.custom_vjp
def _run_spans(state: Array, spans: _Span) -> tuple[Array, Array]:
    return lax.scan(_run_span, state, spans)


def _spans_forward(state: Array, spans: _Span) -> tuple[tuple[Array, Array], tuple[Array, _Span]]:
    def run(before: Array, span: _Span) -> tuple[Array, tuple[Array, Array]]:
        after, out = _run_span(before, span)
        return after, (before, out)

    last, (states, out) = lax.scan(run, state, spans)
    return (last, out), (checkpoint_name(states, SAVED), spans)


def _spans_backward(saved: tuple[Array, _Span], gradients: tuple[Array, Array]) -> tuple[Array, _Span]:
    def run(d_state: Array, inputs: tuple[Array, _Span, Array]) -> Any:
        state, span, d_out = inputs
        d_state, d_span = jax.vjp(_run_span, state, span)[1]((d_state, d_out))
        return d_state, d_span._replace(document=None)

    return lax.scan(run, gradients[0], (*saved, gradients[1]), reverse=True)


_run_spans.defvjp(_spans_forward, _spans_backward)


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    starts: Array | None = None,
    mask: Array | None = None,
    state: Array | None = None,
    chunk_size: int = CHUNK,
    span_size: int | None = None,
) -> tuple[Array, Array]:
    """Returns the outputs, shaped like `v`, and the last state, [batch, value heads, key size, value size].

    `q` and `k` are [batch, length, key heads, key size], and a key has a norm of at most 1. `v` is [batch, length, value
    heads, value size]; neighbouring value heads share a key head. `log_decay` (at most 0) and `beta` (0 to 1) are
    [batch, length, value heads]. The state is reset before each token that `starts` marks. Tokens outside `mask` leave
    it unchanged.
    """
    batch, length, heads, key_size = k.shape
    if chunk_size & (chunk_size - 1):
        raise ValueError(f"chunk_size {chunk_size} must be a power of two")
    if v.shape[2] % heads:
        raise ValueError(f"the {heads} key heads must divide the {v.shape[2]} value heads")
    size = min(chunk_size, 1 << (length - 1).bit_length())
    chunks = -(-length // size)
    spans = -(-chunks // max((span_size or span_tokens(target().platform)) // size, 1))
    each = -(-chunks // spans)

    def in_chunks(x: Array, *inner: int, tokens_at: int) -> Array:
        """From [batch, length, ...] to [spans, chunks, batch, ...], with a chunk's tokens as the axis `tokens_at`."""
        x = jnp.pad(x, [(0, 0), (0, spans * each * size - length)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, spans, each, size, *inner), (0, 3), (2, tokens_at))

    mask = jnp.ones((batch, length), bool) if mask is None else jnp.asarray(mask, bool)
    starts = jnp.zeros_like(mask) if starts is None else jnp.asarray(starts, bool) & mask
    log_decay, beta = (jnp.where(mask[..., None], x.astype(jnp.float32), 0) for x in (log_decay, beta))
    grouped = heads, v.shape[2] // heads
    inputs = _Span(
        in_chunks(q.astype(v.dtype), heads, key_size, tokens_at=-2),
        in_chunks(k.astype(v.dtype), heads, key_size, tokens_at=-2),
        in_chunks(v, *grouped, v.shape[3], tokens_at=-2),
        in_chunks(log_decay, *grouped, tokens_at=-1),
        in_chunks(beta, *grouped, tokens_at=-1),
        jnp.cumsum(in_chunks(starts, tokens_at=-1), -1),
    )
    shape = batch, *grouped, key_size, v.shape[3]
    last, out = _run_spans(jnp.zeros(shape, jnp.float32) if state is None else state.reshape(shape), inputs)
    out = jnp.moveaxis(out, (2, -2), (0, 3)).reshape(batch, -1, *v.shape[2:])[:, :length]
    return out, last.reshape(batch, -1, *shape[3:])
