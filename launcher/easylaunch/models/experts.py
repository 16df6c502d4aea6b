"""A mixture of experts, in place of a block's MLP. No token is ever dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easylaunch.errors import ConfigError
from easylaunch.models.layers import Linear, ModelConfig, initial_std, linear, norm_of, normal
from easylaunch.models.mlp import MLP, activated
from easylaunch.models.quantization import dequantized
from easylaunch.models.router import Router
from easylaunch.models.tokens import Tokens
from easylaunch.parallel.activations import EXPERTS, FEATURES, ROWS, TOKENS, axes_in, devices_on, per_shard, usable
from easylaunch.parallel.dispatch import exchanged, moved, sorting
from easylaunch.parallel.settings import axes_of
from easylaunch_kernels import grouped_matmul
from easylaunch_kernels.target import target

_GATHERED = ("fsdp", TOKENS)
"""The mesh axes that only store the experts' weights. A layer gathers them before it computes."""


class Groups(NamedTuple):
    """Rows that are sorted by their expert."""

    membership: Array
    """[rows, experts]: true for each row's expert."""
    sizes: Array
    matmul: Callable[..., Array]


class ExpertLinear(Linear):
    """One linear layer for each expert. Its weights, LoRA's too, have the experts as a first axis."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, inputs: int, outputs: int, residual: bool = False) -> None:
        shape = config.num_experts, outputs, inputs
        self.weight = normal(shape, initial_std(config, residual), config.param_dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(shape[:2], config.param_dtype)) if config.mlp_bias else None
        self.active_share = config.num_experts_per_tok / config.num_experts

    def grouped(self, x: Array, groups: Groups, bias_scale: Array | float = 1.0) -> Array:
        stored = (self.weight_codes[...], self.weight_scales[...]) if self.format else (self.weight[...],)

        def product(x: Array, sizes: Array, *stored: Array) -> Array:
            # With few rows, as in decoding, convert only the experts that are in use.
            if len(x) < len(sizes) and (self.in_fp8 or stored[0].dtype != x.dtype):
                (used,) = jnp.nonzero(sizes, size=len(x), fill_value=len(sizes))
                sizes, *stored = (one.at[used].get(mode="fill", fill_value=0) for one in (sizes, *stored))  # type: ignore[assignment]
            weight = stored[0]
            if self.format:
                weight = dequantized(stored[0], stored[1], self.format, target().platform != "tpu")
            return groups.matmul(x, weight.astype(x.dtype), sizes, in_fp8=self.in_fp8)

        # The backward pass dequantizes again, so the full weights are never kept.
        out = (jax.checkpoint(product) if self.format else product)(x, groups.sizes, *stored)
        if self.adaptation:
            low_rank = self.adaptation.scale * groups.matmul(x, self.lora_A[...].astype(x.dtype), groups.sizes)
            out += groups.matmul(low_rank, self.lora_B[...].astype(x.dtype), groups.sizes)
        if self.bias is not None:
            out += (groups.membership * bias_scale).astype(x.dtype) @ self.bias[...].astype(x.dtype)
        return out


class Experts(nnx.Module):
    """The routed experts. `kernel` is the back end of the grouped matmul."""

    def __init__(self, config: ModelConfig, kernel: str, rngs: nnx.Rngs) -> None:
        narrow, wide = config.hidden_size, config.moe_intermediate_size
        self.gate_proj = ExpertLinear(config, rngs, narrow, wide) if config.gated_mlp else None
        self.up_proj = ExpertLinear(config, rngs, narrow, wide)
        self.down_proj = ExpertLinear(config, rngs, wide, narrow, residual=True)
        self.kernel = kernel
        self.config = nnx.static(config)

    @property
    def partition_rules(self) -> dict[str, Any]:
        """Each device stores whole experts if there are enough. Otherwise fsdp and sequence cut each expert's rows."""
        up: tuple[str | None, ...]
        down: tuple[str | None, ...]
        if _are_whole(self.config.num_experts):
            first = "expert+fsdp+sequence"
            up, down = (first, "tensor", None), (first, None, "tensor")
        else:
            up, down = ("expert", "tensor+fsdp+sequence", None), ("expert", "fsdp+sequence", "tensor")
        small = {"lora_A": ("expert", None, "fsdp"), "lora_B": ("expert", "fsdp"), "bias": ("expert",)}
        return {r"(gate|up)_proj\.weight": up, r"down_proj\.weight": down, **small}

    def on_device(self, x: Array, chosen: Array, gates: Array, count: int, tensor_devices: int) -> Array:
        """Runs a device's `count` experts on `x` [tokens, hidden]. In `chosen`, the id `count` means no expert."""
        order, rank = sorting(chosen.reshape(-1))
        membership = chosen.reshape(-1)[order][:, None] == jnp.arange(count)
        groups = Groups(membership, membership.sum(0), partial(grouped_matmul, backend=self.kernel))
        token_of_row, rows_of_token = order[:, None] // chosen.shape[1], rank.reshape(chosen.shape)
        rows = moved(x, token_of_row, rows_of_token)
        gates = moved(gates.reshape(-1, 1), order[:, None], rank[:, None])
        gate = None if self.gate_proj is None else checkpoint_name(self.gate_proj.grouped(rows, groups), "wide")
        wide = activated(self.config, gate, checkpoint_name(self.up_proj.grouped(rows, groups), "wide"))
        # With the gates applied before the last product, its result need not be kept for their gradient.
        out = self.down_proj.grouped((wide * gates).astype(x.dtype), groups, gates / tensor_devices)
        return moved(out, rows_of_token, token_of_row)

    def __call__(self, x: Array, chosen: Array, gates: Array) -> Array:
        """Runs shard by shard. Each device gathers its own experts, or under `tensor` its part of their width."""
        config = self.config
        tokens = PartitionSpec(usable(ROWS, len(x)), usable(TOKENS, x.shape[1]))
        expert_axis = usable(EXPERTS, config.num_experts)
        named, structure = jax.tree.flatten_with_path(self)
        weights = [(jax.tree_util.keystr(path, simple=True, separator="."), weight) for path, weight in named]
        widths = [one.shape[2] for name, one in weights if name.startswith("down_proj.weight") and one.shape[2] > 1]
        tensor_axis = usable(FEATURES, config.moe_intermediate_size, *widths)
        specs = [_shard_spec(name, weight.shape, expert_axis, tensor_axis) for name, weight in weights]
        own = config.num_experts // devices_on(expert_axis)
        apply = partial(Experts.on_device, count=own, tensor_devices=devices_on(tensor_axis))

        def shard(leaves: list[Array], x: Array, chosen: Array, gates: Array) -> Array:
            gathered = []
            for (name, _), spec, leaf in zip(weights, specs, leaves, strict=True):
                dtype = x.dtype if name.split(".")[1] == "weight" else leaf.dtype
                gathered.append(_gathered(leaf, spec, dtype))
            experts = jax.tree.unflatten(structure, gathered)
            rows, chosen, gates = (one.reshape(-1, one.shape[-1]) for one in (x, chosen, gates))
            partial_over = axes_of(tensor_axis)
            if expert_axis is None:
                out = apply(experts, rows, chosen, gates)
            elif expert_axis in axes_in(tokens):
                out = exchanged(apply, experts, rows, chosen, gates, own)
            else:  # Every device has all the tokens, as in decoding, and adds its own experts' part.
                is_own = chosen // own == lax.axis_index(expert_axis)
                out = apply(experts, rows, jnp.where(is_own, chosen % own, own), gates)
                partial_over += (expert_axis,)
            return jnp.reshape(lax.psum(out, partial_over) if partial_over else out, x.shape)

        run = per_shard(shard, (specs, tokens, tokens, tokens), tokens, wholly=True)
        return run([weight for _, weight in weights], x, chosen, gates)


