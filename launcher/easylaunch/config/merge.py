"""Merges layers into a dataclass, checking every layer and collecting all the errors."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from easylaunch.config import files
from easylaunch.config.fields import (
    Field,
    Kinds,
    Settings,
    alternatives,
    fields_of,
    is_component,
    marker,
    named_sections,
    rivals,
    section_class,
)
from easylaunch.config.functions import find_functions, takes_functions
from easylaunch.config.kinds import find_kind, folders_for, kind_name
from easylaunch.config.layers import Blank, Entry, Key, Origin, from_object
from easylaunch.config.spelling import Hints
from easylaunch.config.tree import children, derive, dotted
from easylaunch.config.values import OBJECT, FlagValues, coerce, is_switch
from easylaunch.credentials import redacted
from easylaunch.errors import ConfigError

T = TypeVar("T")

_BROKEN: Any = object()


class Given(NamedTuple):
    value: Any
    source: Origin


class _Misplaced(NamedTuple):
    """An unknown key, or a value in place of a section. Its advice is worded once every section's type is known."""

    key: Key
    entry: Entry
    is_section: bool = False


@dataclass
class Resolved(Generic[T]):
    config: T
    history: dict[Key, list[Given]] = field(default_factory=dict)
    """Each value that a layer gave a key, lowest first."""
    notices: list[str] = field(default_factory=list)
    recipes: list[str] = field(default_factory=list)
    """The Python files among the layers."""
    lists_derived: bool = True
    """Whether it is known which values are derived, so that the config's TOML can list them."""
    superseded: dict[Key, Any] = field(default_factory=dict)
    """Values of a layer that were taken to be derived, and have been derived again."""


def merge(cls: type[T], layers: list[Entry], complete: Callable[[Resolved[T]], None] | None = None) -> Resolved[T]:
    """Merges `layers`, lowest first, into a checked `cls`.

    `complete` may fill in values from outside the layers. It is called only if every value in the layers is valid.
    """
    merger = _Merger(cls)
    recipes = [file for layer in layers if (file := layer.source.file) and file.lower().endswith(".py")]
    resolved = Resolved(merger.section(cls, layers, ()), merger.history, merger.notices, recipes)
    if complete and not merger.problems:
        complete(resolved)
    resolved.config = derive(resolved.config)
    merger.check(resolved.config, ())
    if merger.problems:
        raise ConfigError(*dict.fromkeys(merger.messages()))
    return resolved


def _is_none(entry: Entry) -> bool:
    value = entry.value[0] if isinstance(entry.value, FlagValues) and len(entry.value) == 1 else entry.value
    return (value is None and entry.instance is None) or (isinstance(value, str) and value.lower() == "none")


def _subject(key: Key, entry: Entry) -> str:
    """How a message about a value begins: its place, its key and the value."""
    value = entry.value if entry.instance is None else type(entry.instance)
    shown = " ".join(value) if isinstance(value, FlagValues) else getattr(value, "__name__", None) or repr(entry.bare())
    if not shown or isinstance(value, Blank):
        return f"{entry.source}: {dotted(key)}"
    shown = redacted(shown)
    return f"{entry.source}: {dotted(key)} = {shown if len(shown) < 80 else shown[:77] + '...'}"


