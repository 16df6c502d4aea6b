"""Writes a model's folder: whole or not at all."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from easylaunch.config.units import shown_path
from easylaunch.errors import Error, UsageError
from easylaunch.hub.tensors import Tensor, Tensors
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import RECORD

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors")
MODEL_FILES = (
    *_WEIGHTS, "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json",
    "adapter_model.bin", "config.json", "adapter_config.json", "generation_config.json", "README.md", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates", "preprocessor_config.json",
    "processor_config.json",
)  # fmt: skip
"""What a new export replaces. Left behind, any of these could be loaded in place of a new file."""


def check_target(out: Path, overwrite: bool) -> None:
    name = shown_path(str(out))
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{name} is a file. Give a folder to make.")
    if (out / RECORD).exists():
        raise UsageError(f"{name} is a run. Give a folder to make.")
    if out.is_dir() and (os.path.ismount(out.resolve()) or Path.cwd().is_relative_to(out.resolve())):
        raise UsageError(f"{out} is a mount point or holds the working directory. Give a new folder inside it.")
    if out.is_dir() and any(out.iterdir()):
        if not any(file for pattern in _WEIGHTS for file in out.glob(pattern)):
            raise UsageError(f"{name} holds files, and no model that could be replaced. Give a folder to make.")
        if not overwrite:
            raise UsageError(f"{name} holds a model. Give another folder, or replace it with --overwrite.")


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Gives a new folder, which then takes the place of `out`. Files there that are no part of a model are kept."""
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name[:100]}.", suffix=".partial", dir=out.parent))
    except OSError as error:
        raise UsageError(f"{shown_path(str(out))} cannot be written: {error.strerror}. Give another.") from None
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
        if out.exists():
            out.rename(old)
        new.rename(out)
        for other in list(old.iterdir()) if old.exists() else ():
            if not any(map(other.match, MODEL_FILES)):
                other.rename(out / other.name)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{shown_path(str(out))} could not be written ({error}). Make room, and try again.") from None
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(new if old.exists() else scratch, ignore_errors=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_weights(folder: Path, stem: str, tensors: Tensors, dtype: str, shard_bytes: float, log: Log) -> None:
    """One shard is in memory at a time."""
    sizes = {name: math.prod(tensor.shape) * np.dtype(dtype).itemsize for name, tensor in tensors.items()}
    shards: list[list[str]] = []
    room = -1.0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    files = [f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with log.task("Writing", len(tensors)) as advance:
        for file, names in zip(files if len(files) > 1 else [f"{stem}.safetensors"], shards, strict=True):
            arrays = {name: _array(name, tensors[name], dtype) for name in names}
            safetensors.numpy.save_file(arrays, folder / file, {"format": "pt"})
            os.chmod(folder / file, folder.stat().st_mode & 0o666)  # The library makes it private.
            advance(len(arrays))
            del arrays
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _array(name: str, tensor: Tensor, dtype: str) -> np.ndarray:
    array = tensor.whole()
    if not re.match("b?float", array.dtype.name):
        return np.array(array, order="C")
    # A copy in C order: safetensors would write a transposed view's memory as it lies.
    with np.errstate(over="ignore"):
        array = np.array(array, dtype, order="C")
    if dtype == "float16" and not np.isfinite(array).all():
        raise UsageError(f"{name} is too large for float16. Use --dtype bfloat16.")
    return array
