"""Checks a config for a target, and submits it there."""

import contextlib
import importlib.util
import itertools
import os
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

from easylaunch.config.merge import Resolved
from easylaunch.config.tree import dotted, settings, with_value
from easylaunch.config.units import is_url
from easylaunch.credentials import MASK, URLS_VARIABLE, lacks_secret, redacted
from easylaunch.errors import ConfigError, DataError, Error, RunError
from easylaunch.hub.pretrained import open_pretrained
from easylaunch.io.lock import locked
from easylaunch.jobs.snapshot import local_paths, take_snapshot
from easylaunch.jobs.status import status_of
from easylaunch.jobs.submission import SPEC, Submission
from easylaunch.runs.folder import JOB, RECORD, RunFolder
from easylaunch.runs.record import RunRecord
from easylaunch.schema.config import Config
from easylaunch.schema.submit import Kubernetes, Submit
from easylaunch.training.attempt import RunAttempt

Report = Callable[[str], None]
"""Shows a message to the user."""


class AlreadySubmitted(RunError):
    """The run is queued or running."""


def checked(resolved: Resolved[Config], resuming: bool = False, **spec: Any) -> Submission:
    """Takes the job's snapshot, and runs every check that needs neither the scheduler nor the run folder."""
    config = resolved.config
    problems = list(config.training_problems())
    if given := [key for key in ("num_processes", "process_id") if getattr(config.distributed, key) is not None]:
        problems.append(f"distributed.{given[0]} is for processes that you start yourself. Remove it: submit counts.")
    problems += _secrets_in_scripts(config)
    if problems:
        raise ConfigError(*problems)
    config = resolved.config = _passing_urls_as_a_secret(config)
    submission = take_snapshot(resolved, resuming, **spec)
    submission.target.check(local_paths(config))
    is_this_python = submission.target.shares_disk and not config.submit.python
    if config.log.wandb and is_this_python and not importlib.util.find_spec("wandb"):
        raise ConfigError("log.wandb needs the wandb package. Run `pip install wandb`, or set log.wandb to none.")
    # A file that is not here may be on the hosts, or be put there by submit.setup.
    is_here = submission.target.shares_disk and not config.submit.setup
    with contextlib.nullcontext() if is_here else contextlib.suppress(DataError):
        config.check_data(training=True)
    if is_here:
        config.eval.check_task_files()
    if is_this_python:
        config.eval.check_lm_eval()
    name = getattr(config.model, "pretrained", None)
    if name and os.path.isdir(name) and not resuming and not config.submit.setup:
        open_pretrained(name, None, config.model.ignore_options).check_weights()
    return submission


def _secrets_in_scripts(config: Config) -> Iterator[str]:
    advice = "Export it here, name that variable in submit.secrets, and use the variable."
    for setting in settings(config):
        text = str(setting.value)
        if setting.key[0] == "submit" and (redacted(text) != text or f"{MASK}@" in text):
            yield f"{dotted(setting.key)} would write a URL's password or token into scripts. {advice}"


def _passing_urls_as_a_secret(config: Config) -> Config:
    """Passes URLs with credentials to the job through submit.secrets, since the job's config has them redacted."""
    values = [one.value if isinstance(one.value, tuple) else (one.value,) for one in settings(config)]
    urls = [value for value in itertools.chain(*values) if isinstance(value, str) and is_url(value)]
    if with_credentials := [url for url in urls if redacted(url) != url]:
        os.environ[URLS_VARIABLE] = " ".join(
            dict.fromkeys([*with_credentials, *os.environ.get(URLS_VARIABLE, "").split()])
        )
    if not (with_credentials or any(map(lacks_secret, urls))) or not isinstance(config.submit, Submit):
        return config
    if isinstance(config.submit, Kubernetes) and URLS_VARIABLE not in config.submit.secrets:
        advice = f"Put it in the Secret {config.submit.secret_name} as {URLS_VARIABLE}, and add that to submit.secrets."
        raise ConfigError(f"A URL holds a password or a token, which is never written into a manifest. {advice}")
    return with_value(config, ("submit", "secrets"), tuple(dict.fromkeys([*config.submit.secrets, URLS_VARIABLE])))


