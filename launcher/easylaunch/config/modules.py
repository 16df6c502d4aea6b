"""Runs users' Python files, and names and finds the classes in them."""

import contextlib
import contextvars
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easylaunch.config import imports
from easylaunch.config.layers import Origin
from easylaunch.errors import ConfigError

loading: contextvars.ContextVar[str | None] = contextvars.ContextVar("loading", default=None)
"""The file that is being run for its settings or classes."""

_PREFIX = "easylaunch_recipe_"


@contextlib.contextmanager
def running(file: str) -> Iterator[None]:
    """Lets `file` import its neighbours, and turns its exceptions into errors that show its own line."""
    folder = os.path.dirname(file)
    token = loading.set(file)
    try:
        with imports.importing_from([folder]):
            yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.filename:
            where = error.filename
            line = error.lineno
            code = error.text
            reason = error.msg
        else:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename == file or os.path.dirname(frame.filename) == folder]
            where, line, code = (own[-1].filename, own[-1].lineno, own[-1].line) if own else (file, None, None)
            reason = str(error)
        shown = f"\n    {code.strip()}" if code else ""
        raise ConfigError(f"{Origin(where, line)}: {type(error).__name__}: {reason}{shown}") from error
    finally:
        loading.reset(token)


def read_source(file: str) -> str:
    try:
        return importlib.util.decode_source(Path(file).read_bytes())
    except (SyntaxError, UnicodeDecodeError) as error:
        raise ConfigError(f"{Origin(file)}: Python cannot decode it ({error}). Save the file as UTF-8.") from None


def run_file(file: str, *, again: bool = False) -> types.ModuleType:
    """Executes `file` as a module. The module is reused while the file's text is unchanged, unless `again`."""
    text = read_source(file)
    name = _PREFIX + hashlib.sha256(os.fsencode(file) + b"\0" + text.encode()).hexdigest()[:16]
    if name in sys.modules and not again:
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)  # dataclasses looks a class's module up there.
    module.__file__ = file
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        with running(file):
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def file_of(cls: Any) -> str | None:
    """The file of a class or function that may not be importable by name: a recipe, a script or a module beside one."""
    user_file = imports.user_file_of(cls)
    file = user_file.file if user_file else getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None or not os.path.isfile(file):
        return None
    installed = "." in cls.__module__ or any(part in file for part in ("site-packages", "dist-packages", "__init__"))
    return os.path.abspath(file) if cls.__module__.startswith(_PREFIX) or not installed else None


def class_name(cls: type) -> str:
    return f"{file_of(cls) or cls.__module__}:{cls.__qualname__}"


def find(place: str, name: str, folders: list[str]) -> tuple[Any, str | None]:
    """Looks up `name` in the module or .py file `place`. Returns the object or None, and the file's path if any."""
    file = None
    if place.endswith(".py"):
        candidates = (os.path.abspath(os.path.join(folder, os.path.expanduser(place))) for folder in folders)
        if (file := next(filter(os.path.isfile, candidates), None)) is None:
            raise ValueError(f"names the file {place}, which does not exist")
        found: Any = run_file(file)
    else:
        top = place.split(".")[0]
        there = (root for root in folders if any(os.path.exists(os.path.join(root, top + end)) for end in (".py", "")))
        with running(os.path.abspath(os.path.join(next(there, ""), f"{top}.py"))):
            try:
                found = importlib.import_module(place)
            except (ModuleNotFoundError, ValueError, TypeError) as error:
                found = error
        if isinstance(found, Exception):
            raise ValueError(f"cannot be imported: {found}")
    for part in name.split("."):
        found = getattr(found, part, None)
    return found, file


def neighbours(file: str, folder: str) -> list[str]:
    """Lists `file`, its packages' __init__.py files, and the files under `folder` that these import, recursively."""
    import ast

    packages = [str(parent / "__init__.py") for parent in Path(file).parents if Path(folder) in parent.parents]
    found = list(dict.fromkeys([file, *filter(os.path.isfile, packages)]))
    for current in found:
        for node in ast.walk(ast.parse(read_source(current))):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level = getattr(node, "level", 0)
            module = getattr(node, "module", None)
            base = os.path.normpath(os.path.join(current, *[".."] * level)) if level else folder
            for alias in node.names:
                parts = f"{module or ''}.{alias.name}".strip(".").split(".")
                stems = [os.path.join(base, *parts[:length]) for length in range(1, len(parts) + 1)]
                paths = [path for stem in stems for path in (f"{stem}.py", os.path.join(stem, "__init__.py"))]
                found += [path for path in paths if os.path.isfile(path) and path not in found]
    return found
