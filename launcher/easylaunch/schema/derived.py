"""Decides whether each derived value in a resolved config, such as a run's config.toml, is kept or derived again.

Such a file lists its derived values in a comment. Files from version 0.1 have no list, so there a value counts as
derived if it is what 0.1 would have derived.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from easylaunch.config.identity import digest
from easylaunch.config.layers import Entry, Key, Origin, derived_values
from easylaunch.config.merge import Given, Resolved
from easylaunch.config.render import toml_value
from easylaunch.config.tree import dotted, lookup, with_value
from easylaunch.config.values import coerce, joined_words
from easylaunch.data.settings import BYTES_SIZE
from easylaunch.errors import RunError
from easylaunch.models.settings import KINDS, Lora, ModelName
from easylaunch.runs.folder import CONFIG, JOB, TOKENIZER, RunFolder
from easylaunch.schema.config import SCHEDULERS, Config
from easylaunch.schema.defaults import DECLARED, SEQ_LEN, keys_set_to_declared, unset_keys
from easylaunch.schema.inference import last_given

_TOKENIZER = ("data", "tokenizer")
_RESOLVED_SECTIONS = {"seed", "debug", "model", "optimizer", "scheduler", "data", "objective", "lora", "mesh", "train"}
_TASK_INPUTS = ("model.pretrained", "lora.rank", "objective.type", "optimizer.type", "data.type", "train.fork_from")
_LENGTH_INPUTS = ("data.type", "data.path")


def without_derived(layers: list[Entry], saved: bool) -> tuple[list[Entry], dict[Key, Any]]:
    """Removes the values that must be derived again. Returns the layers, and the values removed from files of 0.1.

    `saved` means that the first layer is the current run's own config, whose values stay.
    """
    layers = list(layers)
    superseded = {}
    for index, layer in enumerate(layers):
        if layer.table is None or not layer.source.file or not layer.table.keys() >= _RESOLVED_SECTIONS:
            continue
        if layer.source.file.lower().endswith((".yaml", ".yml", ".json")):  # No version writes those.
            continue
        above = layers[index + 1 :]
        keys = _of_own_run(layer, above) if saved and index == 0 else _outdated(layer, above)
        for key in [*keys, *_of_other_scheduler(layer, above)]:
            value = last_given([layer], *key)
            if layer.source.is_derived is None and isinstance(value, int | float | str) and not last_given(above, *key):
                superseded[key] = value
            # Remove the key from the lower layers too, or a value that this file overrode would come back.
            layers[: index + 1] = [_without(one, key) for one in layers[: index + 1]]
    return layers, superseded


def _without(layer: Entry, key: Key) -> Entry:
    if layer.table is None or key[0] not in layer.table:
        return layer
    if len(key) > 1:
        return replace(layer, value=layer.table | {key[0]: _without(layer.table[key[0]], key[1:])})
    return replace(layer, value={name: entry for name, entry in layer.table.items() if name != key[0]})


def _listed(layer: Entry) -> list[Key]:
    return [key for key, entry in layer.leaves() if entry.source.is_derived]


def _of_own_run(layer: Entry, above: list[Entry]) -> Iterator[Key]:
    has_defaults = isinstance(last_given([layer], "data", "type"), str)  # A stand-in for the section has none.
    if has_defaults and _TOKENIZER in _listed(layer):  # It is "bytes" either way; removing it keeps it "not set".
        yield _TOKENIZER
    if SEQ_LEN in _listed(layer) and _changes(layer, above, "data.type"):
        yield SEQ_LEN


def _outdated(layer: Entry, above: list[Entry]) -> Iterator[Key]:
    yield from _of_other_pretrained(layer, above)
    if layer.source.is_derived is not None:
        yield from _listed(layer)
        return
    yield from (key for key, value in _derived_from_own_values(layer).items() if last_given([layer], *key) == value)
    for key, declared in DECLARED.items():
        inputs = _LENGTH_INPUTS if key == SEQ_LEN else _TASK_INPUTS
        if last_given([layer], *key) == declared and any(_changes(layer, above, name) for name in inputs):
            yield key


def _of_other_scheduler(layer: Entry, above: list[Entry]) -> Iterator[Key]:
    """Yields the keys that only have the defaults of the file's scheduler, if a higher layer picks another type."""
    scheduler = SCHEDULERS.built_in.get(str(last_given([layer], "scheduler", "type")))
    if scheduler and _changes(layer, above, "scheduler.type"):
        for name in ("decay_ratio", "min_lr_factor"):
            if last_given([layer], "scheduler", name) == getattr(scheduler, name):
                yield "scheduler", name


def _changes(layer: Entry, above: list[Entry], name: str) -> bool:
    """Whether the layers `above` change the key `name`. Values are compared as text, and also as absolute paths."""
    old, new = (last_given(layers, *name.split(".")) for layers in ([layer], above))
    new = joined_words(new)
    return new is not None and str(old) not in (str(new), os.path.abspath(str(new)))


