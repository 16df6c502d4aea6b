"""Where easylaunch caches what it can rebuild: tokens, file hashes and compiled programs."""

import atexit
import contextlib
import hashlib
import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path

from easylaunch.io.lock import acquire, is_locked

_REMEMBER_ABOVE = 1 << 26
_scratch: list[Path] = []
_making_scratch = threading.Lock()


def cache_root() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("EASYLAUNCH_CACHE") or os.path.join(shared, "easylaunch")).expanduser().absolute()


def scratch_root() -> Path:
    """This process's folder for files in transit to or from a bucket. Those of killed processes are removed first."""
    with _making_scratch:
        if not _scratch:
            parent = cache_root()
            prefix = f"scratch-{socket.gethostname()}-"
            with contextlib.suppress(OSError):
                parent.mkdir(parents=True, exist_ok=True)
            parent = parent if os.access(parent, os.W_OK) else Path(tempfile.gettempdir())
            for lock in parent.glob(f"{prefix}*/held"):
                if is_locked(lock) is False:
                    shutil.rmtree(lock.parent, ignore_errors=True)
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            # The lock is held for as long as the process lives, and gets its name only once it is held.
            with contextlib.suppress(OSError):
                acquire(file := open(folder / "new", "w"))  # noqa: SIM115
                atexit.register(file.close)
                (folder / "new").rename(folder / "held")
            _scratch.append(folder)
            atexit.register(clear_scratch)
    return _scratch[0]


def clear_scratch() -> None:
    for folder in _scratch:
        shutil.rmtree(folder, ignore_errors=True)


def _digest_file(status: os.stat_result, cache: Path) -> Path:
    state = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cache / "digests" / hashlib.sha256(repr(state).encode()).hexdigest()


def file_digest(path: str, cache: Path) -> str:
    """The SHA-256 of a file. A large file's hash is cached for as long as the file system shows no change to it."""
    status = os.stat(path)
    digest_file = _digest_file(status, cache)
    with contextlib.suppress(OSError):
        if len(known := digest_file.read_text()) == 64 and known.isalnum():
            return known
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # A file that has only just changed could change again within the same tick of a coarse clock.
    if status.st_size > _REMEMBER_ABOVE and time.time() - status.st_ctime > 2:
        with contextlib.suppress(OSError):
            digest_file.parent.mkdir(parents=True, exist_ok=True)
            digest_file.write_text(digest)
    return digest


def hard_link(path: str, link: str, cache: Path) -> None:
    """Hard-links a file and carries over its cached hash, which the link's change to the ctime would invalidate."""
    digest_file = _digest_file(os.stat(path), cache)
    os.link(os.path.realpath(path), link)
    with contextlib.suppress(OSError):
        digest_file.rename(_digest_file(os.stat(link), cache))


def stamp_of(path: str | Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
