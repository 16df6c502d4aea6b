"""The user's own Python files that a config rests on."""

import contextlib
import os
from typing import Any

from easylaunch.config import imports, modules
from easylaunch.config.imports import Origin
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import settings


def users_files(resolved: Resolved[Any]) -> list[Origin]:
    """The recipes, and the files of the user's classes."""
    files = [*resolved.recipes, *(history[-1].source.file for history in resolved.history.values())]
    packaged = []
    for cls in (one.owner for one in settings(resolved.config) if one.picks_class and ":" in one.value):
        files.append(modules.file_of(cls))
        packaged += [] if files[-1] else [imports.origin_of(cls)]
    alone = [Origin(file, os.path.dirname(file)) for file in files if file and file.lower().endswith(".py")]
    return [origin for origin in dict.fromkeys([*alone, *packaged]) if origin and os.path.isfile(origin.file)]


def importable(resolved: Resolved[Any]) -> contextlib.AbstractContextManager[None]:
    """Lets a `create` import the neighbours of its file. One named like a library does not hide that from us."""
    return imports.importing_from(list(dict.fromkeys(origin.root for origin in users_files(resolved))), first=False)
