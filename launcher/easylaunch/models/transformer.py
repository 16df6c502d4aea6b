"""The transformer decoder. Every transformer family uses it, and differs only in its settings."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.models import rope
from easylaunch.models.block import Block
from easylaunch.models.language import CacheSpec, DecodeBatch, LanguageModel, LayerCache
from easylaunch.models.layers import Embedding, Linear, ModelConfig, dropout, fold, linear, norm_of, stack
from easylaunch.models.parts import PartMakers, has_cache
from easylaunch.models.reports import valid_tokens
from easylaunch.models.router import Router
from easylaunch.models.stack_names import ranges_name
from easylaunch.models.stacks import LayerInputs, scan_layers, stacks_by_layer
from easylaunch.models.tokens import Tokens
from easylaunch.parallel.activations import ROWS, TOKENS, constrain


class LayerType(NamedTuple):
    """Layers of one type compute alike, so they can share a step of a scan, or a compiled program in generation."""

    first_of_kind: int
    """The first layer with the same parts."""
    window: int | None
    has_rope: bool
    kv_source: int | None
    """The layer whose keys and values this one shares, which may be itself. None if it shares none."""


def _stacks(config: ModelConfig, makers: PartMakers, rngs: nnx.Rngs) -> Any:
    """One stack of blocks or, for layers of several kinds, a dict with a stack for each kind."""
    stacks = {}
    for kind in dict.fromkeys(config.layer_kinds):
        layers = [layer for layer, own in enumerate(config.layer_kinds) if own == kind]
        mixer_name = "linear_attn" if kind.is_linear else "self_attn"
        make_block = partial(Block, config.layer_config(kind), *makers(kind), mixer_name=mixer_name)
        stacks[ranges_name(layers)] = stack(make_block, len(layers), rngs)
    return nnx.Dict(stacks) if len(stacks) > 1 else next(iter(stacks.values()))


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, makers: PartMakers, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        embedding = partial(Embedding, std=config.initializer_range, dtype=config.param_dtype, rngs=rngs)
        self.embed_tokens = embedding(config.vocab_size, hidden, scale=hidden**0.5 if config.scale_embeddings else 1.0)
        self.embed_positions = embedding(config.max_position_embeddings, hidden) if config.learned_positions else None
        self.layers = _stacks(config, makers, rngs)
        self.norm = norm_of(config, hidden)
        if size := config.hidden_size_per_layer_input:
            self.embed_tokens_per_layer = embedding(config.vocab_size, config.num_hidden_layers * size, scale=size**0.5)
            self.per_layer_model_projection = linear(config, rngs, hidden, config.num_hidden_layers * size)
            self.per_layer_projection_norm = norm_of(config, size)
        self.config = nnx.static(config)
        if config.num_experts:
            routers = [node for one in self.blocks for _, node in nnx.iter_graph(one) if isinstance(node, Router)]
            for router in routers:
                router.layers = len(routers)

    @property
    def blocks(self) -> list[Block]:
        """The stack that holds each layer."""
        return stacks_by_layer(self.layers, self.config.num_hidden_layers)

    @property
    def layer_types(self) -> tuple[LayerType, ...]:
        config = self.config
        kinds, windows, sources = config.layer_kinds, config.windows, config.kv_sources
        return tuple(
            LayerType(
                kinds.index(kind),
                windows[layer],
                has_rope=not config.learned_positions and layer not in config.nope_layers,
                kv_source=sources[layer] if sources.count(sources[layer]) > 1 else None,
            )
            for layer, kind in enumerate(kinds)
        )

    def _rotation(self, layer_type: LayerType, positions: Array, ends: Array | None = None) -> rope.Rotation | None:
        config = self.blocks[layer_type.first_of_kind].config
        if not layer_type.has_rope:
            return None
        if layer_type.window and config.rope_local_base_freq:
            return rope.rotation(positions, config.rotary_size, config.rope_local_base_freq, None, ends)
        return rope.rotation(positions, config.rotary_size, config.rope_theta, config.rope_scaling, ends)

    def first_layer_input(self, embeddings: Array, positions: Array) -> Array:
        """The embeddings plus any learned positions, in the compute dtype."""
        if self.embed_positions is not None:
            embeddings += self.embed_positions(positions)
        return embeddings.astype(self.config.dtype)

    def per_layer_inputs(self, ids: Array, embeddings: Array, keys: Array | None = None) -> list[Array] | None:
        """Each layer's own embedding of the tokens, plus a projection of the main one, as [rows, length, size]."""
        config = self.config
        if not config.hidden_size_per_layer_input:
            return None
        shape = *ids.shape, config.num_hidden_layers, config.hidden_size_per_layer_input
        projected = constrain(
            self.per_layer_model_projection(embeddings.astype(config.dtype), keys), ROWS, TOKENS, None
        )
        projected = self.per_layer_projection_norm(projected.reshape(shape) * config.hidden_size**-0.5)
        both = (projected + self.embed_tokens_per_layer(ids).reshape(shape)) * 0.5**0.5
        return list(jnp.unstack(constrain(both.astype(config.dtype), ROWS, TOKENS, None, None), axis=2))

    def __call__(
        self, ids: Array, embeddings: Array, positions: Array | None, segments: Array | None, keys: Array | None
    ) -> Array:
        """Returns hidden states [batch, length, hidden]. Passing `keys`, one PRNG key per row, turns on dropout."""
        config, layer_types = self.config, self.layer_types
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        valid = valid_tokens(ids.shape)
        by_type = {
            one: Tokens(valid, positions, segments, self._rotation(one, positions), one.window)
            for one in dict.fromkeys(layer_types)
        }

        def layer(layer_type: LayerType, block: Block, x: Array, inputs: LayerInputs) -> tuple[Array, dict[int, Any]]:
            source, shared = layer_type.kv_source, {}
            tokens = replace(by_type[layer_type], keys=inputs.keys, per_layer_input=inputs.own)
            if source is not None:
                if source not in inputs.shared:  # This layer is the source.
                    shared[source] = block.keys_and_values(x, tokens)
                tokens = replace(tokens, shared_kv=(inputs.shared | shared)[source])
            return block(x, tokens), shared

        x = dropout(self.first_layer_input(embeddings, positions), config.dropout, fold(keys, 0))
        per_layer = self.per_layer_inputs(ids, embeddings, keys)
        return self.norm(scan_layers(self.layers, x, layer, config, keys, layer_types, per_layer))

    @property
    def has_cache(self) -> bool:
        return all(has_cache(block.mixer) for block in self.blocks)

    @property
    def cache_owners(self) -> tuple[int, ...]:
        return tuple(self.config.kv_sources)

    def cache_specs(self, layer_type: LayerType, context: int, chunk: int) -> list[CacheSpec]:
        return list(self.blocks[layer_type.first_of_kind].mixer.cache_specs(layer_type.window, context, chunk))

    def decode_step(
        self, layer_type: LayerType, x: Array, cache: LayerCache, batch: DecodeBatch
    ) -> tuple[Array, LayerCache]:
        rotation = self._rotation(layer_type, batch.positions, batch.ends[:, None])
        tokens = Tokens(
            batch.positions >= 0,
            batch.positions,
            None,
            rotation,
            layer_type.window,
            per_layer_input=batch.per_layer_input,
        )
        return self.blocks[layer_type.first_of_kind].decode(x, tokens, cache, batch.slots)


