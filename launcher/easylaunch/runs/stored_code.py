"""Finds the Python code that loading a stored config would run, without running any of it."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from easylaunch.config import modules
from easylaunch.config.functions import FUNCTION_KEYS, is_task_file, names_function
from easylaunch.config.layers import Entry, Key
from easylaunch.config.units import shown_path
from easylaunch.config.values import OBJECT
from easylaunch.errors import DataError, RunError
from easylaunch.runs import trust
from easylaunch.runs.folder import SOURCES

TRUST_ADVICE = "If you trust its author, add --trust-code; in Python, trust_code=True."


class Reference(NamedTuple):
    """A place where a stored config names code."""

    key: Key
    place: str
    """A file or a module."""
    class_name: str | None = None
    """The name of the class or function, or None for a recipe or a task's file."""


def _names_class(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def code_references(entry: Entry, key: Key = ()) -> Iterator[Reference]:
    """The classes, functions and task files that keys name, and the recipes that hold Python objects."""
    table = entry.table or {}
    if OBJECT in table and "recipe" in table:
        yield Reference(key, str(table["recipe"].value))
    for name, inner in table.items():
        values = inner.value if isinstance(inner.value, list) else [inner.value]
        if name == "tasks":
            yield from (Reference((*key, name), file) for file in filter(is_task_file, values))
        if name == "type" or name in FUNCTION_KEYS:
            names = filter(_names_class if name == "type" else names_function, values)
            yield from (Reference((*key, name), *value.rsplit(":", 1)) for value in names)
        yield from code_references(inner, (*key, name))


class StoredCode:
    """The code that `references` point to. They come from the config in `folder`, which is a run's or a job's."""

    def __init__(self, folder: Path, references: Iterable[Reference]) -> None:
        self._folder = folder
        self._sources = folder / SOURCES
        self._files: list[Path] = []
        """The referenced files that are in sources/."""
        self._installed: list[str] = []
        """Code that is trusted by its name: installed classes, and task files by their absolute path."""
        self._elsewhere: list[str] = []
        """Code outside sources/. A hash cannot vouch for it, since it could import any file next to it."""
        for _, place, class_name in references:
            if is_task_file(place) and os.path.isabs(place):
                self._installed.append(place)
            elif class_name is None or place.endswith(".py"):
                self._add_file(place)
            else:
                self._add_module(place, class_name)

    @property
    def _roots(self) -> tuple[Path, ...]:
        """The folders that `config.kinds` searches for code, in the same order."""
        return self._folder, self._sources, Path.cwd()

    def _add_file(self, name: str) -> None:
        found = next(filter(os.path.isfile, (root / name for root in self._roots)), None)
        is_plain = name.endswith(".py") and not name.startswith("~") and ".." not in Path(name).parts
        if found and is_plain and found.is_relative_to(self._sources):
            self._files.append(found)
        else:
            self._elsewhere.append(shown_path(str(found or name)))

    def _add_module(self, name: str, class_name: str) -> None:
        top, stem = name.split(".")[0], name.replace(".", os.sep)
        roots = (root for root in self._roots if any(os.path.exists(root / (top + end)) for end in (".py", "")))
        if (root := next(roots, None)) is None:
            self._installed.append(f"{name}:{class_name}")
        elif root == self._sources and top.isidentifier():
            self._files.append(root / f"{stem}.py" if (root / f"{stem}.py").is_file() else root / stem / "__init__.py")
        else:
            self._elsewhere.append(shown_path(str(root / top)))

    def names(self) -> list[str]:
        """The files that run, and the installed classes."""
        return list(dict.fromkeys([*map(shown_path, self.files()), *self._elsewhere, *self._installed]))

    def files(self) -> list[str]:
        """The files in sources/ that run, with the neighbours that they import."""
        files = []
        for file in self._files:
            files.append(str(file))
            # A file that cannot be parsed is reported when it runs.
            with contextlib.suppress(SyntaxError, ValueError, OSError, DataError):
                for root in (file.parent, self._sources):
                    files += modules.neighbours(str(file), str(root))
        return list(dict.fromkeys(files))

    def _importable(self) -> Iterator[tuple[str, bytes | None]]:
        """Yields (name, content) for all code that could run, since one file in sources/ can import any other.

        The content is None if the code is unreadable, or cannot be verified by a hash.
        """
        yield from ((name, None) for name in self._elsewhere)
        yield from ((name, name.encode()) for name in self._installed)
        if not self._files:
            return
        unlisted: list[OSError] = []
        for parent, folders, files in os.walk(self._sources, onerror=unlisted.append):
            links = [path for name in folders if (path := Path(parent, name)).is_symlink()]
            for path in [*links, *(Path(parent, name) for name in sorted(files) if name.lower().endswith(".py"))]:
                is_readable = path.is_file() and os.access(path, os.R_OK)
                yield shown_path(str(path)), path.read_bytes() if is_readable else None
        yield from ((shown_path(error.filename), None) for error in unlisted)

    def trust(self) -> None:
        trust.remember(code for _, code in self._importable() if code is not None)

    def require_trust(self, granted: bool = False, advice: str = TRUST_ADVICE) -> None:
        if granted:
            self.trust()
        elif unknown := [name for name, code in self._importable() if code is None or not trust.is_trusted(code)]:
            fault = f"{shown_path(str(self._folder))} needs Python code that you have not run before"
            raise RunError(f"{fault}: {', '.join(dict.fromkeys(unknown))}. {advice}")
