"""Settings that name a user's function, as file.py:function or module:function."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, get_origin

from easylaunch.config import modules
from easylaunch.config.fields import Convert, alternatives, marker, unwrap
from easylaunch.config.kinds import folders_for
from easylaunch.config.layers import Origin
from easylaunch.config.units import is_url


class Functions(Convert):
    """Marks a setting that holds a function, or a list of them. `parse` checks each text that names no function."""


def _refuse(text: Any) -> Any:
    raise ValueError("is not a function. Write file.py:function")


FUNCTION = Functions("function", _refuse)
FUNCTION_KEYS = ("transform", "rewards", "metrics")
"""The names of such settings, for finding code in a stored config without knowing its types."""


def names_function(text: Any) -> bool:
    """Whether `text` is PLACE:NAME. A URL is not, and neither is NAME=VALUE, whatever the value."""
    return isinstance(text, str) and ":" in text and not re.match(r"\w+=", text) and not is_url(text)


def is_task_file(task: Any) -> bool:
    """Whether an entry of eval.tasks is a file. Such a file is code, since it can name functions for lm-eval to run."""
    return isinstance(task, str) and task.endswith((".yaml", ".yml"))


class NamedFunction(str):
    """A function's name as a config file holds it, which can also be called."""

    function: Callable[..., Any]
    place: str
    """A file or a module."""
    __qualname__: str

    @classmethod
    def of(cls, function: Callable[..., Any], place: str, name: str) -> Self:
        named = cls(f"{place}:{name}")
        named.function, named.place, named.__qualname__ = function, place, name
        return named

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def takes_functions(hint: Any) -> bool:
    return marker(hint, Functions) is not None


def find_functions(value: Any, hint: Any, origin: Origin) -> Any:
    """The function or functions that `value` names. A ValueError's message is worded to follow the value."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if [str(item).lower() for item in items] == ["none"]:
        items = []
    found = tuple(_find(item, origin, marker(hint, Functions) or FUNCTION) for item in items)
    if any(get_origin(unwrap(option)[0]) is tuple for option in alternatives(hint)):
        return found
    if len(found) > 1:
        raise ValueError("is several values, but the key takes one")
    return found[0] if found else None


def _find(value: Any, origin: Origin, kind: Functions) -> Any:
    if isinstance(value, NamedFunction):
        return value
    if callable(value):
        return _named_if_possible(value)
    if not names_function(value):
        return kind.parse(value)
    place, name = value.rsplit(":", 1)
    found, file = modules.find(place, name, folders_for(origin))
    if not callable(found):
        raise ValueError(f"is not defined in {place}" if found is None else "is not a function")
    return NamedFunction.of(found, file or place, name)


def _named_if_possible(function: Callable[..., Any]) -> Any:
    """Wraps a module's top-level function as a `NamedFunction`. No other process could find a lambda or a closure."""
    name = getattr(function, "__name__", "")
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_top_level = getattr(module, name, None) is function
    if not is_top_level or not os.path.isfile(getattr(module, "__file__", None) or ""):
        return function
    return NamedFunction.of(function, modules.file_of(function) or function.__module__, name)


def code_digest(function: Callable[..., Any]) -> str:
    """Hashes a named function's file and the local modules that it imports, or else the function and what it uses."""
    if not isinstance(function, NamedFunction):
        from datasets.fingerprint import Hasher

        return str(Hasher.hash(function))
    is_file = function.place.endswith(".py")
    file = function.place if is_file else getattr(sys.modules[function.place], "__file__", "")
    files = modules.neighbours(file, os.path.dirname(file)) if file.endswith(".py") else []
    content = [function.rpartition(":")[2], *(Path(one).read_bytes() for one in files)]
    return hashlib.sha256(repr(content).encode()).hexdigest()
