"""Runs one process, and measures it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    lines: list[tuple[float, str]]
    """Each line of output, with the seconds from the process's start to its arrival."""


def measured(command: list[str], cache: Path | None = None, status: int = 0) -> Measured:
    """With no `cache`, the process finds an empty one."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"EASYLAUNCH_CACHE": str(cache or scratch), "HF_HUB_OFFLINE": "1"}
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, cwd=scratch
        )
        lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
        _, waited, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(waited)
        seconds = time.perf_counter() - start
    if process.returncode != status:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}:\n{''.join(line for _, line in lines)}")
    return Measured(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), lines)
