"""metrics.jsonl: one strict JSON object a line, in the order of the steps."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

from easylaunch.runs.folder import METRICS, RunFolder

Line = dict[str, Any]


def _lines(folder: RunFolder) -> Iterator[tuple[bytes, Line]]:
    """Each line's text and content. One that a kill cut short is passed over."""
    for text in folder.read(METRICS).splitlines() if folder.has(METRICS) else []:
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

    def __init__(self, folder: RunFolder, step: int) -> None:
        folder.write(METRICS, b"".join(text + b"\n" for text, line in _lines(folder) if line["step"] <= step))
        self._file = open(folder.path / METRICS, "ab", buffering=0)  # noqa: SIM115

    def write(self, line: Line) -> None:
        text = json.dumps(strict(line)).encode() + b"\n"
        while text:
            text = text[self._file.write(text) :]

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self, status: str) -> None:
        self._file.close()
