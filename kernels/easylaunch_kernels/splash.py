"""JAX's splash kernel, for TPUs. It skips the blocks that causality or the window masks, but not the segments'."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from easylaunch_kernels.padding import needed_segments, pad, round_up
from easylaunch_kernels.scores import SAVED, Scoring, Tuning

_LANES = 128


def splash_attention(q: Array, k: Array, v: Array, segments: Array | None, scoring: Scoring, tuning: Tuning) -> Array:
    _, length, heads, size = q.shape
    count = -(-length // (tuning.block_size or 512))
    block = round_up(-(-length // count), _LANES)
    padded = round_up(length, block)
    reach = None if scoring.window is None else scoring.window - 1
    mask: splash.Mask
    if scoring.window is not None:
        mask = splash.LocalMask((padded, padded), (reach, 0 if scoring.causal else reach), 0)
    else:
        mask = (splash.CausalMask if scoring.causal else splash.FullMask)((padded, padded))
    # Its fused backward pass is left off: that keeps a dq for each key block, which is quadratic in the length.
    sizes = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**dict.fromkeys(sizes, block)),  # type: ignore[arg-type]
        attn_logits_soft_cap=scoring.soft_cap,
        residual_checkpoint_name=SAVED,
        interpret=tuning.interpret,
    )
    segments = needed_segments(segments, q, padded, scoring.causal)
    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)
    arrays = (pad(x, padded).swapaxes(1, 2) for x in (scaled, k, v))
    out = jax.vmap(kernel)(*arrays, None if segments is None else splash.SegmentIds(segments, segments))
    return out.swapaxes(1, 2)[:, :length, :, :size]
