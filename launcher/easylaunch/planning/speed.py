"""How long a step takes, by a model of compute and communication. No accelerator has been timed against it."""

import math
from typing import NamedTuple

from easylaunch.hardware.chips import Chip, Hardware
from easylaunch.hardware.topology import spans
from easylaunch.planning.memory import (
    bytes_per_token,
    concurrent_replies,
    is_ring,
    is_scanned,
    mlp_features,
    replica_bytes,
    routed_rows,
)
from easylaunch.planning.strategy import Strategy
from easylaunch.planning.workload import Weight, Workload, shard_of

RANGE = 0.8, 1.5
"""The low and high factors that turn the estimated time into the range to expect."""
# The fractions of peak FLOP/s that large matmuls, attention kernels and plain attention reach.
_PRODUCTS, _KERNEL, _PLAIN_ATTENTION = 0.7, 0.35, 0.12
_FP8_SPEEDUP, _FP8_TRAFFIC = 1.7, 1.7
"""fp8's speedup of the layers' matmuls, and its factor on element-wise work, for scaling, rounding and transposing."""
_STACKING = 5
"""How often a scan on a GPU moves each byte that it keeps for the backward pass."""
_GROUPED = 0.8
"""The speed of a grouped matmul, as a fraction of a dense one's."""
_DELTA_RULE = 0.05
"""The fraction of peak FLOP/s that the delta rule reaches: its products are small, and its chunks run in turn."""
_LATENCY = 10e-6
_DISPATCH = 200e-6
"""The host's time to start one layer's program in decoding."""
_RESHARDING = 1.03
"""The slowdown from each of the sequence and tensor axes, which add copies and make the matmuls narrower."""


class Seconds(NamedTuple):
    compute: float
    communication: float
    """The communication time that does not overlap with compute."""

    generation: float = 0

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.generation


def _gather(hardware: Hardware, strategy: Strategy, axes: tuple[str, ...], size: float, calls: int) -> float:
    """Seconds to all-gather `size` bytes in total over the mesh `axes`, in `calls` separate collectives.

    A reduce-scatter costs the same, and an all-reduce twice that.
    """
    across = math.prod(spans(strategy.mesh, hardware.nodes)[axis] for axis in axes)
    within = math.prod(strategy.mesh[axis] for axis in axes) // across
    chip = hardware.chip
    sending = max((1 - 1 / within) / chip.link_gb_s, (1 - 1 / across) / (within * chip.network_gb_s))
    return size * sending / 1e9 + calls * _LATENCY * (math.log2(within) + 3 * math.log2(across))


def step_seconds(work: Workload, hardware: Hardware, strategy: Strategy) -> Seconds:
    chip = hardware.chip
    shards = work.shards(strategy.mesh)
    count = strategy.micro_batches(work.batch_size)
    tokens = strategy.tokens(work.length)
    trained = [one for one in shards if one.weight.is_trained]

    # One micro-batch. Few tokens do not fill the matrix units.
    products = 2 * tokens * sum(one.multiplied * _passes(work, strategy, one.weight) for one in shards)
    products += 2 * tokens * sum(shard_of(one, strategy.mesh).multiplied for one in work.teachers)
    if work.decoder and work.decoder.matmul == "fp8" and chip.platform == "gpu":
        in_layers = sum(one.multiplied * _passes(work, strategy, one.weight) for one in shards if one.weight.layers)
        products -= 2 * tokens * in_layers * (1 - 1 / _FP8_SPEEDUP)
    if work.decoder and work.expert_share:  # An expert sees far fewer tokens than the other matrices do.
        each = tokens * strategy.expert * work.decoder.num_experts_per_tok / work.decoder.num_experts
        routed = sum(one.multiplied * _passes(work, strategy, one.weight) for one in shards if one.weight.is_routed)
        products += 2 * tokens * routed * ((each + 256) / each * tokens / (tokens + 256) / _GROUPED - 1)
    moved = sum(2 * one.own * (one.weight.itemsize + work.itemsize) for one in shards)
    if work.decoder and not work.decoder.labels:  # The loss reads its float32 logits twice, and writes their gradient.
        moved += tokens * work.decoder.vocab_size / strategy.tensor * (8 + work.itemsize)
    moved += (12 if count > 1 else 4) * sum(one.own for one in trained)
    compute = products / (_peak_flops(work, chip) * _PRODUCTS * tokens / (tokens + 256))
    compute += moved / (chip.memory_gb_s * 1e9)
    more, hideable, exposed = _in_layers(work, hardware, strategy, tokens) if work.decoder else (0, 0, 0)
    resharded_axes = [size for size in (strategy.sequence, strategy.tensor) if size > 1]
    compute = (compute + more) * _RESHARDING ** len(resharded_axes)
    calls = 3 * max(1, *(weight.layers for weight in work.weights))
    for is_routed, axes in ((False, ("fsdp", "expert", "sequence")), (True, ("fsdp", "sequence"))):
        if own := [one for one in shards if one.weight.is_routed == is_routed]:
            gathered = work.itemsize * sum(one.gathered * _passes_without_remat(work, one.weight) for one in own)
            hideable += _gather(hardware, strategy, axes, gathered, calls)
    exposed += max(hideable - compute, 0) + (1 - _overlap(work, chip, strategy)) * min(hideable, compute)

    update = sum(one.own * (8 + 2 * one.weight.itemsize + 2 * one.weight.state_itemsize) for one in trained)
    summing = 2 * _gather(hardware, strategy, ("data",), 4 * sum(one.own for one in trained), 1)
    generation = _generation(work, hardware, strategy) if work.generation else 0
    return Seconds(count * compute + update / (chip.memory_gb_s * 1e9), count * exposed + summing, generation)


