"""Starts the processes of one job on this machine, as a scheduler would, and reads what they say."""

import itertools
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

_ports = itertools.count(20000)


class Job:
    def __init__(self, commands: Sequence[Sequence[Any]], devices: int, environment: Mapping[str, str]) -> None:
        """Each command is told its place as Open MPI would tell it."""
        self.commands, self.port = commands, next(_ports)
        self._environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), **environment}
        self._environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=0"  # Huge pages only slow a tiny model's start.
        self.processes: dict[int, subprocess.Popen[str]] = {}
        self.said: list[str] = [""] * len(commands)
        """Each process's standard output and error so far."""
        self._readers: list[threading.Thread] = []

    def start(self, *indices: int) -> Self:
        for index in indices or range(len(self.commands)):
            place = {"SIZE": len(self.commands), "RANK": index, "LOCAL_SIZE": len(self.commands), "LOCAL_RANK": index}
            told = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
            self.processes[index] = subprocess.Popen(
                list(map(str, self.commands[index])),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                env=told | {"PMIX_NAMESPACE": str(self.port)} | self._environment,
            )
            self._readers.append(threading.Thread(target=self._read, args=[index]))
            self._readers[-1].start()
        return self

    def _read(self, index: int) -> None:
        for line in self.processes[index].stdout or ():
            self.said[index] += line

    @property
    def has_ended(self) -> bool:
        return all(process.poll() is not None for process in self.processes.values())

    def until(self, condition: Callable[[], Any], seconds: float = 300) -> bool:
        """False if the job ends first. It hangs if it says nothing for so many `seconds`."""
        heard, deadline = -1, 0.0
        while not condition():
            if heard != (heard := sum(map(len, self.said))):
                deadline = time.monotonic() + seconds
            if self.has_ended:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError("The job hangs:\n" + "\n".join(self.said))
            time.sleep(0.01)
        return True

    def wait(self, seconds: float = 300) -> list[int]:
        self.until(lambda: False, seconds)
        for reader in self._readers:
            reader.join()
        return [process.returncode for _, process in sorted(self.processes.items())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
        self.wait()
