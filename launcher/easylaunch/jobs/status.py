"""Finds a run's status. It asks the scheduler, since a job that was killed could not record its own end."""

import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from easylaunch.checkpoint.index import CheckpointRef, Damaged, saved_steps
from easylaunch.errors import SubmitError
from easylaunch.io.storage import each
from easylaunch.jobs import daemons
from easylaunch.jobs.submission import Submission
from easylaunch.jobs.target import Status
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.metrics import recent_metrics
from easylaunch.runs.record import RunRecord

STARTER = "starter"
_LIVE = ("queued", "running")


def job_status(submission: Submission) -> Status:
    held = submission.state().get("held")
    if held and not submission.is_cancelled:
        if held["machine"] != socket.gethostname() or daemons.is_alive(Path(held["folder"]), STARTER):
            return Status("queued", "It waits for its turn in the sweep.")
        if submission.state().get("held"):  # The starter may have started it, and exited, since the first read.
            return Status("stopped", submission.state().get("note") or "Its sweep has stopped. Submit that again.")
    try:
        status = Status("cancelled") if held and submission.is_cancelled else submission.target.status()
    except SubmitError as error:
        return Status("unknown", str(error))
    if not status.is_live and submission.is_cancelled:
        return Status("cancelled")
    return status


def status_of(run: RunFolder) -> Status | None:
    """The status of a run, from its job and its run.json. None if there is neither a run nor a job."""
    submission = Submission(run)
    from_job = job_status(submission) if submission.exists else None
    if from_job and from_job.is_live:
        return from_job
    if submission.is_job_only_path or (record := run.stored_record()) is None:
        return from_job
    status, error = record.status, record.error or ""
    belongs_to_job = from_job is not None and record.job == submission.name
    if status == "finished":
        # A job that was meant to overwrite or extend the finished run may have ended before it changed anything.
        is_untouched = from_job and submission.state().get("found") == [record.id, record.step]
        return from_job if from_job and is_untouched else Status(status)
    if from_job and belongs_to_job:
        # If the job exited with 0 but its run is not finished, the job never reached the run: call it stopped.
        outcome = from_job if from_job.status != "finished" else Status("stopped")
        return replace(outcome, note=error) if error and status == outcome.status == "failed" else outcome
    if status not in _LIVE:
        return Status(status, error)
    if (in_use := run.is_in_use()) is None:
        return Status("unknown", "It was not submitted, and its folder has no lock that would tell.")
    return Status("running") if in_use else Status("failed", "Its process is gone. The same command goes on.")


def summary(run: RunFolder) -> dict[str, Any] | None:
    if (status := status_of(run)) is None:
        return None
    submission = Submission(run)
    record, last = (RunRecord(), {}) if submission.is_job_only_path else (run.record(), recent_metrics(run))
    jump = f"Its loss jumped at step {step}, and has not come back." if (step := record.loss_jump) else ""
    step = max(last.get("step", 0), record.step)
    total = record.total_steps
    step_seconds = last.get("perf/step_s") if status.status == "running" else None
    belongs_to_job = submission.exists and (status.is_live or (record.job or submission.name) == submission.name)
    return {
        "run_dir": run.location,
        "status": status.status,
        "step": step,
        "total_steps": total,
        "loss": last.get("train/loss"),
        "eval_loss": last.get("eval/loss", record.eval_loss),
        "tokens_per_s": last.get("perf/tokens_per_s"),
        "seconds_left": round((total - step) * step_seconds) if total and step_seconds else None,
        "target": submission.config["submit"]["type"] if belongs_to_job else None,
        "job": submission.state().get("id", submission.name) if belongs_to_job else None,
        "note": " ".join(filter(None, [status.note, jump])),
    }


def checkpoints_of(run: RunFolder) -> list[dict[str, Any]]:
    def describe(step: int) -> dict[str, Any]:
        checkpoint = CheckpointRef(run, step)
        try:
            metadata = checkpoint.metadata()
        except Damaged:  # Or a live run has just pruned it.
            metadata = {}
        return {
            "step": step,
            "tokens": metadata.get("tally", {}).get("totals", {}).get("tokens"),
            "lr": metadata.get("next_rate"),
            "eval_loss": metadata.get("eval_loss"),
            "holds": [item for item in ("weights", "optimizer") if metadata and checkpoint.has(item)],
        }

    return [] if Submission(run).is_job_only_path else each(describe, saved_steps(run))


def pause_after(waited: float) -> float:
    """Seconds to wait before the next poll. The pause grows with `waited`, to spare a scheduler that is shared."""
    return min(1 + waited / 30, 10)
