"""Lets a user's file import its neighbours, although Python keeps one table of modules for the whole process."""

import contextlib
import importlib
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Origin(NamedTuple):
    file: str
    root: str
    """The folder that its imports start from."""


_neighbours: dict[str, tuple[Origin, bytes | None]] = {}
"""The modules that were imported from a user's folder, with the content that they had."""
_origins: weakref.WeakKeyDictionary[type, Origin] = weakref.WeakKeyDictionary()
"""Of their classes, which may outlive their place in the table."""


def _content(file: str) -> bytes | None:
    return Path(file).read_bytes() if os.path.isfile(file) else None


def _origin(name: str, roots: Sequence[str]) -> Origin | None:
    file, stem = vars(sys.modules.get(name) or sys).get("__file__"), name.replace(".", os.sep)
    places = (
        root for root in roots for end in (".py", f"{os.sep}__init__.py") if file == os.path.join(root, stem + end)
    )
    return next((Origin(str(file), root) for root in places), None)


def _forget_stale(roots: Sequence[str]) -> None:
    """A folder's modules go together, when one has been edited or one of `roots` has its own of that name."""
    stale = set()
    for name, (origin, content) in _neighbours.items():
        rivals = (os.path.join(root, name.split(".")[0] + end) for root in roots for end in (".py", ""))
        if _content(origin.file) != content or (origin.root not in roots and any(map(os.path.exists, rivals))):
            stale.add(origin.root)
    for name in [name for name, (origin, _) in _neighbours.items() if origin.root in stale]:
        del _neighbours[name]
        for one in (name, name.split(".")[0]):  # The top may be a folder with no __init__.py, which has no entry.
            sys.modules.pop(one, None)
    importlib.invalidate_caches()


@contextlib.contextmanager
def importing_from(roots: Sequence[str], first: bool = True) -> Iterator[None]:
    """`first`: ahead of the installed packages, as a script's own folder is."""
    _forget_stale(roots)
    before = set(sys.modules)
    added = [root for root in roots if first or root not in sys.path]
    at = 0 if first else len(sys.path)
    sys.path[at:at] = added
    try:
        yield
    finally:
        for root in added:
            sys.path.remove(root)
        for name in set(sys.modules) - before:
            if origin := _origin(name, roots):
                _neighbours[name] = origin, _content(origin.file)
                classes = (one for one in vars(sys.modules[name]).values() if isinstance(one, type))
                _origins.update({cls: origin for cls in classes if cls.__module__ == name})


def origin_of(cls: type) -> Origin | None:
    """For a class from a module beside a recipe, beside the running script or in the working directory."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    roots = [os.getcwd(), *([os.path.dirname(os.path.abspath(script))] if script else [])]
    return _origins.get(cls) or _origin(cls.__module__, roots)
