"""easylaunch status"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from easylaunch.config.units import shown_path
from easylaunch.errors import Error, NoRun
from easylaunch.runs.folder import RunFolder


@dataclass
class Status:
    """List runs with their state, step, loss, speed and time left. For a single run, also its checkpoints."""

    runs: Positional[tuple[str, ...]] = ()
    """Runs, or folders of runs. By default those in ./runs, and those submitted from this machine."""
    json: bool = False
    """Print JSON: an object if a single run is named, otherwise a list."""

    def __call__(self) -> None:
        from easylaunch.io.storage import each
        from easylaunch.jobs.status import checkpoints_of
        from easylaunch.jobs.submission import Submission, runs_at
        from easylaunch.reporting.comparison import table_text

        named = [run for location in self.runs for run in runs_at(location)]
        folders = named or [*RunFolder("runs").runs_inside(), *Submission.submitted_here()]
        found = list(filter(None, each(self._summary, {run.real_location: run for run in folders}.values())))
        is_one = len(named) == 1 and named[0].location == RunFolder(self.runs[0]).location
        if is_one:
            found[0]["checkpoints"] = checkpoints_of(named[0])
        if self.json:
            print(json.dumps(found[0] if is_one else found, indent=2))
            return
        if not found:
            print("There is no run in ./runs, and none was submitted from here.", file=sys.stderr)
            return
        print(table_text([["run", "status", "step", "loss", "tokens/s", "left", "job"], *map(_row, found)]))
        for one in found:
            if one["note"]:
                print(f"{shown_path(one['run_dir'])}: {one['note']}")
        if is_one and (checkpoints := found[0]["checkpoints"]):
            print()
            print(
                table_text([["checkpoint", "tokens", "lr", "eval/loss", "holds"], *map(_checkpoint_row, checkpoints)])
            )

    def _summary(self, run: RunFolder) -> dict[str, Any] | None:
        from easylaunch.jobs.status import summary

        try:
            found = summary(run)
        except Error as error:
            if len(self.runs) == 1 and run.location == RunFolder(self.runs[0]).location:
                raise
            print(f"warning: {error}", file=sys.stderr)
            return None
        if found is None and self.runs:
            raise NoRun(run)
        return found


def _row(run: dict[str, Any]) -> list[str]:
    from easylaunch.reporting import figures

    shown = {"loss": "{:.4f}".format, "tokens_per_s": figures.count, "seconds_left": figures.duration}
    return [
        shown_path(run["run_dir"]),
        run["status"],
        f"{run['step']}/{run['total_steps']}" if run["total_steps"] else "-",
        *("-" if run[key] is None else show(run[key]) for key, show in shown.items()),
        f"{run['target']} {run['job']}" if run["target"] else "-",
    ]


def _checkpoint_row(checkpoint: dict[str, Any]) -> list[str]:
    from easylaunch.reporting import figures

    shown = {"tokens": figures.count, "lr": figures.learning_rate, "eval_loss": "{:.4f}".format}
    cells = ["-" if checkpoint[key] is None else show(checkpoint[key]) for key, show in shown.items()]
    return [str(checkpoint["step"]), *cells, ", ".join(checkpoint["holds"]) or "nothing that can be read"]
