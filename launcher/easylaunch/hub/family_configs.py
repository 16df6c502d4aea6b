"""The keys of a config.json that only one family has, and that do not map one to one to settings.

A reader completes `settings` from the config `rest`. It removes the keys that it has read, and may add keys for the
general code to read. A writer changes a `config` that has the family's plain keys.
"""

from collections.abc import Callable
from typing import Any

from easylaunch.hub.rope_configs import FULL, SLIDING, rope_parameters, rope_parameters_by_layer_type
from easylaunch.models.settings import Transformer

Table = dict[str, Any]
_MINISTRAL3_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
    "attention_factor": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_GEMMA4_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_GEMMA4_EXPERTS = {
    "num_experts": "num_experts",
    "num_experts_per_tok": "top_k_experts",
    "moe_intermediate_size": "moe_intermediate_size",
}


def _every_nth_is_full(count: int, period: int, other: str) -> list[str]:
    return [other if (layer + 1) % period else FULL for layer in range(count)]


def _use_rope_parameters(config: Table, parameters: Table) -> None:
    """For the families that only transformers 5 has."""
    for key in ("rope_theta", "rope_scaling", "rope_local_base_freq"):
        config.pop(key, None)
    config["rope_parameters"] = parameters


def _write_olmo3(config: Table, model_config: Transformer) -> None:
    """transformers 4 has one base for all layers. transformers 5 takes the sliding layers' only from its own layout."""
    del config["rope_local_base_freq"]
    config["rope_parameters"] = rope_parameters_by_layer_type(model_config)


def _read_smollm3(rest: Table, settings: Table) -> None:
    """Despite its name, no_rope_layers has a 1 for each layer that does have RoPE."""
    layers, period = range(settings["num_hidden_layers"]), rest.pop("no_rope_layer_interval", 4)
    has_rope = rest.pop("no_rope_layers", None) or [(layer + 1) % period for layer in layers]
    if len(has_rope) < len(layers):
        raise ValueError(f"no_rope_layers has {len(has_rope)} entries for {len(layers)} layers")
    settings["nope_layers"] = [layer for layer in layers if not has_rope[layer]]
    slides = rest.pop("use_sliding_window", False) and settings["sliding_window"]
    if not rest.get("layer_types"):
        rest["layer_types"] = [SLIDING if slides and not has_rope[layer] else FULL for layer in layers]


def _write_smollm3(config: Table, model_config: Transformer) -> None:
    layers = range(model_config.num_hidden_layers)
    config["no_rope_layers"] = [int(layer not in model_config.nope_layers) for layer in layers]
    config["use_sliding_window"] = any(model_config.windows)


def _read_ministral3(rest: Table, settings: Table) -> None:
    if not rest.get("rope_parameters") and not settings["rope_scaling"]:
        rest["rope_parameters"] = _MINISTRAL3_ROPE


def _write_ministral3(config: Table, model_config: Transformer) -> None:
    always_read = {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": config["max_position_embeddings"]}
    _use_rope_parameters(config, always_read | rope_parameters(model_config))


def _read_qwen3_5(rest: Table, settings: Table) -> None:
    period = rest.pop("full_attention_interval", 4)
    if not rest.get("layer_types"):
        rest["layer_types"] = _every_nth_is_full(settings["num_hidden_layers"], period, "linear_attention")
    settings["hidden_act"] = "silu"  # Its convolution has this activation too, and ours has no other.


def _write_qwen3_5(config: Table, model_config: Transformer) -> None:
    if not model_config.linear_layers:
        config |= {key: 1 for key in config if key.startswith("linear_")}
    share = {"partial_rotary_factor": model_config.partial_rotary_factor}
    _use_rope_parameters(config, rope_parameters(model_config) | share)


def _read_gemma4(rest: Table, settings: Table) -> None:
    listed = rest.get("layer_types") or _every_nth_is_full(settings["num_hidden_layers"], 6, SLIDING)
    layer_types = rest["layer_types"] = [*listed[:-1], FULL]  # transformers forces the last.
    rest["rope_parameters"] = rest.get("rope_parameters") or _GEMMA4_ROPE
    if not settings["attention_k_eq_v"]:
        settings["num_global_key_value_heads"] = None
    if (by_layer := rest.pop("per_layer_config", None)) is not None:
        settings |= _global_heads({int(layer): own for layer, own in by_layer.items()}, layer_types)
    rows = rest.pop("vocab_size_per_layer_input", 262144)
    if settings.get("hidden_size_per_layer_input") and rows != settings["vocab_size"]:
        raise ValueError(f"a vocab_size_per_layer_input, {rows}, that is not the vocab_size is not implemented")
    experts = {key: rest.pop(name, None) for key, name in _GEMMA4_EXPERTS.items()}
    if "hidden_size_per_layer_input" in settings and rest.pop("enable_moe_block", False):  # Not the unified variant.
        if not all(experts.values()):
            raise ValueError(f"enable_moe_block needs {', '.join(_GEMMA4_EXPERTS.values())}")
        settings |= experts | {"experts_beside_mlp": True, "norm_topk_prob": True}


def _global_heads(by_layer: dict[int, Table], layer_types: list[str]) -> Table:
    """Reads per_layer_config, which is how transformers itself saves the heads of the layers with no window."""
    own = by_layer.get(len(layer_types) - 1, {})
    are_alike = all(by_layer.get(layer, {}) == (own if one == FULL else {}) for layer, one in enumerate(layer_types))
    if not are_alike or own.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config is implemented only for the heads of all the full_attention layers")
    return {"global_head_dim": own.get("head_dim"), "num_global_key_value_heads": own.get("num_key_value_heads")}


def _write_gemma4(config: Table, model_config: Transformer) -> None:
    _use_rope_parameters(config, rope_parameters_by_layer_type(model_config))
    config["global_head_dim"] = model_config.global_head_dim or model_config.head_dim
    config["use_double_wide_mlp"] = model_config.use_double_wide_mlp
    config["vocab_size_per_layer_input"] = model_config.vocab_size
    if model_config.num_experts:
        config["enable_moe_block"] = True
        config |= {name: getattr(model_config, key) for key, name in _GEMMA4_EXPERTS.items()}


READERS: dict[str, Callable[[Table, Table], None]] = {
    "smollm3": _read_smollm3,
    "ministral3": _read_ministral3,
    "qwen3_5_text": _read_qwen3_5,
    "gemma4_text": _read_gemma4,
}
WRITERS: dict[str, Callable[[Table, Transformer], None]] = {
    "olmo3": _write_olmo3,
    "smollm3": _write_smollm3,
    "ministral3": _write_ministral3,
    "qwen3_5_text": _write_qwen3_5,
    "gemma4_text": _write_gemma4,
}
