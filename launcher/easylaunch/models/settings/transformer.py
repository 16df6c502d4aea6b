"""The settings of the decoder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from easylaunch.config.fields import Bounds, Execution, Kinds, Tunable
from easylaunch.config.units import Count, Natural, NonNegative, Positive
from easylaunch.models.families import families_of
from easylaunch.models.family import DECODER_KEYS
from easylaunch.models.settings import decoder_options
from easylaunch.models.settings.network import AttentionName, LanguageNetwork, attention_problems
from easylaunch.models.settings.rope import RopeScaling

if TYPE_CHECKING:
    from easylaunch.context import Context


PARTS = ("mlp", "mixer")
"""The keys that take a user's own part."""
OwnPart = Annotated[Any | None, Kinds({})]


class LayerKind(NamedTuple):
    """The parts of one layer. "mixer" and "mlp" mean the user's own."""

    mixer: Literal["attention", "delta_net", "mixer"]
    mlp: Literal["dense", "experts", "mlp"]
    is_global: bool = False
    """Whether it attends with no window, in a model that gives such layers heads of their own design."""
    shares_kv: bool = False
    """Whether it attends to an earlier layer's keys and values."""
    is_linear: bool = False
    """Whether its type is linear_attention. Its mixer's weights are named after that, whichever class it is."""


