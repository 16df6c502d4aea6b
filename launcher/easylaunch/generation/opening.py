"""Opens MODEL for writing: a run, a folder or a hub id."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from easylaunch.config import files
from easylaunch.config.code import importable
from easylaunch.config.fields import fields_of
from easylaunch.config.layers import Entry, from_flags, from_object
from easylaunch.config.merge import Resolved
from easylaunch.config.values import Words, coerce
from easylaunch.context import Context
from easylaunch.data.settings import Chat, ImagePairs
from easylaunch.errors import ConfigError, UsageError
from easylaunch.generation.settings import ignored_keys
from easylaunch.implied import entries, last_given
from easylaunch.loading import resolve, resolve_run
from easylaunch.models.settings import KINDS, Network, Transformer, VisionLanguage
from easylaunch.models.settings.recurrent import Recurrent
from easylaunch.parallel.backend import start_backend
from easylaunch.parallel.settings import AXES
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import Saved, find_checkpoint, run_folder_of
from easylaunch.schema import Config

if TYPE_CHECKING:
    from easylaunch.generation.painting import ImageModel
    from easylaunch.generation.writer import Writer
    from easylaunch.training.compiling import Compiler

LONGEST_DEFAULT_CONTEXT = 4096
_TAKEN = ("model.", "mesh.", "data.tokenizer.", "data.chat_template.", "debug.")


class Source(NamedTuple):
    """A model whose settings have been checked. Finding it imports no JAX."""

    resolved: Resolved[Config]
    saved: Saved | None
    context: int
    template: str | None
    """A chat template to use in place of the model's."""


def load(name: str | os.PathLike[str], *, context: int | None = None, batch_size: int = 8, **sections: Any) -> Any:
    """`name` is RUN, RUN@STEP, RUN@best, a folder or a hub id. `sections` are as in `model={"quantization": "nf4"}`.

    `context` is the most tokens in a prompt and its reply. `batch_size` is how many are written at once.
    Gives a `Model`, or a `ImageModel` if it makes images.
    """
    from easylaunch.generation.model import Model

    if type(batch_size) is not int or batch_size < 1:
        raise UsageError(f"batch_size {batch_size!r} must be a whole number, at least 1.")
    source = find(os.fspath(name), context, overrides=sections)
    with Log() as log:
        return (
            open_painter(source, log, batch_size)
            if makes_images(source)
            else Model(open_writer(source, log), batch_size)
        )


def find(
    name: str,
    context: int | None,
    names: Sequence[str] = (),
    flags: Sequence[tuple[str, Words]] = (),
    overrides: dict[str, Any] | None = None,
) -> Source:
    layers = [layer for one in names for layer in files.read(files.find(one))]
    layers += [from_object(overrides or {}), from_flags(list(flags))]
    keys = [".".join(key).replace("-", "_") for layer in layers for key, _ in layer.leaves() if key]
    if idle := [key for key in keys if not f"{key}.".startswith(_TAKEN) or key == "model.pretrained"]:
        taken = "model.*, mesh.*, data.tokenizer and data.chat_template"
        raise ConfigError(f"{idle[0]} has no effect on generation, which takes {taken}. Remove it.")
    # With few tokens at a time, it pays to split each product, and not the batch.
    mesh = dict.fromkeys(AXES, 1) | ({"fsdp": None} if {f"mesh.{x}" for x in AXES} & {*keys} else {"tensor": -1})
    template = _take_template(layers)
    saved = find_checkpoint(name) if run_folder_of(name) else None
    if saved:
        kind = KINDS.get(saved.folder.saved_config()["model"]["type"])
        kernel = {"attention": "auto"} if kind and "attention" in fields_of(kind) else {}
        resolved = resolve_run(saved.folder, layers, beneath={"mesh": mesh, "model": kernel})
    else:
        beneath = {"mesh": mesh, "model": {"pretrained": name}, "data": {"seq_len": 2}}
        try:
            resolved = resolve(layers, beneath=beneath)
        except ConfigError as error:
            raise ConfigError(*(one.replace("model.pretrained: ", "") for one in error.problems)) from None
    if saved and last_given(layers, "data", "tokenizer") is not None:
        raise ConfigError(f"data.tokenizer cannot change: {saved.folder} has its own. Remove it.")
    return Source(resolved, saved, context_of(resolved.config, context, trained=saved is not None), template)


def _take_template(layers: list[Entry]) -> str | None:
    """Out of the layers, since the data that a run trained on may have no such key."""
    given = last_given(layers, "data", "chat_template")
    for table in entries(layers, "data"):
        for spelling in ("chat_template", "chat-template"):
            (table.table or {}).pop(spelling, None)
    try:
        return cast(str | None, coerce(given, fields_of(Chat)["chat_template"].hint))
    except ValueError as error:
        raise ConfigError(f"data.chat_template {error}.") from None