def _are_whole(num_experts: int) -> bool:
    """Whether the current mesh has no more devices to spread the experts over than there are experts."""
    return usable((EXPERTS, *_GATHERED), num_experts) is not None


def _gathered(shard: Array, spec: PartitionSpec, dtype: Any) -> Array:
    """Gathers a weight's shard over fsdp and sequence, in `dtype`."""
    over_experts, over_rows = (tuple(axis for axis in axes_of(entry) if axis in _GATHERED) for entry in spec[:2])
    if over_experts:
        return lax.all_gather(shard.astype(dtype), over_experts, tiled=True)
    if over_rows:
        # A GPU gathers along the first axis. Asked for another, it would keep a transposed copy of all the layers.
        parts = lax.all_gather(shard.astype(dtype), over_rows)
        return parts.swapaxes(0, 1).reshape(len(shard), -1, shard.shape[2])
    return shard


def _shard_spec(name: str, shape: tuple[int, ...], expert_axis: Any, tensor_axis: Any) -> PartitionSpec:
    """How an experts' weight enters the computation. Its shards are then gathered over fsdp and sequence."""
    layer, weight = name.split(".")[:2]
    is_down = layer == "down_proj"
    outputs = None if is_down else tensor_axis
    inputs = tensor_axis if is_down and shape[-1] > 1 else None  # An int8 row has one scale, which all devices need.
    if weight == "lora_A":
        return PartitionSpec(expert_axis, None, inputs)
    if weight in ("lora_B", "bias"):
        return PartitionSpec(expert_axis, outputs)
    if _are_whole(shape[0]):
        return PartitionSpec(usable((EXPERTS, *_GATHERED)), outputs, inputs)
    spread = usable(_GATHERED, shape[1] // devices_on(outputs))
    return PartitionSpec(expert_axis, (*axes_of(outputs), *axes_of(spread)) or None, inputs)


class MixtureOfExperts(nnx.Module):
    """A router, the routed experts, and any shared experts, which every token passes through."""

    partition_rules: ClassVar = {r"(\.|shared_expert_)gate\.weight": ()}

    def __init__(self, config: ModelConfig, kernel: str, rngs: nnx.Rngs) -> None:
        if not config.num_experts:
            raise ConfigError("A MixtureOfExperts needs experts. Set model.num_experts.")
        self.gate = Router(config, rngs)
        self.experts = Experts(config, kernel, rngs)
        self.shared_experts = MLP(config, rngs, config.shared_width) if config.shared_width else None
        self.shared_expert_gate = linear(config, rngs, config.hidden_size, 1) if config.shared_expert_gate else None
        if self.shared_expert_gate is not None:
            self.shared_expert_gate.needs_precision = True

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        out = checkpoint_name(self.experts(x, *self.gate(x, tokens)), "down")
        if self.shared_experts is None:
            return out
        shared = self.shared_experts(x, tokens)
        if self.shared_expert_gate is not None:
            shared *= jax.nn.sigmoid(self.shared_expert_gate(x, tokens.keys))
        return out + shared


class ExpertsBesideMLP(MixtureOfExperts):
    """Gemma 4's design: the dense MLP stays, as the shared expert. It, the router and the experts have own norms."""

    has_input_norms: ClassVar = True
    """The block passes the residual stream as it is."""

    def __init__(self, config: ModelConfig, kernel: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, kernel, rngs)
        self.pre_feedforward_layernorm = norm_of(config, config.hidden_size)
        self.post_feedforward_layernorm_1 = norm_of(config, config.hidden_size)
        self.pre_feedforward_layernorm_2 = norm_of(config, config.hidden_size)
        self.post_feedforward_layernorm_2 = norm_of(config, config.hidden_size)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        assert self.shared_experts is not None
        dense = self.shared_experts(self.pre_feedforward_layernorm(x), tokens)
        routed = checkpoint_name(self.experts(self.pre_feedforward_layernorm_2(x), *self.gate(x, tokens)), "down")
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)
