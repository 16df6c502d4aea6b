"""easylaunch submit"""

import os
import shlex
import sys
from dataclasses import dataclass

from tyro.conf import Positional

from easylaunch.cli.arguments import Layers
from easylaunch.cli.process import keep_to_cpu
from easylaunch.config.files import SUFFIXES
from easylaunch.config.merge import Resolved
from easylaunch.config.units import Count
from easylaunch.errors import UsageError
from easylaunch.hardware.chips import hardware_named
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.config import Config
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import resolve_run


def print_notice(text: str) -> None:
    print(text, file=sys.stderr)


@dataclass
class Submit:
    """Submit a run as a batch job that restarts until it is done. Each run's folder is printed."""

    layers: Layers
    run: Positional[str | None] = None
    """Continue this run from its saved config, as `resume` does."""
    dry_run: bool = False
    """Print what would be sent, and do nothing."""
    overwrite: bool = False
    """Replace the run that the folder holds."""
    skip_fit_check: bool = False
    """Submit even if the estimate says that the run does not fit."""
    sweep: tuple[str, ...] = ()
    """KEY=A,B: make a run for each value. Repeat the flag to get a run for each combination."""
    max_parallel: Count | None = None
    """How many runs of a sweep run at once. By default 4 on Slurm and Kubernetes, and else 1."""

    def __call__(self) -> None:
        if self.run and self.run.endswith(SUFFIXES):
            raise UsageError(f"unexpected argument {self.run!r}. Did you mean --config {self.run}?")
        if self.run and self.sweep and not os.path.isdir(self.run):
            raise UsageError(f"unexpected argument {self.run!r}. Join a sweep's values with commas: KEY=A,B.")
        if self.run and (self.sweep or self.overwrite):
            raise UsageError("RUN goes on as it is, so --sweep and --overwrite do not apply. Give --config instead.")
        if self.max_parallel and not self.sweep:
            raise UsageError("--max-parallel is for a sweep. Add --sweep KEY=A,B, or remove it.")
        if self.sweep:
            self._submit_sweep()
        else:
            self._submit_one()

    def _check_fit(self, runs: list[Resolved[Config]]) -> None:
        submit = runs[0].config.submit
        if self.skip_fit_check or not (name := getattr(submit, "hardware", None)):
            return
        hardware = hardware_named(name, os.environ | submit.env)
        keep_to_cpu()
        from easylaunch.planning.preflight import check_fit

        check_fit(runs, hardware, print_notice)

    def _submit_one(self) -> None:
        files, flags = self.layers.files, self.layers.flags
        resolved = resolve_run(RunFolder.of_run(self.run), files, flags) if self.run else resolve(files, flags)
        from easylaunch.jobs import submitting

        if self.run:
            submitting.keep_distributed(resolved)
        for notice in resolved.notices:
            print_notice(notice)
        replaces = submitting.replaced_run(resolved) if self.overwrite and not self.dry_run else None
        job = submitting.checked(resolved, resuming=bool(self.run), replaces=replaces)
        self._check_fit([resolved])
        if self.dry_run:
            print(job.target.preview(), end="")
            return
        if submitting.submit(resolved, job, self.overwrite, print_notice):
            print_notice(f"To follow it: easylaunch logs {shlex.quote(str(job.run))} --follow")
        print(job.run.location)

    def _submit_sweep(self) -> None:
        from easylaunch.jobs.sweeps import Sweep, members

        runs = members(self.sweep, lambda values: resolve(self.layers.files, [*self.layers.flags, *values]))
        for notice in dict.fromkeys(notice for run in runs for notice in run.notices):
            print_notice(notice)
        sweep = Sweep(runs, self.max_parallel, self.overwrite, self.dry_run)
        self._check_fit(runs)
        if self.dry_run:
            print(*(job.target.preview() for job in sweep.jobs), sep="---\n", end="")
            return
        sweep.submit(print_notice)
        print(*(job.run.location for job in sweep.jobs), sep="\n")
