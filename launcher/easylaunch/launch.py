"""`train` and `resume`: everything that can be decided without JAX is decided here first."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easylaunch.config import modules
from easylaunch.config.code import importable
from easylaunch.config.fields import replace
from easylaunch.config.merge import Resolved
from easylaunch.config.units import seconds
from easylaunch.context import Context
from easylaunch.errors import ConfigError, DataError, Error, RunError, UsageError
from easylaunch.idle import idle_keys
from easylaunch.loading import resolve, resolve_run
from easylaunch.parallel.agreement import check_config, check_same, check_storage
from easylaunch.parallel.backend import require_accelerator
from easylaunch.parallel.hosts import Alert, Ended, Hosts
from easylaunch.parallel.job import Job
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import saved_steps
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import latest, read_metrics
from easylaunch.schema import Config
from easylaunch.training.clock import Clock
from easylaunch.training.signals import CTRL_C, Interrupted, Signals
from easylaunch.training.visit import Visit

if TYPE_CHECKING:
    from easylaunch.training.state import State

_NO_MATTER = ("log.", "submit.", "train.time_limit", "model.pretrained")


@dataclass(frozen=True)
class Result:
    run_dir: Path | str
    """Text for one in a bucket."""
    status: str
    """finished, or stopped: then the same call goes on."""
    step: int
    metrics: dict[str, Any]
    """The last value of each key in metrics.jsonl."""
    stopped_by: str | None = None
    """SIGTERM, SIGUSR1, Ctrl-C or train.time_limit."""
    _state: "Callable[[], State | None]" = field(default=lambda: None, repr=False)

    @cached_property
    def state(self) -> "State | None":
        """None if the run was stopped before it had one. That of a run that was already finished is read on demand."""
        return self._state()


def train(config: Config | dict[str, Any] | str | os.PathLike[str], *, overwrite: bool = False) -> Result:
    """Starts the run, or resumes it if its folder holds the same run. `config` may also be a dict, a file or a name."""
    _refuse_while_loading()
    if isinstance(config, Config) and config.run_dir:  # One from `load_config` knows the folder that its files name.
        config = replace(config, run_dir=config.run_dir)
    resolved = resolve([os.fspath(config)]) if isinstance(config, str | os.PathLike) else resolve(overrides=config)
    return launch(resolved, overwrite=overwrite)


def resume(run_dir: str | os.PathLike[str], **sections: Any) -> Result:
    """Goes on from the run's saved config, with changes such as `train={"steps": 2000}`."""
    _refuse_while_loading()
    return launch(resolve_run(RunFolder.of_run(os.fspath(run_dir)), overrides=sections), resuming=True)


def _refuse_while_loading() -> None:
    if modules.loading.get():
        raise UsageError(
            'this file is being read for its config or classes. Put the call under `if __name__ == "__main__":`'
        )


def launch(resolved: Resolved[Config], *, overwrite: bool = False, resuming: bool = False) -> Result:
    config, started, clock = resolved.config, time.monotonic(), Clock()
    problems = list(config.training_problems())
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        problems.append("log.wandb needs the wandb package. Run `pip install wandb`, or set log.wandb to none.")
    if problems:
        raise ConfigError(*problems)
    assert config.run_dir is not None
    folder, limit = RunFolder(config.run_dir), config.train.time_limit
    signals = Signals(seconds(limit) if limit else None, started)
    with signals, Log(config.log.progress, config.debug) as log, importable(resolved):
        try:
            with contextlib.ExitStack() as stack:
                with signals.raising():
                    job = stack.enter_context(Job(config.distributed, log))
                if job.hosts.is_first:
                    stack.enter_context(folder.claimed())
                with signals.raising():
                    visit = _open(folder, resolved, job, overwrite, resuming)
                stack.enter_context(folder.uploading(log.warning))
                return _stay(visit, job, signals, clock, resuming)
        except (Interrupted, Ended) as stop:
            if stop.exit_status not in (75, 130):
                raise
            log.info(str(stop))
            return Result(_place(folder), "stopped", max(saved_steps(folder), default=0), {}, stop.by or CTRL_C)


def _place(folder: RunFolder) -> Path | str:
    return folder.location if folder.is_remote else folder.path


