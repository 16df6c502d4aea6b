"""Tiny models of each family, built by transformers with large random weights, and ways to compare with them."""

import jax
import numpy as np

import easylaunch
from easylaunch.build.model import build_model
from easylaunch.build.weights import load_weights
from easylaunch.checkpoint.index import find_checkpoint
from easylaunch.context import Context
from easylaunch.reporting.log import Log

_ODD = {
    "vocab_size": 271,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "eos_token_id": 2,
}
_S, _F = "sliding_attention", "full_attention"
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 3.0, 9.0], "rope_theta": 50.0}
_GEMMA = {"head_dim": 10, "sliding_window": 5, "query_pre_attn_scalar": 7}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 16}
    | {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 7, "head_dim": 8, "hidden_act": "gelu", "tie_word_embeddings": True},
    "ministral": {"sliding_window": 7, "head_dim": 8, "layer_types": [_F, _S, _S], "hidden_act": "relu"},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2, "rope_parameters": _YARN},
    "qwen3": {"head_dim": 14, "tie_word_embeddings": True}
    | {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 2.0, "truncate": False}},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 5, "layer_types": [_S, _F, _S, _F, _S]}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 300.0, "rope_local_base_freq": 20.0},
    "phi3": {"hidden_size": 48, "sliding_window": 40, "original_max_position_embeddings": 16}
    | {"partial_rotary_factor": 0.75, "rope_parameters": _LONG},
}
_DEEPSEEK = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "n_group": 4,
    "topk_group": 2,
}
_DEEPSEEK |= {"routed_scaling_factor": 1.7, "first_k_dense_replace": 1, "attention_bias": True}
WITH_EXPERTS = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 13, "head_dim": 8}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 22, "sliding_window": 9},
    "gpt_oss": {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 21, "head_dim": 8}
    | {"sliding_window": 5, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    "glm4_moe": _DEEPSEEK | {"head_dim": 12, "use_qk_norm": True, "n_shared_experts": 2, "norm_topk_prob": False},
    "deepseek_v3": _DEEPSEEK
    | {"num_key_value_heads": 6, "kv_lora_rank": 14, "q_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 7}
    | {"v_head_dim": 5, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.4}},
}
_L = "linear_attention"
_HYBRID = {"head_dim": 16, "num_hidden_layers": 5, "layer_types": [_L, _F, _L, _F, _L], "linear_conv_kernel_dim": 3}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
_HYBRID |= {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 0]}}
_GEMMA4 = {"head_dim": 6, "global_head_dim": 12, "sliding_window": 5, "final_logit_softcapping": 3.0}
_GEMMA4 |= {
    "rope_parameters": {
        _S: {"rope_type": "default", "rope_theta": 20.0},
        _F: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 300.0},
    }
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "layer_types": [_S, _S, _F]}
_MINISTRAL3 = _YARN | {"llama_4_scaling_beta": 0.7, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIGS |= WITH_EXPERTS | {
    "olmo3": {"sliding_window": 5, "layer_types": [_S, _F, _S]}
    | {"rope_parameters": {_F: _YARN, _S: {"rope_type": "default", "rope_theta": 100.0}}},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6, "bos_token_id": 1},
    "ministral3": {"head_dim": 8, "rope_parameters": _MINISTRAL3},
}
_VIT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 36,
}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 1]}}
MULTIMODAL = {
    "gemma3": (CONFIGS["gemma3_text"], _VIT | {"image_size": 8}, {"mm_tokens_per_image": 4}),
    "mistral3": (CONFIGS["ministral3"] | {"model_type": "ministral3"}, _VIT, {"tie_word_embeddings": False}),
    "qwen2_5_vl": (_MROPE, _QWEN_VIT | {"fullatt_block_indexes": [0]}, {}),
    "qwen3_vl": (_MROPE | {"head_dim": 6}, _QWEN3_VIT, {"tie_word_embeddings": True}),
    "qwen3_5": (_HYBRID, _QWEN3_VIT, {}),
    "qwen3_5_moe": (
        _HYBRID | {"num_hidden_layers": 3, "layer_types": [_L, _L, _F], "num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 13, "shared_expert_intermediate_size": 9},
        _QWEN3_VIT,
        {},
    ),
    "gemma4": (
        _GEMMA4 | {"num_hidden_layers": 7, "layer_types": [_S, _S, _F, _S, _F, _S, _F], "num_kv_shared_layers": 4}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 271},
        _VIT | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 8, "use_clipped_linears": True},
        {},
    ),
    "gemma4_unified": (
        _GEMMA4 | _KEYS_AS_VALUES,
        {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        {},
    ),
}  # fmt: skip
"""For each family, the settings of its text model, of its vision tower, and of the whole."""
CONFIGS["gemma4_text"] = _GEMMA4 | _KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
CONFIGS["gemma4_text"] |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 13}
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
GPT2 = {"vocab_size": 271, "n_embd": 30, "n_layer": 3, "n_head": 6, "n_inner": 50, "n_positions": 256}
_NO_HEADS = {
    "vocab_size": 271,
    "hidden_size": 22,
    "num_hidden_layers": 3,
    "layer_norm_epsilon": 1e-3,
    "eos_token_id": 2,
}
UNLIKE = {
    "gpt2": GPT2 | {"bos_token_id": 1, "eos_token_id": 2},
    "mamba": _NO_HEADS
    | {"expand": 3, "state_size": 5, "conv_kernel": 3, "time_step_rank": 7, "use_bias": True, "pad_token_id": None},
    "rwkv": _NO_HEADS | {"intermediate_size": 50, "rescale_every": 0, "use_cache": False},
}
FAMILIES = [*CONFIGS, *MULTIMODAL, *UNLIKE]
IDS = np.random.default_rng(0).integers(256, size=(2, 33))


