"""Weights of 8 or 4 bits. A matrix becomes `codes`, and a float32 scale for each block of neighbours in a row.

These functions take NumPy's arrays and JAX's alike, with any leading axes.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

CODES, SCALES = "_codes", "_scales"
"""What is added to the name of the weight that they stand for."""
# QLoRA's NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, with an exact zero.
_NORMAL_FLOAT = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], np.float32)  # fmt: skip


class Format(NamedTuple):
    name: str
    per_byte: int
    widest_block: int | None
    """None for a whole row."""

    def block(self, inputs: int) -> int:
        return math.gcd(inputs, self.widest_block or inputs)


FORMATS = {
    one.name: one
    for one in (Format("int8", 1, None), Format("int8_block", 1, 64), Format("int4", 2, 64), Format("nf4", 2, 64))
}


class Codes(nnx.Variable):
    """Each byte stands for `per_byte` of the model's parameters. Like `Scales`, it never trains."""


class Scales(nnx.Variable):
    pass


def _blocks(weight: Any, block: int) -> Any:
    return weight.astype(np.float32).reshape(*weight.shape[:-1], -1, block)


def scales_of(weight: Any, format: Format, block: int) -> Any:
    xp, blocks = weight.__array_namespace__(), _blocks(weight, block)
    high, low = blocks.max(-1), blocks.min(-1)
    if format.name == "int4":  # The largest gets the code -8, whatever its sign, so that no code goes unused.
        return xp.where(high > -low, high, low) / np.float32(-8)
    return xp.maximum(high, -low) / np.float32(1 if format.name == "nf4" else 127)


def codes_of(weight: Any, format: Format, block: int) -> Any:
    """Of two neighbours in a byte, the first has the low bits."""
    xp, scales = weight.__array_namespace__(), scales_of(weight, format, block)[..., None]
    scaled = (_blocks(weight, block) / xp.where(scales == 0, np.float32(1), scales)).reshape(weight.shape)
    if format.per_byte == 1:
        return xp.round(scaled).astype(np.int8)
    if format.name == "nf4":
        codes: Any = sum((scaled > (a + b) / 2).astype(np.uint8) for a, b in itertools.pairwise(_NORMAL_FLOAT))
    else:
        codes = xp.minimum(xp.round(scaled) + 8, 15).astype(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def dequantized(codes: Any, scales: Any, format: Format, gathers: bool = True) -> Any:
    """In float32. A TPU does without `gathers`, which are slow there."""
    xp = np if isinstance(codes, np.ndarray) else jnp
    if format.per_byte == 2:
        codes = ((codes[..., None] >> np.array([0, 4], np.uint8)) & 15).reshape(*codes.shape[:-1], -1)
    if format.name == "nf4" and gathers:
        values = xp.take(_NORMAL_FLOAT, codes, mode="clip")
    elif format.name == "nf4":
        levels = list(_NORMAL_FLOAT)
        for bit in (1, 2, 4, 8):
            levels = [xp.where((codes & bit) > 0, on, off) for off, on in zip(levels[::2], levels[1::2], strict=True)]
        (values,) = levels
    else:
        values = codes.astype(np.float32) - (8 if format.name == "int4" else 0)
    return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)
