"""What the decoder's layers keep and compute for each token, before any sharding. Layers of a model may differ."""

from statistics import fmean
from typing import Any, NamedTuple

from easylaunch.models.mixers import keys_seen
from easylaunch_kernels.padding import round_up


class LayerSizes(NamedTuple):
    """For one token in one layer. Each is a number of features, unless it says otherwise."""

    queries: float = 0
    keys: float = 0
    attended: float = 0
    """The attention's output, with each head padded as a TPU stores it."""
    others: float = 0
    """What else the mixer keeps for the backward pass: gates, and a delta net's projections and output."""
    state: float = 0
    """The entries of a delta net's state, which is not per token."""
    attention_products: float = 0
    """Multiply-adds of the queries with the keys."""
    dense_mlp: float = 0


def _of_layer(decoder: Any, layer: int, length: int) -> LayerSizes:
    kind = decoder.layer_kinds[layer]
    config = decoder.layer_config(kind)
    dense_mlp = config.intermediate_size if kind.mlp == "dense" else 0
    if kind.mixer == "delta_net":
        others = 2 * config.linear_key_size + 3 * config.linear_value_size
        return LayerSizes(
            others=others, state=config.linear_key_head_dim * config.linear_value_size, dense_mlp=dense_mlp
        )
    queries = config.num_attention_heads * config.head_dim
    return LayerSizes(
        queries,
        keys=0 if kind.shares_kv else config.num_key_value_heads * config.head_dim,
        attended=config.num_attention_heads * round_up(config.head_dim, 128),
        others=queries if config.attn_output_gate else 0,
        attention_products=queries * keys_seen(length, decoder.windows[layer]),
        dense_mlp=dense_mlp,
    )


def average_and_largest(decoder: Any, length: int) -> tuple[LayerSizes, LayerSizes]:
    """Each size's mean and its maximum over the layers."""
    by_size = list(zip(*(_of_layer(decoder, layer, length) for layer in range(decoder.num_hidden_layers)), strict=True))
    return LayerSizes(*map(fmean, by_size)), LayerSizes(*map(max, by_size))
