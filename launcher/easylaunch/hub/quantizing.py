"""Quantizes weights as they are read, slice by slice, and restores them for an export."""

from collections.abc import Callable
from typing import Any

import numpy as np

from easylaunch.hub.names import STACK
from easylaunch.hub.tensors import Index, Tensor, Tensors
from easylaunch.models.quantization import CODES, FORMATS, SCALES, Format, codes_of, dequantized, scales_of


def _derived(matrix: Tensor, format: Format, make: Callable[..., Any], share: int) -> Tensor:
    """Each of its columns stands for `share` of the matrix's. A slice is read out to the ends of its blocks."""
    block = format.block(matrix.shape[1])

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        start, stop = columns.start * share // block * block, -(-columns.stop * share // block) * block
        made = make(matrix.read((rows, slice(start, stop))).astype(np.float32), format, block)
        return np.asarray(made[:, columns.start - start // share : columns.stop - start // share])

    return Tensor((matrix.shape[0], matrix.shape[1] // share), read)


def quantized(tensors: Tensors, name: str, format: Format) -> Tensor:
    """`name` is that of one layer's codes or scales."""
    matrix = tensors[whole_name(name)]
    if name.endswith(CODES):
        return _derived(matrix, format, codes_of, format.per_byte)
    return _derived(matrix, format, scales_of, format.block(matrix.shape[1]))


def whole_name(name: str) -> str:
    return name.removesuffix(CODES).removesuffix(SCALES)


def restored(codes: Tensor, scales: Tensor, format: Format) -> Tensor:
    def read(index: Index) -> np.ndarray:
        bounds = index[0].start, index[0].stop
        own = codes.rows(*bounds).whole().astype(np.int8 if format.per_byte == 1 else np.uint8)
        return np.asarray(dequantized(own, scales.rows(*bounds).whole(), format)[:, index[1]])

    return Tensor((codes.shape[0], codes.shape[1] * format.per_byte), read)


def is_rounded(name: str, dimensions: int) -> bool:
    """Whether model.quantization is meant for this weight of one layer's."""
    return name.startswith(STACK) and name.endswith(".weight") and dimensions == 2


def as_trained(tensors: Tensors, base: Tensors, format_name: str) -> Tensors:
    """A run's weights, with the rounding that it trained on. `base` has those that its checkpoint leaves out."""
    format = FORMATS[format_name]
    layers = [name for name, one in base.items() if is_rounded(name, len(one.shape)) and name not in tensors]
    both = {name + part: quantized(base, name + part, format) for name in layers for part in (CODES, SCALES)} | tensors
    whole = {whole_name(name) for name in both if name.endswith(CODES)}
    others = {name: tensor for name, tensor in both.items() if whole_name(name) == name}
    return others | {name: restored(both[name + CODES], both[name + SCALES], format) for name in whole}
