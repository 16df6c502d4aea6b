"""Chooses how a weight is spread over the mesh."""

import math
import re
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from easylaunch.errors import ConfigError
from easylaunch.parallel.settings import AXES, axes_of

Spec = list[tuple[str, ...] | None]


def partition(
    members: list[str], shape: tuple[int, ...], rules: Sequence[tuple[str, Any]], mesh: Mesh, notices: list[str]
) -> Spec:
    """The spec of the first rule that matches. `members` are the layers of one stored weight, each of `shape`."""
    for pattern, entries in rules:
        matched = [member for member in members if re.search(pattern, member)]
        if not matched:
            continue
        where = f"The partition rule {pattern!r}"
        if len(matched) < len(members):
            raise ConfigError(f"{where} matches only some layers, which are stored as one. Match them all.")
        if len(entries) > len(shape):
            raise ConfigError(f"{where} has {len(entries)} entries, but {members[0]} has shape {shape}. Narrow it.")
        if unknown := {axis for entry in entries for axis in axes_of(entry)} - set(AXES):
            raise ConfigError(f"{where} names the axis {unknown.pop()!r}. The axes are {', '.join(AXES)}.")
        return [
            _fitted(axes_of(entry), size, mesh, members[0], notices)
            for entry, size in zip(entries, shape, strict=False)
        ]
    return _default(shape, mesh, members[0], notices)


def _fitted(axes: tuple[str, ...], size: int, mesh: Mesh, name: str, notices: list[str]) -> tuple[str, ...] | None:
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if size % devices:
        notices.append(
            f"{name}: {size} does not divide over mesh.{'+'.join(axes)} {devices}, so it is replicated there."
        )
    return None if size % devices or devices == 1 else axes


def _default(shape: tuple[int, ...], mesh: Mesh, name: str, notices: list[str]) -> Spec:
    """A matrix's largest dimension that divides goes over `fsdp`. Vectors are too small to be worth a gather."""
    if len(shape) < 2:
        return []
    chosen = max(range(len(shape)), key=lambda axis: (shape[axis] % mesh.shape["fsdp"] == 0, shape[axis]))
    return [*[None] * chosen, _fitted(("fsdp",), shape[chosen], mesh, name, notices)]
