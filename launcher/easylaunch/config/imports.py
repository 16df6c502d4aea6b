"""Lets a user's file import the modules next to it, although `sys.modules` is shared by the whole process."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

EXPORTED_CODE = "easylaunch-parts"
"""The folder of an export that has the code of the model's own parts."""


class UserFile(NamedTuple):
    """One of the user's own Python files."""

    file: str
    root: str
    """The folder that its imports start from."""


_neighbours: dict[str, tuple[UserFile, bytes | None]] = {}
"""The modules that were imported from a user's folder, with the content that they had."""
_class_files: weakref.WeakKeyDictionary[type, UserFile] = weakref.WeakKeyDictionary()
"""The file of each class in those modules. A class may outlive its module's entry in `sys.modules`."""


def _content(file: str) -> bytes | None:
    return Path(file).read_bytes() if os.path.isfile(file) else None


def _user_file(name: str, roots: Sequence[str]) -> UserFile | None:
    file = vars(sys.modules.get(name) or sys).get("__file__")
    stem = name.replace(".", os.sep)
    places = (
        root for root in roots for end in (".py", f"{os.sep}__init__.py") if file == os.path.join(root, stem + end)
    )
    return next((UserFile(str(file), root) for root in places), None)


def _forget_stale(roots: Sequence[str]) -> None:
    """Unloads all of a folder's modules if one was edited, or if one of `roots` has another module of that name."""
    stale = set()
    for name, (user_file, content) in _neighbours.items():
        rivals = (os.path.join(root, name.split(".")[0] + end) for root in roots for end in (".py", ""))
        if _content(user_file.file) != content or (user_file.root not in roots and any(map(os.path.exists, rivals))):
            stale.add(user_file.root)
    for name in [name for name, (user_file, _) in _neighbours.items() if user_file.root in stale]:
        del _neighbours[name]
        for one in (name, name.split(".")[0]):  # A top-level folder with no __init__.py is not in `_neighbours`.
            sys.modules.pop(one, None)
    importlib.invalidate_caches()


def is_run_folder(folder: Path) -> bool:
    """Whether `folder` belongs to a run or to a submitted job."""
    return any(os.path.exists(folder / name) for name in ("run.json", "job.json"))


def has_stored_code(folder: Path) -> bool:
    """Whether a config in `folder` means the copies in its sources/, as a run's, a job's or an export's does."""
    return is_run_folder(folder) or folder.name == EXPORTED_CODE


class _SourceLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _stored_finder(path: str) -> importlib.machinery.FileFinder:
    """From a run's sources/ only .py files are imported. Bytecode there could differ from the trusted text."""
    folders = Path(path), *Path(path).parents
    if not any(folder.name == "sources" and has_stored_code(folder.parent) for folder in folders):
        raise ImportError("It is left to the next hook.")
    return importlib.machinery.FileFinder(path, (_SourceLoader, [".py"]))


@contextlib.contextmanager
def importing_from(roots: Sequence[str], first: bool = True) -> Iterator[None]:
    """Puts `roots` on `sys.path` for the block. With `first` they precede installed packages, as for a script."""
    _forget_stale(roots)
    before = set(sys.modules)
    added = [root for root in roots if first or root not in sys.path]
    at = 0 if first else len(sys.path)
    sys.path[at:at] = added
    sys.path_hooks.insert(0, _stored_finder)
    try:
        yield
    finally:
        sys.path_hooks.remove(_stored_finder)
        for root in added:
            sys.path.remove(root)
        for name in set(sys.modules) - before:
            if user_file := _user_file(name, roots):
                _neighbours[name] = user_file, _content(user_file.file)
                classes = (one for one in vars(sys.modules[name]).values() if isinstance(one, type))
                _class_files.update({cls: user_file for cls in classes if cls.__module__ == name})


def user_file_of(cls: Any) -> UserFile | None:
    """Where `cls` is from, if its module is next to a recipe or the running script, or in the working directory."""
    return _class_files.get(cls) or user_file_of_module(cls.__module__)


def user_file_of_module(name: str) -> UserFile | None:
    if name in _neighbours:
        return _neighbours[name][0]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return _user_file(name, [os.getcwd(), *([os.path.dirname(os.path.abspath(script))] if script else [])])
