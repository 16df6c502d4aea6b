"""The settings of the built-in optimizers."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from easylaunch.config.fields import Fixed, Settings
from easylaunch.config.units import NonNegative, Pattern, Positive, ShareBelowOne

if TYPE_CHECKING:
    from optax import GradientTransformation

    from easylaunch.context import Context


NO_MATRIX = r"\.(A_log|time_mix_\w+)$"
"""Mamba's rates and RWKV's shares have two or three dimensions, but multiply nothing as a matrix does."""


@dataclass(frozen=True, kw_only=True)
class Optimizer(Settings):
    """The keys that optimizers share. A subclass gives `direction`, or a whole `create`."""

    lr: NonNegative = 3e-4
    """The peak learning rate."""
    weight_decay: NonNegative = 0.1
    """Each step shrinks the matrices by this times the rate. Norms and biases never decay."""
    no_decay: tuple[Pattern, ...] = ()
    """Patterns of further weights that do not decay."""
    clip_norm: Positive | None = 1.0
    """Scale the gradient down to this global norm."""
    state_dtype: Fixed[Literal["float32", "bfloat16"]] = "float32"
    """Number type of the momentum. Second moments stay float32, because bfloat16 would lose their updates."""

    def decays_weight(self, name: str, dimensions: int) -> bool:
        return dimensions >= 2 and not any(re.search(pattern, name) for pattern in (NO_MATRIX, *self.no_decay))

    def decays(self, weights: dict[str, Any]) -> dict[str, bool]:
        """The `mask` for an Optax optimizer's weight decay."""
        return {name: self.decays_weight(name, weight.ndim) for name, weight in weights.items()}

    def direction(self, context: "Context") -> "GradientTransformation":
        """Turns gradients into the direction of the update, before weight decay and the rate."""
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
    """Orthogonalized momentum for the hidden matrices, scaled so that AdamW's rates suit it; AdamW for the rest."""

    momentum: ShareBelowOne = 0.95
    """Decay of the hidden matrices' momentum. b1, b2 and eps are for embeddings, the head and norms."""

    def direction(self, context: "Context") -> "GradientTransformation":
        from easylaunch.optim.transforms import muon

        return muon(self.momentum, self.state_dtype, super().direction(context), context.layout)


@dataclass(frozen=True, kw_only=True)
class Adafactor(Optimizer):
    """Keeps a matrix's second moments as a row and a column, so its state is tiny. The rate is absolute."""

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
    """Sign of the momentum, with half of AdamW's state. It wants a rate 3 to 10 times smaller."""

    b1: ShareBelowOne = 0.9
    """Share of the momentum in each update's direction."""
    b2: ShareBelowOne = 0.99
    """Decay of the momentum."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        from easylaunch.optim.transforms import Stackwise

        return Stackwise(*optax.scale_by_lion(self.b1, self.b2, self.state_dtype))


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent, with momentum if wanted."""

    b1: ShareBelowOne = 0.0
    """Decay of the momentum. At 0 there is none to store."""

    def direction(self, context: "Context") -> "GradientTransformation":
        import optax

        from easylaunch.optim.transforms import Stackwise

        return Stackwise(*(optax.trace(self.b1, accumulator_dtype=self.state_dtype) if self.b1 else optax.identity()))
