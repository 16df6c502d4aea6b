"""The keys of a config.json that only the families with experts have, and that do not map one to one to settings."""

import math
from typing import Any

from easylaunch.models.settings import Transformer

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
"""transformers takes these as names of one setting."""


def read_experts(rest: dict[str, Any], settings: dict[str, Any], model_type: str) -> None:
    """Completes `settings` from the config `rest`, and removes the keys that it has read."""
    for key in _COUNT_KEYS:
        settings["num_experts"] = rest.pop(key, settings["num_experts"])
    layers = range(settings["num_hidden_layers"])
    if model_type == "qwen3_moe":
        step, listed = rest.pop("decoder_sparse_step", 1), rest.pop("mlp_only_layers", None) or ()
        settings["dense_layers"] = [layer for layer in layers if layer in listed or (layer + 1) % step]
        if not rest.pop("use_sliding_window", False):
            settings["sliding_window"] = None
    if model_type in ("mixtral", "gpt_oss"):
        settings["moe_intermediate_size"] = settings["intermediate_size"]
    if model_type == "gpt_oss" and not (settings["rope_scaling"] or rest.get("rope_parameters")):
        settings["rope_scaling"] = _GPT_OSS_ROPE
    if model_type in ("glm4_moe", "deepseek_v3"):
        settings["dense_layers"] = list(
            layers[: rest.pop("first_k_dense_replace", 1 if model_type == "glm4_moe" else 3)]
        )
        if not settings["num_shared_experts"]:
            raise ValueError(f"n_shared_experts = 0 is not implemented for {model_type}")
    if model_type == "glm4_moe" and settings["attention_bias"]:
        settings["attention_bias"] = "qkv"
    if model_type == "deepseek_v3":
        rest.pop("head_dim", None)  # transformers writes the rotary size there.
        settings["head_dim"] = rest.pop("qk_nope_head_dim", 128) + settings["qk_rope_head_dim"]


def expert_config(config: dict[str, Any], model_config: Transformer, model_type: str) -> dict[str, Any]:
    """The keys that `read_experts` reads, to be laid over `config`."""
    dense = sorted(set(model_config.dense_layers))
    scaling = config["rope_scaling"]
    if model_type == "qwen3_moe":
        return {"decoder_sparse_step": 1, "mlp_only_layers": dense, "use_sliding_window": any(model_config.windows)}
    if model_type == "mixtral":
        return {"intermediate_size": model_config.moe_intermediate_size}
    if model_type == "gpt_oss":
        rope = scaling or {"rope_type": "default"}
        return {"intermediate_size": model_config.moe_intermediate_size, "rope_scaling": rope}
    if model_type not in ("glm4_moe", "deepseek_v3"):
        return {}
    # The layers that predict further tokens are not loaded, so an export has none.
    found: dict[str, Any] = {"first_k_dense_replace": len(dense), "num_nextn_predict_layers": 0}
    found["attention_bias"] = bool(model_config.attention_bias)
    if model_type == "deepseek_v3" and model_config.kv_lora_rank:
        found["qk_nope_head_dim"] = (model_config.head_dim or 0) - model_config.rotary_size
        if scaling and scaling.get("mscale_all_dim") and (growth := math.log(max(scaling["factor"], 1)) / 10):
            # vLLM takes the attention factor from this key.
            mscale = (scaling["attention_factor"] * (1 + growth * scaling["mscale_all_dim"]) - 1) / growth
            found["rope_scaling"] = scaling | {"mscale": round(mscale, 9)}
    return found
