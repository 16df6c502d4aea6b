"""Writes a config as TOML that reads back as the same config."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from easylaunch.config.fields import OneOf, fields_of, marker, rivals
from easylaunch.config.functions import names_function
from easylaunch.config.layers import DERIVED
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import Setting, dotted, lookup, settings
from easylaunch.config.values import OBJECT, plain
from easylaunch.credentials import redacted, without_secrets


def toml_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, dict):
        pairs = ", ".join(f"{_key(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    value = without_secrets(value)
    # A JSON string is valid TOML, except that TOML needs the delete character escaped.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)


def to_toml(
    resolved: Resolved[Any],
    *,
    explain: bool = False,
    without: Iterable[str] = (),
    file_name: Callable[[str], str] = str,
) -> str:
    """Renders a config as TOML. `file_name` maps the path of each user's Python file to the name to write for it."""
    lines: list[str] = []
    table: tuple[str, ...] = ()
    derived: dict[str, Any] = {}
    for setting in settings(resolved.config):
        if setting.key[0] in without:
            continue
        if setting.key[:-1] != table:
            table = setting.key[:-1]
            lines += ["", f"[{'.'.join(map(_key, table))}]"]
        value = setting.plain
        history = resolved.history.get(setting.key)
        if isinstance(value, dict) and OBJECT in value:
            if not history:
                continue  # The object is the class's own default.
            if recipe := history[-1].source.file:
                value["recipe"] = file_name(recipe)
        elif setting.names_code:
            value = _with_file_names(value, file_name)
        if _is_derived(setting, resolved):
            derived[dotted(setting.key)] = value
        line = f"{_key(setting.key[-1])} = {toml_value(value)}"
        if setting.key[0] == "submit":  # Its commands may hold URLs.
            line = redacted(line)
        if (setting.value is None and setting.default is None) or _is_displaced(setting, resolved):
            line = f"# {line}"
        lines.append(f"{line:<44}  # {_explanation(setting, resolved)}" if explain else line)
    if resolved.lists_derived:
        about = "# Nobody set these keys. Unless you edit them below, they follow their inputs when this is a --config."
        lines = [about, DERIVED + toml_value(derived), "", *lines]
    return "\n".join(lines).strip() + "\n"


def _with_file_names(value: Any, file_name: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_with_file_names(item, file_name) for item in value]
    file, _, name = value.rpartition(":")
    return f"{file_name(file)}:{name}" if file.endswith(".py") and names_function(value) else value


def _is_displaced(setting: Setting, resolved: Resolved[Any]) -> bool:
    """Whether the setting only has its default, while one that excludes it is set."""
    if not marker(setting.hint, OneOf) or setting.default is None or not setting.at_default:
        return False
    others = rivals(fields_of(setting.owner), setting.key[-1])
    return any(lookup(resolved.config, (*setting.key[:-1], other)) is not None for other in others)


def _is_derived(setting: Setting, resolved: Resolved[Any]) -> bool:
    if (history := resolved.history.get(setting.key)) and history[-1].value is not None:
        return bool(history[-1].source.is_derived)
    # A `OneOf` key need not be listed as derived: setting another key of its group clears it.
    is_filled = setting.default is None and setting.derived is not None
    return is_filled and not marker(setting.hint, OneOf)


def _explanation(setting: Setting, resolved: Resolved[Any]) -> str:
    history = resolved.history.get(setting.key, [])
    hint = Any if setting.picks_class else setting.hint
    earlier = [f"{toml_value(plain(value, hint))} ({origin})" for value, origin in history]
    if history and (history[-1].value is not None or setting.value is None):
        explanation = str(history[-1].source)
        earlier.pop()
        default = toml_value(plain(setting.default, hint))
        has_own_default = history[0].source.is_derived
        if setting.default is not None and OBJECT not in default and not has_own_default:
            earlier.insert(0, f"{default} (default)")
    else:
        explanation = "derived" if setting.default is None and setting.value is not None else "default"
    if earlier:
        explanation += f"; overrides {', '.join(reversed(earlier))}"
    return " ".join(explanation.splitlines())
