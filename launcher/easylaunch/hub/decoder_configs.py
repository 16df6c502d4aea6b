"""The decoder's part of a config.json, in the layout of transformers 4 or 5."""

from dataclasses import replace
from typing import Any

from easylaunch.hub.expert_configs import expert_config, read_experts
from easylaunch.hub.family_configs import READERS, WRITERS
from easylaunch.hub.rope_configs import FULL, SLIDING, read_rope, scaling_table
from easylaunch.models.families import FAMILIES
from easylaunch.models.family import DECODER_KEYS, DELTA_NET_KEYS, EXPERT_KEYS, GLOBAL_KEYS, LATENT_KEYS, OWN, Family
from easylaunch.models.settings import Transformer

ACTIVATIONS = {"swish": "silu", **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_python_tanh"], "gelu_pytorch_tanh")}


def read_decoder(rest: dict[str, Any], model_type: str, family: Family) -> dict[str, Any]:
    """Reads the decoder's settings from the config `rest`, and removes the keys that it has read."""
    if model_type == OWN:
        return {key: rest.pop(key) for key in DECODER_KEYS if key in rest}
    model_type = family.like or model_type
    settings = {
        key: rest.pop(family.config_key_names.get(key, key), default) for key, default in family.config_defaults.items()
    }
    if wrong := [key for key in DECODER_KEYS[:7] if type(settings.get(key) or 0) is not int]:
        raise ValueError(
            f"{family.config_key_names.get(wrong[0], wrong[0])} = {settings[wrong[0]]!r} is not a whole number"
        )
    # Gemma's files have a second, unused, name for the activation.
    for key in (*family.required_values, "hidden_act"):
        rest.pop(key, None)
    if "hidden_act" in settings:
        settings["hidden_act"] = ACTIVATIONS.get(settings["hidden_act"], settings["hidden_act"])
    if "num_experts" in settings:
        read_experts(rest, settings, model_type)
    if reader := READERS.get(model_type):
        reader(rest, settings)
    settings["intermediate_size"] = settings["intermediate_size"] or 4 * settings["hidden_size"]
    settings.setdefault("head_dim", None)
    settings["head_dim"] = settings["head_dim"] or settings["hidden_size"] // settings["num_attention_heads"]
    if "rope_theta" in settings:
        read_rope(rest, settings, model_type)
    if family.windows != "all":
        _read_windows(rest, settings, family)
    return settings | dict(family.fixed_settings)


def _read_windows(rest: dict[str, Any], settings: dict[str, Any], family: Family) -> None:
    layers = range(settings["num_hidden_layers"])
    listed = rest.pop("layer_types", None)
    settings.setdefault("sliding_window", None)
    slides = [True for _ in layers]
    if family.windows == "late":
        first = rest.pop("max_window_layers", 28)
        slides = [layer >= first for layer in layers]
        if not rest.pop("use_sliding_window", False):
            settings["sliding_window"] = None
    elif isinstance(family.windows, int):
        period = rest.pop("sliding_window_pattern", None) or family.windows
        slides = [(layer + 1) % period > 0 for layer in layers]
    layer_types = listed or [SLIDING if one and settings["sliding_window"] else FULL for one in slides]
    if len(layer_types) != len(layers):
        raise ValueError(f"layer_types has {len(layer_types)} entries for {len(layers)} layers")
    period = next(size for size in range(1, len(layer_types) + 1) if layer_types[size:] == layer_types[:-size])
    if SLIDING not in layer_types:
        settings["sliding_window"] = None
    if layer_types[:period] != [FULL]:
        settings["layer_types"] = layer_types[:period]


def canonical_decoder(model_config: Transformer) -> dict[str, Any]:
    """The decoder's architecture settings in canonical form, so that equivalent decoders compare equal."""
    found = {key: getattr(model_config, key) for key in DECODER_KEYS}
    found |= {
        "layer_types": list(model_config.types_by_layer),
        "nope_layers": sorted(set(model_config.nope_layers)),
        "sliding_window": model_config.sliding_window if any(model_config.windows) else None,
        "rope_local_base_freq": model_config.rope_local_base_freq if any(model_config.windows) else None,
        "rope_scaling": scaling_table(model_config.rope_scaling),
    }
    for key, usual in (("global_head_dim", "head_dim"), ("num_global_key_value_heads", "num_key_value_heads")):
        if found[key] == found[usual]:
            found[key] = None
    if not found["global_head_dim"] or FULL not in model_config.types_by_layer:
        found["query_pre_attn_scalar"] = model_config.query_pre_attn_scalar or model_config.head_dim
    if not model_config.rope_scaling and found["rope_local_base_freq"] == model_config.rope_theta:
        found["rope_local_base_freq"] = None
    if model_config.num_experts:
        found |= _canonical_experts(model_config)
    return found | dict.fromkeys(_keys_without_effect(model_config))


def _keys_without_effect(model_config: Transformer) -> list[str]:
    keys = [
        key for switch, *others in (EXPERT_KEYS, LATENT_KEYS) if not getattr(model_config, switch) for key in others
    ]
    if model_config.hidden_act != "clamped_swiglu":
        keys += ["swiglu_limit", "swiglu_alpha"]
    if not model_config.linear_layers:
        keys += DELTA_NET_KEYS
    if FULL not in model_config.types_by_layer:
        keys += GLOBAL_KEYS
    if not model_config.num_kv_shared_layers:
        keys.append("use_double_wide_mlp")
    if not model_config.num_shared_experts:
        keys.append("shared_expert_intermediate_size")
    return keys


def _canonical_experts(model_config: Transformer) -> dict[str, Any]:
    found: dict[str, Any] = {"dense_layers": sorted(set(model_config.dense_layers))}
    if not model_config.dense_layers and not model_config.experts_beside_mlp:
        found["intermediate_size"] = None
    found["shared_expert_intermediate_size"] = (
        model_config.shared_expert_intermediate_size or model_config.moe_intermediate_size
    )
    has_groups = model_config.topk_group != model_config.n_group
    if model_config.top_k_first and not model_config.selection_bias and not has_groups:
        # The same experts are then chosen either way, and a softmax of their logits is the renormalized softmax.
        is_normalized = model_config.norm_topk_prob or model_config.router_scores == "softmax"
        found |= {"top_k_first": False, "norm_topk_prob": is_normalized}
    return found


def decoder_config(model_config: Transformer, model_type: str) -> dict[str, Any]:
    family = FAMILIES[model_type]
    values = canonical_decoder(model_config)
    values["intermediate_size"] = model_config.intermediate_size
    if model_type == OWN:
        return {key: value for key, value in values.items() if key not in _keys_without_effect(model_config)}
    model_type = family.like or model_type
    values["rope_local_base_freq"] = values["rope_local_base_freq"] or model_config.rope_theta
    if (scalar := values["query_pre_attn_scalar"]) and scalar == int(scalar):
        values["query_pre_attn_scalar"] = int(scalar)
    config = {family.config_key_names.get(key, key): values[key] for key in family.config_defaults}
    if family.windows != "all":
        config["layer_types"] = values["layer_types"]
    if family.windows == "late":
        config |= {
            "use_sliding_window": any(model_config.windows),
            "max_window_layers": model_config.windows.count(None),
        }
    elif (
        family.windows != "all" and "sliding_window" in config
    ):  # These classes build a sliding mask even if no layer uses it.
        config["sliding_window"] = config["sliding_window"] or model_config.max_position_embeddings
    if model_type == "phi3" and (scaling := config["rope_scaling"]):
        original = config["original_max_position_embeddings"] = scaling.get("original_max_position_embeddings", 4096)
        # transformers 4 takes just three keys here, and works out the rest.
        short = {"type": scaling["rope_type"], **{key: scaling.get(key) for key in ("short_factor", "long_factor")}}
        assert model_config.rope_scaling is not None and model_config.max_position_embeddings is not None
        factor = model_config.max_position_embeddings / original
        inferred = replace(model_config.rope_scaling, factor=factor, attention_factor=None)
        config["rope_scaling"] = short if scaling_table(inferred) == scaling else scaling
    if "num_experts" in family.config_defaults:
        config |= expert_config(config, model_config, model_type)
    if writer := WRITERS.get(model_type):
        writer(config, model_config)
    if model_type == "gpt2":
        # Dropout belongs to a run, not to the model. If these keys were absent, GPT-2 would default to 0.1.
        config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    return config
