"""Tells from a local file's first row which kind of data it holds."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from easylaunch.config.units import is_url
from easylaunch.data import readers
from easylaunch.data.conversations import CHAT_COLUMNS, PAIR_COLUMNS
from easylaunch.data.locations import expand, format_of, is_hub_dataset
from easylaunch.errors import DataError

PARTS = CHAT_COLUMNS | PAIR_COLUMNS


def kind_of_row(row: Any, named: Mapping[str, str]) -> str | None:
    """None for text, and for what is not recognized. `named` are the parts that data.columns gives."""

    def has(*names: str) -> bool:
        return isinstance(row, dict) and any(readers.find_column(row, name) for name in names)

    parts = {part for part, names in PARTS.items() if has(*names) or named.keys() & {part, *names}}
    if has("input_ids") and not named:
        return None
    if {"chosen", "rejected"} <= parts:
        return "preference"
    is_answered = "completion" in parts and parts & {"prompt", "input"}
    # Beside a question and an answer, `text` may be a document. Beside an instruction, it is the same row written out.
    return "chat" if "messages" in parts or (is_answered and (named or has("instruction") or not has("text"))) else None


def first_row(path: str, named: Mapping[str, str]) -> Any:
    """Faults are left for the reader to report."""
    wanted = ["text", "input_ids", *named.values(), *(name for names in PARTS.values() for name in names)]
    with contextlib.suppress(DataError):
        for file in [] if is_url(path) or is_hub_dataset(path) else expand(path, "data.path"):
            if (form := format_of(file) or "text") == "text" or not os.path.isfile(file):
                return None
            for _, row in readers.rows(file, file, form, wanted):
                return row
    return None
