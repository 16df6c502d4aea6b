"""The one decoder. Model families differ only by its settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.models import rope
from easylaunch.models.layers import Embedding, Linear, RMSNorm, Stacked, dropout, fold, stack
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain
from easylaunch_kernels.scores import SAVED, Scoring
from easylaunch_kernels.vanilla import masked_attention

# `Transformer` settings with nothing left none or "auto".
Shape = Any
Attend = Callable[..., Array]

_REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    # The narrow tensors stay. The MLP's wide ones, which are most of a layer's memory, are recomputed.
    "selective": jax.checkpoint_policies.save_only_these_names("q", "k", "v", SAVED, "o"),
}


class Cache(NamedTuple):
    """Keys and values of earlier tokens by position: [layers, batch, slots, heads, size], or one layer of that."""

    k: Array
    v: Array


class Tokens(NamedTuple):
    """What every layer needs to know of the tokens."""

    positions: Array
    segments: Array | None
    rotation: rope.Rotation


def _linear(shape: Shape, rngs: nnx.Rngs, inputs: int, outputs: int, *, residual: bool = False) -> Linear:
    std = shape.initializer_range / ((2 * shape.num_hidden_layers) ** 0.5 if residual else 1)
    return Linear(inputs, outputs, std=std, dtype=shape.param_dtype, rngs=rngs)


def _norm(shape: Shape, size: int) -> RMSNorm:
    return RMSNorm(size, eps=shape.rms_norm_eps, dtype=shape.param_dtype)


class Attention(nnx.Module):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        q_size, kv_size = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        self.q_proj = _linear(shape, rngs, shape.hidden_size, q_size)
        self.k_proj = _linear(shape, rngs, shape.hidden_size, kv_size)
        self.v_proj = _linear(shape, rngs, shape.hidden_size, kv_size)
        self.o_proj = _linear(shape, rngs, q_size, shape.hidden_size, residual=True)
        self.q_norm = _norm(shape, shape.head_dim) if shape.qk_norm else None
        self.k_norm = _norm(shape, shape.head_dim) if shape.qk_norm else None
        self.head_dim, self.soft_cap, self.attend = shape.head_dim, shape.attn_logit_softcapping, attend

    def __call__(self, x: Array, tokens: Tokens, window: int | None, cache: Cache | None) -> tuple[Array, Cache | None]:
        q, k, v = (
            checkpoint_name(project(x), name).reshape(*x.shape[:2], -1, self.head_dim)
            for name, project in (("q", self.q_proj), ("k", self.k_proj), ("v", self.v_proj))
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rope.rotate(q, tokens.rotation), rope.rotate(k, tokens.rotation)
        if cache is None:
            out = self.attend(q, k, v, tokens.segments, window=window)
        else:
            slots = jnp.arange(len(x))[:, None], tokens.positions
            cache = Cache(cache.k.at[slots].set(k), cache.v.at[slots].set(v))
            scoring = Scoring(self.head_dim**-0.5, window=window, soft_cap=self.soft_cap)
            distance = tokens.positions[:, :, None] - jnp.arange(cache.k.shape[1])
            out = masked_attention(q, cache.k, cache.v, scoring.reaches(distance, distance), scoring)
        return checkpoint_name(self.o_proj(out.reshape(*x.shape[:2], -1)), "o"), cache


class MLP(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.gate_proj = _linear(shape, rngs, shape.hidden_size, shape.intermediate_size)
        self.up_proj = _linear(shape, rngs, shape.hidden_size, shape.intermediate_size)
        self.down_proj = _linear(shape, rngs, shape.intermediate_size, shape.hidden_size, residual=True)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(constrain(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), ROWS, TOKENS, FEATURES))


class Block(Stacked):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(shape, shape.hidden_size)
        self.self_attn = Attention(shape, attend, rngs)
        self.post_attention_layernorm = _norm(shape, shape.hidden_size)
        self.mlp = MLP(shape, rngs)
        self.dropout = shape.dropout

    def __call__(
        self, x: Array, tokens: Tokens, keys: Array | None, cache: Cache | None, *, window: int | None
    ) -> tuple[Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), tokens, window, cache)
        x = constrain(x + dropout(attended, self.dropout, fold(keys, 0)), ROWS, TOKENS, None)
        x = x + dropout(self.mlp(self.post_attention_layernorm(x)), self.dropout, fold(keys, 1))
        return constrain(x, ROWS, TOKENS, None), cache


class Decoder(nnx.Module):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        self.embed_tokens = Embedding(
            shape.vocab_size, shape.hidden_size, std=shape.initializer_range, dtype=shape.param_dtype, rngs=rngs
        )
        self.layers = stack(partial(Block, shape, attend), shape.num_hidden_layers, rngs)
        self.norm = _norm(shape, shape.hidden_size)
        self.shape = nnx.static(shape)

    @property
    def windows(self) -> list[int | None]:
        """The window of each layer in the repeating group."""
        kinds = self.shape.layer_types or ("sliding_attention",)
        return [self.shape.sliding_window if kind == "sliding_attention" else None for kind in kinds]

    def __call__(
        self,
        embeddings: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        keys: Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[Array, Cache | None]:
        """Hidden states [batch, length, hidden], and the cache with these tokens in it. `keys` switch dropout on."""
        shape, windows = self.shape, self.windows
        if cache is not None and segments is not None:
            raise ValueError("a cache holds one sequence a row, so it cannot be used with segments")
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(embeddings.shape[1]), embeddings.shape[:2])
        frequencies = rope.frequencies(shape.head_dim, shape.rope_theta, shape.rope_scaling)
        tokens = Tokens(positions, segments, rope.rotation(positions, frequencies))

        def group(x: Array, members: Any) -> tuple[Array, Any]:
            caches = []
            for index, window in enumerate(windows):
                block, number, layer_cache = jax.tree.map(lambda leaf: leaf[index], members)  # noqa: B023
                layer = partial(Block.__call__, window=window)
                if shape.remat != "none":
                    layer = jax.checkpoint(layer, policy=_REMAT_POLICIES[shape.remat])  # type: ignore[assignment]
                x, layer_cache = layer(block, x, tokens, fold(keys, number), layer_cache)
                caches.append(layer_cache)
            return x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *caches)

        layers = self.layers, jnp.arange(1, shape.num_hidden_layers + 1), cache
        groups = jax.tree.map(lambda leaf: leaf.reshape(-1, len(windows), *leaf.shape[1:]), layers)
        x = dropout(embeddings.astype(shape.dtype), shape.dropout, fold(keys, 0))
        x, cache = jax.lax.scan(group, x, groups, unroll=not shape.scan_layers)
        return self.norm(x), jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), cache)


class CausalLM(nnx.Module):
    """The decoder and its output matrix."""

    partition_rules: ClassVar = {
        r"(embed_tokens|lm_head|[qkv]_proj|gate_proj|up_proj)\.weight": ("tensor", "fsdp"),
        r"(o_proj|down_proj)\.weight": ("fsdp", "tensor"),
        r"norm\.weight": (),
    }

    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        self.model = Decoder(shape, attend, rngs)
        self.lm_head = None if shape.tie_word_embeddings else _linear(shape, rngs, shape.hidden_size, shape.vocab_size)

    def hidden_states(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        return self.model(self.model.embed_tokens(ids), positions, segments, keys)[0]

    def output_matrix(self) -> Array:
        """[vocabulary, hidden]"""
        return (self.lm_head or self.model.embed_tokens).weight[...]

    def __call__(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """All the logits, in float32. Training takes `hidden_states` instead, and never holds these."""
        hidden = self.hidden_states(ids, positions, segments, keys)
        matrix = self.output_matrix().astype(hidden.dtype)
        return jnp.einsum("btd,vd->btv", hidden, matrix, preferred_element_type=jnp.float32)

    def flops_per_token(self, length: int) -> float:
        """Matrix-product FLOPs of a forward and a backward pass, with causal attention as half the square."""
        shape, windows = self.model.shape, self.model.windows
        q_size, kv_size = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        spans = [min(window or length, length) for window in windows]
        keys_seen = sum(span - span * span / (2 * length) for span in spans) / len(spans)
        layer = shape.hidden_size * (2 * q_size + 2 * kv_size + 3 * shape.intermediate_size) + 2 * q_size * keys_seen
        return 6 * (shape.num_hidden_layers * layer + shape.vocab_size * shape.hidden_size)
