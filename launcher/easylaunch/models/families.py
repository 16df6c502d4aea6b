"""The table of the families that easylaunch loads and exports."""

from dataclasses import replace
from typing import Any

from easylaunch.models.family import DECODER_KEYS, DELTA_NET_KEYS, OWN, OWN_IMAGE, Family


def _sizes(*sizes: int | None, **others: Any) -> dict[str, Any]:
    """A family's defaults. `sizes` are the values of the first `DECODER_KEYS`, in order."""
    common = {"tie_word_embeddings": False, "hidden_act": "silu", "rms_norm_eps": 1e-6}
    return dict(zip(DECODER_KEYS, sizes, strict=False)) | common | {"rope_theta": 1e4, "rope_scaling": None} | others


_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, 8, None, max_position_embeddings=131072, sliding_window=4096)
_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32, None, max_position_embeddings=32768, sliding_window=4096)
_GEMMA = _sizes(256000, 2304, 9216, 26, 8, 4, 256, max_position_embeddings=8192, sliding_window=4096) | {
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
}
_GEMMA_DESIGN = {"norm_type": "rms_offset", "sandwich_norm": True, "scale_embeddings": True}

_BALANCING = ("router_aux_loss_coef", "router_jitter_noise")
"""Keys that say how the model was trained. A run has its own settings for that."""
_DEEPSEEK_ROUTER: dict[str, Any] = {
    "fixed_settings": {"router_scores": "sigmoid", "selection_bias": True},
    "required_values": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    "ignored_keys": (
        *_BALANCING, "aux_loss_alpha", "seq_aux", "ep_size", "num_nextn_predict_layers", "num_mtp_layers", "qk_head_dim"
    ),
    "experts": "separate",
    "has_extra_layers": True,
}  # fmt: skip
_DEEPSEEK_NAMES = {"num_experts": "n_routed_experts", "num_shared_experts": "n_shared_experts"}
_DEEPSEEK_EXPERTS = {"num_experts_per_tok": 8, "num_shared_experts": 1, "norm_topk_prob": True, "attention_bias": False}

_SMOLVLM = {
    r"^model\.": "model.text_model.",
    r"^connector\.": "model.connector.modality_projection.proj.",
    r"^(vision_model.*)input_layernorm": r"\1layer_norm1",
    r"^(vision_model.*)post_attention_layernorm": r"\1layer_norm2",
    r"^(vision_model.*)o_proj": r"\1out_proj",
    r"^(vision_model.*)up_proj": r"\1fc1",
    r"^(vision_model.*)down_proj": r"\1fc2",
    r"^vision_model\.layers": "vision_model.encoder.layers",
    r"^vision_model\.(\w+_embedding)": r"vision_model.embeddings.\1",
    r"^vision_model": "model.vision_model",
}
_CONNECTOR = {"scale_factor": 2, "image_token_id": 128257, "tie_word_embeddings": False}
_IMAGE = (*DECODER_KEYS[:5], "image_size", "patch_size")