def _open(folder: RunFolder, resolved: Resolved[Config], job: Job, overwrite: bool, resuming: bool) -> Visit:
    check_config(job.hosts, resolved.config, overwrite=overwrite, resuming=resuming)
    check_storage(job.hosts, folder)
    visit = Visit.open(folder, resolved, overwrite=overwrite, resuming=resuming)
    code = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in visit.sources.contents.items()}
    facts = {**code, "checkpoints": visit.steps, "is finished": visit.is_finished}
    check_same(job.hosts, facts, "Give every process the same code, and the same view of the run folder.")
    return visit


def _stay(visit: Visit, job: Job, signals: Signals, clock: Clock, resuming: bool) -> Result:
    config, folder, log, previous = visit.resolved.config, visit.folder, job.log, visit.previous or {}

    def last_words(alert: Alert) -> None:
        log.record(f"{alert.origin}: {alert.message}", "ERROR")
        visit.fail(alert, named=job.hosts.count > 1)
        with contextlib.suppress(Error, OSError):
            folder.upload()

    job.last_words = last_words
    if not visit.is_finished and hasattr(config.data, "check"):
        config.data.check(training=True)
    for notice in visit.resolved.notices:
        log.info(notice)
    for idle in idle_keys(visit.resolved) if not previous else ():
        log.warning(idle)
    context = Context(config, log, pin=previous.get("base"), hosts=job.hosts, revisions=previous.get("revisions", {}))
    visit.check_base(context)
    context.saved_tokenizer = folder.tokenizer_for(config.data, always=resuming) if previous else None
    try:
        return _finished(visit, context) if visit.is_finished else _train(visit, context, job, signals, clock)
    except BaseException as error:
        log.record(str(error) if hasattr(error, "exit_status") else traceback.format_exc(), "ERROR")
        visit.fail(job.fail(error), named=job.hosts.count > 1)
        raise


def _finished(visit: Visit, context: Context) -> Result:
    folder, saved = visit.folder, visit.checkpoint()
    moved, context.hosts = visit.changed("data."), Hosts()  # From here on, no process waits for another.
    with contextlib.nullcontext() if moved else contextlib.suppress(DataError):  # Its data may be long gone.
        visit.identify_data(context)
    for change in visit.sources.changes((visit.previous or {}).get("sources", {}), going_on=False):
        context.log.warning(change)
    if ignored := [str(change) for change in visit.changes if not change.key.startswith(_NO_MATTER)]:
        advice = "For a new run with them, give another --run-dir."
        context.log.warning(f"Nothing is trained, so these changes do nothing: {'; '.join(ignored)}. {advice}")
    step, run = (visit.previous or {})["step"], shlex.quote(str(folder))
    context.log.info(f"{folder} is finished, at step {step}. To train on: easylaunch resume {run} --train.steps N")

    def state() -> "State | None":
        from easylaunch.training.session import final_state

        with context.log, importable(visit.resolved):
            return final_state(context, saved) if saved else None

    return Result(_place(folder), "finished", step, latest(read_metrics(folder)), None, state)


def _train(visit: Visit, context: Context, job: Job, signals: Signals, clock: Clock) -> Result:
    require_accelerator()
    if not visit.checkpoint():
        if step := (visit.previous or {}).get("step"):
            advice = "Restore them, or start again with `train --overwrite`."
            raise RunError(f"{visit.folder} had reached step {step}, but its checkpoints are gone. {advice}")
        if fork := visit.fork:
            context.pin = context.pin or fork.pin_for(context.config.model)
            context.saved_tokenizer = context.saved_tokenizer or fork.folder.tokenizer_for(context.config.data)
        if context.pretrained and visit.folder.real_location in context.pretrained.folders():
            raise RunError(f"model.pretrained needs the run's own folder, {visit.folder}. Give another --run-dir.")
    with signals.raising():
        visit.identify_data(context)
    from easylaunch.training.session import train_in

    run, metrics = train_in(visit, context, job, signals, clock)
    status, state = "stopped" if run.interrupted else "finished", run.state
    visit.end(status, step=run.step)
    if run.interrupted:
        context.log.info(f"Stopped by {run.interrupted} at step {run.step}. The same command goes on from there.")
    else:
        context.log.info(f"Finished at step {run.step}. The run is in {visit.folder}.")
    return Result(_place(visit.folder), status, run.step, metrics, run.interrupted, lambda: state)
