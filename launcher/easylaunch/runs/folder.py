"""The run folder: its files, its lock and its format version."""

import contextlib
import errno
import functools
import io
import json
import os
import threading
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from easylaunch.config.units import is_url, shown_path
from easylaunch.decoding import text_chunks
from easylaunch.errors import Error, RunError, StorageError
from easylaunch.runs.bucket import Bucket
from easylaunch.runs.disk import Disk

FORMAT_VERSION = 1
RECORD, CONFIG, METRICS, LOG = "run.json", "config.toml", "metrics.jsonl", "train.log"
CHECKPOINTS, TENSORBOARD, SOURCES, TOKENIZER = "checkpoints", "tensorboard", "sources", "tokenizer"
PREPARED, PROCESSES, JOB = "prepared", "processes", "job"
SAMPLES = "samples"
OUTPUTS = (CHECKPOINTS, METRICS, TENSORBOARD, LOG, PREPARED, PROCESSES, SAMPLES)
INPUTS = (CONFIG, SOURCES, TOKENIZER)

_UPLOAD_SECONDS = 60
# One for each location, so that a process has one copy of its files.
_bucket = functools.cache(Bucket)


class Absent(RunError):
    """A file is not there, as against out of reach."""


class RunFolder:
    """Whole files go through `read`, `write`, `names` and `remove`. Files that grow are opened at `local(name)`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.is_remote = is_url(location := os.fspath(location))
        if self.is_remote and not location.startswith(("gs://", "s3://")):
            raise RunError(f"{location}: a run folder is a path, or starts with gs:// or s3://. Give one of those.")
        self.location = location.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(location))
        self._files = _bucket(self.location) if self.is_remote else Disk(self.location)
        self.has, self.names, self.write = self._files.has, self._files.names, self._files.write
        self.remove, self.move, self.local = self._files.remove, self._files.move, self._files.local
        self.upload, self.take_over, self.is_in_use = self._files.upload, self._files.take_over, self._files.is_in_use
        self._updating = threading.Lock()

    @classmethod
    def of_run(cls, location: str) -> "RunFolder":
        """A folder that must hold a run."""
        folder = cls(location)
        if folder.record() is not None and folder.has(CONFIG):
            return folder
        if folder.has(JOB):
            raise RunError(f"{folder} was submitted, but has not begun to train. See `easylaunch status`.")
        if "@" in os.path.basename(location) and cls(location.rsplit("@", 1)[0]).has(RECORD):
            raise RunError(f"{folder} names a checkpoint, not a run. To start from it, train with --train.fork_from.")
        if inner := folder.runs_inside() if not folder.has(RECORD) else []:
            raise RunError(f"{folder} is a folder of {len(inner)} runs. Name one, such as {inner[0]}.")
        raise RunError(f"{folder} is not a run: it has no {RECORD} with a {CONFIG}. Give a folder that `train` made.")

    def __str__(self) -> str:
        return shown_path(self.location)

    @property
    def path(self) -> Path:
        """The folder itself, or for a bucket, where its files are copied to and uploaded from."""
        return self._files.path

    @property
    def real_location(self) -> str:
        return self.location if self.is_remote else os.path.realpath(self.location)

    def read(self, name: str) -> bytes:
        try:
            return self._files.read(name)
        except OSError as error:
            kind = {errno.ENOENT: Absent, errno.EIO: StorageError, errno.ESTALE: StorageError}.get(
                error.errno or 0, RunError
            )
            raise kind(f"{self}/{name} cannot be read: {error.strerror}.") from None

    def record(self) -> dict[str, Any] | None:
        if not self.has(RECORD):
            return None
        try:
            record = dict(json.loads(self.read(RECORD)))
            newer = record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise RunError(
                f"{self}/{RECORD} is damaged, or is not easylaunch's. Restore it, or use another folder."
            ) from None
        if newer:
            raise RunError(f"{self} has format {record['format_version']}, from a later release. Upgrade easylaunch.")
        return record

    def update(self, **facts: Any) -> None:
        with self._updating:
            record = {"format_version": FORMAT_VERSION, **(self.record() or {}), **facts}
            self.write(RECORD, json.dumps(record, indent=2, default=str).encode() + b"\n")

    def recipes(self) -> list[str]:
        return [name for name, source in (self.record() or {}).get("sources", {}).items() if source["recipe"]]

    def runs_inside(self) -> list["RunFolder"]:
        """This folder if it is a run, or else the runs in it, as those of a sweep are."""
        if self.has(RECORD):
            return [self]
        inner = (RunFolder(f"{self.location}/{name}") for name in self.names(""))
        return [folder for folder in inner if folder.has(RECORD)]

    def saved_config(self) -> dict[str, Any]:
        """As plain TOML, so none of the run's code is run."""
        try:
            return tomllib.loads("".join(text_chunks(io.BytesIO(self.read(CONFIG)), f"{self}/{CONFIG}")))
        except tomllib.TOMLDecodeError as error:
            raise RunError(f"{self}/{CONFIG} cannot be read: {error}. Restore it.") from None

    def config_file(self) -> str:
        """On this machine, beside the files that it names."""
        for name in (RECORD, SOURCES):
            self.local(name)
        return str(self.local(CONFIG))

    def tokenizer_for(self, data: Any, always: bool = False) -> Path | None:
        """The run's copy, if `data` names the tokenizer that it is of: `always`, or unless that is a folder here."""
        name = getattr(data, "tokenizer", "bytes")
        is_same = self.has(TOKENIZER) and self.saved_config().get("data", {}).get("tokenizer") == name
        if not is_same or (not always and os.path.exists(name)):
            return None
        self.local(CONFIG)  # It says which chat template the copy has.
        return self.local(TOKENIZER)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        def refuse(owner: str) -> None:
            raise RunError(f"{self} is in use by {owner}. Stop that one first, or give another --run-dir.")

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._files.claimed(refuse))
            except OSError as error:
                raise RunError(f"run_dir {self} cannot be written: {error.strerror}. Give another.") from None
            yield

    @contextlib.contextmanager
    def uploading(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Sends logs to a bucket now and then, and at the end."""
        done = threading.Event()

        def now_and_then() -> None:
            while not done.wait(_UPLOAD_SECONDS):
                with contextlib.suppress(Error, OSError):  # The next checkpoint insists.
                    self.upload()

        if self.is_remote:
            threading.Thread(target=now_and_then, name="uploads", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            try:
                self.upload()
            except (Error, OSError) as error:
                warn(f"The last lines of the logs are not uploaded: {error}")
