"""What the settings of all built-in models share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from easylaunch.config.code import registered_backends
from easylaunch.config.fields import Convert, Execution, Role, Settings, Verbatim
from easylaunch.config.tree import derive
from easylaunch.config.units import Count, Natural, Positive, ShareBelowOne, absolute, could_be_hub_id

if TYPE_CHECKING:
    from easylaunch.context import Context

AttentionName = Literal["auto", "vanilla", "sdpa", "blockwise", "flash", "cudnn", "splash", "ring"]
_MOST_UNROLLED_LAYERS = {"cpu": 16, "gpu": 48}


def model_name(text: str) -> str:
    return text if could_be_hub_id(text) else absolute(text)


ModelName = Annotated[str, Convert("hub id, folder or run", model_name)]
Quantization = Literal["int8", "int8_block", "int4", "nf4"] | None


def attention_problems(name: str) -> Iterator[str]:
    if name not in (names := dict.fromkeys([*get_args(AttentionName), *registered_backends()])):
        yield f"attention {name!r} is unknown. Use one of {', '.join(names)}, or register it in a recipe."


@dataclass(frozen=True, kw_only=True)
class Network(Settings):
    """The settings of a built-in model. `model_config` resolves them, and `module` builds the model."""

    kind: ClassVar[str]
    """The value of model.type that selects this model."""
    architecture_keys: ClassVar[tuple[str, ...]]
    """The architecture settings, which pretrained weights and their config.json fix."""
    inherited_keys: ClassVar[tuple[str, ...]] = ()
    """Settings that are taken from a pretrained model unless the user sets them."""
    special_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that the model needs. They are added to a tokenizer that lacks them."""

    pretrained: Annotated[ModelName | None, Role.LOCATION] = None
    """Start from this hub model, folder, PEFT adapter or run. It sets the type, the architecture and the tokenizer."""
    revision: str | None = None
    """The branch or commit of a hub model."""
    ignore_options: Execution[tuple[str, ...]] = ()
    """Keys of the pretrained config.json that easylaunch does not know, and that do not change the model."""
    vocab_size: Count | None = None
    """Rows of the embedding. By default, the tokenizer's size."""
    hidden_size: Count = 256
    """Width of the residual stream."""
    num_hidden_layers: Count = 4
    """Number of layers."""
    initializer_range: Positive = 0.02
    """Standard deviation of new weights; divided by √(2 × layers) where they write to the residual stream."""
    dropout: ShareBelowOne = 0.0
    """Dropout on the embeddings and on each residual branch."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Compute dtype of the matmuls. auto: bfloat16 on accelerators, float32 on a CPU. float16 cannot train."""
    param_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype of the weights. Small updates are lost in bfloat16."""
    precision: Literal["default", "high", "highest"] = "default"
    """Precision of float32 matrix products on accelerators; highest is true float32."""
    matmul: Literal["default", "fp8"] = "default"
    """fp8: the layers' linear matmuls use FP8 operands, forward and backward. Needs an Ada or newer GPU."""
    remat: Execution[Literal["auto", "none", "selective", "full"]] = "auto"
    """What the backward pass recomputes to save memory. auto: the fastest that fits."""
    scan_layers: Execution[bool | Literal["auto"]] = "auto"
    """Compile one group of layers and loop over it. auto: where unrolling gains little or compiles too long."""

    def problems(self) -> Iterator[str]:
        for key in ("revision", "new_tokens", "ignore_options"):
            if getattr(self, key, None) and not self.pretrained:
                yield f"{key} is for a pretrained model. Set model.pretrained, or remove it."
        if self.matmul == "fp8" and self.dtype == "float16":
            yield "matmul fp8 gives sums that overflow float16. Set model.dtype to bfloat16."

    def dtype_on(self, platform: str) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if platform == "cpu" else "bfloat16"

    def scans_on(self, platform: str, remat: str | None, mesh: Mapping[str, int]) -> bool:
        """Whether to scan over the layers rather than unroll them.

        A scan copies each saved activation into a stack and out again. Unrolling adds compile time for each layer.
        """
        if self.scan_layers != "auto":
            return self.scan_layers
        # In these cases the copies are a small part of a layer's time, and unrolling can triple a GPU's memory use.
        if platform == "gpu" and (remat == "full" or mesh["sequence"] > 1 or mesh["expert"] > 1):
            return True
        return self.num_hidden_layers > self.most_unrolled_layers(platform)

    def most_unrolled_layers(self, platform: str) -> int:
        return _MOST_UNROLLED_LAYERS.get(platform, 0)

    def model_config(self, context: "Context") -> Self:
        """A copy with every auto and derived value resolved. The automatic choices go into the run's record."""
        platform = context.mesh.devices.flat[0].platform
        remat = context.record.choices.get("remat", "none" if platform == "cpu" else "selective")
        remat = remat if self.remat == "auto" else self.remat
        chosen: dict[str, Any] = {
            "dtype": self.dtype_on(platform),
            "remat": remat,
            "scan_layers": self.scans_on(platform, remat, context.mesh.shape),
        }
        context.record.choices.update(chosen)
        return derive(replace(self, vocab_size=context.vocab_size, **chosen))

    def module(self, rngs: Any, context: "Context | None" = None) -> Any:
        """Builds the module from resolved settings. Without a context it has its weights, but cannot be called."""
        raise NotImplementedError

    def create(self, context: "Context") -> Any:
        return self.model_config(context).module(context.rngs, context)


@dataclass(frozen=True, kw_only=True)
class LanguageNetwork(Network):
    """The settings that all built-in language models share."""

    inherited_keys: ClassVar[tuple[str, ...]] = ("labels", "pad_token_id")

    new_tokens: Natural = 0
    """Rows to add to the pretrained vocabulary, for a larger data.tokenizer. Each starts as the mean row."""
    tie_word_embeddings: bool = False
    """Use the embedding as the output matrix too."""
    quantization: Quantization = None
    """Quantize the layers' matrices as they load, for evaluation and for LoRA."""
    labels: tuple[Verbatim, ...] | None = None
    """The outputs of a score head, which replaces the LM head. By default a classifier's are those of its data."""
    pad_token_id: Natural | None = None
    """A score head reads a text at its last token other than this. By default the tokenizer's pad token, or EOS."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.labels and len(set(self.labels)) < len(self.labels):
            yield "labels has a name twice. Give each class its own."

    def model_config(self, context: "Context") -> Self:
        from easylaunch.models.settings.score_head import known_labels, pad_id

        resolved = super().model_config(context)
        if not (labels := known_labels(context)):
            return resolved
        context.record.shape |= {"labels": labels, "pad_token_id": pad_id(context)}
        return replace(resolved, labels=tuple(labels), pad_token_id=pad_id(context))
