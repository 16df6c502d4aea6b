"""Resolves a stored run's or job's config with further layers over it, and decides how much of its code may run."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from easylaunch.config import files, modules
from easylaunch.config.code import registered_backends
from easylaunch.config.fields import Kinds, fields_of, marker, named_sections
from easylaunch.config.layers import Entry, Key, from_flags, from_object
from easylaunch.config.merge import Resolved
from easylaunch.config.stand_ins import stand_in, without_code
from easylaunch.config.tree import with_value
from easylaunch.config.values import OBJECT, FlagValues, joined_words
from easylaunch.errors import ConfigError
from easylaunch.models.families import FAMILIES
from easylaunch.models.settings import AttentionName
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.stored_code import Reference, StoredCode, code_references
from easylaunch.schema.config import Config
from easylaunch.schema.inference import last_given
from easylaunch.schema.loading import resolve
from easylaunch.schema.trunk import saved_layer, stored_layer

Flags = Sequence[tuple[str, FlagValues]]


def resolve_saved(
    folder: RunFolder, recipes: list[str], names: Sequence[str | Entry], flags: Flags, overrides: Any
) -> Resolved[Config]:
    """Resolves the config saved in `folder` for training, and trusts all its code. `recipes` are the stored copies."""
    saved = saved_layer(folder)
    layers = _read(names, flags, overrides)
    recipes = _needed_recipes(recipes, [saved, *layers])
    code = _code_of(folder, saved, layers, recipes)
    code.trust()
    resolved = _resolve(folder, saved, layers, recipes)
    if running := code.names():
        resolved.notices.append(f"Running the stored code: {', '.join(running)}.")
    return resolved


def resolve_run(
    folder: RunFolder, names: Sequence[str | Entry] = (), flags: Flags = (), overrides: Any = None
) -> Resolved[Config]:
    """Resolves a run's saved config for training, with further layers over it."""
    return _with_run_dir(resolve_saved(folder, folder.recipes(), names, flags, overrides), folder)


def resolve_trained(
    folder: RunFolder,
    needed: Collection[str],
    names: Sequence[str | Entry] = (),
    flags: Flags = (),
    overrides: Any = None,
    *,
    beneath: Any = None,
    trust_code: bool = False,
) -> Resolved[Config]:
    """Resolves a run's config to use its weights. Stored code runs only for `needed` sections, and only if trusted."""
    saved = saved_layer(folder)
    layers = [from_object(beneath or {}), *_read(names, flags, overrides)]
    if not has_own_model(folder) and _is_registered(last_given([saved], "model", "attention")):
        layers.insert(0, from_object({"model": {"attention": "auto"}}))  # All back ends give the same result.
    saved = _with_stand_ins(saved, needed, layers)
    recipes = _needed_recipes(folder.recipes(), [saved, *layers])
    _code_of(folder, saved, layers, recipes).require_trust(trust_code)
    return _with_run_dir(_resolve(folder, saved, layers, recipes), folder)


def has_own_model(folder: RunFolder) -> bool:
    return ":" in str(folder.saved_config().get("model", {}).get("type"))


def require_trusted_configs(names: Sequence[str], trust_code: bool) -> None:
    """Requires trust for the code named by any stored run's config among `names`. For commands that do not train."""
    found = []
    for name in names:
        with contextlib.suppress(ConfigError):  # Reported with the other faults of the config.
            found.append(files.find(name))
    for file in filter(files.is_stored, found):
        StoredCode(Path(file).parent, code_references(stored_layer(file))).require_trust(trust_code)


def resolve_without_stored_code(names: Sequence[str], flags: Flags) -> Resolved[Config]:
    """Resolves a config for --help without running stored code: a stored config's classes get stand-ins."""
    layers = []
    for file in map(files.find, names):
        layers += [stored_layer(file)] if files.is_stored(file) else files.read(file)
    for index, layer in enumerate(layers):
        if files.is_stored(layer.source.file or ""):
            layers[index] = _with_stand_ins(layer, (), [])
            if left := next(code_references(layers[index]), None):
                raise ConfigError(f"{layer.source}: {'.'.join(left.key)} names code, which help does not run.")
            if _is_registered(last_given([layers[index]], "model", "attention")):
                del layers[index].value["model"].value["attention"]
    return resolve(layers, flags, saved=bool(layers) and files.is_stored(layers[0].source.file or ""))