def context_of(config: Config, wanted: int | None, trained: bool) -> int:
    own = getattr(config.model, "max_position_embeddings", None)
    if wanted is None and isinstance(config.model, Recurrent):  # Its state does not grow.
        return LONGEST_DEFAULT_CONTEXT
    if wanted is None:
        lengths = [own, getattr(config.data, "seq_len", None) if trained else None]
        return min(max(filter(None, lengths), default=LONGEST_DEFAULT_CONTEXT), LONGEST_DEFAULT_CONTEXT)
    if type(wanted) is not int or wanted < 2:
        raise UsageError(f"--context {wanted!r} must be a whole number, at least 2.")
    if getattr(config.model, "learned_positions", False) and own and wanted > own:
        raise UsageError(f"--context {wanted} is past the model's {own} learned positions. Lower it.")
    return wanted


def chats(source: Source, writer: "Writer") -> bool:
    """Whether a user's text is better taken as a message than as the start of a document."""
    record = source.saved.folder.record() or {} if source.saved else None
    is_tuned = record is None or "end_of_turn" in record
    return bool(source.template or (is_tuned and writer.tokenizer.chat_template))


def makes_images(source: Source) -> bool:
    return isinstance(source.resolved.config.data, ImagePairs)


@contextlib.contextmanager
def _opened(source: Source, log: Log) -> Iterator[tuple[Context, "Compiler"]]:
    from easylaunch.generation.writer import explaining_memory
    from easylaunch.training import building
    from easylaunch.training.clock import Clock

    start_backend()
    saved, config = source.saved, source.resolved.config
    record = saved.folder.record() or {} if saved else {}
    with importable(source.resolved), explaining_memory():
        context = Context(config, log, training=False, pin=record.get("base"))
        if saved:
            context.saved_tokenizer = saved.folder.tokenizer_for(config.data, always=True)
        for notice in [*source.resolved.notices, *filter(None, [saved.caveat if saved else None])]:
            log.warning(notice)
        _keep_in_compute_type(context, source)
        _drop_training_kernels(context)
        if (size := context.tokenizer.size) > context.vocab_size:
            raise ConfigError(f"The tokenizer has {size} ids, and the model only {context.vocab_size}. Give its own.")
        building.create_layout(context)
        yield context, building.create_compiler(context, Clock())


def open_writer(source: Source, log: Log) -> "Writer":
    from easylaunch.data.templates import named_template
    from easylaunch.generation.writer import Writer
    from easylaunch.hub.pretrained import Run

    with _opened(source, log) as (context, compiler):
        if source.template:
            context.tokenizer.chat_template = named_template(source.template, context.tokenizer)
        if isinstance(context.config.model, VisionLanguage):
            context.config.model.image_token(context)
        base = Run(source.saved, str(source.saved.folder)) if source.saved else context.pretrained
        generation = base.generation() if base else {}
        if ignored := ignored_keys(generation):
            log.warning(f"The generation config's {', '.join(ignored)} is not implemented, and has no effect.")
        writer = Writer(compiler, context.layout, context.tokenizer, generation, source.context)
        writer.hold(_weights(context, source.saved, by_layer=writer.has_cache))
    return writer


def open_painter(source: Source, log: Log, batch_size: int) -> "ImageModel":
    from easylaunch.generation.painting import ImageModel

    if source.template:
        raise ConfigError("data.chat_template has no effect on a model that makes images. Remove it.")
    with _opened(source, log) as (context, compiler):
        painter = ImageModel(
            compiler, context.layout, context.tokenizer, context.config.model.image_size, source.context
        )
        painter.weights, painter.batch_size = _weights(context, source.saved, by_layer=False), batch_size
    return painter


def _keep_in_compute_type(context: Context, source: Source) -> None:
    """Training keeps float32 weights for its small updates. Decoding would read twice the bytes for nothing."""
    from easylaunch.config.tree import with_value

    model, history = context.config.model, source.resolved.history.get(("model", "param_dtype"), [])
    # A recurrence's rates would lose too much.
    if isinstance(model, Network) and not isinstance(model, Recurrent) and len(history) <= (source.saved is not None):
        dtype = model.dtype_on(context.mesh.devices.flat[0].platform)
        param_dtype = model.param_dtype if dtype == "float32" else dtype
        context.config = with_value(context.config, ("model", "param_dtype"), param_dtype)


def _drop_training_kernels(context: Context) -> None:
    """FP8's scales would tie the requests in a batch together. A decoder attends to its cache, with no back end."""
    from easylaunch.config.tree import with_value

    model = context.config.model
    if isinstance(model, Network):
        context.config = with_value(context.config, ("model", "matmul"), "default")
    if type(model) is Transformer and model.attention == "auto":
        context.config = with_value(context.config, ("model", "attention"), "blockwise")


def _weights(context: Context, saved: Saved | None, by_layer: bool) -> dict[str, Any]:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    from easylaunch.hub.names import STACK
    from easylaunch.training.restoring import restore_hooks
    from easylaunch.training.state import State
    from easylaunch.training.weights import load_weights

    layout, hooks = context.layout, restore_hooks(saved, context.layout, context.config.hooks) if saved else {}
    weights = State(load_weights(context, saved), {}, None, hooks=hooks).eval_weights
    for name in [name for name in weights if by_layer and name.startswith(STACK)]:
        sharding = NamedSharding(layout.mesh, PartitionSpec(*layout.shapes[name].sharding.spec[1:]))
        weights[name] = jax.block_until_ready(jax.jit(list, out_shardings=sharding)(weights[name]))
    return weights
