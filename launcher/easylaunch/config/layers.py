"""A layer is a tree of values that know where they came from. This makes one from TOML, Python or flags."""

import ast
import contextlib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from easylaunch.config.fields import given, is_component
from easylaunch.config.units import shown_path
from easylaunch.config.values import Words
from easylaunch.decoding import is_too_deep, too_deep
from easylaunch.errors import ConfigError

Key = tuple[str, ...]


@dataclass(frozen=True)
class Source:
    file: str | None = None
    line: int | None = None
    flag: str | None = None
    note: str | None = None
    """What implied the value, if nobody wrote it."""

    def __str__(self) -> str:
        if self.note:
            return shown_path(self.note)
        if self.file is None:
            return f"flag {self.flag}" if self.flag else "Python"
        return shown_path(self.file) + (f", line {self.line}" if self.line else "")


@dataclass(frozen=True)
class Entry:
    """A value, or a table of entries. The table of a dataclass instance keeps that as `instance`."""

    value: Any
    source: Source
    instance: Any = None

    @property
    def table(self) -> dict[str, "Entry"] | None:
        return self.value if isinstance(self.value, dict) else None

    def bare(self) -> Any:
        if self.instance is not None or self.table is None:
            return self.value if self.instance is None else self.instance
        if self.source.flag:  # The dots in `--mesh.rules.a.b` are part of the table's key.
            return {".".join(key): entry.value for key, entry in self.leaves()}
        return {name: entry.bare() for name, entry in self.table.items()}

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, "Entry"]]:
        if not self.table:
            yield key, self
        for name, entry in (self.table or {}).items():
            yield from entry.leaves((*key, name))


def from_object(value: Any, locate: Callable[[Key], Source] = lambda key: Source(), key: Key = ()) -> Entry:
    """From a dataclass, a dict or a ConfigDict, nested in any way."""
    if type(value).__module__.startswith("ml_collections"):
        value = value.to_dict() if hasattr(value, "to_dict") else value.get()
    instance = value if is_component(value) else None
    if instance is not None:
        value = {name: getattr(instance, name) for name in given(instance)}
    if isinstance(value, Mapping) and (type(value) is dict or type(value).__module__ != "datasets.dataset_dict"):
        value = {name: from_object(item, locate, (*key, name)) for name, item in value.items()}
    elif isinstance(value, dict):  # A DatasetDict is one value.
        return Entry(None, locate(key), value)
    return Entry(value, locate(key), instance)


def from_flags(flags: list[tuple[str, Words]]) -> Entry:
    root = Entry({}, Source(flag="--"))
    for flag, words in flags:
        *sections, name = flag.removeprefix("--").split(".")
        table = root.value
        for section in (section.replace("-", "_") if table is root.value else section for section in sections):
            if section not in table or table[section].table is None:
                table[section] = Entry({}, Source(flag=flag))
            table = table[section].value
        table.pop(name, None)  # A repeated flag moves to the end, behind other spellings of itself.
        table[name] = Entry(words, Source(flag=flag))
    return root


def from_toml(text: str, file: str) -> Entry:
    try:
        if is_too_deep(values := tomllib.loads(text)):
            raise RecursionError
    except RecursionError:
        raise ConfigError(str(too_deep(shown_path(file)))) from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r" \(at line (\d+), column \d+\)", str(error))
        line = int(place[1]) if place else text.rstrip().count("\n") + 1
        reason, written = str(error).split(" (at ")[0], text.split("\n")[line - 1].strip()
        advice = "Text needs straight quotes; numbers a decimal point; true and false lower case."
        raise ConfigError(f"{Source(file, line)}: not valid TOML ({reason}): {written}\n  {advice}") from None
    lines = _toml_lines(text)
    return from_object(values, lambda key: Source(file, lines.get(key)))


def _toml_lines(text: str) -> dict[Key, int]:
    """The line of each key. tomllib keeps none, so each statement is parsed again, under its table's header."""
    found: dict[Key, int] = {}
    header, statement, start = "", "", 1
    for number, line in enumerate(text.split("\n"), 1):
        start, statement = start if statement else number, f"{statement}{line}\n"
        is_header = statement.lstrip().startswith("[")
        with contextlib.suppress(tomllib.TOMLDecodeError):
            for key, _ in from_object(tomllib.loads(statement if is_header else header + statement)).leaves():
                for length in range(1, len(key) + 1):
                    found.setdefault(key[:length], start)
            header, statement = statement if is_header else header, ""
    return found


def from_python(value: Any, text: str, file: str) -> Entry:
    mentions = list(_mentions(ast.parse(text), ()))

    def locate(key: Key) -> Source:
        # The mention that spells out most of the key; of those, the last.
        fits = [(len(path), line) for path, line in mentions if key and key[-len(path) :] == path]
        return Source(file, max(fits)[1]) if fits else locate(key[:-1]) if key else Source(file)

    return from_object(value, locate)


def _mentions(node: ast.AST, path: Key) -> Iterator[tuple[Key, int]]:
    """Where keywords, dict keys and assignments name a key, each with the names around it."""
    named: list[tuple[Key, int, ast.AST]] = []
    if isinstance(node, ast.keyword) and node.arg:
        named = [((node.arg,), node.lineno, node.value)]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        named = [((str(key.value),), key.lineno, value) for key, value in pairs if isinstance(key, ast.Constant)]
    elif isinstance(node, ast.Assign):
        named = [(tuple(re.findall(r"\w+", ast.unparse(node.targets[0]))[1:]), node.lineno, node.value)]
    for names, line, value in named:
        if names:
            yield path + names, line
        yield from _mentions(value, path + names)
    if not named:
        for child in ast.iter_child_nodes(node):
            yield from _mentions(child, path)
