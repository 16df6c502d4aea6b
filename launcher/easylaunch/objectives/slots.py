"""Sums over each example of a packed row. A row has a fixed number of slots, and slot n is its segment n + 1."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from easylaunch.errors import DataError


def require(batch: dict[str, Array], keys: Iterable[str], data_type: str) -> None:
    if missing := [key for key in ("inputs", "targets", "mask", "segments", *keys) if key not in batch]:
        raise DataError(f"The objective needs rows with {', '.join(missing)}. Use data.type {data_type}.")


class Slots:
    """Moves values between tokens and slots, with no gather, since a row's tokens may be on several devices."""

    def __init__(self, batch: dict[str, Array], *shape: int) -> None:
        """`shape` is that of one row's slots."""
        self._shape = len(batch["segments"]), *shape
        self._inside = batch["segments"][..., None] == 1 + jnp.arange(math.prod(shape))
        self._is_last = jnp.diff(batch["segments"], append=-1) != 0
        self.tokens = self.sum(batch["mask"])
        """Each slot's tokens in the loss mask. An empty slot has none."""

    def sum(self, by_token: Array) -> Array:
        return jnp.where(self._inside, by_token[..., None], 0).sum(1).reshape(self._shape)

    def last(self, by_token: Array) -> Array:
        """The vector at each slot's last token, from [rows, length, size]."""
        chosen = (self._inside & self._is_last[..., None]).astype(by_token.dtype)
        return jnp.einsum("rts,rtd->rsd", chosen, by_token, precision="highest").reshape(*self._shape, -1)

    def spread(self, by_slot: Array) -> Array:
        """Gives each token its slot's value."""
        return jnp.where(self._inside, by_slot.reshape(len(by_slot), 1, -1), 0).sum(-1)


def pair_slots(batch: dict[str, Array]) -> Slots:
    """Slots of [rows, pairs, 2], chosen then rejected."""
    require(batch, ["pairs"], "preference")
    return Slots(batch, batch["pairs"].shape[1], 2)


def mean_over(chosen: Array, values: Array) -> tuple[Array, Array]:
    """The sum and the count of the `chosen` values."""
    return jnp.sum(jnp.where(chosen, values, 0)), chosen.sum()
