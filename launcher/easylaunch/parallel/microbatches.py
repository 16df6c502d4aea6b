"""Sums or maps a function over a global batch, split over the `data` replicas and then into micro-batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easylaunch.parallel.activations import ROWS, constrain, devices_on
from easylaunch.parallel.settings import PADDING, axes_of

MicroBatchFunction = Callable[[Any, dict[str, Array]], tuple[Any, Any]]


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(("data", *ROWS)))


def batch_devices(mesh: Mesh) -> int:
    return devices_on(("data", *ROWS), mesh)


def accumulate(
    function: MicroBatchFunction,
    shared: Any,
    batch: dict[str, Array],
    mesh: Mesh,
    micro_batches: int,
    large: Any = None,
) -> Any:
    """Sums `function(shared, rows)` over the micro-batches and the `data` replicas.

    `function` returns a tree shaped and sharded like `large`, such as gradients, and a tree of small arrays. The large
    sum stays sharded while it accumulates, and is all-reduced over `data` once, however many micro-batches there are.
    """

    in_use = _micro_batches_in_use(batch, mesh, micro_batches)

    def added(total: Any, addend: Any) -> Any:
        return jax.tree.map(lambda a, b, like: _like(a + b, like), total, addend, large)

    def within_replica(shared: Any, batch: dict[str, Array]) -> Any:
        if micro_batches == 1:
            return function(shared, batch)
        split = jax.tree.map(lambda x: _split(x, mesh, micro_batches), batch)
        zeros = jax.tree.map(lambda like: _like(jnp.zeros(like.shape, jnp.float32), like), large)
        if in_use is not None:
            return up_to_the_padding(shared, split, zeros)

        def add(total: Any, rows: dict[str, Array]) -> tuple[Any, Any]:
            addend, small = function(shared, rows)
            return added(total, addend), small

        total, small = lax.scan(add, zeros, split)
        return total, jax.tree.map(lambda each: each.sum(0), small)

    def up_to_the_padding(shared: Any, split: dict[str, Array], zeros: Any) -> Any:
        traced_once = jax.jit(function)

        def of_micro_batch(index: Array | int) -> Any:
            return traced_once(shared, jax.tree.map(lambda x: x[index], split))

        def add(index: Array, sums: tuple[Any, Any]) -> tuple[Any, Any]:
            addend, small = of_micro_batch(index)
            return added(sums[0], addend), jax.tree.map(jnp.add, sums[1], small)

        return lax.fori_loop(
            0, in_use, add, (zeros, jax.tree.map(jnp.zeros_like, jax.eval_shape(of_micro_batch, 0)[1]))
        )

    if mesh.shape["data"] == 1:
        return within_replica(shared, batch)
    return jax.shard_map(
        lambda shared, batch: lax.psum(within_replica(shared, batch), "data"),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
        axis_names={"data"},
        check_vma=False,
    )(shared, batch)


def mapped(
    function: Callable[[Any, Any], Any], shared: Any, batch: dict[str, Array], mesh: Mesh, micro_batches: int
) -> Any:
    """Applies `function(shared, rows)` to each micro-batch, and joins its per-row outputs in the batch's order."""

    def join(outputs: Array) -> Array:
        by_device = outputs.reshape(micro_batches, devices_on(ROWS, mesh), -1, *outputs.shape[2:]).swapaxes(0, 1)
        return by_device.reshape(-1, *outputs.shape[2:])

    in_use = _micro_batches_in_use(batch, mesh, micro_batches)
    traced_once = jax.jit(function)

    def within_replica(shared: Any, batch: dict[str, Array]) -> Any:
        def unless_padding(marked: tuple[Array, dict[str, Array]]) -> Any:
            is_used, rows = marked
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced_once, shared, rows))
            return lax.cond(is_used, traced_once, lambda *_: zeros, shared, rows)

        split = jax.tree.map(lambda x: _split(x, mesh, micro_batches), batch)
        if in_use is None:
            return jax.tree.map(join, lax.map(lambda rows: function(shared, rows), split))
        return jax.tree.map(join, lax.map(unless_padding, (jnp.arange(micro_batches) < in_use, split)))

    if mesh.shape["data"] == 1:
        return within_replica(shared, batch)
    rows = PartitionSpec("data")
    return jax.shard_map(
        within_replica, in_specs=(PartitionSpec(), rows), out_specs=rows, axis_names={"data"}, check_vma=False
    )(shared, batch)


def _micro_batches_in_use(batch: dict[str, Array], mesh: Mesh, count: int) -> Array | None:
    """How many micro-batches there are before the padding. It is the same number on all devices."""
    if PADDING not in batch:
        return None
    is_padding = batch[PADDING].reshape(batch_devices(mesh), count, -1).all((0, 2))
    return jnp.where(is_padding, 0, 1 + jnp.arange(count)).max()


def _split(rows: Array, mesh: Mesh, count: int) -> Array:
    """Splits rows into micro-batches, [count, rows / count, ...], so that every row stays on its device."""
    split = rows.reshape(devices_on(ROWS, mesh), count, -1, *rows.shape[1:]).swapaxes(0, 1)
    return constrain(split.reshape(count, -1, *rows.shape[1:]), None, ROWS, *[None] * (rows.ndim - 1))


def _like(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    spec = [tuple(axis for axis in axes_of(entry) if axis != "data") or None for entry in like.sharding.spec]
    return lax.with_sharding_constraint(x, PartitionSpec(*spec)) if any(spec) else x
