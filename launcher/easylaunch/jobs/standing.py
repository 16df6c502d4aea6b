"""Where a run stands. The scheduler is asked, since a job that was killed has had no chance to say so."""

import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from easylaunch.errors import SubmitError
from easylaunch.jobs import daemons
from easylaunch.jobs.submission import Submission
from easylaunch.jobs.target import Standing
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import latest, read_metrics

STARTER = "starter"
_LIVE = ("queued", "running")


def job_standing(submission: Submission) -> Standing:
    held = submission.state().get("held")
    if held and not submission.is_cancelled:
        if held["machine"] != socket.gethostname() or daemons.is_alive(Path(held["folder"]), STARTER):
            return Standing("queued", "It waits for its turn in the sweep.")
        if submission.state().get("held"):
            return Standing("stopped", submission.state().get("note") or "Its sweep has stopped. Submit that again.")
    try:
        standing = Standing("cancelled") if held and submission.is_cancelled else submission.target.standing()
    except SubmitError as error:
        return Standing("unknown", str(error))
    if not standing.is_live and submission.is_cancelled:
        return Standing("cancelled")
    return standing


def standing_of(run: RunFolder) -> Standing | None:
    """None if there is neither a run nor a job."""
    submission = Submission(run)
    of_job = job_standing(submission) if submission.exists else None
    if of_job and of_job.is_live:
        return of_job
    if submission.is_away or (record := run.record()) is None:
        return of_job
    status, error = record.get("status", "unknown"), record.get("error") or ""
    is_the_jobs = of_job is not None and record.get("job") == submission.name
    if status == "finished":
        # A job that was to replace or extend it may have ended before it got that far.
        is_untouched = of_job and submission.state().get("found") == [record.get("id"), record.get("step")]
        return of_job if of_job and is_untouched else Standing(status)
    if of_job and is_the_jobs:
        # A job whose processes have all exited with 0 has finished its run, unless it never got to it.
        ending = of_job if of_job.status != "finished" else Standing("stopped")
        return replace(ending, note=error) if error and status == ending.status == "failed" else ending
    if status not in _LIVE:
        return Standing(status, error)
    if (in_use := run.is_in_use()) is None:
        return Standing("unknown", "It was not submitted, and its folder has no lock that would tell.")
    return Standing("running") if in_use else Standing("failed", "Its process is gone. The same command goes on.")


def summary(run: RunFolder) -> dict[str, Any] | None:
    if (standing := standing_of(run)) is None:
        return None
    submission = Submission(run)
    record, last = ({}, {}) if submission.is_away else (run.record() or {}, latest(read_metrics(run)))
    step, total = max(last.get("step", 0), record.get("step", 0)), record.get("total_steps")
    pace = last.get("perf/step_s") if standing.status == "running" else None
    is_the_jobs = submission.exists and (standing.is_live or record.get("job", submission.name) == submission.name)
    return {
        "run_dir": run.location,
        "status": standing.status,
        "step": step,
        "total_steps": total,
        "loss": last.get("train/loss"),
        "eval_loss": last.get("eval/loss"),
        "tokens_per_s": last.get("perf/tokens_per_s"),
        "seconds_left": round((total - step) * pace) if total and pace else None,
        "target": submission.config["submit"]["type"] if is_the_jobs else None,
        "job": submission.state().get("id", submission.name) if is_the_jobs else None,
        "note": standing.note,
    }


def pause_after(waited: float) -> float:
    """Seconds until the scheduler is asked again. Its controller serves a whole cluster, so a long wait asks seldom."""
    return min(1 + waited / 30, 10)
