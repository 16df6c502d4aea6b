"""Reads a run's `Workload` from its real model, optimizer and objective, without allocating them."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from easylaunch.build.model import build_model, check_matmul
from easylaunch.build.optimizer import build_schedule, build_updater
from easylaunch.build.step import largest_micro_batch
from easylaunch.build.step_inputs import abstract_arguments, abstract_batch, blank_inputs, step_row
from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.data.images.pairs import blank_pairs, image_size_of
from easylaunch.data.images.tiling import Tiling
from easylaunch.data.iterable import blank
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.rows import as_data
from easylaunch.data.settings import Examples, Files, ImagePairs, Labelled, Preference, Synthetic, Unpaired
from easylaunch.errors import ConfigError
from easylaunch.hardware.chips import Chip
from easylaunch.models.attention import needs_of
from easylaunch.models.layout import Layout
from easylaunch.models.parts import can_cache
from easylaunch.models.settings import ImageTransformer, Network, Transformer, VisionLanguage
from easylaunch.models.settings.score_head import known_labels
from easylaunch.models.transformer import CausalLM
from easylaunch.objectives.settings import Classify, Distill, NextToken
from easylaunch.objectives.terms import minimized, terms, training_loss
from easylaunch.optim.optimizers import Muon
from easylaunch.optim.updater import Updater
from easylaunch.parallel.settings import AXES
from easylaunch.planning.workload import Generation, Weight, Workload
from easylaunch.reporting.log import Log
from easylaunch.schema.config import Config
from easylaunch.schema.training import EMA
from easylaunch_kernels.backends import BACKENDS
from easylaunch_kernels.grouped import objection
from easylaunch_kernels.target import Target

LAYERWISE_COPIES, _MUON_COPIES = 0.35, 2.85
"""`Workload.update_copies` for an optimizer that unstacks the layers, and for Muon."""


def widest_row(context: Context) -> dict[str, Any]:
    """An empty batch with the shapes of the widest row. Only the user's own data type has to be created for this."""
    data = context.config.data
    if isinstance(data, ImagePairs):
        row = blank_pairs(0, image_size_of(context), data.seq_len)
    elif isinstance(data, Files | Mix | Synthetic):
        row = _widest_token_row(data, context.config.model)
    else:
        row = blank(as_data(data.create(context)).train)
    context.row = {name: array.shape[1:] for name, array in row.items()}
    if "label" in row and isinstance(context.config.objective, Classify) and not known_labels(context):
        context.record.shape["labels"] = ["0", "1"]  # The data is not read, and the head is too small to matter.
    return step_row(context, row)


def _widest_token_row(data: Files | Mix | Synthetic, model: Any) -> dict[str, np.ndarray]:
    sources = list(data.members().values()) if isinstance(data, Mix) else [data]
    has_pairs = any(isinstance(source, Preference) for source in sources)
    length = 2 * int(data.seq_len) if has_pairs else int(data.seq_len)
    row: dict[str, np.ndarray] = {name: np.zeros((0, length), np.int32) for name in ("inputs", "targets", "positions")}
    has_labels = any(isinstance(source, Labelled | Unpaired) for source in sources)
    if has_pairs or has_labels or any(getattr(source, "packing", False) for source in sources):
        row["segments"] = np.zeros((0, length), np.int32)
    row["mask"] = np.zeros((0, length), bool)
    if any(isinstance(source, Unpaired) for source in sources):
        row |= {f"kl_{name}": array for name, array in row.items()}
    if has_labels:
        row["label"] = np.zeros((0, 1), np.int32)
    if has_pairs:
        row["pairs"] = np.zeros((0, 1), bool)
    if isinstance(model, VisionLanguage) and any(isinstance(source, Examples) for source in sources):
        row["pixels"] = np.zeros((0, Tiling(model).most_tiles(length), model.image_size, model.image_size, 3), np.uint8)
    return row


def trace_workload(config: Config, chip: Chip) -> Workload:
    """Builds the workload of `config` for `chip`. The model is traced on one local device, of whatever kind."""
    built, device = config, Target(chip.platform, chip.kind)
    if isinstance(config.model, Network):
        check_matmul(config.model, device)
        built = with_value(built, ("model", "dtype"), config.model.dtype_on(chip.platform))
        if config.model.remat == "auto" and config.model.kind != "transformer" and chip.platform != "cpu":
            built = with_value(built, ("model", "remat"), "selective")
    if isinstance(config.model, Transformer | ImageTransformer):
        built = with_value(built, ("model", "attention"), "blockwise")
    if isinstance(config.model, Transformer):
        if (kernel := config.model.experts_kernel) != "auto" and (fault := objection(kernel, device)):
            raise ConfigError(f"model.experts_kernel {kernel} {fault}. Use auto for the {chip.name}.")
        built = with_value(built, ("model", "experts_kernel"), "plain")
    context = Context(built, Log("none"))
    context.mesh = jax.make_mesh((1,) * len(AXES), AXES, (jax.sharding.AxisType.Auto,) * len(AXES))
    row = widest_row(context)
    context.total_steps = config.train.planned_steps(context.row_length) or 1
    context.layout = build_model(context)
    context.schedule = build_schedule(context)
    updater = build_updater(context)
    objective = config.objective.create(context)
    context.config = config
    if isinstance(config.model, Transformer) and config.model.attention != "auto":
        for kind in dict.fromkeys(config.model.layer_kinds):
            needs = needs_of(context, config.model.layer_config(kind), built.model.dtype)._replace(target=device)
            if fault := BACKENDS[config.model.attention].objection(needs):
                raise ConfigError(f"model.attention {config.model.attention} {fault}. Use auto for the {chip.name}.")
    return workload_of(context, updater, objective, row, chip.platform)


