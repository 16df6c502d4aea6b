"""From files, flags or a Python object to a checked `Config` that knows its run folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from easylaunch.config import files, modules
from easylaunch.config.identity import digest
from easylaunch.config.layers import Entry, from_flags, from_object
from easylaunch.config.merge import Resolved, merge
from easylaunch.config.tree import with_value
from easylaunch.config.values import Words
from easylaunch.errors import ConfigError
from easylaunch.implied import add_pretrained, implied_types, last_given, with_pretrained_type
from easylaunch.models.settings import AttentionName
from easylaunch.runs.folder import RunFolder
from easylaunch.schema import Config


def resolve(
    names: Sequence[str | Entry] = (),
    flags: Sequence[tuple[str, Words]] = (),
    overrides: Any = None,
    saved: bool = False,
    beneath: Any = None,
) -> Resolved[Config]:
    """Defaults < each file in turn < `overrides`, a Config or a dict < flags.

    `saved`: the first file is a run's own. That has the shape of its pretrained model, which may be long gone.
    `beneath` goes over that, and under all else.
    """
    layers: list[Entry] = []
    problems: list[str] = []
    for name in names:
        try:
            layers += [name] if isinstance(name, Entry) else files.read(files.find(name))
        except ConfigError as error:
            problems += error.problems
            cause = error.__cause__
    if problems:
        raise ConfigError(*problems) from cause
    layers += [from_object({} if overrides is None else overrides), from_flags(list(flags))]
    layers.insert(saved, from_object(beneath or {}))
    is_complete = saved and last_given(layers[1:], "model", "pretrained") is None
    try:
        resolved = merge(Config, [implied_types(layers), *layers], None if is_complete else add_pretrained)
    except ConfigError as error:
        layers = with_pretrained_type(layers, error)
        resolved = merge(Config, [implied_types(layers), *layers], add_pretrained)
    if resolved.config.run_dir is None:
        stems = "-".join(re.sub(r"[^\w.-]+", "_", Path(x).stem) for x in names if isinstance(x, str))[:100] or "run"
        run_dir = os.path.abspath(os.path.join("runs", f"{stems}-{digest(resolved.config)}"))
        resolved.config = with_value(resolved.config, ("run_dir",), run_dir)
    return resolved


def resolve_saved(
    folder: RunFolder,
    recipes: list[str],
    names: Sequence[str | Entry],
    flags: Sequence[tuple[str, Words]],
    overrides: Any,
    beneath: Any = None,
) -> Resolved[Config]:
    """`folder` has a resolved config, and the copies of its `recipes`."""
    saved = folder.config_file()
    if folder.saved_config().get("model", {}).get("attention", "auto") not in get_args(AttentionName):
        for name in recipes:  # One may register that back end.
            modules.run_file(str(folder.path / name))
    return resolve([saved, *names], flags, overrides, saved=True, beneath=beneath)


def resolve_run(
    folder: RunFolder,
    names: Sequence[str | Entry] = (),
    flags: Sequence[tuple[str, Words]] = (),
    overrides: Any = None,
    beneath: Any = None,
) -> Resolved[Config]:
    """The run's saved config, with further layers over it."""
    resolved = resolve_saved(folder, folder.recipes(), names, flags, overrides, beneath)
    if ("run_dir",) in resolved.history and resolved.config.run_dir != folder.location:
        resolved.notices.append(f"run_dir is ignored: the run is {folder}.")
    resolved.config = with_value(resolved.config, ("run_dir",), folder.location)
    return resolved


def load_config(*names: str | os.PathLike[str], **sections: Any) -> Config:
    """The config of some files or packaged names, with `sections` as a last layer: `optimizer={"lr": 1e-3}`."""
    return resolve([os.fspath(name) for name in names], overrides=sections).config
