"""Reads runs for `report`, and sets them side by side. None of their code is run."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from easylaunch.config.render import toml_value
from easylaunch.errors import RunError
from easylaunch.reporting import figures
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import Line, latest, read_metrics
from easylaunch.runs.ranking import Ranking, evaluation_starts
from easylaunch.runs.record import RunRecord

_KEYS = ("train/loss", "train/lr", "train/grad_norm", "train/tokens", "eval/loss", "perf/tokens_per_s")
_MAX_BINS = 500

Point = tuple[int, float]


class Curve:
    """One metric over a run of any length, downsampled so that its memory is bounded.

    Points fall into equal-sized bins, and each bin keeps its extremes so that spikes show.
    """

    def __init__(self) -> None:
        self.count, self.last = 0, math.nan
        self._width = 1
        self._bins: list[tuple[Point, Point]] = []
        self._firsts: list[float] = []
        """The first value in each bin: an evenly spaced sample, for the median."""

    def add(self, step: int, value: float) -> None:
        point = step, value
        if self.count == self._width * _MAX_BINS:
            self._bins = [_extremes(*a, *b) for a, b in zip(self._bins[::2], self._bins[1::2], strict=True)]
            self._firsts = self._firsts[::2]
            self._width = 2 * self._width
        if self.count % self._width == 0:
            self._bins.append((point, point))
            self._firsts.append(value)
        elif not self._bins[-1][0][1] <= value <= self._bins[-1][1][1]:
            self._bins[-1] = _extremes(*self._bins[-1], point)
        self.count = self.count + 1
        self.last = value

    def points(self) -> tuple[list[int], list[float]]:
        """Steps and values, to plot."""
        kept = sorted({point for extremes in self._bins for point in extremes})
        return [step for step, _ in kept], [value for _, value in kept]

    @property
    def median(self) -> float:
        """The median value: exact for up to 500 points, and beyond that estimated from an evenly spaced sample."""
        return statistics.median_high(self._firsts)


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=lambda point: point[1]), max(points, key=lambda point: point[1])


@dataclass(frozen=True)
class RunView:
    name: str
    record: RunRecord
    settings: dict[str, Any]
    """The saved config's values, by dotted key."""
    curves: dict[str, Curve]
    step: int
    best_eval_loss: float | None
    """The lowest eval/loss on the run's latest evaluation set."""
    trunk_metrics: Line
    """For a branch, its trunk's last value of each metric at the step where it begins, which its curves start from."""

    def points(self, key: str) -> tuple[list[int], list[float]]:
        """A metric's steps and values, to plot."""
        steps, values = self.curves[key].points()
        if steps and isinstance(start := self.trunk_metrics.get(key), int | float):
            return [self.trunk_metrics["step"], *steps], [start, *values]
        return steps, values


def _trunk_of(folder: RunFolder) -> RunFolder | None:
    """A branch's trunk, where it was or else beside the branch, as when a study's folder has been moved."""
    if trunk := folder.record().trunk:
        location = trunk.rpartition("@")[0]
        for place in (location, f"{os.path.dirname(folder.location)}/{os.path.basename(location)}"):
            with contextlib.suppress(RunError):
                return RunFolder.of_run(place)
    return None


def _view(name: str, folder: RunFolder) -> RunView:
    record = folder.record()
    trunk = _trunk_of(folder)
    trunk_metrics = latest(read_metrics(trunk, until=record.first_step)) if trunk else {}
    curves = {key: Curve() for key in _KEYS}
    step = record.step
    ranking = Ranking(evaluation_starts(record))
    for line in read_metrics(folder):
        step = max(step, line["step"])
        ranking.add(line, is_saved=False)
        for key, curve in curves.items():
            if isinstance(value := line.get(key), int | float):
                curve.add(line["step"], value)
    best = ranking.lowest[0] if math.isfinite(ranking.lowest[0]) else None
    return RunView(name, record, dict(_flat(folder.saved_config())), curves, step, best, trunk_metrics)


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def load_runs(locations: Sequence[str], warn: Callable[[str], None]) -> list[RunView]:
    """Loads the runs at or inside `locations`, and their trunks. Each is named by its path below a common folder."""
    found, faults = {}, []
    for location in locations:
        try:
            run_dirs = [run.location for run in RunFolder(location).runs_inside()] or [location]
        except RunError:
            run_dirs = [location]
        for run_dir in run_dirs:
            try:
                found[RunFolder(run_dir).location] = RunFolder.of_run(run_dir)
            except RunError as error:
                faults.append(error)
    if not (folders := list(found.values())):
        raise faults[0]
    for folder in folders:
        trunk = _trunk_of(folder)
        while trunk and trunk.location not in found:  # A trunk may be a branch too.
            found[trunk.location] = trunk
            trunk = _trunk_of(trunk)
    folders = list(found.values())
    for fault in faults:
        warn(str(fault))
    paths = {folder: "/" + folder.location.lstrip("/") for folder in folders}
    shared = os.path.commonpath(list(map(os.path.dirname, paths.values())))
    return [_view(os.path.relpath(paths[folder], shared), folder) for folder in folders]


def _results(run: RunView) -> dict[str, str]:
    def last(key: str, show: Callable[[float], str]) -> str:
        return show(run.curves[key].last) if run.curves[key].count else "-"

    speed = run.curves["perf/tokens_per_s"]
    return {
        "status": run.record.status,
        "step": f"{run.step}/{run.record.total_steps or '?'}",
        "parameters": figures.count(run.record.parameters),
        "train/tokens": last("train/tokens", figures.count),
        "train/loss": last("train/loss", "{:.4f}".format),
        "eval/loss": last("eval/loss", "{:.4f}".format),
        "best eval/loss": "-" if run.best_eval_loss is None else f"{run.best_eval_loss:.4f}",
        "median tokens/s": figures.count(speed.median) if speed.count else "-",
    }


def ranking(runs: list[RunView]) -> tuple[str, list[RunView], list[RunView]]:
    """Returns the metric to rank by, the runs that have it (best first), and the runs that do not."""
    by_eval = any(run.best_eval_loss is not None for run in runs)
    last_losses = [run.curves["train/loss"].last if run.curves["train/loss"].count else None for run in runs]
    scores = [run.best_eval_loss for run in runs] if by_eval else last_losses
    order = sorted((score, index) for index, score in enumerate(scores) if score is not None)
    unscored = [run for run, score in zip(runs, scores, strict=True) if score is None]
    return "best eval/loss" if by_eval else "train/loss", [runs[index] for _, index in order], unscored


def table(runs: list[RunView]) -> list[list[str]]:
    """A column for each run, the best first. The rows are the settings that differ, and then the results."""
    metric, ranked, unscored = ranking(runs)
    runs = ranked + unscored
    rows = [["run", *(run.name for run in runs)]]
    if len(runs) > 1:
        rows.append([f"rank by {metric}", *map(str, range(1, len(ranked) + 1)), *("-" for _ in unscored)])
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key, "-") for run in runs]
        if any(value != values[0] for value in values):
            rows.append([key, *(value if isinstance(value, str) else toml_value(value) for value in values)])
    results = [_results(run) for run in runs]
    return rows + [[key, *(result[key] for result in results)] for key in results[0]]


def table_text(rows: list[list[str]]) -> str:
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
