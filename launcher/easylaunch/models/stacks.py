"""Runs a stack of layers: scanned or unrolled, and with as much computed again as `remat` says."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from easylaunch.models.layers import fold
from easylaunch_kernels.fp8 import SCALE
from easylaunch_kernels.fused import is_cudnn_forward
from easylaunch_kernels.scores import SAVED
from easylaunch_kernels.target import target


def _keeping(*names: str) -> Any:
    policies = jax.checkpoint_policies
    return policies.save_from_both_policies(
        policies.save_only_these_names("q", "k", "v", SAVED, "o", SCALE, *names), is_cudnn_forward
    )


_REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    # The narrow tensors stay. The MLP's wide ones, which are most of a layer's memory, are recomputed.
    "selective": _keeping(),
    # No product is computed twice. An accelerator repeats a norm or an activation faster than it stores one.
    "none": _keeping("wide", "down"),
}


def stretches(kinds: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Cuts the layers into stretches that each repeat one group: the start, the end and the group's size."""
    start = 0
    while start < len(kinds):
        covered, size = 1, 1
        for trial in range(1, (len(kinds) - start) // 2 + 1):
            length = trial
            while kinds[start + length : start + length + trial] == kinds[start : start + trial]:
                length += trial
            if length > max(covered, trial):
                covered, size = length, trial
        yield start, start + covered, size
        start += covered


@jax.custom_jvp
def _read_in_place(layer: Any, stack: Any, index: Array) -> Any:
    """`layer`, which is `stack[index]`. It is read from the stack, and only takes the gradient.

    The backward pass keeps what it reads. Were that the unrolled layers' slices, it would keep a copy of the model.
    """
    return jax.tree.map(itemgetter(index), stack)


@_read_in_place.defjvp
def _gradient_to_layer(primals: tuple[Any, Any, Array], tangents: tuple[Any, Any, Any]) -> tuple[Any, Any]:
    return _read_in_place(*primals), tangents[0]


def through(
    layers: Any, x: Array, call: Callable[..., Array], shape: Any, keys: Array | None, kinds: Sequence[Any] = ()
) -> Array:
    """`call(kind, layer, x, keys)` for each layer. `kinds` are static, and by default all None."""
    kinds, is_cpu = kinds or (None,) * shape.num_hidden_layers, target().platform == "cpu"

    def one_layer(kind: Any, layer: Any, x: Array, number: Array) -> Array:
        if not shape.scan_layers and not is_cpu:
            layer = _read_in_place(layer, jax.lax.stop_gradient(layers), number - 1)
        return call(kind, layer, x, fold(keys, number))

    def group(kinds: Sequence[Any], is_looped: bool, x: Array, members: Any) -> tuple[Array, None]:
        for index, kind in enumerate(kinds):
            layer, number = jax.tree.map(itemgetter(index), members) if kinds[1:] else members
            run: Callable[..., Array] = partial(one_layer, kind)
            if shape.remat != "none" or not is_cpu:
                # A loop keeps the two passes apart by itself. A barrier there would keep XLA from gathering early.
                run = jax.checkpoint(run, policy=_REMAT_POLICIES[shape.remat], prevent_cse=not is_looped)
            x = run(layer, x, number)
        return x, None

    for start, end, size in stretches(kinds):
        groups = jax.tree.map(itemgetter(slice(start, end)), (layers, jnp.arange(1, len(kinds) + 1)))
        if size > 1:  # Otherwise not, since XLA makes a copy of each weight that is reshaped.
            groups = jax.tree.map(lambda leaf, size=size: leaf.reshape(-1, size, *leaf.shape[1:]), groups)
        is_looped = shape.scan_layers and end - start > size
        x, _ = jax.lax.scan(partial(group, kinds[start : start + size], is_looped), x, groups, unroll=not is_looped)
    return x
