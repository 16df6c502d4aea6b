"""Running sums of the steps' metrics. They are kept on the host, where counts are exact at any size."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    sums: dict[str, float] = field(default_factory=dict)
    """Each averaged metric's sum since the last line of metrics."""
    counts: dict[str, int] = field(default_factory=dict)
    """The updates in each sum. A reward function may log a metric in only some."""
    totals: dict[str, float] = field(default_factory=dict)
    """Counts, such as tokens, since the start of the run."""
    skipped: int = 0
    streak: int = 0
    """The current number of consecutive skipped updates."""
    line_step: int = 0
    """The step of the last line of metrics."""

    @classmethod
    def from_metadata(cls, stored: dict[str, Any]) -> "Tally":
        """Version 0.1 stored one count for all the sums, as "steps"."""
        values = dict(stored)
        if "steps" in values:
            values["counts"] = dict.fromkeys(values["sums"], values.pop("steps"))
        return cls(**values)

    def add(self, means: dict[str, Any], totals: dict[str, Any]) -> None:
        for sums, values in ((self.sums, means), (self.totals, totals)):
            for name, value in values.items():
                sums[name] = sums.get(name, 0) + value
        for name in means:
            self.counts[name] = self.counts.get(name, 0) + 1
        self.streak = 0

    def skip(self) -> None:
        self.skipped += 1
        self.streak += 1

    def take_means(self, step: int) -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.sums.items()}
        self.sums, self.counts = {}, {}
        self.line_step = step
        return means


def with_perplexity(metrics: dict[str, float]) -> dict[str, float]:
    """Adds perplexity if the loss is a token-prediction loss, as "accuracy" and "tokens" but no "texts" indicate."""
    if not {"loss", "accuracy", "tokens"} <= metrics.keys() or "texts" in metrics:
        return metrics
    return {**metrics, "perplexity": math.inf if metrics["loss"] > 709 else math.exp(metrics["loss"])}
