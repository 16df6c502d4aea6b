"""A run's saved config as a layer, such as a trunk's, which lies beneath the layers of its branch."""

import os
import shlex

from easylaunch.checkpoint.index import split_reference
from easylaunch.config import files
from easylaunch.config.layers import Entry
from easylaunch.config.units import PathText
from easylaunch.config.values import coerce
from easylaunch.errors import ConfigError
from easylaunch.models.registry import restore_family
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.stored_code import StoredCode, code_references
from easylaunch.schema.inference import last_given


def saved_layer(folder: RunFolder) -> Entry:
    folder.saved_config()  # Raises a clear error if the file is damaged.
    restore_family(folder.record().family)
    return stored_layer(folder.config_file())


def restore_family_of(layer: Entry) -> None:
    """If the layer is a run's own config, registers the model family that the run has stored."""
    if (file := layer.source.file) and files.is_stored(file) and last_given([layer], "model", "family"):
        record = RunFolder(os.path.dirname(file)).stored_record()
        restore_family(record.family if record else None)


def stored_layer(file: str) -> Entry:
    if "extends" in (layer := files.read_one(file)).value:
        raise ConfigError(f"{layer.value['extends'].source}: a run's own config is whole. Remove `extends`.")
    return layer


def with_trunk(layers: list[Entry], trust_code: bool) -> list[Entry] | None:
    """The layers with the trunk's saved config as the first. None unless they set train.branch_from."""
    if (reference := _branch_from(layers)) is None:
        return None
    folder = RunFolder.of_run(split_reference(reference)[0])
    trunk = saved_layer(folder)
    file = os.path.realpath(trunk.source.file or "")
    others = [layer for layer in layers if os.path.realpath(layer.source.file or "") != file]
    advice = f"If you trust its author, add --config {shlex.quote(f'{folder}/config.toml')}."
    StoredCode(folder.path, code_references(trunk)).require_trust(trust_code or len(others) < len(layers), advice)
    return [trunk, *others]


def _branch_from(layers: list[Entry]) -> str | None:
    for layer in reversed(layers):
        try:
            branch, fork = (last_given([layer], "train", key) for key in ("branch_from", "fork_from"))
            if branch is not None:
                return coerce(branch, PathText | None)
            if fork is not None and coerce(fork, PathText | None):
                return None
        except ValueError:  # The merge reports it.
            return None
    return None