@dataclass(frozen=True, kw_only=True)
class Transformer(LanguageNetwork):
    """A decoder. The defaults are Llama's design: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    kind: ClassVar[str] = "transformer"
    architecture_keys: ClassVar[tuple[str, ...]] = DECODER_KEYS
    inherited_keys: ClassVar[tuple[str, ...]] = ("family", *LanguageNetwork.inherited_keys)

    family: str | None = None
    """The model_type that export writes. By default the pretrained one, or the first that fits the architecture."""
    intermediate_size: Count | None = None
    """Width of the MLP. By default 8/3 of hidden_size, rounded up to a multiple of 64."""
    num_attention_heads: Count = 4
    """Query heads in each layer."""
    num_key_value_heads: Count | None = None
    """Key and value heads, each shared by a group of query heads. By default, one for each query head."""
    head_dim: Count | None = None
    """Size of a head. By default, hidden_size / num_attention_heads."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's queries and keys."""
    qk_norm_across_heads: bool = False
    """qk_norm takes all the heads as one vector, as in OLMo."""
    v_norm: bool = False
    """Apply RMSNorm, with no weight, to each head's values."""
    attn_output_gate: bool = False
    """Multiply each head's output by a sigmoid gate, which q_proj also computes."""
    attn_logit_softcapping: Positive | None = None
    """Soft-cap the attention logits to ± this, with tanh."""
    final_logit_softcapping: Positive | None = None
    """Soft-cap the output logits to ± this, with tanh."""
    query_pre_attn_scalar: Positive | None = None
    """Attention logits are divided by the square root of this. By default, head_dim."""
    attention_bias: bool | Literal["qkv"] = False
    """Biases on the attention's four projections; qkv: on all but the output."""
    mlp_bias: bool = False
    """Biases on the MLP's projections."""
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh", "relu", "clamped_swiglu"] = "silu"
    """The MLP's activation. clamped_swiglu is gpt-oss's: gate × sigmoid(swiglu_alpha × gate) × (up + 1)."""
    swiglu_limit: Positive = 7.0
    """clamped_swiglu: the gate is at most this, and up is within ± this."""
    swiglu_alpha: Positive = 1.702
    """clamped_swiglu: the slope of the sigmoid."""
    gated_mlp: bool = True
    """Multiply the activation by a second projection."""
    norm_type: Literal["rms", "rms_offset", "layer"] = "rms"
    """RMSNorm; Gemma's, which scales by 1 + weight; or LayerNorm with a bias."""
    sandwich_norm: bool = False
    """Norm each residual branch's output as well as its input."""
    pre_norm: bool = True
    """Norm each residual branch's input. OLMo has only the norms of sandwich_norm."""
    layer_scalar: bool = False
    """Multiply each layer's output by a constant of its own, which no gradient trains."""
    rms_norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    scale_embeddings: bool = False
    """Multiply the embeddings by √hidden_size."""
    hidden_size_per_layer_input: Natural = 0
    """Give each layer its own embedding of the tokens, of this size, as the small Gemma 4 models do."""
    learned_positions: bool = False
    """Add a learned embedding of each position, in place of rotary ones."""
    max_position_embeddings: Count | None = None
    """The longest context that the model is meant for. Only learned positions make it a limit."""
    partial_rotary_factor: Annotated[float, Bounds(above=0, at_most=1)] = 1.0
    """The fraction of each head's features that RoPE rotates."""
    rope_theta: Positive = 10000.0
    """Base of the rotary embedding's wavelengths."""
    rope_scaling: RopeScaling | None = None
    rope_local_base_freq: Positive | None = None
    """Sliding layers use this in place of rope_theta, and no scaling."""
    nope_layers: tuple[Natural, ...] = ()
    """Layers with no RoPE, counted from 0."""
    sliding_window: Count | None = None
    """How many tokens a sliding layer sees, the current one included."""
    layer_types: tuple[Literal["full_attention", "sliding_attention", "linear_attention"], ...] = ()
    """The pattern of layers, repeated; linear_attention is a gated delta net. By default all use any sliding_window."""
    global_head_dim: Count | None = None
    """head_dim of the layers with no window."""
    num_global_key_value_heads: Count | None = None
    """num_key_value_heads of the layers with no window."""
    attention_k_eq_v: bool = False
    """In the layers with no window, one projection gives both keys and values."""
    num_kv_shared_layers: Natural = 0
    """This many last layers reuse the keys and values of the last layer of their type before them."""
    use_double_wide_mlp: bool = False
    """The layers that reuse keys and values have an MLP of twice the width."""
    attention: Execution[AttentionName | str] = "auto"
    """Attention back end, or the name of one that a recipe registers. auto: the fastest that suits."""
    attention_sinks: bool = False
    """Give each head a learned logit with no value, so that it can attend to nothing."""
    kv_lora_rank: Count | None = None
    """Use latent attention, in which all keys and values come from one vector of this size."""
    q_lora_rank: Count | None = None
    """Latent attention: the queries come from a vector of this size too."""
    qk_rope_head_dim: Count | None = None
    """Latent attention: how many of a query's and key's head_dim features RoPE rotates. By default, half."""
    v_head_dim: Count | None = None
    """Latent attention: the size of a head's value. By default, head_dim."""
    rope_interleave: bool = False
    """Latent attention: RoPE rotates neighbouring features together, rather than the two halves."""

    linear_num_key_heads: Count | None = None
    """Delta net: heads of queries and keys. By default, num_attention_heads."""
    linear_num_value_heads: Count | None = None
    """Delta net: heads of values, each with a state. By default, one for each key head."""
    linear_key_head_dim: Count | None = None
    """Delta net: size of a query and of a key. By default head_dim, up to 128."""
    linear_value_head_dim: Count | None = None
    """Delta net: size of a value. By default, that of a key."""
    linear_conv_kernel_dim: Count = 4
    """Delta net: tokens that its convolution spans."""

    num_experts: Natural = 0
    """Routed experts in place of each layer's MLP. 0 is a dense model."""
    num_experts_per_tok: Count = 2
    """Routed experts that each token passes through."""
    moe_intermediate_size: Count | None = None
    """Width of an expert. By default, a token's routed and shared experts together have intermediate_size."""
    num_shared_experts: Natural = 0
    """Further experts that every token passes through."""
    shared_expert_intermediate_size: Count | None = None
    """Width of a shared expert. By default, moe_intermediate_size."""
    shared_expert_gate: bool = False
    """Multiply the shared experts' output by a sigmoid gate."""
    experts_beside_mlp: bool = False
    """Gemma 4's design: the dense MLP stays as the shared expert, and it, the router and the experts have own norms."""
    dense_layers: tuple[Natural, ...] = ()
    """Layers that keep the dense MLP, counted from 0."""
    router_scores: Literal["softmax", "sigmoid"] = "softmax"
    """Turns the router's logits into scores."""
    top_k_first: bool = False
    """Choose the experts by their logits, and then score only those. Otherwise all are scored, and then chosen."""
    norm_topk_prob: bool | None = None
    """Scale the chosen experts' scores to add up to 1. By default true, unless a token has only one expert."""
    routed_scaling_factor: Positive = 1.0
    """Multiplies the routed experts' output."""
    n_group: Count = 1
    """Groups that the experts are divided into."""
    topk_group: Count | None = None
    """A token's experts come from this many groups: those whose two best scores are highest. By default, all."""
    router_bias: bool = False
    """A trained bias on the router's logits."""
    selection_bias: bool = False
    """A bias that no gradient trains, and that changes which experts are chosen but not their scores."""
    selection_bias_rate: Tunable[NonNegative | None] = None
    """How far each step moves the selection bias toward an even load. By default 0.001, or 0 if pretrained."""
    router_aux_loss_coef: Tunable[NonNegative | None] = None
    """Weight of the balance loss. By default 0.01, or 0.0001 with a selection bias, or 0 if pretrained."""
    router_z_loss_coef: Tunable[NonNegative | None] = None
    """Weight of the router's z-loss, which keeps its logits small. By default 0.001; 0 for sigmoid or pretrained."""
    experts_kernel: Execution[Literal["auto", "plain", "pallas", "native"]] = "auto"
    """Back end of the experts' grouped matmul. auto: pallas on a GPU, native on a TPU, and else plain."""

    mlp: OwnPart = None
    """A class of your own in place of the MLP or the experts."""
    mlp_layers: tuple[Natural, ...] = ()
    """The layers that get model.mlp, counted from 0. By default, all."""
    mixer: OwnPart = None
    """A class of your own in place of attention."""
    mixer_layers: tuple[Natural, ...] = ()
    """The layers that get model.mixer, counted from 0. By default, all."""

    @property
    def parts(self) -> list[str]:
        """Those of `PARTS` that are set."""
        return [key for key in PARTS if getattr(self, key) is not None]

    @property
    def expert_layers(self) -> list[int]:
        """The layers that have experts, unless model.mlp replaces them."""
        return [layer for layer in range(self.num_hidden_layers) if self.num_experts and layer not in self.dense_layers]

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        every, expert_layers = range(self.num_hidden_layers), self.expert_layers
        windows, linear_layers, sources = self.windows, self.linear_layers, self.kv_sources
        has_global_design = bool(self.global_head_dim or self.num_global_key_value_heads or self.attention_k_eq_v)
        kinds = []
        for layer in every:
            kind = LayerKind("delta_net", "experts" if layer in expert_layers else "dense")
            if layer in linear_layers:
                kind = kind._replace(is_linear=True)
            else:
                is_global = has_global_design and not windows[layer]
                kind = kind._replace(mixer="attention", is_global=is_global, shares_kv=sources[layer] != layer)
            if self.mixer is not None and layer in (self.mixer_layers or every):
                kind = kind._replace(mixer="mixer")
            if self.mlp is not None and layer in (self.mlp_layers or every):
                kind = kind._replace(mlp="mlp")
            kinds.append(kind)
        return tuple(kinds)

    def layer_config(self, kind: LayerKind) -> "Transformer":
        """The settings as one kind of layer has them, with its own sizes of heads and of the MLP."""
        own: dict[str, Any] = {"attention_k_eq_v": self.attention_k_eq_v and kind.is_global}
        if kind.is_global:
            own["head_dim"] = own["global_head_dim"] = self.global_head_dim or self.head_dim
            own["num_key_value_heads"] = self.num_global_key_value_heads or self.num_key_value_heads
            own["sliding_window"] = None
        if kind.shares_kv and self.use_double_wide_mlp:
            own["intermediate_size"] = 2 * (self.intermediate_size or 0)
        return replace(self, **own)

    @property
    def types_by_layer(self) -> tuple[str, ...]:
        pattern = self.layer_types or ("sliding_attention" if self.sliding_window else "full_attention",)
        return (pattern * self.num_hidden_layers)[: self.num_hidden_layers]

    @property
    def linear_layers(self) -> list[int]:
        """The layers that have a delta net, unless model.mixer replaces it."""
        return [layer for layer, one in enumerate(self.types_by_layer) if one == "linear_attention"]

    @property
    def kv_sources(self) -> list[int]:
        """For each layer, the layer whose keys and values it attends to. Usually that is the layer itself."""
        types, own = self.types_by_layer, self.num_hidden_layers - self.num_kv_shared_layers
        last = {one: layer for layer, one in enumerate(types[:own]) if one != "linear_attention"}
        return [layer if layer < own else last.get(one, layer) for layer, one in enumerate(types)]

    @property
    def linear_key_size(self) -> int:
        return (self.linear_num_key_heads or 0) * (self.linear_key_head_dim or 0)

    @property
    def linear_value_size(self) -> int:
        return (self.linear_num_value_heads or 0) * (self.linear_value_head_dim or 0)

    @property
    def shared_width(self) -> int:
        """The width of the MLP that every token passes through, in a layer with experts."""
        if self.experts_beside_mlp:
            return self.intermediate_size or 0
        return self.num_shared_experts * (self.shared_expert_intermediate_size or self.moe_intermediate_size or 0)

    @property
    def value_size(self) -> int:
        return (self.kv_lora_rank and self.v_head_dim) or self.head_dim or 0

    @property
    def attention_scale(self) -> float:
        scale = float((self.query_pre_attn_scalar or self.head_dim or 1) ** -0.5)
        if (scaling := self.rope_scaling) and scaling.rope_type == "yarn":
            scale *= (1 + scaling.mscale_all_dim * math.log(max(scaling.factor, 1)) / 10) ** 2
        return scale

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None for full attention."""
        return tuple(self.sliding_window if one == "sliding_attention" else None for one in self.types_by_layer)

    @property
    def rotary_size(self) -> int:
        if self.kv_lora_rank:
            return self.qk_rope_head_dim or 0
        return 0 if self.learned_positions else int((self.head_dim or 0) * self.partial_rotary_factor)

    def derived(self) -> dict[str, Any]:
        sizes = {
            "intermediate_size": -(-self.hidden_size * 8 // (3 * 64)) * 64,
            "num_key_value_heads": self.num_attention_heads,
        }
        if self.hidden_size % self.num_attention_heads == 0:
            sizes["head_dim"] = self.hidden_size // self.num_attention_heads
        head_dim = self.head_dim or sizes.get("head_dim")
        if self.kv_lora_rank and head_dim:
            sizes |= {"qk_rope_head_dim": max(head_dim // 4 * 2, 2), "v_head_dim": head_dim}
        if self.linear_layers and head_dim:
            sizes |= decoder_options.delta_net_defaults(self, head_dim)
        return sizes | decoder_options.expert_defaults(self, self.intermediate_size or sizes["intermediate_size"])

    def most_unrolled_layers(self, platform: str) -> int:
        return super().most_unrolled_layers(platform) // (2 if self.num_experts else 1)  # Experts compile more slowly.

    def problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        yield from super().problems()
        yield from attention_problems(self.attention)
        yield from decoder_options.problems(self)
        if self.head_dim is None:
            yield f"hidden_size {self.hidden_size} does not divide over {heads} heads. Change one, or set head_dim."
        elif self.rotary_size % 2 and not self.kv_lora_rank:
            share = f"× partial_rotary_factor {self.partial_rotary_factor} " if self.partial_rotary_factor < 1 else ""
            yield f"head_dim {self.head_dim} {share}must be even, because rotary positions turn pairs."
        elif (scaling := self.rope_scaling) and scaling.rope_type == "longrope":
            for key in ("short_factor", "long_factor"):
                if len(getattr(scaling, key)) != self.rotary_size // 2:
                    yield f"rope_scaling.{key} needs {self.rotary_size // 2} numbers, one for each pair that turns."
        if self.learned_positions and self.max_position_embeddings is None:
            yield "learned_positions needs a number of them. Set max_position_embeddings."
        if self.family not in (None, *(families := families_of(self.kind))):
            yield f"family {self.family!r} is unknown. Use one of {', '.join(families)}, or register it in a recipe."
        if self.num_key_value_heads and heads % self.num_key_value_heads:
            yield f"num_key_value_heads {self.num_key_value_heads} must divide num_attention_heads {heads}."
        if len(self.layer_types) > self.num_hidden_layers:
            yield f"layer_types has {len(self.layer_types)} entries, but there are {self.num_hidden_layers} layers."
        if "sliding_attention" in self.layer_types and self.sliding_window is None:
            yield "layer_types has sliding layers. Set sliding_window."

    def module(self, rngs: Any, context: "Context | None" = None) -> Any:
        from easylaunch.models.parts import part_makers
        from easylaunch.models.transformer import CausalLM

        return CausalLM(self, part_makers(self, context), rngs)
