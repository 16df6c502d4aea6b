"""The gated delta net: a token mixer with a state of fixed size in place of a growing cache, as in Qwen3.5."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easylaunch.errors import ConfigError
from easylaunch.models.language import CacheSpec, LayerCache
from easylaunch.models.layers import ModelConfig, RMSNorm, features, linear
from easylaunch.models.recurrent import Convolution, Steps, initial_step_bias, read_slots, write_slots
from easylaunch.models.tokens import Tokens
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain, head_axes, per_shard, usable
from easylaunch_kernels import gated_delta_rule
from easylaunch_kernels.scores import SAVED


def _unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _scan(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, steps: Steps, state: Array) -> tuple[Array, ...]:
    q, k = _unit_length(q) * q.shape[-1] ** -0.5, _unit_length(k)
    return gated_delta_rule(q, k, v, log_decay, beta, starts=steps.starts, mask=steps.real, state=state)


class GatedDeltaNet(nnx.Module):
    """A short convolution, the gated delta rule, and a gated norm. Both of the first two restart at each document."""

    partition_rules: ClassVar = {
        r"in_proj_(qkv|z)\.weight": ("tensor+fsdp+expert+sequence", None),
        r"out_proj\.weight": ("fsdp+expert+sequence", "tensor"),
        r"(in_proj_[ab]|conv1d)\.weight": (),
    }

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        if not config.linear_layers:
            raise ConfigError("A GatedDeltaNet needs its sizes. Put linear_attention in model.layer_types.")
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        keys, values = config.linear_key_size, config.linear_value_size
        self.in_proj_qkv = linear(config, rngs, hidden, 2 * keys + values)
        self.in_proj_z = linear(config, rngs, hidden, values)
        self.in_proj_b = linear(config, rngs, hidden, heads)
        self.in_proj_a = linear(config, rngs, hidden, heads)
        self.in_proj_a.needs_precision = self.in_proj_b.needs_precision = True
        self.conv1d = Convolution(2 * keys + values, config.linear_conv_kernel_dim, config.param_dtype, rngs)
        # A decay is applied thousands of times, so these two are float32 whatever the other weights are.
        self.A_log = nnx.Param(jnp.log(jax.random.uniform(rngs.params(), (heads,), jnp.float32, 1, 16)))
        self.dt_bias = nnx.Param(initial_step_bias(heads, rngs))
        self.norm = RMSNorm(config.linear_value_head_dim, eps=config.rms_norm_eps, dtype=config.param_dtype)
        self.out_proj = linear(config, rngs, values, hidden, residual=True)
        self.config = nnx.static(config)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        empty = tuple(jnp.zeros((len(x), *spec.shape), spec.dtype) for spec in self.cache_specs())
        return self._mix(x, tokens, Steps.of_documents(tokens.segments, x.shape[:2]), empty)[0]

    def products_per_token(self, length: int, window: int | None) -> float:
        """Multiply-adds besides the projections: a token reads each head's state twice, and writes it once."""
        return float(3 * self.config.linear_key_head_dim * self.config.linear_value_size)

    def cache_specs(self, *_: int | None) -> list[CacheSpec]:
        """The convolution's last inputs, and each head's state."""
        config = self.config
        inputs = config.linear_conv_kernel_dim - 1, 2 * config.linear_key_size + config.linear_value_size
        state = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        return [CacheSpec(inputs, config.dtype, (None, FEATURES)), CacheSpec(state, "float32", (FEATURES, None, None))]

    def decode(self, x: Array, tokens: Tokens, cache: LayerCache, slots: Array) -> tuple[Array, LayerCache]:
        assert tokens.positions is not None
        steps = Steps.of_positions(tokens.positions)
        out, state = self._mix(x, tokens, steps, read_slots(cache, slots, steps))
        return out, write_slots(cache, slots, state)

    def _mix(self, x: Array, tokens: Tokens, steps: Steps, state: LayerCache) -> tuple[Array, LayerCache]:
        config = self.config
        mixed, last_inputs = self.conv1d(features(self.in_proj_qkv(x, tokens.keys), "q"), state[0], steps)
        q, k, v = jnp.split(jax.nn.silu(mixed), [config.linear_key_size, 2 * config.linear_key_size], -1)
        q, k = (one.reshape(*x.shape[:2], -1, config.linear_key_head_dim) for one in (q, k))
        v = v.reshape(*x.shape[:2], -1, config.linear_value_head_dim)
        a, b = (
            checkpoint_name(constrain(project(x, tokens.keys), ROWS, TOKENS, None), "k").astype(jnp.float32)
            for project in (self.in_proj_a, self.in_proj_b)
        )
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])

        # A head needs all of a row's tokens in order, so the sequence axis shards the heads here, as tensor does.
        rows, heads = usable(ROWS, len(x)), head_axes(config.linear_num_key_heads, (FEATURES, TOKENS)) or None
        by_token, by_head = PartitionSpec(rows, None, heads), PartitionSpec(rows, heads)
        scan = per_shard(_scan, (*[by_token] * 5, PartitionSpec(rows), by_head), (by_token, by_head))
        out, last_state = scan(q, k, v, log_decay, jax.nn.sigmoid(b), steps, state[1])

        gate = features(self.in_proj_z(x, tokens.keys), "v").astype(jnp.float32)
        normed = self.norm(checkpoint_name(out, SAVED).astype(jnp.float32)).reshape(gate.shape)
        gated = constrain((normed * jax.nn.silu(gate)).astype(x.dtype), ROWS, TOKENS, FEATURES)
        return checkpoint_name(self.out_proj(gated, tokens.keys), "o"), (last_inputs, last_state)
