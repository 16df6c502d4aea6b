"""Tells whether a folder of the token cache still holds what was written."""

import contextlib
import json
from pathlib import Path

import numpy as np

from easylaunch.io.caches import file_digest, stamp_of

_CHECKSUMS = "checksums.json"
_FILES = ("about.json", "tokens.bin", "starts.bin", "images.jsonl", "images.bin", "records.arrow")
_ALWAYS_READ = 1 << 26
_BLOCK_TOKENS = 1024
"""A file system's smallest block, in tokens."""


def seal(folder: Path, root: Path) -> None:
    files = [folder / name for name in _FILES if (folder / name).exists()]
    checksums = {path.name: [file_digest(str(path), root), stamp_of(path)] for path in files}
    (folder / _CHECKSUMS).write_text(json.dumps(checksums))


def _matches(path: Path, digest: str, stamp: list[int], root: Path) -> bool:
    """Whether a file has its checksum. A large file is hashed only if its size or times have changed, as in a copy."""
    return (stamp[0] > _ALWAYS_READ and stamp_of(path) == stamp) or file_digest(str(path), root) == digest


def is_intact(folder: Path, root: Path) -> bool:
    try:
        if (folder / _CHECKSUMS).exists():
            checksums = dict(json.loads((folder / _CHECKSUMS).read_text()))
            return all(_matches(folder / name, digest, stamp, root) for name, (digest, stamp) in checksums.items())
        if not _looks_intact(folder):
            return False
    except (OSError, ValueError, KeyError, TypeError):
        return False
    with contextlib.suppress(OSError):  # The cache may be read-only.
        seal(folder, root)
    return True


def _looks_intact(folder: Path) -> bool:
    """Checks a cache from version 0.1, which wrote no checksums, for wrong sizes and blocks of zeros.

    Such a cache may have taken hours to build, so it is worth keeping.
    """
    about = json.loads((folder / "about.json").read_text())
    starts = np.memmap(folder / "starts.bin", "<i8", "r")
    if (folder / "images.jsonl").exists() or (folder / "tokens.bin").stat().st_size != 4 * about["tokens"]:
        return False
    if len(starts) != about["documents"] + 1 or starts[-1] != about["tokens"] or (starts[1:] <= starts[:-1]).any():
        return False
    with open(folder / "tokens.bin", "rb") as file:
        while len(tokens := np.fromfile(file, "<u4", _BLOCK_TOKENS << 10)):
            if not np.maximum.reduceat(tokens, np.arange(0, len(tokens), _BLOCK_TOKENS)).all():
                return False
    return True
