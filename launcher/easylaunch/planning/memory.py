"""Estimates the memory of one device at the peak of a step.

The weights and optimizer state are exact. The rest models the buffers that XLA assigns; docs/planning.md says how
closely.
"""

from typing import NamedTuple

from easylaunch.hardware.chips import Hardware
from easylaunch.objectives.settings import MOST_REPLIES
from easylaunch.parallel.dispatch import CAPACITY
from easylaunch.planning.strategy import Strategy
from easylaunch.planning.workload import Weight, Workload, shard_of
from easylaunch_kernels.delta import sizes_for
from easylaunch_kernels.loss import chunk_shape

_MARGIN = 0.12
"""The safety margin that a setting must leave to count as fitting, as a fraction of the inexact parts."""
_SORTED_COPIES, _EXCHANGED_COPIES = 3, 7
"""Copies of a token and of its gradient on their way to the experts and back: within a device, and between devices."""
_CACHE_ROOM = 0.9
"""The fraction of the memory up to which generation's cache may grow."""
_LOGIT_BYTES = 16
"""For each logit of a reply that is being sampled."""
_DELTA_NET_COPIES = 4
"""Copies of a delta net's projections, and of their gradients, in its backward pass."""
_PER_LAYER_COPIES = 4
"""Copies of each layer's own input in the compute dtype, counting what its norm and its gradient hold."""


class Memory(NamedTuple):
    """The parts of one device's peak memory, in bytes."""

    weights: float
    optimizer: float
    gradients: float
    activations: float
    loss: float
    buffers: float
    """Gathered weights, gradients on their way to other devices, and copies."""
    beside: float
    """What hooks, a live reference and reward models hold, outside the step."""
    cache: float = 0
    """While replies are generated."""

    @property
    def peak(self) -> int:
        return int(sum(self))

    def fits(self, hardware: Hardware) -> bool:
        scratch = self.gradients + self.activations + self.loss + self.buffers
        return self.peak + _MARGIN * scratch <= hardware.capacity


def is_ring(work: Workload, hardware: Hardware, strategy: Strategy) -> bool:
    decoder = work.decoder
    can_shard_heads = decoder.num_key_value_heads % (strategy.tensor * strategy.sequence) == 0
    is_chosen = decoder.attention == "auto" and (hardware.chip.platform == "cpu" or not can_shard_heads)
    return strategy.sequence > 1 and (decoder.attention == "ring" or is_chosen)


def is_scanned(work: Workload, platform: str, strategy: Strategy) -> bool:
    return bool(work.decoder.scans_on(platform, strategy.remat, strategy.mesh))


def _stored_bytes(weights: tuple[Weight, ...], strategy: Strategy) -> float:
    return sum(shard_of(weight, strategy.mesh).own * weight.itemsize for weight in weights)


def memory(work: Workload, hardware: Hardware, strategy: Strategy) -> Memory:
    """The larger of the two phases."""
    phases = [update_memory(work, hardware, strategy), generation_memory(work, hardware, strategy)]
    return max(filter(None, phases), key=sum)


def _resting(work: Workload, strategy: Strategy) -> Memory:
    """What a device holds between steps."""
    shards = work.shards(strategy.mesh)
    trained = [one for one in shards if one.weight.is_trained]
    return Memory(
        weights=sum(one.own * one.weight.itemsize for one in shards) + _stored_bytes(work.teachers, strategy),
        optimizer=sum(one.own * one.weight.state_itemsize for one in trained) + work.other_state,
        gradients=0,
        activations=0,
        loss=0,
        buffers=0,
        beside=4 * work.copies * sum(one.own for one in trained) + _stored_bytes(work.reward_models, strategy),
    )


def replica_bytes(work: Workload, strategy: Strategy) -> tuple[float, float]:
    """What generation holds on a device: its copy of the weights, which fsdp does not shard, and one reply's cache."""
    assert work.generation is not None
    shards = work.shards(strategy.mesh | {"fsdp": 1})
    weights = sum(one.own * min(one.weight.itemsize, work.itemsize) for one in shards)
    cache = sum(size / (strategy.tensor if is_sharded else 1) for size, is_sharded in work.generation.cache)
    return weights, cache + _LOGIT_BYTES * (work.decoder.vocab_size if work.decoder else 0)


