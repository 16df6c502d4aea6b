"""From files, flags or a Python object to a checked `Config` that knows its run folder."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from easylaunch.config import files
from easylaunch.config.fields import fields_of
from easylaunch.config.layers import Entry, Key, from_flags, from_object
from easylaunch.config.merge import Resolved, merge
from easylaunch.config.tree import with_value
from easylaunch.config.values import FlagValues
from easylaunch.errors import ConfigError
from easylaunch.schema.config import Config
from easylaunch.schema.defaults import add_task_defaults
from easylaunch.schema.derived import default_run_dir, without_derived
from easylaunch.schema.inference import (
    add_pretrained,
    add_teachers_tokenizer,
    last_given,
    with_inferred_types,
    with_pretrained_types,
)
from easylaunch.schema.trunk import restore_family_of, with_trunk


def resolve(
    names: Sequence[str | Entry] = (),
    flags: Sequence[tuple[str, FlagValues]] = (),
    overrides: Any = None,
    saved: bool = False,
    beneath: Any = None,
    trust_code: bool = False,
) -> Resolved[Config]:
    """Merges a config. From lowest to highest: the defaults, each file in turn, `overrides` (a Config or dict), flags.

    `saved` means that the first file is a run's own config, as a branch's lowest layer is its trunk's. It holds the
    architecture of the pretrained model, which may no longer exist. `beneath` is a layer above that saved config, and
    below all the others. `trust_code` allows the code of a trunk, or of the pretrained model's own parts, to run even
    if it is new to the user.
    """
    layers: list[Entry] = []
    problems: list[str] = []
    empty: list[str] = []
    for name in names:
        try:
            read = [name] if isinstance(name, Entry) else files.read(files.find(name))
            layers += read
            for layer in read:
                restore_family_of(layer)
            # A recipe may be there only for what it registers.
            if isinstance(name, str) and not name.lower().endswith(".py") and len(read) == 1 and not read[0].value:
                empty.append(name)
        except ConfigError as error:
            problems += error.problems
            cause = error.__cause__
    if problems:
        raise ConfigError(*problems) from cause
    layers += [from_object({} if overrides is None else overrides), from_flags(list(flags))]
    if not saved and (of_branch := with_trunk(layers, trust_code)):
        layers, saved = of_branch, True
    layers.insert(1 if saved else 0, from_object(beneath or {}))
    is_complete = saved and last_given(layers[1:], "model", "pretrained") is None
    layers, superseded = without_derived(layers, saved)
    try:
        resolved = merge(Config, with_inferred_types(layers), add_task_defaults if is_complete else _complete)
    except ConfigError as error:
        layers, parts = with_pretrained_types(layers, error, trust_code)
        resolved = merge(Config, with_inferred_types([parts, *layers]), partial(_complete, has_parts_layer=True))
    resolved.notices += [f"{name} is empty: it sets nothing." for name in empty]
    resolved.superseded = {key: one for key, one in superseded.items() if _has(resolved.config, key)}
    resolved.lists_derived = not saved or layers[0].source.is_derived is not None
    if resolved.config.run_dir is None:
        stems = "-".join(re.sub(r"[^\w.-]+", "_", Path(x).stem) for x in names if isinstance(x, str))[:100]
        stems = stems or ("branch" if resolved.config.train.branch_from else "run")
        resolved.config = with_value(resolved.config, ("run_dir",), default_run_dir(resolved, stems))
    return resolved


def _complete(resolved: Resolved[Config], has_parts_layer: bool = False) -> None:
    add_pretrained(resolved, has_parts_layer)
    add_teachers_tokenizer(resolved)
    add_task_defaults(resolved)


def _has(config: Config, key: Key) -> bool:
    """Whether `config` has `key`. A layer may have changed the section to a type without it."""
    return key[1] in fields_of(type(getattr(config, key[0])))


def load_config(*names: str | os.PathLike[str], **sections: Any) -> Config:
    """Loads a config from files or packaged names, with `sections` as the top layer: `optimizer={"lr": 1e-3}`."""
    return resolve([os.fspath(name) for name in names], overrides=sections).config
