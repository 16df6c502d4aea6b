"""The rewards that objective.rewards names as NAME or NAME=VALUE. They have the signature of a user's."""

import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from easylaunch.config.units import Count, Pattern, is_url
from easylaunch.config.values import coerce
from easylaunch.data.chat.messages import are_messages, messages, parsed
from easylaunch.data.fields import Findings, find_column, is_empty
from easylaunch.errors import DataError, did_you_mean
from easylaunch.models.settings import ModelName

_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "completion", "output", "response")
# A minus after a word, a number or a bracket is a hyphen or a subtraction. Commas only group thousands.
_NUMBER = re.compile(r"((?<![\w)\]])[-−]\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


def _answer(value: Any) -> Any:
    """The value, or the text of the last message if it is a conversation, in any format that training reads."""
    if not are_messages(turns := parsed(value)):
        return value
    try:
        return messages(turns, Findings())[-1]["content"]
    except ValueError:  # It only looks like a message, as an answer in JSON with the key "from" does.
        return value


def _reply_text(reply: Any) -> str:
    return reply if isinstance(reply, str) else str(reply[-1]["content"])


def _last_number(value: Any) -> Decimal | None:
    if isinstance(value, float):  # Its text may have an exponent.
        return Decimal(str(value))
    if not (found := _NUMBER.findall(str(value))):
        return None
    sign, digits = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def _answer_columns(column: str, columns: Mapping[str, Any]) -> list[str]:
    """The columns that may hold a row's answer. The first that the row fills counts."""
    return [key for name in ([column] if column else _ANSWER_COLUMNS) if (key := find_column(columns, name))]


def _matches(
    normalized: Callable[[Any], Any], column: str, completions: list[Any], columns: Mapping[str, list[Any]]
) -> list[float | None]:
    """Compares each reply with its row's answer, or with any of a list of them. A row with none gets no reward."""
    if not (keys := _answer_columns(column, columns)):
        raise DataError(f"the rows have no column {column or 'answer'!r}. Write the column's name after an =.")
    rewards: list[float | None] = []
    for reply, *cells in zip(completions, *(columns[key] for key in keys), strict=True):
        cell = next((cell for cell in cells if not is_empty(cell)), None)
        answers = cell if isinstance(cell, list) and not are_messages(cell) else [cell]
        accepted = {normalized(_answer(answer)) for answer in answers if not is_empty(answer)} - {None, ""}
        rewards.append(float(normalized(_reply_text(reply)) in accepted) if accepted else None)
    return rewards


def _exact_match(column: str, /, completions: list[Any], **columns: Any) -> list[float | None]:
    return _matches(lambda value: str(value).strip(), column, completions, columns)


def _final_number(column: str, /, completions: list[Any], **columns: Any) -> list[float | None]:
    return _matches(_last_number, column, completions, columns)


def _pattern(pattern: str, /, completions: list[Any]) -> list[bool]:
    return [re.search(pattern, _reply_text(reply), re.DOTALL) is not None for reply in completions]


def _length(tokens: str, /, completion_ids: list[list[int]]) -> list[float]:
    return [-abs(len(ids) / int(tokens) - 1) for ids in completion_ids]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exact_match": _exact_match,
    "final_number": _final_number,
    "pattern": _pattern,
    "length": _length,
}
_VALUES: dict[str, tuple[Any, str]] = {
    "pattern": (Pattern, "REGEX"),
    "length": (Count, "TOKENS"),
    "model": (ModelName, "NAME"),
}


def checked_reward(text: Any) -> str:
    """Checks an entry that names no function. A hub id, a folder or a run is short for model=NAME."""
    name, _, value = str(text).partition("=")
    if name not in (*_FUNCTIONS, "model"):
        is_model = is_url(name) or (("/" in name or os.path.isdir(name.split("@")[0])) and not name.endswith(".py"))
        if not is_model:
            forms = "file.py:function, exact_match, final_number, pattern=REGEX, length=TOKENS or model=NAME"
            raise ValueError(f"holds {text!r}, which is no reward.{did_you_mean(name, _FUNCTIONS)} Write {forms}")
        name, value = "model", text
    if name in _VALUES:
        hint, placeholder = _VALUES[name]
        try:
            if not value:
                raise ValueError(f"is missing. Write {name}={placeholder}")
            value = coerce(value, hint)
        except ValueError as error:
            raise ValueError(f"holds {text!r}, whose value {error}") from None
    return f"{name}={value}" if value else name


def model_named(reward: Any) -> str | None:
    return reward.removeprefix("model=") if isinstance(reward, str) and reward.startswith("model=") else None


def built_in(reward: str) -> Callable[..., Any]:
    name, _, value = reward.partition("=")
    return partial(_FUNCTIONS[name], value)


def missing_columns(reward: str, columns: Mapping[str, Any]) -> list[str]:
    """The columns that a built-in reward needs, and that are not among `columns`."""
    name, _, column = reward.partition("=")
    is_missing = name in ("exact_match", "final_number") and not _answer_columns(column, columns)
    return [column or "answer"] if is_missing else []
