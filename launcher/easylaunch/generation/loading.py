"""Loads a run, a folder or a hub model for generation."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint, run_folder_of
from easylaunch.config import files
from easylaunch.config.code import importable
from easylaunch.config.fields import fields_of
from easylaunch.config.layers import Entry, from_flags, from_object
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import with_value
from easylaunch.config.values import FlagValues, coerce
from easylaunch.context import Context
from easylaunch.data.settings import Chat, ImagePairs, trained_length
from easylaunch.distributed.backend import start_backend
from easylaunch.errors import ConfigError, UsageError
from easylaunch.generation.settings import ignored_keys
from easylaunch.models.settings import KINDS, ImageTransformer, Network, Transformer, VisionLanguage
from easylaunch.models.settings.recurrent import Recurrent
from easylaunch.objectives.settings import Flow
from easylaunch.parallel.settings import AXES
from easylaunch.reporting.log import Log
from easylaunch.runs.record import RunRecord
from easylaunch.schema.config import Config
from easylaunch.schema.inference import entries, last_given
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import has_own_model, require_trusted_configs, resolve_trained

if TYPE_CHECKING:
    from easylaunch.build.compiling import Compiler
    from easylaunch.generation.generator import Generator
    from easylaunch.generation.image_sampler import ImageModel
    from easylaunch.generation.prompts import PromptDefaults
    from easylaunch.generation.scoring import Scorer

LONGEST_DEFAULT_CONTEXT = 4096
_PROMPT_KEYS = ("chat_template", "chat_template_kwargs", "special_tokens")
_USED_PREFIXES = ("model.", "mesh.", "data.tokenizer.", "debug.", *(f"data.{key}." for key in _PROMPT_KEYS))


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


def chats(model_ref: ModelRef, generator: "Generator") -> bool:
    """Whether to treat a user's text as a chat message, rather than as a document to continue."""
    is_tuned = model_ref.checkpoint is None or model_ref.checkpoint.folder.record().chat_tokens is not None
    return bool(model_ref.template or (is_tuned and generator.tokenizer.chat_template))


def has_score_head(model_ref: ModelRef) -> bool:
    found_in_data = model_ref.checkpoint and "labels" in model_ref.checkpoint.folder.record().shape
    return bool(found_in_data or getattr(model_ref.resolved.config.model, "labels", None))


def makes_images(model_ref: ModelRef) -> bool:
    config = model_ref.resolved.config
    components = config.data, config.model, config.objective  # Any may be a user's class, or a stand-in for one.
    return any(isinstance(component, ImagePairs | ImageTransformer | Flow) for component in components)


@contextlib.contextmanager
def _opened(model_ref: ModelRef, log: Log) -> Iterator[tuple[Context, "Compiler"]]:
    from easylaunch.build.clock import Clock
    from easylaunch.build.model import build_compiler, build_model
    from easylaunch.build.weights import use_checkpoint
    from easylaunch.generation.generator import explaining_memory

    start_backend()
    checkpoint = model_ref.checkpoint
    config = model_ref.resolved.config
    with importable(model_ref.resolved), explaining_memory():
        context = Context(config, log, training=False)
        if checkpoint:
            use_checkpoint(context, checkpoint, is_own=True)
        for notice in model_ref.resolved.notices:
            log.warning(notice)
        if checkpoint and (caveat := checkpoint.caveat):
            log.warning(caveat)
        _use_compute_dtype_for_weights(context, model_ref)
        _drop_training_kernels(context)
        if (size := context.tokenizer.size) > context.vocab_size:
            raise ConfigError(f"The tokenizer has {size} ids, and the model only {context.vocab_size}. Give its own.")
        context.layout = build_model(context)
        yield context, build_compiler(context, Clock())


def load_generator(model_ref: ModelRef, log: Log) -> "Generator":
    from easylaunch.data.chat.templates import named_template
    from easylaunch.generation.generator import Generator
    from easylaunch.hub.pretrained import PretrainedRun

    if has_score_head(model_ref):
        advice = "Score texts with `easylaunch eval`, or in Python with easylaunch.load(MODEL).score."
        raise UsageError(f"The model has a score head, and generates no text. {advice}")
    with _opened(model_ref, log) as (context, compiler):
        if model_ref.template:
            context.tokenizer.chat_template = named_template(model_ref.template, context.tokenizer)
        if isinstance(context.config.model, VisionLanguage):
            context.config.model.image_token(context)
        checkpoint = model_ref.checkpoint
        base = PretrainedRun(checkpoint, str(checkpoint.folder)) if checkpoint else context.pretrained
        generation = base.generation() if base else {}
        if ignored := ignored_keys(generation):
            log.warning(f"The generation config's {', '.join(ignored)} is not implemented, and has no effect.")
        generator = Generator(compiler, context.layout, context.tokenizer, generation, model_ref.context)
        generator.encode.defaults = _prompt_defaults(model_ref, context)
        if unread := [name for name in model_ref.template_kwargs if not generator.encode.chat.reads(name)]:
            raise ConfigError(f"data.chat_template_kwargs: the chat template has no variable {unread[0]}. Remove it.")
        generator.set_weights(_weights(context, checkpoint, by_layer=generator.has_cache))
    return generator


