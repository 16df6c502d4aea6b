"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), computed in chunks with matrix products.

Each head has a state S [key size, value size]. At each token, S decays, and then what it holds under the token's key
moves toward the token's value:

    S = exp(log_decay) S;    S += k (beta (v - k S));    out = q S

Within a chunk, the writes `beta (v - k S)` solve one triangular system, so only the step from chunk to chunk is
sequential. Chunks are computed a span at a time. The backward pass keeps the state at each span's start, and recomputes
one span at a time. The state, the decays and the triangular inverse are float32, whatever the inputs' dtype.

In the subscripts, n is the chunk, h runs over each value head of each row, i and j are tokens of a chunk, and k and v
are the features of a key and a value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from easylaunch_kernels.scores import SAVED
from easylaunch_kernels.target import target

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Span(NamedTuple):
    """The inputs for several chunks."""

    q: Array
    """nhik"""
    k: Array
    v: Array
    """nhiv"""
    log_decay: Array
    """nhi"""
    beta: Array
    document: Array
    """nhi: how many documents have started in the chunk, up to and including this token."""


class Sizes(NamedTuple):
    """In tokens. They change the speed and the memory, and the result only by rounding."""

    chunk: int
    """A power of two."""
    span: int


def sizes_for(platform: str) -> Sizes:
    """An accelerator needs many chunks at once to be busy. A CPU is fastest with what fits its cache."""
    return Sizes(32, 32) if platform == "cpu" else Sizes(64, 1024)


@jax.custom_vjp
def _unit_lower_inverse(lower: Array) -> Array:
    """The inverse of I + `lower`, which is strictly lower triangular and has a side that is a power of two.

    It joins the inverses of the diagonal blocks in pairs. The shorter way, a product of powers, loses all precision
    when the keys are alike.
    """
    side = lower.shape[-1]
    inverses = jnp.ones((lower.size // side**2, side, 1, 1), lower.dtype)
    while (size := inverses.shape[-1]) < side:
        pairs = side // (2 * size)
        blocks = lower.reshape(-1, pairs, 2 * size, pairs, 2 * size)[:, :, size:, :, :size]
        between = jnp.where(jnp.eye(pairs, dtype=bool)[:, None, :, None], blocks, 0).sum(-2)
        first, second = inverses[:, 0::2], inverses[:, 1::2]
        corner = -_exact_product(_exact_product(second, between), first)
        inverses = jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    return inverses.reshape(lower.shape)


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
    """How much reaches token i: of token j's write (nhij), and of the state before the chunk (nhi).

    Nothing crosses a document's start. The sums are within a document too, so not even rounding depends on another.
    """
    reaches = jnp.tri(document.shape[-1], dtype=bool) & (document[..., :, None] == document[..., None, :])
    total = jnp.einsum("nhij,nhj->nhi", reaches.astype(jnp.float32), log_decay, precision="highest")
    between = jnp.exp(jnp.where(reaches, total[..., :, None] - total[..., None, :], -jnp.inf))
    return between, jnp.where(document == 0, jnp.exp(total), 0)


def _run_span(state: Array, span: _Span) -> tuple[Array, Array]:
    """Returns the state after the span, and its outputs (nhiv)."""
    q, k, v, log_decay, beta, document = span
    dtype = v.dtype
    between, carried = _decays(log_decay, document)
    beta, carried = beta[..., None], carried[..., None]
    solver = _unit_lower_inverse(jnp.tril(beta * _product("nhik,nhjk->nhij", k, k) * between, -1))

    def chunk(state: Array, inputs: Any) -> Any:
        k, v, beta, solver, carried, to_end = inputs
        before = state.astype(dtype)
        errors = beta * (v - carried * _product("hik,hkv->hiv", k, before))
        writes = _product("hij,hjv->hiv", solver, errors.astype(dtype))
        added = _product("hik,hiv->hkv", k, (to_end * writes).astype(dtype))
        return carried[:, -1:] * state + added, (before, writes.astype(dtype))

    to_end = between[..., -1, :, None]
    state, (states, writes) = lax.scan(chunk, state, (k, v, beta, solver.astype(dtype), carried, to_end))
    scores = (_product("nhik,nhjk->nhij", q, k) * between).astype(dtype)
    out = carried * _product("nhik,nhkv->nhiv", q, states) + _product("nhij,nhjv->nhiv", scores, writes)
    return state, out.astype(dtype)


def _scan_into(outputs: Any, function: Callable[[Array, Any], Any], state: Array, inputs: Any, reverse: bool) -> Any:
    """`lax.scan`, but it writes over `outputs` rather than over zeros, and also returns the state before each step.

    Zeros depend on nothing, so in unrolled layers XLA would make every layer's at the start of the step.
    """

    def step(carry: Any, numbered: Any) -> Any:
        (state, outputs), (index, one) = carry, numbered
        after, out = function(state, one)
        return (after, jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=index, axis=0), outputs, out)), state

    count = len(jax.tree.leaves(inputs)[0])
    (last, outputs), states = lax.scan(step, (state, outputs), (jnp.arange(count), inputs), reverse=reverse)
    return last, outputs, states


