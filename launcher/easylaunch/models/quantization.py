"""Weight quantization to 8 or 4 bits. A matrix becomes integer `codes` and a float32 scale per block of a row.

These functions take NumPy or JAX arrays, with any leading axes.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

CODES, SCALES = "_codes", "_scales"
"""Suffixes added to a weight's name to name its codes and its scales."""
# QLoRA's NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, with an exact zero.
_NORMAL_FLOAT = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], np.float32)  # fmt: skip


class Format(NamedTuple):
    name: str
    per_byte: int
    widest_block: int | None
    """The most weights that share one scale. None means a whole row."""

    def block(self, inputs: int) -> int:
        return math.gcd(inputs, self.widest_block or inputs)


FORMATS = {
    one.name: one
    for one in (Format("int8", 1, None), Format("int8_block", 1, 64), Format("int4", 2, 64), Format("nf4", 2, 64))
}


class Codes(nnx.Variable):
    """Quantized weights, `per_byte` to a byte. Like `Scales`, they are never trained."""


class Scales(nnx.Variable):
    pass


def _blocks(weight: Any, block: int) -> Any:
    return weight.astype(np.float32).reshape(*weight.shape[:-1], -1, block)


def scales_of(weight: Any, format: Format, block: int) -> Any:
    xp, blocks = weight.__array_namespace__(), _blocks(weight, block)
    high, low = blocks.max(-1), blocks.min(-1)
    if format.name == "int4":  # The largest magnitude gets the code -8, whatever its sign, so no code goes unused.
        return xp.where(high > -low, high, low) / np.float32(-8)
    return xp.maximum(high, -low) / np.float32(1 if format.name == "nf4" else 127)


def codes_of(weight: Any, format: Format, block: int) -> Any:
    """Quantizes `weight`. 4-bit codes are packed in pairs, with the first in the low bits."""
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
    """Returns the float32 weight. With `gathers=False`, nf4 is decoded without a gather, which is slow on a TPU."""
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


def is_quantizable(name: str) -> bool:
    """False for a layer's narrow matrices that route or gate. They would save no memory, and are sensitive."""
    return not name.endswith(
        (".mlp.gate.weight", ".shared_expert_gate.weight", ".in_proj_a.weight", ".in_proj_b.weight")
    )
