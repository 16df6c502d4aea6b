"""Weights that are read on demand, one slice at a time."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import safetensors
import safetensors.numpy

from easylaunch.config.units import shown_path
from easylaunch.errors import ConfigError

Index = tuple[slice, ...]
"""One slice for each axis, with a start and a stop."""
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64", "BOOL": "bool"}
"""What an unquantized model holds. The last two are for a tower's buffers."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    dtype: str | None = None
    """The dtype of a tensor that is read straight from a file. None for one that is computed."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, array.__getitem__)

    def whole(self) -> np.ndarray:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda index: self.read(index[::-1]).T)

    def swapped(self, first: int, second: int) -> "Tensor":
        order = [{first: second, second: first}.get(axis, axis) for axis in range(len(self.shape))]

        def read(index: Index) -> np.ndarray:
            return self.read(tuple(index[axis] for axis in order)).transpose(order)

        return Tensor(tuple(self.shape[axis] for axis in order), read)

    def every(self, step: int, first: int) -> "Tensor":
        """The rows `first::step`."""

        def read(index: Index) -> np.ndarray:
            return self.read((slice(index[0].start * step, index[0].stop * step), *index[1:]))[first::step]

        return Tensor((self.shape[0] // step, *self.shape[1:]), read)

    def rows(self, start: int, stop: int) -> "Tensor":
        def read(index: Index) -> np.ndarray:
            return self.read((slice(start + index[0].start, start + index[0].stop), *index[1:]))

        return Tensor((stop - start, *self.shape[1:]), read)

    def layer(self, layer: int) -> "Tensor":
        return Tensor(self.shape[1:], lambda index: self.read((slice(layer, layer + 1), *index))[0])

    def rounded(self, dtype: str) -> "Tensor":
        return Tensor(self.shape, lambda index: self.read(index).astype(dtype, copy=False))

    def plus_product(self, left: np.ndarray, right: np.ndarray) -> "Tensor":
        def read(index: Index) -> np.ndarray:
            *layers, rows, columns = index
            return self.read(index) + left[(*layers, rows)] @ right[(*layers, slice(None), columns)]

        return Tensor(self.shape, read)

    def with_rows(self, ids: Sequence[int], rows: np.ndarray) -> "Tensor":
        def read(index: Index) -> np.ndarray:
            block = self.read(index).astype(np.float32)
            for row_id, row in zip(ids, rows, strict=True):
                if index[0].start <= row_id < index[0].stop:
                    block[row_id - index[0].start] = row[index[1]]
            return block

        return Tensor(self.shape, read)

    def blocks(self) -> Iterable[np.ndarray]:
        """Yields the matrix in blocks of rows."""
        return (self.rows(at, min(at + 4096, self.shape[0])).whole() for at in range(0, self.shape[0], 4096))


Tensors = dict[str, Tensor]


def on_demand(shapes: Mapping[str, tuple[int, ...]], open_all: Callable[[], Tensors]) -> Tensors:
    """Lazy tensors of the given shapes. `open_all` is called only when the first value is read."""
    opened = cache(open_all)

    def read(name: str, index: Index) -> np.ndarray:
        return opened()[name].read(index)

    return {name: Tensor(shape, partial(read, name)) for name, shape in shapes.items()}


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates tensors lazily, along the first axis."""
    bounds = list(itertools.pairwise([0, *itertools.accumulate(part.shape[0] for part in parts)]))

    def read(index: Index) -> np.ndarray:
        wanted = [(max(index[0].start, start) - start, min(index[0].stop, stop) - start) for start, stop in bounds]
        found = [part.read((slice(a, b), *index[1:])) for part, (a, b) in zip(parts, wanted, strict=True) if a < b]
        return found[0] if len(found) == 1 else np.concatenate(found, dtype=np.float32)

    return parts[0] if len(parts) == 1 else Tensor((bounds[-1][1], *parts[0].shape[1:]), read)


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """Takes one row of each tensor in turn, lazily."""
    count = len(parts)

    def read(index: Index) -> np.ndarray:
        start, stop = index[0].start // count, -(-index[0].stop // count)
        rows = np.stack([part.read((slice(start, stop), *index[1:])) for part in parts], 1, dtype=np.float32)
        return rows.reshape(-1, *rows.shape[2:])[index[0].start - start * count : index[0].stop - start * count]

    return Tensor((count * parts[0].shape[0], *parts[0].shape[1:]), read)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Stacks tensors lazily, along a new first axis."""
    return Tensor(
        (len(parts), *parts[0].shape), lambda index: np.stack([one.read(index[1:]) for one in parts[index[0]]])
    )


def dtype_for(name: str, dtype: str) -> str:
    """The dtype of one weight of a model in `dtype`. A selection bias and a delta net's decay rates stay float32."""
    is_sensitive = name.endswith((".e_score_correction_bias", ".linear_attn.A_log", ".linear_attn.dt_bias"))
    return "float32" if is_sensitive else dtype


def grown(matrix: Tensor, count: int) -> Tensor:
    """Appends `count` rows to `matrix`, each the mean of its existing rows."""

    def read(index: Index) -> np.ndarray:
        mean = sum(block.astype(np.float64).sum(0) for block in matrix.blocks()) / matrix.shape[0]
        return np.broadcast_to(mean, (count, *matrix.shape[1:]))[index].astype(np.float32)

    return joined([matrix, Tensor((count, *matrix.shape[1:]), read)]) if count else matrix


def from_safetensors(paths: Iterable[Path]) -> Tensors:
    found: Tensors = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name in found:
                    raise ConfigError(f"{shown_path(str(path))} holds {name}, and so does another shard. Remove one.")
                about = file.get_slice(name)
                read = partial(_read, path, name, about.get_dtype())
                found[name] = Tensor(tuple(about.get_shape()), read, _DTYPES.get(about.get_dtype()))
    return found


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{shown_path(str(path))} is damaged ({error}). Fetch it again.") from None


def _read(path: Path, name: str, dtype: str, index: Index) -> np.ndarray:
    if dtype not in _DTYPES:
        raise ConfigError(f"{shown_path(str(path))}: {name} is quantized, as {dtype}. Use the unquantized model.")
    # Map the file again for each read. A long-lived mapping would keep every page read in memory.
    with _opened(path) as file:
        return np.asarray(file.get_slice(name)[index] if index else file.get_tensor(name))


def averaged(parts: Sequence[Tensor]) -> Tensor:
    """The mean of tensors of one shape, lazily."""

    def read(index: Index) -> np.ndarray:
        return np.asarray(sum(part.read(index).astype(np.float64) for part in parts) / len(parts), np.float32)

    return Tensor(parts[0].shape, read)


def save_safetensors(arrays: dict[str, np.ndarray], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(arrays, path, metadata)
    path.chmod(mode)  # safetensors makes the file private.
