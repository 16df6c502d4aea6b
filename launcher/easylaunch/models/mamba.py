"""Mamba (Gu and Dao, 2023)."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.models.language import CacheSpec, LanguageModel, LayerCache
from easylaunch.models.layers import Linear, ModelConfig, RMSNorm, Stacked, dropout, features, fold, linear, stack
from easylaunch.models.recurrent import Body, Convolution, Steps, by_channel, initial_step_bias
from easylaunch.parallel.activations import FEATURES, ROWS, constrain
from easylaunch_kernels import selective_scan
from easylaunch_kernels.scores import SAVED


def _scan(x: Array, dt: Array, a: Array, b: Array, c: Array, starts: Array, real: Array, state: Array) -> Any:
    return selective_scan(x, dt, a, b, c, starts=starts, mask=real, state=state)


class Mixer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        channels, rank, size = config.intermediate_size, config.time_step_rank, config.state_size
        dtype = config.param_dtype
        self.in_proj = linear(config, rngs, config.hidden_size, 2 * channels, config.use_bias)
        self.conv1d = Convolution(channels, config.conv_kernel, dtype, rngs, config.use_conv_bias)
        self.x_proj = Linear(channels, rank + 2 * size, std=(3 * channels) ** -0.5, dtype=dtype, rngs=rngs)
        self.dt_proj = Linear(rank, channels, std=(3 * rank) ** -0.5, dtype=dtype, rngs=rngs)
        self.dt_proj.needs_precision = True
        self.dt_proj.bias = nnx.data(nnx.Param(initial_step_bias(channels, rngs).astype(dtype)))
        self.A_log = nnx.Param(jnp.tile(jnp.log(1.0 + jnp.arange(size)), (channels, 1)).astype(dtype))
        self.D = nnx.Param(jnp.ones(channels, dtype))
        self.out_proj = linear(config, rngs, channels, config.hidden_size, config.use_bias, residual=True)
        self.cuts = rank, rank + size

    def __call__(self, x: Array, steps: Steps, state: LayerCache, keys: Array | None) -> tuple[Array, LayerCache]:
        x, gate = (features(half, "wide") for half in jnp.split(self.in_proj(x, keys), 2, -1))
        x, earlier = self.conv1d(x, state[0], steps)
        x = jax.nn.silu(x)
        dt, b, c = jnp.split(checkpoint_name(constrain(self.x_proj(x, keys), ROWS, None, None), "q"), self.cuts, -1)
        # Step sizes add up over thousands of tokens, so they are computed in float32.
        dt = jax.nn.softplus(self.dt_proj(dt.astype(jnp.float32), keys))
        scan = by_channel(_scan, "xxcrrrrx", len(x), x.shape[2])
        y, last = scan(x, dt, -jnp.exp(self.A_log[...].astype(jnp.float32)), b, c, *steps, state[1])
        y = (checkpoint_name(y, SAVED) + x * self.D[...].astype(x.dtype)) * jax.nn.silu(gate)
        return checkpoint_name(self.out_proj(constrain(y, ROWS, None, FEATURES), keys), "down"), (earlier, last)


class Block(Stacked):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(config.hidden_size, eps=config.layer_norm_epsilon, dtype=config.param_dtype)
        self.mixer = Mixer(config, rngs)
        self.dtype, self.dropout = config.dtype, config.dropout

    def __call__(self, x: Array, steps: Steps, state: LayerCache, keys: Array | None) -> tuple[Array, LayerCache]:
        mixed, state = self.mixer(self.norm(x).astype(self.dtype), steps, state, keys)
        return constrain(x + dropout(mixed, self.dropout, fold(keys, 0)), ROWS, None, None), state


class MambaBody(Body):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.layers = stack(partial(Block, config), config.num_hidden_layers, rngs)
        self.norm = RMSNorm(config.hidden_size, eps=config.layer_norm_epsilon, dtype=config.param_dtype)

    def cache_specs(self, *_: Any) -> list[CacheSpec]:
        config = self.config
        return [
            CacheSpec((config.conv_kernel - 1, config.intermediate_size), config.dtype, (None, FEATURES)),
            CacheSpec((config.state_size, config.intermediate_size), "float32", (None, FEATURES)),
        ]


class MambaLM(LanguageModel):
    partition_rules: ClassVar = {
        r"(embed_tokens|lm_head)\.weight": ("tensor", "fsdp"),
        r"in_proj\.weight": ("tensor+fsdp", None),
        r"out_proj\.weight": ("fsdp", "tensor"),
        r"x_proj\.weight": (None, "tensor+fsdp"),
        r"dt_proj\.weight|conv1d\.weight|A_log": ("tensor+fsdp",),
    }

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(MambaBody(config, rngs), rngs)
