"""The run folder: its files, its lock and its format version."""

import contextlib
import dataclasses
import errno
import functools
import logging
import os
import secrets
import threading
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from easylaunch.config.units import is_url, shown_path
from easylaunch.credentials import redacted, without_secrets
from easylaunch.errors import Error, RunError, StorageError
from easylaunch.runs.bucket import Bucket
from easylaunch.runs.disk import Disk
from easylaunch.runs.record import FORMAT_VERSION, RunRecord

RECORD, CONFIG, METRICS, LOG = "run.json", "config.toml", "metrics.jsonl", "train.log"
CHECKPOINTS, TENSORBOARD, SOURCES, TOKENIZER = "checkpoints", "tensorboard", "sources", "tokenizer"
PREPARED, PROCESSES, JOB = "prepared", "processes", "job"
SAMPLES, BASE_LINKS, FORK_LINKS = "samples", "base-links", "fork-links"
BASE_VALUES = f"{PREPARED}/base-values.safetensors"
UNTRAINED = f"{PREPARED}/untrained.safetensors"
OUTPUTS = (CHECKPOINTS, METRICS, TENSORBOARD, LOG, PREPARED, PROCESSES, SAMPLES)
INPUTS = (CONFIG, SOURCES, TOKENIZER, BASE_LINKS, FORK_LINKS)
METADATA_FOLDER = "facts"
"""The subfolder of a checkpoint that holds its JSON metadata, and copies of run.json and config.toml."""

_UPLOAD_SECONDS = 60
_LAST_SECTION = b"[submit]"
"""The last section of every saved config. A config.toml without it has been truncated."""
_RESTORED = "It is restored from the newest checkpoint."
# One Bucket for each location, so that a process has only one local copy of its files.
_bucket = functools.cache(Bucket)


class Absent(RunError):
    """A file does not exist, as opposed to being unreachable."""


class DamagedConfig(RunError):
    """config.toml is truncated or corrupt, and no checkpoint has a copy of it."""