class _Merger:
    def __init__(self, root: type) -> None:
        self.root = root
        all_kinds = (marker(declared.hint, Kinds) for declared in fields_of(root).values())
        self.takes_code = any(kinds and kinds.built_in for kinds in all_kinds)
        """Whether values may name Python objects. False for a model's or adapter's config, which may be untrusted."""
        self.history: dict[Key, list[Given]] = {}
        self.notices: list[str] = []
        self.problems: list[str | _Misplaced] = []
        self.faulty: set[Key] = set()
        self.chosen: dict[Key, type | None] = {}

    def messages(self) -> Iterator[str]:
        hints = Hints(self.root, self.chosen)
        for problem in self.problems:
            if isinstance(problem, str):
                yield problem
                continue
            key = tuple(map(str, problem.key))
            entry = problem.entry
            if problem.is_section:
                advice = hints.for_synonym(key) if len(key) == 1 else None
                advice = advice or f"Set its keys, as in {dotted(key)}.KEY."
                yield f"{_subject(key, entry)} is one value, but this is a section. {advice}"
            else:
                below = tuple(map(str, next(entry.leaves())[0]))
                yield f"{entry.source}: unknown key {dotted(key)}. {hints.for_unknown(key, below)}"

    def fault(self, key: Key, entry: Entry, reason: str) -> Any:
        self.problems.append(f"{_subject(key, entry)} {reason}.")
        self.faulty.add(key[:-1])
        return _BROKEN

    def value(self, hint: Any, entries: list[Entry], key: Key) -> Any:
        if member := named_sections(hint):
            return self.named(member, entries, key)
        if marker(hint, Kinds) or section_class(hint):
            return self.section(hint, entries, key)
        value = _BROKEN
        for entry in entries:
            try:
                if isinstance(entry.value, Blank):
                    clearing = ", write null to clear it" if type(None) in alternatives(hint) else ""
                    raise ValueError(f"has no value. Give one{clearing}, or remove the line")
                is_object = self.takes_code and bool(entry.table and OBJECT in entry.table)
                is_recovered = is_object and entry is entries[-1]
                if is_recovered:
                    entry = _recover(entry, key)
                if is_object and not (is_recovered and takes_functions(hint)):
                    value = entry.bare()
                elif takes_functions(hint):
                    value = find_functions(entry.bare(), hint, entry.source)
                else:
                    value = coerce(entry.bare(), hint)
                self.history.setdefault(key, []).append(Given(value, entry.source))
            except ValueError as error:
                self.fault(key, entry, str(error))
        return value

    def tables(self, entries: list[Entry], key: Key, optional: bool) -> list[Entry] | None:
        """The section's tables from the layers above the last "none". None if "none" is the final value."""
        kept: list[Entry] | None = []
        for entry in entries:
            if entry.table is not None:
                kept = [*(kept or []), entry]
            elif optional and _is_none(entry):
                kept = None
            elif optional and entry.value == FlagValues():  # A bare flag switches the section on.
                kept = kept or []
            else:
                self.problems.append(_Misplaced(key, entry, is_section=True))
                self.faulty.add(key[:-1])
        return kept

    def named(self, hint: Any, entries: list[Entry], key: Key) -> dict[str, Any]:
        members: dict[str, list[Entry]] = {}
        for table in self.tables(entries, key, optional=True) or []:
            for name, entry in table.value.items():
                same = (known for known in members if known.replace("-", "_") == str(name).replace("-", "_"))
                members.setdefault(next(same, str(name)), []).append(entry)
        merged = {name: self.section(hint, found, (*key, name), named=True) for name, found in members.items()}
        return {name: member for name, member in merged.items() if member is not None and member is not _BROKEN}

    def section(self, hint: Any, entries: list[Entry], key: Key, named: bool = False) -> Any:
        tables = self.tables(entries, key, named or type(None) in alternatives(hint))
        if tables is None:
            return None
        kinds = marker(hint, Kinds)
        self.chosen[key] = None
        chosen = [self.kind(table, kinds, key) if kinds else None for table in tables]
        if _BROKEN in chosen:
            return _BROKEN
        first = next(filter(None, chosen), None)
        default = None
        if kinds is None:
            default = section_class(hint)
        elif not named:
            default = next(iter(kinds.built_in.values()), None)
        if (cls := default or first) is None:
            assert kinds is not None
            where = f"{entries[-1].source}: {dotted(key)}"
            self.problems.append(f"{where} needs a `type`: {kinds.described}.")
            return _BROKEN
        found: dict[str, list[Entry]] = {}
        for index, (table, kind) in enumerate(zip(tables, chosen, strict=True)):
            if kind is not None and kinds is not None:
                self.drop_foreign(found, cls, kind, key, kind_name(kind, kinds))
                cls = kind
            # Until a layer picks a type, keys may be meant for the type that one will pick.
            ahead = fields_of(first) if first and not any(chosen[: index + 1]) else {}
            self.collect(table, {**fields_of(cls), **ahead}, found, key, typed=kinds is not None)
        self.chosen[key] = cls
        return self.build(cls, found, key)

    def kind(self, table: Entry, kinds: Kinds, key: Key) -> type | None:
        entry = table.value.get("type") if table.instance is None else Entry(type(table.instance), table.source)
        if entry is None:
            return None
        try:
            cls = find_kind(entry.value, kinds, entry.source)
        except ValueError as error:
            return self.fault((*key, "type"), entry, str(error))
        self.history.setdefault((*key, "type"), []).append(Given(kind_name(cls, kinds), entry.source))
        return cls

    def drop_foreign(self, found: dict[str, list[Entry]], old: type, new: type, key: Key, name: str) -> None:
        for dropped in [one for one in found if one not in fields_of(new)]:
            entries = found.pop(dropped)
            self.value(fields_of(old)[dropped].hint, entries, (*key, dropped))
            self.history.pop((*key, dropped), None)
            self.notices.append(f"{dotted((*key, dropped))} ({entries[-1].source}) is dropped: {name} has no such key.")

    def collect(
        self, table: Entry, declared: dict[str, Field], found: dict[str, list[Entry]], key: Key, typed: bool
    ) -> None:
        """Adds one layer's entries to those found so far."""
        set_in_layer: set[str] = set()
        for written, entry in table.value.items():
            name, entry = _read_flag(written, entry, declared) if entry.source.flag else (written, entry)
            if name not in declared:
                if not (typed and name == "type"):
                    self.problems.append(_Misplaced((*key, name), entry))
                continue
            if not _is_none(entry):
                for rival in rivals(declared, name):
                    if rival in set_in_layer:
                        reason = f"cannot be set together with {dotted((*key, rival))}. Keep one"
                        self.fault((*key, name), entry, reason)
                    elif rival in found and declared[rival].default is None:
                        found[rival].append(Entry(None, entry.source))
                    else:
                        found.pop(rival, None)
                set_in_layer.add(name)
            found.setdefault(name, []).append(entry)

    def build(self, cls: type, found: dict[str, list[Entry]], key: Key) -> Any:
        values = {}
        for name, declared in fields_of(cls).items():
            entries = found.get(name, [])
            if entries and is_component(declared.default) and not marker(declared.hint, Kinds):
                entries = [from_object(declared.default), *entries]
            if entries and (value := self.value(declared.hint, entries, (*key, name))) is not _BROKEN:
                values[name] = value
            elif entries:
                self.faulty.add(key)
            if name not in values and declared.default is dataclasses.MISSING:
                if not entries:
                    self.problems.append(f"{dotted((*key, name))} has no default. Set it.")
                return _BROKEN
        try:
            return cls(**values)
        except Exception as error:  # From the user's own __post_init__.
            self.problems.append(f"{dotted(key)}: {cls.__name__} refuses these values: {error}")
            return _BROKEN

    def check(self, section: Any, key: Key) -> None:
        """Records conflicts between settings, in each section whose own values are all valid."""
        for name, child in children(section):
            self.check(child, (*key, *name))
        if isinstance(section, Settings) and not any(faulty[: len(key)] == key for faulty in self.faulty):
            for problem in section.problems():
                history = self.history.get((*key, *problem.split()[0].split(".")))
                self.problems.append((f"{history[-1].source}: " if history else "") + dotted((*key, problem)))


def _read_flag(written: str, entry: Entry, declared: dict[str, Field]) -> tuple[str, Entry]:
    name = written.replace("-", "_")
    switch = name.removeprefix("no_")
    if name not in declared and switch in declared and is_switch(declared[switch].hint) and entry.value == FlagValues():
        return switch, Entry(FlagValues(["false"]), entry.source)
    return name, entry


def _recover(entry: Entry, key: Key) -> Entry:
    """Rebuilds a Python object that a saved config could only name, by running the recipe that made it."""
    recipe = entry.value["recipe"].value if "recipe" in entry.value else ""
    file = next(filter(os.path.isfile, (os.path.join(folder, recipe) for folder in folders_for(entry.source))), None)
    found = files.read_one(os.path.abspath(file)) if file else None
    for name in key:
        found = (found.table or {}).get(name) if found else None
    if found is None:
        raise ValueError("stands for a Python object. Set the key again, or call easylaunch.train as before")
    return found
