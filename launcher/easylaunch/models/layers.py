"""Layers that architectures share. Weights have Hugging Face's names and orientation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easylaunch.config.tree import dotted
from easylaunch.models.quantization import Codes, Format, Scales, codes_of, dequantized, scales_of
from easylaunch.models.stack_names import member_names
from easylaunch.parallel.activations import (
    FEATURES,
    ROWS,
    TOKENS,
    axes_in,
    constrain,
    gathered,
    per_shard,
    token_spec,
    usable,
)
from easylaunch_kernels.fp8 import fp8_project
from easylaunch_kernels.linear import project
from easylaunch_kernels.target import target

ModelConfig = Any
"""A model's settings, with every auto and derived value resolved."""


class Stacked(nnx.Module):
    """Base of a layer that `stack` repeats: each of its weights then has the layers as a first axis."""


Layer = TypeVar("Layer", bound=Stacked)


def stack(make_layer: Callable[[nnx.Rngs], Layer], count: int, rngs: nnx.Rngs) -> Layer:
    return jax.vmap(lambda key: make_layer(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def stacks_in(model: Any) -> list[str]:
    return [dotted(path) for path, node in nnx.iter_graph(model) if isinstance(node, Stacked)]


def stack_of(name: str, stacks: list[str]) -> str | None:
    """The stack that holds the weight `name`, if any does."""
    return next((stack for stack in stacks if name.startswith(f"{stack}.")), None)


def members_by_path(model: Any) -> Callable[[str, int], list[str]]:
    """Returns `members(name, count)`: each layer's name for a weight of `model`, or `name` if it is not stacked."""
    stacks = stacks_in(model)

    def members(name: str, count: int) -> list[str]:
        stack = stack_of(name, stacks)
        return [name] if stack is None else member_names(name, stack, count)

    return members


def normal(shape: tuple[int, ...], std: float, dtype: Any, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param((std * jax.random.normal(rngs.params(), shape)).astype(dtype))


def _matmul(x: Array, weight: Array, is_computed: bool = False, in_fp8: bool = False) -> Array:
    # Flatten to one matrix of tokens: summing over two axes, the weight's gradient would need a transposed copy.
    # With the token axis sharded too, the batch and token axes cannot be merged.
    tokens = x if usable(TOKENS) else x.reshape(-1, x.shape[-1])
    weight = weight.astype(x.dtype)
    out = fp8_project(tokens, weight) if in_fp8 else project(tokens, weight, is_computed)
    return out.reshape(*x.shape[:-1], -1)


class Adaptation(NamedTuple):
    """The LoRA settings of one layer."""

    scale: float
    dropout: float
    stream: int
    """Folded into the PRNG keys, so that this layer's dropout mask differs from its neighbours'."""


class Adaptable(nnx.Module):
    """A layer that LoRA can add weights to: `lora_A` [rank, inputs] and `lora_B` [outputs, rank], or `token_rows`."""

    adaptation: Adaptation | None = None
    lora_A: nnx.Param
    lora_B: nnx.Param
    token_ids: tuple[int, ...] = ()
    token_rows: nnx.Param
    """A trainable delta that is added to the weight's rows at `token_ids`."""

    def low_rank(self, x: Array, keys: Array | None) -> Array:
        """The adapter's down-projection of `x`, with dropout and scale applied. `lora_B` multiplies it."""
        assert self.adaptation is not None
        scale, rate, stream = self.adaptation
        return scale * _matmul(dropout(x, rate, fold(keys, stream)) if rate else x, self.lora_A[...])

    def with_token_rows(self, matrix: Array) -> Array:
        if not self.token_ids:
            return matrix
        return matrix.astype(jnp.float32).at[np.array(self.token_ids)].add(self.token_rows[...])


class Linear(Adaptable):
    """The one linear layer: every projection is this class, so replacing it reaches them all."""

    format: Format | None = None
    needs_precision: bool = False
    """Whether the layer must stay out of FP8."""
    in_fp8: bool = False
    """Whether the base weight's matmul uses FP8 operands. LoRA's small matmuls never do."""
    active_share: float = 1.0
    """The fraction of the weight that one token is multiplied by."""

    def __init__(
        self, inputs: int, outputs: int, *, std: float, dtype: Any, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        self.weight = normal((outputs, inputs), std, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def quantize(self, format: Format) -> None:
        weight = self.weight[...]
        block = format.block(weight.shape[-1])
        self.weight_codes = Codes(codes_of(weight, format, block), per_byte=format.per_byte)
        self.weight_scales = Scales(scales_of(weight, format, block))
        self.format = format
        del self.weight

    @property
    def matrix_size(self) -> int:
        return int(self.weight_codes.size * self.format.per_byte if self.format else self.weight.size)

    def merged(self) -> Array:
        """The matrix that the layer multiplies by: dequantized, and with any adapter added."""
        if self.format:
            gathers = target().platform != "tpu"
            matrix = dequantized(self.weight_codes[...], self.weight_scales[...], self.format, gathers)
        else:
            matrix = self.weight[...]
        return matrix + self.adaptation.scale * self.lora_B[...] @ self.lora_A[...] if self.adaptation else matrix

    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        """Passing `keys`, one PRNG key per row, turns on LoRA's dropout."""
        if format := self.format:  # The backward pass dequantizes again, so the full weight is never kept.
            gathers = target().platform != "tpu"

            def product(x: Array, codes: Array, scales: Array) -> Array:
                return _matmul(x, dequantized(codes, scales, format, gathers), is_computed=True, in_fp8=self.in_fp8)

            out = jax.checkpoint(product)(x, self.weight_codes[...], self.weight_scales[...])
        else:
            out = _matmul(x, self.weight[...], in_fp8=self.in_fp8)
        if self.adaptation:
            out += _matmul(self.low_rank(x, keys), self.lora_B[...])
        return out if self.bias is None else out + self.bias[...].astype(out.dtype)


def use_fp8(model: nnx.Module) -> None:
    """Turns on FP8 matmuls in the linear layers of the model's layer stacks, so not in the head."""
    stacks = [node for _, node in nnx.iter_graph(model) if isinstance(node, Stacked)]
    for _, node in nnx.iter_graph(stacks):
        if isinstance(node, Linear) and not node.needs_precision:
            node.in_fp8 = True


def initial_std(config: ModelConfig, residual: bool) -> float:
    return float(config.initializer_range / ((2 * config.num_hidden_layers) ** 0.5 if residual else 1))


def linear(
    config: ModelConfig, rngs: nnx.Rngs, inputs: int, outputs: int, bias: bool = False, residual: bool = False
) -> Linear:
    """A linear layer. One that writes to the residual stream (`residual`) is initialized smaller."""
    return Linear(inputs, outputs, std=initial_std(config, residual), dtype=config.param_dtype, rngs=rngs, bias=bias)


def features(x: Array, name: str = "wide") -> Array:
    """Constrains a projection's output to be sharded by rows, tokens and features, and names it for remat.

    Without the constraint, the partitioner may move activations to the weights.
    """
    return checkpoint_name(constrain(x, ROWS, TOKENS, FEATURES), name)


class TiedHead(Adaptable):
    """An LM head that shares the embedding matrix. It has no weights of its own, unless LoRA adds some."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.shape = outputs, inputs


def _look_up(table: Array, ids: Array) -> Array:
    """Looks up `ids` in a sharded embedding table.

    Each device looks up every token in its own columns, so only the rows found are communicated, not the table or its
    gradient. That work grows with the number of devices, so with enough tokens the table is gathered instead.
    """
    spec = token_spec(len(ids), ids.shape[-1], table.shape[1]) if ids.ndim == 2 else PartitionSpec()
    if not (axes := axes_in(spec)):
        return constrain(constrain(table, FEATURES, None)[ids], ROWS, TOKENS, None)

    def own_columns(table: Array, ids: Array) -> Array:
        rows = table[jax.lax.all_gather(ids, axes)]  # [devices, rows, tokens, columns]
        return jax.lax.all_to_all(rows, axes, 0, 3, tiled=True)[0]

    def own_tokens(table: Array, ids: Array) -> Array:
        return gathered(table, axes)[ids]

    look = own_columns if ids.size <= 8 * len(table) else own_tokens
    return constrain(per_shard(look, (PartitionSpec(None, axes), spec), spec)(table, ids), ROWS, TOKENS, None)


class Embedding(Adaptable):
    def __init__(self, rows: int, size: int, *, std: float, dtype: Any, rngs: nnx.Rngs, scale: float = 1.0) -> None:
        self.weight = normal((rows, size), std, dtype, rngs)
        self.scale = scale

    def __call__(self, ids: Array) -> Array:
        rows = _look_up(self.with_token_rows(self.weight[...]), ids)
        return rows if self.scale == 1 else rows.astype(jnp.float32) * self.scale


def patches(images: Array, size: int) -> Array:
    """From [..., height, width, channels] to [..., patches, size × size × channels], row by row."""
    *rows, height, width, channels = images.shape
    cut = images[..., : height - height % size, : width - width % size, :]
    grid = cut.reshape(*rows, height // size, size, width // size, size * channels).swapaxes(-2, -3)
    return grid.reshape(*rows, -1, size * size * channels)


def unit_rms(x: Array, eps: float) -> Array:
    """RMSNorm with no weight, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    """RMSNorm that scales by `weight + offset`. Gemma's offset is 1."""

    def __init__(self, size: int, *, eps: float, dtype: Any, offset: float = 0.0) -> None:
        self.weight = nnx.Param(jnp.full(size, 1 - offset, dtype))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Array) -> Array:
        weight = self.weight[...].astype(jnp.float32)
        return (unit_rms(x, self.eps) * (weight + self.offset if self.offset else weight)).astype(x.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, *, eps: float, dtype: Any) -> None:
        super().__init__(size, eps=eps, dtype=dtype)
        self.bias = nnx.Param(jnp.zeros(size, dtype))

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        return (super().__call__(wide - wide.mean(-1, keepdims=True)) + self.bias[...]).astype(x.dtype)


def norm_of(config: ModelConfig, size: int) -> RMSNorm:
    """A norm of the decoder's norm_type."""
    if config.norm_type == "layer":
        return LayerNorm(size, eps=config.rms_norm_eps, dtype=config.param_dtype)
    offset = 1.0 if config.norm_type == "rms_offset" else 0.0
    return RMSNorm(size, eps=config.rms_norm_eps, dtype=config.param_dtype, offset=offset)


def fold(keys: Array | None, index: Array | int) -> Array | None:
    """Derives a new PRNG key for each row by folding in `index`. None stays None."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def dropout(x: Array, rate: float, keys: Array | None) -> Array:
    """Dropout with one PRNG key per row, so a row's mask does not depend on the rest of the batch."""
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)
