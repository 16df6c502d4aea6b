"""The one decoder. Model families differ only by its settings."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from easylaunch.models import rope
from easylaunch.models.layers import Embedding, LayerNorm, Linear, RMSNorm, Stacked, TiedHead, dropout, fold, stack
from easylaunch.models.quantization import Format
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain
from easylaunch_kernels.cached import Cache, cached_attention
from easylaunch_kernels.fused import is_cudnn_forward
from easylaunch_kernels.scores import SAVED, Scoring
from easylaunch_kernels.target import target

# `Transformer` settings with nothing left none or "auto".
Shape = Any
Attend = Callable[..., Array]


def _keeping(*names: str) -> Any:
    policies = jax.checkpoint_policies
    return policies.save_from_both_policies(
        policies.save_only_these_names("q", "k", "v", SAVED, "o", *names), is_cudnn_forward
    )


_REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    # The narrow tensors stay. The MLP's wide ones, which are most of a layer's memory, are recomputed.
    "selective": _keeping(),
    # No product is computed twice. An accelerator repeats a norm or an activation faster than it stores one.
    "none": _keeping("wide", "down"),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Tokens(NamedTuple):
    """What every layer needs to know of the tokens."""

    segments: Array | None
    rotation: rope.Rotation | None


def _linear(shape: Shape, rngs: nnx.Rngs, inputs: int, outputs: int, bias: bool, residual: bool = False) -> Linear:
    std = shape.initializer_range / ((2 * shape.num_hidden_layers) ** 0.5 if residual else 1)
    return Linear(inputs, outputs, std=std, dtype=shape.param_dtype, rngs=rngs, bias=bias)


def _norm(shape: Shape, size: int) -> RMSNorm:
    if shape.norm_type == "layer":
        return LayerNorm(size, eps=shape.rms_norm_eps, dtype=shape.param_dtype)
    return RMSNorm(size, eps=shape.rms_norm_eps, dtype=shape.param_dtype, offset=float(shape.norm_type == "rms_offset"))


def _features(x: Array, name: str) -> Array:
    """Left to itself, the partitioner may move tokens to the weights."""
    return checkpoint_name(constrain(x, ROWS, TOKENS, FEATURES), name)


class Attention(nnx.Module):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        q_size, kv_size = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        self.q_proj = _linear(shape, rngs, shape.hidden_size, q_size, bool(shape.attention_bias))
        self.k_proj = _linear(shape, rngs, shape.hidden_size, kv_size, bool(shape.attention_bias))
        self.v_proj = _linear(shape, rngs, shape.hidden_size, kv_size, bool(shape.attention_bias))
        self.o_proj = _linear(shape, rngs, q_size, shape.hidden_size, shape.attention_bias is True, residual=True)
        self.q_norm = _norm(shape, shape.head_dim) if shape.qk_norm else None
        self.k_norm = _norm(shape, shape.head_dim) if shape.qk_norm else None
        self.head_dim, self.soft_cap, self.attend = shape.head_dim, shape.attn_logit_softcapping, attend
        self.scale = (shape.query_pre_attn_scalar or shape.head_dim) ** -0.5

    def __call__(
        self, x: Array, tokens: Tokens, keys: Array | None, window: int | None, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        q, k, v = (
            _features(project(x, keys), name).reshape(*x.shape[:2], -1, self.head_dim)
            for name, project in (("q", self.q_proj), ("k", self.k_proj), ("v", self.v_proj))
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if tokens.rotation is not None:
            q, k = rope.rotate(q, tokens.rotation), rope.rotate(k, tokens.rotation)
        if cache is None:
            out = self.attend(q, k, v, tokens.segments, window=window, scale=self.scale)
        else:
            out, cache = cached_attention(q, k, v, cache, Scoring(self.scale, window=window, soft_cap=self.soft_cap))
        return checkpoint_name(
            self.o_proj(constrain(out.reshape(*x.shape[:2], -1), ROWS, TOKENS, FEATURES), keys), "o"
        ), cache


class MLP(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        narrow, wide, bias = shape.hidden_size, shape.intermediate_size, shape.mlp_bias
        self.gate_proj = _linear(shape, rngs, narrow, wide, bias) if shape.gated_mlp else None
        self.up_proj = _linear(shape, rngs, narrow, wide, bias)
        self.down_proj = _linear(shape, rngs, wide, narrow, bias, residual=True)
        self.activation = shape.hidden_act

    def __call__(self, x: Array, keys: Array | None) -> Array:
        activate = _ACTIVATIONS[self.activation]
        if self.gate_proj is None:
            wide = activate(_features(self.up_proj(x, keys), "wide"))
        else:
            wide = activate(_features(self.gate_proj(x, keys), "wide")) * _features(self.up_proj(x, keys), "wide")
        return checkpoint_name(self.down_proj(constrain(wide, ROWS, TOKENS, FEATURES), keys), "down")


class Block(Stacked):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(shape, shape.hidden_size)
        self.self_attn = Attention(shape, attend, rngs)
        # In a sandwich, this norms the attention's output. Otherwise, the MLP's input.
        self.post_attention_layernorm = _norm(shape, shape.hidden_size)
        self.mlp = MLP(shape, rngs)
        if shape.sandwich_norm:
            self.pre_feedforward_layernorm = _norm(shape, shape.hidden_size)
            self.post_feedforward_layernorm = _norm(shape, shape.hidden_size)
        self.dropout, self.sandwich = shape.dropout, shape.sandwich_norm

    def __call__(
        self, x: Array, tokens: Tokens, keys: Array | None, cache: Cache | None = None, *, window: int | None
    ) -> tuple[Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), tokens, keys, window, cache)
        attended = self.post_attention_layernorm(attended) if self.sandwich else attended
        x = constrain(x + dropout(attended, self.dropout, fold(keys, 0)), ROWS, TOKENS, None)
        if self.sandwich:
            mixed = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), keys))
        else:
            mixed = self.mlp(self.post_attention_layernorm(x), keys)
        return constrain(x + dropout(mixed, self.dropout, fold(keys, 1)), ROWS, TOKENS, None), cache


def stretches(kinds: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Cuts the layers into stretches that each repeat one group: the start, the end and the group's size."""
    start = 0
    while start < len(kinds):
        covered, size = 1, 1
        for trial in range(1, (len(kinds) - start) // 2 + 1):
            length = trial
            while kinds[start + length : start + length + trial] == kinds[start : start + trial]:
                length += trial
            if length > max(covered, trial):
                covered, size = length, trial
        yield start, start + covered, size
        start += covered


class Decoder(nnx.Module):
    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        embedding = partial(Embedding, size=shape.hidden_size, std=shape.initializer_range, dtype=shape.param_dtype)
        scale = shape.hidden_size**0.5 if shape.scale_embeddings else 1.0
        self.embed_tokens = embedding(shape.vocab_size, rngs=rngs, scale=scale)
        self.embed_positions = embedding(shape.max_position_embeddings, rngs=rngs) if shape.learned_positions else None
        self.layers = stack(partial(Block, shape, attend), shape.num_hidden_layers, rngs)
        self.norm = _norm(shape, shape.hidden_size)
        self.shape = nnx.static(shape)

    def tokens(self, positions: Array, segments: Array | None, window: int | None, ends: Array | None = None) -> Tokens:
        shape, is_local = self.shape, window and self.shape.rope_local_base_freq
        if shape.learned_positions:
            return Tokens(segments, None)
        theta, scaling = (shape.rope_local_base_freq, None) if is_local else (shape.rope_theta, shape.rope_scaling)
        return Tokens(segments, rope.rotation(positions, shape.rotary_size, theta, scaling, ends))

    def placed(self, embeddings: Array, positions: Array) -> Array:
        """What the first layer takes."""
        if self.embed_positions is not None:
            embeddings += self.embed_positions(positions)
        return embeddings.astype(self.shape.dtype)

    def __call__(
        self,
        embeddings: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        keys: Array | None = None,
    ) -> Array:
        """Hidden states [batch, length, hidden]. `keys` switch dropout on."""
        shape, windows = self.shape, self.shape.windows
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(embeddings.shape[1]), embeddings.shape[:2])
        tokens = {one: self.tokens(positions, segments, one) for one in dict.fromkeys(windows)}

        def group(windows: tuple[int | None, ...], x: Array, members: Any) -> tuple[Array, None]:
            for index, window in enumerate(windows):
                block, number = jax.tree.map(itemgetter(index), members) if windows[1:] else members
                layer = partial(Block.__call__, window=window)
                if shape.remat != "none" or target().platform != "cpu":
                    layer = jax.checkpoint(layer, policy=_REMAT_POLICIES[shape.remat])  # type: ignore[assignment]
                x, _ = layer(block, x, tokens[window], fold(keys, number))
            return x, None

        x = dropout(self.placed(embeddings, positions), shape.dropout, fold(keys, 0))
        for start, end, size in stretches(windows):
            layers = self.layers, jnp.arange(1, shape.num_hidden_layers + 1)
            groups = jax.tree.map(itemgetter(slice(start, end)), layers)
            if size > 1:  # Otherwise not, since XLA makes a copy of each weight that is reshaped.
                groups = jax.tree.map(lambda leaf, size=size: leaf.reshape(-1, size, *leaf.shape[1:]), groups)
            x, _ = jax.lax.scan(partial(group, windows[start : start + size]), x, groups, unroll=not shape.scan_layers)
        return self.norm(x)


