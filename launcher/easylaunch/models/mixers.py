"""The decoder's token mixers: grouped-query attention, and DeepSeek's multi-head latent attention."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.errors import ConfigError
from easylaunch.models import rope
from easylaunch.models.language import CacheSpec, LayerCache
from easylaunch.models.layers import Linear, ModelConfig, RMSNorm, features, linear, norm_of, unit_rms
from easylaunch.models.tokens import KeysAndValues, Tokens
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain
from easylaunch_kernels.cached import Cache, cached_attention, places_for
from easylaunch_kernels.scores import Scoring

Attend = Callable[..., Array]
_LATENT_NORM_EPS = 1e-6
"""transformers gives the latents' norms this, whatever rms_norm_eps is."""


def keys_seen(length: int, window: int | None) -> float:
    """The number of keys that an average token of a row attends to."""
    span = min(window or length, length)
    return span - span * span / (2 * length)


class BaseAttention(nnx.Module):
    """What both kinds of attention do once they have queries, keys and values."""

    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs) -> None:
        heads = config.num_attention_heads
        inputs = heads * config.value_size
        self.o_proj = linear(config, rngs, inputs, config.hidden_size, config.attention_bias is True, residual=True)
        self.sinks = nnx.Param(jnp.zeros(heads, config.param_dtype)) if config.attention_sinks else None
        self.attend = attend
        self.scale = config.attention_scale
        self.config = nnx.static(config)

    def _attend(self, q: Array, k: Array, v: Array, tokens: Tokens) -> Array:
        sinks = None if self.sinks is None else self.sinks[...]
        return self.attend(q, k, v, tokens.segments, window=tokens.window, scale=self.scale, sinks=sinks)

    def _attend_cached(
        self, q: Array, new: KeysAndValues | None, tokens: Tokens, cache: LayerCache, slots: Array
    ) -> tuple[Array, LayerCache]:
        assert tokens.positions is not None
        scoring = Scoring(self.scale, window=tokens.window, soft_cap=self.config.attn_logit_softcapping)
        sinks = None if self.sinks is None else self.sinks[...]
        kv = Cache(cache[0], cache[1], slots, tokens.positions)
        if new is not None:
            kv = kv.written(*new)
        return cached_attention(q, kv, scoring, sinks), (kv.k, kv.v)

    def products_per_token(self, length: int, window: int | None) -> float:
        """Multiply-adds besides the projections, with causal attention as half the square."""
        config = self.config
        return float(config.num_attention_heads * (config.head_dim + config.value_size) * keys_seen(length, window))

    def _output(self, heads: Array, tokens: Tokens) -> Array:
        joined = constrain(heads.reshape(*heads.shape[:2], -1), ROWS, TOKENS, FEATURES)
        return checkpoint_name(self.o_proj(joined, tokens.keys), "o")


