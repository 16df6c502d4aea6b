"""The settings of the built-in models."""

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from easylaunch.config.fields import Bounds, Convert, Execution, Role, Settings
from easylaunch.config.tree import derive
from easylaunch.config.units import Count, Natural, Pattern, Positive, ShareBelowOne, absolute, could_be_hub_id
from easylaunch.hub.families import FAMILIES

if TYPE_CHECKING:
    from easylaunch.context import Context
    from easylaunch.models.transformer import CausalLM

AttentionName = Literal["auto", "vanilla", "sdpa", "blockwise", "flash", "cudnn", "splash", "ring"]


def model_name(text: str) -> str:
    return text if could_be_hub_id(text) else absolute(text)


ModelName = Annotated[str, Convert("hub id, folder or run", model_name)]


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Settings):
    """Stretches the rotary embedding to a longer context. The defaults are Llama 3.1's."""

    rope_type: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    """The scaling rule."""
    factor: Positive = 8.0
    """How much the longest wavelengths grow."""
    low_freq_factor: Positive = 1.0
    """llama3: wavelengths above the original length divided by this grow by the whole factor."""
    high_freq_factor: Positive = 4.0
    """llama3: wavelengths below the original length divided by this stay as they are."""
    original_max_position_embeddings: Count = 8192
    """The context length before scaling."""
    beta_fast: Positive = 32.0
    """yarn: pairs that turn more often than this over the original length stay as they are."""
    beta_slow: Positive = 1.0
    """yarn: pairs that turn less often than this slow down by the whole factor."""
    truncate: bool = True
    """yarn: round those two bounds to whole pairs."""
    short_factor: tuple[Positive, ...] = ()
    """longrope: how much each wavelength grows, in a document of up to the original length."""
    long_factor: tuple[Positive, ...] = ()
    """longrope: the same in a longer one."""
    attention_factor: Positive | None = None
    """yarn, longrope: scales queries and keys. By default it follows from the factor."""

    @property
    def magnitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        growth = math.log(max(self.factor, 1))
        if self.rope_type == "yarn":
            return self.attention_factor or 1 + growth / 10
        return self.attention_factor or math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))

    def problems(self) -> Iterator[str]:
        if self.high_freq_factor <= self.low_freq_factor:
            yield f"high_freq_factor {self.high_freq_factor} must be above low_freq_factor {self.low_freq_factor}."


