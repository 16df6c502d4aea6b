"""Your own optimizer: its fields are flags, such as --optimizer.b3 0.999."""

from dataclasses import dataclass
from typing import Any

from easylaunch import Config, Context, Optimizer

extends = ["quickstart"]


@dataclass(frozen=True, kw_only=True)
class AdEMAMix(Optimizer):
    """Adam with a second, slow momentum. The base class brings lr, weight decay and clipping."""

    b3: float = 0.99
    """Decay of the slow momentum."""
    alpha: float = 2.0
    """Weight of the slow momentum."""

    def create(self, context: Context) -> Any:
        import optax  # Here and not at the top, so that --help and config errors stay instant.

        return optax.contrib.ademamix(
            context.schedule, b2=0.95, b3=self.b3, alpha=self.alpha, weight_decay=self.weight_decay, mask=self.decays
        )


config = Config(optimizer=AdEMAMix(lr=2e-3))
