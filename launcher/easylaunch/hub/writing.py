"""Writes an exported model's folder, so that a partly written model never loads."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from easylaunch.checkpoint.holds import refuse_if_held
from easylaunch.config.imports import EXPORTED_CODE
from easylaunch.config.units import shown_path
from easylaunch.errors import Error, UsageError
from easylaunch.hub.tensors import Tensor, Tensors, dtype_for, save_safetensors
from easylaunch.hub.untrained import PROCESSOR_FILES
from easylaunch.io.atomic import make_durable
from easylaunch.reporting.log import Log
from easylaunch.runs.disk import Disk
from easylaunch.runs.folder import RECORD, RunFolder

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors")
MODEL_FILES = (
    *_WEIGHTS, "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json",
    "adapter_model.bin", "config.json", "adapter_config.json", "generation_config.json", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates", *PROCESSOR_FILES,
    EXPORTED_CODE,
)  # fmt: skip
"""What a new export replaces. Left behind, any of these could be loaded in place of a new file."""
README = "README.md"
_MANIFESTS = ("config.json", "adapter_config.json")
"""Without one of these, a folder does not load."""
_STAGING = ".easylaunch-export"


def _weight_files(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHTS for file in folder.glob(pattern)]


def check_target(out: Path, overwrite: bool) -> None:
    name = shown_path(str(out))
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{name} is a file. Give a folder to make.")
    if (out / RECORD).exists():
        raise UsageError(f"{name} is a run. Give a folder to make.")
    if not out.is_dir() or {file.name for file in out.iterdir()} <= {_STAGING, f"{_STAGING}.lock", README}:
        return
    if not _weight_files(out) and not _weight_files(out / _STAGING):
        raise UsageError(f"{name} holds files, and no model that could be replaced. Give a folder to make.")
    if not overwrite:
        raise UsageError(f"{name} holds a model. Give another folder, or replace it with --overwrite.")
    refuse_if_held(RunFolder(out))


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yields an empty staging folder, whose files then replace the model in `out`.

    `out` itself is kept, with its mode, its group and any files that are not part of a model.
    """
    name = shown_path(str(out))
    staging = out / _STAGING

    def refuse(owner: str) -> None:
        raise UsageError(f"{name} is being written by {owner}. Wait for that, or give another folder.")

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(Disk(str(out)).claimed(refuse, lock=f"{_STAGING}.lock"))
            shutil.rmtree(staging, ignore_errors=True)  # Left behind by an export that was killed.
            staging.mkdir()
            staging.chmod(staging.stat().st_mode & ~0o077)
        except OSError as error:
            raise UsageError(f"{name} cannot be written: {error.strerror}. Give another.") from None
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        try:
            yield staging
            _move_in(staging, out)
        except (OSError, safetensors.SafetensorError) as error:
            raise Error(f"{name} could not be written ({error}). Make room, and try again.") from None


def _move_in(staging: Path, out: Path) -> None:
    """Moves the staged files into `out`.

    The old config is removed first and the new one arrives last, so that a mixture of two models never loads.
    """
    old = next((file.stat() for file in _weight_files(out) if file.exists()), None)
    for file in filter(Path.is_file, staging.rglob("*")):
        make_durable(file)
        if old:  # Whoever could not read the old weights cannot read the new ones.
            file.chmod(file.stat().st_mode & (old.st_mode | 0o700))
            with contextlib.suppress(PermissionError):
                os.chown(file, -1, old.st_gid)
    stale = [file for file in out.iterdir() if any(map(file.match, MODEL_FILES))]

    def swap() -> None:
        for file in sorted(stale, key=lambda file: file.name not in _MANIFESTS):
            Disk(str(out)).remove(file.name)
        for file in sorted(staging.iterdir(), key=lambda file: file.name in _MANIFESTS):
            file.replace(out / file.name)
        make_durable(out)

    with ThreadPoolExecutor(1) as pool:  # Signals interrupt only the main thread, which then waits for this one.
        pool.submit(swap).result()


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_weights(
    folder: Path,
    stem: str,
    tensors: Tensors,
    dtype: str,
    shard_bytes: float,
    log: Log,
    unchanged: Tensors | None = None,
) -> None:
    """Writes safetensors shards, and an index if there are several. Only one shard is in memory at a time.

    The tensors in `unchanged` are written too, in the dtypes that their files have.
    """
    dtypes = {name: dtype_for(name, dtype) for name in tensors}
    dtypes |= {name: tensor.dtype or dtype for name, tensor in (unchanged or {}).items()}
    tensors = tensors | (unchanged or {})
    sizes = {name: math.prod(tensor.shape) * np.dtype(dtypes[name]).itemsize for name, tensor in tensors.items()}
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
            arrays = {name: _array(name, tensors[name], dtypes[name]) for name in names}
            save_safetensors(arrays, folder / file, {"format": "pt"})
            advance(len(arrays))
            del arrays
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _array(name: str, tensor: Tensor, dtype: str) -> np.ndarray:
    array = tensor.whole()
    if not re.match("b?float", array.dtype.name):
        return np.array(array, order="C")
    # Copy to C order: safetensors would write a transposed view's memory untransposed.
    with np.errstate(over="ignore"):
        array = np.array(array, dtype, order="C")
    if dtype == "float16" and tensor.dtype != dtype and not np.isfinite(array).all():
        raise UsageError(f"{name} is too large for float16. Use --dtype bfloat16.")
    return array
