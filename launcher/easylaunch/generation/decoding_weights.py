"""Copies weights into the form that decoding is fast with."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
            copies[name] = functools.partial(by_layer if is_stack else _converted, sharding=sharding, dtype=narrowed)
    return dict(copies)


def by_layer(stack: Array, sharding: NamedSharding, dtype: Any) -> list[Array]:
    """One small program runs for each layer. A program with an output for each takes ten times as long to compile."""
    layers = []
    for index in range(len(stack)):
        layers.append(_converter(sharding, dtype)(stack, np.int32(index)))
        if sharding.mesh.devices.flat[0].platform == "cpu":  # A host that runs far ahead can deadlock CPU devices.
            layers[-1].block_until_ready()
    return layers


def _converted(weight: Array, sharding: NamedSharding, dtype: Any) -> Array:
    return _converter(sharding, dtype)(weight, None)


@functools.cache
def _converter(sharding: NamedSharding, dtype: Any) -> Callable[[Array, Any], Array]:
    def convert(weight: Array, index: Array | None) -> Array:
        return (weight if index is None else weight[index]).astype(dtype)

    return jax.jit(convert, out_shardings=sharding)