def concurrent_replies(work: Workload, hardware: Hardware, strategy: Strategy) -> int:
    """The replies that each replica generates at once."""
    assert work.generation is not None
    most = work.generation.concurrent
    if isinstance(most, str):
        weights, each = replica_bytes(work, strategy)
        room = _CACHE_ROOM * hardware.capacity - _resting(work, strategy).peak - weights
        most = min(MOST_REPLIES, int(room / max(each, 1)))
    return max(min(most, work.batch_size // (strategy.data * strategy.fsdp)), work.generation.largest_group)


def generation_memory(work: Workload, hardware: Hardware, strategy: Strategy) -> Memory | None:
    if work.generation is None:
        return None
    weights, each = replica_bytes(work, strategy)
    resting = _resting(work, strategy)
    return resting._replace(
        weights=resting.weights + weights, cache=each * concurrent_replies(work, hardware, strategy)
    )


def update_memory(work: Workload, hardware: Hardware, strategy: Strategy) -> Memory:
    trained = [one for one in work.shards(strategy.mesh) if one.weight.is_trained]
    state = _resting(work, strategy)._replace(gradients=sum(one.own * one.weight.itemsize for one in trained))
    passes = _decoder_phases(work, hardware, strategy, state) if work.decoder else [_any_model(work, strategy, state)]
    if strategy.micro_batches(work.batch_size) > 1:
        total = 4 * sum(one.own for one in trained)
        passes = [one._replace(gradients=one.gradients + total) for one in passes]
    updating = state._replace(buffers=4 * work.update_copies * sum(one.own for one in trained))
    return max([updating, *passes], key=sum)


def _any_model(work: Workload, strategy: Strategy, state: Memory) -> Memory:
    spread = [one for one in work.shards(strategy.mesh) if one.own < one.gathered]
    gathered = max((2 * one.gathered * one.weight.itemsize / max(one.weight.layers, 1) for one in spread), default=0)
    return state._replace(activations=work.row_bytes * strategy.micro_batch_size, buffers=gathered)


def _decoder_phases(work: Workload, hardware: Hardware, strategy: Strategy, state: Memory) -> list[Memory]:
    """The decoder's memory at its two peaks: while the loss is computed, and in the backward pass of a layer."""
    decoder = work.decoder
    platform = hardware.chip.platform
    narrow = work.itemsize
    tokens = strategy.tokens(work.length)
    stacked = [one for one in work.shards(strategy.mesh) if one.weight.layers]
    kept, working = bytes_per_token(work, platform, strategy)
    saved = decoder.num_hidden_layers * tokens * kept

    # A TPU casts whole stacks of weights before the scan. Layers in repeating groups are reshaped, which copies them.
    copies = sum(one.own * narrow for one in stacked if one.weight.itemsize > narrow and platform == "tpu")
    if work.has_groups and platform == "gpu" and is_scanned(work, platform, strategy):
        copies += sum(one.own * one.weight.itemsize for one in stacked)
    # The running layer's gathered weights, and the gradients of those that train.
    gathered = sum(2 * one.gathered if one.weight.is_trained else one.gathered for one in stacked)
    in_layer = gathered / decoder.num_hidden_layers * narrow
    loss = _loss(work, platform, strategy, tokens)
    if platform == "gpu" and not is_scanned(work, platform, strategy):  # Gradients stay in the compute dtype.
        spared = sum(one.own * max(one.weight.itemsize - narrow, 0) for one in stacked if one.weight.is_trained)
        state = state._replace(gradients=state.gradients - spared)
    backward = state._replace(activations=saved + tokens * working, buffers=in_layer + copies)
    # The loss's few large buffers fragment the memory, and a sharded model's gradients fill the holes badly.
    holes: float = 0
    if platform == "gpu" and strategy.fsdp * strategy.expert * strategy.sequence > 1:
        holes = min(loss, state.gradients + tokens * working + in_layer) / 3
    hidden_states = 2 * tokens * decoder.hidden_size * narrow
    at_loss = state._replace(gradients=0, activations=saved + hidden_states, buffers=copies)
    return [at_loss._replace(loss=loss + holes), backward._replace(loss=holes)]


def bytes_per_token(work: Workload, platform: str, strategy: Strategy) -> tuple[float, float]:
    """Bytes per token: what each layer saves for the backward pass, and what the running layer needs on top."""
    decoder = work.decoder
    hidden = decoder.hidden_size
    wide, widest = mlp_features(work, strategy)
    heads = decoder.num_attention_heads / strategy.tensor
    layer, largest = work.layer_sizes
    scores = 4 * heads * work.length if decoder.attention in ("vanilla", "sdpa") else 0
    attended = layer.attended if platform == "tpu" else layer.queries
    kept = hidden + _PER_LAYER_COPIES * decoder.hidden_size_per_layer_input
    if strategy.remat != "full":
        states = 4 / work.itemsize * layer.state / sizes_for(platform).span
        kept += (layer.queries + 2 * layer.keys + attended + layer.others + states) / strategy.tensor + hidden
    in_mlp = (5.5 if decoder.gated_mlp else 3.5) * widest
    in_delta_net = _DELTA_NET_COPIES * largest.others / strategy.tensor if largest.state else 0
    working = work.itemsize * (max(in_mlp, in_delta_net) + 6 * hidden) + 2 * scores
    if work.expert_share:
        copies = _EXCHANGED_COPIES if strategy.expert > 1 else _SORTED_COPIES
        working += work.itemsize * copies * routed_rows(work, strategy) * hidden
    if platform == "cpu":  # Four arrays of one block's scores.
        working += 16 * heads * min(work.length, 256) ** 2 / work.length
    if strategy.remat != "none":
        return kept * work.itemsize, working
    kept += (2 if decoder.gated_mlp else 1) * wide + (hidden if decoder.sandwich_norm else 0)
    if size := decoder.hidden_size_per_layer_input:
        kept += size + hidden
    if platform == "cpu":  # A CPU recomputes nothing at all.
        kept += _DELTA_NET_COPIES * layer.others / strategy.tensor if layer.state else 0
        return (kept + (3 if decoder.gated_mlp else 1) * wide + 4 * hidden) * work.itemsize + scores, working
    return kept * work.itemsize, working


def routed_rows(work: Workload, strategy: Strategy) -> float:
    """The rows that a device's experts have room for, for each of its tokens."""
    return float(work.decoder.num_experts_per_tok * (CAPACITY if strategy.expert > 1 else 1))


def mlp_features(work: Workload, strategy: Strategy) -> tuple[float, float]:
    """A token's features inside an MLP or its experts, on one device: in the average layer, and in the widest."""
    decoder, share = work.decoder, work.expert_share
    average, widest = (sizes.dense_mlp for sizes in work.layer_sizes)
    routed = routed_rows(work, strategy) * decoder.moe_intermediate_size + decoder.shared_width if share else 0
    return (average + share * routed) / strategy.tensor, max(widest, routed) / strategy.tensor


def _loss(work: Workload, platform: str, strategy: Strategy, tokens: int) -> float:
    """The bytes that the loss needs: the output head in the compute dtype, its gradient, and one chunk's logits."""
    decoder, narrow = work.decoder, work.itemsize
    head = next(one for one in work.shards(strategy.mesh) if one.weight.name == work.head)
    logits = chunk_shape(tokens, platform)[1] * head.gathered / decoder.hidden_size
    copy = narrow if head.own < head.gathered or head.weight.itemsize != narrow else 0
    gradient, logit = (4, 4 + narrow) if work.fuses_loss else (6, 13)
    if not head.weight.is_trained:
        gradient = 0
    if work.teachers:  # Its head is gathered too. Chunks are half the size, with several arrays for each model.
        embedding = next(one for one in work.teachers if one.name.endswith("embed_tokens.weight"))
        teachers_head = shard_of(embedding, strategy.mesh).gathered * narrow
        return head.gathered * (copy + gradient) + teachers_head + logits * 14
    return head.gathered * (copy + gradient) + logits * logit
