"""A submitted job's files, in the run folder's `job/`.

job.json, config.toml, sources/ and the wheel are frozen by `submit`. state.json is what is known of the job since.
"""

import contextlib
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from easylaunch.caches import cache_root
from easylaunch.config.layers import Source, from_object
from easylaunch.config.merge import merge
from easylaunch.jobs.target import Target
from easylaunch.runs.folder import CONFIG, JOB, Absent, RunFolder
from easylaunch.schema import TARGETS

ORDER, STATE, CANCELLED, LOGS = "job.json", "state.json", "cancelled", "logs"
EVENTS = f"{LOGS}/job.log"


@dataclass(frozen=True)
class _Section:
    submit: Annotated[Any, TARGETS] = field(default=None)


def _index() -> Path:
    return cache_root() / "jobs"


class Submission:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        place = os.fsencode(run.real_location)
        words = re.sub(r"[^a-z0-9]+", "-", os.path.basename(run.location).lower())[:24].strip("-")
        self.name = "-".join(filter(None, ["el", words, hashlib.sha256(place).hexdigest()[:8]]))
        """The same at each submission, and valid for every scheduler."""
        self.home = _index() / self.name
        """This machine's own files for the job."""
        self.unsaved: dict[str, bytes] = {}
        """The files of one that is about to be submitted. Until `save`, the folder's are an earlier job's."""

    @staticmethod
    def submitted_here() -> list[RunFolder]:
        notes = sorted(_index().glob("*/run_dir"), key=lambda note: note.stat().st_mtime)
        return [RunFolder(os.fsdecode(note.read_bytes())) for note in notes]

    @property
    def is_away(self) -> bool:
        """Whether the run is on a volume that only the job has. The job's files are then kept on this machine."""
        return (self.home / "away").exists()

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self.home / JOB if self.is_away else f"{self.run.location}/{JOB}")

    @property
    def exists(self) -> bool:
        """A copy of a run folder has the files of the original's job, and no job."""
        return self.folder.has(ORDER) and self.order["name"] == self.name

    def _frozen(self, name: str) -> bytes:
        return self.unsaved[name] if self.unsaved else self.folder.read(name)

    @cached_property
    def order(self) -> dict[str, Any]:
        return dict(json.loads(self._frozen(ORDER)))

    @cached_property
    def files(self) -> dict[str, bytes]:
        return {name: self._frozen(name) for name in [ORDER, *self.order["files"]]}

    @cached_property
    def config(self) -> dict[str, Any]:
        """As plain TOML."""
        return tomllib.loads(self._frozen(CONFIG).decode(errors="surrogateescape"))

    @cached_property
    def target(self) -> Target:
        """None of the recipe's code is run, unless the target is a class of its own."""
        table = self.config["submit"]
        file = self.folder.config_file() if ":" in table["type"] else None
        self.folder.local(ORDER) if file else None
        return merge(_Section, [from_object({"submit": table}, lambda key: Source(file))]).config.submit.create(self)

    def save(self) -> None:
        """In place of an earlier job's. job.json is written last."""
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "run_dir").write_bytes(os.fsencode(self.run.location))
        marker = self.home / "away"
        marker.touch() if self.target.is_away(self.run.location) else marker.unlink(missing_ok=True)
        vars(self).pop("folder", None)
        for name in [ORDER, *self.folder.names("")]:
            self.folder.remove(name)
        for name in [*self.order["files"], ORDER]:
            self.folder.write(name, self.files[name])
        self.unsaved = {}

    def state(self) -> dict[str, Any]:
        try:
            return {} if self.unsaved else dict(json.loads(self.folder.read(STATE)))
        except Absent:
            return {}

    def update(self, **facts: Any) -> None:
        self.folder.write(STATE, json.dumps(self.state() | facts, indent=2).encode() + b"\n")

    @property
    def is_cancelled(self) -> bool:
        return self.folder.has(CANCELLED)

    def record_status(self, status: str) -> None:
        """In run.json. That of a finished run stays: the job may be one that would reopen it."""
        if self.is_away or (record := self.run.record() or {}).get("status") == "finished":
            return
        if status == "queued" or record.get("job") == self.name:
            self.run.update(status=status, job=self.name)

    def read(self, name: str) -> bytes:
        with contextlib.suppress(Absent):
            return self.folder.read(name)
        return b""

    def log(self, process: int | None) -> bytes:
        return b"".join(map(self.read, log_names(self.folder.names(LOGS), process)))


def runs_at(location: str) -> list[RunFolder]:
    """The run there, or those inside it."""
    folder = RunFolder(location)
    away = [run for run in Submission.submitted_here() if os.path.dirname(run.location) == folder.location]
    found = folder.runs_inside() or [run for run in away if Submission(run).is_away]
    return found or [folder]


def log_names(names: list[str], process: int | None) -> Iterator[str]:
    """Of logs/ATTEMPT-PROCESS.log, those of one process, in order."""
    if process is None:
        yield EVENTS
    attempts = (found[1] for name in names if (found := re.fullmatch(rf"(\d+)-{process}\.log", name)))
    yield from (f"{LOGS}/{attempt}-{process}.log" for attempt in sorted(attempts, key=int))
