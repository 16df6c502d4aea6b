"""What a run has to hold and to compute, in a form that serves for any mesh. It is read from the real model."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.models.attention import needs_of
from easylaunch.models.settings import ImageTransformer, Network, Transformer, VisionLanguage
from easylaunch.models.transformer import CausalLM
from easylaunch.objectives.settings import NextToken
from easylaunch.objectives.terms import mean, minimized, terms
from easylaunch.optim.optimizers import Muon
from easylaunch.optim.updater import Updater
from easylaunch.parallel.chips import Chip
from easylaunch.parallel.rules import Rule, partition
from easylaunch.parallel.settings import AXES
from easylaunch.planning.rows import widest_row
from easylaunch.reporting.log import Log
from easylaunch.schema import Config
from easylaunch.training import building
from easylaunch.training.settings import EMA
from easylaunch_kernels.backends import BACKENDS
from easylaunch_kernels.target import Target

LAYERWISE_COPIES = 0.35


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Of one layer's."""
    layers: int
    """0 if it is not one of a stack."""
    itemsize: int
    density: int
    """Parameters for each stored number: 2 at four bits, and 0 for a scale."""
    is_trained: bool
    rule: Rule
    state_itemsize: float
    """Bytes of optimizer state for each of its numbers, which lie as they do."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * max(self.layers, 1)


class Shard(NamedTuple):
    """How many of a weight's numbers a device has."""

    weight: Weight
    own: float
    gathered: float
    """The parameters that it has while it computes."""


@dataclass(frozen=True)
class Workload:
    weights: tuple[Weight, ...]
    parameters: int
    other_state: int
    """Bytes of optimizer state that every device has whole."""
    update_copies: float
    """Float32 copies of the trained weights that the optimizer makes as it works."""
    copies: float
    """Float32 copies of the trained weights that are held beside the step."""
    batch_size: int
    length: int
    """Tokens in a row, or 1."""
    itemsize: int
    """Of the activations."""
    decoder: Any
    """The built-in decoder's settings, with `attention` and `scan_layers` as in the config. None for other models."""
    row_bytes: int
    """Of any other model: what the backward pass keeps of one row."""
    fuses_loss: bool
    """The loss forms its gradient in the forward pass."""
    extra_passes: int
    """Forward passes beside the step's, for a live reference."""
    patches_per_token: float = 0
    """What an image encoder takes."""
    _shards: dict[Any, list[Shard]] = field(default_factory=dict, init=False, repr=False)

    def shards(self, mesh: Mapping[str, int]) -> list[Shard]:
        if (key := tuple(mesh.values())) not in self._shards:
            self._shards[key] = [_shard(weight, mesh) for weight in self.weights]
        return self._shards[key]

    @property
    def head(self) -> str | None:
        return self.decoder and ("model.embed_tokens.weight" if self.decoder.tie_word_embeddings else "lm_head.weight")

    @functools.cached_property
    def keys_seen(self) -> float:
        """By a token on average, over all the layers."""
        spans = (min(window or self.length, self.length) for window in self.decoder.windows)
        return sum(span - span * span / (2 * self.length) for span in spans)

    @functools.cached_property
    def has_groups(self) -> bool:
        return len(set(self.decoder.windows)) > 1

    @functools.cached_property
    def trained(self) -> int:
        return sum(weight.size for weight in self.weights if weight.is_trained)


def _shard(weight: Weight, mesh: Mapping[str, int]) -> Shard:
    axes = [axis for entry in partition(weight.rule, weight.shape, mesh, "", []) for axis in entry or ()]
    kept = mesh["tensor"] if "tensor" in axes else 1
    return Shard(weight, weight.size / math.prod(mesh[axis] for axis in axes), weight.size * weight.density / kept)