@jax.custom_vjp
def _run_spans(state: Array, spans: _Span) -> tuple[Array, Array]:
    return _spans_forward(state, spans)[0]


def _spans_forward(state: Array, spans: _Span) -> tuple[tuple[Array, Array], tuple[Array, _Span]]:
    last, out, states = _scan_into(spans.v, _run_span, state, spans, reverse=False)
    return (last, out), (checkpoint_name(states, SAVED), spans)


def _spans_backward(saved: tuple[Array, _Span], gradients: tuple[Array, Array]) -> tuple[Array, _Span]:
    def run(d_state: Array, inputs: tuple[Array, _Span, Array]) -> Any:
        state, span, d_out = inputs
        d_state, d_span = jax.vjp(_run_span, state, span)[1]((d_state, d_out))
        return d_state, d_span[:-1]

    (states, spans), (d_last, d_out) = saved, gradients
    d_first, d_spans, _ = _scan_into(spans[:-1], run, d_last, (states, spans, d_out), reverse=True)
    return d_first, _Span._make([*d_spans, None])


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
    sizes: Sizes | None = None,
) -> tuple[Array, Array]:
    """Returns the outputs, shaped like `v`, and the last state, [batch, value heads, key size, value size].

    `q` and `k` are [batch, length, key heads, key size], and a key has a norm of at most 1. `v` is [batch, length,
    value heads, value size]; neighbouring value heads share a key head. `log_decay` (at most 0) and `beta` (0 to 1) are
    [batch, length, value heads]. The state is reset before each token that `starts` marks. Tokens outside `mask` leave
    it unchanged.
    """
    batch, length, heads, key_size = k.shape
    value_heads, value_size = v.shape[2:]
    chunk_size, span_size = sizes or sizes_for(target().platform)
    if chunk_size & (chunk_size - 1):
        raise ValueError(f"the chunk size {chunk_size} must be a power of two")
    if value_heads % heads:
        raise ValueError(f"the {heads} key heads must divide the {value_heads} value heads")
    size = min(chunk_size, 1 << (length - 1).bit_length())
    chunks = -(-length // size)
    spans = -(-chunks // max(span_size // size, 1))
    each = -(-chunks // spans)

    def in_chunks(x: Array) -> Array:
        """From [batch, length, any heads, ...] to [spans, chunks, batch × value heads, a chunk's tokens, ...]."""
        x = jnp.pad(x, [(0, 0), (0, spans * each * size - length)] + [(0, 0)] * (x.ndim - 2))
        x = jnp.moveaxis(x.reshape(batch, spans * each, size, *x.shape[2:]), (0, 2), (1, 3))
        x = jnp.stack([x] * (value_heads // x.shape[2]), 3)
        return x.reshape(spans, each, batch * value_heads, *x.shape[4:])

    mask = jnp.ones((batch, length), bool) if mask is None else jnp.asarray(mask, bool)
    starts = jnp.zeros_like(mask) if starts is None else jnp.asarray(starts, bool) & mask
    log_decay, beta = (jnp.where(mask[..., None], x.astype(jnp.float32), 0) for x in (log_decay, beta))
    q, k, v, log_decay, beta = map(in_chunks, (q.astype(v.dtype), k.astype(v.dtype), v, log_decay, beta))
    documents = jnp.cumsum(in_chunks(starts[..., None]), -1)
    shape = batch * value_heads, key_size, value_size
    first = jnp.zeros(shape, jnp.float32) if state is None else state.reshape(shape)
    last, out = _run_spans(first, _Span(q, k, v, log_decay, beta, documents))
    out = out.reshape(spans * each, batch, value_heads, size, value_size).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, -1, value_heads, value_size)[:, :length], last.reshape(batch, value_heads, *shape[1:])
