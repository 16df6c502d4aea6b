"""Checks a config for a target, and hands it over."""

import contextlib
import importlib.util
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

from easylaunch.config.merge import Resolved
from easylaunch.config.tree import with_value
from easylaunch.errors import ConfigError, DataError, Error, RunError
from easylaunch.jobs.freezing import freeze, local_paths
from easylaunch.jobs.standing import standing_of
from easylaunch.jobs.submission import Submission
from easylaunch.runs.folder import JOB, RECORD, RunFolder
from easylaunch.runs.lock import locked
from easylaunch.schema import Config
from easylaunch.training.visit import Visit

Say = Callable[[str], None]


class Live(RunError):
    """The run is queued or running."""


def checked(resolved: Resolved[Config], resuming: bool = False, **order: Any) -> Submission:
    """All that can be told without a client or the run folder."""
    config = resolved.config
    problems = list(config.training_problems())
    if given := [key for key in ("num_processes", "process_id") if getattr(config.distributed, key) is not None]:
        problems.append(f"distributed.{given[0]} is for processes that you start yourself. Remove it: submit counts.")
    if problems:
        raise ConfigError(*problems)
    submission = freeze(resolved, resuming, **order)
    submission.target.check(local_paths(config))
    is_this_python = submission.target.shares_disk and not config.submit.python
    if config.log.wandb and is_this_python and not importlib.util.find_spec("wandb"):
        raise ConfigError("log.wandb needs the wandb package. Run `pip install wandb`, or set log.wandb to none.")
    if hasattr(config.data, "check"):
        # A file that is not here may be on the hosts, or be put there by submit.setup.
        is_here = submission.target.shares_disk and not config.submit.setup
        with contextlib.nullcontext() if is_here else contextlib.suppress(DataError):
            config.data.check(training=True)
    return submission


def is_finished(resolved: Resolved[Config], submission: Submission, overwrite: bool) -> bool:
    """Refuses a run that is live, and a folder that holds another run."""
    run, deadline = submission.run, time.monotonic() + 60
    while (standing := standing_of(run)) and standing.is_ending and time.monotonic() < deadline:
        time.sleep(0.5)
    if standing and standing.is_live:
        doubt = f" ({standing.note})" if standing.status == "unknown" or standing.is_ending else ""
        state = "may still be running" if doubt else f"is {standing.status} already"
        raise Live(f"{run} {state}{doubt}. To stop it first: easylaunch cancel {shlex.quote(str(run))}")
    if submission.target.is_away(run.location):
        if overwrite:
            raise RunError(f"--overwrite: this machine cannot see {run}. Delete it there, or give another --run-dir.")
        return bool(standing and standing.status == "finished" and Submission(run).config == submission.config)
    return Visit.open(
        run, resolved, overwrite=overwrite, resuming=submission.order["resuming"], verb="submit"
    ).is_finished


def keep_distributed(resolved: Resolved[Config]) -> None:
    """A run's own config leaves that section out, but its last job's has it."""
    earlier = Submission(RunFolder(resolved.config.run_dir or ""))
    for key, value in (earlier.config["distributed"] if earlier.exists else {}).items():
        if ("distributed", key) not in resolved.history and value != "none":
            resolved.config = with_value(
                resolved.config, ("distributed", key), tuple(value) if isinstance(value, list) else value
            )


def replaced_run(resolved: Resolved[Config]) -> str | None:
    """The id of the run that --overwrite is aimed at. A restart of the job finds another there, and keeps it."""
    return (RunFolder(resolved.config.run_dir or "").record() or {}).get("id")


@contextlib.contextmanager
def alone(submission: Submission) -> Iterator[None]:
    def refuse(owner: str) -> None:
        raise Live(f"{submission.run} is being submitted by {owner}. Wait for that.")

    submission.home.mkdir(parents=True, exist_ok=True)
    with locked(submission.home / "submit.lock", refuse):
        yield


def enqueue(submission: Submission) -> None:
    place = submission.target.place()
    try:
        submission.save()
        record = {} if submission.is_away else submission.run.record() or {}
        submission.update(**place, found=[record.get("id"), record.get("step")])
        submission.record_status("queued")
    except OSError as error:
        raise RunError(f"run_dir {submission.run} cannot be written: {error.strerror}. Give another.") from None


def start(submission: Submission, say: Say) -> None:
    if announcement := submission.target.announcement():
        say(announcement)
    say(submission.target.start())


def hand_over(submission: Submission, say: Say) -> None:
    """If the target refuses, the run folder is left as it was, but for an earlier job's files."""
    run = submission.run
    is_away = submission.target.is_away(run.location)
    before = run.read(RECORD) if not is_away and run.has(RECORD) else None
    is_new = not is_away and not run.has("")
    enqueue(submission)
    try:
        start(submission, say)
    except BaseException:
        with contextlib.suppress(Error, OSError):
            if not submission.state().get("created"):
                RunFolder(submission.folder.location.removesuffix(JOB)).remove(JOB)
                if not is_away:
                    run.write(RECORD, before) if before else run.remove(RECORD)
                if is_new and not run.is_remote:
                    run.path.rmdir()
        raise


def submit(resolved: Resolved[Config], submission: Submission, overwrite: bool, say: Say) -> bool:
    """False if the run is finished."""
    with alone(submission):
        if is_finished(resolved, submission, overwrite):
            run = shlex.quote(str(submission.run))
            say(f"{submission.run} is finished. To train on: easylaunch submit {run} --train.steps N")
            return False
        submission.target.probe(local_paths(resolved.config))
        hand_over(submission, say)
    return True
