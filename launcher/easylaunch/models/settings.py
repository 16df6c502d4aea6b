"""The settings of the built-in models."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, get_args

from easylaunch.config.fields import Execution, Settings, replace
from easylaunch.config.tree import derive
from easylaunch.config.units import Count, Positive, ShareBelowOne

if TYPE_CHECKING:
    from easylaunch.context import Context
    from easylaunch.models.transformer import CausalLM

AttentionName = Literal["auto", "vanilla", "sdpa", "blockwise", "flash", "cudnn", "splash", "ring"]


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Settings):
    """Stretches the rotary embedding to a longer context. The defaults are Llama 3.1's."""

    rope_type: Literal["llama3"] = "llama3"
    """The scaling rule."""
    factor: Positive = 8.0
    """How much the longest wavelengths grow."""
    low_freq_factor: Positive = 1.0
    """Wavelengths above the original length divided by this grow by the whole factor."""
    high_freq_factor: Positive = 4.0
    """Wavelengths below the original length divided by this stay as they are."""
    original_max_position_embeddings: Count = 8192
    """The context length before scaling."""

    def problems(self) -> Iterator[str]:
        if self.high_freq_factor <= self.low_freq_factor:
            yield f"high_freq_factor {self.high_freq_factor} must be above low_freq_factor {self.low_freq_factor}."


@dataclass(frozen=True, kw_only=True)
class Transformer(Settings):
    """A Llama-style decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    vocab_size: Count | None = None
    """Rows of the embedding. By default, the tokenizer's size."""
    hidden_size: Count = 256
    """Width of the residual stream."""
    intermediate_size: Count | None = None
    """Width of the MLP. By default 8/3 of hidden_size, rounded up to a multiple of 64."""
    num_hidden_layers: Count = 4
    """Number of layers."""
    num_attention_heads: Count = 4
    """Query heads in each layer."""
    num_key_value_heads: Count | None = None
    """Key and value heads, each shared by a group of query heads. By default, one for each query head."""
    head_dim: Count | None = None
    """Size of a head. By default, hidden_size / num_attention_heads."""
    tie_word_embeddings: bool = False
    """Use the embedding as the output matrix too."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's queries and keys."""
    attn_logit_softcapping: Positive | None = None
    """Squash the attention logits smoothly into ± this."""
    rms_norm_eps: Positive = 1e-5
    """Added to the mean square in RMSNorm."""
    rope_theta: Positive = 10000.0
    """Base of the rotary embedding's wavelengths."""
    rope_scaling: RopeScaling | None = None
    sliding_window: Count | None = None
    """How many tokens a sliding layer sees, the current one included."""
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    """A group of layers that repeats through the model. By default all slide, if there is a window."""
    initializer_range: Positive = 0.02
    """Standard deviation of new weights; divided by √(2 × layers) where they write to the residual stream."""
    dropout: ShareBelowOne = 0.0
    """Dropout on the embeddings and on each residual branch."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Number type of the matrix products. auto: bfloat16 on accelerators, float32 on a CPU. float16 cannot train."""
    param_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Number type of the weights. Small updates are lost in bfloat16."""
    precision: Literal["default", "high", "highest"] = "default"
    """Precision of float32 matrix products on accelerators; highest is true float32."""
    attention: Execution[AttentionName | str] = "auto"
    """Attention back end, or the name of one that a recipe registers. auto: the fastest that suits."""
    remat: Execution[Literal["auto", "none", "selective", "full"]] = "auto"
    """What the backward pass recomputes to save memory. auto: selective on accelerators, none on a CPU."""
    scan_layers: Execution[bool | Literal["auto"]] = "auto"
    """Compile one group of layers and loop over it. auto: yes, except for up to 8 layers on a CPU."""

    def derived(self) -> dict[str, Any]:
        shape = {
            "intermediate_size": -(-self.hidden_size * 8 // (3 * 64)) * 64,
            "num_key_value_heads": self.num_attention_heads,
        }
        if self.hidden_size % self.num_attention_heads == 0:
            shape["head_dim"] = self.hidden_size // self.num_attention_heads
        return shape

    def problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        # A recipe that registers a back end has imported the table. Otherwise that would only cost an import of JAX.
        names = dict.fromkeys(
            [*get_args(AttentionName), *getattr(sys.modules.get("easylaunch_kernels.backends"), "BACKENDS", ())]
        )
        if self.attention not in names:
            yield f"attention {self.attention!r} is unknown. Use one of {', '.join(names)}, or register it in a recipe."
        if self.head_dim is None:
            yield f"hidden_size {self.hidden_size} does not divide over {heads} heads. Change one, or set head_dim."
        elif self.head_dim % 2:
            yield f"head_dim {self.head_dim} must be even, because rotary positions turn pairs."
        if self.num_key_value_heads and heads % self.num_key_value_heads:
            yield f"num_key_value_heads {self.num_key_value_heads} must divide num_attention_heads {heads}."
        if self.layer_types and self.num_hidden_layers % len(self.layer_types):
            yield f"layer_types has {len(self.layer_types)} entries, which must divide {self.num_hidden_layers} layers."
        if "sliding_attention" in self.layer_types and self.sliding_window is None:
            yield "layer_types has sliding layers. Set sliding_window."

    def create(self, context: "Context") -> "CausalLM":
        from easylaunch.models.attention import choose_attention, sharded_attention
        from easylaunch.models.transformer import CausalLM

        on_cpu = context.mesh.devices.flat[0].platform == "cpu"
        automatic = {
            "dtype": "float32" if on_cpu else "bfloat16",
            "remat": "none" if on_cpu else "selective",
            "scan_layers": not on_cpu or self.num_hidden_layers > 8,
        }
        chosen = {
            key: value if getattr(self, key) == "auto" else getattr(self, key) for key, value in automatic.items()
        }
        shape = derive(replace(self, vocab_size=context.vocab_size, **chosen))
        backend, block, context.reasons["attention"] = choose_attention(context, shape, shape.dtype)
        context.choices.update(chosen, attention=backend, **({"attention_block": block} if block else {}))
        return CausalLM(
            shape,
            partial(sharded_attention, backend=backend, block_size=block, soft_cap=shape.attn_logit_softcapping),
            context.rngs,
        )
