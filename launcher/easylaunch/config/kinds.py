"""Which dataclass a section's `type` means."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from easylaunch.config import files, modules
from easylaunch.config.fields import Kinds, fields_of
from easylaunch.config.imports import has_stored_code
from easylaunch.config.layers import Origin
from easylaunch.config.values import joined_words
from easylaunch.errors import did_you_mean


def kind_name(cls: type, kinds: Kinds) -> str:
    return next((name for name, known in kinds.built_in.items() if known is cls), None) or modules.class_name(cls)


def find_kind(value: Any, kinds: Kinds, origin: Origin) -> type:
    """The dataclass that a `type` value names. A ValueError's message is worded to follow the value: "is unknown"."""
    value = joined_words(value)
    if isinstance(value, str) and ":" in value:
        place, name = value.rsplit(":", 1)
        value = _users_class(place, name, origin)
    elif not isinstance(value, type):
        if (name := str(value).lower().replace("-", "_")) in kinds.built_in:
            return kinds.built_in[name]
        near = did_you_mean(name, kinds.built_in)
        raise ValueError(f"is unknown.{near} Types are {kinds.described}")
    if not isinstance(value, type) or not dataclasses.is_dataclass(value):
        raise ValueError("is not a dataclass. Put @dataclass above the class")
    for name in kinds.required:
        if not hasattr(value, name) and name not in fields_of(value):
            raise ValueError(f"has no `{name}`. Add it to the class")
    if "type" in fields_of(value):
        raise ValueError("has a field named `type`, which is the key that picks the class. Rename it")
    return value


def folders_for(origin: Origin) -> list[str]:
    """Where to look for a Python file that a config names. A stored config means its own copies."""
    folder = os.path.dirname(origin.file or "")
    is_stored = origin.file and has_stored_code(Path(folder))
    return [folder, os.path.join(folder, "sources"), ""] if is_stored else ["", folder]


def _users_class(place: str, name: str, origin: Origin) -> Any:
    found, file = modules.find(place, name, folders_for(origin))
    if found is None and file and "<locals>" in name:
        found = files.local_class(file, name)
    if found is None:
        raise ValueError(f"is not defined in {place}")
    return found
