"""Defaults and checks for the decoder's experts, its kinds of token mixer, and swapped parts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from easylaunch.models.settings.transformer import Transformer

_NOT_FOR_LATENTS = (
    "qk_norm", "v_norm", "attn_output_gate", "learned_positions", "nope_layers", "global_head_dim",
    "num_global_key_value_heads", "attention_k_eq_v", "num_kv_shared_layers",
)  # fmt: skip


def expert_defaults(model: "Transformer", dense_width: int) -> dict[str, Any]:
    """From scratch, the load is kept even. A pretrained model's routing is left as it is."""
    if not model.num_experts:
        return {}
    balancing = {
        "router_aux_loss_coef": 1e-4 if model.selection_bias else 1e-2,
        "router_z_loss_coef": 1e-3 if model.router_scores == "softmax" else 0.0,
        "selection_bias_rate": 1e-3 if model.selection_bias else 0.0,
    }
    return {
        "moe_intermediate_size": max(dense_width // (model.num_experts_per_tok + model.num_shared_experts), 1),
        # One renormalized score is always 1, which would give the router no gradient.
        "norm_topk_prob": model.num_experts_per_tok > 1,
        "topk_group": model.n_group,
        **(dict.fromkeys(balancing, 0.0) if model.pretrained else balancing),
    }


def delta_net_defaults(model: "Transformer", head_dim: int) -> dict[str, int]:
    heads = model.linear_num_key_heads or model.num_attention_heads
    size = model.linear_key_head_dim or min(head_dim, 128)
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


def problems(model: "Transformer") -> Iterator[str]:
    last = model.num_hidden_layers - 1
    for key in ("dense_layers", "nope_layers", "mlp_layers", "mixer_layers"):
        if (highest := max(getattr(model, key), default=0)) > last:
            yield f"{key} names layer {highest}, but the layers are 0 to {last}. Remove it."
    if model.hidden_act == "clamped_swiglu" and not model.gated_mlp:
        yield "hidden_act clamped_swiglu needs a gate. Set gated_mlp to true."
    if not model.pre_norm and not model.sandwich_norm:
        yield "pre_norm false leaves a layer with no norm. Set sandwich_norm, which norms each branch's output."
    if model.qk_norm_across_heads and not model.qk_norm:
        yield "qk_norm_across_heads has no norm to widen. Set qk_norm."
    if (key_heads := model.linear_num_key_heads) and (model.linear_num_value_heads or 0) % key_heads:
        yield f"linear_num_key_heads {key_heads} must divide linear_num_value_heads {model.linear_num_value_heads}."
    yield from _global_problems(model)
    if model.num_kv_shared_layers:
        yield from _sharing_problems(model)
    if model.num_experts:
        yield from _expert_problems(model)
    if model.kv_lora_rank:
        yield from _latent_problems(model)


def _global_problems(model: "Transformer") -> Iterator[str]:
    if model.num_attention_heads % (heads := model.num_global_key_value_heads or 1):
        yield f"num_global_key_value_heads {heads} must divide num_attention_heads {model.num_attention_heads}."
    if (size := model.global_head_dim) and int(size * model.partial_rotary_factor) % 2:
        yield f"global_head_dim {size} must have an even number of rotary features, because they turn in pairs."
    if size and model.rope_scaling and model.rope_scaling.rope_type == "longrope":
        yield "longrope's factors fit one size of head. Remove global_head_dim, or use another rope_scaling."


def _sharing_problems(model: "Transformer") -> Iterator[str]:
    count, types = model.num_kv_shared_layers, model.types_by_layer
    own = max(len(types) - count, 0)
    if lacking := set(types[own:]) - {*types[:own], "linear_attention"}:
        yield f"num_kv_shared_layers {count} leaves no earlier {min(lacking)} layer to take keys from. Lower it."
    if model.mixer is not None:
        yield "A mixer of your own cannot share keys and values. Remove it, or num_kv_shared_layers."


def _expert_problems(model: "Transformer") -> Iterator[str]:
    experts, chosen, groups = model.num_experts, model.num_experts_per_tok, model.n_group
    best_groups = model.topk_group or groups
    if chosen > experts:
        yield f"num_experts_per_tok {chosen} is more than num_experts {experts}. Lower it."
    elif experts % groups:
        yield f"n_group {groups} does not divide num_experts {experts}. Change one."
    elif best_groups > groups:
        yield f"topk_group {best_groups} is more than n_group {groups}. Lower it."
    elif chosen > (reachable := experts // groups * best_groups):
        yield f"topk_group {best_groups} leaves {reachable} experts, fewer than num_experts_per_tok {chosen}. Raise it."
    if model.experts_beside_mlp and (model.num_shared_experts or model.shared_expert_gate or not model.pre_norm):
        yield "experts_beside_mlp has its own shared expert and norms. Remove the keys of shared experts, and pre_norm."
    elif model.shared_expert_gate and not model.num_shared_experts:
        yield "shared_expert_gate has nothing to gate. Set num_shared_experts."
    if model.selection_bias_rate and not model.selection_bias:
        yield "selection_bias_rate has no bias to move. Set selection_bias, or use router_aux_loss_coef."


def _latent_problems(model: "Transformer") -> Iterator[str]:
    rotary = model.qk_rope_head_dim or 0
    if model.head_dim and (rotary % 2 or rotary >= model.head_dim):
        yield f"qk_rope_head_dim {rotary} must be even, and below head_dim {model.head_dim}, which includes it."
    if model.num_key_value_heads != model.num_attention_heads:
        yield "num_key_value_heads does not apply to latent attention, which has keys for every head. Remove it."
    given = [key for key in _NOT_FOR_LATENTS if getattr(model, key)]
    if model.partial_rotary_factor != 1:
        given.append("partial_rotary_factor")
    if model.rope_scaling and model.rope_scaling.llama_4_scaling_beta:
        given.append("rope_scaling.llama_4_scaling_beta")
    for key in given:
        yield f"{key} does not apply to latent attention. Remove it, or kv_lora_rank."