class CausalLM(LanguageModel):
    """The decoder and its output matrix."""

    partition_rules: ClassVar = {
        r"(embed_tokens(_per_layer)?|lm_head)\.weight": ("tensor", "fsdp+expert+sequence"),
        # A GPU all-gathers along a matrix's first axis. For any other, it would keep a transposed copy of the stack.
        r"([qkv]_proj|_b_proj|gate_proj|up_proj)\.weight": ("tensor+fsdp+expert+sequence", None),
        r"(_a_proj(_with_mqa)?|per_layer_(input_gate|(model_)?projection))\.weight": ("fsdp+expert+sequence", None),
        r"(o_proj|down_proj)\.weight": ("fsdp+expert+sequence", "tensor"),
        r"(norm|^score)\.weight": (),
    }

    def __init__(self, config: ModelConfig, makers: PartMakers, rngs: nnx.Rngs) -> None:
        super().__init__(Decoder(config, makers, rngs), rngs, config.final_logit_softcapping)

    def flops_per_token(self, length: int) -> float:
        """Matrix-product FLOPs of a forward and a backward pass, with causal attention as half the square."""
        config = self.model.config
        mixing = sum(
            block.mixer.products_per_token(length, window)
            for block, window in zip(self.model.blocks, config.windows, strict=True)
            if hasattr(block.mixer, "products_per_token")  # A user's mixer may not say.
        )
        head = len(config.labels) if config.labels else config.vocab_size
        outside = head + config.num_hidden_layers * config.hidden_size_per_layer_input
        return 6 * (_active_matrices(self.model.layers) + mixing + outside * config.hidden_size)


def _active_matrices(layers: Any) -> float:
    """The entries of the stacks' matrices that one token is multiplied by. LoRA's are left out."""
    nodes = dict(nnx.iter_graph(layers))
    total = sum(node.matrix_size * node.active_share for node in nodes.values() if isinstance(node, Linear))
    for path, node in nodes.items():
        is_matrix = isinstance(node, nnx.Param) and len(node.shape) > 2
        if is_matrix and not isinstance(nodes[path[:-1]], Linear) and not str(path[-1]).startswith("lora_"):
            total += node.size
    return total
