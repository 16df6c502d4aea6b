"""Learning rate schedules. They run on the host, so a new length or rate compiles nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from easylaunch.config.fields import Settings
from easylaunch.config.units import Natural, Share

if TYPE_CHECKING:
    from easylaunch.context import Context


@dataclass(frozen=True, kw_only=True)
class Scheduler(Settings):
    """Warm-up, a flat stretch, then a decay whose form `shape` gives."""

    warmup_steps: Natural = 0
    """After n updates, the rate is (n + 1) / (warmup_steps + 1) of the peak."""
    decay_ratio: Share = 1.0
    """The last share of the run that decays. The rate is flat between the warm-up and that."""
    min_lr_factor: Share = 0.1
    """The share of the peak that the decay ends at."""

    def shape(self, progress: float) -> float:
        """From 1 at progress 0 to 0 at progress 1."""
        raise NotImplementedError

    def factor(self, step: int, total_steps: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / (self.warmup_steps + 1)
        start = max(self.warmup_steps, total_steps - round(self.decay_ratio * total_steps))
        progress = min((step - start) / max(total_steps - start, 1), 1) if step > start else 0
        return 1 - (1 - self.min_lr_factor) * (1 - self.shape(progress))

    def create(self, context: "Context") -> Callable[[int], float]:
        peak, total = context.lr, context.total_steps
        if self.warmup_steps > total:
            context.log.warning(
                f"scheduler.warmup_steps {self.warmup_steps} is longer than the run's {total} steps, "
                "so the rate never reaches its peak."
            )
        return lambda step: peak * self.factor(step, total)


@dataclass(frozen=True, kw_only=True)
class Cosine(Scheduler):
    """Decays along half a cosine wave."""

    def shape(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True)
class Linear(Scheduler):
    """Decays along a straight line."""

    def shape(self, progress: float) -> float:
        return 1 - progress


@dataclass(frozen=True, kw_only=True)
class Sqrt(Scheduler):
    """Decays as √(1 − t): slowly at first, and fast at the end."""

    def shape(self, progress: float) -> float:
        return math.sqrt(1 - progress)


@dataclass(frozen=True, kw_only=True)
class Constant(Scheduler):
    """Stays at the peak after the warm-up."""

    def shape(self, progress: float) -> float:
        return 1.0