class CausalLM(nnx.Module):
    """The decoder and its output matrix."""

    partition_rules: ClassVar = {
        r"(embed_tokens|lm_head)\.weight": ("tensor", "fsdp+sequence"),
        # A GPU gathers along a matrix's first dimension. For another, it would keep a turned copy of the whole stack.
        r"([qkv]_proj|gate_proj|up_proj)\.weight": ("tensor+fsdp+sequence", None),
        r"(o_proj|down_proj)\.weight": ("fsdp+sequence", "tensor"),
        r"norm\.weight": (),
    }

    def __init__(self, shape: Shape, attend: Attend, rngs: nnx.Rngs) -> None:
        self.model = Decoder(shape, attend, rngs)
        sizes = shape.hidden_size, shape.vocab_size
        self.lm_head = TiedHead(*sizes) if shape.tie_word_embeddings else _linear(shape, rngs, *sizes, bias=False)
        self.logit_soft_cap = shape.final_logit_softcapping

    def quantize(self, format: Format, stays: Callable[[str], bool]) -> None:
        """The layers' matrices, but for those of which one `stays`. Rounding the head would cost too much."""
        for path, node in list(nnx.iter_graph(self.model.layers)):
            names = (
                f"model.layers.{n}.{'.'.join(map(str, path))}.weight" for n in range(self.model.shape.num_hidden_layers)
            )
            if isinstance(node, Linear) and not any(map(stays, names)):
                node.quantize(format)

    def hidden_states(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """What `output_matrix` multiplies. An adapted head's low-rank features come after the model's own."""
        return self._for_head(self.model(self.model.embed_tokens(ids), positions, segments, keys), keys)

    def _for_head(self, hidden: Array, keys: Array | None) -> Array:
        return jnp.concatenate([hidden, self.lm_head.low_rank(hidden, keys)], -1) if self.lm_head.adaptation else hidden

    def output_matrix(self) -> Array:
        """[vocabulary, hidden]"""
        owner = self.model.embed_tokens if isinstance(self.lm_head, TiedHead) else self.lm_head
        matrix = owner.with_token_rows(owner.weight[...])
        return jnp.concatenate([matrix, self.lm_head.lora_B[...]], -1) if self.lm_head.adaptation else matrix

    def __call__(
        self, ids: Array, positions: Array | None = None, segments: Array | None = None, keys: Array | None = None
    ) -> Array:
        """All the logits, in float32. Training takes `hidden_states` instead, and never holds these."""
        return self.logits(self.model(self.model.embed_tokens(ids), positions, segments, keys), keys)

    def logits(self, hidden: Array, keys: Array | None = None) -> Array:
        """From the decoder's output."""
        matrix, cap = self.output_matrix().astype(hidden.dtype), self.logit_soft_cap
        logits = jnp.einsum("...d,vd->...v", self._for_head(hidden, keys), matrix, preferred_element_type=jnp.float32)
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def flops_per_token(self, length: int) -> float:
        """Matrix-product FLOPs of a forward and a backward pass, with causal attention as half the square."""
        shape = self.model.shape
        q_size, kv_size = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        spans = [min(window or length, length) for window in shape.windows]
        keys_seen = sum(span - span * span / (2 * length) for span in spans) / len(spans)
        widths = 2 * q_size + 2 * kv_size + (2 + shape.gated_mlp) * shape.intermediate_size
        layer = shape.hidden_size * widths + 2 * q_size * keys_seen
        return 6 * (shape.num_hidden_layers * layer + shape.vocab_size * shape.hidden_size)
