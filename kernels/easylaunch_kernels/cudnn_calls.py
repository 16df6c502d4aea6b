"""The only use of JAX's private interface to cuDNN: attention over documents that are given by their offsets.

These are the primitives under its `dot_product_attention`. That function gives no separate backward pass, and in
JAX 0.10 scales the keys' offsets by the queries' heads, which is wrong for grouped queries.
"""

import inspect
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as private

from easylaunch_kernels.scores import Scoring

# A JAX that can modify scores needs to be told that we do not. One that cannot refuses those parameters.
_TAKES_SCORE_MOD = "score_mod" in inspect.signature(private.dot_product_attention).parameters
_NO_SCORE_MOD = {"score_mod_name": None, "score_mod_jaxpr": None} if _TAKES_SCORE_MOD else {}


def _operands(q: Array, k: Array, v: Array, offsets: Array) -> list[Array]:
    """Builds cuDNN's operands.

    cuDNN reads flat lists, with offsets in array elements. JAX infers their capacity from a [rows, capacity] shape.
    """
    rows = len(q)
    unused = jnp.zeros(0, q.dtype)
    lengths = jnp.diff(offsets).reshape(rows, -1)
    starts = jnp.pad(offsets, (0, rows - 1), mode="edge").reshape(rows, -1)
    q_starts, k_starts = (starts * (x.shape[2] * x.shape[3]) for x in (q, k))
    return [q, k, v, unused, lengths, lengths, q_starts, k_starts, unused, unused]


def _parameters(scoring: Scoring, length: int) -> dict[str, Any]:
    return {
        "scale": float(scoring.scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # No bias, and no bias gradient.
        "mask_type": private.MaskType.PADDING_CAUSAL if scoring.causal else private.MaskType.PADDING,
        "layout": private.AttentionLayout.BTNH.value,
        "sliding_window_length": scoring.window if scoring.window and scoring.window < length else None,
        **_NO_SCORE_MOD,
    }


def forward(q: Array, k: Array, v: Array, offsets: Array, scoring: Scoring) -> tuple[Array, Array]:
    """The output, and the softmax's statistics: [documents, heads, length]. `offsets` are in tokens."""
    operands, parameters = _operands(q, k, v, offsets), _parameters(scoring, q.shape[1])
    out, statistics = private._dot_product_attention_fwd_p.bind(*operands, **parameters, is_training=True)
    return out, statistics


def backward(
    q: Array, k: Array, v: Array, offsets: Array, out: Array, statistics: Array, d_out: Array, scoring: Scoring
) -> tuple[Array, ...]:
    """dq, dk and dv."""
    operands, parameters = _operands(q, k, v, offsets), _parameters(scoring, q.shape[1])
    return tuple(private._dot_product_attention_bwd_p.bind(*operands, statistics, out, d_out, **parameters))
