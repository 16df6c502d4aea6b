"""The settings of the built-in models, and of LoRA."""

from easylaunch.models.settings.image import ImageTransformer
from easylaunch.models.settings.lora import Lora
from easylaunch.models.settings.network import AttentionName, LanguageNetwork, ModelName, Network, model_name
from easylaunch.models.settings.recurrent import RWKV, Mamba
from easylaunch.models.settings.rope import RopeScaling
from easylaunch.models.settings.transformer import Transformer
from easylaunch.models.settings.vision import VisionLanguage

KINDS: dict[str, type[Network]] = {
    one.kind: one for one in (Transformer, Mamba, RWKV, VisionLanguage, ImageTransformer)
}

__all__ = [
    "KINDS", "RWKV", "AttentionName", "ImageTransformer", "LanguageNetwork", "Lora", "Mamba", "ModelName", "Network",
    "RopeScaling", "Transformer", "VisionLanguage", "model_name",
]  # fmt: skip
