"""Writes the run folder at the start and at the end of an attempt, once all the checks have passed.

In a multi-process job, only the first process sets up the folder. The others write only their own shards and logs.
"""

import contextlib
import os
import secrets
import threading
from dataclasses import dataclass, field

from easylaunch.checkpoint import index
from easylaunch.checkpoint.holds import refuse_if_held
from easylaunch.context import Context
from easylaunch.distributed.hosts import Alert
from easylaunch.errors import INTERRUPTED, JOB_VARIABLE, STOPPED, Error, RunError, TrainingError
from easylaunch.hub.pretrained import reference_to
from easylaunch.models.registry import registration_of
from easylaunch.runs import ownership, provenance
from easylaunch.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    INPUTS,
    JOB,
    LOG,
    METRICS,
    OUTPUTS,
    PROCESSES,
    RECORD,
    TOKENIZER,
)
from easylaunch.runs.record import RunRecord
from easylaunch.training.attempt import RunAttempt

_INHERITED_BY_A_BRANCH = ("base", "forked_from", "new_weights", "unused_base_weights", "chat_tokens", "end_of_turn")


@dataclass
class RunRecorder:
    attempt: RunAttempt
    begun: bool = False
    """Whether this process has set up the run folder, and has yet to record how the attempt ended."""
    has_stepped: bool = False
    """Whether this process has completed a step. Until then, a usage error removes a new run's files."""
    _end_lock: threading.Lock = field(default_factory=threading.Lock)

    def check_folder(self, context: Context) -> None:
        """Checks that any old run can be replaced safely, and downloads hooks' files from a bucket.

        It runs before the first step, and changes nothing in the run folder.
        """
        attempt = self.attempt
        if attempt.stored is not None and not attempt.previous:
            for name in attempt.folder.names(CHECKPOINTS):
                refuse_if_held(attempt.folder, f"{CHECKPOINTS}/{name}/")
            has_tokenizer = context.tokenizer.digest != "bytes" or bool(context.tokenizer.chat_template)
            ownership.check_room(attempt.folder, attempt.stored, attempt.sources.contents, has_tokenizer)
        if attempt.folder.is_remote and context.config.hooks:
            for name in attempt.folder.names(""):
                if name not in (*OUTPUTS, *INPUTS, RECORD, JOB) and not name.startswith("."):
                    attempt.folder.local(name)  # So that a hook finds the files that it wrote earlier.

    def begin(self, context: Context, step: int) -> None:
        attempt = self.attempt
        hosts = context.hosts
        hosts.all_gather_object("begin")  # A barrier: every process has finished reading the folder.
        try:
            if hosts.is_first:
                self._write_start(context, step)
            hosts.all_gather_object("begin")
            context.log.also_to(attempt.folder.local(LOG if hosts.is_first else f"{PROCESSES}/{hosts.index}.log"))
        except OSError as error:
            fault = f"run_dir {attempt.folder} cannot be written: {error.strerror}"
            raise RunError(f"{fault}. Make room, or give another.") from None

    def _write_start(self, context: Context, step: int) -> None:
        """Sets up the run folder. config.toml is written last, so a folder without it holds no started run."""
        attempt = self.attempt
        folder = attempt.folder
        record = self._starting_record(context, step)
        folder.take_over()
        if attempt.previous:
            if branch := self._set_aside_checkpoints(context, step):
                record.branch, record.loss_jump = branch, None
        elif attempt.stored is not None:
            folder.update(status="stopped", step=0)
            ownership.remove_run(folder, attempt.stored)
        self.begun = True
        folder.write_record(record)
        folder.update(sources=attempt.sources.save(record.sources, step))
        if not attempt.previous:
            existing_files = folder.names(TOKENIZER)
            context.tokenizer.save(folder.path / TOKENIZER)
            folder.upload()
            folder.update(tokenizer_files=[name for name in folder.names(TOKENIZER) if name not in existing_files])
        folder.write(CONFIG, attempt.config_text().encode(errors="surrogateescape"))
        index.remove_unfinished(folder)
        for name in ownership.unfinished_writes(folder):
            folder.remove(name)

    def _new_record(self) -> RunRecord:
        attempt = self.attempt
        if attempt.trunk is None:
            return RunRecord(id=secrets.token_hex(6))
        of_trunk = attempt.trunk.folder.record()
        inherited = {name: getattr(of_trunk, name) for name in _INHERITED_BY_A_BRANCH}
        return RunRecord(id=secrets.token_hex(6), trunk=attempt.trunk.reference, **inherited)

    def _starting_record(self, context: Context, step: int) -> RunRecord:
        attempt = self.attempt
        record = (attempt.previous or self._new_record()).updated_with(context.record)
        record.status = "running"
        record.step = step
        record.error = None
        record.reopened_at = attempt.reopened_at
        record.attempt = secrets.token_hex(6)
        record.job = os.environ.get(JOB_VARIABLE)
        record.content, record.unsaved_code = attempt.content, attempt.unsaved_code
        record.family = registration_of(context.config.model)
        record.versions = provenance.versions()
        record.git_commit, record.git_dirty = provenance.git_state()
        if attempt.steps and attempt.revises():
            record.revised, record.rewound_to = True, None
        if attempt.rewound_to and (attempt.later_steps or record.rewound_to != attempt.rewound_to):
            record.rewound_to, record.rewound_step = attempt.rewound_to, step
        if not attempt.resumed_from() and not record.forked_from and (fork := attempt.fork):
            record.forked_from = fork.reference
        if base := context.opened_pretrained:  # A run that resumes without opening its base keeps the old record.
            is_same = getattr(context.config.data, "tokenizer", base.tokenizer) == base.tokenizer
            record.base = (
                {"same_tokenizer": is_same} | (record.base or {}) | reference_to(base, context.inherited.base_ref)
            )
        return record

    def _set_aside_checkpoints(self, context: Context, step: int) -> str | None:
        """Renames the damaged or rewound checkpoints past `step`. If there are any, returns a new branch id."""
        attempt = self.attempt
        folder = attempt.folder
        later = [index.CheckpointRef(attempt.folder, one) for one in attempt.later_steps]
        known = [*attempt.steps, *attempt.later_steps, *(error.checkpoint.step for error in attempt.damaged)]
        if index.saved_steps(folder) != sorted(known):
            raise TrainingError(f"Another job has saved to {folder} while this one started. Run the command again.")
        if (last := (attempt.previous or RunRecord()).step) in index.unmarked(folder):
            attempt.damaged.append(index.Damaged(index.CheckpointRef(folder, last), "its mark is gone"))
        if not later and not attempt.damaged:
            return None
        branch = secrets.token_hex(6)  # The repeated steps may produce different weights.
        folder.update(status="running", branch=branch, rewound_to=None)
        for error in attempt.damaged:
            outcome = f"It is kept as {error.checkpoint.set_aside('damaged')}, and the run goes on from step {step}."
            context.log.warning(f"{error.checkpoint} is damaged ({error.reason}). {outcome}")
        if later:
            if folder.has(METRICS):
                folder.copy(METRICS, f"{later[-1].name}/{METRICS}")
            names = [checkpoint.set_aside("rewound") for checkpoint in reversed(later)]
            context.log.info(f"The run is rewound to step {step}. Later checkpoints are kept as {', '.join(names)}.")
        return branch

    def _remove_new_run(self) -> None:
        attempt = self.attempt
        record = attempt.folder.record()
        ownership.remove_run(attempt.folder, record)
        if job := record.job:
            attempt.folder.write_record(RunRecord(status="failed", job=job))
        else:
            attempt.folder.remove(RECORD)

    def end(self, status: str, step: int) -> None:
        attempt = self.attempt
        with self._end_lock:
            if self.begun:
                attempt.folder.upload()
                attempt.folder.update(status=status, step=step)
            self.begun = False

    def fail(self, alert: Alert, named: bool) -> None:
        """Records the failure or stop in run.json. With `named`, the message says which process failed."""
        attempt = self.attempt
        with self._end_lock, contextlib.suppress(OSError, Error):  # A full disk must not hide the original error.
            begun, self.begun = self.begun, False
            if begun and not (attempt.previous or self.has_stepped) and alert.exit_status == 2:
                self._remove_new_run()
            elif begun:
                status = "stopped" if alert.exit_status in (STOPPED, INTERRUPTED) else "failed"
                attempt.folder.update(
                    status=status, error=f"{alert.origin}: {alert.message}" if named else alert.message
                )
