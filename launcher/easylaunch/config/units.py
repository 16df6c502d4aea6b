"""The value types that settings share: counts, fractions, durations, sizes, patterns and paths."""

import decimal
import os
import re
from typing import Annotated

from easylaunch.config.fields import Bounds, Convert

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?(?:e[+-]?\d+)?)\s*([dhms])\s*"


def seconds(duration: float | str) -> float:
    if not isinstance(duration, str):
        total = float(duration)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", duration.strip()):
        total = sum(float(number or 0) * unit for number, unit in zip(clock.groups(), _SECONDS.values(), strict=True))
    elif re.fullmatch(f"({_PART})+", text := duration.strip().lower()):
        total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    else:
        raise ValueError("is not a duration. Write 90s, 30m, 12h or HH:MM:SS")
    if total <= 0:
        raise ValueError('must be longer than zero. "none" switches it off')
    return total


def _show_duration(duration: float | str) -> str:
    total = seconds(duration)
    unit = next((unit for unit in "hms" if total % _SECONDS[unit] == 0), None)
    return f"{int(total // _SECONDS[unit])}{unit}" if unit else f"{total!r}s"


def size_in_bytes(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    total = found and int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if not total:
        raise ValueError("is not a size. Write 500MB or 20GiB")
    return total


def token_count(count: float | str) -> int:
    found = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d+)?)\s*([kmbt]?)", str(count).strip().lower())
    total = found and decimal.Decimal(found[1]) * 1000 ** " kmbt".index(found[2] or " ")
    if not total or total != int(total):
        raise ValueError("is not a number of tokens. Write 500M, 2B or 2e9")
    return int(total)


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", path) is not None


def absolute(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError("is not a path")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def shown_path(path: str) -> str:
    """Shortens `path` for a message: it is made relative if it is inside the working directory."""
    return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def could_be_hub_id(text: str) -> bool:
    """Whether `text` is shaped like `name` or `owner/name`, and its first part is not a local file or folder."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) is not None and not os.path.exists(text.split("/")[0])


Count = Annotated[int, Bounds(at_least=1)]
Natural = Annotated[int, Bounds(at_least=0)]
Positive = Annotated[float, Bounds(above=0)]
NonNegative = Annotated[float, Bounds(at_least=0)]
Share = Annotated[float, Bounds(at_least=0, at_most=1)]
ShareBelowOne = Annotated[float, Bounds(at_least=0, below=1)]
Duration = Annotated[float | str, Convert("duration", seconds, _show_duration)]
Size = Annotated[int | str, Convert("size", size_in_bytes)]
TokenCount = Annotated[int | str, Convert("count", token_count)]
Pattern = Annotated[str, Convert("pattern", _pattern)]
PathText = Annotated[str, Convert("path", absolute)]