@dataclass(frozen=True, kw_only=True)
class Transformer(Settings):
    """A decoder. The defaults are Llama's design: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    pretrained: Annotated[ModelName | None, Role.LOCATION] = None
    """Start from this hub model, folder, PEFT adapter or run. It sets the shape and the tokenizer."""
    revision: str | None = None
    """The branch or commit of a hub model."""
    new_tokens: Natural = 0
    """Rows to add to the pretrained vocabulary, for a larger data.tokenizer. Each starts as the mean row."""
    ignore_options: Execution[tuple[str, ...]] = ()
    """Keys of the pretrained config.json that easylaunch does not know, and that do not change the model."""
    family: str | None = None
    """The model_type that export writes. By default the pretrained one, or else the first that fits the shape."""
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
    final_logit_softcapping: Positive | None = None
    """The same for the output logits."""
    query_pre_attn_scalar: Positive | None = None
    """Attention logits are divided by the root of this. By default, of head_dim."""
    attention_bias: bool | Literal["qkv"] = False
    """Biases on the attention's four projections; qkv: on all but the output."""
    mlp_bias: bool = False
    """Biases on the MLP's projections."""
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh", "relu"] = "silu"
    """The MLP's activation."""
    gated_mlp: bool = True
    """Multiply the activation by a second projection."""
    norm_type: Literal["rms", "rms_offset", "layer"] = "rms"
    """RMSNorm; Gemma's, which scales by 1 + weight; or LayerNorm with a bias."""
    sandwich_norm: bool = False
    """Norm each residual branch's output as well as its input."""
    rms_norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    scale_embeddings: bool = False
    """Multiply the embeddings by √hidden_size."""
    learned_positions: bool = False
    """Add a learned embedding of each position, in place of rotary ones."""
    max_position_embeddings: Count | None = None
    """The longest context that the model is meant for. Only learned positions make it a limit."""
    partial_rotary_factor: Annotated[float, Bounds(above=0, at_most=1)] = 1.0
    """The share of each head that rotary positions turn."""
    rope_theta: Positive = 10000.0
    """Base of the rotary embedding's wavelengths."""
    rope_scaling: RopeScaling | None = None
    rope_local_base_freq: Positive | None = None
    """Sliding layers use this in place of rope_theta, and no scaling."""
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
    quantization: Literal["int8", "int8_block", "int4", "nf4"] | None = None
    """Round the layers' matrices as they load, for evaluation and for LoRA."""
    precision: Literal["default", "high", "highest"] = "default"
    """Precision of float32 matrix products on accelerators; highest is true float32."""
    attention: Execution[AttentionName | str] = "auto"
    """Attention back end, or the name of one that a recipe registers. auto: the fastest that suits."""
    remat: Execution[Literal["auto", "none", "selective", "full"]] = "auto"
    """What the backward pass recomputes to save memory. auto: the fastest that fits."""
    scan_layers: Execution[bool | Literal["auto"]] = "auto"
    """Compile one group of layers and loop over it. auto: yes, except for up to 16 layers on a CPU."""

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Of each layer."""
        kinds = (self.layer_types or ("sliding_attention",)) * self.num_hidden_layers
        return tuple(
            self.sliding_window if one == "sliding_attention" else None for one in kinds[: self.num_hidden_layers]
        )

    @property
    def rotary_size(self) -> int:
        return 0 if self.learned_positions else int((self.head_dim or 0) * self.partial_rotary_factor)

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
        elif self.rotary_size % 2:
            share = f"× partial_rotary_factor {self.partial_rotary_factor} " * (self.partial_rotary_factor < 1)
            yield f"head_dim {self.head_dim} {share}must be even, because rotary positions turn pairs."
        elif (scaling := self.rope_scaling) and scaling.rope_type == "longrope":
            for key in ("short_factor", "long_factor"):
                if len(getattr(scaling, key)) != self.rotary_size // 2:
                    yield f"rope_scaling.{key} needs {self.rotary_size // 2} numbers, one for each pair that turns."
        widths = self.hidden_size, self.intermediate_size or 0, heads * (self.head_dim or 0)
        if self.quantization in ("int4", "nf4") and any(width % 2 for width in widths):
            yield f"quantization {self.quantization} packs weights in pairs, but a matrix has an odd width. Use int8."
        if self.learned_positions and self.max_position_embeddings is None:
            yield "learned_positions needs a number of them. Set max_position_embeddings."
        for key in ("revision", "new_tokens", "ignore_options"):
            if getattr(self, key) and not self.pretrained:
                yield f"{key} is for a pretrained model. Set model.pretrained, or remove it."
        if self.family not in (None, *FAMILIES):
            yield f"family {self.family!r} is unknown. Use one of {', '.join(FAMILIES)}."
        if self.num_key_value_heads and heads % self.num_key_value_heads:
            yield f"num_key_value_heads {self.num_key_value_heads} must divide num_attention_heads {heads}."
        if len(self.layer_types) > self.num_hidden_layers:
            yield f"layer_types has {len(self.layer_types)} entries, but there are {self.num_hidden_layers} layers."
        if "sliding_attention" in self.layer_types and self.sliding_window is None:
            yield "layer_types has sliding layers. Set sliding_window."

    def create(self, context: "Context") -> "CausalLM":
        from easylaunch.models.attention import choose_attention, sharded_attention
        from easylaunch.models.transformer import CausalLM

        on_cpu = context.mesh.devices.flat[0].platform == "cpu"
        automatic = {
            "dtype": "float32" if on_cpu else "bfloat16",
            "remat": context.choices.get("remat", "none" if on_cpu else "selective"),
            "scan_layers": not on_cpu or self.num_hidden_layers > 16,
        }
        chosen: dict[str, Any] = {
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


@dataclass(frozen=True, kw_only=True)
class Lora(Settings):
    """Low-rank adapters: the model's own weights are frozen, and small float32 matrices beside them train."""

    rank: Natural = 0
    """Rank of each adapter. 0 is off."""
    alpha: Positive | None = None
    """An adapter's product is scaled by alpha / rank. By default, twice the rank."""
    dropout: ShareBelowOne = 0.0
    """Dropout on each adapter's input."""
    targets: tuple[Pattern, ...] = ()
    """Patterns of the linear layers to adapt. By default, all but lm_head."""
    also_train: tuple[Pattern, ...] = ()
    """Patterns of the model's own weights that train as well."""
    tokens: tuple[str, ...] = ()
    """Tokens whose rows of the embedding and the output matrix train as well."""

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank

    def derived(self) -> dict[str, Any]:
        return {"alpha": 2.0 * self.rank} if self.rank else {}

    def adapts(self, weight: str) -> bool:
        if self.targets:
            return any(re.search(pattern, weight) for pattern in self.targets)
        return not weight.startswith("lm_head.")

    def trains(self, weight: str) -> bool:
        """Of one layer's weight. A stack has an adapter for each layer, which stays at zero where it is not wanted."""
        layer, _, leaf = weight.rpartition(".")
        if leaf in ("lora_A", "lora_B"):
            return self.adapts(f"{layer}.weight")
        return not self.rank or leaf == "token_rows" or any(re.search(pattern, weight) for pattern in self.also_train)
