"""Reads runs for `report`, and sets them side by side. None of their code is run."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from easylaunch.config.render import toml_value
from easylaunch.errors import RunError
from easylaunch.reporting import figures
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import Line, read_metrics


@dataclass(frozen=True)
class RunView:
    name: str
    record: dict[str, Any]
    settings: dict[str, Any]
    """By dotted key."""
    lines: list[Line]

    def curve(self, key: str) -> tuple[list[int], list[float]]:
        points = [line for line in self.lines if isinstance(line.get(key), int | float)]
        return [line["step"] for line in points], [line[key] for line in points]


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def load_runs(locations: Sequence[str], warn: Callable[[str], None]) -> list[RunView]:
    """Each run is named by as much of its path as tells it from the others."""
    found, faults = {}, []
    for location in locations:
        try:
            places = [run.location for run in RunFolder(location).runs_inside()] or [location]
        except RunError:
            places = [location]
        for place in places:
            try:
                found[RunFolder(place).location] = RunFolder.of_run(place)
            except RunError as error:
                faults.append(error)
    if not (folders := list(found.values())):
        raise faults[0]
    for fault in faults:
        warn(str(fault))
    paths = {folder: "/" + folder.location.lstrip("/") for folder in folders}
    shared = os.path.commonpath(list(map(os.path.dirname, paths.values())))
    return [
        RunView(
            os.path.relpath(paths[folder], shared),
            folder.record() or {},
            dict(_flat(folder.saved_config())),
            read_metrics(folder),
        )
        for folder in folders
    ]


def _results(run: RunView) -> dict[str, str]:
    def figure(key: str, pick: Any, show: Any) -> str:
        values = run.curve(key)[1]
        return show(pick(values)) if values else "-"

    def last(values: list[float]) -> float:
        return values[-1]

    step = max(run.record.get("step", 0), *(line["step"] for line in run.lines[-1:]), 0)
    return {
        "status": run.record.get("status", "-"),
        "step": f"{step}/{run.record.get('total_steps', '?')}",
        "parameters": figures.count(run.record.get("parameters", 0)),
        "train/tokens": figure("train/tokens", last, figures.count),
        "train/loss": figure("train/loss", last, "{:.4f}".format),
        "eval/loss": figure("eval/loss", last, "{:.4f}".format),
        "best eval/loss": figure("eval/loss", min, "{:.4f}".format),
        "median tokens/s": figure("perf/tokens_per_s", lambda values: sorted(values)[len(values) // 2], figures.count),
    }


def ranking(runs: list[RunView]) -> tuple[str, list[RunView], list[RunView]]:
    """The measure, the runs that have it from the best down, and the rest."""
    by_eval = any(run.curve("eval/loss")[1] for run in runs)
    scores = [run.curve("eval/loss")[1] if by_eval else run.curve("train/loss")[1][-1:] for run in runs]
    order = sorted((min(score), index) for index, score in enumerate(scores) if score)
    unscored = [run for run, score in zip(runs, scores, strict=True) if not score]
    return "best eval/loss" if by_eval else "train/loss", [runs[index] for _, index in order], unscored


def table(runs: list[RunView]) -> list[list[str]]:
    """A column for each run, the best first. The rows are the settings that differ, and then the results."""
    measure, ranked, unscored = ranking(runs)
    runs = ranked + unscored
    rows = [["run", *(run.name for run in runs)]]
    if len(runs) > 1:
        rows.append([f"rank by {measure}", *map(str, range(1, len(ranked) + 1)), *"-" * len(unscored)])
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
