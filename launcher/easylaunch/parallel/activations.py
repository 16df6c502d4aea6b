"""Sharding inside a traced model. With no mesh, or on axes of size one, these do nothing.

The step has already split the batch over `data`, so a model sees its rows spread over `fsdp` alone.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

ROWS = "fsdp"
TOKENS = "sequence"
FEATURES = "tensor"


def usable(axis: str | None, *sizes: int) -> str | None:
    """`axis`, if the mesh spreads over it and it divides all of `sizes`."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis is None or axis not in mesh.auto_axes or mesh.shape[axis] == 1:
        return None
    return axis if all(size % mesh.shape[axis] == 0 for size in sizes) else None


def token_spec(rows: int, length: int, width: int) -> PartitionSpec:
    """How tokens are spread, if those devices can also share out a matrix's `width` columns. Otherwise, not at all."""
    axes = usable(ROWS, rows), usable(TOKENS, length)
    devices = math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in filter(None, axes))
    return PartitionSpec() if width % devices else PartitionSpec(*axes)


def gathered(columns: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """All the columns, inside `per_shard`. Left to the compiler, its gradient would be summed whole and in float32."""

    def gather(own: jax.Array) -> jax.Array:
        # Without the barrier, a TPU's compiler fails as it moves that sum out of the loop over micro-batches.
        return jax.lax.all_gather(jax.lax.optimization_barrier(own), axes, axis=1, tiled=True)

    rows = PartitionSpec(usable(FEATURES, len(columns)))  # Unless told, the compiler would gather these as well.
    return jnp.asarray(per_shard(gather, (rows,), rows)(columns))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    if not any(usable(axis) for axis in (ROWS, TOKENS, FEATURES)):
        return x
    spec = PartitionSpec(*(usable(axis, size) for axis, size in zip(axes, x.shape, strict=True)))
    return jax.lax.with_sharding_constraint(x, spec)


def per_shard(
    function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any, wholly: bool = False
) -> Callable[..., Any]:
    """`function`, run on each shard of the axes that the specs name. Other axes stay with the compiler.

    A Pallas kernel needs `wholly`, which leaves the compiler no axis at all.
    """
    mesh = jax.sharding.get_abstract_mesh()
    named = {axis for spec in jax.tree.leaves(in_specs) for axis in jax.tree.leaves(tuple(spec))}
    if not (axes := set(mesh.auto_axes) if wholly and mesh.size > 1 else named):
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)