def surveyed(config: Config, chip: Chip) -> Workload:
    """The model is traced on one device of this machine, whatever that is."""
    built = config
    if isinstance(config.model, Network):
        building.check_matmul(config.model, Target(chip.platform, chip.kind))
        built = with_value(built, ("model", "dtype"), config.model.dtype_on(chip.platform))
        if config.model.remat == "auto" and config.model.kind != "transformer" and chip.platform != "cpu":
            built = with_value(built, ("model", "remat"), "selective")
    if isinstance(config.model, Transformer | ImageTransformer):
        built = with_value(built, ("model", "attention"), "blockwise")
    context = Context(built, Log("none"))
    context.mesh = jax.make_mesh((1,) * len(AXES), AXES, (jax.sharding.AxisType.Auto,) * len(AXES))
    context.total_steps, row = config.train.steps or 1, widest_row(context)
    building.create_layout(context)
    updater, objective = building.create_updater(context), config.objective.create(context)
    context.config = config
    if isinstance(config.model, Transformer) and config.model.attention != "auto":
        needs = needs_of(context, config.model, built.model.dtype)._replace(target=Target(chip.platform, chip.kind))
        if fault := BACKENDS[config.model.attention].objection(needs):
            raise ConfigError(f"model.attention {config.model.attention} {fault}. Use auto for the {chip.name}.")
    return workload_of(context, updater, objective, row)


def workload_of(context: Context, updater: Updater, objective: Any, row: dict[str, Any]) -> Workload:
    config, layout, rows = context.config, context.layout, context.config.train.batch_size
    state, other_state = _state_bytes(updater)
    weights = tuple(
        Weight(
            name,
            shape.shape[layout.is_stacked(name) :],
            shape.shape[0] if layout.is_stacked(name) else 0,
            shape.dtype.itemsize,
            layout.density[name],
            name in updater.trainable,
            layout.rules[name],
            state.get(name, 0) / max(shape.size, 1),
        )
        for name, shape in layout.shapes.items()
    )
    model = layout.model(layout.shapes)  # type: ignore[arg-type]
    is_built_in = type(model) is CausalLM and isinstance(config.model, Transformer)
    decoder = None
    if is_built_in:
        decoder = replace(model.model.shape, attention=config.model.attention, scan_layers=config.model.scan_layers)
    is_live = getattr(objective, "prepares_each_batch", False) or getattr(config.data, "streaming", False)
    references = int(hasattr(objective, "prepare") and is_live)
    length, patches = row["inputs"].shape[-1] if "inputs" in row else 1, 0
    if isinstance(config.model, ImageTransformer):
        length = config.model.patches + (row["text"].shape[1] if "text" in row else 0)
    elif isinstance(config.model, VisionLanguage) and "pixels" in row:
        patches = row["pixels"].shape[1] * (config.model.image_size // config.model.patch_size) ** 2
    return Workload(
        weights,
        layout.size,
        other_state,
        update_copies=2.85 if isinstance(config.optimizer, Muon) else 0 if updater.is_stackwise else LAYERWISE_COPIES,
        copies=references + sum(isinstance(hook, EMA) for hook in config.hooks.values()),
        batch_size=config.train.batch_size,
        length=length,
        itemsize=jax.numpy.dtype(decoder.dtype).itemsize if decoder else 4,
        decoder=decoder,
        row_bytes=0
        if decoder
        else (_kept(objective, updater, row, 2 * rows) - _kept(objective, updater, row, rows)) // rows,
        fuses_loss=isinstance(config.objective, NextToken),
        extra_passes=references,
        patches_per_token=patches / length,
    )


def _state_bytes(updater: Updater) -> tuple[dict[str, int], int]:
    """By the weight that it lies with, and the rest."""
    found, rest = dict.fromkeys(updater.trainable, 0), 0
    for path, leaf in jax.tree.leaves_with_path(updater.shapes):
        if name := updater.layout.owner(path, leaf.shape):
            found[name] += leaf.size * leaf.dtype.itemsize
        else:
            rest += leaf.size * leaf.dtype.itemsize
    return found, rest


def _kept(objective: Any, updater: Updater, row: dict[str, Any], rows: int) -> int:
    """The bytes of the residuals that autodiff asks for. The compiler drops some."""
    layout = updater.layout

    def residuals(weights: Any, frozen: Any, batch: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), rows)

        def loss(weights: Any) -> Any:
            return mean(minimized(terms(objective, layout.model(weights | frozen, keys[0]), batch | {"rng": keys})))

        return jax.vjp(loss, weights)[1]

    weights, _, frozen, *_ = building.abstract_arguments(updater)
    batch = building.abstract_batch(objective, layout, row, rows)
    with jax.set_mesh(layout.mesh):
        found = jax.eval_shape(residuals, weights, frozen, batch)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(found))
