"""Quantizes weights as they are read, slice by slice, and dequantizes them for an export."""

from collections.abc import Callable
from typing import Any

import numpy as np

from easylaunch.hub.experts import fused_name
from easylaunch.hub.names import STACK
from easylaunch.hub.tensors import Index, Tensor, Tensors
from easylaunch.models.quantization import (
    CODES,
    FORMATS,
    SCALES,
    Format,
    codes_of,
    dequantized,
    is_quantizable,
    scales_of,
)


def _derived(matrix: Tensor, format: Format, make: Callable[..., Any], share: int) -> Tensor:
    """A lazy tensor of the codes or scales of `matrix`, with one column for every `share` of the matrix's.

    Each read is widened to whole quantization blocks.
    """
    block = format.block(matrix.shape[-1])

    def read(index: Index) -> np.ndarray:
        *rows, columns = index
        start = columns.start * share // block * block
        stop = -(-columns.stop * share // block) * block
        made = make(matrix.read((*rows, slice(start, stop))).astype(np.float32), format, block)
        return np.asarray(made[..., columns.start - start // share : columns.stop - start // share])

    return Tensor((*matrix.shape[:-1], matrix.shape[-1] // share), read)


def quantized(tensors: Tensors, name: str, format: Format) -> Tensor:
    """Returns one layer's codes or scales, whichever `name` names, computed lazily from the full weight."""
    matrix = tensors[whole_name(name)]
    if name.endswith(CODES):
        return _derived(matrix, format, codes_of, format.per_byte)
    return _derived(matrix, format, scales_of, format.block(matrix.shape[-1]))


def whole_name(name: str) -> str:
    return name.removesuffix(CODES).removesuffix(SCALES)


def restored(codes: Tensor, scales: Tensor, format: Format) -> Tensor:
    def read(index: Index) -> np.ndarray:
        whole_codes, whole_scales = (one.read((*index[:-1], slice(0, one.shape[-1]))) for one in (codes, scales))
        own = whole_codes.astype(np.int8 if format.per_byte == 1 else np.uint8)
        return np.asarray(dequantized(own, whole_scales, format)[..., index[-1]])

    return Tensor((*codes.shape[:-1], codes.shape[-1] * format.per_byte), read)


def is_rounded(name: str, dimensions: int) -> bool:
    """Whether model.quantization applies to this per-layer weight."""
    is_matrix = dimensions == (3 if fused_name(name) else 2) and name.endswith(".weight")
    return name.startswith(STACK) and is_matrix and is_quantizable(name)


def as_trained(tensors: Tensors, base: Tensors, format_name: str) -> Tensors:
    """A quantized run's weights, dequantized to the values that it trained with.

    `base` supplies the weights that the checkpoint leaves out, which are quantized first.
    """
    format = FORMATS[format_name]
    layers = [name for name, one in base.items() if is_rounded(name, len(one.shape)) and name not in tensors]
    packed = [name + suffix for name in layers for suffix in (CODES, SCALES)]
    both = {name: quantized(base, name, format) for name in packed} | tensors
    whole = {whole_name(name) for name in both if name.endswith(CODES)}
    others = {name: tensor for name, tensor in both.items() if whole_name(name) == name}
    return others | {name: restored(both[name + CODES], both[name + SCALES], format) for name in whole}