def _auto_class(family):
    import transformers

    return transformers.AutoModelForImageTextToText if family in MULTIMODAL else transformers.AutoModelForCausalLM


def save_model(family, folder, changes=(), **options):
    import copy

    import torch
    import transformers

    if family in MULTIMODAL:
        text, vision, whole = MULTIMODAL[family]
        # Gemma 4 needs a padding token, whose embedding gets no gradient. The tests' ids are below it.
        text = _ODD | text | {"pad_token_id": 270 if family.startswith("gemma4") else None} | dict(changes)
        settings = {"text_config": text, "vision_config": vision, **whole}
    else:
        settings = (UNLIKE.get(family) or _ODD | CONFIGS[family]) | dict(changes)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = _auto_class(family).from_config(config, **_EAGER).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(0.25 * torch.randn_like(weight) + (weight if weight.ndim == 1 else 0))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        for name, weight in model.named_parameters():
            if name.endswith("linear_attn.A_log"):  # As initialized, a state would be forgotten within a few tokens.
                weight -= 5
    model.save_pretrained(folder, **options)
    return model


def load_model(folder):
    import transformers

    model, about = _auto_class(transformers.AutoConfig.from_pretrained(folder).model_type).from_pretrained(
        folder, dtype="float32", output_loading_info=True, **_EAGER
    )
    assert not any(about.values()), about
    return model.eval()


def their_logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def our_model(run=None, **sections):
    """The layout and the weights of a run, or of a config's start."""
    saved = run and find_checkpoint(run)
    names = [saved.folder.path / "config.toml"] if saved else []
    context = Context(
        easylaunch.load_config(*names, **({"data": {"seq_len": 32}} if not run else {}) | sections), Log("none")
    )
    context.layout = build_model(context)
    return context.layout, load_weights(context, saved)


def our_logits(run=None, ids=IDS, **sections):
    layout, weights = our_model(run, **sections)
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    with jax.set_mesh(layout.mesh):
        return np.asarray(jax.jit(lambda weights: layout.model(weights)(ids, positions=positions))(weights))


def attention(base, name="vanilla"):
    """For a model that has any."""
    return (
        {"attention": name}
        if hasattr(easylaunch.load_config(model={"pretrained": str(base)}, data={"seq_len": 2}).model, "attention")
        else {}
    )


def fine_tune(base, run_dir="run", **sections):
    """Two large steps, after which every weight that trains has moved."""
    usual = {
        "data": {"path": "text.txt", "seq_len": 32},
        "train": {"steps": 2, "batch_size": 2},
        "optimizer": {"lr": 0.03},
        "scheduler": {"type": "constant"},
        "log": {"tensorboard": False},
        "model": {"pretrained": str(base), "scan_layers": True, **attention(base)},
    }
    merged = {name: usual.get(name, {}) | sections.get(name, {}) for name in usual | sections}
    return easylaunch.train(merged | {"run_dir": run_dir})
