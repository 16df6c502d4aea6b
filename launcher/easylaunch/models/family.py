"""What a Hugging Face model family is to easylaunch: settings of a built-in model, plus a mapping of names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EXPERT_KEYS = (
    "num_experts", "num_experts_per_tok", "moe_intermediate_size", "num_shared_experts", "dense_layers",
    "router_scores", "top_k_first", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "router_bias",
    "selection_bias", "shared_expert_intermediate_size", "shared_expert_gate", "experts_beside_mlp",
)  # fmt: skip
LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim", "rope_interleave")
"""In this and in `EXPERT_KEYS`, the first key turns the feature on, and the others matter only then."""
DELTA_NET_KEYS = (
    "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim",
    "linear_conv_kernel_dim",
)  # fmt: skip
GLOBAL_KEYS = ("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v")
DECODER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "tie_word_embeddings", "qk_norm", "attn_logit_softcapping", "final_logit_softcapping",
    "query_pre_attn_scalar", "attention_bias", "mlp_bias", "hidden_act", "gated_mlp", "norm_type", "sandwich_norm",
    "rms_norm_eps", "scale_embeddings", "learned_positions", "max_position_embeddings", "partial_rotary_factor",
    "rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window", "layer_types", "attention_sinks",
    "swiglu_limit", "swiglu_alpha", "qk_norm_across_heads", "v_norm", "attn_output_gate", "pre_norm", "layer_scalar",
    "hidden_size_per_layer_input", "nope_layers", "num_kv_shared_layers", "use_double_wide_mlp", *GLOBAL_KEYS,
    *DELTA_NET_KEYS, *LATENT_KEYS, *EXPERT_KEYS,
)  # fmt: skip
"""The decoder's architecture settings, which pretrained weights and their config.json fix."""
VISION = {
    "vision_hidden_size": 1152,
    "vision_intermediate_size": 3072,
    "vision_num_hidden_layers": 12,
    "vision_num_attention_heads": 16,
    "vision_hidden_act": "gelu_pytorch_tanh",
    "vision_layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 32,
}
"""The image encoder's architecture settings, each with its default in transformers."""
OWN, OWN_IMAGE = "easylaunch", "easylaunch_image"
"""The `model_type` names for architectures that transformers has no class for."""


@dataclass(frozen=True)
class Family:
    architecture: str
    config_defaults: Mapping[str, Any]
    """The settings that the family's config.json can hold, each with its default in transformers."""
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that are fixed for the whole family and differ from the decoder's defaults."""
    config_key_names: Mapping[str, str] = field(default_factory=dict)
    """What config.json calls a setting, where that differs."""
    windows: Literal["all", "late", "listed"] | int = "all"
    """Which layers use a sliding window if config.json does not list them. A number n means all but every nth."""
    required_values: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json for which only one value is implemented, with that value."""
    module_names: Mapping[str, str] = field(default_factory=dict)
    """Maps our module names to the family's. Layers that map to one name are fused in its files, in this order."""
    transposed: bool = False
    """Whether the family stores the matrices of its blocks as [inputs, outputs]."""
    kind: str = "transformer"
    """The model.type that implements the family."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and replacements, applied in order, that turn our full weight names into the family's."""
    ignored_keys: tuple[str, ...] = ()
    """Keys of config.json that can be ignored: they set the initialization, choose a kernel or repeat another key."""
    unadaptable: tuple[str, ...] = ()
    """Layers for which PEFT refuses an adapter, or ignores it."""
    experts: Literal["separate", "stacked", "interleaved"] | None = None
    """How routed experts are published: one by one, stacked, or as transposed stacks that alternate gate and up."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """Parts of weight names that differ between the family's files and its modules in transformers."""
    has_extra_layers: bool = False
    """Whether its files may hold layers past the last, which predict further tokens and are not loaded."""
    like: str | None = None
    """The built-in family whose config.json has the same peculiarities."""
    text_families: Mapping[str, "Family"] = field(default_factory=dict)
    """For a multimodal family, what its text_config may be, by model_type. The first is the default."""
    text_prefix: str | None = None
    """What the text model's names start with in the published files, if other files start them differently."""
    untrained: str | None = None
    """A pattern of the names in its files that are not loaded, and that an export writes back as they are."""
    registration: Mapping[str, Any] | None = None
    """For a user's family, the arguments of `register_family`."""

    @property
    def has_untrained_parts(self) -> bool:
        """Whether an export starts from the base's config.json, which describes more than the settings do."""
        return bool(self.untrained or self.registration)
