"""Reads models that are published in MXFP4 or in FP8, as float32, slice by slice."""

import json
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from easylaunch.errors import ConfigError
from easylaunch.hub.quantized_configs import fp8_block
from easylaunch.hub.tensors import Index, Tensor, Tensors, from_safetensors

_DTYPES = {"U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_BLOCK = 32
_ACTIVATION_SCALE = re.compile(r"[._](activation|input|output|[qkv]|kv)_scale(_ub)?$")
"""The scales with which a server would quantize activations and its cache. Nothing here does."""


def dequantized_tensors(paths: Sequence[Path], quantization: dict[str, Any], where: str) -> Tensors:
    """The tensors of `paths`, with each quantized weight in place of its codes and scales."""
    tensors = from_safetensors(paths)
    raw = {name: tensor for path in paths for name, tensor in _raw_tensors(path).items()}
    for name in list(tensors):
        # Both names mean a factor that the codes are multiplied by.
        if (weight := re.sub("_scale(_inv)?$", "", name)) != name and weight in raw:
            scales = raw.get(name, tensors[name])
            del tensors[name]
            tensors[weight] = _from_fp8(raw[weight], scales, fp8_block(quantization), f"{where}: {name}")
        elif _ACTIVATION_SCALE.search(name):
            del tensors[name]
        elif name.endswith("_blocks") and {name, (weight := name.removesuffix("_blocks")) + "_scales"} <= raw.keys():
            del tensors[name], tensors[f"{weight}_scales"]
            tensors[weight] = _from_mxfp4(raw[name], raw[f"{weight}_scales"], f"{where}: {name}").swapped(1, 2)
    return tensors


def _raw_tensors(path: Path) -> Tensors:
    """The tensors whose dtypes safetensors does not give to NumPy. `from_safetensors` has checked the header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def read(about: dict[str, Any], index: Index) -> np.ndarray:
        mapped = np.memmap(path, np.uint8, "r", start + about["data_offsets"][0], tuple(about["shape"]))
        return np.array(mapped[index]).view(_DTYPES[about["dtype"]])

    own = {name: about for name, about in header.items() if name != "__metadata__" and about["dtype"] in _DTYPES}
    return {name: Tensor(tuple(about["shape"]), partial(read, about)) for name, about in own.items()}


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _from_fp8(codes: Tensor, scales: Tensor, block: Sequence[int] | None, subject: str) -> Tensor:
    """Each block has one scale, and the last blocks may be partial. With no `block`, each row or matrix has one."""
    matrices = codes.shape[:-2]
    if block is None or math.prod(scales.shape) == math.prod(matrices):
        block = codes.shape[-2:] if math.prod(scales.shape) == math.prod(matrices) else (1, *codes.shape[-1:])
    grid = tuple(-(-size // side) for size, side in zip(codes.shape[-2:], block, strict=False))
    if len(grid) != 2 or _without_ones(scales.shape) != _without_ones((*matrices, *grid)):
        raise ConfigError(f"{subject} is {scales.shape}, which does not fit weight_block_size. Fetch the model again.")
    if scales.shape != (*matrices, *grid):
        scales = Tensor.of(scales.whole().reshape(*matrices, *grid))

    def read(index: Index) -> np.ndarray:
        rows, columns = (np.arange(part.start, part.stop) // side for part, side in zip(index[-2:], block, strict=True))
        own = scales.read((*index[:-2], slice(0, grid[0]), slice(0, grid[1])))
        factors = np.exp2(own - np.float32(127)) if own.dtype == np.uint8 else own.astype(np.float32)
        return np.asarray(codes.read(index).astype(np.float32) * factors[..., rows, :][..., columns])

    return Tensor(codes.shape, read)


def _from_mxfp4(codes: Tensor, exponents: Tensor, subject: str) -> Tensor:
    """A block is 32 values of a row, two to a byte with the first in the low bits, times one power of two."""
    if len(codes.shape) != 4 or codes.shape != (*exponents.shape, _FP4_BLOCK // 2):
        raise ConfigError(f"{subject} is {codes.shape}, which does not fit its scales. Fetch the model again.")

    def read(index: Index) -> np.ndarray:
        *outer, columns = index
        blocks = slice(columns.start // _FP4_BLOCK, -(-columns.stop // _FP4_BLOCK))
        pairs = codes.read((*outer, blocks, slice(0, _FP4_BLOCK // 2)))
        values = _FP4[np.stack([pairs & 15, pairs >> 4], -1)].reshape(*pairs.shape[:-1], _FP4_BLOCK)
        rows = np.ldexp(values, exponents.read((*outer, blocks)).astype(np.int32)[..., None] - 127)
        first = blocks.start * _FP4_BLOCK
        return np.asarray(rows.reshape(*pairs.shape[:-2], -1)[..., columns.start - first : columns.stop - first])

    return Tensor((*exponents.shape[:-1], exponents.shape[-1] * _FP4_BLOCK), read)
