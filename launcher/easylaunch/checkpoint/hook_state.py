"""Splits hooks' state into JSON and arrays, and joins it again. Nothing is pickled."""

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from easylaunch.errors import TrainingError


def split(value: Any, arrays: dict[str, Any], where: str = "hooks") -> Any:
    """Returns a JSON form of `value`, and adds its arrays to `arrays`. Later changes to `value` affect neither."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": split(jax.random.key_data(value), arrays, where)}
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind not in "OUSMm":
        name = str(len(arrays))
        on_host = not isinstance(value, jax.Array)
        arrays[name] = np.array(value) if on_host else value
        kind = "scalar" if isinstance(value, np.generic) else "numpy" if on_host else "jax"
        return {"array": name, "kind": kind, "shape": list(value.shape), "dtype": value.dtype.name}
    if type(value) is dict:
        return {
            "dict": [[split(key, arrays, where), split(item, arrays, f"{where}.{key}")] for key, item in value.items()]
        }
    if type(value) in (list, tuple):
        return {type(value).__name__: [split(item, arrays, where) for item in value]}
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)) is not None:  # As in Optax's states.
        items = {name: split(item, arrays, f"{where}.{name}") for name, item in zip(fields, value, strict=True)}
        return {"named_tuple": [type(value).__module__, type(value).__qualname__], "fields": items}
    advice = "Keep numbers, text, arrays, and plain lists, tuples, named tuples and dicts of them."
    raise TrainingError(f"The state {where} is a {type(value).__name__}, which a checkpoint cannot hold. {advice}")


def faults(hooks: dict[str, Any]) -> dict[str, TrainingError]:
    """The error for each hook whose state cannot be saved, by hook name."""
    found = {}
    for name, state in hooks.items():
        try:
            split(state, {}, f"hooks.{name}")
        except TrainingError as error:
            found[name] = error
    return found


def join(stored: Any, array: Callable[[dict[str, Any], Any], Any], key: Any = None) -> Any:
    """The inverse of `split`. `array(description, key)` loads an array, given the dict key that it is stored under."""
    if not isinstance(stored, dict):
        return stored
    if "array" in stored:
        return array(stored, key)
    if "key" in stored:
        key_data = join(stored["key"], array)
        return jax.random.wrap_key_data(key_data) if isinstance(key_data, jax.Array) else key_data
    if "dict" in stored:
        return {join(name, array): join(item, array, name) for name, item in stored["dict"]}
    if "named_tuple" in stored:
        fields = {name: join(item, array) for name, item in stored["fields"].items()}
        module, class_name = stored["named_tuple"]
        return _named_tuple(module, class_name, tuple(fields))._make(fields.values())
    items = [join(item, array) for item in stored["list" if "list" in stored else "tuple"]]
    return items if "list" in stored else tuple(items)


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name.rpartition(".")[2], fields)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class, if its module is already imported, or else one with the same fields. A checkpoint imports nothing."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_same = isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields
    return found if is_same else _stand_in(name, fields)
