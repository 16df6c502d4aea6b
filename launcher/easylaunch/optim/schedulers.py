"""Learning rate schedules. They run on the host, so a new run length or learning rate needs no recompile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from easylaunch.config.fields import OneOf, Settings
from easylaunch.config.units import Natural, Share

if TYPE_CHECKING:
    from easylaunch.context import Context

_MOST_AUTO_WARMUP = 100
_WARMUP, _DECAY = OneOf("warm-up"), OneOf("decay")


@dataclass(frozen=True, kw_only=True)
class Scheduler(Settings):
    """Warm-up, a constant phase, then a decay along the curve that `shape` defines."""

    warmup_steps: Annotated[Natural | Literal["auto"], _WARMUP] = 0
    """After n updates, the learning rate is (n + 1) / (warmup_steps + 1) of the peak.

    auto, the default for fine-tuning: a tenth of the run, up to 100 steps.
    """
    warmup_ratio: Annotated[Share | None, _WARMUP] = None
    """The warm-up as a fraction of the run, in place of warmup_steps."""
    decay_ratio: Annotated[Share, _DECAY] = 1.0
    """The final fraction of the run in which the learning rate decays. It is flat from the warm-up until then."""
    decay_steps: Annotated[Natural | None, _DECAY] = None
    """The decay as a number of final steps, in place of decay_ratio."""
    min_lr_factor: Share = 0.1
    """The final learning rate, as a fraction of the peak."""

    def shape(self, progress: float) -> float:
        """The decay curve: 1 at progress 0, and 0 at progress 1."""
        raise NotImplementedError

    def warmup_length(self, total_steps: int) -> int:
        if self.warmup_ratio is not None:
            return round(self.warmup_ratio * total_steps)
        return min(total_steps // 10, _MOST_AUTO_WARMUP) if self.warmup_steps == "auto" else self.warmup_steps

    def decay_length(self, total_steps: int) -> int:
        return round(self.decay_ratio * total_steps) if self.decay_steps is None else self.decay_steps

    def factor(self, step: int, total_steps: int) -> float:
        warmup = self.warmup_length(total_steps)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        start = max(warmup, total_steps - self.decay_length(total_steps))
        progress = min((step - start) / max(total_steps - start, 1), 1) if step > start else 0
        return 1 - (1 - self.min_lr_factor) * (1 - self.shape(progress))

    def create(self, context: "Context") -> Callable[[int], float]:
        peak, total = context.lr, context.total_steps
        if self.warmup_steps != "auto" and self.warmup_steps > total:
            context.log.warning(
                f"scheduler.warmup_steps {self.warmup_steps} is longer than the run's {total} steps, "
                "so the learning rate never reaches its peak."
            )
        if self.decay_steps and self.decay_steps > (room := max(total - self.warmup_length(total), 0)):
            context.log.warning(f"scheduler.decay_steps {self.decay_steps} is cut to the {room} after the warm-up.")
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
class WSD(Scheduler):
    """Warm-up, a stable phase at the peak, and a short decay to zero."""

    decay_ratio: Annotated[Share, _DECAY] = 0.2
    """The final fraction of the run in which the learning rate decays. It is flat from the warm-up until then."""
    min_lr_factor: Share = 0.0
    """The final learning rate, as a fraction of the peak."""
    decay_shape: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The curve of the decay. 1-sqrt falls fast at first."""

    def shape(self, progress: float) -> float:
        if self.decay_shape == "1-sqrt":
            return 1 - math.sqrt(progress)
        return (Cosine() if self.decay_shape == "cosine" else Linear()).shape(progress)


@dataclass(frozen=True, kw_only=True)
class Constant(Scheduler):
    """Stays at the peak after the warm-up."""

    def shape(self, progress: float) -> float:
        return 1.0
