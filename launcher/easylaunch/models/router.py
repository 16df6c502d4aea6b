"""The router of a mixture of experts: it chooses each token's experts, and keeps their load even."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easylaunch.models.layers import ModelConfig, normal, unit_rms
from easylaunch.models.reports import Buffer, Key, add_loss, emit
from easylaunch.models.tokens import Tokens
from easylaunch.parallel.activations import ROWS, TOKENS, constrain, per_shard, usable

CHOSEN = "chosen_experts"
"""The `checkpoint_name` of the choices. Every remat policy saves them, since recomputing might flip a near tie."""
_LOAD = "expert_load"


def _toward_even_load(rate: float, bias: Array, load: Array, _: Array) -> Array:
    """DeepSeek-V3's rule: each expert's bias takes one step up if its load is below the mean, or down if above."""
    return bias + rate * jnp.sign(load.mean() - load)


class Router(nnx.Module):
    """It computes in float32, whatever the model's dtype."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        count = config.num_experts
        self.weight = normal((count, config.hidden_size), config.initializer_range, config.param_dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(count, config.param_dtype)) if config.router_bias else None
        if config.selection_bias:
            rule = partial(_toward_even_load, config.selection_bias_rate) if config.selection_bias_rate else None
            self.e_score_correction_bias = Buffer(jnp.zeros(count, jnp.float32), report=_LOAD, rule=rule)
        if config.experts_beside_mlp:
            self.scale = nnx.Param(jnp.ones(config.hidden_size, config.param_dtype))
            self.per_expert_scale = nnx.Param(jnp.ones(count, config.param_dtype))
        self.config = nnx.static(config)
        self.layers = len(config.expert_layers)
        """How many layers have a router. The decoder counts them, since a user's part may replace or hold one."""

    def __call__(self, x: Array, tokens: Tokens) -> tuple[Array, Array]:
        """Returns each token's experts and their gates, both [rows, length, num_experts_per_tok]."""
        config = self.config
        score = jax.nn.softmax if config.router_scores == "softmax" else jax.nn.sigmoid
        weight = self.weight[...].astype(jnp.float32)
        x = x.astype(jnp.float32)
        if config.experts_beside_mlp:
            x = unit_rms(x, config.rms_norm_eps) * self.scale[...] * config.hidden_size**-0.5
        logits = jnp.einsum("blh,eh->ble", x, weight, precision="highest")
        logits = constrain(logits if self.bias is None else logits + self.bias[...], ROWS, TOKENS, None)
        scores = score(logits)
        candidates = logits if config.top_k_first else scores
        ranking = candidates + self.e_score_correction_bias[...] if config.selection_bias else candidates
        own = PartitionSpec(usable(ROWS, len(x)), usable(TOKENS, x.shape[1]))
        chosen = checkpoint_name(per_shard(partial(_top_k, config), (own,), own)(lax.stop_gradient(ranking)), CHOSEN)
        is_chosen = chosen[..., None] == jnp.arange(config.num_experts)
        gates = jnp.where(is_chosen, candidates[:, :, None], 0).sum(-1)  # A gather's gradient would be a slow scatter.
        gates = score(gates) if config.top_k_first else gates
        if config.norm_topk_prob:
            gates /= gates.sum(-1, keepdims=True) + 1e-20
        if config.experts_beside_mlp:
            gates *= jnp.where(is_chosen, self.per_expert_scale[...].astype(jnp.float32), 0).sum(-1)
        _report(config, self.layers, tokens, logits, scores, is_chosen.any(2))
        return chosen, gates * config.routed_scaling_factor


def _top_k(config: ModelConfig, ranking: Array) -> Array:
    """The best experts. With groups, they come from the groups whose two best experts have the highest sum."""
    if config.topk_group < config.n_group:
        groups = ranking.reshape(*ranking.shape[:-1], config.n_group, -1)
        best = lax.top_k(lax.top_k(groups, min(groups.shape[-1], 2))[0].sum(-1), config.topk_group)[1]
        is_best = (best[..., None] == jnp.arange(config.n_group)).any(-2)
        ranking = jnp.where(is_best[..., None], groups, -jnp.inf).reshape(ranking.shape)
    return lax.top_k(ranking, config.num_experts_per_tok)[1]


def _report(config: ModelConfig, layers: int, tokens: Tokens, logits: Array, scores: Array, is_chosen: Array) -> None:
    """Reports the load, and the two losses. Each loss is a mean over the layers with experts, as in transformers."""
    emit(Key(_LOAD, "expert_load"), tokens.sum(is_chosen), tokens.count)
    if coefficient := config.router_aux_loss_coef:
        shares = scores / scores.sum(-1, keepdims=True)
        balance = config.num_experts * jnp.sum(_load_in_document(is_chosen, tokens) * shares, -1)
        add_loss("router_aux_loss", coefficient / layers * tokens.sum(balance), tokens.count)
    if coefficient := config.router_z_loss_coef:
        squares = jnp.square(jax.nn.logsumexp(logits, -1))
        add_loss("router_z_loss", coefficient / layers * tokens.sum(squares), tokens.count)


def _load_in_document(is_chosen: Array, tokens: Tokens) -> Array:
    """For each token and expert, the fraction of the valid tokens in the token's document that chose the expert.

    Balancing within each document makes the loss a plain sum over tokens, which no split or packing of a batch changes.
    """
    valid = tokens.valid[..., None]
    counts = jnp.concatenate([is_chosen & valid, valid], -1).astype(jnp.int32)
    if (segments := tokens.segments) is None:
        sums = counts.sum(1, keepdims=True)
    else:
        # A running sum at the document's end, less that before its start. XLA aborts on a gather along sharded tokens.
        running = jnp.cumsum(counts, 1)
        is_first = jnp.diff(segments, prepend=-1)[..., None] != 0
        is_last = jnp.diff(segments, append=-1)[..., None] != 0
        at_end = lax.cummin(jnp.where(is_last, running, running[:, -1:]), 1, reverse=True)
        sums = at_end - lax.cummax(jnp.where(is_first, running - counts, 0), 1)
    return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1)