class Attention(BaseAttention):
    """With `shares_kv` it has no keys and values of its own, and attends to an earlier layer's."""

    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs, shares_kv: bool = False) -> None:
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        projection = partial(linear, config, rngs, config.hidden_size, bias=bool(config.attention_bias))
        self.q_proj = projection(2 * q_size if config.attn_output_gate else q_size)
        self.k_proj = None if shares_kv else projection(kv_size)
        self.v_proj = None if shares_kv or config.attention_k_eq_v else projection(kv_size)
        super().__init__(config, attend, rngs)
        q_normed, k_normed = (q_size, kv_size) if config.qk_norm_across_heads else (config.head_dim, config.head_dim)
        self.q_norm = norm_of(config, q_normed) if config.qk_norm else None
        self.k_norm = norm_of(config, k_normed) if config.qk_norm and not shares_kv else None

    def _heads(self, projection: Linear, name: str, x: Array, tokens: Tokens, count: int) -> Array:
        return features(projection(x, tokens.keys), name).reshape(*x.shape[:2], count, -1)

    def _normed_and_rotated(self, heads: Array, norm: RMSNorm | None, tokens: Tokens) -> Array:
        if norm is not None and self.config.qk_norm_across_heads:
            heads = norm(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
        elif norm is not None:
            heads = norm(heads)
        return heads if tokens.rotation is None else rope.rotate(heads, tokens.rotation)

    def queries(self, x: Array, tokens: Tokens) -> tuple[Array, Array | None]:
        """The queries after any norm and RoPE, and the logits of any output gate: [rows, length, heads, head_dim]."""
        config = self.config
        q, gate = self._heads(self.q_proj, "q", x, tokens, config.num_attention_heads), None
        if config.attn_output_gate:
            q, gate = jnp.split(q, 2, -1)
        q = self._normed_and_rotated(q, self.q_norm, tokens)
        if tokens.positions is not None and config.rope_scaling and config.rope_scaling.llama_4_scaling_beta:
            q = (q * rope.query_growth(tokens.positions, config.rope_scaling)).astype(q.dtype)
        return q, gate

    def keys_and_values(self, x: Array, tokens: Tokens) -> KeysAndValues:
        assert self.k_proj is not None
        config = self.config
        k = self._heads(self.k_proj, "k", x, tokens, config.num_key_value_heads)
        v = k if self.v_proj is None else self._heads(self.v_proj, "v", x, tokens, config.num_key_value_heads)
        if config.v_norm:
            v = unit_rms(v, config.rms_norm_eps).astype(v.dtype)
        return self._normed_and_rotated(k, self.k_norm, tokens), v

    def _gated_output(self, heads: Array, gate: Array | None, tokens: Tokens) -> Array:
        return self._output(heads if gate is None else heads * jax.nn.sigmoid(gate), tokens)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        q, gate = self.queries(x, tokens)
        k, v = tokens.shared_kv or self.keys_and_values(x, tokens)
        return self._gated_output(self._attend(q, k, v, tokens), gate, tokens)

    def cache_specs(self, window: int | None, context: int, chunk: int) -> list[CacheSpec]:
        size = places_for(context, window, chunk), self.config.num_key_value_heads, self.config.head_dim
        return [CacheSpec(size, self.config.dtype, (None, FEATURES, None))] * 2

    def decode(self, x: Array, tokens: Tokens, cache: LayerCache, slots: Array) -> tuple[Array, LayerCache]:
        """A layer that shares keys and values is given the cache of their source, which has already written it."""
        q, gate = self.queries(x, tokens)
        new = None if self.k_proj is None else self.keys_and_values(x, tokens)
        out, cache = self._attend_cached(q, new, tokens, cache, slots)
        return self._gated_output(out, gate, tokens), cache


class LatentAttention(BaseAttention):
    """All heads' keys and values come from one small latent vector, and the keys share one rotary part.

    A head's query and key are [the features without RoPE, those with it].
    """

    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs) -> None:
        if not config.kv_lora_rank:
            raise ConfigError("A LatentAttention needs the size of its latent. Set model.kv_lora_rank.")
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, bool(config.attention_bias)
        self.plain_size = config.head_dim - config.qk_rope_head_dim
        if rank := config.q_lora_rank:
            self.q_a_proj = linear(config, rngs, hidden, rank, bias)
            self.q_a_layernorm = RMSNorm(rank, eps=_LATENT_NORM_EPS, dtype=config.param_dtype)
            self.q_b_proj = linear(config, rngs, rank, heads * config.head_dim)
        else:
            self.q_proj = linear(config, rngs, hidden, heads * config.head_dim)
        self.kv_a_proj_with_mqa = linear(config, rngs, hidden, config.kv_lora_rank + config.qk_rope_head_dim, bias)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, eps=_LATENT_NORM_EPS, dtype=config.param_dtype)
        self.kv_b_proj = linear(config, rngs, config.kv_lora_rank, heads * (self.plain_size + config.v_head_dim))
        super().__init__(config, attend, rngs)

    def _rotated(self, x: Array, tokens: Tokens) -> Array:
        assert tokens.rotation is not None
        if self.config.rope_interleave:  # Queries and keys are reordered alike, which leaves their products the same.
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], -1)
        return rope.rotate(x, tokens.rotation)

    def _queries(self, x: Array, tokens: Tokens) -> tuple[Array, Array]:
        if self.config.q_lora_rank:
            low_rank = checkpoint_name(constrain(self.q_a_proj(x, tokens.keys), ROWS, TOKENS, None), "q")
            q = self.q_b_proj(self.q_a_layernorm(low_rank), tokens.keys)
        else:
            q = self.q_proj(x, tokens.keys)
        q = features(q, "q").reshape(*x.shape[:2], -1, self.config.head_dim)
        return q[..., : self.plain_size], self._rotated(q[..., self.plain_size :], tokens)

    def _latent(self, x: Array, tokens: Tokens) -> tuple[Array, Array]:
        """The latent [rows, length, rank], and the keys' rotary part [rows, length, 1, size]."""
        both = checkpoint_name(constrain(self.kv_a_proj_with_mqa(x, tokens.keys), ROWS, TOKENS, None), "k")
        latent, rotary = jnp.split(both, [self.config.kv_lora_rank], -1)
        return self.kv_a_layernorm(latent), self._rotated(rotary[:, :, None], tokens)

    def __call__(self, x: Array, tokens: Tokens) -> Array:
        q_plain, q_rotary = self._queries(x, tokens)
        latent, k_rotary = self._latent(x, tokens)
        expanded = features(self.kv_b_proj(latent, tokens.keys), "v").reshape(*q_plain.shape[:3], -1)
        k_plain, v = jnp.split(expanded, [self.plain_size], -1)
        k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rotary, q_rotary.shape)], -1)
        return self._output(self._attend(jnp.concatenate([q_plain, q_rotary], -1), k, v, tokens), tokens)

    def cache_specs(self, window: int | None, context: int, chunk: int) -> list[CacheSpec]:
        config, places = self.config, places_for(context, window, chunk)
        sizes = config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank
        return [CacheSpec((places, 1, size), config.dtype, (None, None, None)) for size in sizes]

    def decode(self, x: Array, tokens: Tokens, cache: LayerCache, slots: Array) -> tuple[Array, LayerCache]:
        """Attends to the latents themselves, by applying `kv_b_proj` to the queries and the results instead."""
        q_plain, q_rotary = self._queries(x, tokens)
        latent, k_rotary = self._latent(x, tokens)
        matrix = self.kv_b_proj.merged().astype(x.dtype).reshape(q_plain.shape[2], -1, latent.shape[-1])
        to_keys, to_values = jnp.split(matrix, [self.plain_size], 1)
        q = jnp.concatenate([jnp.einsum("blhd,hdr->blhr", q_plain, to_keys), q_rotary], -1)
        v = latent[:, :, None]
        out, cache = self._attend_cached(q, (jnp.concatenate([v, k_rotary], -1), v), tokens, cache, slots)
        return self._output(jnp.einsum("blhr,hdr->blhd", out, to_values), tokens), cache
