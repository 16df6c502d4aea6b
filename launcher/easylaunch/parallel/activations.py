"""Sharding inside a traced model. With no mesh, or on axes of size one, these do nothing.

The step has already split the batch over `data`, so a model sees its rows spread over `fsdp` and `expert`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from easylaunch.parallel.settings import axes_of

Axes = str | tuple[str, ...] | None
"""One entry of a partition spec."""

EXPERTS = "expert"
ROWS = ("fsdp", EXPERTS)
TOKENS = "sequence"
FEATURES = "tensor"


def devices_on(axes: Axes, mesh: Any = None) -> int:
    """The product of the axes' sizes, by default in the current mesh."""
    return math.prod((mesh or jax.sharding.get_abstract_mesh()).shape[axis] for axis in axes_of(axes))


def usable(axes: Axes, *sizes: int) -> Any:
    """Those of `axes` that are automatic mesh axes above size 1, if together they divide all of `sizes`. Else None."""
    mesh = jax.sharding.get_abstract_mesh()
    found = tuple(axis for axis in axes_of(axes) if axis in mesh.auto_axes and mesh.shape[axis] > 1)
    if not found or any(size % devices_on(found) for size in sizes):
        return None
    return found if len(found) > 1 else found[0]


def head_axes(heads: int, candidates: tuple[str, ...]) -> tuple[str, ...]:
    """As many of the usable `candidates` as can shard `heads` evenly, with the earlier ones preferred."""
    found: tuple[str, ...] = ()
    for axis in filter(usable, candidates):
        if heads % devices_on((*found, axis)) == 0:
            found += (axis,)
    return found


def axes_in(spec: PartitionSpec) -> tuple[str, ...]:
    return tuple(axis for entry in spec for axis in axes_of(entry))


def token_spec(rows: int, length: int, width: int) -> PartitionSpec:
    """The partition spec of [rows, length] tokens, if the same devices can evenly shard a matrix's `width` columns.

    Otherwise, the replicated spec.
    """
    spec = PartitionSpec(usable(ROWS, rows), usable(TOKENS, length))
    return PartitionSpec() if width % devices_on(axes_in(spec)) else spec


def gathered(columns: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """All-gathers a matrix's columns, inside `per_shard`.

    If this were left to the compiler, it would sum the gradient unsharded and in float32.
    """

    def gather(own: jax.Array) -> jax.Array:
        # Without the barrier, the TPU compiler fails as it hoists the gradient's sum out of the micro-batch loop.
        return jax.lax.all_gather(jax.lax.optimization_barrier(own), axes, axis=1, tiled=True)

    # Keep the rows sharded, or the compiler would gather them as well.
    rows = PartitionSpec(usable(FEATURES, len(columns)))
    return jnp.asarray(per_shard(gather, (rows,), rows)(columns))


def constrain(x: jax.Array, *axes: Axes) -> jax.Array:
    if not any(usable(axis) for axis in (ROWS, TOKENS, FEATURES)):
        return x
    spec = PartitionSpec(*(usable(axis, size) for axis, size in zip(axes, x.shape, strict=True)))
    return jax.lax.with_sharding_constraint(x, spec)


def per_shard(
    function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any, wholly: bool = False
) -> Callable[..., Any]:
    """Wraps `function` in `shard_map` over the axes that `in_specs` name. The compiler still handles the other axes.

    `wholly` makes every mesh axis manual, as a Pallas kernel needs.
    """
    mesh = jax.sharding.get_abstract_mesh()
    named = {axis for spec in jax.tree.leaves(in_specs) for axis in jax.tree.leaves(tuple(spec))}
    if not (axes := set(mesh.auto_axes) if wholly and mesh.size > 1 else named):
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)