def _read(names: Sequence[str | Entry], flags: Flags, overrides: Any) -> list[Entry]:
    layers: list[Entry] = []
    for name in names:
        layers += [name] if isinstance(name, Entry) else files.read(files.find(name))
    return [*layers, from_object({} if overrides is None else overrides), from_flags(list(flags))]


def _is_registered(attention: Any) -> bool:
    """Whether `attention` names a back end that is not built in."""
    name = joined_words(attention)
    return isinstance(name, str) and name.lower() not in get_args(AttentionName)


def _needed_recipes(recipes: list[str], layers: list[Entry]) -> list[str]:
    """The recipes to run even if no setting refers to them. They may register an attention back end, or a family."""
    family = last_given(layers[:1], "model", "family")
    lacks_family = isinstance(family, str) and family not in (*FAMILIES, "none")
    return recipes if lacks_family or _is_registered(last_given(layers, "model", "attention")) else []


def _code_of(folder: RunFolder, saved: Entry, layers: list[Entry], recipes: list[str]) -> StoredCode:
    """The stored code to run: `recipes`, each class that `saved` names, and its objects that no layer replaces."""
    used = [one for one in code_references(saved) if one.class_name is not None or not _is_given(layers, one.key)]
    return StoredCode(folder.path, [*(Reference((), name) for name in recipes), *used])


def _is_given(layers: list[Entry], key: Key) -> bool:
    """Whether a layer has exactly `key`. Dashes are not normalized: in a hook's name they may make another key."""
    for name in key:
        layers = [layer.table[name] for layer in layers if layer.table and name in layer.table]
    return bool(key and layers)


def _resolve(folder: RunFolder, saved: Entry, layers: list[Entry], recipes: list[str]) -> Resolved[Config]:
    for file in (str(folder.path / name) for name in recipes):
        known = dict(registered_backends())
        if hasattr(modules.run_file(file), "get_config") and registered_backends() == known:
            files.read_one(file)  # Calls get_config(), which may be what registers.
    return resolve([saved, *layers], saved=True)


def _with_run_dir(resolved: Resolved[Config], folder: RunFolder) -> Resolved[Config]:
    if ("run_dir",) in resolved.history and resolved.config.run_dir != folder.location:
        resolved.notices.append(f"run_dir is ignored: the run is {folder}.")
    resolved.config = with_value(resolved.config, ("run_dir",), folder.location)
    return resolved


def _components(saved: Entry) -> Iterator[tuple[Key, dict[str, Entry], Kinds]]:
    """The key of each section that has a `type`, the table that holds it, and its kinds."""
    for name, field in fields_of(Config).items():
        member = named_sections(field.hint)
        if name in saved.value and (kinds := marker(member or field.hint, Kinds)):
            if member:
                yield from (((name, one), saved.value[name].value, kinds) for one in saved.value[name].table or {})
            else:
                yield (name,), saved.value, kinds


def _with_stand_ins(saved: Entry, needed: Collection[str], layers: list[Entry]) -> Entry:
    """Puts stand-ins in place of user code in the sections not `needed`, and of any class that `layers` replace."""
    if "eval" not in needed and "eval" in saved.value and any(code_references(saved.value["eval"])):
        del saved.value["eval"]
    for key, parent, kinds in list(_components(saved)):
        section = parent[key[-1]]
        references = [reference.key for reference in code_references(section)]
        if key[0] not in needed:
            if references or any(OBJECT in inner for inner, _ in section.leaves()):
                parent[key[-1]] = stand_in(without_code(section), kinds.required)
        elif ("type",) in references and last_given(layers, *key, "type") is not None:
            parent[key[-1]] = stand_in(section, kinds.required)
    return saved
