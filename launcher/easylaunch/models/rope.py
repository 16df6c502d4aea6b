"""Rotary position embeddings, with Hugging Face's pairing: feature i rotates with feature i + size/2."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from easylaunch.models.settings import RopeScaling

Rotation = tuple[Array, Array]


def frequencies(size: int, theta: float, scaling: RopeScaling | None, long: bool = False) -> np.ndarray:
    """The rotation frequency of each pair. `long` picks longrope's factors for documents past the original length."""
    base = theta ** (-np.arange(0, size, 2) / size)
    if scaling is None:
        return base
    if scaling.rope_type == "longrope":
        return base / np.array(scaling.long_factor if long else scaling.short_factor)
    if scaling.rope_type == "proportional":
        return np.where(np.arange(len(base)) < scaling.partial_rotary_factor * size // 2, base / scaling.factor, 0)
    kept = np.zeros_like(base)
    if scaling.rope_type == "llama3":
        turns = scaling.original_max_position_embeddings * base / (2 * np.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    elif scaling.rope_type == "yarn":
        # The pairs that make beta_fast and beta_slow full rotations over the original length.
        first, last = (
            size / 2 * math.log(scaling.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - (np.arange(len(base)) - first) / (last - first or 1e-3)
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / scaling.factor)


def rotation(positions: Array, size: int, theta: float, scaling: RopeScaling | None, ends: Array | None) -> Rotation:
    """Returns cosines and sines, each [batch, length, 1, size/2].

    `ends` gives longrope each document's last position, for when `positions` covers only part of the document.
    """
    inv_freq = jnp.asarray(frequencies(size, theta, scaling), jnp.float32)
    if scaling is not None and scaling.rope_type == "longrope":
        is_long = (_last_positions(positions) if ends is None else ends) >= scaling.original_max_position_embeddings
        long_inv_freq = frequencies(size, theta, scaling, long=True).astype(np.float32)
        inv_freq = jnp.where(is_long[:, :, None, None], long_inv_freq, inv_freq)
    angles = positions[:, :, None, None].astype(jnp.float32) * inv_freq
    magnitude = scaling.magnitude if scaling else 1.0
    return magnitude * jnp.cos(angles), magnitude * jnp.sin(angles)


def _last_positions(positions: Array) -> Array:
    """For each token, the last position of its own document, regardless of what else is packed in the row."""
    index = jnp.arange(positions.shape[1])
    goes_on = jnp.roll(positions, -1, 1) == positions + 1
    return positions + lax.cummin(jnp.where(goes_on, index[-1], index), 1, reverse=True) - index


def query_growth(positions: Array, scaling: RopeScaling) -> Array:
    """Llama 4's factor on the queries past the original length, [batch, length, 1, 1]."""
    lengths = jnp.maximum(positions, 0) // scaling.original_max_position_embeddings
    return 1 + scaling.llama_4_scaling_beta * jnp.log1p(lengths.astype(jnp.float32))[..., None, None]


def rotate(x: Array, rotation: Rotation) -> Array:
    """Applies RoPE to `x`. With partial rotary embeddings, the remaining features are unchanged."""
    cos, sin = rotation
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x.dtype)
