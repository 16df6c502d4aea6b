"""Writes a config as TOML that reads back as the same config."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from easylaunch.config.merge import Resolved
from easylaunch.config.tree import Setting, settings
from easylaunch.config.values import OBJECT, plain


def toml_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, dict):
        pairs = ", ".join(f"{_key(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    # JSON's strings are TOML's, but for the delete character.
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
    """`file_name` says what to call the Python files that users' classes and objects come from."""
    lines: list[str] = []
    table: tuple[str, ...] = ()
    for setting in settings(resolved.config):
        if setting.key[0] in without:
            continue
        if setting.key[:-1] != table:
            table = setting.key[:-1]
            lines += ["", f"[{'.'.join(map(_key, table))}]"]
        value, history = setting.plain, resolved.history.get(setting.key)
        if setting.picks_class and ".py:" in value:
            file, name = value.rsplit(":", 1)
            value = f"{file_name(file)}:{name}"
        elif isinstance(value, dict) and OBJECT in value:
            if not history:
                continue  # A default, which the class has.
            value |= {"recipe": file_name(file)} if (file := history[-1].source.file or "") else {}
        line = f"{_key(setting.key[-1])} = {toml_value(value)}"
        line = f"# {line}" if setting.value is None and setting.default is None else line
        lines.append(f"{line:<44}  # {_explanation(setting, resolved)}" if explain else line)
    return "\n".join(lines).strip() + "\n"


def _explanation(setting: Setting, resolved: Resolved[Any]) -> str:
    history = resolved.history.get(setting.key, [])
    hint = Any if setting.picks_class else setting.hint
    earlier = [f"{toml_value(plain(value, hint))} ({source})" for value, source in history]
    if history and (history[-1].value is not None or setting.value is None):
        origin = str(history[-1].source)
        earlier.pop()
        if setting.default is not None and OBJECT not in (default := toml_value(plain(setting.default, hint))):
            earlier.insert(0, f"{default} (default)")
    else:
        origin = "derived" if setting.default is None and setting.value is not None else "default"
    return " ".join((origin + (f"; overrides {', '.join(reversed(earlier))}" if earlier else "")).splitlines())
