"""Tells from a local file's first row which kind of data it holds."""

import contextlib
import os
from typing import Any

from easylaunch.config.units import is_url
from easylaunch.data import readers
from easylaunch.data.conversations import CHAT_COLUMNS, PAIR_COLUMNS
from easylaunch.data.locations import expand, format_of, is_hub_dataset
from easylaunch.errors import DataError

_WANTED = [
    "text",
    "input_ids",
    *(name for table in (CHAT_COLUMNS, PAIR_COLUMNS) for one in table.values() for name in one),
]


def kind_of_row(row: Any) -> str | None:
    """None for text, and for what is not recognized."""

    def has(*names: str) -> bool:
        return isinstance(row, dict) and any(readers.find_column(row, name) for name in names)

    if has("text", "input_ids"):
        return None
    if has("chosen") and has("rejected"):
        return "preference"
    is_chat = has(*CHAT_COLUMNS["messages"]) or (
        has(*CHAT_COLUMNS["prompt"], "input") and has(*CHAT_COLUMNS["completion"])
    )
    return "chat" if is_chat else None


def kind_at(path: str) -> str | None:
    """Faults are left for the reader to report."""
    with contextlib.suppress(DataError):
        for file in [] if is_url(path) or is_hub_dataset(path) else expand(path, "data.path"):
            if (form := format_of(file)) in (None, "text") or not os.path.isfile(file):
                return None
            for _, row in readers.rows(file, file, form or "", _WANTED):
                return kind_of_row(row)
    return None
