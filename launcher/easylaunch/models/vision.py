"""SmolVLM: a SigLIP encoder, a connector, and the decoder."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.models.block import Block
from easylaunch.models.layers import Embedding, ModelConfig, linear, norm_of, patches, stack
from easylaunch.models.mixers import Attend, Attention
from easylaunch.models.mlp import MLP
from easylaunch.models.parts import PartMakers
from easylaunch.models.stacks import LayerInputs, scan_layers
from easylaunch.models.tokens import Tokens
from easylaunch.models.transformer import CausalLM
from easylaunch.parallel.activations import ROWS, TOKENS, constrain


class PatchEmbedding(nnx.Module):
    """Embeds patches with a matmul. The weight has the shape of the equivalent convolution's."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        size = config.vision_hidden_size, 3, config.patch_size, config.patch_size
        weight = jax.random.normal(rngs.params(), size) / (3**0.5 * config.patch_size)
        self.weight = nnx.Param(weight.astype(config.param_dtype))
        self.bias = nnx.Param(jnp.zeros(size[0], config.param_dtype))

    def __call__(self, images: Array) -> Array:
        matrix = jnp.moveaxis(self.weight[...], 1, -1).reshape(len(self.weight), -1).astype(images.dtype)
        return patches(images, self.weight.shape[-1]) @ matrix.T + self.bias[...].astype(images.dtype)


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, attend: Attend, rngs: nnx.Rngs) -> None:
        encoder = config.encoder
        count = (config.image_size // config.patch_size) ** 2
        self.patch_embedding = PatchEmbedding(config, rngs)
        std = encoder.hidden_size**-0.5
        self.position_embedding = Embedding(count, encoder.hidden_size, std=std, dtype=encoder.param_dtype, rngs=rngs)
        make_block = partial(Block, encoder, partial(Attention, encoder, attend), partial(MLP, encoder))
        self.layers = stack(make_block, encoder.num_hidden_layers, rngs)
        self.post_layernorm = norm_of(encoder, encoder.hidden_size)
        self.config = nnx.static(encoder)

    def __call__(self, images: Array, keys: Array | None) -> Array:
        def layer(_: None, block: Block, x: Array, inputs: LayerInputs) -> tuple[Array, dict[int, Any]]:
            return block(x, Tokens(jnp.ones(x.shape[:2], bool), keys=inputs.keys)), {}

        x = self.patch_embedding(images) + self.position_embedding.weight[...].astype(images.dtype)
        return self.post_layernorm(scan_layers(self.layers, constrain(x, ROWS, TOKENS, None), layer, self.config, keys))


class VisionLM(CausalLM):
    """A decoder that also reads images. `pixels` is uint8, [rows, tiles, side, side, 3].

    A row's image tokens take its tiles' features in order. Tiles left over are padding.
    """

    def __init__(self, config: ModelConfig, makers: PartMakers, attend_to_patches: Attend, rngs: nnx.Rngs) -> None:
        super().__init__(config, makers, rngs)
        self.vision_model = Encoder(config, attend_to_patches, rngs)
        self.connector = linear(config, rngs, config.vision_hidden_size * config.scale_factor**2, config.hidden_size)

    def image_features(self, tiles: Array, keys: Array | None = None) -> Array:
        """Encodes image tiles as input embeddings for the decoder: [tiles, tokens, hidden]."""
        config = self.model.config
        side = config.image_size // config.patch_size
        images = (tiles / 255 - jnp.array(config.image_mean)) / jnp.array(config.image_std)
        features = self.vision_model(images.astype(config.dtype), keys)
        return self.connector(patches(features.reshape(len(features), side, side, -1), config.scale_factor), keys)

    def _body(
        self, ids: Array, pixels: Array | None, positions: Array | None, segments: Array | None, keys: Array | None
    ) -> Array:
        x = self.model.embed_tokens(ids)
        if pixels is not None:
            rows, count = pixels.shape[:2]
            tile_keys = None if keys is None else jax.vmap(partial(jax.random.split, num=count))(keys).reshape(-1)
            features = self.image_features(pixels.reshape(-1, *pixels.shape[2:]), tile_keys)
            features = features.reshape(rows, -1, x.shape[2])
            is_image = ids == self.model.config.image_token_id
            places = jnp.clip(jnp.cumsum(is_image, 1) - 1, 0, features.shape[1] - 1)
            x = jnp.where(is_image[..., None], jnp.take_along_axis(features, places[..., None], 1), x)
        return self.model(ids, constrain(x, ROWS, TOKENS, None), positions, segments, keys)

    def hidden_states(
        self,
        ids: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        keys: Array | None = None,
        pixels: Array | None = None,
    ) -> Array:
        return self._for_head(self._body(ids, pixels, positions, segments, keys), keys)

    def __call__(
        self,
        ids: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        keys: Array | None = None,
        pixels: Array | None = None,
    ) -> Array:
        return self.logits(self._body(ids, pixels, positions, segments, keys), keys)