_NOT_TEXT = r"(?!language_model\.|model\.(language_model\.|layers\.|embed_tokens|norm\.|per_layer_)|lm_head|score)"
"""Matches the towers of a multimodal model, and the layers that predict further tokens."""
_QWEN3_5 = _sizes(248320, 4096, 12288, 32, 16, 4, 256, max_position_embeddings=32768, partial_rotary_factor=0.25) | {
    "attention_bias": False,
    **dict(zip(DELTA_NET_KEYS, (16, 32, 128, 128, 4), strict=True)),
}
_QWEN3_5_DESIGN = {"norm_type": "rms_offset", "qk_norm": True, "attn_output_gate": True}
_QWEN3_5_FILES: dict[str, Any] = {
    "windows": "listed",
    "required_values": {"hidden_act": "silu", "attn_output_gate": True, "output_gate_type": "swish"},
    "ignored_keys": (*_BALANCING, "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    "text_prefix": "model",
    "untrained": _NOT_TEXT,
}
_GEMMA4 = Family(
    "Gemma4ForCausalLM",
    _sizes(262144, 2304, 9216, 30, 8, 4, 256, max_position_embeddings=131072, sliding_window=512)
    | {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh", "attention_bias": False}
    | {"final_logit_softcapping": None, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    | {"global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False}
    | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "hidden_size_per_layer_input": 256},
    {"sandwich_norm": True, "scale_embeddings": True, "qk_norm": True, "v_norm": True, "layer_scalar": True}
    | {"query_pre_attn_scalar": 1},
    {"hidden_act": "hidden_activation"},
    windows=6,
    required_values={"use_bidirectional_attention": "vision"},  # That is among an image's tokens only.
    renames={
        r"\.mlp\.gate\.weight": ".router.proj.weight",
        r"\.mlp\.gate\.": ".router.",
        r"\.mlp\.(experts\.|\w+_feedforward_layernorm)": r".\1",
        r"\.mlp\.shared_experts\.": ".mlp.",
    },
    experts="stacked",
    text_prefix="model",
    untrained=_NOT_TEXT,
)  # fmt: skip

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _sizes(32000, 4096, 11008, 32, 32, None, None, max_position_embeddings=2048)
        | {"attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "ministral": Family("MinistralForCausalLM", _MISTRAL, windows="listed"),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, {"attention_bias": "qkv"}, windows="late"),
    "qwen3": Family(
        "Qwen3ForCausalLM", _QWEN | {"head_dim": 128, "attention_bias": False}, {"qk_norm": True}, windows="late"
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA_DESIGN,
        {"hidden_act": "hidden_activation"},
        windows=2,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _GEMMA_DESIGN | {"qk_norm": True},
        {"hidden_act": "hidden_activation"},
        windows=6,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        _sizes(32064, 3072, 8192, 32, 32, None, None, max_position_embeddings=4096, sliding_window=None)
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
        required_values={"full_attn_mod": 1, "interpolate_factor": 1},
        module_names={**dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")}
        | dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        dict(zip(DECODER_KEYS, (50257, 768, None, 12, 12), strict=False))
        | {
            "tie_word_embeddings": True,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 1024,
        },
        {"attention_bias": True, "mlp_bias": True, "gated_mlp": False, "norm_type": "layer", "learned_positions": True},
        {
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
            "max_position_embeddings": "n_positions",
        },
        required_values={"scale_attn_weights": True},
        module_names={
            **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "c_attn"),
            **dict.fromkeys(["o_proj", "down_proj"], "c_proj"),
            "up_proj": "c_fc",
            "self_attn": "attn",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "norm": "ln_f",
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "layers": "h",
            "model": "transformer",
        },
        transposed=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _sizes(151936, 2048, 6144, 24, 32, 4, None, max_position_embeddings=32768, sliding_window=4096)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | {"attention_bias": False},
        {"qk_norm": True},
        ignored_keys=(*_BALANCING, "max_window_layers"),
        experts="separate",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        {"norm_topk_prob": True},
        {"num_experts": "num_local_experts"},
        ignored_keys=_BALANCING,
        experts="separate",
        file_names={"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        dict(zip(DECODER_KEYS, (201088, 2880, 2880, 36, 64, 8, 64, False), strict=False))
        | {"max_position_embeddings": 131072, "sliding_window": 128, "rope_theta": 1.5e5, "rope_scaling": None}
        | {"rms_norm_eps": 1e-5, "attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
        | {"num_experts": 128, "num_experts_per_tok": 4},
        {"hidden_act": "clamped_swiglu", "attention_sinks": True, "mlp_bias": True, "router_bias": True}
        | {"top_k_first": True},
        {"num_experts": "num_local_experts"},
        windows=2,
        renames={r"\.mlp\.gate\.": ".mlp.router."},
        ignored_keys=(*_BALANCING, "experts_per_token", "initial_context_length"),
        experts="interleaved",
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        _sizes(151552, 4096, 10944, 46, 96, 8, None, max_position_embeddings=131072, rms_norm_eps=1e-5)
        | _DEEPSEEK_EXPERTS | {"qk_norm": False, "partial_rotary_factor": 0.5}
        | {"num_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0}
        | {"n_group": 1, "topk_group": 1},
        config_key_names=_DEEPSEEK_NAMES | {"qk_norm": "use_qk_norm"},
        **_DEEPSEEK_ROUTER,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _sizes(129280, 7168, 18432, 61, 128, 128, max_position_embeddings=4096) | _DEEPSEEK_EXPERTS
        | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": True}
        | {"num_experts": 256, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5}
        | {"n_group": 8, "topk_group": 4},
        config_key_names=_DEEPSEEK_NAMES,
        **_DEEPSEEK_ROUTER,
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        _sizes(50304, 4096, 11008, 32, 32, None, None, max_position_embeddings=2048, sliding_window=4096)
        | {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_local_base_freq": 5e5, "attention_bias": False},
        {"pre_norm": False, "sandwich_norm": True, "qk_norm": True, "qk_norm_across_heads": True},
        windows=4,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _sizes(128256, 2048, 11008, 36, 16, 4, None, max_position_embeddings=32768, sliding_window=None)
        | {"tie_word_embeddings": True, "rope_theta": 2e6, "attention_bias": False, "mlp_bias": False},
        windows="listed",
        ignored_keys=("max_window_layers",),
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        _sizes(131072, 4096, 14336, 34, 32, 8, 128, max_position_embeddings=262144, sliding_window=None)
        | {"rms_norm_eps": 1e-5},
    ),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _QWEN3_5, _QWEN3_5_DESIGN, **_QWEN3_5_FILES),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        _QWEN3_5 | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "intermediate_size": None}
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
        _QWEN3_5_DESIGN | {"norm_topk_prob": True, "num_shared_experts": 1, "shared_expert_gate": True},
        module_names={"shared_experts": "shared_expert"},
        experts="stacked",
        like="qwen3_5_text",
        **_QWEN3_5_FILES,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        architecture="Gemma4UnifiedForCausalLM",
        config_defaults={key: x for key, x in _GEMMA4.config_defaults.items() if key != "hidden_size_per_layer_input"}
        | {"max_position_embeddings": 262144, "sliding_window": 1024},
        experts=None,
        like="gemma4_text",
    ),
    OWN: Family("EasylaunchForCausalLM", {}),
    "mamba": Family(
        "MambaForCausalLM",
        dict(zip(DECODER_KEYS, (50280, 768, None, 32), strict=False))
        | {"state_size": 16, "conv_kernel": 4, "time_step_rank": None, "use_bias": False, "use_conv_bias": True}
        | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        required_values={"hidden_act": "silu", "rms_norm": True},
        kind="mamba",
        renames={r"^model\.embed_tokens": "model.embeddings", r"^model\.norm": "model.norm_f", r"^model": "backbone"},
        ignored_keys=(
            "d_inner", "d_model", "n_layer", "fused_add_norm", "pad_vocab_size_multiple", "rescale_prenorm_residual",
            "residual_in_fp32", "time_step_floor", "time_step_init_scheme", "time_step_max", "time_step_min",
            "time_step_scale", "use_associative_scan", "use_mambapy",
        ),
        unadaptable=("dt_proj", "out_proj"),
    ),
    "rwkv": Family(
        "RwkvForCausalLM",
        dict(zip(DECODER_KEYS, (50277, 4096, None, 32), strict=False))
        | {"attention_hidden_size": None, "max_position_embeddings": 1024}
        | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": False},
        config_key_names={"max_position_embeddings": "context_length"},
        kind="rwkv",
        renames={r"^model\.pre_ln": "model.layers.0.pre_ln"},
        module_names={"model": "rwkv", "layers": "blocks", "embed_tokens": "embeddings", "norm": "ln_out"}
        | {"lm_head": "head"},
        ignored_keys=("rescale_every",),
    ),
    **{
        name.lower(): Family(
            f"{name}ForConditionalGeneration", _CONNECTOR, kind="vision_language", renames=_SMOLVLM,
            ignored_keys=("vocab_size",)
        )
        for name in ("Idefics3", "SmolVLM")
    },
    OWN_IMAGE: Family("EasylaunchForImageGeneration", dict.fromkeys(_IMAGE), kind="image"),
}  # fmt: skip


def _multimodal(name: str, text_prefix: str, *text_types: str, **others: Family) -> Family:
    """The family of NAMEForConditionalGeneration, of which only the text model is loaded."""
    text_families = {one: FAMILIES[one] for one in text_types} | others
    text = next(iter(text_families.values()))
    return replace(
        text,
        architecture=f"{name}ForConditionalGeneration",
        renames={**text.renames, r"^model\.": "model.language_model."},
        text_families=text_families,
        text_prefix=text_prefix,
        untrained=_NOT_TEXT,
    )


_QWEN2_5_VL_TEXT = replace(
    FAMILIES["qwen2"],
    config_defaults=_QWEN | _sizes(152064, 8192, 29568, 80, 64, 8, rms_norm_eps=1e-5, rope_theta=1e6),
)
_QWEN3_VL_TEXT = Family(
    "",
    _sizes(151936, 4096, 22016, 32, 32, 32, 128, max_position_embeddings=128000, rope_theta=5e5, attention_bias=False),
    {"qk_norm": True},
)
FAMILIES |= {
    "gemma3": _multimodal("Gemma3", "language_model.model", "gemma3_text"),
    "gemma4": _multimodal("Gemma4", "model.language_model", "gemma4_text"),
    "gemma4_unified": _multimodal("Gemma4Unified", "model.language_model", "gemma4_unified_text"),
    "mistral3": _multimodal("Mistral3", "language_model.model", "mistral", "ministral3"),
    "qwen2_5_vl": _multimodal("Qwen2_5_VL", "model", qwen2_5_vl_text=_QWEN2_5_VL_TEXT),
    "qwen3_vl": _multimodal("Qwen3VL", "model.language_model", qwen3_vl_text=_QWEN3_VL_TEXT),
    "qwen3_5": _multimodal("Qwen3_5", "model.language_model", "qwen3_5_text"),
    "qwen3_5_moe": _multimodal("Qwen3_5Moe", "model.language_model", "qwen3_5_moe_text"),
}


def families_of(kind: str) -> list[str]:
    return [name for name, family in FAMILIES.items() if family.kind == kind]


def why_no_images(model: Any) -> str:
    """For a model that is published with a vision tower, the end of the message that refuses an image. Else empty."""
    name = getattr(model, "family", None)
    is_multimodal = name in FAMILIES and FAMILIES[name].text_families
    return f": easylaunch loads only the text model of {name}, and not its vision tower" if is_multimodal else ""
