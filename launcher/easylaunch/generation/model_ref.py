"""Finds a run, a folder or a hub model for generation, and checks its settings. This imports no JAX."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint, run_folder_of
from easylaunch.config import files
from easylaunch.config.fields import fields_of
from easylaunch.config.layers import Entry, from_flags, from_object
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import with_value
from easylaunch.config.values import FlagValues, coerce
from easylaunch.data.settings import Chat, ImagePairs, trained_length
from easylaunch.errors import ConfigError, UsageError
from easylaunch.models.settings import KINDS, ImageTransformer
from easylaunch.models.settings.recurrent import Recurrent
from easylaunch.objectives.settings import Flow
from easylaunch.parallel.settings import AXES
from easylaunch.schema.config import Config
from easylaunch.schema.inference import entries, last_given
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import has_own_model, require_trusted_configs, resolve_trained

if TYPE_CHECKING:
    pass

LONGEST_DEFAULT_CONTEXT = 4096
PROMPT_KEYS = ("chat_template", "chat_template_kwargs", "special_tokens")
_USED_PREFIXES = ("model.", "mesh.", "data.tokenizer.", "debug.", *(f"data.{key}." for key in PROMPT_KEYS))


class ModelRef(NamedTuple):
    """A model whose settings have been checked. Finding it imports no JAX."""

    resolved: Resolved[Config]
    checkpoint: CheckpointRef | None
    context: int
    template: str | None
    """A chat template to use in place of the model's."""
    template_kwargs: dict[str, Any]
    """Chat template variables, which override those that a run trained with."""
    special_tokens: str | None
    """The value of data.special_tokens, if it was given."""


def find(
    name: str,
    context: int | None,
    names: Sequence[str] = (),
    flags: Sequence[tuple[str, FlagValues]] = (),
    overrides: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> ModelRef:
    require_trusted_configs(names, trust_code)
    layers = [layer for one in names for layer in files.read(files.find(one))]
    layers += [from_object(overrides or {}), from_flags(list(flags))]
    keys = [".".join(key).replace("-", "_") for layer in layers for key, _ in layer.leaves() if key]
    if unused := [key for key in keys if not f"{key}.".startswith(_USED_PREFIXES) or key == "model.pretrained"]:
        used = "model.*, mesh.*, data.tokenizer, data.special_tokens, data.chat_template and its kwargs"
        raise ConfigError(f"{unused[0]} has no effect on generation, which takes {used}. Remove it.")
    # Decoding handles few tokens at a time, so by default shard each matmul (tensor parallelism), not the batch.
    mesh: dict[str, int | None] = dict.fromkeys(AXES, 1)
    if any(f"mesh.{axis}" in keys for axis in AXES):
        mesh["fsdp"] = None
    else:
        mesh["tensor"] = -1
    templates = _pop_data_key(layers, "chat_template")
    template = templates[-1] if templates else None
    token_modes = _pop_data_key(layers, "special_tokens")
    special_tokens = token_modes[-1] if token_modes else None
    kwargs = {name: value for table in _pop_data_key(layers, "chat_template_kwargs") for name, value in table.items()}
    checkpoint = find_checkpoint(name) if run_folder_of(name) else None
    if checkpoint:
        kind = KINDS.get(checkpoint.folder.saved_config()["model"]["type"])
        kernel = {"attention": "auto"} if kind and "attention" in fields_of(kind) else {}
        # The `create` of a user's model may ask the user's data class for a size.
        has_own_data = ":" in str(checkpoint.folder.saved_config().get("data", {}).get("type"))
        needed = ["model", "data"] if has_own_model(checkpoint.folder) and has_own_data else ["model"]
        beneath: dict[str, Any] = {"mesh": mesh, "model": kernel}
        resolved = resolve_trained(checkpoint.folder, needed, layers, beneath=beneath, trust_code=trust_code)
        if getattr(resolved.config.data, "seq_len", None) == "auto":
            length = trained_length(checkpoint.folder.saved_config(), checkpoint.folder.record())
            resolved.config = with_value(resolved.config, ("data", "seq_len"), length)
    else:
        beneath = {"mesh": mesh, "model": {"pretrained": name}, "data": {"seq_len": 2}}
        try:
            resolved = resolve(layers, beneath=beneath, trust_code=trust_code)
        except ConfigError as error:
            raise ConfigError(*(one.replace("model.pretrained: ", "") for one in error.problems)) from None
    if checkpoint and last_given(layers, "data", "tokenizer") is not None:
        raise ConfigError(f"data.tokenizer cannot change: {checkpoint.folder} has its own. Remove it.")
    length = context_of(resolved.config, context, trained=checkpoint is not None)
    return ModelRef(resolved, checkpoint, length, template, kwargs, special_tokens)


def _pop_data_key(layers: list[Entry], key: str) -> list[Any]:
    """Removes `data.<key>` from each config layer, and returns the values in order.

    The key is removed because the data type that a run trained on may not have it.
    """
    given = [entry.bare() for entry in entries(layers, "data", key)]
    for table in entries(layers, "data"):
        for spelling in [name for name in table.table or {} if name.replace("-", "_") == key]:
            (table.table or {}).pop(spelling)
    try:
        return [coerce(value, fields_of(Chat)[key].hint) for value in given]
    except ValueError as error:
        raise ConfigError(f"data.{key} {error}.") from None


def context_of(config: Config, requested: int | None, trained: bool) -> int:
    max_positions = getattr(config.model, "max_position_embeddings", None)
    if requested is None and isinstance(config.model, Recurrent):  # A recurrent state does not grow with the context.
        return LONGEST_DEFAULT_CONTEXT
    if requested is None:
        lengths = [max_positions, getattr(config.data, "seq_len", None) if trained else None]
        return min(max(filter(None, lengths), default=LONGEST_DEFAULT_CONTEXT), LONGEST_DEFAULT_CONTEXT)
    if type(requested) is not int or requested < 2:
        raise UsageError(f"--context {requested!r} must be a whole number, at least 2.")
    if getattr(config.model, "learned_positions", False) and max_positions and requested > max_positions:
        raise UsageError(f"--context {requested} is past the model's {max_positions} learned positions. Lower it.")
    return requested


def has_score_head(model_ref: ModelRef) -> bool:
    found_in_data = model_ref.checkpoint and "labels" in model_ref.checkpoint.folder.record().shape
    return bool(found_in_data or getattr(model_ref.resolved.config.model, "labels", None))


def makes_images(model_ref: ModelRef) -> bool:
    config = model_ref.resolved.config
    components = config.data, config.model, config.objective  # Any may be a user's class, or a stand-in for one.
    return any(isinstance(component, ImagePairs | ImageTransformer | Flow) for component in components)
