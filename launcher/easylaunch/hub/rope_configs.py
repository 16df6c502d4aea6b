"""RoPE's part of a config.json, in the layout of transformers 4 or 5."""

import math
from typing import Any

from easylaunch.models.settings import RopeScaling, Transformer
from easylaunch.models.settings.rope import ROPE_KEYS

SLIDING, FULL = "sliding_attention", "full_attention"
_DEEPSEEK_KEY, _MINISTRAL_KEY = "mscale_all_dim", "llama_4_scaling_beta"
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")
"""Qwen's positions have three axes, which differ only in images. For text that is plain RoPE."""


def read_rope(rest: dict[str, Any], settings: dict[str, Any], model_type: str) -> None:
    rope = dict(rest.pop("rope_parameters", None) or {})
    if "rope_local_base_freq" in settings and {SLIDING, FULL} & rope.keys():
        local = dict(rope.get(SLIDING) or {})
        settings["rope_local_base_freq"] = local.pop("rope_theta", settings["rope_local_base_freq"])
        if local not in ({}, {"rope_type": "default"}):
            raise ValueError(f"rope_parameters.{SLIDING} {local} is not implemented")
        rope = dict(rope.get(FULL) or {})
    elif rope and model_type == "olmo3":  # transformers ignores such a table.
        raise ValueError(f"rope_parameters must have a table for {FULL}, and one for {SLIDING}")
    rope = {key: value for key, value in (rope | (settings["rope_scaling"] or {})).items() if value is not None}
    settings["rope_theta"] = rope.pop("rope_theta", settings["rope_theta"])
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    rope = {key: value for key, value in rope.items() if key not in _FOR_IMAGES}
    if rope_type == "proportional":
        rope.setdefault("factor", 1.0)
        share = None
    else:
        share = rope.pop("partial_rotary_factor", rest.pop("partial_rotary_factor", None))
    if "partial_rotary_factor" in settings:
        settings["partial_rotary_factor"] = share or settings["partial_rotary_factor"]
    elif share not in (None, 1):
        raise ValueError(f"partial_rotary_factor {share} is not implemented for {model_type}")
    longest = settings["max_position_embeddings"]
    inner = rope.pop("original_max_position_embeddings", longest)
    original = rest.pop("original_max_position_embeddings", 4096 if model_type == "phi3" else inner)
    if rope_type == "mrope":
        rope_type = "default"
    if model_type == "phi3" and rope_type in ("su", "yarn"):
        rope_type = "longrope"
    growth_of_queries = {}
    if model_type == "ministral3":
        rope.pop("max_position_embeddings", None)
        if beta := rope.pop(_MINISTRAL_KEY, 0):
            growth_of_queries = {_MINISTRAL_KEY: beta, "original_max_position_embeddings": original}
            if rope_type == "default":
                rope_type, rope["factor"] = "linear", 1.0
    if rope_type not in ("default", *ROPE_KEYS):
        raise ValueError(f"the RoPE type {rope_type!r} is not implemented; {', '.join(ROPE_KEYS)} are")
    if rope_type in ("yarn", "longrope"):
        rope.setdefault("factor", longest / original)
    if rope_type == "yarn":
        growth = math.log(max(rope["factor"], 1)) / 10
        scales = [rope.pop(key, 0) for key in ("mscale", "mscale_all_dim")]
        if all(scales):
            rope.setdefault("attention_factor", (1 + growth * scales[0]) / (1 + growth * scales[1]))
        rope.pop("finetuned", None)
        if model_type == "deepseek_v3" and scales[1]:
            rope[_DEEPSEEK_KEY] = scales[1]
    if unknown := rope.keys() - {*ROPE_KEYS.get(rope_type, ()), *([_DEEPSEEK_KEY] if rope_type == "yarn" else [])}:
        raise ValueError(f"the RoPE option {min(unknown)} is not implemented for the type {rope_type}")
    if rope_type != "default" and "factor" not in rope:
        raise ValueError(f"the RoPE type {rope_type} needs a factor")
    if rope_type not in ("linear", "proportional"):
        rope["original_max_position_embeddings"] = original
    settings["rope_scaling"] = None if rope_type == "default" else {"rope_type": rope_type, **rope, **growth_of_queries}


def scaling_table(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    values = {key: getattr(scaling, key) for key in ROPE_KEYS[scaling.rope_type]}
    if "attention_factor" in values:
        values["attention_factor"] = scaling.magnitude
    if scaling.rope_type == "yarn" and scaling.mscale_all_dim:
        values[_DEEPSEEK_KEY] = scaling.mscale_all_dim
    if scaling.llama_4_scaling_beta:
        values |= {key: getattr(scaling, key) for key in (_MINISTRAL_KEY, "original_max_position_embeddings")}
    return {
        "rope_type": scaling.rope_type,
        **{key: list(x) if isinstance(x, tuple) else x for key, x in values.items()},
    }


def rope_parameters(model_config: Transformer) -> dict[str, Any]:
    """The layout of transformers 5, for the layers with no window."""
    return (scaling_table(model_config.rope_scaling) or {"rope_type": "default"}) | {
        "rope_theta": model_config.rope_theta
    }


def rope_parameters_by_layer_type(model_config: Transformer) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": model_config.rope_local_base_freq or model_config.rope_theta}
    return {FULL: rope_parameters(model_config), SLIDING: local}
