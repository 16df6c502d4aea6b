"""Checks a value against a field's type, by the same rules whether it came from a file, Python or a flag."""

import collections.abc
import datetime
import decimal
import enum
import hashlib
import math
import numbers
import os
import pathlib
import re
import tomllib
import typing
from collections.abc import Mapping
from typing import Any, Literal

from easylaunch.config.fields import Bounds, Convert, Verbatim, alternatives, unwrap
from easylaunch.config.units import absolute

OBJECT = "python_object"
"""The key of the placeholder table that a saved config has for a value that TOML cannot hold."""

_NONE = type(None)
_SEQUENCES = (tuple, list, set, frozenset, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", _NONE: "none"}


class FlagValues(tuple[str, ...]):
    """The arguments after a flag. Only the field's type says whether they are one value or a list."""


class Unquoted(str):
    """A YAML scalar without quotes. Only the field's type says whether `010` or `no` is text."""

    def __repr__(self) -> str:
        return str(self) if self.isprintable() else repr(str(self))


class Mismatch(ValueError):
    """The value is not of this type at all, so another member of a union may still accept it."""


def coerce(value: Any, hint: Any) -> Any:
    """Converts `value` to the hint's type. A ValueError's message is worded to follow the value: "is not a number"."""
    options = alternatives(hint)
    single = value[0] if isinstance(value, FlagValues) and len(value) == 1 else value
    says_none = isinstance(single, str) and single.lower() == "none" and "none" not in choices(hint)
    if (value is None or (says_none and Verbatim not in options)) and _NONE in options:
        return None
    if len(options) == 1:
        result = _coerce_one(value, options[0])
    else:
        result = _coerce_any(value, [option for option in options if option is not _NONE], hint)
    for marker in unwrap(hint)[1]:
        if isinstance(marker, Bounds):
            _check_bounds(result, marker)
        elif isinstance(marker, Convert):
            result = marker.parse(result)
    return result


def _coerce_any(value: Any, options: list[Any], hint: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) == 1 and any(map(_is_sequence, options)):
        scalars = [option for option in options if _kind(option) is str]
        if scalars and isinstance(value[0], str):
            value = value[0]
    # A flag's arguments are always strings, so `str` is tried last for them. Other values try their own type first.
    if isinstance(value, FlagValues):
        options = sorted(options, key=lambda option: _kind(option) is str)
    elif not any(isinstance(marker, Convert) for marker in unwrap(hint)[1]):
        options = sorted(options, key=lambda option: _kind(option) is not type(_inferred(value)))
    for option in options:
        try:
            return coerce(value, option)
        except Mismatch:
            if len(options) == 1:
                raise
    raise Mismatch(f"is not {describe(hint)}")


def _kind(hint: Any) -> Any:
    base = unwrap(hint)[0]
    return typing.get_origin(base) or base


def _is_sequence(hint: Any) -> bool:
    return _kind(hint) in _SEQUENCES


def is_table(hint: Any) -> bool:
    return any(_kind(option) in _MAPPINGS for option in alternatives(hint))


def is_switch(hint: Any) -> bool:
    return bool in map(_kind, alternatives(hint))


def choices(hint: Any) -> list[Any]:
    return [one for option in alternatives(hint) if _kind(option) is Literal for one in typing.get_args(option)]


def _coerce_one(value: Any, hint: Any) -> Any:
    kind = _kind(hint)
    if kind in _SEQUENCES:
        return _sequence(value, kind, typing.get_args(hint))
    if kind in _MAPPINGS:
        return _mapping(value, typing.get_args(hint) or (Any, Any))
    if isinstance(value, FlagValues):
        if kind is Any:
            return _guess(value[0]) if len(value) == 1 else [_guess(argument) for argument in value]
        if len(value) != 1 and (value or kind is not bool):
            raise Mismatch("is several values, but the key takes one" if value else f"needs {describe(hint)}")
        value = value[0] if value else True
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    try:
        return _scalar(value, hint, kind)
    except (KeyError, TypeError, ArithmeticError, StopIteration):
        raise Mismatch(f"is not {describe(hint)}") from None


def _scalar(value: Any, hint: Any, kind: Any) -> Any:
    if kind is bool:
        return _TRUTH[str(value).lower()]
    if kind in (int, float):
        return _number(value, kind)
    if kind is str:
        return str(os.fspath(value))
    if kind is Literal:
        return next(one for one in typing.get_args(hint) if str(one).lower() == str(value).lower())
    if kind in (Any, object) or not isinstance(kind, type):
        return _inferred(value)
    if issubclass(kind, enum.Enum):
        return next(one for one in kind if value in (one, one.name, one.value))
    if issubclass(kind, pathlib.PurePath):
        return kind(absolute(os.fspath(value)))
    if getattr(kind, "_is_protocol", False) and not getattr(kind, "_is_runtime_protocol", False):
        return value
    if not isinstance(value, kind):
        raise TypeError
    return value


def _number(value: Any, kind: type) -> Any:
    if kind is float and isinstance(value, datetime.time):  # TOML reads an unquoted 01:30:00 as a time of day.
        return 3600.0 * value.hour + 60 * value.minute + value.second
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise TypeError
    if isinstance(value, str) and "," in value and value.replace(",", "").replace(".", "").isdecimal():
        raise Mismatch("has a comma. Write one number, as in 0.001 or 10000")
    number = decimal.Decimal(value if isinstance(value, str | int) else float(value))
    if not number.is_finite() or not math.isfinite(number):
        raise Mismatch("is not a finite number")
    if kind is int and number != number.to_integral_value():
        raise TypeError
    return kind(number)


def _guess(argument: str) -> Any:
    try:
        return tomllib.loads(f"value = {argument}")["value"]
    except tomllib.TOMLDecodeError:
        return argument


def _inferred(value: Any) -> Any:
    """Converts each unquoted YAML scalar in `value` to the type it looks like, for fields with no declared type."""
    if type(value) is list:
        return [_inferred(item) for item in value]
    if type(value) is dict:
        return {key: _inferred(item) for key, item in value.items()}
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"[-+]?\d{1,100}", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return _TRUTH.get(value.lower(), str(value))


def _item(value: Any, hint: Any, from_flag: bool) -> Any:
    try:
        return coerce(FlagValues([value]) if from_flag else value, hint)
    except ValueError as error:
        raise type(error)(f"holds {value!r}, which {error}") from None


def _sequence(value: Any, kind: type, hints: tuple[Any, ...]) -> Any:
    from_flag = isinstance(value, FlagValues)
    single = isinstance(value, str | numbers.Number | os.PathLike)
    if not single and not isinstance(value, list | tuple | set | frozenset | range):
        raise Mismatch("is not a list")
    items = [value] if single else list(value)
    if (single or from_flag) and Verbatim not in hints and [str(item).lower() for item in items] == ["none"]:
        items = []
    if kind is not tuple or not hints or hints[-1] is Ellipsis:
        hints = (hints[0] if hints else Any,) * len(items)
    if len(items) != len(hints):
        raise Mismatch(f"is not a list of {len(hints)} values")
    build = tuple if kind is collections.abc.Sequence else kind
    return build(_item(item, hint, from_flag) for item, hint in zip(items, hints, strict=True))


def _mapping(value: Any, hints: tuple[Any, ...]) -> dict[Any, Any]:
    if isinstance(value, FlagValues | str) and "".join(value).lower() == "none":
        return {}
    if isinstance(value, FlagValues) and all("=" in argument for argument in value):
        # A key that is a pattern may itself contain "=".
        pairs = (argument.split("=", 1) if hints[0] is str else argument.rsplit("=", 1) for argument in value)
        value = {key: FlagValues(text.split(",") if _is_sequence(hints[1]) else [text]) for key, text in pairs}
    if not isinstance(value, Mapping):
        raise Mismatch("is not a table (as a flag: KEY=VALUE)")
    value = {key: str(item) if hints[1] is str and type(item) is int else item for key, item in value.items()}
    return {_item(key, hints[0], False): _item(item, hints[1], False) for key, item in value.items()}


def _check_bounds(number: float, bounds: Bounds) -> None:
    for limit, holds, relation in (
        (bounds.at_least, number.__ge__, "at least"),
        (bounds.above, number.__gt__, "above"),
        (bounds.at_most, number.__le__, "at most"),
        (bounds.below, number.__lt__, "below"),
    ):
        if limit is not None and not holds(limit):
            raise ValueError(f"must be {relation} {limit}")


def converter(hint: Any) -> Convert | None:
    markers = (marker for one in (hint, *alternatives(hint)) for marker in unwrap(one)[1])
    return next((marker for marker in markers if isinstance(marker, Convert)), None)


def describe(hint: Any) -> str:
    """The type in words, for messages and help."""
    base, markers = unwrap(hint)
    if convert := next((marker for marker in markers if isinstance(marker, Convert)), None):
        return f"a {convert.name}"
    if len(options := alternatives(hint)) > 1:
        return " or ".join(dict.fromkeys(map(describe, options)))
    if (kind := _kind(base)) is Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        names = list(map(str, typing.get_args(base) or getattr(kind, "__members__", ())))
        return f"one of {', '.join(names)}" if len(names) > 1 else names[0]
    if kind in _SEQUENCES + _MAPPINGS:
        return "a list" if kind in _SEQUENCES else "a table"
    return _NAMES.get(kind) or ("any value" if kind is Any else f"a {getattr(kind, '__name__', kind)}")


def plain(value: Any, hint: Any = Any) -> Any:
    """Converts `value` to TOML data that `coerce` turns back, or to a table that names it if TOML cannot hold it."""
    if value is not None and (convert := converter(hint)) and convert.show:
        return convert.show(value)
    try:
        return _plain(value)
    except TypeError:
        return {OBJECT: _name_object(value)}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, enum.Enum):
        return "none" if value is None else value.name
    if isinstance(value, bool | int | float | str | os.PathLike):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    raise TypeError


def _name_object(value: Any) -> str:
    """A name that is the same in every process, and differs between objects as far as can be told cheaply."""
    if isinstance(value, list | tuple | Mapping):
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        return f"[{', '.join(map(_name_object, parts))}]"
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if hasattr(value, "_fingerprint"):
        return f"{type(value).__name__} {value._fingerprint}"
    if hasattr(value, "tobytes"):
        return f"array {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def joined_words(value: Any) -> Any:
    """A flag's words as one text. A value from a file is returned as it is."""
    return " ".join(value) if isinstance(value, FlagValues) else value