class RunFolder:
    """A run's folder, on a disk or in a bucket.

    Whole files go through `read`, `write`, `names` and `remove`. Files that are appended to are opened at
    `local(name)`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self.is_remote = is_url(location)
        if self.is_remote and not location.startswith(("gs://", "s3://")):
            raise RunError(f"{location}: a run folder is a path, or starts with gs:// or s3://. Give one of those.")
        if redacted(location) != location:
            raise RunError(
                f"{location}: a run folder's URL is written into its files. Give the keys in the environment."
            )
        self.location = location.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(location))
        self._files = _bucket(self.location) if self.is_remote else Disk(self.location)
        self.has, self.names, self.write = self._files.has, self._files.names, self._files.write
        self.remove, self.move, self.local = self._files.remove, self._files.move, self._files.local
        self.upload, self.take_over, self.is_in_use = self._files.upload, self._files.take_over, self._files.is_in_use
        self.copy = self._files.copy
        self._updating = threading.Lock()

    @classmethod
    def of_run(cls, location: str) -> "RunFolder":
        """Opens the folder of an existing run. Raises an error if it holds none."""
        folder = cls(location)
        if folder.stored_record() is not None and folder.has_config():
            return folder
        if folder.has(JOB):
            raise RunError(f"{folder} was submitted, but has not begun to train. See `easylaunch status`.")
        if "@" in os.path.basename(location) and cls(location.rsplit("@", 1)[0]).has(RECORD):
            raise RunError(
                f"{folder} names a checkpoint, not a run. `resume` rewinds to it; --train.branch_from goes on from it."
            )
        if not folder.has(RECORD) and (inner := folder.runs_inside()):
            raise RunError(f"{folder} is a folder of {len(inner)} runs. Name one, such as {inner[0]}.")
        raise RunError(f"{folder} is not a run: it has no {RECORD} with a {CONFIG}. Give a folder that `train` made.")

    def __str__(self) -> str:
        return shown_path(self.location)

    @property
    def path(self) -> Path:
        """The local path: the folder itself, or for a bucket, the local copy that `upload` sends files from."""
        return self._files.path

    @property
    def real_location(self) -> str:
        return self.location if self.is_remote else os.path.realpath(self.location)

    def read(self, name: str, last: int | None = None) -> bytes:
        """The whole file, or its `last` bytes."""
        with self._reading(name):
            return self._files.read(name, last)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a file for reading, for when it may be too large to read at once."""
        with self._reading(name), self._files.open(name) as file:
            yield file

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error_types = {errno.ENOENT: Absent, errno.EIO: StorageError, errno.ESTALE: StorageError}
            error_type = error_types.get(error.errno or 0, RunError)
            raise error_type(f"{self}/{name} cannot be read: {error.strerror}.") from None

    def stored_record(self) -> RunRecord | None:
        """Reads run.json, repairing it if it is damaged. Returns None if the folder has none."""
        if not self.has(RECORD):
            return None
        record = RunRecord.from_json(self.read(RECORD)) or self._recovered_record()
        if record.format_version > FORMAT_VERSION:
            raise RunError(f"{self} has format {record.format_version}, from a later release. Upgrade easylaunch.")
        return record

    def record(self) -> RunRecord:
        """Like `stored_record`, but returns an empty record if there is no run.json."""
        return self.stored_record() or RunRecord()

    def _recovered_record(self) -> RunRecord:
        if record := RunRecord.from_json(self._copy_of(RECORD)):
            outcome = _RESTORED
        elif self._copy_of("metadata") or (self.has(CONFIG) and _LAST_SECTION in self.read(CONFIG)):
            record = RunRecord(id=secrets.token_hex(6))
            outcome = "It is begun anew, without the hashes of the run's data and base. `resume` fills in the rest."
        else:
            raise RunError(f"{self}/{RECORD} is damaged, or is not easylaunch's. Restore it, or use another folder.")
        record.status = "stopped"
        self._restore(RECORD, record.to_json(), outcome)
        return record

    def has_config(self) -> bool:
        """Whether the folder has a complete config.toml.

        A missing, empty or truncated one is first restored from a checkpoint. An edited one is left as it is.
        """
        content = self.read(CONFIG) if self.has(CONFIG) else None
        copy = self._copy_of(CONFIG)
        is_whole = content is not None and _LAST_SECTION in content and b"\0" not in content
        if copy and content != copy and (not is_whole or copy.startswith(content or b"")):
            is_whole = self._restore(CONFIG, copy, _RESTORED)
        if content is not None and not is_whole:
            advice = "Restore it, or run the run's `train` command again, which writes it anew."
            raise DamagedConfig(f"{self}/{CONFIG} is empty or cut short. {advice}")
        return is_whole

    def _copy_of(self, name: str) -> bytes:
        """The copy of a file in the newest checkpoint that has one, or empty bytes."""
        steps = [int(step) for step in self.names(CHECKPOINTS) if step.isascii() and step.isdigit()]
        copies = (f"{CHECKPOINTS}/{step}/{METADATA_FOLDER}/{name}" for step in sorted(steps, reverse=True))
        with contextlib.suppress(Absent):  # The run may be live, and pruning.
            return next((self.read(copy) for copy in copies if self.has(copy)), b"")
        return b""

    def _restore(self, name: str, content: bytes, outcome: str) -> bool:
        try:
            if self.has(name) and (damaged := self.read(name)).strip(b"\0"):
                self.write(f"{name}.damaged", damaged)
            self.write(name, content)
        except OSError:  # The folder may be read-only, or another process of the job may have been quicker.
            return self.has(name) and self.read(name) == content
        logging.getLogger("easylaunch").warning(f"{self}/{name} was damaged. {outcome}")
        return True

    def update(self, **fields: Any) -> None:
        with self._updating:
            self.write_record(dataclasses.replace(self.record(), **fields))

    def write_record(self, record: RunRecord) -> None:
        self.write(RECORD, record.to_json())

    def base_model_ref(self) -> dict[str, Any] | None:
        """The run's record of its pretrained model, with the path of the run's hard links to it, if it has any."""
        base_ref = self.record().base
        has_links = base_ref and not self.is_remote and self.has(BASE_LINKS)
        return {**base_ref, "links": f"{self.location}/{BASE_LINKS}"} if base_ref and has_links else base_ref

    def recipes(self) -> list[str]:
        return [name for name, source in self.record().sources.items() if source["recipe"]]

    def runs_inside(self) -> list["RunFolder"]:
        """This folder if it is a run, or else the runs in it, as those of a sweep are."""
        if self.has(RECORD):
            return [self]
        inner = (RunFolder(f"{self.location}/{name}") for name in self.names(""))
        return [folder for folder in inner if folder.has(RECORD)]

    def saved_config(self) -> dict[str, Any]:
        """Reads config.toml as plain TOML, so none of the run's code is run."""
        try:
            table = tomllib.loads(self.read(CONFIG).decode("utf-8-sig", "surrogateescape"))
            return dict(without_secrets(table))
        except tomllib.TOMLDecodeError as error:
            raise RunError(f"{self}/{CONFIG} cannot be read: {error}. Restore it.") from None

    def config_file(self) -> str:
        """The local path of config.toml. For a bucket, it is downloaded along with run.json and sources/."""
        for name in (RECORD, SOURCES):
            self.local(name)
        return str(self.local(CONFIG))

    def has_tokenizer(self) -> bool:
        """Whether the run saved a tokenizer. A tokenizer/ folder alone is no proof: it may be the user's own."""
        return self.has(TOKENIZER) and self.record().tokenizer_files != []

    def tokenizer_for(self, data: Any, always: bool = False) -> Path | None:
        """The path of the run's saved tokenizer, if `data` names the same tokenizer as the run did.

        Else None. Unless `always` is set, a name that exists as a local path takes priority, and the result is None.
        """
        name = getattr(data, "tokenizer", "bytes")
        if not self.has_tokenizer():
            return None
        saved_name = self.saved_config().get("data", {}).get("tokenizer")
        if saved_name not in (name, redacted(name)) or (not always and os.path.exists(name)):
            return None
        self.local(CONFIG)  # The config says which chat template the saved tokenizer has.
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
        """Uploads changed files, such as logs, to the bucket periodically and on exit."""
        done = threading.Event()

        def upload_periodically() -> None:
            while not done.wait(_UPLOAD_SECONDS):
                with contextlib.suppress(Error, OSError):  # The next checkpoint retries, and reports a failure.
                    self.upload()

        if self.is_remote:
            threading.Thread(target=upload_periodically, name="uploads", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            try:
                self.upload()
            except (Error, OSError) as error:
                warn(f"The last lines of the logs are not uploaded: {error}")
