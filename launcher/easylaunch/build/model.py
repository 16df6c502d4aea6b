"""Builds a model from its settings as shapes only, with no weights and no run. Every command uses this."""

from typing import Any

import jax
from flax import nnx

from easylaunch.build.clock import Clock
from easylaunch.build.compiling import Compiler
from easylaunch.config.tree import dotted
from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.hub.checkpoint import weight_names
from easylaunch.hub.quantizing import is_rounded
from easylaunch.models.language import LanguageModel
from easylaunch.models.layers import members_by_path, use_fp8
from easylaunch.models.layout import Layout
from easylaunch.models.lora import attach
from easylaunch.models.quantization import CODES, FORMATS
from easylaunch.models.settings import KINDS, LanguageNetwork, Network
from easylaunch.models.settings.score_head import SCORE
from easylaunch.reporting.log import Log
from easylaunch_kernels import fp8
from easylaunch_kernels.target import Target, target


def build_model(context: Context, announce: bool = True) -> Layout:
    """Builds the model's `Layout`, with LoRA, quantization and fp8 applied.

    With `announce`, logs notices about how the weights are sharded and quantized.
    """
    lora = context.config.lora
    token_ids = _token_ids(context) if lora.rank else []
    with jax.set_mesh(context.mesh):
        check_matmul(context.config.model, target())

    def build(seed: jax.Array) -> Any:
        context.rngs = nnx.Rngs(jax.random.key(seed))
        model = context.config.model.create(context)
        if lora.rank and isinstance(model, nnx.Module):
            _compare_with_base(context, model)
            if isinstance(model, LanguageModel) and model.score is not None:
                context.record.new_weights = sorted({*context.record.new_weights, SCORE})
            attach(model, lora, token_ids, set(context.record.new_weights), context.rngs)
        if isinstance(model, LanguageModel) and (format := getattr(context.config.model, "quantization", None)):
            new = set(context.record.new_weights)
            model.quantize(FORMATS[format], skip=lambda name: bool(lora.rank) and lora.trains(name, new))
        if isinstance(context.config.model, Network) and context.config.model.matmul == "fp8":
            use_fp8(model)
        return model

    layout = Layout(build, context.mesh, context.config.mesh.rules)
    layout.check_patterns("lora.also_train", lora.also_train if lora.rank else ())
    if announce:
        for notice in layout.notices:
            context.log.info(notice)
        if isinstance(model := context.config.model, LanguageNetwork) and model.quantization:
            _check_rounding(layout, context.record.new_weights, context.log)
    return layout


def _compare_with_base(context: Context, model: nnx.Module) -> None:
    """Records which weights only the model has, and which only its base has. A user's part or subclass has such."""
    settings = context.config.model
    is_built_in = type(settings) in KINDS.values() and not getattr(settings, "parts", None)
    if is_built_in or (base := context.pretrained) is None:
        return
    members = members_by_path(model)
    ours = {
        member
        for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        for member in members(dotted(path), weight.shape[0] if weight.shape else 0)
    }
    theirs = weight_names(base)
    context.record.new_weights, context.record.unused_base_weights = sorted(ours - theirs), sorted(theirs - ours)


def check_matmul(model: Any, device: Target) -> None:
    if isinstance(model, Network) and model.matmul == "fp8" and (fault := fp8.objection(device)):
        raise ConfigError(f"model.matmul fp8 {fault}, which the {device.kind} is not. Remove it.")


def _check_rounding(layout: Layout, new: list[str], log: Log) -> None:
    if not any(name.endswith(CODES) for name in layout.shapes):
        raise ConfigError("lora.also_train leaves model.quantization no matrix to round. Remove one of the two.")
    pretrained = (name for name in layout.shapes if layout.members(name)[0] not in new)
    if whole := [name.split(".")[-2] for name in pretrained if is_rounded(name, layout.member_rank(name))]:
        log.info(f"Not quantized in any layer, since lora.also_train names it in one: {', '.join(whole)}.")


def _token_ids(context: Context) -> list[int]:
    """Records and returns the ids of lora.tokens, plus the token ids that the run has chosen or inherited."""
    tokens = context.config.lora.tokens
    known = context.tokenizer.for_transformers.get_vocab() if tokens else {}
    if unknown := [token for token in tokens if token not in known]:
        raise ConfigError(f"lora.tokens: {unknown[0]!r} is not a token. Spell it as the tokenizer's vocabulary does.")
    context.record.token_ids = sorted({*(known[token] for token in tokens), *context.record.token_ids})
    return list(context.record.token_ids)


def build_compiler(context: Context, clock: Clock) -> Compiler:
    config = context.config
    return Compiler(context.mesh, getattr(config.model, "precision", "default"), config.train.deterministic, clock)
