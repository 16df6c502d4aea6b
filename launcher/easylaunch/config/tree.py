"""Walks a merged config: its sections, and each setting with its default and role."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from easylaunch.config.fields import Kinds, Role, Settings, fields_of, is_component, marker, named_sections
from easylaunch.config.functions import NamedFunction, takes_functions
from easylaunch.config.kinds import kind_name
from easylaunch.config.layers import Key
from easylaunch.config.values import plain


class Setting(NamedTuple):
    key: Key
    value: Any
    default: Any
    derived: Any
    """The default that is derived from other keys, if any."""
    hint: Any
    role: Role
    owner: type

    @property
    def plain(self) -> Any:
        return plain(self.value, self.hint)

    @property
    def at_default(self) -> bool:
        default = self.derived if self.default is None else self.default
        return bool(self.plain == plain(default, self.hint))

    @property
    def picks_class(self) -> bool:
        return isinstance(self.hint, Kinds)

    @property
    def names_code(self) -> bool:
        return self.picks_class or takes_functions(self.hint)

    @property
    def functions(self) -> list[NamedFunction]:
        values = self.value if isinstance(self.value, tuple) else [self.value]
        return [one for one in values if isinstance(one, NamedFunction)]


PATH_KEYS = ("run_dir", "eval_path", "sets", "prompts", "tasks", "fork_from", "branch_from")
"""The keys that may hold paths, besides those whose role is LOCATION."""


def dotted(key: Iterable[Any]) -> str:
    return ".".join(map(str, key))


def children(section: Any) -> list[tuple[Key, Any]]:
    found: list[tuple[Key, Any]] = []
    for name, declared in fields_of(type(section)).items():
        value = getattr(section, name)
        if named_sections(declared.hint):
            found += [((name, member), child) for member, child in value.items()]
        elif is_component(value):
            found.append(((name,), value))
    return found


def settings(
    section: Any, key: Key = (), role: Role = Role.FIXED, derived: dict[str, Any] | None = None
) -> Iterator[Setting]:
    """Yields every setting: a section's `type` and own keys first, then those of its nested sections."""
    owner = type(section)
    declared = fields_of(type(section))
    own = section.derived() if isinstance(section, Settings) else {}
    derived = {**{dotted((*key, name)): value for name, value in own.items()}, **(derived or {})}
    for name, field in declared.items():
        value = getattr(section, name)
        if not named_sections(field.hint) and not is_component(value):
            derived_default = derived.get(dotted((*key, name)))
            yield Setting(
                (*key, name), value, field.default, derived_default, field.hint, marker(field.hint, Role) or role, owner
            )
    for path, child in children(section):
        hint = declared[path[0]].hint
        child_role = marker(hint, Role) or role
        if kinds := marker(named_sections(hint) or hint, Kinds):
            default = None if named_sections(hint) else next(iter(kinds.built_in), None)
            chosen = kind_name(type(child), kinds)
            yield Setting(
                (*key, *path, "type"), chosen, default, None, kinds, kinds.type_role or child_role, type(child)
            )
        yield from settings(child, (*key, *path), child_role, derived)


def derive(section: Any) -> Any:
    """Fills in the defaults that depend on other keys. They still count as not set."""
    for name, child in children(section):
        section = with_value(section, name, derive(child))
    if isinstance(section, Settings):
        for path, value in section.derived().items():
            key = tuple(path.split("."))
            if lookup(section, key) is None:
                section = with_value(section, key, value)
    return section


def lookup(section: Any, key: Key) -> Any:
    for name in key:
        section = section[name] if isinstance(section, dict) else getattr(section, name)
    return section


def with_value(section: Any, key: Key, value: Any) -> Any:
    """A copy with one value changed, and the record of what was set left as it is."""
    if not key:
        return value
    changed = copy.copy(section)
    child = with_value(lookup(section, key[:1]), key[1:], value)
    if isinstance(changed, dict):
        changed[key[0]] = child
    else:
        object.__setattr__(changed, key[0], child)
    return changed
