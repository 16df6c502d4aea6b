"""The product of a linear layer, in the form that the device multiplies fastest."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.target import target


def project(x: Array, weight: Array, is_computed: bool = False) -> Array:
    """[..., inputs] by [outputs, inputs]. A weight that `is_computed` is left for XLA to fuse into the product."""
    if target().platform == "cpu" and x.ndim == 2:
        if len(x) == 1 and not is_computed and len(weight) % 2 == 0 and jax.sharding.get_abstract_mesh().size <= 1:
            return _in_halves(x, weight)
        if weight.shape[0] > weight.shape[1]:
            return _widen(x, weight)
    return jnp.einsum("...i,oi->...o", x, weight)


def _in_halves(x: Array, weight: Array) -> Array:
    """XLA gives a matrix by a vector one thread, which reads memory too slowly. A batch of them gets the pool."""
    twice = lax.optimization_barrier(jnp.tile(x, (2, 1)))
    return jnp.einsum("hoi,hi->ho", weight.reshape(2, -1, weight.shape[1]), twice).reshape(1, -1)


@jax.custom_vjp
def _widen(x: Array, weight: Array) -> Array:
    return x @ weight.T


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    # A CPU repacks a transposed left side, so that should be the narrow one. The barrier keeps XLA from swapping them.
    x, weight = saved
    return d_out @ weight, lax.optimization_barrier(x.T @ d_out).T


_widen.defvjp(lambda x, weight: (x @ weight.T, (x, weight)), _backward)
