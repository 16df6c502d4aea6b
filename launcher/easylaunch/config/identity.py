"""Hashes and compares configs, to tell whether two are the same run."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from easylaunch.config.fields import Role, fields_of, is_component, marker, named_sections
from easylaunch.config.functions import names_function
from easylaunch.config.layers import Key
from easylaunch.config.render import toml_value
from easylaunch.config.tree import Setting, dotted, settings
from easylaunch.config.values import OBJECT, plain
from easylaunch.credentials import without_secrets


class Change(NamedTuple):
    key: str
    old: Any
    new: Any
    role: Role

    def __str__(self) -> str:
        return f"{self.key}: {toml_value(self.old)} → {toml_value(self.new)}"


def comparable(value: Any, setting: Setting) -> Any:
    """Strips a value of `setting` of what may change within a run: where its code lies, and a URL's password."""
    return without_secrets(_without_place(value, setting))


def _without_place(value: Any, setting: Setting) -> Any:
    if setting.names_code and isinstance(value, list):
        return [_without_place(item, setting) for item in value]
    if setting.names_code and names_function(value):
        place, name = value.rsplit(":", 1)
        # Functions in different files often share a name, such as `reward`.
        module = os.path.basename(place.removesuffix(".py").removesuffix("/__init__")).rpartition(".")[2]
        return name if setting.picks_class else f"{module}:{name}"
    return {OBJECT: value[OBJECT]} if isinstance(value, dict) and OBJECT in value else value


def digest(config: Any, also: Collection[Key] = (), with_secrets: bool = False) -> str:
    """A short hash of the settings that define a run's result.

    Values at their defaults are left out, so a release that adds keys gives the same hash. The keys in `also` count
    even at their defaults.
    """
    normalized = _without_place if with_secrets else comparable
    defining = {
        dotted(setting.key): normalized(setting.plain, setting)
        for setting in settings(config)
        if setting.role is not Role.EXECUTION and (not setting.at_default or setting.key in also)
    }
    return hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()[:8]


def changes(saved: dict[str, Any], config: Any) -> list[Change]:
    """Lists how `config` differs from a saved config, which is compared as plain TOML so that none of its code runs."""
    found: list[Change] = []
    retyped: list[Key] = []
    for setting in settings(config):
        if any(setting.key[: len(section)] == section for section in retyped):
            continue
        old, new = (comparable(value, setting) for value in (_saved(saved, setting), setting.plain))
        if old != new:
            found.append(Change(dotted(setting.key), old, new, setting.role))
            if setting.picks_class:
                retyped.append(setting.key[:-1])
    return found + list(_removed_members(saved, config))


def _removed_members(saved: Any, section: Any, key: Key = (), role: Role = Role.FIXED) -> Iterator[Change]:
    """Yields a change for each named section that only the saved config has, such as a hook or a source."""
    for name, field in fields_of(type(section)).items():
        value, stored = getattr(section, name), saved.get(name)
        own_role = marker(field.hint, Role) or role
        if not isinstance(stored, dict):
            continue
        if named_sections(field.hint):
            for member in [member for member in stored if member not in value]:
                first_key, old = next(iter(stored[member].items()))
                yield Change(dotted((*key, name, member, first_key)), old, "none", own_role)
        elif is_component(value):
            yield from _removed_members(stored, value, (*key, name), own_role)


def _saved(saved: Any, setting: Setting) -> Any:
    if len(setting.key) > 1:  # A release may add a whole section.
        saved = {setting.key[0]: {}} | saved
    for name in setting.key[:-1]:
        if not isinstance(saved := saved.get(name), dict):
            return "none"
    return saved.get(setting.key[-1], plain(setting.default, Any if setting.picks_class else setting.hint))
