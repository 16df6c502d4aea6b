"""FlashAttention-2 for GPUs, in Pallas, lowered through Triton.

Three kernels: the forward pass, dq, and dk with dv. Each program holds one large block and streams small blocks of
the other side past it, from the first that it can see to the last. No two programs write the same place, so there
are no atomics and the result repeats bit for bit.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from easylaunch_kernels.padding import needed_segments, pad, round_up, segment_ids
from easylaunch_kernels.scores import MASKED, SAVED, Scoring, Tuning
from easylaunch_kernels.tiles import cut, visible

Ref = Any
_LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.
_SMALLEST = 16  # Of a matrix product's sides, in Triton.


@dataclass(frozen=True)
class _Plan:
    scoring: Scoring
    held: int
    """Tokens in the block that a program holds."""
    interpret: bool

    def streamed(self, backward: bool) -> int:
        """The backward kernels keep more in registers, so their blocks are smaller."""
        return max(self.held // (4 if backward else 2), _SMALLEST)


def flash_attention(q: Array, k: Array, v: Array, segments: Array | None, scoring: Scoring, tuning: Tuning) -> Array:
    _, length, _, head_size = q.shape
    size = max(pl.next_power_of_2(head_size), _SMALLEST)
    # A held block of 32 KiB, with the streamed ones, fits the shared memory of every GPU since Ampere.
    held = tuning.block_size or min(2**15 // (size * q.dtype.itemsize), 128)
    held = max(min(pl.next_power_of_2(held), pl.next_power_of_2(length)), _SMALLEST)
    padded = round_up(length, held)
    segments = needed_segments(segments, q, padded, scoring.causal)
    q, k, v = (pad(x, padded, size) for x in (q, k, v))
    return _attend(q, k, v, segments, _Plan(scoring, held, tuning.interpret))[:, :length, :, :head_size]


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(
    plan: _Plan, rows: Array, columns: Array, at: tuple[Any, Any], ids: Ref, keys_first: bool
) -> tuple[Array, Array]:
    """The logits of a block, and those masked and in base 2. `at` is where its rows and its columns start."""
    logits = plan.scoring.logits(_dot(rows, columns.T))
    distance = (at[0] + jnp.arange(len(rows)))[:, None] - (at[1] + jnp.arange(len(columns)))[None, :]
    distance = -distance if keys_first else distance
    mask = plan.scoring.reaches(distance, distance)
    if ids is not None:
        mask &= ids[pl.ds(at[0], len(rows))][:, None] == ids[pl.ds(at[1], len(columns))][None, :]
    return logits, jnp.where(mask, logits * _LOG2_E, MASKED)


def _forward_kernel(
    span: Ref, ids: Ref, q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, log_ref: Ref, *, plan: _Plan
) -> None:
    q, start, step = q_ref[...], pl.program_id(0) * plan.held, plan.streamed(backward=False)

    def key_block(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, out), keys = carry, pl.ds(j * step, step)
        _, logits = _scores(plan, q, k_ref[keys, :], (start, j * step), ids, keys_first=False)
        new_peak = jnp.maximum(peak, logits.max(1))
        weights, rescale = jnp.exp2(logits - new_peak[:, None]), jnp.exp2(peak - new_peak)
        return new_peak, total * rescale + weights.sum(1), out * rescale[:, None] + _dot(weights, v_ref[keys, :])

    zeros = jnp.zeros(plan.held, jnp.float32)
    peak, total, out = lax.fori_loop(
        span[0], span[1], key_block, (zeros + MASKED, zeros, jnp.zeros(q.shape, jnp.float32))
    )
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    log_ref[...] = peak + jnp.log2(total)


def _dq_kernel(span: Ref, ids: Ref, *refs: Ref, plan: _Plan) -> None:
    q_ref, k_ref, v_ref, d_out_ref, log_ref, expected_ref, dq_ref = refs
    q, d_out, log_total, expected = q_ref[...], d_out_ref[...], log_ref[...][:, None], expected_ref[...][:, None]
    start, step = pl.program_id(0) * plan.held, plan.streamed(backward=True)

    def key_block(j: Array, dq: Array) -> Array:
        k, v = k_ref[pl.ds(j * step, step), :], v_ref[pl.ds(j * step, step), :]
        logits, masked = _scores(plan, q, k, (start, j * step), ids, keys_first=False)
        return dq + _dot(jnp.exp2(masked - log_total) * (_dot(d_out, v.T) - expected) * plan.scoring.slope(logits), k)

    dq_ref[...] = lax.fori_loop(span[0], span[1], key_block, jnp.zeros(q.shape, jnp.float32)).astype(dq_ref.dtype)


def _dkv_kernel(span: Ref, ids: Ref, *refs: Ref, plan: _Plan) -> None:
    """One key-value head, over all the query heads that share it. Blocks of scores are [keys, queries]."""
    q_ref, k_ref, v_ref, d_out_ref, log_ref, expected_ref, dk_ref, dv_ref = refs
    k, v, start, step = k_ref[...], v_ref[...], pl.program_id(0) * plan.held, plan.streamed(backward=True)

    def query_block(head: Array, i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = pl.ds(i * step, step)
        q, d_out = q_ref[queries, head, :], d_out_ref[queries, head, :]
        logits, masked = _scores(plan, k, q, (start, i * step), ids, keys_first=True)
        weights = jnp.exp2(masked - log_ref[head, queries][None, :])
        d_logits = weights * (_dot(v, d_out.T) - expected_ref[head, queries][None, :])
        return carry[0] + _dot(d_logits * plan.scoring.slope(logits), q), carry[1] + _dot(weights, d_out)

    def query_head(head: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.fori_loop(span[0], span[1], partial(query_block, head), carry)

    zeros = jnp.zeros(k.shape, jnp.float32)
    dk, dv = lax.fori_loop(0, q_ref.shape[1], query_head, (zeros, zeros))
    dk_ref[...], dv_ref[...] = dk.astype(dk_ref.dtype), dv.astype(dv_ref.dtype)


def spans(segments: Array, scoring: Scoring, held: int, streamed: int, holds_keys: bool) -> Array:
    """[rows, held blocks, 2]: the first streamed block that each can see, and the one after the last."""
    large, small = cut(segments, held), cut(segments, streamed)
    seen = visible(small, large, scoring).T if holds_keys else visible(large, small, scoring).transpose(2, 0, 1)
    return jnp.stack([seen.argmax(-1), seen.shape[-1] - seen[..., ::-1].argmax(-1)], -1).astype(jnp.int32)


def _launch(
    kernel: Any, plan: _Plan, segments: Array | None, inputs: list[tuple[Array, Any]], outputs: list[tuple[Any, Any]]
) -> Any:
    """The grid is (held block, row, head). Each input and output comes with its BlockSpec."""
    like, holds_keys = outputs[0][0], kernel is _dkv_kernel
    rows, length, heads, size = like.shape
    step = plan.streamed(backward=kernel is not _forward_kernel)
    span = spans(segment_ids(segments, like, length), plan.scoring, plan.held, step, holds_keys)
    ids = None if segments is None else pl.BlockSpec((None, length), lambda i, b, h: (b, 0))
    return pl.pallas_call(
        partial(kernel, plan=plan),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        grid=(length // plan.held, rows, heads),
        in_specs=[pl.BlockSpec((None, None, 2), lambda i, b, h: (b, i, 0)), ids, *(spec for _, spec in inputs)],
        out_specs=[spec for _, spec in outputs],
        compiler_params=triton.CompilerParams(num_warps=8 if plan.held * size >= 2**14 else 4, num_stages=2),
        interpret=plan.interpret,
        name=f"flash{kernel.__name__.removesuffix('_kernel')}",
    )(span, segments, *(x for x, _ in inputs))


def _query_specs(q: Array, k: Array, held: int) -> tuple[Any, Any, Any]:
    """For a program that holds queries: its block, all of its head's keys, and one number for each query."""
    _, length, heads, size = q.shape
    group = heads // k.shape[2]
    return (
        pl.BlockSpec((None, held, None, size), lambda i, b, h: (b, i, h, 0)),
        pl.BlockSpec((None, length, None, size), lambda i, b, h: (b, 0, h // group, 0)),
        pl.BlockSpec((None, None, held), lambda i, b, h: (b, h, i)),
    )


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Array, k: Array, v: Array, segments: Array | None, plan: _Plan) -> Array:
    return _forward(q, k, v, segments, plan)[0]


def _forward(q: Array, k: Array, v: Array, segments: Array | None, plan: _Plan) -> tuple[Array, tuple]:
    block, whole, numbers = _query_specs(q, k, plan.held)
    log_total = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    results = _launch(
        _forward_kernel, plan, segments, [(q, block), (k, whole), (v, whole)], [(q, block), (log_total, numbers)]
    )
    out, log_total = (checkpoint_name(x, SAVED) for x in results)
    return out, (q, k, v, segments, out, log_total)


def _backward(plan: _Plan, saved: tuple, d_out: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, segments, out, log_total = saved
    _, length, heads, size = q.shape
    expected = jnp.sum(d_out.astype(jnp.float32) * out, -1).swapaxes(1, 2)
    arrays, (block, whole, numbers) = (q, k, v, d_out, log_total, expected), _query_specs(q, k, plan.held)
    specs = block, whole, whole, block, numbers, numbers
    (dq,) = _launch(_dq_kernel, plan, segments, list(zip(arrays, specs, strict=True)), [(q, block)])
    group = pl.BlockSpec((None, length, heads // k.shape[2], size), lambda i, b, h: (b, 0, h, 0))
    group_numbers = pl.BlockSpec((None, heads // k.shape[2], length), lambda i, b, h: (b, h, 0))
    specs = group, block, block, group, group_numbers, group_numbers
    dk, dv = _launch(_dkv_kernel, plan, segments, list(zip(arrays, specs, strict=True)), [(k, block), (v, block)])
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)
