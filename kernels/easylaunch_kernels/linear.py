"""The product of a linear layer, in the form that the device multiplies fastest."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.target import target


def project(x: Array, weight: Array) -> Array:
    """[..., inputs] by [outputs, inputs]."""
    if target().platform == "cpu" and x.ndim == 2 and weight.shape[0] > weight.shape[1]:
        return _widen(x, weight)
    return jnp.einsum("...i,oi->...o", x, weight)


@jax.custom_vjp
def _widen(x: Array, weight: Array) -> Array:
    return x @ weight.T


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    # A CPU repacks a transposed left side, so that should be the narrow one. The barrier keeps XLA from swapping them.
    x, weight = saved
    return d_out @ weight, lax.optimization_barrier(x.T @ d_out).T


_widen.defvjp(lambda x, weight: (x @ weight.T, (x, weight)), _backward)
