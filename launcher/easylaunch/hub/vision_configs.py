"""The image encoder's part of a config.json, and the files that say how images are prepared."""

import math
from typing import Any

from easylaunch.errors import ConfigError
from easylaunch.hub.decoder_configs import ACTIVATIONS
from easylaunch.models.families import FAMILIES
from easylaunch.models.family import VISION
from easylaunch.models.settings import VisionLanguage

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""The resampling filters, indexed by their number in Pillow."""
ENCODER_HARMLESS = ("model_type", "architectures", "size", "max_image_size", "use_base_siglip", "tie_word_embeddings")
DECODER_HARMLESS = ("architectures", "perceiver_config", "pixel_shuffle_factor")
"""Keys in SmolVLM's configs that are left over from its training code, and are safe to ignore."""


def read_encoder(rest: dict[str, Any]) -> dict[str, Any]:
    """Reads the image encoder's settings from the config `rest`, and removes the keys that it has read."""
    settings = {key: rest.pop(key.removeprefix("vision_"), default) for key, default in VISION.items()}
    if rest.get("num_channels") == 3:
        del rest["num_channels"]
    activation = settings["vision_hidden_act"]
    return settings | {"vision_hidden_act": ACTIVATIONS.get(activation, activation)}


def encoder_config(model_config: VisionLanguage) -> dict[str, Any]:
    return {key.removeprefix("vision_"): getattr(model_config, key) for key in VISION}


def read_preprocessor_config(config: dict[str, Any], image_size: int, where: str) -> dict[str, Any]:
    """Reads the image preprocessing settings from a preprocessor_config.json."""
    only = {"do_resize": True, "do_rescale": True, "max_image_size": {"longest_edge": image_size}}
    try:
        unsupported = [key for key, value in only.items() if config.get(key, value) != value]
        if not math.isclose(config.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
            unsupported.append("rescale_factor")
        if unsupported:
            raise ValueError(f"{unsupported[0]} = {config[unsupported[0]]!r} is not implemented")
        found: dict[str, Any] = {key: config[key] for key in ("image_mean", "image_std") if key in config}
        if not config.get("do_normalize", True):
            found |= {"image_mean": [0] * 3, "image_std": [1] * 3}
        if "size" in config:
            found["longest_edge"] = config["size"]["longest_edge"]
        found["image_splitting"] = config.get("do_image_splitting", True)
        found["resample"] = _FILTERS[config.get("resample", 1)]
    except (ValueError, TypeError, LookupError) as error:
        raise ConfigError(f"{where}: {error}. Mend the file, or use another model.") from None
    return found


def processor_files(model_config: VisionLanguage, family: str) -> dict[str, dict[str, Any]]:
    name = FAMILIES[family].architecture.removesuffix("ForConditionalGeneration")
    images = {
        "image_processor_type": f"{name}ImageProcessor",
        "do_image_splitting": model_config.image_splitting,
        "image_mean": model_config.image_mean,
        "image_std": model_config.image_std,
        "max_image_size": {"longest_edge": model_config.image_size},
        "resample": _FILTERS.index(model_config.resample),
        "size": {"longest_edge": model_config.longest_edge},
    }
    named = {"processor_class": f"{name}Processor"}
    return {
        "preprocessor_config.json": images | named,
        "processor_config.json": {"image_seq_len": model_config.tile_tokens} | named,
    }
