"""The run folder: its files, its lock and its format version."""

import contextlib
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easylaunch.config.units import is_url, shown_path
from easylaunch.decoding import read_text
from easylaunch.errors import RunError
from easylaunch.runs.lock import locked

FORMAT_VERSION = 1
RECORD, CONFIG, METRICS, LOG = "run.json", "config.toml", "metrics.jsonl", "train.log"
CHECKPOINTS, TENSORBOARD, SOURCES, TOKENIZER = "checkpoints", "tensorboard", "sources", "tokenizer"
PREPARED = "prepared"
OUTPUTS = (CHECKPOINTS, METRICS, TENSORBOARD, LOG, PREPARED)
INPUTS = (CONFIG, SOURCES, TOKENIZER)
REMOVED = ".removed"


class RunFolder:
    """Whole files go through `read`, `write`, `names` and `remove`. Files that grow are opened under `path`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        import fsspec

        if is_url(location := os.fspath(location)):
            raise RunError(f"{location}: a run folder must be on a mounted file system. Give a path.")
        self.path = Path(os.path.abspath(os.path.expanduser(location)))
        self._files = fsspec.filesystem("file", auto_mkdir=True)

    @classmethod
    def of_run(cls, location: str) -> "RunFolder":
        """A folder that must hold a run."""
        folder = cls(location)
        if "@" in location and not folder.path.exists() and Path(location.rsplit("@", 1)[0], RECORD).exists():
            raise RunError(f"{folder} names a checkpoint, not a run. To start from it, train with --train.fork_from.")
        if folder.record() is None or not folder.has(CONFIG):
            raise RunError(
                f"{folder} is not a run: it has no {RECORD} with a {CONFIG}. Give a folder that `train` made."
            )
        return folder

    def __str__(self) -> str:
        return shown_path(str(self.path))

    def has(self, name: str) -> bool:
        return bool(self._files.exists(str(self.path / name)))

    def names(self, name: str) -> list[str]:
        return sorted(map(os.path.basename, self._files.ls(str(self.path / name)))) if self.has(name) else []

    def read(self, name: str) -> bytes:
        try:
            return bytes(self._files.cat_file(str(self.path / name)))
        except OSError as error:
            raise RunError(f"{self}/{name} cannot be read: {error.strerror}.") from None

    def write(self, name: str, content: bytes) -> None:
        """A reader finds the old content or the new, whenever the process or the machine dies."""
        target = self.path / name
        partial = str(target.with_name(f".{target.name}.partial"))
        try:
            with self._files.open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            self._files.mv(partial, str(target))
        finally:
            Path(partial).unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """Renames first, so that nothing half removed can be taken for whole."""
        target = self.path / name
        doomed = str(target.with_name(REMOVED))
        if self._files.exists(doomed):
            self._files.rm(doomed, recursive=True)
        if target.is_symlink() and target.is_dir():  # A link to other storage stays, and is emptied.
            for inner in self.names(name):
                self.remove(f"{name}/{inner}")
        elif self.has(name):
            self._files.mv(str(target), doomed)
            self._files.rm(doomed, recursive=True)

    def move(self, name: str, new_name: str) -> None:
        (self.path / new_name).parent.mkdir(exist_ok=True)
        self._files.mv(str(self.path / name), str(self.path / new_name))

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
        record = {"format_version": FORMAT_VERSION, **(self.record() or {}), **facts}
        self.write(RECORD, json.dumps(record, indent=2, default=str).encode() + b"\n")

    def saved_config(self) -> dict[str, Any]:
        """As plain TOML, so none of the run's code is run."""
        try:
            return tomllib.loads(read_text(str(self.path / CONFIG)))
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise RunError(f"{self}/{CONFIG} cannot be read: {error}. Restore it.") from None

    def tokenizer_for(self, data: Any, always: bool = False) -> Path | None:
        """The run's copy, if `data` names the tokenizer that it is of: `always`, or unless that is a folder here."""
        name = getattr(data, "tokenizer", "bytes")
        is_same = self.has(TOKENIZER) and self.saved_config().get("data", {}).get("tokenizer") == name
        return self.path / TOKENIZER if is_same and (always or not os.path.exists(name)) else None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and locks it. Folders that were made for it and stay empty are removed again."""

        def refuse(owner: str) -> None:
            raise RunError(f"{self} is in use by {owner}. Stop that one first, or give another --run-dir.")

        made = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        try:
            with contextlib.ExitStack() as stack:
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self.path / ".lock", refuse))
                except OSError as error:
                    raise RunError(f"run_dir {self} cannot be written: {error.strerror}. Give another.") from None
                yield
        finally:
            for folder in made:
                with contextlib.suppress(OSError):
                    folder.rmdir()
