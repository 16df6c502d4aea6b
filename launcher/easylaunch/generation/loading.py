"""Loads a run, a folder or a hub model for generation."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.config.code import importable
from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.distributed.backend import start_backend
from easylaunch.errors import ConfigError, UsageError
from easylaunch.generation.model_ref import PROMPT_KEYS, ModelRef, has_score_head
from easylaunch.generation.settings import ignored_keys
from easylaunch.models.settings import Network, Transformer, VisionLanguage
from easylaunch.models.settings.recurrent import Recurrent
from easylaunch.reporting.log import Log
from easylaunch.runs.record import RunRecord

if TYPE_CHECKING:
    from easylaunch.build.compiling import Compiler
    from easylaunch.generation.generator import Generator
    from easylaunch.generation.image_sampler import ImageModel
    from easylaunch.generation.prompts import PromptDefaults
    from easylaunch.generation.scoring import Scorer


def chats(model_ref: ModelRef, generator: "Generator") -> bool:
    """Whether to treat a user's text as a chat message, rather than as a document to continue."""
    is_tuned = model_ref.checkpoint is None or model_ref.checkpoint.folder.record().chat_tokens is not None
    return bool(model_ref.template or (is_tuned and generator.tokenizer.chat_template))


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
    for key, value in zip(PROMPT_KEYS, values, strict=True):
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
    from easylaunch.generation import decoding_weights
    from easylaunch.hub.names import STACK

    layout = context.layout
    hooks = restore_hooks(checkpoint, layout, context.config.hooks) if checkpoint else {}
    weights = State(load_weights(context, checkpoint), {}, None, hooks=hooks).eval_weights
    if not by_layer:
        return weights
    for name in [name for name in weights if name.startswith(STACK)]:
        sharding = NamedSharding(layout.mesh, PartitionSpec(*layout.shapes[name].sharding.spec[1:]))
        weights[name] = jax.block_until_ready(decoding_weights.by_layer(weights[name], sharding, weights[name].dtype))
    return weights
