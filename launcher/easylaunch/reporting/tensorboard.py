"""Writes TensorBoard's event files with tensorboardX, from this thread, so that a failure shows."""

import os
import struct
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from easylaunch.runs.metrics import Line

# Where torch is installed, tensorboardX would import it for one type hint: seconds, and 200 MB.
_hidden = "torch" not in sys.modules
sys.modules.update({"torch": None} if _hidden else {})  # type: ignore[dict-item]
try:
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.summary import image, text
finally:
    if _hidden:
        del sys.modules["torch"]

_FLUSH_SECONDS = 2


class TensorBoard:
    def __init__(self, folder: Path, step: int, config: str | None) -> None:
        """Goes on after `step`. `config` is shown as text."""
        folder.mkdir(parents=True, exist_ok=True)
        for file in folder.glob("events.out.tfevents.*"):
            _truncate(file, step)
        self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.easylaunch"))
        self._add(file_version="brain.Event:2")
        if config:
            # With the first step that it applies to, so that another start from this checkpoint replaces it.
            self._add(step=step + 1, summary=text("config", textwrap.indent(config, "    ")))
        self.flush()

    def _add(self, **event: object) -> None:
        self._records.write(Event(wall_time=time.time(), **event).SerializeToString())

    def write(self, line: Line) -> None:
        values = [
            text(key, value).value[0] if isinstance(value, str) else Summary.Value(tag=key, simple_value=value)
            for key, value in line.items()
            if key != "step"
        ]
        self._add(step=line["step"], summary=Summary(value=values))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def image(self, step: int, key: str, pixels: Any) -> None:
        self._add(step=step, summary=image(key, pixels, dataformats="HWC"))

    def flush(self) -> None:
        self._records.flush()
        self._flushed = time.monotonic()

    def close(self, status: str) -> None:
        self._records.close()


def _truncate(file: Path, step: int) -> None:
    """Cuts off the events after `step`, and one that a kill left unfinished.

    A record is its length in 8 bytes, a checksum in 4, the event, and another checksum.
    """
    content, end = file.read_bytes(), 0
    while end + 12 <= len(content):
        stop = end + 12 + struct.unpack_from("<Q", content, end)[0]
        if stop + 4 > len(content) or Event.FromString(content[end + 12 : stop]).step > step:
            break
        end = stop + 4
    os.truncate(file, end)
