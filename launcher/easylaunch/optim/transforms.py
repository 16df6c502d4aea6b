"""Optax transformations that handle stacked layers and the learning rate that is passed to the step."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from easylaunch.models.layout import Layout, Weights
from easylaunch.optim.optimizers import NO_MATRIX, Optimizer

_NOT_HIDDEN = re.compile(rf"embed|^score\.weight|(^|[._])head\.|{NO_MATRIX}")
_EXPERTS = re.compile(r"\.experts\.\w+_proj\.(weight|lora_[AB])$")


class Stackwise(optax.GradientTransformation):
    """Marks a transformation that gives the same result on stacked weights as on each layer separately."""


class Schedule:
    """The learning rate schedule, as Optax calls it.

    An optimizer's own count falls behind the step after a skipped update, and starts ahead of it after a fork. So the
    learning rate is computed on the host and passed to the step. While the step is traced, the schedule returns that
    value for any count.
    """

    def __init__(self, lr_at: Callable[[int], Any]) -> None:
        self._lr_at = lr_at
        self._pinned: Any = None
        self.ignored = False
        """Whether the optimizer's update was traced without ever calling this schedule."""
        self.scaled_groups: set[str] = set()
        """The names of the optimizer groups that an optimizer applies."""

    def __call__(self, count: Any) -> Any:
        if self._pinned is None:
            return float(self._lr_at(int(count)))
        self.ignored = False
        return self._pinned

    @contextlib.contextmanager
    def pinned(self, lr: Any, is_update: bool = True) -> Iterator[None]:
        """Within the block, the schedule returns `lr` for any count."""
        self._pinned = lr
        if is_update:
            self.ignored = True  # Until the optimizer calls the schedule.
        try:
            yield
        finally:
            self._pinned = None


def descend(
    direction: optax.GradientTransformation, settings: Optimizer, layout: Layout, schedule: Schedule
) -> optax.GradientTransformation:
    """Steps against `direction` at the scheduled learning rate, with decoupled weight decay.

    It takes stacked weights, or single layers under their own names, as it gets them inside a user's `optax.chain`.
    """
    schedule.scaled_groups |= settings.groups.keys()

    def by_layer(name: str, weight: jax.Array, value_of: Callable[[str, int], float]) -> Any:
        if name not in layout.shapes or not layout.is_stacked(name):
            return value_of(name, weight.ndim)
        return layout.where(name, lambda member: value_of(member, weight.ndim - 1)).astype(weight.dtype)

    def update(gradients: Weights, state: Any, weights: Weights) -> tuple[Weights, Any]:
        steps, state = direction.update(gradients, state, weights)
        lr = schedule(0)  # The count is ignored: `Updater` has pinned the schedule to this step's learning rate.

        def change(path: Any, weight: jax.Array, step: jax.Array) -> jax.Array:
            name = path[-1].key
            factor = by_layer(name, weight, lambda member, _: settings.lr_factor_of(member)) if settings.groups else 1
            return -lr * factor * (step + by_layer(name, weight, settings.weight_decay_of) * weight)

        return jax.tree.map_with_path(change, weights, steps), state

    if isinstance(direction, Stackwise):
        return Stackwise(direction.init, update)
    return optax.GradientTransformation(direction.init, update)


def muon(momentum: float, state_dtype: str, others: optax.GradientTransformation, layout: Layout) -> Stackwise:
    def label(path: Any, weight: jax.Array) -> str:
        name = path[-1].key
        rank = layout.member_rank(name) if name in layout.shapes else weight.ndim
        matrix_rank = 3 if _EXPERTS.search(name) else 2  # Each expert is a matrix of its own.
        return "muon" if rank == matrix_rank and not _NOT_HIDDEN.search(name) else "others"

    def labels(weights: Weights) -> Any:
        return jax.tree.map_with_path(label, weights)

    def matrices(weights: Weights) -> Any:
        return jax.tree.map(
            lambda weight: optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2), weights
        )

    orthogonal = optax.contrib.scale_by_muon(beta=momentum, mu_dtype=state_dtype, weight_dimension_numbers=matrices)
    # An orthogonal matrix's entries have a root mean square of 1/√(longer side), and AdamW's updates about 0.2.
    like_adam = optax.stateless_with_tree_map(lambda update, _: update * 0.2 * max(update.shape[-2:]) ** 0.5)
    for_matrices = optax.chain(_one_layer_at_a_time(orthogonal), like_adam)
    return Stackwise(*optax.partition({"muon": for_matrices, "others": others}, labels))


def _one_layer_at_a_time(muon: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies Muon to one layer of a stack at a time. Otherwise each device would gather the whole stack."""

    def update(gradients: Weights, state: Any, weights: Any = None) -> tuple[Weights, Any]:
        def one(pair: tuple[jax.Array, jax.Array]) -> Any:
            direction, new = muon.update(pair[0], state._replace(mu=pair[1]))
            return direction, new.mu

        pairs = jax.tree.map(
            lambda *pair: jax.lax.map(one, pair) if pair[0].ndim > 2 else one(pair), gradients, state.mu
        )
        directions = jax.tree.map(lambda _, pair: pair[0], gradients, pairs)
        mu = jax.tree.map(lambda _, pair: pair[1], gradients, pairs)
        return directions, state._replace(count=optax.safe_increment(state.count), mu=mu)

    return optax.GradientTransformation(muon.init, update)


def layer_by_layer(optimizer: optax.GradientTransformation, layout: Layout) -> optax.GradientTransformation:
    """Wraps an optimizer so that it sees each layer's weights unstacked, under that layer's name."""

    def update(gradients: Weights, state: Any, weights: Weights) -> tuple[Weights, Any]:
        updates, state = optimizer.update(layout.unstack(gradients), state, layout.unstack(weights))
        return layout.restack(updates, weights), state

    return optax.GradientTransformation(lambda weights: optimizer.init(layout.unstack(weights)), update)
