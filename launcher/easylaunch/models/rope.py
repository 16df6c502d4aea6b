"""Rotary position embeddings, with Hugging Face's pairing: feature i turns with feature i + size/2."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from easylaunch.models.settings import RopeScaling

Rotation = tuple[Array, Array]


def frequencies(size: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    base = theta ** (-np.arange(0, size, 2) / size)
    if scaling is None:
        return base
    turns = scaling.original_max_position_embeddings * base / (2 * np.pi)
    kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    return base * (kept + (1 - kept) / scaling.factor)


def rotation(positions: Array, frequencies: np.ndarray) -> Rotation:
    """Cosines and sines, [batch, length, 1, size/2]."""
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, rotation: Rotation) -> Array:
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
