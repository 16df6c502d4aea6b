"""A run folder's files on a mounted file system."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from easylaunch.errors import StorageError
from easylaunch.runs.lock import is_locked, locked

_REMOVED = ".removed"


def make_durable(path: Path) -> None:
    """A file's content, or a folder's names, then outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


class Disk:
    def __init__(self, location: str) -> None:
        self.path = Path(location)

    def has(self, name: str) -> bool:
        try:
            return bool(os.stat(self.path / name))
        except OSError as error:
            if error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
                raise StorageError(f"{self.path / name} is out of reach ({error.strerror}). Try again.") from None
            return False

    def names(self, name: str) -> list[str]:
        return sorted(os.listdir(self.path / name)) if self.has(name) and (self.path / name).is_dir() else []

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        """A reader finds the old content or the new, whenever the process or the machine dies."""
        target = self.path / name
        partial = target.with_name(f".{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """Renames first, so that nothing half removed can be taken for whole."""
        target = self.path / name
        doomed = target.with_name(_REMOVED)
        shutil.rmtree(doomed, ignore_errors=True)
        if target.is_symlink() and target.is_dir():  # A link to other storage stays, and is emptied.
            for inner in self.names(name):
                self.remove(f"{name}/{inner}")
        elif target.is_dir():
            shutil.rmtree(target.rename(doomed))
        elif self.has(name):
            target.unlink()

    def move(self, name: str, new_name: str) -> None:
        (self.path / new_name).parent.mkdir(exist_ok=True)
        shutil.move(self.path / name, self.path / new_name)
        make_durable((self.path / new_name).parent)

    def local(self, name: str) -> Path:
        return self.path / name

    def upload(self) -> None:
        """What is under `path` is in place."""

    def take_over(self) -> None:
        """The lock has kept others out."""

    def is_in_use(self) -> bool | None:
        """None if that cannot be told."""
        return is_locked(self.path / ".lock")

    @contextlib.contextmanager
    def claimed(self, refuse: Callable[[str], None]) -> Iterator[None]:
        """Makes the folder and locks it. Folders that were made for it and stay empty are removed again."""
        made = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with locked(self.path / ".lock", refuse):
                yield
        finally:
            for folder in made:
                with contextlib.suppress(OSError):
                    folder.rmdir()