def _generation(work: Workload, hardware: Hardware, strategy: Strategy) -> float:
    """Seconds to decode replies of the full length. Each token reads the weights, and on average half of the cache."""
    assert work.generation is not None
    chip, at_once = hardware.chip, concurrent_replies(work, hardware, strategy)
    weights, each = replica_bytes(work, strategy)
    reading = (weights + at_once * each / 2) / (chip.memory_gb_s * 1e9 * _PRODUCTS)
    products = 2 * at_once * sum(one.multiplied for one in work.shards(strategy.mesh)) / _peak_flops(work, chip)
    layers = max(weight.layers for weight in work.weights)
    activations = 2 * layers * at_once * work.itemsize * (work.decoder.hidden_size if work.decoder else 0)
    exchanges = 2 * _gather(hardware, strategy, ("tensor", "expert", "sequence"), activations, 2 * layers)
    each_token = max(reading, products / _PRODUCTS, layers * _DISPATCH) + exchanges
    return each_token * work.generation.tokens * work.batch_size / (strategy.data * strategy.fsdp * at_once)


def _overlap(work: Workload, chip: Chip, strategy: Strategy) -> float:
    """The fraction of the weights' communication that overlaps with compute, based on XLA's schedules for GPUs.

    A scan cannot gather across the end of a layer, and no gather can span another collective in the layer.
    """
    if chip.platform != "gpu" or not work.decoder:
        return 0.75
    if strategy.expert * strategy.sequence * strategy.tensor > 1:
        return 0.3 if is_scanned(work, chip.platform, strategy) else 0.6
    return 0.85 if is_scanned(work, chip.platform, strategy) else 0.97


def _peak_flops(work: Workload, chip: Chip) -> float:
    return chip.tflops * 1e12 / (2 if work.itemsize == 4 and chip.platform != "cpu" else 1)


def _passes_without_remat(work: Workload, weight: Weight) -> int:
    """The uses of `weight` in a step: each forward pass, the input's gradient and, if it trains, its own gradient."""
    return (3 if weight.is_trained else 2) + work.extra_passes


def _passes(work: Workload, strategy: Strategy, weight: Weight) -> float:
    """Matmuls with `weight` per token, including any that is recomputed."""
    if work.decoder and not weight.layers and weight.name != work.head:
        return 0
    is_widening = "gate_proj" in weight.name or "up_proj" in weight.name
    is_recomputed = strategy.remat == "full" or (strategy.remat == "selective" and is_widening)
    if weight.name == work.head:
        is_recomputed = not work.fuses_loss
    passes = _passes_without_remat(work, weight)
    if is_recomputed:
        passes += 1
    uses = work.patches_per_token if weight.name.startswith("vision_model.") else 1
    return uses * passes


def _in_layers(work: Workload, hardware: Hardware, strategy: Strategy, tokens: float) -> tuple[float, float, float]:
    """Seconds in the layers: (attention and element-wise work, communication they can hide, other communication)."""
    decoder, chip = work.decoder, hardware.chip
    layers = decoder.num_hidden_layers
    layer = work.layer_sizes[0]
    queries, keys, others = (size / strategy.tensor for size in (layer.queries, layer.keys, layer.others))
    forwards = (2 if strategy.remat == "full" else 1) + work.extra_passes
    ring = is_ring(work, hardware, strategy)
    share = _PLAIN_ATTENTION if ring or decoder.attention in ("vanilla", "sdpa", "blockwise") else _KERNEL
    flops = 4 * layer.attention_products * (forwards + 2.5) / share
    flops += 10 * layer.state * (forwards + 3) / _DELTA_RULE  # About five products with a matrix of the state's size.
    attention = layers * tokens * flops / strategy.tensor / _peak_flops(work, chip)
    stream = layers * tokens * work.itemsize  # For each feature of an activation.
    passes = 3 if strategy.remat == "none" else 4
    touched = passes * (12 * decoder.hidden_size + 5 * mlp_features(work, strategy)[0] + 5 * others)
    routed = work.expert_share * routed_rows(work, strategy) * decoder.hidden_size
    touched += passes * routed * (8 if strategy.expert > 1 else 4)
    if decoder.matmul == "fp8":
        touched *= _FP8_TRAFFIC
    if chip.platform == "gpu" and is_scanned(work, chip.platform, strategy):
        touched += _STACKING * bytes_per_token(work, chip.platform, strategy)[0] / work.itemsize
    sums = 2 * forwards + 2
    exposed = 2 * _gather(hardware, strategy, ("tensor",), sums * stream * decoder.hidden_size, sums * layers)
    resharded = (forwards + 1) * stream * (2 * (queries + keys) + others)
    exposed += _gather(hardware, strategy, ("sequence",), resharded, 8 * layers)
    exchanges = 2 * forwards + 3  # The backward pass sends the tokens out again, and their gradients both ways.
    exposed += _gather(hardware, strategy, ("expert",), exchanges * stream * routed, exchanges * layers)
    round_trips = (forwards + 3) * stream * 2 * keys * strategy.sequence
    hideable = _gather(hardware, strategy, ("sequence",), round_trips, layers * strategy.sequence) if ring else 0
    return attention + stream * touched / (chip.memory_gb_s * 1e9), hideable, exposed
