"""Tells from a local file's first row which kind of data it holds."""

import contextlib
from collections.abc import Mapping
from typing import Any

from easylaunch.config.units import is_url
from easylaunch.data.chat.conversations import CHAT_COLUMNS, PAIR_COLUMNS, PROMPT_COLUMNS
from easylaunch.data.chat.messages import are_messages, from_python, parsed
from easylaunch.data.fields import OTHER_ANSWERS, VERDICTS, folded
from easylaunch.data.files import readers
from easylaunch.data.files.formats import IDS
from easylaunch.data.files.locations import is_hub_dataset
from easylaunch.data.files.readers import transformed_row
from easylaunch.data.files.selection import FileQuery, select
from easylaunch.data.files.tables import EVERY_COLUMN
from easylaunch.errors import DataError

PARTS = CHAT_COLUMNS | PAIR_COLUMNS


def kind_of_row(row: Any, named: Mapping[str, str]) -> str | None:
    """Returns "chat" or "preference", or None for text and unrecognized rows. `named` is data.columns, by part."""

    def has(*names: str) -> bool:
        return isinstance(row, dict) and any(readers.find_column(row, name) for name in names)

    parts = {part for part, names in PARTS.items() if has(*names) or named.keys() & {part, *names}}
    if has("input_ids") and not named:
        return None
    has_other_answers = has(*OTHER_ANSWERS["chosen"]) and has(*OTHER_ANSWERS["rejected"])
    if has_other_answers and not named and not has("text") and "completion" not in parts:
        parts |= {"chosen", "rejected"}
    if {"chosen", "rejected"} <= parts:
        return "preference"
    is_answered = "completion" in parts and parts & {"prompt", "input"}
    # Beside a question and an answer, `text` may be a document. Beside an instruction, it is the formatted row.
    return "chat" if "messages" in parts or (is_answered and (named or has("instruction") or not has("text"))) else None


def has_verdict(row: Any, named: Mapping[str, str]) -> bool:
    """Whether a row says, as true or false, if its answer is good."""
    keys = [readers.find_column(row, name) for name in VERDICTS] if isinstance(row, dict) else []
    return "label" in named or any(folded(row[key]) in ("true", "false") for key in keys if key)


def is_prompt(row: Any, named: Mapping[str, str]) -> bool:
    """Whether a row has a prompt and no answer."""
    if not isinstance(row, dict) or named.keys() & {"completion", "text"}:
        return False

    def values(*names: str) -> list[Any]:
        return [row[key] for name in names if (key := readers.find_column(row, name))]

    if listed := values(named.get("messages", ""), *PARTS["messages"]):
        turns = from_python(parsed(listed[0]))
        return isinstance(turns, list) and are_messages(turns[-1:]) and turns[-1].get("role") == "user"
    has_prompt = "prompt" in named or bool(values(*PROMPT_COLUMNS["prompt"]))
    return has_prompt and not values("text", "input_ids", *PARTS["completion"], *PARTS["chosen"])


def first_row(path: str, named: Mapping[str, str], split: str | None = "train", transform: Any = None) -> Any:
    """The first row of a local path. None for plain text, remote data or an error, which the reader reports later."""
    if is_url(path) or is_hub_dataset(path):
        return None
    wanted = ["text", "input_ids", *named.values(), *(name for names in PARTS.values() for name in names)]
    wanted += [*OTHER_ANSWERS["chosen"], *PROMPT_COLUMNS["prompt"]]
    if transform:
        wanted.append(EVERY_COLUMN)
    with contextlib.suppress(DataError):
        for file in select(path, FileQuery("data.path", split)).files:
            if file.format == IDS:
                return {"input_ids": []}
            if file.format == "text":
                return None
            for where, row in readers.rows(file.open, file.name, file.format, wanted):
                if not transform or (row := transformed_row(transform, where, row)) is not None:
                    return row
    return None
