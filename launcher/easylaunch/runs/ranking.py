"""Ranks checkpoints by a metric. Only values from the same evaluation set are compared."""

import bisect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from easylaunch.runs.metrics import Line
from easylaunch.runs.record import RunRecord

_SPLIT_BY_NAME = ("loss", "perplexity", "bits_per_byte", "reward")
_LOWER_IS_BETTER = "loss|perplexity|bits_per_byte"
_HIGHER_IS_BETTER = "acc|accuracy|rewards?|margins?|f1|mcc|bleu|chrf|rouge|exact_match|final_number|pattern"


def evaluation_starts(record: RunRecord) -> list[int]:
    """The first step of each of the run's evaluation sets. A new one begins when a resume changes what is evaluated."""
    return [one["from_step"] for one in record.evaluations] or [0]


def with_evaluation(record: RunRecord, digest: str, from_step: int, has_changed: bool) -> list[dict[str, Any]]:
    """The record's list of evaluation sets, updated so that the set `digest` applies from `from_step` on.

    If the record has no digest to compare with, `has_changed` says whether the set has changed.
    """
    known = record.evaluations or [{"from_step": 0, "digest": None if has_changed else digest}]
    earlier = [one for one in known if one["from_step"] < from_step]
    if earlier and earlier[-1]["digest"] == digest:
        return earlier
    return [*earlier, {"from_step": from_step if earlier else 0, "digest": digest}]


def usual_mode(metric: str) -> str | None:
    """Gives "min" or "max", if the metric's name tells which is better."""
    parts = metric.split("/")[1:] or [metric]
    # In eval/loss/SET or train/z_loss/layer_0 the metric comes first. In eval/TASK/acc it follows a name.
    comes_first = parts[0] in _SPLIT_BY_NAME or len(parts) == 1 or re.fullmatch(r"(layer_)?\d+", parts[1])
    name = parts[0] if comes_first else parts[1]
    if re.search(rf"(?<![a-z])({_LOWER_IS_BETTER})(?![a-z])", name):
        return "min"
    return "max" if re.search(rf"(?<![a-z])({_HIGHER_IS_BETTER})(?![a-z])", name) else None


@dataclass
class Ranking:
    starts: list[int]
    metric: str = "eval/loss"
    mode: str = "min"
    scores: dict[int, float] = field(default_factory=dict)
    """The score of each step that has a checkpoint, or is about to get one. Lower is better."""
    lowest: tuple[float, int] = (math.inf, 0)
    """The lowest score on the latest evaluation set, and its step, whether or not that step was saved."""

    @classmethod
    def by_settings(cls, record: RunRecord, checkpoint: Mapping[str, Any]) -> "Ranking":
        """An empty ranking. `checkpoint` is that section of the run's config."""
        metric, mode = checkpoint.get("best_metric", "eval/loss"), checkpoint.get("best_mode", "auto")
        return cls(evaluation_starts(record), metric, (usual_mode(metric) or "min") if mode == "auto" else mode)

    def add(self, line: Line, is_saved: bool = True) -> None:
        if not isinstance(value := line.get(self.metric), int | float) or not math.isfinite(value):
            return
        score = value if self.mode == "min" else -value
        if is_saved:
            self.scores[line["step"]] = score
        if line["step"] >= self.starts[-1]:
            self.lowest = min(self.lowest, (score, line["step"]))

    def best(self, steps: Iterable[int], count: int) -> list[int]:
        """The `count` best of `steps` for each evaluation set, starting with the latest set."""
        groups: dict[int, list[int]] = {}
        for step in sorted(set(steps) & self.scores.keys(), key=lambda step: (self.scores[step], step)):
            groups.setdefault(bisect.bisect(self.starts, step), []).append(step)
        return [step for _, group in sorted(groups.items(), reverse=True) for step in group[:count]]
