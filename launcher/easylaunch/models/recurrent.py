"""What layers that carry a state from token to token share, and the body of Mamba and RWKV."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from easylaunch.models.language import CacheSpec, DecodeBatch, LayerCache
from easylaunch.models.layers import Embedding, ModelConfig, dropout, fold
from easylaunch.models.stacks import LayerInputs, scan_layers
from easylaunch.parallel.activations import FEATURES, ROWS, per_shard, usable


class Steps(NamedTuple):
    """Per-token flags for a recurrence, each [rows, length]."""

    starts: Array
    """True where a token begins a document, which resets the state."""
    real: Array
    """False for padding, which is at a row's end and leaves the state as it is."""

    @classmethod
    def of_documents(cls, segments: Array | None, shape: tuple[int, ...]) -> "Steps":
        """For whole rows, in training and evaluation."""
        segments = jnp.zeros(shape, int) if segments is None else segments
        return cls((segments != jnp.roll(segments, 1, 1)) | (jnp.arange(shape[1]) == 0), jnp.ones(shape, bool))

    @classmethod
    def of_positions(cls, positions: Array) -> "Steps":
        """For a step of generation."""
        return cls(positions == 0, positions >= 0)


def read_slots(cache: LayerCache, slots: Array, steps: Steps) -> LayerCache:
    """Each row's state, which is zeros for a sequence that starts.

    The slot's previous sequence may have left NaN, which a scan's own reset, a multiply by zero, would keep.
    """
    starts = steps.starts[:, 0]
    return tuple(jnp.where(starts.reshape(-1, *[1] * (array.ndim - 1)), 0, array[slots]) for array in cache)


def write_slots(cache: LayerCache, slots: Array, state: LayerCache) -> LayerCache:
    pairs = zip(cache, state, strict=True)
    return tuple(array.at[slots].set(new.astype(array.dtype), mode="drop") for array, new in pairs)


def initial_step_bias(count: int, rngs: nnx.Rngs) -> Array:
    """Biases whose softplus is log-uniform from 0.001 to 0.1, so that a state's memory starts at many time scales."""
    steps = jnp.exp(jax.random.uniform(rngs.params(), (count,), jnp.float32, math.log(1e-3), math.log(0.1)))
    return jnp.log(jnp.expm1(steps))


def looking_back(x: Array, earlier: Array, steps: Steps) -> tuple[list[Array], Array]:
    """Returns `x` shifted by 1, 2, ..., count tokens, and the `earlier` to pass to the next call.

    `earlier` [rows, count, features] holds the inputs just before `x`. A shift past a document's start gives zeros.
    """
    count, length = earlier.shape[1], x.shape[1]
    inputs = jnp.concatenate([earlier.astype(x.dtype), x], 1)
    document = jnp.pad(jnp.cumsum(steps.starts, 1), [(0, 0), (count, 0)])

    def within(inputs: Array, theirs: Array, own: Array) -> Array:
        return jnp.where((theirs == own)[..., None], inputs, 0)

    spans = (slice(count - back, count - back + length) for back in range(1, count + 1))
    shifted = [within(inputs[:, span], document[:, span], document[:, count:]) for span in spans]
    last = jnp.arange(len(x))[:, None], steps.real.sum(1, keepdims=True) + jnp.arange(count)
    return shifted, within(inputs[last], document[last], document[:, -1:])


class Convolution(nnx.Module):
    """A causal depthwise convolution."""

    def __init__(self, channels: int, width: int, dtype: Any, rngs: nnx.Rngs, bias: bool = False) -> None:
        bound = width**-0.5
        self.weight = nnx.Param(jax.random.uniform(rngs.params(), (channels, 1, width), dtype, -bound, bound))
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if bias else None

    def __call__(self, x: Array, earlier: Array, steps: Steps) -> tuple[Array, Array]:
        shifted, earlier = looking_back(x, earlier, steps)
        taps = self.weight[:, 0, ::-1].T.astype(jnp.float32)
        out: Any = sum(tap * one for tap, one in zip(taps, [x, *shifted], strict=True))
        return (out if self.bias is None else out + self.bias[...]).astype(x.dtype), earlier


def by_channel(scan: Callable[..., Any], signature: str, rows: int, channels: int) -> Callable[..., Any]:
    """Wraps `scan` to run on each device's shard of rows and channels.

    `signature` has one letter per argument: x is [rows, any, channels], c is [channels, ...] and r is [rows, ...].
    `scan` returns two arrays like x.
    """
    own_rows, own_channels = usable(ROWS, rows), usable(FEATURES, channels)
    specs = {"x": (own_rows, None, own_channels), "c": (own_channels,), "r": (own_rows,)}
    return per_shard(scan, tuple(PartitionSpec(*specs[letter]) for letter in signature), PartitionSpec(*specs["x"]))


class Body(nnx.Module):
    """The base of the recurrent bodies. The residual stream is float32.

    A layer is called as `layer(x, steps, state, keys)`, and returns its output and its new state.
    """

    layers: Any
    norm: Any
    has_cache = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        options: dict[str, Any] = {"std": config.initializer_range, "dtype": config.param_dtype, "rngs": rngs}
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, **options)
        self.config = nnx.static(config)

    @property
    def layer_types(self) -> tuple[None, ...]:
        return (None,) * int(self.config.num_hidden_layers)

    @property
    def cache_owners(self) -> tuple[int, ...]:
        return tuple(range(self.config.num_hidden_layers))

    def cache_specs(self, *_: Any) -> list[CacheSpec]:
        raise NotImplementedError

    def first_layer_input(self, embeddings: Array, positions: Array | None) -> Array:
        return embeddings.astype(jnp.float32)

    def per_layer_inputs(self, ids: Array, embeddings: Array) -> None:
        return None

    def __call__(
        self, ids: Array, embeddings: Array, positions: Array | None, segments: Array | None, keys: Array | None
    ) -> Array:
        steps = Steps.of_documents(segments, ids.shape)

        def layer(_: None, block: Any, x: Array, inputs: LayerInputs) -> tuple[Array, dict[int, Any]]:
            state = [jnp.zeros((len(x), *spec.shape), spec.dtype) for spec in self.cache_specs()]
            return block(x, steps, state, inputs.keys)[0], {}

        x = dropout(self.first_layer_input(embeddings, positions), self.config.dropout, fold(keys, 0))
        return self.norm(scan_layers(self.layers, x, layer, self.config, keys)).astype(self.config.dtype)

    def decode_step(self, _: None, x: Array, cache: LayerCache, batch: DecodeBatch) -> tuple[Array, LayerCache]:
        steps = Steps.of_positions(batch.positions)
        x, state = self.layers(x, steps, read_slots(cache, batch.slots, steps), None)
        return x, write_slots(cache, batch.slots, state)
