"""Copies weights into the form that decoding is fast with."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from easylaunch.hub.names import BY_TOKEN, STACK
from easylaunch.hub.quantizing import is_rounded
from easylaunch.models.layout import Layout
from easylaunch.parallel.settings import axes_of


def decoding_copies(layout: Layout, replica_axes: tuple[str, ...]) -> dict[str, Callable[[Array], Any]]:
    """For each weight that needs it, a function to the form that decoding is fast with.

    That is whole on each replica, in the compute dtype, and with a separate array for each layer.
    """
    dtype = layout.model(layout.shapes).model.config.dtype  # type: ignore[arg-type]
    copies = {}
    for name, shape in layout.shapes.items():
        is_stack = name.startswith(STACK)
        spec = [
            tuple(axis for axis in axes_of(entry) if axis not in replica_axes) or None for entry in shape.sharding.spec
        ]
        sharding = NamedSharding(layout.mesh, PartitionSpec(*(spec[1:] if is_stack else spec)))
        is_matrix = name in BY_TOKEN or is_rounded(layout.members(name)[0], layout.member_rank(name))
        narrowed = dtype if is_matrix and jnp.dtype(dtype).itemsize < shape.dtype.itemsize else shape.dtype
        if is_stack or narrowed != shape.dtype or not sharding.is_equivalent_to(shape.sharding, shape.ndim):
            copies[name] = functools.partial(converter(sharding), dtype=narrowed, by_layer=is_stack)
    return dict(copies)


@functools.cache
def converter(sharding: NamedSharding) -> Callable[..., Any]:
    def convert(weight: Array, dtype: Any, by_layer: bool) -> Any:
        return list(weight.astype(dtype)) if by_layer else weight.astype(dtype)

    return jax.jit(convert, out_shardings=sharding, static_argnames=("dtype", "by_layer"))