def is_built_in_decoder(context: Context) -> bool:
    """Whether the model is the built-in decoder, whose memory follows from its settings. Others need a trace."""
    model = context.layout.model(context.layout.shapes)  # type: ignore[arg-type]
    return type(model) is CausalLM and isinstance(context.config.model, Transformer) and not context.config.model.parts


def workload_of(context: Context, updater: Updater, objective: Any, row: dict[str, Any], platform: str) -> Workload:
    config, layout = context.config, context.layout
    rows = config.rows_per_step
    state, other_state = _state_bytes(updater)
    in_step = list(getattr(objective, "frozen_models", {}).values())
    beside = [model for model in context.frozen_models.values() if model not in in_step]
    decoder = None
    if is_built_in_decoder(context):
        model = layout.model(layout.shapes)  # type: ignore[arg-type]
        decoder = replace(model.model.config, attention=config.model.attention, scan_layers=config.model.scan_layers)
    is_live = getattr(objective, "prepares_each_batch", False) or getattr(config.data, "streaming", False)
    is_live = is_live or bool(config.replies_per_prompt)
    references = 1 if hasattr(objective, "prepare") and is_live else 0
    emas = [hook for hook in config.hooks.values() if isinstance(hook, EMA)]
    length = row["inputs"].shape[-1] if "inputs" in row else 1
    patches = 0
    if isinstance(config.model, ImageTransformer):
        length = config.model.patches + (row["text"].shape[1] if "text" in row else 0)
    elif isinstance(config.model, VisionLanguage) and "pixels" in row:
        patches = row["pixels"].shape[1] * (config.model.image_size // config.model.patch_size) ** 2
    if isinstance(config.optimizer, Muon):
        update_copies = _MUON_COPIES
    else:
        update_copies = 0 if updater.is_stackwise else LAYERWISE_COPIES
    row_bytes = 0
    if not decoder:  # Comparing two batch sizes cancels out what does not grow with the batch.
        doubled = _residual_bytes(objective, updater, row, 2 * rows)
        row_bytes = (doubled - _residual_bytes(objective, updater, row, rows)) // rows
    return Workload(
        _weights_of(layout, state),
        layout.size,
        other_state,
        update_copies=update_copies,
        copies=references + len(emas),
        batch_size=rows,
        length=length,
        itemsize=jax.numpy.dtype(decoder.dtype).itemsize if decoder else 4,
        decoder=decoder,
        row_bytes=row_bytes,
        fuses_loss=isinstance(config.objective, NextToken | Distill),
        extra_passes=references + int(hasattr(objective, "statistics")),
        patches_per_token=patches / length,
        most_rows=largest_micro_batch(context, platform) if config.replies_per_prompt else Workload.most_rows,
        generation=_generation(context) if config.replies_per_prompt else None,
        teachers=tuple(weight for model in in_step for weight in _weights_of(model.layout, {})),
        reward_models=tuple(weight for model in beside for weight in _weights_of(model.layout, {})),
    )


def _weights_of(layout: Layout, state_bytes: dict[str, int]) -> tuple[Weight, ...]:
    """`state_bytes` has the size of the optimizer's state for each weight that trains."""
    return tuple(
        Weight(
            name,
            layout.member_shape(name),
            shape.shape[0] if layout.is_stacked(name) else 0,
            shape.dtype.itemsize,
            layout.density[name],
            name in state_bytes,
            layout.rules[name],
            state_bytes.get(name, 0) / max(shape.size, 1),
            layout.active_share(name),
        )
        for name, shape in layout.shapes.items()
    )


def _generation(context: Context) -> Generation:
    model = context.layout.model(context.layout.shapes)  # type: ignore[arg-type]
    specs = []
    if can_cache(context.layout):
        body, length = model.model, context.row_length or 0
        specs = [
            one for owner in set(body.cache_owners) for one in body.cache_specs(body.layer_types[owner], length, 1024)
        ]
    cache = tuple((math.prod(one.shape) * jax.numpy.dtype(one.dtype).itemsize, "tensor" in one.axes) for one in specs)
    objective, sources = context.config.objective, context.config.data_sources.values()
    tokens = max(source.max_completion_length for source in sources)
    return Generation(objective.num_generations, objective.largest_group, tokens, cache, objective.concurrent_replies)


def _state_bytes(updater: Updater) -> tuple[dict[str, int], int]:
    """The bytes of optimizer state that are sharded like each weight, by its name, and the total of the rest."""
    found = dict.fromkeys(updater.trainable, 0)
    rest = 0
    for path, leaf in jax.tree.leaves_with_path(updater.shapes):
        if name := updater.layout.owner(path, leaf.shape):
            found[name] += leaf.size * leaf.dtype.itemsize
        else:
            rest += leaf.size * leaf.dtype.itemsize
    return found, rest


def _residual_bytes(objective: Any, updater: Updater, row: dict[str, Any], rows: int) -> int:
    """The bytes of the residuals that autodiff asks for. The compiler drops some."""
    layout = updater.layout

    def residuals(weights: Any, frozen: Any, batch: Any) -> Any:
        batch = blank_inputs(objective, layout, weights | frozen, batch)

        def loss(weights: Any) -> Any:
            return training_loss(minimized(terms(objective, layout.model(weights | frozen, batch["rng"][0]), batch)))

        return jax.vjp(loss, weights)[1]

    weights, _, frozen, *_ = abstract_arguments(updater, objective)
    batch = abstract_batch(objective, layout, row, rows)
    with jax.set_mesh(layout.mesh):
        found = jax.eval_shape(residuals, weights, frozen, batch)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(found))
