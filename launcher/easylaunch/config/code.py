"""Finds the user's own Python files that a config depends on."""

import contextlib
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from easylaunch.config import imports, modules
from easylaunch.config.functions import NamedFunction
from easylaunch.config.imports import UserFile
from easylaunch.config.merge import Resolved
from easylaunch.config.stand_ins import StandIn
from easylaunch.config.tree import settings


def recipes_of(resolved: Resolved[Any]) -> list[str]:
    """The Python files among the layers, and the one that registers the model's attention back end."""
    backends = registered_backends()
    name = getattr(resolved.config.model, "attention", None)
    callers = backends[name].registered_by if isinstance(name, str) and name in backends else ()
    ours = Path(__file__).parents[1]
    libraries = [sysconfig.get_path(one) for one in ("stdlib", "purelib", "scripts")]
    file = None
    for caller in callers:
        if Path(caller.file).is_relative_to(ours):  # easylaunch ran a recipe; outer frames are only the launch.
            break
        if caller.file.endswith(".py") and not any(map(Path(caller.file).is_relative_to, libraries)):
            file = os.path.abspath(caller.file)
            if caller.is_script:
                break
    return list(dict.fromkeys([*resolved.recipes, *([file] if file else [])]))


def _functions(resolved: Resolved[Any]) -> list[NamedFunction]:
    return [function for one in settings(resolved.config) for function in one.functions]


def installed_classes(resolved: Resolved[Any]) -> list[str]:
    """The user's classes and functions that are imported by name, as MODULE:NAME."""
    names = [one.value for one in settings(resolved.config) if one.picks_class] + _functions(resolved)
    return [name for name in names if ":" in name and ".py:" not in name]


def users_files(resolved: Resolved[Any]) -> list[UserFile]:
    """The recipes, and the files of the user's classes and functions."""
    files = [*recipes_of(resolved), *(history[-1].source.file for history in resolved.history.values())]
    in_packages = []
    for cls in (one.owner for one in settings(resolved.config) if one.picks_class and ":" in one.value):
        if issubclass(cls, StandIn):
            continue
        files.append(modules.file_of(cls))
        if not files[-1]:
            in_packages.append(imports.user_file_of(cls))
    for function in _functions(resolved):
        if function.place.endswith(".py"):
            files.append(function.place)
        else:
            in_packages.append(imports.user_file_of_module(function.place))
    standalone = [UserFile(file, os.path.dirname(file)) for file in files if file and file.lower().endswith(".py")]
    return [
        user_file
        for user_file in dict.fromkeys([*standalone, *in_packages])
        if user_file and os.path.isfile(user_file.file)
    ]


def importable(resolved: Resolved[Any]) -> contextlib.AbstractContextManager[None]:
    """Lets a user's `create` import the modules next to its file. Installed libraries of the same name come first."""
    roots = dict.fromkeys(user_file.root for user_file in users_files(resolved))
    return imports.importing_from(list(roots), first=False)


def registered_backends() -> dict[str, Any]:
    """The attention back ends. Code that registers one has imported their module; importing it here would load JAX."""
    return getattr(sys.modules.get("easylaunch_kernels.backends"), "BACKENDS", {})
