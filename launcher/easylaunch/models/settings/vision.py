"""The settings of the model that reads images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from easylaunch.config.fields import Bounds
from easylaunch.config.tree import derive
from easylaunch.config.units import Count, Natural, Positive
from easylaunch.errors import ConfigError
from easylaunch.models.family import DECODER_KEYS, VISION
from easylaunch.models.settings.transformer import Transformer

if TYPE_CHECKING:
    from easylaunch.context import Context

IMAGE, AROUND, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True, kw_only=True)
class VisionLanguage(Transformer):
    """SmolVLM's design: a SigLIP encoder, whose output takes the place of some of the decoder's tokens."""

    kind: ClassVar = "vision_language"
    architecture_keys: ClassVar = (*DECODER_KEYS, *VISION, "scale_factor", "image_token_id", "image_mean", "image_std")
    inherited_keys: ClassVar = (*Transformer.inherited_keys, "longest_edge", "image_splitting", "resample")
    special_tokens: ClassVar = (IMAGE, AROUND, WHOLE, "<end_of_utterance>")

    vision_hidden_size: Count = 256
    """Width of the image encoder."""
    vision_intermediate_size: Count | None = None
    """Width of the encoder's MLP. By default, four times vision_hidden_size."""
    vision_num_hidden_layers: Count = 4
    """Number of encoder layers."""
    vision_num_attention_heads: Count = 4
    """Attention heads in each encoder layer."""
    vision_hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh", "relu"] = "gelu_pytorch_tanh"
    """The activation of the encoder's MLP."""
    vision_layer_norm_eps: Positive = 1e-6
    """Added to the variance in the encoder's norms."""
    image_size: Count = 128
    """Side of the square tiles that the encoder takes, in pixels."""
    patch_size: Count = 16
    """Side of a patch."""
    scale_factor: Count = 2
    """Each square of scale_factor × scale_factor patches becomes one token."""
    image_token_id: Natural | None = None
    """The placeholder token that image features replace. By default, the tokenizer's `<image>`."""
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    """Subtracted from the red, green and blue values, which run from 0 to 1."""
    image_std: tuple[Positive, ...] = (0.5, 0.5, 0.5)
    """Divides the red, green and blue values, after image_mean is subtracted."""
    longest_edge: Annotated[int | None, Bounds(at_least=1, at_most=4096)] = None
    """An image's longest edge is first resized to this. By default the pretrained model's, or else image_size."""
    image_splitting: bool = True
    """Show an image as tiles, and then whole. Otherwise only whole, which is far cheaper."""
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "lanczos"
    """The filter used to resize images."""

    @property
    def tile_tokens(self) -> int:
        return (self.image_size // self.patch_size // self.scale_factor) ** 2

    @property
    def encoder(self) -> Transformer:
        """The image encoder's settings, as a `Transformer`, because it reuses the decoder's layers."""
        own = {key.removeprefix("vision_"): getattr(self, key) for key in VISION if key.startswith("vision_")}
        own["rms_norm_eps"] = own.pop("layer_norm_eps")
        shared = ("initializer_range", "dtype", "param_dtype", "attention", "remat", "scan_layers")
        design: dict[str, Any] = {"attention_bias": True, "mlp_bias": True, "gated_mlp": False, "norm_type": "layer"}
        return derive(Transformer(**own, **design, **{key: getattr(self, key) for key in shared}))

    def derived(self) -> dict[str, Any]:
        own = {"vision_intermediate_size": 4 * self.vision_hidden_size, "longest_edge": self.image_size}
        return super().derived() | own

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in self.parts:
            yield f"{key} is for a model of text alone. Remove it, or write the whole model as your own."
        if self.vision_hidden_size % (heads := self.vision_num_attention_heads):
            yield f"vision_hidden_size {self.vision_hidden_size} does not divide over {heads} heads. Change one."
        if (side := self.image_size // self.patch_size) % self.scale_factor or not side:
            yield f"image_size {self.image_size} must be a multiple of patch_size × scale_factor. Change one."
        for key in ("image_mean", "image_std"):
            if len(getattr(self, key)) != 3:
                yield f"{key} needs three numbers: for red, green and blue."

    def image_token(self, context: "Context") -> int:
        """Returns the tokenizer's id for `<image>`, and raises if `image_token_id` disagrees."""
        own = int(context.tokenizer.for_transformers.convert_tokens_to_ids(IMAGE))
        if self.image_token_id not in (None, own):
            fault = f"model.image_token_id is {self.image_token_id}, but {IMAGE} is {own} in the tokenizer"
            raise ConfigError(f"{fault}. Set data.tokenizer to the model's own.")
        return own

    def model_config(self, context: "Context") -> Self:
        token = self.image_token(context) if self.image_token_id is None else self.image_token_id
        context.record.shape |= {"image_token_id": token}
        return replace(super().model_config(context), image_token_id=token)

    def module(self, rngs: Any, context: "Context | None" = None) -> Any:
        from easylaunch.models.attention import attend_for
        from easylaunch.models.parts import part_makers
        from easylaunch.models.vision import VisionLM

        patches = (self.image_size // self.patch_size) ** 2
        makers = part_makers(self, context)
        return VisionLM(self, makers, attend_for(context, self.encoder, "vision_attention", patches), rngs)
