"""Dataclasses that hold a stored section's values in place of the user's class, so that its code need not run."""

import dataclasses
import keyword
from collections.abc import Collection
from typing import Any, NoReturn

from easylaunch.config.functions import FUNCTION_KEYS
from easylaunch.config.layers import Entry
from easylaunch.config.values import OBJECT
from easylaunch.errors import ConfigError


class StandIn:
    def create(self, context: Any) -> NoReturn:
        raise ConfigError("This section's class is in the run's own code, which was not loaded. Give its type again.")


def stand_in(section: Entry, required: Collection[str]) -> Entry:
    """Gives `section` a stand-in `type` that accepts any value for its keys and for its kind's `required` keys."""
    table = {name: entry for name, entry in (section.table or {}).items() if _is_field(name)}
    names = dict.fromkeys([*table, *filter(_is_field, required)])
    fields: list[Any] = [(name, Any | None, dataclasses.field(default=None)) for name in names]
    cls = dataclasses.make_dataclass("NotLoaded", fields, bases=(StandIn,), frozen=True)
    cls.__module__ = __name__
    cls.__doc__ = "A class of the run's own. Its code is not loaded; these are its values."
    return Entry({"type": Entry(cls, section.source), **table}, section.source)


def without_code(entry: Entry) -> Entry:
    """A copy of `entry` with each Python object replaced by None, and without the classes and functions it names."""
    if entry.table is None:
        return entry
    if OBJECT in entry.table:
        return Entry(None, entry.source)
    code_keys = ("type", *FUNCTION_KEYS)
    kept = {name: inner for name, inner in entry.table.items() if name not in code_keys or ":" not in str(inner.value)}
    return Entry({name: without_code(inner) for name, inner in kept.items()}, entry.source)


def _is_field(name: str) -> bool:
    is_reserved = name in ("type", "create") or name.startswith("__") or keyword.iskeyword(name)
    return name.isidentifier() and not is_reserved
