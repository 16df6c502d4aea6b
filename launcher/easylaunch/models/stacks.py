"""Runs a stack of layers, scanned or unrolled, with the activation checkpointing that `remat` selects."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from easylaunch.models.layers import ModelConfig, Stacked, fold
from easylaunch.models.reports import Reports, collecting, emit
from easylaunch.models.router import CHOSEN
from easylaunch.models.stack_names import layers_in
from easylaunch_kernels.fp8 import SCALE
from easylaunch_kernels.fused import is_cudnn_forward
from easylaunch_kernels.scores import SAVED
from easylaunch_kernels.target import target


def _keeping(*names: str) -> Any:
    policies = jax.checkpoint_policies
    return policies.save_from_both_policies(
        policies.save_only_these_names("q", "k", "v", SAVED, "o", SCALE, CHOSEN, *names), is_cudnn_forward
    )


_REMAT_POLICIES = {
    "full": jax.checkpoint_policies.save_only_these_names(CHOSEN),
    # Keeps the attention's activations. The MLP's wide ones, which are most of a layer's memory, are recomputed.
    "selective": _keeping(),
    # No matmul is recomputed. An accelerator recomputes a norm or an activation faster than it stores one.
    "none": _keeping("wide", "down"),
}


class LayerInputs(NamedTuple):
    """What a layer gets besides the residual stream."""

    keys: Array | None
    """Its PRNG key for each row."""
    own: Array | None
    """Its entry of `per_layer`."""
    shared: dict[int, Any]
    """What earlier layers have shared."""


def layer_groups(layer_types: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Splits the layers into ranges that each repeat one pattern of layer types. Yields (start, end, pattern size)."""
    start = 0
    while start < len(layer_types):
        covered, size = 1, 1
        for trial in range(1, (len(layer_types) - start) // 2 + 1):
            length = trial
            while layer_types[start + length : start + length + trial] == layer_types[start : start + trial]:
                length += trial
            if length > max(covered, trial):
                covered, size = length, trial
        yield start, start + covered, size
        start += covered


@jax.custom_jvp
def _read_in_place(layer: Any, stack: Any, index: Array) -> Any:
    """Returns `stack[index]`, but sends its gradient to `layer`, which must hold the same values.

    The backward pass keeps what it reads. If it read the unrolled layers' slices, it would keep a copy of the model.
    """
    return jax.tree.map(itemgetter(index), stack)


@_read_in_place.defjvp
def _gradient_to_layer(primals: tuple[Any, Any, Array], tangents: tuple[Any, Any, Any]) -> tuple[Any, Any]:
    return _read_in_place(*primals), tangents[0]


@jax.custom_vjp
def _gradients_together(layer: Any, x: Array) -> tuple[Any, Array]:
    """Returns its arguments. In the backward pass, the gradient of `x` waits for those of the layer's weights.

    Otherwise XLA puts off the weights' gradients in a group of layers, and keeps all their activations until then.
    """
    return layer, x


_gradients_together.defvjp(lambda *both: (both, None), lambda _, both: jax.lax.optimization_barrier(both))


def stacks_by_layer(layers: Any, count: int) -> list[Any]:
    """The stack that holds each of `count` layers. `layers` is one stack, or an `nnx.Dict` with one for each kind."""
    if isinstance(layers, Stacked):
        return [layers] * count
    found = {layer: stack for name, stack in layers.items() for layer in layers_in(name, 0)}
    return [found[layer] for layer in range(count)]


def scan_layers(
    layers: Any,
    x: Array,
    call: Callable[[Any, Any, Array, LayerInputs], tuple[Array, dict[int, Any]]],
    config: ModelConfig,
    keys: Array | None,
    layer_types: Sequence[Any] = (),
    per_layer: Sequence[Array] | None = None,
) -> Array:
    """Passes `x` through `call(layer_type, layer, x, inputs)` for each layer, and passes on what the layers report.

    `layer_types` has one static value for each layer, such as its sliding window. By default they are all None.
    `per_layer` has one array for each layer. `call` returns the new `x`, and a dict of arrays to share with the
    later layers. A layer that shares any must be the only one of its type, so that it is in no loop.
    """
    layer_types = layer_types or (None,) * config.num_hidden_layers
    stacks = stacks_by_layer(layers, len(layer_types))
    # A layer's kind is the first layer of its stack.
    kinds = [next(first for first, other in enumerate(stacks) if other is stack) for stack in stacks]
    is_cpu = target().platform == "cpu"
    shared: dict[int, Any] = {}

    def one_layer(like: int, layer: Any, x: Array, depth: Array, place: Array, own: Array | None) -> Any:
        """Runs a layer of the same kind and type as the layer `like`. `place` is its index in its stack."""
        if not config.scan_layers and not is_cpu:
            layer = _read_in_place(layer, jax.lax.stop_gradient(stacks[like]), place)
        with collecting() as reports:
            return *call(layer_types[like], layer, x, LayerInputs(fold(keys, depth), own, shared)), reports

    def group(pattern: range, is_looped: bool, x: Array, by_kind: dict[int, Any]) -> tuple[Array, Any]:
        reports: list[Reports] = []
        newly_shared: dict[int, Any] = {}
        for like in pattern:
            of_kind = [other for other in pattern if kinds[other] == kinds[like]]
            members = by_kind[kinds[like]]
            layer, *others = jax.tree.map(itemgetter(of_kind.index(like)), members) if len(of_kind) > 1 else members
            is_whole_loop = is_looped and len(pattern) == 1
            if config.scan_layers and not is_whole_loop and not is_cpu:
                layer, x = _gradients_together(layer, x)
            run: Callable[..., Any] = partial(one_layer, like)
            if config.remat != "none" or not is_cpu:
                # A loop already keeps forward and backward apart. A CSE barrier would stop XLA from gathering early.
                run = jax.checkpoint(run, policy=_REMAT_POLICIES[config.remat], prevent_cse=not is_whole_loop)
            x, sharing, reported = run(layer, x, *others)
            reports.append(reported)
            newly_shared |= sharing
        return x, (newly_shared, reports)

    def repeats_of(kind: int, start: int, end: int, size: int) -> Any:
        """The weights, depths, places and inputs of one kind's layers from `start` to `end`, by repeat."""
        # Depths count from 1, since the embeddings' dropout folds 0 into the keys.
        depths = jnp.array([layer + 1 for layer, own in enumerate(kinds) if own == kind])
        inside = slice(kinds[:start].count(kind), kinds[:end].count(kind))
        members = jax.tree.map(itemgetter(inside), (stacks[kind], depths, jnp.arange(len(depths))))
        each = kinds[start : start + size].count(kind)
        own = [layer for layer in range(start, end) if kinds[layer] == kind]
        members += (None if per_layer is None else jnp.stack([per_layer[layer] for layer in own]),)
        # Reshape only if needed, since XLA copies each weight that is reshaped.
        return jax.tree.map(lambda leaf: leaf.reshape(-1, each, *leaf.shape[1:]), members) if each > 1 else members

    for start, end, size in layer_groups(list(zip(kinds, layer_types, strict=True))):
        pattern = range(start, start + size)
        by_kind = {kind: repeats_of(kind, start, end, size) for kind in dict.fromkeys(kinds[start:end])}
        is_looped = config.scan_layers and end - start > size
        x, (sharing, reports) = jax.lax.scan(partial(group, pattern, is_looped), x, by_kind, unroll=not is_looped)
        shared |= jax.tree.map(partial(jnp.squeeze, axis=0), sharing)
        for first, reported in zip(pattern, reports, strict=True):
            for key, (total, count) in reported.items():
                emit(key._replace(layers=tuple(range(first, end, size))), total, count)
    return x
