"""One process's stay in a run folder: what it finds there, and what it writes once all the checks have passed.

Of several processes, only the first begins. The others write nothing but their shards and their own logs.
"""

import contextlib
import os
import secrets
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from easylaunch.config.identity import Change
from easylaunch.config.merge import Resolved
from easylaunch.config.render import to_toml
from easylaunch.context import Context
from easylaunch.errors import JOB_VARIABLE, Error, RunError, TrainingError
from easylaunch.hub.pretrained import pinned
from easylaunch.parallel.hosts import Alert
from easylaunch.runs import checkpoints, provenance
from easylaunch.runs.continuity import allowed_changes, check_content, previous_record
from easylaunch.runs.folder import CONFIG, INPUTS, JOB, LOG, OUTPUTS, PROCESSES, RECORD, TOKENIZER, RunFolder
from easylaunch.runs.sources import Sources
from easylaunch.schema import Config

_REPLACED = ".replaced"


@dataclass
class Visit:
    folder: RunFolder
    resolved: Resolved[Config]
    previous: dict[str, Any] | None
    """The record of the run that goes on. None for a new one."""
    changes: list[Change]
    sources: Sources
    steps: list[int]
    """Those of the checkpoints that it could go on from."""
    damaged: list[checkpoints.Damaged] = field(default_factory=list)
    content: dict[str, str] = field(default_factory=dict)
    begun: bool = False
    settled: bool = False
    """Whether this process has made a step. Until then, a new run that fails is taken back."""
    _ending: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def open(
        cls, folder: RunFolder, resolved: Resolved[Config], *, overwrite: bool, resuming: bool, verb: str = "resume"
    ) -> "Visit":
        """`verb`: the command to offer for going on with changed settings."""
        previous = previous_record(folder, overwrite)
        changes = allowed_changes(folder, resolved.config, resuming, verb) if previous else []
        steps = checkpoints.saved_steps(folder) if previous else []
        return cls(folder, resolved, previous, changes, Sources(resolved, folder), steps)

    @property
    def is_finished(self) -> bool:
        previous = self.previous or {}
        reopened = self.changed("train.steps", "train.epochs")
        reopened |= self.changed("hooks.") and previous.get("step", 0) < previous.get("total_steps", 0)
        return previous.get("status") == "finished" and not reopened

    def changed(self, *prefixes: str) -> bool:
        return any(change.key.startswith(prefixes) for change in self.changes)

    @property
    def reopened_at(self) -> int | None:
        """The step at which the run had finished, if it has been told to go on since."""
        previous = self.previous or {}
        return previous.get("step" if previous.get("status") == "finished" else "reopened_at")

    def checkpoint(self) -> checkpoints.Saved | None:
        return checkpoints.Saved(self.folder, self.steps[-1]) if self.steps else None

    def pass_over(self, fault: checkpoints.Damaged) -> bool:
        """Whether there is an earlier checkpoint to try. Nothing is moved until one has been read."""
        if fault.saved != self.checkpoint() or len(self.steps) < 2:
            return False
        self.steps.pop()
        self.damaged.append(fault)
        return True

    @cached_property
    def fork(self) -> checkpoints.Saved | None:
        """The checkpoint that the run starts from. A second start takes the same one, though its run has moved on."""
        reference = (self.previous or {}).get("forked_from") or self.resolved.config.train.fork_from
        fork = checkpoints.find_checkpoint(reference) if reference else None
        if fork and fork.folder.real_location == self.folder.real_location:
            raise RunError(f"train.fork_from names the run's own folder, {self.folder}. Give another --run-dir.")
        return fork

    def check_base(self, context: Context) -> None:
        """A pretrained model may move, but must keep its weights. A finished run notes the new place too."""
        if self.previous and self.changed("model.pretrained") and (base := context.pretrained) and self.is_finished:
            if context.hosts.is_first:
                self.folder.update(base=self.previous["base"] | pinned(base))
            context.log.info(f"The base of {self.folder} is now {base.name}.")

    def identify_data(self, context: Context) -> None:
        identify = getattr(context.config.data, "identify", None)
        self.content = context.once_a_disk(lambda: identify(context)) if identify else {}
        check_content(self.folder, (self.previous or {}).get("content", {}), self.content)

    def config_text(self) -> str:
        return to_toml(self.resolved, without=("run_dir", "distributed"), file_name=self.sources.name)

    def begin(self, context: Context, step: int, **facts: Any) -> None:
        hosts = context.hosts
        hosts.share("begin")  # All have read what they need.
        try:
            if hosts.is_first:
                self._write_start(context, step, facts)
            hosts.share("begin")
            for name in self.folder.names("") if self.folder.is_remote and context.config.hooks else ():
                if name not in (*OUTPUTS, *INPUTS, RECORD, JOB) and not name.startswith("."):
                    self.folder.local(name)  # A hook finds the files that it has written before.
            context.log.also_to(self.folder.local(LOG if hosts.is_first else f"{PROCESSES}/{hosts.index}.log"))
        except OSError as error:
            fault = f"run_dir {self.folder} cannot be written: {error.strerror}"
            raise RunError(f"{fault}. Make room, or give another.") from None

    def _write_start(self, context: Context, step: int, facts: dict[str, Any]) -> None:
        """config.toml is written last: a folder without it has not started."""
        folder, previous = self.folder, self.previous or {}
        # A run that has gone on without its pretrained model keeps what it recorded.
        if base := vars(context).get("pretrained"):
            is_same = getattr(context.config.data, "tokenizer", base.tokenizer) == base.tokenizer
            facts["base"] = {"same_tokenizer": is_same} | previous.get("base", {}) | pinned(base)
        folder.take_over()
        if not self.previous:
            self._set_aside()
        elif checkpoints.saved_steps(folder) != sorted([*self.steps, *(fault.saved.step for fault in self.damaged)]):
            raise TrainingError(f"Another job has saved to {folder} while this one started. Run the command again.")
        elif (last := previous.get("step", 0)) in checkpoints.unmarked(folder):
            self.damaged.append(checkpoints.Damaged(checkpoints.Saved(folder, last), "its mark is gone"))
        self.begun = True
        for fault in self.damaged:
            place = f"It is kept as {fault.saved.set_aside()}, and the run goes on from step {step}."
            context.log.warning(f"{fault.saved} is damaged ({fault.reason}). {place}")
        folder.update(
            status="running",
            step=step,
            error=None,
            reopened_at=self.reopened_at,
            id=previous.get("id") or secrets.token_hex(6),
            job=os.environ.get(JOB_VARIABLE),
            content=self.content,
            choices=context.choices,
            revisions=context.revisions,
            versions=provenance.versions(),
            **provenance.git_state(),
            **facts,
        )
        folder.update(sources=self.sources.save(previous.get("sources", {}), step))
        if not self.previous:
            context.tokenizer.save(folder.path / TOKENIZER)
            folder.upload()
        folder.write(CONFIG, self.config_text().encode(errors="surrogateescape"))
        checkpoints.remove_unfinished(folder)

    def _set_aside(self) -> None:
        """A run that is overwritten stays until the new one has made a step. A kill part-way leaves none to resume."""
        self.folder.remove(_REPLACED)
        found = list(filter(self.folder.has, (*OUTPUTS, *INPUTS, RECORD)))
        if found == [RECORD] and self.folder.has(JOB):  # Only the note that it is queued.
            return
        for name in found:
            if (self.folder.path / name).is_symlink():
                self.folder.remove(name)
            else:
                self.folder.move(name, f"{_REPLACED}/{name}")

    def _take_back(self) -> None:
        job = (self.folder.record() or {}).get("job")
        for name in (*OUTPUTS, *INPUTS, RECORD):
            self.folder.remove(name)
        for name in self.folder.names(_REPLACED):
            self.folder.move(f"{_REPLACED}/{name}", name)
        self.folder.remove(_REPLACED)
        if job and not self.folder.has(RECORD):
            self.folder.update(status="failed", job=job)

    def settle(self) -> None:
        self.settled = True
        if self.begun:
            self.folder.remove(_REPLACED)

    def end(self, status: str, **facts: Any) -> None:
        with self._ending:
            if self.begun:
                self.folder.upload()
                self.folder.update(status=status, **facts)
            self.begun = False

    def fail(self, alert: Alert, named: bool) -> None:
        """`named`: say which process failed."""
        with self._ending, contextlib.suppress(OSError, Error):  # The error at hand says more than a full disk would.
            begun, self.begun = self.begun, False
            if begun and not (self.previous or self.settled) and (alert.exit_status == 2 or self.folder.has(_REPLACED)):
                self._take_back()
            elif begun:
                status = "stopped" if alert.exit_status in (75, 130) else "failed"
                self.folder.update(status=status, error=f"{alert.origin}: {alert.message}" if named else alert.message)
