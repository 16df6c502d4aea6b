"""metrics.jsonl: one strict JSON object a line, in the order of the steps."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

from easylaunch.errors import RunError
from easylaunch.runs.folder import METRICS, RunFolder

Line = dict[str, Any]


def _lines(folder: RunFolder, name: str = METRICS) -> Iterator[tuple[bytes, Line]]:
    """Each line's text and content. One that a kill cut short is passed over."""
    for text in folder.read(name).splitlines() if folder.has(name) else []:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield text, line


def read_metrics(folder: RunFolder) -> list[Line]:
    return [line for _, line in _lines(folder)]


def latest(lines: list[Line]) -> Line:
    """The last value of each key."""
    return {key: value for line in lines for key, value in line.items()}


def strict(value: Any) -> Any:
    """With null for NaN and the infinities, which JSON lacks."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    """Appends after `step`. Later lines, from a process that died past its checkpoint, are dropped."""

    def __init__(self, folder: RunFolder, step: int, name: str = METRICS) -> None:
        try:
            folder.write(name, b"".join(text + b"\n" for text, line in _lines(folder, name) if line["step"] <= step))
            self._file = open(folder.local(name), "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise RunError(f"{folder}/{name} cannot be written: {error.strerror}. Make room.") from None
        self._unwritten = b""

    def write(self, line: Line) -> None:
        self._unwritten += json.dumps(strict(line)).encode() + b"\n"
        self._drain()

    def _drain(self) -> None:
        """What a full disk refuses is kept for the next call."""
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def flush(self) -> None:
        self._drain()
        os.fsync(self._file.fileno())

    def close(self, status: str) -> None:
        with self._file:
            self._drain()
