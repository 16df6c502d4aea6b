"""Optax transformations that know of stacked layers and of the step's rate."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from easylaunch.models.layout import Layout, Weights
from easylaunch.optim.optimizers import NO_MATRIX, Optimizer

_NOT_HIDDEN = re.compile(rf"embed|(^|[._])head\.|{NO_MATRIX}")


class Stackwise(optax.GradientTransformation):
    """Does to a stack of layers what it would do to each, so the stack need not be taken apart for it."""


class Schedule:
    """The rate as Optax asks for it.

    An optimizer's own count falls behind the step after a skipped update, and starts ahead of it after a fork. So
    the rate is computed on the host and handed to the step, and while that is traced, any count gets this rate.
    """

    def __init__(self, rate_after: Callable[[int], Any]) -> None:
        self._rate_after = rate_after
        self._pinned: Any = None
        self.ignored = False
        """Whether the optimizer has been traced and never asked."""

    def __call__(self, count: Any) -> Any:
        if self._pinned is None:
            return float(self._rate_after(int(count)))
        self.ignored = False
        return self._pinned

    @contextlib.contextmanager
    def pinned(self, rate: Any, is_update: bool = True) -> Iterator[None]:
        self._pinned, self.ignored = rate, is_update or self.ignored
        try:
            yield
        finally:
            self._pinned = None


def descend(
    direction: optax.GradientTransformation, settings: Optimizer, layout: Layout, schedule: Callable[[Any], Any]
) -> optax.GradientTransformation:
    """Steps against `direction` at the scheduled rate, with decoupled weight decay."""
    stackwise = isinstance(direction, Stackwise)

    def decay(name: str, weight: jax.Array) -> Any:
        if not stackwise:
            return settings.weight_decay * settings.decays_weight(name, weight.ndim)
        decays = layout.where(name, lambda member: settings.decays_weight(member, layout.member_rank(name)))
        return (settings.weight_decay * decays).astype(weight.dtype)

    def update(gradients: Weights, state: Any, weights: Weights) -> tuple[Weights, Any]:
        steps, state = direction.update(gradients, state, weights)
        rate = schedule(0)
        return {name: -rate * (steps[name] + decay(name, weight) * weight) for name, weight in weights.items()}, state

    return (Stackwise if stackwise else optax.GradientTransformation)(direction.init, update)


def muon(momentum: float, state_dtype: str, others: optax.GradientTransformation, layout: Layout) -> Stackwise:
    def labels(weights: Weights) -> dict[str, str]:
        hidden = {name for name in weights if layout.member_rank(name) == 2 and not _NOT_HIDDEN.search(name)}
        return {name: "muon" if name in hidden else "others" for name in weights}

    def matrices(weights: Weights) -> Any:
        return jax.tree.map(
            lambda weight: optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2), weights
        )

    orthogonal = optax.contrib.scale_by_muon(beta=momentum, mu_dtype=state_dtype, weight_dimension_numbers=matrices)
    # An orthogonal matrix's entries have a root mean square of 1/√(longer side), and AdamW's updates about 0.2.
    like_adam = optax.stateless_with_tree_map(lambda update, _: update * 0.2 * max(update.shape[-2:]) ** 0.5)
    return Stackwise(*optax.partition({"muon": optax.chain(_in_turn(orthogonal), like_adam), "others": others}, labels))


def _in_turn(muon: optax.GradientTransformation) -> optax.GradientTransformation:
    """One layer of a stack at a time. All at once, each device would gather the whole stack."""

    def update(gradients: Weights, state: Any, weights: Any = None) -> tuple[Weights, Any]:
        def one(pair: tuple[jax.Array, jax.Array]) -> Any:
            direction, new = muon.update(pair[0], state._replace(mu=pair[1]))
            return direction, new.mu

        pairs = jax.tree.map(
            lambda *pair: jax.lax.map(one, pair) if pair[0].ndim > 2 else one(pair), gradients, state.mu
        )
        directions, mu = (jax.tree.map(lambda _, pair: pair[index], gradients, pairs) for index in (0, 1))  # noqa: B023
        return directions, state._replace(count=optax.safe_increment(state.count), mu=mu)

    return optax.GradientTransformation(muon.init, update)


def layer_by_layer(optimizer: optax.GradientTransformation, layout: Layout) -> optax.GradientTransformation:
    """Shows any optimizer each layer's own matrix, under that layer's name."""

    def update(gradients: Weights, state: Any, weights: Weights) -> tuple[Weights, Any]:
        updates, state = optimizer.update(layout.unstack(gradients), state, layout.unstack(weights))
        return layout.restack(updates, weights), state

    return optax.GradientTransformation(lambda weights: optimizer.init(layout.unstack(weights)), update)
