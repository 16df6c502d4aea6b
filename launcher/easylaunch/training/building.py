"""Builds the model and its step as shapes alone. That needs no data, no weights and no real device."""

import re
from typing import Any

import jax
import numpy as np
from flax import nnx

from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.hub.quantizing import is_rounded
from easylaunch.models.language import LanguageModel
from easylaunch.models.layers import use_fp8
from easylaunch.models.layout import Layout
from easylaunch.models.lora import attach
from easylaunch.models.quantization import CODES, FORMATS
from easylaunch.models.settings import LanguageNetwork, Network
from easylaunch.optim.transforms import Schedule
from easylaunch.optim.updater import Updater
from easylaunch.parallel.pieces import batch_devices
from easylaunch.reporting.log import Log
from easylaunch.training.clock import Clock
from easylaunch.training.compiling import Compiler, Program
from easylaunch.training.step import train_step
from easylaunch_kernels import fp8
from easylaunch_kernels.target import Target, target


def create_layout(context: Context) -> Layout:
    lora, is_first = context.config.lora, not hasattr(context, "layout")
    token_ids = _token_ids(context) if lora.rank and lora.tokens else []
    with jax.set_mesh(context.mesh):
        check_matmul(context.config.model, target())

    def build(seed: jax.Array) -> Any:
        context.rngs = nnx.Rngs(jax.random.key(seed))
        model = context.config.model.create(context)
        if lora.rank and isinstance(model, nnx.Module):
            attach(model, lora, token_ids, context.rngs)
        if format := getattr(context.config.model, "quantization", None) if isinstance(model, LanguageModel) else None:
            model.quantize(FORMATS[format], stays=lambda name: bool(lora.rank) and lora.trains(name))
        if isinstance(context.config.model, Network) and context.config.model.matmul == "fp8":
            use_fp8(model)
        return model

    context.layout = Layout(build, context.mesh, context.config.mesh.rules)
    context.layout.check_patterns("lora.also_train", lora.also_train if lora.rank else ())
    for notice in context.layout.notices if is_first else ():
        context.log.info(notice)
    if is_first and isinstance(model := context.config.model, LanguageNetwork) and model.quantization:
        _check_rounding(context.layout, context.log)
    return context.layout


def check_matmul(model: Any, device: Target) -> None:
    if isinstance(model, Network) and model.matmul == "fp8" and (fault := fp8.objection(device)):
        raise ConfigError(f"model.matmul fp8 {fault}, which the {device.kind} is not. Remove it.")


def _check_rounding(layout: Layout, log: Log) -> None:
    if not any(name.endswith(CODES) for name in layout.shapes):
        raise ConfigError("lora.also_train leaves model.quantization no matrix to round. Remove one of the two.")
    if whole := [name.split(".")[-2] for name in layout.shapes if is_rounded(name, layout.member_rank(name))]:
        log.info(f"Not quantized in any layer, since lora.also_train names it in one: {', '.join(whole)}.")


def _token_ids(context: Context) -> list[int]:
    known = context.tokenizer.for_transformers.get_vocab()
    if unknown := [token for token in context.config.lora.tokens if token not in known]:
        raise ConfigError(f"lora.tokens: {unknown[0]!r} is not a token. Spell it as the tokenizer's vocabulary does.")
    context.facts["token_ids"] = sorted({known[token] for token in context.config.lora.tokens})
    return list(context.facts["token_ids"])


def create_compiler(context: Context, clock: Clock) -> Compiler:
    config = context.config
    return Compiler(context.mesh, getattr(config.model, "precision", "default"), config.train.deterministic, clock)


def _on_host(rate_after: Any) -> Any:
    """A schedule written with jax.numpy would otherwise queue behind the steps on the accelerator."""
    if not callable(rate_after):
        raise ConfigError(f"The scheduler's create gave a {type(rate_after).__name__}. Return a function of the step.")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return rate_after

    def on_cpu(step: int) -> Any:
        with jax.default_device(cpu):
            return rate_after(step)

    return on_cpu


def create_updater(context: Context, schedule: Any = None) -> Updater:
    config, layout = context.config, context.layout
    context.schedule = schedule = schedule or Schedule(_on_host(config.scheduler.create(context)))
    layout.check_patterns("optimizer.no_decay", getattr(config.optimizer, "no_decay", ()))
    layout.check_patterns("train.freeze", config.train.freeze)

    def is_trained(weight: str) -> bool:
        return config.lora.trains(weight) and not any(re.search(pattern, weight) for pattern in config.train.freeze)

    clip_norm = getattr(config.optimizer, "clip_norm", None)
    return Updater(config.optimizer.create(context), schedule, layout, is_trained, clip_norm)


def micro_batches(context: Context) -> int:
    """As many as the step has, once that is built."""
    train, devices = context.config.train, batch_devices(context.mesh)
    rows = context.choices.get("micro_batch_size")
    return train.batch_size // devices // rows if rows else train.micro_batches(devices)


def create_step(context: Context, compiler: Compiler, objective: Any, updater: Updater) -> Program:
    count = micro_batches(context)
    context.choices["micro_batch_size"] = context.config.train.batch_size // batch_devices(context.mesh) // count
    return train_step(compiler, objective, updater, count, context.config.log.grad_norms)


def abstract_batch(objective: Any, layout: Layout, row: dict[str, Any], size: int) -> dict[str, Any]:
    """`row` is any batch of the data's. What the loader and the objective's preparation add is added."""
    arrays = row | {"valid": np.ones(0, bool)}
    batch = {
        name: jax.ShapeDtypeStruct((size, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
        for name, array in arrays.items()
    }
    with jax.set_mesh(layout.mesh):
        if hasattr(objective, "prepare"):
            batch |= jax.eval_shape(
                lambda weights, rows: objective.prepare(layout.model(weights), rows), layout.shapes, batch
            )
    return {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in batch.items()}


def abstract_arguments(updater: Updater) -> tuple[Any, ...]:
    """What the step takes after the batch."""
    frozen = {name: shape for name, shape in updater.layout.shapes.items() if name not in updater.trainable}
    scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in ("uint32", "uint32", "float32"))
    return updater.trainable, updater.shapes, frozen, *scalars
