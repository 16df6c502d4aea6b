"""The settings of the model that makes images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from easylaunch.config.fields import Execution
from easylaunch.config.tree import derive
from easylaunch.config.units import Count
from easylaunch.models.families import FAMILIES
from easylaunch.models.family import OWN_IMAGE
from easylaunch.models.settings.network import AttentionName, Network, attention_problems
from easylaunch.models.settings.transformer import Transformer

if TYPE_CHECKING:
    from easylaunch.context import Context


@dataclass(frozen=True, kw_only=True)
class ImageTransformer(Network):
    """A diffusion transformer on patches of pixels, conditioned on a source image, a text, or both."""

    kind: ClassVar = "image"
    architecture_keys: ClassVar = tuple(FAMILIES[OWN_IMAGE].config_defaults)

    image_size: Count = 64
    """Side of the square images, in pixels."""
    patch_size: Count = 4
    """Side of a patch, which is one token."""
    intermediate_size: Count | None = None
    """Width of the MLP. By default 8/3 of hidden_size, rounded up to a multiple of 64."""
    num_attention_heads: Count = 4
    """Heads in each layer."""
    attention: Execution[AttentionName | str] = "auto"
    """Attention back end. auto: the fastest that suits."""

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def layers(self) -> Transformer:
        """The decoder settings from which this model's attention and MLP are built."""
        shared = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "attention"]
        shared += ["initializer_range", "dtype", "param_dtype", "remat", "scan_layers"]
        return derive(Transformer(qk_norm=True, **{key: getattr(self, key) for key in shared}))

    def derived(self) -> dict[str, Any]:
        return {"intermediate_size": self.layers.intermediate_size}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from attention_problems(self.attention)
        if self.hidden_size % (2 * (heads := self.num_attention_heads)):
            yield f"hidden_size {self.hidden_size} must divide into {heads} heads of an even size. Change one."
        if self.image_size % self.patch_size:
            yield f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}. Change one."

    def module(self, rngs: Any, context: "Context | None" = None) -> Any:
        from easylaunch.models.attention import attend_for
        from easylaunch.models.image import Denoiser

        length = self.patches
        if context and context.row and "text" in context.row:
            length += context.row["text"][0]
        return Denoiser(self, attend_for(context, self.layers, "attention", length, segments=True), rngs)
