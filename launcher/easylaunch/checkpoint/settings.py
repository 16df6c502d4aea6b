"""The settings of checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from easylaunch.config.fields import Settings
from easylaunch.config.units import Count, Duration, Natural
from easylaunch.runs.ranking import usual_mode


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Settings):
    """When checkpoints are saved, and which are kept. The last step is always saved."""

    every: Count | None = None
    """Steps between checkpoints."""
    interval: Duration | None = 900.0
    """Time between checkpoints."""
    keep: Count | None = 3
    """How many of the newest checkpoints to keep. "none" keeps them all."""
    keep_best: Natural = 0
    """Also save and keep this many checkpoints with the best value of best_metric."""
    best_metric: str = "eval/loss"
    """The metric that keep_best and RUN@best go by."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether its lowest or its highest value is best. auto knows losses, perplexity, bits per byte and accuracies."""
    keep_every: Count | None = None
    """Also save and keep a checkpoint at every multiple of this many steps."""
    asynchronous: bool = True
    """Keep training while a checkpoint is written."""
    weights_only: bool = False
    """Remove the optimizer state from every checkpoint but the newest."""
    retries: Natural = 3
    """How many times a failed save is retried, after 1 s, 4 s, 16 s and so on, before the run fails."""

    def problems(self) -> Iterator[str]:
        if self.best_mode == "auto" and usual_mode(self.best_metric) is None:
            logged = f"eval/{self.best_metric}"
            guess = f" Did you mean {logged}?" if usual_mode(logged) else ""
            yield f"best_metric {self.best_metric} may be best when low or high. Set best_mode to min or max.{guess}"
