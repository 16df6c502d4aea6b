"""What `doctor --tune` has measured on this machine, for `auto` to use."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import jax

from easylaunch.caches import cache_root
from easylaunch_kernels.backends import Needs


class Timing(NamedTuple):
    seconds: float
    backend: str
    block_size: int | None


def _file(needs: Needs) -> Path:
    """Lengths up to the same power of two share their timings. Another JAX compiles other kernels, so it does not."""
    case = needs._replace(length=(needs.length - 1).bit_length(), features=sorted(needs.features))  # type: ignore[arg-type]
    return (
        cache_root()
        / "tuning"
        / f"{hashlib.sha256(json.dumps([jax.__version__, case]).encode()).hexdigest()[:16]}.json"
    )


def remembered(needs: Needs) -> list[Timing]:
    """The fastest first."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Timing(*timing) for timing in json.loads(_file(needs).read_text())]
    return []


def remember(needs: Needs, timings: list[Timing]) -> None:
    file = _file(needs)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(sorted(timings, key=lambda timing: timing.seconds)))
    partial.replace(file)
