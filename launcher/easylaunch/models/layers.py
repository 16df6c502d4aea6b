"""Layers that architectures share. Weights have Hugging Face's names and orientation."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain, usable
from easylaunch_kernels.linear import project


class Stacked(nnx.Module):
    """Base of a layer that `stack` repeats: each of its weights then has the layers as a first axis."""


Layer = TypeVar("Layer", bound=Stacked)


def stack(make_layer: Callable[[nnx.Rngs], Layer], count: int, rngs: nnx.Rngs) -> Layer:
    return jax.vmap(lambda key: make_layer(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def _normal(shape: tuple[int, ...], std: float, dtype: Any, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param((std * jax.random.normal(rngs.params(), shape)).astype(dtype))


class Linear(nnx.Module):
    """The one linear layer: every projection is this class, so replacing it reaches them all."""

    def __init__(self, inputs: int, outputs: int, *, std: float, dtype: Any, rngs: nnx.Rngs) -> None:
        self.weight = _normal((outputs, inputs), std, dtype, rngs)

    def __call__(self, x: Array) -> Array:
        # As one matrix of tokens: with two axes to sum over, the weight's gradient would cost a transposed copy.
        # Two axes that are both sharded cannot be joined.
        tokens = x if usable(TOKENS) else x.reshape(-1, x.shape[-1])
        return project(tokens, self.weight[...].astype(x.dtype)).reshape(*x.shape[:-1], -1)


class Embedding(nnx.Module):
    def __init__(self, rows: int, size: int, *, std: float, dtype: Any, rngs: nnx.Rngs) -> None:
        self.weight = _normal((rows, size), std, dtype, rngs)

    def __call__(self, ids: Array) -> Array:
        return constrain(constrain(self.weight[...], FEATURES, None)[ids], ROWS, TOKENS, None)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, *, eps: float, dtype: Any) -> None:
        self.weight = nnx.Param(jnp.ones(size, dtype))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + self.eps)
        return (wide * scale * self.weight[...]).astype(x.dtype)


def fold(keys: Array | None, number: Array | int) -> Array | None:
    """Each row's key for one numbered use."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def dropout(x: Array, rate: float, keys: Array | None) -> Array:
    """Each row has its own key, so its mask does not depend on the rows that it is computed with."""
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)
