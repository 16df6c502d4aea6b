"""The models and batches that are measured. The peers' environments import this too, so it imports nothing."""

from typing import Any, NamedTuple

WARM_UP, STEPS = 5, 25
_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


class Case(NamedTuple):
    sizes: tuple[int, ...]
    batch_size: int
    seq_len: int
    kind: str = "transformer"
    is_tied: bool = False
    peer_micro_batches: int = 1
    """Of the Trainer, which holds all of a micro-batch's logits. Compiled, it needs half as many."""
    experts: int = 0
    """With experts, the model is a Qwen3-MoE. A token takes four, which together have the MLP's width."""
    is_hybrid: bool = False
    """A Qwen3.5: three delta nets to each gated attention, with heads in the proportions of its 9B."""

    @property
    def family(self) -> str:
        """Its model_type in transformers."""
        if self.kind != "transformer":
            return self.kind
        return "qwen3_moe" if self.experts else "qwen3_5_text" if self.is_hybrid else "llama"

    @property
    def design(self) -> dict[str, Any]:
        """What the family implies in transformers, and easylaunch must be told."""
        if self.is_hybrid:
            return {"qk_norm": True, "attn_output_gate": True, "norm_type": "rms_offset"}
        return {"qk_norm": True} if self.experts else {}

    @property
    def shape(self) -> dict[str, Any]:
        """In the names that easylaunch and transformers share. A transformer is a Llama."""
        shape: dict[str, Any] = dict(zip(_KEYS, self.sizes, strict=False)) | {"tie_word_embeddings": self.is_tied}
        if self.experts:
            shape |= {"num_experts": self.experts, "num_experts_per_tok": 4, "norm_topk_prob": True}
            shape |= {"moe_intermediate_size": shape["intermediate_size"] // 4, "router_aux_loss_coef": 0.01}
        if self.is_hybrid:
            heads, head_dim = shape["num_attention_heads"], shape["hidden_size"] // shape["num_attention_heads"]
            shape |= {"head_dim": head_dim, "partial_rotary_factor": 0.25}
            shape |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * (shape["num_hidden_layers"] // 4)}
            shape |= {"linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads}
            shape |= {"linear_key_head_dim": head_dim // 2, "linear_value_head_dim": head_dim // 2}
        return shape


CASES = {
    "standard": Case((8192, 256, 1024, 4, 4, 2), 8, 256),
    "long": Case((8192, 256, 1024, 4, 4, 2), 1, 2048),
    "wide": Case((16384, 512, 1408, 2, 8, 8), 2, 512),
    "deep": Case((4096, 192, 512, 12, 6, 2), 8, 128),
    "experts": Case((8192, 256, 1024, 4, 4, 2), 8, 256, experts=32),
    "hybrid": Case((8192, 256, 768, 4, 2, 1), 8, 256, is_hybrid=True),
    "hybrid-long": Case((8192, 256, 768, 4, 2, 1), 1, 2048, is_hybrid=True),
    "mamba": Case((8192, 256, 512, 4), 4, 128, "mamba"),
    "rwkv": Case((8192, 256, 1024, 4), 8, 256, "rwkv"),
    "1b": Case((128256, 2048, 8192, 16, 32, 8), 16, 2048, is_tied=True, peer_micro_batches=4),  # Llama 3.2 1B.
    "tiny": Case((512, 32, 64, 1, 2, 1), 4, 32, is_tied=True, peer_micro_batches=2),  # To try the benchmarks out.
}
