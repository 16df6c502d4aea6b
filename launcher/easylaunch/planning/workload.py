"""What a run has to store and compute, independent of the mesh."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from easylaunch.models.settings.score_head import SCORE
from easylaunch.parallel.rules import Rule, partition
from easylaunch.planning.layer_sizes import LayerSizes, average_and_largest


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
