"""Your own Flax NNX model. It is sharded, saved and evaluated without knowing of any of that."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from easylaunch import Config, Context

extends = ["quickstart"]


class WindowNetwork(nnx.Module):
    """Predicts each token from the embeddings of the few before it."""

    def __init__(self, vocab_size: int, width: int, window: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, width, rngs=rngs)
        self.hidden = nnx.Linear(window * width, 4 * width, rngs=rngs)
        self.head = nnx.Linear(4 * width, vocab_size, rngs=rngs)
        self.window = window

    def __call__(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embed(ids)
        # `positions` starts again with each document in a packed row, which keeps the documents apart.
        earlier = [jnp.roll(x, back, 1) * (positions >= back)[..., None] for back in range(self.window)]
        return self.head(jax.nn.gelu(self.hidden(jnp.concatenate(earlier, -1))))


@dataclass
class Window:
    """A feed-forward language model."""

    width: int = 64
    """Size of an embedding."""
    window: int = 8
    """Tokens that each prediction sees."""

    def create(self, context: Context) -> nnx.Module:
        return WindowNetwork(context.vocab_size, self.width, self.window, context.rngs)


config = Config(model=Window())