def _of_other_pretrained(layer: Entry, above: list[Entry]) -> Iterator[Key]:
    """Yields the architecture and tokenizer keys that came from a pretrained model, if a higher layer replaces it."""
    old = last_given([layer], "model", "pretrained")
    model_class = KINDS.get(str(last_given([layer], "model", "type")))
    try:
        new = coerce(last_given(above, "model", "pretrained"), ModelName | None)
    except ValueError:  # The merge reports it.
        return
    if not (model_class and old and new) or (new == old and not _changes(layer, above, "model.new_tokens")):
        return
    yield from (("model", name) for name in (*model_class.architecture_keys, "family", "pad_token_id"))
    if last_given([layer], *_TOKENIZER) in (old, f"{str(old).rsplit('@', 1)[0]}/{TOKENIZER}"):
        yield _TOKENIZER


def _derived_from_own_values(layer: Entry) -> dict[Key, Any]:
    """The values that would be derived from the file's own model sizes and LoRA rank, by key."""
    found: dict[Key, Any] = {}
    model_class = KINDS.get(str(last_given([layer], "model", "type")))
    is_pretrained = last_given([layer], "model", "pretrained") is not None
    for section, cls in {"lora": Lora, "model": None if is_pretrained else model_class}.items():
        values = last_given([layer], section)
        with contextlib.suppress(TypeError, AttributeError, ArithmeticError):  # The merge reports a faulty value.
            if cls:
                own = cls(**{name: value for name, value in values.items() if name != "type"})
                found |= {(section, name): value for name, value in own.derived().items()}
    if model_class and not is_pretrained and last_given([layer], *_TOKENIZER) == "bytes":
        found["model", "vocab_size"] = BYTES_SIZE
    return found


def _stored(folder: RunFolder) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A run's config, and its list of derived values."""
    return folder.saved_config(), derived_values(folder.read(CONFIG).decode(errors="surrogateescape"))


def default_run_dir(resolved: Resolved[Config], stem: str) -> str:
    """The default run folder. Its name hashes the defining settings that were set, so it survives new defaults.

    Version 0.1 gave the same name to a command that sets a key to its declared default and to one that leaves it out.
    Those now train differently, so the first gets a name of its own, unless its run already has the old name. The same
    goes for a command with a password in a URL, which 0.1 included in the hash.
    """
    written = resolved.config
    for key in unset_keys(resolved):
        written = with_value(written, key, DECLARED[key])
    as_before = written
    for key, value in resolved.superseded.items():
        as_before = with_value(as_before, key, value)
    explicit = keys_set_to_declared(resolved)
    own = os.path.abspath(os.path.join("runs", f"{stem}-{digest(written, also=explicit)}"))
    former = os.path.abspath(os.path.join("runs", f"{stem}-{digest(as_before, with_secrets=True)}"))
    if own == former or os.path.exists(own):
        return own
    for place in (former, os.path.join(former, JOB)):
        if os.path.isfile(os.path.join(place, CONFIG)):
            return former if _is_same_command(RunFolder(place), resolved, [*explicit, *resolved.superseded]) else own
    return own


def _is_same_command(folder: RunFolder, resolved: Resolved[Config], keys: list[Key]) -> bool:
    """Whether `folder` holds a run from version 0.1, or a later run with the same values for `keys`."""
    try:
        saved, listed = _stored(folder)
    except RunError:  # Training says what is wrong with it.
        return True
    values = ((saved.get(key[0], {}).get(key[1]), lookup(resolved.config, key)) for key in keys)
    return listed is None or all(old == new for old, new in values)


def with_stored_defaults(resolved: Resolved[Config], folder: RunFolder) -> Resolved[Config]:
    """A copy in which the keys that are not set have the defaults that the run in `folder` began with."""
    resolved = replace(resolved, history=dict(resolved.history), notices=list(resolved.notices))
    saved, listed = _stored(folder)
    unset = {key: DECLARED[key] for key in unset_keys(resolved)} | resolved.superseded
    # A run from 0.1 did not record which keys were set. Write no list, since a guess would be trusted later.
    resolved.lists_derived = listed is not None
    for key, as_before in unset.items():
        stored = saved.get(key[0], {}).get(key[1])
        default = lookup(resolved.config, key)
        was_default = stored == (as_before if listed is None else listed.get(dotted(key)))
        if stored is not None and stored != default and was_default:
            resolved.config = with_value(resolved.config, key, stored)
            source = Origin(note=f"the default that {folder} began with", is_derived=True)
            resolved.history[key] = [*resolved.history.get(key, []), Given(stored, source)]
            values = f"stays {toml_value(stored)}, as the run began. A new run would get {toml_value(default)}"
            resolved.notices.append(f"{dotted(key)} {values}.")
    return resolved


def with_declared_defaults(resolved: Resolved[Config]) -> Resolved[Config]:
    """A copy with the defaults of version 0.1, which did not depend on the task."""
    config = resolved.config
    for key in unset_keys(resolved):
        config = with_value(config, key, DECLARED[key])
    return replace(resolved, config=config, lists_derived=False)
