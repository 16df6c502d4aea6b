"""One layer of the decoder."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.models.language import LayerCache
from easylaunch.models.layers import ModelConfig, Stacked, dropout, fold, linear, norm_of
from easylaunch.models.mlp import activation_of
from easylaunch.models.parts import MakePart, call_part, decode_part
from easylaunch.models.reports import Buffer
from easylaunch.models.tokens import KeysAndValues, Tokens
from easylaunch.parallel.activations import ROWS, TOKENS, constrain


class Block(Stacked):
    """Residual branches, each with a norm before it, after it or both: a token mixer, an MLP, and any per-layer input.

    `mixer_name` is the attribute that holds the mixer, and so a part of its weights' names.
    """

    def __init__(
        self,
        config: ModelConfig,
        make_mixer: MakePart,
        make_mlp: MakePart,
        rngs: nnx.Rngs,
        mixer_name: str = "self_attn",
    ) -> None:
        hidden = config.hidden_size
        setattr(self, mixer_name, make_mixer(rngs))
        self.mlp = make_mlp(rngs)
        self.mixer_name = mixer_name
        self.norm_names = _norm_names(config, getattr(self.mlp, "has_input_norms", False))
        for name in filter(None, self.norm_names):
            setattr(self, name, norm_of(config, hidden))
        if size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = linear(config, rngs, hidden, size)
            self.per_layer_projection = linear(config, rngs, size, hidden, residual=True)
            self.post_per_layer_input_norm = norm_of(config, hidden)
        self.layer_scalar = Buffer(jnp.ones(1, config.param_dtype)) if config.layer_scalar else None
        self.config = nnx.static(config)

    @property
    def mixer(self) -> Any:
        return getattr(self, self.mixer_name)

    def _norm(self, name: str | None, x: Array) -> Array:
        return getattr(self, name)(x) if name else x

    def keys_and_values(self, x: Array, tokens: Tokens) -> KeysAndValues:
        """What this layer's attention makes of its input `x`, for the layers that share it."""
        return self.mixer.keys_and_values(self._norm(self.norm_names.before_mixer, x), tokens)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        return self._after_mixer(x, call_part(self.mixer, self._norm(self.norm_names.before_mixer, x), tokens), tokens)

    def decode(self, x: Array, tokens: Tokens, cache: LayerCache, slots: Array) -> tuple[Array, LayerCache]:
        mixed, cache = decode_part(self.mixer, self._norm(self.norm_names.before_mixer, x), tokens, cache, slots)
        return self._after_mixer(x, mixed, tokens), cache

    def _after_mixer(self, x: Array, mixed: Array, tokens: Tokens) -> Array:
        names, rate = self.norm_names, self.config.dropout
        x += dropout(self._norm(names.after_mixer, mixed), rate, fold(tokens.keys, 0))
        x = constrain(x, ROWS, TOKENS, None)
        out = call_part(self.mlp, self._norm(names.before_mlp, x), tokens)
        x += dropout(self._norm(names.after_mlp, out), rate, fold(tokens.keys, 1))
        if tokens.per_layer_input is not None:
            gate = checkpoint_name(constrain(self.per_layer_input_gate(x, tokens.keys), ROWS, TOKENS, None), "wide")
            out = self.per_layer_projection(activation_of(self.config)(gate) * tokens.per_layer_input, tokens.keys)
            x += self.post_per_layer_input_norm(checkpoint_name(constrain(out, ROWS, TOKENS, None), "down"))
        if self.layer_scalar is not None:
            x = (x * self.layer_scalar[...].astype(jnp.float32)).astype(x.dtype)
        return constrain(x, ROWS, TOKENS, None)


class _NormNames(NamedTuple):
    """Hugging Face's name for the norm in each place, or None if there is no norm there."""

    before_mixer: str | None
    after_mixer: str | None
    before_mlp: str | None
    after_mlp: str | None


def _norm_names(config: ModelConfig, mlp_has_input_norms: bool) -> _NormNames:
    if config.sandwich_norm:
        names = _NormNames(
            "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
        )
    else:
        names = _NormNames("input_layernorm", None, "post_attention_layernorm", None)
    if not config.pre_norm:
        return names._replace(before_mixer=None, before_mlp=None)
    return names._replace(before_mlp=None) if mlp_has_input_norms else names
