"""The one attention function, and the back ends that it chooses from."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from easylaunch_kernels.blockwise import blockwise_attention
from easylaunch_kernels.scores import Scoring
from easylaunch_kernels.vanilla import vanilla_attention

FEATURES = frozenset({"bidirectional", "segments", "window", "soft_cap"})


@dataclass(frozen=True)
class Backend:
    function: Callable[[Array, Array, Array, Array, Scoring], Array]
    features: frozenset[str]


BACKENDS = {
    "vanilla": Backend(vanilla_attention, FEATURES),
    "blockwise": Backend(blockwise_attention, FEATURES),
}


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    segments: Array | None = None,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
    scale: float | None = None,
    backend: str = "blockwise",
) -> Array:
    """Self-attention with a float32 softmax.

    `q` is [batch, length, heads, size]; `k` and `v` may have fewer heads, each shared by a group of query heads.
    A token sees the tokens with its own id in `segments` [batch, length] that are less than `window` places away.
    `scale` is 1/√size by default. A back end that lacks a feature of the call raises ValueError.
    """
    if q.ndim != 4 or k.shape != v.shape or k.shape[:2] + k.shape[3:] != q.shape[:2] + q.shape[3:]:
        raise ValueError(f"q, k and v must differ only in q's number of heads: {q.shape}, {k.shape}, {v.shape}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads do not divide into groups for {k.shape[2]} key-value heads")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    options = {"segments": segments, "window": window, "soft_cap": soft_cap, "bidirectional": None if causal else True}
    needs = {name for name, value in options.items() if value is not None}
    able = [name for name, candidate in BACKENDS.items() if needs <= candidate.features]
    if backend not in able:
        fault = (
            f"lacks {', '.join(sorted(needs - BACKENDS[backend].features))}" if backend in BACKENDS else "is unknown"
        )
        raise ValueError(f"attention back end {backend!r} {fault}. Use one of: {', '.join(able)}")
    segments = jnp.zeros(q.shape[:2], jnp.int32) if segments is None else jnp.asarray(segments, jnp.int32)
    scoring = Scoring(q.shape[-1] ** -0.5 if scale is None else scale, causal, window, soft_cap)
    return BACKENDS[backend].function(q, k, v, segments, scoring)
