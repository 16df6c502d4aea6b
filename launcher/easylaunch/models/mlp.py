"""The dense MLP, and the activations that it shares with the experts."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.models.layers import ModelConfig, features, linear
from easylaunch.models.tokens import Tokens
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def activation_of(config: ModelConfig) -> Callable[[Array], Array]:
    """hidden_act as a function of one array. clamped_swiglu needs two, so SiLU stands in for it."""
    return _ACTIVATIONS.get(config.hidden_act, jax.nn.silu)


def activated(config: ModelConfig, gate: Array | None, up: Array) -> Array:
    """The input of `down_proj`, from the outputs of `gate_proj`, if there is one, and of `up_proj`."""
    if gate is None:
        return activation_of(config)(up)
    if config.hidden_act == "clamped_swiglu":
        gate, up = jnp.minimum(gate, config.swiglu_limit), jnp.clip(up, -config.swiglu_limit, config.swiglu_limit)
        return gate * jax.nn.sigmoid(config.swiglu_alpha * gate) * (up + 1)
    return activation_of(config)(gate) * up


class MLP(nnx.Module):
    """The decoder's MLP. Its `width` is by default intermediate_size."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, width: int | None = None) -> None:
        narrow, wide, bias = config.hidden_size, width or config.intermediate_size, config.mlp_bias
        self.gate_proj = linear(config, rngs, narrow, wide, bias) if config.gated_mlp else None
        self.up_proj = linear(config, rngs, narrow, wide, bias)
        self.down_proj = linear(config, rngs, wide, narrow, bias, residual=True)
        self.config = nnx.static(config)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        gate = None if self.gate_proj is None else features(self.gate_proj(x, tokens.keys), "wide")
        wide = activated(self.config, gate, features(self.up_proj(x, tokens.keys), "wide"))
        return checkpoint_name(self.down_proj(constrain(wide, ROWS, TOKENS, FEATURES), tokens.keys), "down")
