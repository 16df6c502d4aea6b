"""Attention one block of scores at a time, so that memory is linear in the length.

The forward pass keeps a running softmax and saves only each query's log-sum-exp; the backward pass
rebuilds each block from it. Both visit only the key blocks that a query block can see.

Shapes: n blocks of t tokens, b rows, h key-value heads, g query heads for each of those, d head size.
A block of queries is [b, h, g·t, d], which makes every product one batched matrix product.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.scores import MASKED, Scoring

Carry = TypeVar("Carry")

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


def blockwise_attention(
    q: Array, k: Array, v: Array, segments: Array, scoring: Scoring, block_size: int | None = None
) -> Array:
    batch, length, _, size = q.shape
    kv_heads = k.shape[2]
    count = -(-length // (block_size or (128 if jax.default_backend() == "cpu" else 512)))
    block = -(-length // count)
    padding = count * block - length

    def blocks(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).reshape(batch, count, block, kv_heads, -1, size)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(count, batch, kv_heads, -1, size)

    # Padding is a segment of its own, above all others, so it keeps ascending ids ascending.
    segments = jnp.pad(segments, ((0, 0), (0, padding)), constant_values=jnp.iinfo(segments.dtype).max)
    out = _attend(blocks(q), blocks(k), blocks(v), segments.reshape(batch, count, block).swapaxes(0, 1), scoring)
    out = out.reshape(count, batch, kv_heads, -1, block, size).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(batch, count * block, -1, size)[:, :length]


def visible_blocks(segments: Array, scoring: Scoring) -> Array:
    """[n, n] from segments [n, b, t]: whether, in any row, a query block may see anything in a key block."""
    count, _, block = segments.shape
    offset = (jnp.arange(count)[:, None] - jnp.arange(count)[None, :]) * block
    low, high = segments.min(-1), segments.max(-1)
    overlap = (low[:, None] <= high[None, :]) & (high[:, None] >= low[None, :])
    return scoring.reaches(offset - block + 1, offset + block - 1) & overlap.any(-1)


def _over_keys(visible: Array, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Folds `body` over the key blocks from the first visible one to the last."""
    if len(visible) == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(jnp.argmax(visible), len(visible) - jnp.argmax(visible[::-1]), body, carry)


def _logits(q: Array, k: Array, i: Array, j: Array, segments: Array, scoring: Scoring) -> tuple[Array, Array]:
    """The logits [b, h, g·t, t] of query block i on key block j, and their mask."""
    block = segments.shape[-1]
    index = jnp.arange(block)
    q_index, q_segments = (jnp.tile(x, q.shape[2] // block) for x in (i * block + index, segments[i]))
    mask = scoring.mask(q_index, j * block + index, q_segments, segments[j])
    return scoring.logits(_product("bhqd,bhkd->bhqk", q, k)), mask[:, None]


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Array, k: Array, v: Array, segments: Array, scoring: Scoring) -> Array:
    return _forward(q, k, v, segments, scoring)[0]


def _forward(q: Array, k: Array, v: Array, segments: Array, scoring: Scoring) -> tuple[Array, tuple[Array, ...]]:
    def query_block(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        i, q_i, visible = inputs

        def key_block(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = carry
            logits, mask = _logits(q_i, k[j], i, j, segments, scoring)
            logits = jnp.where(mask, logits, MASKED)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            # A query sees itself at least, and that block's rescaling wipes out any wholly masked one before it.
            weights, rescale = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
            out = out * rescale + _product("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[j])
            return new_peak, total * rescale + weights.sum(-1, keepdims=True), out

        out = jnp.zeros_like(q_i, jnp.float32)
        peak, total, out = _over_keys(visible, key_block, (out[..., :1] + MASKED, out[..., :1], out))
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = lax.map(query_block, (jnp.arange(len(q)), q, visible_blocks(segments, scoring)))
    return out, (q, k, v, segments, out, log_total)


def _backward(scoring: Scoring, saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, segments, out, log_total = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out, -1, keepdims=True)

    def query_block(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        i, q_i, d_out_i, log_total_i, expected_i, visible = inputs

        def key_block(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq_i, dk, dv = carry
            logits, mask = _logits(q_i, k[j], i, j, segments, scoring)
            weights = jnp.exp(jnp.where(mask, logits, MASKED) - log_total_i)
            d_weights = _product("bhqd,bhkd->bhqk", d_out_i, v[j])
            d_products = (weights * (d_weights - expected_i) * scoring.slope(logits)).astype(q.dtype)
            return (
                dq_i + _product("bhqk,bhkd->bhqd", d_products, k[j]),
                _add_at(dk, j, _product("bhqk,bhqd->bhkd", d_products, q_i)),
                _add_at(dv, j, _product("bhqk,bhqd->bhkd", weights.astype(v.dtype), d_out_i)),
            )

        dq_i, dk, dv = _over_keys(visible, key_block, (jnp.zeros_like(q_i, jnp.float32), *d_kv))
        return (dk, dv), dq_i.astype(q.dtype)

    (dk, dv), dq = lax.scan(
        query_block,
        (jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)),
        (jnp.arange(len(q)), q, d_out, log_total, expected, visible_blocks(segments, scoring)),
    )
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


def _add_at(blocks: Array, index: Array, block: Array) -> Array:
    # `.at[index].add` would be a scatter, which is slower than an update in place.
    return lax.dynamic_update_index_in_dim(blocks, blocks[index] + block, index, 0)


_attend.defvjp(_forward, _backward)