def _prompt_defaults(model_ref: ModelRef, context: Context) -> "PromptDefaults":
    from easylaunch.generation.prompts import PromptDefaults

    trained = PromptDefaults.of(context.inherited.record or RunRecord())
    parse = model_ref.special_tokens == "parse" if model_ref.special_tokens else trained.parse
    return PromptDefaults({**(trained.template_kwargs or {}), **model_ref.template_kwargs}, parse)


def load_scorer(model_ref: ModelRef, log: Log) -> "Scorer":
    from easylaunch.data.chat.templates import named_template
    from easylaunch.generation.scoring import Scorer

    with _opened(model_ref, log) as (context, compiler):
        if model_ref.template:
            context.tokenizer.chat_template = named_template(model_ref.template, context.tokenizer)
        weights = _weights(context, model_ref.checkpoint, by_layer=False)
        return Scorer(compiler, context, lambda: weights, _prompt_defaults(model_ref, context))


def load_image_model(model_ref: ModelRef, log: Log, batch_size: int) -> "ImageModel":
    from easylaunch.generation.image_sampler import ImageModel

    values = model_ref.template, model_ref.template_kwargs, model_ref.special_tokens
    for key, value in zip(_PROMPT_KEYS, values, strict=True):
        if value:
            raise ConfigError(f"data.{key} has no effect on a model that makes images. Remove it.")
    with _opened(model_ref, log) as (context, compiler):
        image_model = ImageModel(
            compiler, context.layout, context.tokenizer, context.config.model.image_size, model_ref.context
        )
        image_model.weights = _weights(context, model_ref.checkpoint, by_layer=False)
        image_model.batch_size = batch_size
    return image_model


def _use_compute_dtype_for_weights(context: Context, model_ref: ModelRef) -> None:
    """Sets `param_dtype` to a 16-bit compute dtype, unless the user has overridden it.

    Training keeps float32 weights for its small updates, but decoding would read twice the bytes for nothing.
    """
    model = context.config.model
    history = model_ref.resolved.history.get(("model", "param_dtype"), [])
    is_overridden = len(history) > (1 if model_ref.checkpoint else 0)  # A run's saved config sets the key once.
    # A recurrent model's decay rates would lose too much precision.
    if isinstance(model, Network) and not isinstance(model, Recurrent) and not is_overridden:
        dtype = model.dtype_on(context.mesh.devices.flat[0].platform)
        param_dtype = model.param_dtype if dtype == "float32" else dtype
        context.config = with_value(context.config, ("model", "param_dtype"), param_dtype)


def _drop_training_kernels(context: Context) -> None:
    """Turns off FP8, and skips the automatic choice of a decoder's attention back end.

    FP8's per-tensor scales would make the requests in a batch affect each other. Attention over the KV cache uses no
    back end.
    """
    model = context.config.model
    if isinstance(model, Network):
        context.config = with_value(context.config, ("model", "matmul"), "default")
    if type(model) is Transformer and model.attention == "auto":
        context.config = with_value(context.config, ("model", "attention"), "blockwise")


def _weights(context: Context, checkpoint: CheckpointRef | None, by_layer: bool) -> dict[str, Any]:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    from easylaunch.build.state import State
    from easylaunch.build.weights import load_weights
    from easylaunch.checkpoint.restore import restore_hooks
    from easylaunch.hub.names import STACK

    layout = context.layout
    hooks = restore_hooks(checkpoint, layout, context.config.hooks) if checkpoint else {}
    weights = State(load_weights(context, checkpoint), {}, None, hooks=hooks).eval_weights
    if not by_layer:
        return weights
    for name in [name for name in weights if name.startswith(STACK)]:
        sharding = NamedSharding(layout.mesh, PartitionSpec(*layout.shapes[name].sharding.spec[1:]))
        weights[name] = jax.block_until_ready(jax.jit(list, out_shardings=sharding)(weights[name]))
    return weights
