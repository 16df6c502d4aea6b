"""Runs one process, and measures it from outside."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple


class Failure(Exception):
    """A process that is measured did not end as it should."""

    def __init__(self, ending: str, command: str, output: str) -> None:
        super().__init__(f"{command} {ending}:\n{output}")
        self.ending, self.output = ending, output


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    lines: list[tuple[float, str]]
    """Each line of output, with the seconds from the process's start to its arrival."""


def measured(
    command: list[str],
    cache: Path | None = None,
    status: int | None = 0,
    until: str | None = None,
    limit_s: float = 1800,
    variables: dict[str, str] | None = None,
) -> Measured:
    """With no `cache`, the process finds an empty one. It is ended at a line that starts with `until`."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"EASYLAUNCH_CACHE": str(cache or scratch), "HF_HUB_OFFLINE": "1", "TMPDIR": scratch}
        # One GPU for each trainer, and a compile cache that is as warm for PyTorch as for us.
        environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache or scratch, "inductor")
        environment |= variables or {}
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, cwd=scratch
        )
        lines, deadline = [], threading.Timer(limit_s, process.kill)
        deadline.daemon = True
        deadline.start()
        for line in process.stdout or ():
            lines.append((time.perf_counter() - start, line))
            if until and line.startswith(until):
                os.kill(process.pid, signal.SIGKILL)
                status = None
                break
        deadline.cancel()
        _, waited, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(waited)
        seconds = time.perf_counter() - start
    if status is not None and (until or process.returncode != status):
        ending = f"ran out of time after {seconds:.0f} s" if seconds >= limit_s else f"exited with {process.returncode}"
        raise Failure(ending, " ".join(command), "".join(line for _, line in lines))
    return Measured(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), lines)
