"""Runs one process, and measures it from outside."""

import os
import signal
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


def measured(
    command: list[str], cache: Path | None = None, status: int | None = 0, until: str | None = None
) -> Measured:
    """With no `cache`, the process finds an empty one. It is ended at a line that starts with `until`."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"EASYLAUNCH_CACHE": str(cache or scratch), "HF_HUB_OFFLINE": "1", "TMPDIR": scratch}
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, cwd=scratch
        )
        lines = []
        for line in process.stdout or ():
            lines.append((time.perf_counter() - start, line))
            if until and line.startswith(until):
                os.kill(process.pid, signal.SIGKILL)
                status = None
                break
        _, waited, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(waited)
        seconds = time.perf_counter() - start
    if status is not None and (until or process.returncode != status):
        sys.exit(f"{' '.join(command)} exited with {process.returncode}:\n{''.join(line for _, line in lines)}")
    return Measured(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), lines)
