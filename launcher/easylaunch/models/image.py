"""A diffusion transformer (Peebles and Xie, 2023) that predicts the clean image (Li and He, 2025).

Each image token holds a noisy patch and the source image's patch at the same position. Text tokens are appended, and
attention is bidirectional. The timestep and the mean text embedding scale, shift and gate each layer.
"""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.models import rope
from easylaunch.models.layers import Embedding, Linear, ModelConfig, Stacked, dropout, fold, norm_of, patches, stack
from easylaunch.models.mixers import Attend, Attention
from easylaunch.models.mlp import MLP
from easylaunch.models.stacks import LayerInputs, scan_layers
from easylaunch.models.tokens import Tokens
from easylaunch.models.transformer import CausalLM
from easylaunch.parallel.activations import ROWS, TOKENS, constrain


def _sinusoidal(values: Array, size: int) -> Array:
    """Sinusoidal embeddings of positions or timesteps: [..., size]."""
    angles = values[..., None] * rope.frequencies(size, 1e4, None).astype("float32")
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


class Block(Stacked):
    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs) -> None:
        layer_config = config.layers
        width = config.hidden_size
        self.modulation = Linear(width, 6 * width, std=0, dtype=layer_config.param_dtype, rngs=rngs, bias=True)
        self.input_layernorm = norm_of(layer_config, width)
        self.self_attn = Attention(layer_config, attend, rngs)
        self.post_attention_layernorm = norm_of(layer_config, width)
        self.mlp = MLP(layer_config, rngs)
        self.dropout = config.dropout

    def __call__(self, x: Array, condition: Array, tokens: Tokens, keys: Array | None) -> Array:
        modulations = jnp.split(self.modulation(condition, keys), 6, -1)
        tokens = replace(tokens, keys=keys)
        branches: list[tuple[Any, Any]] = [
            (self.input_layernorm, self.self_attn),
            (self.post_attention_layernorm, self.mlp),
        ]
        for index, (norm, branch) in enumerate(branches):
            scale, shift, gate = modulations[3 * index : 3 * index + 3]
            out = branch(norm(x) * (1 + scale) + shift, tokens) * (1 + gate)
            x = constrain(x + dropout(out, self.dropout, fold(keys, index)), ROWS, TOKENS, None)
        return x


class Denoiser(nnx.Module):
    partition_rules: ClassVar = CausalLM.partition_rules

    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        patch_dim = 3 * config.patch_size**2
        options: dict[str, Any] = {"dtype": config.param_dtype, "rngs": rngs}
        self.embed_tokens = Embedding(config.vocab_size, width, std=1, **options)
        self.embed_patches = Linear(2 * patch_dim + 1, width, std=(2 * patch_dim) ** -0.5, bias=True, **options)
        self.embed_positions = Embedding(config.patches, width, std=0.5, **options)
        self.time_proj = Linear(width, width, std=width**-0.5, bias=True, **options)
        self.text_proj = Linear(width, width, std=width**-0.5, bias=True, **options)
        self.layers = stack(partial(Block, config, attend), config.num_hidden_layers, rngs)
        self.modulation = Linear(width, 2 * width, std=0, bias=True, **options)
        self.head = Linear(width, patch_dim, std=0, bias=True, **options)
        self.config = nnx.static(config)

    def __call__(
        self,
        noisy: Array,
        time: Array,
        source: Array,
        has_source: Array,
        text: Array,
        text_mask: Array,
        keys: Array | None = None,
    ) -> Array:
        """Predicts the clean images. Images are [rows, side, side, 3] in -1 to 1; `time` is 0 for noise, 1 for clean.

        `source` is used only in rows where `has_source` [rows] is true, and `text` [rows, length] only where
        `text_mask` is.
        """
        config = self.config
        size = config.patch_size
        source_mask = has_source[:, None, None]
        flag = jnp.broadcast_to(source_mask, (len(noisy), config.patches, 1))
        inputs = jnp.concatenate([patches(noisy, size), source_mask * patches(source, size), flag], -1)
        x = self.embed_patches(inputs.astype(config.dtype), keys) + self.embed_positions.weight[...]
        text_embeddings = self.embed_tokens(text) + _sinusoidal(jnp.arange(text.shape[1]), config.hidden_size) / 2
        # Applying the activation before the mean makes the result depend on token order.
        text_lengths = jnp.maximum(text_mask.sum(1, keepdims=True), 1)
        pooled_text = jnp.sum(jax.nn.silu(text_embeddings) * text_mask[..., None], 1) / text_lengths
        time_embedding = _sinusoidal(100 * time, config.hidden_size)
        condition = self.time_proj(time_embedding, keys) + self.text_proj(pooled_text, keys)
        condition = jax.nn.silu(condition)[:, None].astype(config.dtype)
        segments = jnp.pad((~text_mask).astype(jnp.int32), [(0, 0), (config.patches, 0)])
        tokens = Tokens(segments == 0, segments=segments)

        def layer(_: None, block: Block, x: Array, inputs: LayerInputs) -> tuple[Array, dict[int, Any]]:
            return block(x, condition, tokens, inputs.keys), {}

        x = dropout(jnp.concatenate([x, text_embeddings], 1).astype(config.dtype), config.dropout, fold(keys, 0))
        x = scan_layers(self.layers, constrain(x, ROWS, TOKENS, None), layer, config, keys)[:, : config.patches]
        scale, shift = jnp.split(self.modulation(condition, keys), 2, -1)
        # No norm here: it would lose a patch's brightness.
        out = self.head((x * (1 + scale) + shift).astype(jnp.float32), keys)
        side = config.image_size // size
        return out.reshape(-1, side, side, size, 3 * size).swapaxes(2, 3).reshape(noisy.shape)