def is_finished(resolved: Resolved[Config], submission: Submission, overwrite: bool) -> bool:
    """Whether the run has already finished. Raises if it is queued or running, or if its folder holds another run."""
    run = submission.run
    deadline = time.monotonic() + 60
    while (status := status_of(run)) and status.is_ending and time.monotonic() < deadline:
        time.sleep(0.5)
    if status and status.is_live:
        doubt = f" ({status.note})" if status.status == "unknown" or status.is_ending else ""
        state = "may still be running" if doubt else f"is {status.status} already"
        raise AlreadySubmitted(f"{run} {state}{doubt}. To stop it first: easylaunch cancel {shlex.quote(str(run))}")
    if submission.target.is_job_only_path(run.location):
        if overwrite:
            raise RunError(f"--overwrite: this machine cannot see {run}. Delete it there, or give another --run-dir.")
        return bool(status and status.status == "finished" and Submission(run).config == submission.config)
    was_submitted = submission.folder.has(SPEC) or (submission.home / "run_dir").exists()
    if run.names(JOB) and not was_submitted:
        raise RunError(f"{run}/{JOB} holds files, and no job of easylaunch's. Move it away, or give another --run-dir.")
    attempt = RunAttempt.open(run, resolved, overwrite=overwrite, resuming=submission.spec["resuming"], verb="submit")
    return attempt.is_finished


def keep_distributed(resolved: Resolved[Config]) -> None:
    """Restores the [distributed] settings from the run's last job, since the run's own config leaves them out."""
    earlier = Submission(RunFolder(resolved.config.run_dir or ""))
    for key, value in (earlier.config["distributed"] if earlier.exists else {}).items():
        if ("distributed", key) not in resolved.history and value != "none":
            resolved.config = with_value(
                resolved.config, ("distributed", key), tuple(value) if isinstance(value, list) else value
            )


def replaced_run(resolved: Resolved[Config]) -> str | None:
    """The id of the latest attempt of the run that --overwrite replaces.

    A restarted job finds a newer id in the folder, and so does not overwrite its own progress.
    """
    record = RunFolder(resolved.config.run_dir or "").record()
    return record.attempt or record.id


@contextlib.contextmanager
def submit_lock(submission: Submission) -> Iterator[None]:
    def refuse(owner: str) -> None:
        raise AlreadySubmitted(f"{submission.run} is being submitted by {owner}. Wait for that.")

    submission.home.mkdir(parents=True, exist_ok=True)
    with locked(submission.home / "submit.lock", refuse):
        yield


def enqueue(submission: Submission) -> None:
    location_fields = submission.target.location_fields()
    try:
        submission.save()
        record = RunRecord() if submission.is_job_only_path else submission.run.record()
        submission.update(**location_fields, found=[record.id, record.step])
        submission.record_status("queued")
    except OSError as error:
        raise RunError(f"run_dir {submission.run} cannot be written: {error.strerror}. Give another.") from None


def start(submission: Submission, report: Report) -> None:
    if announcement := submission.target.announcement():
        report(announcement)
    report(submission.target.start())


def enqueue_and_start(submission: Submission, report: Report) -> None:
    """Saves and starts the job. If that fails, the run folder is put back as it was, minus any earlier job's files."""
    run = submission.run
    is_job_only_path = submission.target.is_job_only_path(run.location)
    old_record = run.read(RECORD) if not is_job_only_path and run.has(RECORD) else None
    is_new = not is_job_only_path and not run.has("")
    enqueue(submission)
    try:
        start(submission, report)
    except BaseException:
        with contextlib.suppress(Error, OSError):
            if not submission.state().get("created"):
                submission.clear()
                if not submission.folder.names(""):
                    RunFolder(submission.folder.location.removesuffix(JOB)).remove(JOB)
                if not is_job_only_path:
                    if old_record:
                        run.write(RECORD, old_record)
                    else:
                        run.remove(RECORD)
                if is_new and not run.is_remote:
                    run.path.rmdir()
        raise


def submit(resolved: Resolved[Config], submission: Submission, overwrite: bool, report: Report) -> bool:
    """Submits the job and returns True, or returns False if the run is already finished."""
    with submit_lock(submission):
        if is_finished(resolved, submission, overwrite):
            run = shlex.quote(str(submission.run))
            report(f"{submission.run} is finished. To train on: easylaunch submit {run} --train.steps N")
            return False
        submission.target.probe(local_paths(resolved.config))
        enqueue_and_start(submission, report)
    return True
