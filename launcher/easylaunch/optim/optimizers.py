"""The settings of the built-in optimizers."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from easylaunch.config.fields import Fixed, Settings
from easylaunch.config.units import NonNegative, Pattern, Positive, ShareBelowOne

if TYPE_CHECKING:
    from optax import GradientTransformation

    from easylaunch.context import Context


NO_MATRIX = r"\.(A_log|time_mix_\w+|experts\.\w+_proj\.bias)$"
"""Matches Mamba's decay rates, RWKV's mixing weights and experts' biases: several dimensions, but no matmul weight."""


@dataclass(frozen=True, kw_only=True)
class Group(Settings):
    """Weights that have their own learning rate or weight decay."""

    pattern: Pattern
    """Matches the names of the group's weights. No weight may be in two groups."""
    lr_factor: NonNegative = 1.0
    """Multiplies the learning rate, and with it the weight decay."""
    weight_decay: NonNegative | None = None
    """Weight decay for all the group's weights, norms and biases too. By default, as for other weights."""


@dataclass(frozen=True, kw_only=True)
class Optimizer(Settings):
    """The settings that all optimizers share. A subclass defines `direction`, or overrides `create`."""

    lr: NonNegative = 3e-4
    """The peak learning rate. The default is for pre-training; fine-tuning, Lion and SGD have other defaults."""
    weight_decay: NonNegative = 0.1
    """Weight decay for matrices (not norms or biases), times the learning rate. By default 0 for fine-tuning."""
    no_decay: tuple[Pattern, ...] = ()
    """Name patterns of other weights to exclude from weight decay."""
    clip_norm: Positive | None = 1.0
    """Clip the gradient to this global norm."""
    state_dtype: Fixed[Literal["float32", "bfloat16"]] = "float32"
    """The momentum's dtype. Second moments stay float32, because bfloat16 would lose their updates."""
    groups: dict[str, Group] = field(default_factory=dict)
    """Weights that have their own learning rate or weight decay, under names of your choice."""

    def _group_of(self, name: str) -> Group | None:
        return next((group for group in self.groups.values() if re.search(group.pattern, name)), None)

    def lr_factor_of(self, name: str) -> float:
        return group.lr_factor if (group := self._group_of(name)) else 1.0

    def weight_decay_of(self, name: str, dimensions: int) -> float:
        if (group := self._group_of(name)) and group.weight_decay is not None:
            return group.weight_decay
        return self.weight_decay if self.decays_weight(name, dimensions) else 0.0

    def decays_weight(self, name: str, dimensions: int) -> bool:
        return dimensions >= 2 and not any(re.search(pattern, name) for pattern in (NO_MATRIX, *self.no_decay))

    def decays(self, weights: dict[str, Any]) -> dict[str, bool]:
        """The `mask` for an Optax optimizer's weight decay."""
        return {name: self.decays_weight(name, weight.ndim) for name, weight in weights.items()}

    def direction(self, context: "Context") -> "GradientTransformation":
        """Turns gradients into the direction of the update, before weight decay and the learning rate."""
        raise NotImplementedError

    def create(self, context: "Context") -> "GradientTransformation":
        from easylaunch.optim.transforms import descend

        return descend(self.direction(context), self, context.layout, context.schedule)


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    b1: ShareBelowOne = 0.9
    """Decay of the momentum."""
    b2: ShareBelowOne = 0.95
    """Decay of the mean squared gradient."""
    eps: Positive = 1e-8
    """Added to the root of the mean squared gradient."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        from easylaunch.optim.transforms import Stackwise

        return Stackwise(*optax.scale_by_adam(self.b1, self.b2, self.eps, mu_dtype=self.state_dtype))


@dataclass(frozen=True, kw_only=True)
class Muon(AdamW):
    """Orthogonalized momentum for the hidden matrices, scaled to suit AdamW's learning rates; AdamW for the rest."""

    momentum: ShareBelowOne = 0.95
    """Decay of the hidden matrices' momentum. b1, b2 and eps are for embeddings, the head and norms."""

    def direction(self, context: "Context") -> "GradientTransformation":
        from easylaunch.optim.transforms import muon

        return muon(self.momentum, self.state_dtype, super().direction(context), context.layout)


@dataclass(frozen=True, kw_only=True)
class Adafactor(Optimizer):
    """Factors second moments into a row and a column, so its state is tiny. The learning rate is absolute."""

    b1: ShareBelowOne = 0.0
    """Decay of the momentum. At 0 there is none to store."""
    eps: Positive = 1e-30
    """Added to each squared gradient."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        momentum = [optax.ema(self.b1, debias=False, accumulator_dtype=self.state_dtype)] if self.b1 else []
        return optax.chain(optax.scale_by_factored_rms(epsilon=self.eps), optax.clip_by_block_rms(1.0), *momentum)


@dataclass(frozen=True, kw_only=True)
class Lion(Optimizer):
    """Sign of the momentum, with half of AdamW's state. Its default learning rate is a fifth of AdamW's."""

    b1: ShareBelowOne = 0.9
    """Weight of the momentum, against the gradient, in each update's direction."""
    b2: ShareBelowOne = 0.99
    """Decay of the momentum."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        from easylaunch.optim.transforms import Stackwise

        return Stackwise(*optax.scale_by_lion(self.b1, self.b2, self.state_dtype))


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent, with momentum if wanted. Its default learning rate is 100 times AdamW's."""

    b1: ShareBelowOne = 0.0
    """Decay of the momentum. At 0 there is none to store."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        from easylaunch.optim.transforms import Stackwise

        return Stackwise(*(optax.trace(self.b1, accumulator_dtype=self.state_dtype) if self.b1 else optax.identity()))
