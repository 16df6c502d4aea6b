"""Where easylaunch keeps what it can make again: tokens, hashes and compiled programs."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

_REMEMBER_ABOVE = 1 << 26


def cache_root() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("EASYLAUNCH_CACHE") or os.path.join(shared, "easylaunch")).expanduser().absolute()


def file_digest(path: str, cache: Path) -> str:
    """A large file's hash is remembered for as long as the file system shows no change to it."""
    status = os.stat(path)
    state = os.fsencode(path) + repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
    note = cache / "digests" / hashlib.sha256(state).hexdigest()
    with contextlib.suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # A file that has only just changed could change again within the same tick of a coarse clock.
    if status.st_size > _REMEMBER_ABOVE and time.time() - status.st_ctime > 2:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
