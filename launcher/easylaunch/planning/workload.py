"""What a run has to store and compute, independent of the mesh. It is read from the real model."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from easylaunch.models.settings.score_head import SCORE, known_labels
from easylaunch.models.transformer import CausalLM
from easylaunch.objectives.settings import Classify, Distill, NextToken
from easylaunch.objectives.terms import minimized, terms, training_loss
from easylaunch.optim.optimizers import Muon
from easylaunch.optim.updater import Updater
from easylaunch.parallel.rules import Rule, partition
from easylaunch.parallel.settings import AXES
from easylaunch.planning.layer_sizes import LayerSizes, average_and_largest
from easylaunch.reporting.log import Log
from easylaunch.schema.config import Config
from easylaunch.schema.training import EMA
from easylaunch_kernels.backends import BACKENDS
from easylaunch_kernels.grouped import objection
from easylaunch_kernels.target import Target

LAYERWISE_COPIES, _MUON_COPIES = 0.35, 2.85
"""`Workload.update_copies` for an optimizer that unstacks the layers, and for Muon."""


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """The shape of the weight in one layer."""
    layers: int
    """The number of layers stacked in this weight, or 0 if it is not stacked."""
    itemsize: int
    density: int
    """Parameters per stored element: 2 for four-bit weights, and 0 for a quantization scale."""
    is_trained: bool
    rule: Rule
    state_itemsize: float
    """Bytes of optimizer state per element. That state is sharded like the weight."""
    active_share: float = 1.0
    """The fraction that one token is multiplied by, which is below 1 for routed experts."""

    @property
    def is_routed(self) -> bool:
        return ".experts." in self.name

    @property
    def size(self) -> int:
        return math.prod(self.shape) * max(self.layers, 1)


class WeightShard(NamedTuple):
    """One device's part of a weight. `own` is the number of elements that the device stores."""

    weight: Weight
    own: float
    gathered: float
    """The number of parameters that the device holds while it computes, after the all-gather."""
    multiplied: float
    """The number of parameters that each of the device's tokens is multiplied by."""


class Generation(NamedTuple):
    """What a run generates before each update."""

    replies: int
    """To each prompt."""
    largest_group: int
    """The most replies to a prompt, in training or evaluation. A replica's cache must hold them together."""
    tokens: int
    """The most in a reply."""
    cache: tuple[tuple[int, bool], ...]
    """The bytes of each array of one reply's cache, and whether the tensor axis shards it."""
    concurrent: int | str
    """objective.concurrent_replies"""


@dataclass(frozen=True)
class Workload:
    weights: tuple[Weight, ...]
    parameters: int
    other_state: int
    """Bytes of optimizer state that are replicated on every device."""
    update_copies: float
    """Float32 copies of the trained weights that the optimizer makes as it works."""
    copies: float
    """Float32 copies of the trained weights that are held outside the step: an EMA, or a live reference model."""
    batch_size: int
    """Rows in an update. For replies, one for each."""
    length: int
    """Tokens in a row, or 1."""
    itemsize: int
    """Bytes per element of the activations."""
    decoder: Any
    """The built-in decoder's settings, with `attention` and `scan_layers` as in the config. None for other models."""
    row_bytes: int
    """For models other than the built-in decoder: the bytes per row that are saved for the backward pass."""
    fuses_loss: bool
    """Whether the loss computes its gradient in the forward pass."""
    extra_passes: int
    """Forward passes in addition to the step's own, for a live reference model."""
    patches_per_token: float = 0
    """The patches that an image encoder processes, per token of the row."""
    most_rows: int = 2**62
    """The largest micro-batch that auto may choose."""
    generation: Generation | None = None
    teachers: tuple[Weight, ...] = ()
    """The weights of the frozen models that the step runs."""
    reward_models: tuple[Weight, ...] = ()
    _shards: dict[Any, list[WeightShard]] = field(default_factory=dict, init=False, repr=False)

    def shards(self, mesh: Mapping[str, int]) -> list[WeightShard]:
        if (key := tuple(mesh.values())) not in self._shards:
            self._shards[key] = [shard_of(weight, mesh) for weight in self.weights]
        return self._shards[key]

    @property
    def loaded_rows(self) -> int:
        """train.batch_size"""
        return self.batch_size // (self.generation.replies if self.generation else 1)

    @property
    def head(self) -> str | None:
        if self.decoder and self.decoder.labels:
            return SCORE
        return self.decoder and ("model.embed_tokens.weight" if self.decoder.tie_word_embeddings else "lm_head.weight")

    @functools.cached_property
    def layer_sizes(self) -> tuple[LayerSizes, LayerSizes]:
        """Those of the average layer, and the largest."""
        return average_and_largest(self.decoder, self.length)

    @functools.cached_property
    def has_groups(self) -> bool:
        return len(set(self.decoder.types_by_layer)) > 1 or bool(self.decoder.nope_layers)

    @functools.cached_property
    def expert_share(self) -> float:
        """The fraction of the layers that have experts."""
        return float(len(self.decoder.expert_layers) / self.decoder.num_hidden_layers)

    @functools.cached_property
    def most_tensor_devices(self) -> int:
        """The largest tensor axis that evenly shards the heads and the MLPs."""
        decoder = self.decoder
        sizes = [decoder.num_attention_heads]
        if decoder.linear_layers:
            sizes.append(decoder.linear_num_key_heads)
        if self.expert_share < 1:
            sizes.append(decoder.intermediate_size)
        if self.expert_share:
            sizes.append(decoder.moe_intermediate_size)
        return math.gcd(*sizes)

    @functools.cached_property
    def trained(self) -> int:
        return sum(weight.size for weight in self.weights if weight.is_trained)


def shard_of(weight: Weight, mesh: Mapping[str, int]) -> WeightShard:
    axes = [axis for entry in partition(weight.rule, weight.shape, mesh, "", []) for axis in entry or ()]
    per_token = weight.size * weight.density / (mesh["tensor"] if "tensor" in axes else 1)
    # Experts stay on their own devices. For any other weight, the expert axis is more of fsdp.
    gathered = per_token / (mesh["expert"] if weight.is_routed else 1)
    own = weight.size / math.prod(mesh[axis] for axis in axes)
    return WeightShard(weight, own, gathered, per_token * weight.active_share)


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
