"""Running sums of the steps' metrics. They are kept on the host, where counts are exact at any size."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    sums: dict[str, float] = field(default_factory=dict)
    """Each averaged metric's sum since the last line of metrics, over `steps` applied updates."""
    steps: int = 0
    totals: dict[str, float] = field(default_factory=dict)
    """Counts, such as tokens, since the start of the run."""
    skipped: int = 0
    streak: int = 0
    """The current number of consecutive skipped updates."""
    line_step: int = 0
    """The step of the last line of metrics."""

    def add(self, means: dict[str, Any], totals: dict[str, Any]) -> None:
        for sums, values in ((self.sums, means), (self.totals, totals)):
            for name, value in values.items():
                sums[name] = sums.get(name, 0) + value
        self.steps += 1
        self.streak = 0

    def skip(self) -> None:
        self.skipped += 1
        self.streak += 1

    def take_means(self, step: int) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self.sums.items()}
        self.sums, self.steps = {}, 0
        self.line_step = step
        return means


def with_perplexity(metrics: dict[str, float]) -> dict[str, float]:
    """Adds perplexity if the loss is a token-prediction loss, as "accuracy" and "tokens" but no "texts" indicate."""
    if not {"loss", "accuracy", "tokens"} <= metrics.keys() or "texts" in metrics:
        return metrics
    return {**metrics, "perplexity": math.inf if metrics["loss"] > 709 else math.exp(metrics["loss"])}
