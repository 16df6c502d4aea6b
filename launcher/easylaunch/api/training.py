"""`train` and `resume`: everything that can be decided without JAX is decided here first."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easylaunch.build.clock import Clock
from easylaunch.build.divergence import LossMonitor
from easylaunch.checkpoint.index import saved_steps, split_reference
from easylaunch.config import modules
from easylaunch.config.code import importable
from easylaunch.config.fields import replace
from easylaunch.config.merge import Resolved
from easylaunch.config.units import seconds
from easylaunch.context import Context, Inherited
from easylaunch.distributed.agreement import check_config, check_same, check_storage
from easylaunch.distributed.backend import require_accelerator
from easylaunch.distributed.hosts import Alert, Ended, Hosts
from easylaunch.distributed.job import Job
from easylaunch.errors import INTERRUPTED, STOPPED, ConfigError, DataError, Error, RunError, UsageError
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import latest, read_metrics
from easylaunch.runs.record import RunRecord
from easylaunch.schema.config import Config
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import resolve_run
from easylaunch.schema.unused_keys import unused_keys
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.recording import RunRecorder
from easylaunch.training.signals import CTRL_C, Interrupted, Signals

if TYPE_CHECKING:
    from easylaunch.build.state import State
    from easylaunch.training.trainer import Trainer

_NO_EFFECT_ON_RESULT = ("log.", "submit.", "train.time_limit", "model.pretrained")


@dataclass(frozen=True)
class Result:
    run_dir: Path | str
    """The run folder: a Path, or a URL string if it is in a bucket."""
    status: str
    """Either "finished" or "stopped". Repeating the call resumes a stopped run."""
    step: int
    metrics: dict[str, Any]
    """The last value of each key in metrics.jsonl."""
    stopped_by: str | None = None
    """What stopped the run: SIGTERM, SIGHUP, SIGUSR1, Ctrl-C or train.time_limit."""
    _state: "Callable[[], State | None]" = field(default=lambda: None, repr=False)

    @cached_property
    def state(self) -> "State | None":
        """The final training state, or None if the run was stopped before training began.

        For a run that was already finished, the state is read from its checkpoint on first access.
        """
        return self._state()


def train(config: Config | dict[str, Any] | str | os.PathLike[str], *, overwrite: bool = False) -> Result:
    """Starts the run, or resumes it if its folder holds the same run. `config` may also be a dict, a file or a name."""
    _refuse_while_loading()
    # A `load_config` result remembers the run_dir that its files set.
    if isinstance(config, Config) and config.run_dir:
        config = replace(config, run_dir=config.run_dir)
    resolved = resolve([os.fspath(config)]) if isinstance(config, str | os.PathLike) else resolve(overrides=config)
    return launch(resolved, overwrite=overwrite)


def resume(run_dir: str | os.PathLike[str], **sections: Any) -> Result:
    """Resumes a run from its saved config, with overrides such as `train={"steps": 2000}`. RUN@STEP rewinds it."""
    _refuse_while_loading()
    location, which = split_reference(os.fspath(run_dir))
    return launch(resolve_run(RunFolder.of_run(location), overrides=sections), resuming=True, rewind_to=which)


def _refuse_while_loading() -> None:
    if modules.loading.get():
        raise UsageError(
            'this file is being read for its config or classes. Put the call under `if __name__ == "__main__":`'
        )


def launch(
    resolved: Resolved[Config], *, overwrite: bool = False, resuming: bool = False, rewind_to: str | None = None
) -> Result:
    """Checks the config, claims the run folder, builds the trainer and runs it."""
    config = resolved.config
    started = time.monotonic()
    clock = Clock()
    _check(config)
    assert config.run_dir is not None
    folder = RunFolder(config.run_dir)
    limit = config.train.time_limit
    signals = Signals(seconds(limit) if limit else None, started)
    with signals, Log(config.log.progress, config.debug) as log, importable(resolved):
        try:
            with contextlib.ExitStack() as stack:
                with signals.raising():
                    job = stack.enter_context(Job(config.distributed, log))
                if job.hosts.is_first:
                    stack.enter_context(folder.claimed())
                with signals.raising():
                    attempt = _open(folder, resolved, job, overwrite, resuming, rewind_to)
                stack.enter_context(folder.uploading(log.warning))
                if not attempt.is_finished:
                    config.eval.check_tasks()
                    config.check_data(training=True)
                recorder = RunRecorder(attempt)
                stack.enter_context(_recording_failure(recorder, job))
                context = _context_for(attempt, job, signals, resuming)
                if attempt.is_finished:
                    return _result_of_finished_run(attempt, context)
                _check_start(attempt, context, signals)

                # Everything above runs without JAX, so that a mistake shows within a second.
                from easylaunch.build.compiling import on_devices
                from easylaunch.training.trainer import Trainer

                with on_devices(), contextlib.ExitStack() as resources:
                    trainer = Trainer.from_newest_checkpoint(context, attempt, signals, clock, resources, job)
                    trainer.run(recorder)
                return _conclude(recorder, trainer)
        except (Interrupted, Ended) as stop:
            if stop.exit_status not in (STOPPED, INTERRUPTED):
                raise
            log.info(str(stop))
            return Result(
                _result_run_dir(folder), "stopped", max(saved_steps(folder), default=0), {}, stop.by or CTRL_C
            )


def _check(config: Config) -> None:
    problems = list(config.training_problems())
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        problems.append("log.wandb needs the wandb package. Run `pip install wandb`, or set log.wandb to none.")
    if problems:
        raise ConfigError(*problems)


def _result_run_dir(folder: RunFolder) -> Path | str:
    return folder.location if folder.is_remote else folder.path


def _open(
    folder: RunFolder, resolved: Resolved[Config], job: Job, overwrite: bool, resuming: bool, rewind_to: str | None
) -> RunAttempt:
    check_config(job.hosts, resolved.config, overwrite=overwrite, resuming=resuming)
    check_storage(job.hosts, folder)
    attempt = RunAttempt.open(folder, resolved, overwrite=overwrite, resuming=resuming, rewind_to=rewind_to)
    code = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in attempt.sources.contents.items()}
    metadata = {**code, "checkpoints": attempt.steps, "is finished": attempt.is_finished}
    check_same(job.hosts, metadata, "Give every process the same code, and the same view of the run folder.")
    return attempt


@contextlib.contextmanager
def _recording_failure(recorder: RunRecorder, job: Job) -> Iterator[None]:
    """Writes any error to the log and to run.json, and tells the other processes."""
    log = job.log
    is_one_of_several = job.hosts.count > 1

    def on_abort(alert: Alert) -> None:
        log.record(f"{alert.origin}: {alert.message}", "ERROR")
        recorder.fail(alert, named=is_one_of_several)
        with contextlib.suppress(Error, OSError):
            recorder.attempt.folder.upload()

    job.on_abort = on_abort
    try:
        yield
    except BaseException as error:
        log.record(str(error) if hasattr(error, "exit_status") else traceback.format_exc(), "ERROR")
        recorder.fail(job.fail(error), named=is_one_of_several)
        raise


def _context_for(attempt: RunAttempt, job: Job, signals: Signals, resuming: bool) -> Context:
    """Builds the context for resuming the stored run, or else for a new run."""
    folder, log = attempt.folder, job.log
    if attempt.previous and attempt.may_start_fresh:
        trial = Context(attempt.resolved.config, log, hosts=job.hosts, inherited=Inherited(attempt.previous))
        trial.record.revisions = {} if attempt.overwrite else dict(attempt.previous.revisions)
        with signals.raising():
            if not attempt.has_same_inputs(trial):
                if attempt.steps:
                    log.warning("The data or the base has changed since the folder's run, so it is replaced.")
                attempt.start_fresh()
    for notice in attempt.resolved.notices:
        log.info(notice)
    config = attempt.resolved.config
    context = Context(config, log, hosts=job.hosts, inherited=Inherited(attempt.previous))
    newly_set = [change.key for change in attempt.changes] if attempt.previous else None
    for warning in unused_keys(attempt.resolved, newly_set):
        log.warning(warning)
    if attempt.previous:
        context.inherited.base_ref = folder.base_model_ref()
        context.record.revisions = dict(attempt.previous.revisions)
        attempt.check_base(context)
        if not attempt.lost_config:
            context.inherited.tokenizer_path = folder.tokenizer_for(config.data, always=resuming)
    elif trunk := attempt.trunk:
        record = trunk.folder.record()
        tokenizer = trunk.folder.tokenizer_for(config.data, always=True)
        context.inherited = Inherited(record, trunk.folder.base_model_ref(), tokenizer)
        if not any(change.key.endswith(".revision") for change in attempt.changes_from_trunk):
            context.record.revisions = dict(record.revisions)
    return context


def _result_of_finished_run(attempt: RunAttempt, context: Context) -> Result:
    folder, log = attempt.folder, context.log
    record = attempt.previous or RunRecord()
    data_settings_changed = attempt.changed("data.")
    context.hosts = Hosts()  # From here on, no process waits for another.
    with (
        contextlib.nullcontext() if data_settings_changed else contextlib.suppress(DataError, ConfigError)
    ):  # Its data, or its teacher, may be long gone.
        attempt.identify_data(context)
    for change in attempt.sources.changes(record.sources, going_on=False):
        log.warning(change)
    if ignored := [str(change) for change in attempt.changes if not change.key.startswith(_NO_EFFECT_ON_RESULT)]:
        advice = "For a new run with them, give another --run-dir."
        log.warning(f"Nothing is trained, so these changes do nothing: {'; '.join(ignored)}. {advice}")
    command = f"easylaunch resume {shlex.quote(str(folder))} --train.steps N"
    log.info(f"{folder} is finished, at step {record.step}. To train on: {command}")
    if record.loss_jump:
        log.warning(f"Its loss jumped at step {record.loss_jump}, and did not come back.")

    def state() -> "State | None":
        from easylaunch.build.compiling import on_devices
        from easylaunch.training.trainer import Trainer

        if not attempt.checkpoint():
            return None
        with log, importable(attempt.resolved), on_devices(), contextlib.ExitStack() as resources:
            return Trainer(context, attempt, Signals(None, 0), Clock(), resources).current_run.state

    return Result(_result_run_dir(folder), "finished", record.step, latest(read_metrics(folder)), None, state)


def _check_start(attempt: RunAttempt, context: Context, signals: Signals) -> None:
    """Checks that any allocated accelerator works, that the starting weights exist, and that the data is unchanged."""
    require_accelerator()
    if (previous := attempt.previous) and previous.step > previous.first_step and not attempt.checkpoint():
        advice = "Restore them, or start again with `train --overwrite`."
        raise RunError(f"{attempt.folder} had reached step {previous.step}, but its checkpoints are gone. {advice}")
    if not attempt.resumed_from():
        if fork := attempt.fork:
            inherited = context.inherited
            inherited.base_ref = inherited.base_ref or fork.base_model_ref_for(context.config.model)
            inherited.tokenizer_path = inherited.tokenizer_path or fork.folder.tokenizer_for(context.config.data)
        if base := context.pretrained:
            base.check_weights()
            if attempt.folder.real_location in base.folders():
                raise RunError(
                    f"model.pretrained needs the run's own folder, {attempt.folder}. Give another --run-dir."
                )
    with signals.raising():
        attempt.identify_data(context)


def _conclude(recorder: RunRecorder, trainer: "Trainer") -> Result:
    attempt = recorder.attempt
    context, run, metrics = trainer.context, trainer.current_run, trainer.sinks.latest
    status = "stopped" if run.interrupted else "finished"
    state = run.state
    recorder.end(status, step=run.step)
    if attempt.overwrite and not recorder.has_stepped and not attempt.previous and attempt.stored:
        context.log.info(f"Stopped by {run.interrupted} before the first step. No work in {attempt.folder} is lost.")
    elif run.interrupted:
        advice = "The same command goes on from there."
        if attempt.overwrite:
            advice += " If its data, code or base may have changed, leave out --overwrite."
        context.log.info(f"Stopped by {run.interrupted} at step {run.step}. {advice}")
    else:
        context.log.info(f"Finished at step {run.step}. The run is in {attempt.folder}.")
    if state.loss_monitor.jump_step:
        context.log.warning(_jump_warning(attempt.folder, state.loss_monitor))
    return Result(_result_run_dir(attempt.folder), status, run.step, metrics, run.interrupted, lambda: state)


def _jump_warning(folder: RunFolder, monitor: LossMonitor) -> str:
    fault = f"The loss jumped from about {monitor.level:.4g} at step {monitor.jump_step}, and has not come back."
    if earlier := [step for step in saved_steps(folder) if step < monitor.last_normal_step]:
        command = f"easylaunch resume {shlex.quote(f'{folder}@{earlier[-1]}')} --optimizer.lr LOWER"
        advice = f"To go back to it: {command}, or pass over the batches with --train.skip_batches N."
        return f"{fault} Step {earlier[-1]} is from before that. {advice}"
    return f"{fault} No checkpoint is from before that. Start again with a lower optimizer.lr."
