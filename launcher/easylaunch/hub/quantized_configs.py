"""Which `quantization_config`s are read, and the advice for the others."""

import contextlib
import re
from typing import Any

from easylaunch.errors import ConfigError, Error
from easylaunch.hub.files import ModelFiles

_SUFFIX = re.compile(
    r"([-_.](unsloth|bnb|awq|gptq|mlx|nf4|nvfp4|int\d|\d-?bits?|w\d+a\d+|g\d+|\d+g|quantized))+$", re.IGNORECASE
)


def _weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """How the compressed-tensors library has stored each group of weights."""
    return [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]


def fp8_block(quantization: dict[str, Any]) -> tuple[int, ...] | None:
    """The rows and columns that share a scale. None if a whole row or matrix does."""
    blocks = [
        quantization.get("weight_block_size"),
        *(one.get("block_structure") for one in _weight_schemes(quantization)),
    ]
    return next((tuple(block) for block in blocks if block), None)


def _is_dequantized(quantization: dict[str, Any]) -> bool:
    block = fp8_block(quantization) or (1, 1)
    if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        return False
    method = quantization.get("quant_method")
    if method == "compressed-tensors":
        schemes = _weight_schemes(quantization)
        are_fp8 = all(
            (one.get("type"), one.get("num_bits"), one.get("symmetric")) == ("float", 8, True) for one in schemes
        )
        return bool(schemes) and are_fp8 and not quantization.get("transform_config")
    return method in ("fp8", "fbgemm_fp8", "mxfp4") or (method, quantization.get("quant_algo")) == ("modelopt", "FP8")


def check_quantization(files: ModelFiles, config: dict[str, Any]) -> None:
    quantization = config.get("quantization_config") or config.get("quantization")  # The second is MLX's.
    if not quantization:
        return
    method = "a method that its config does not name"
    with contextlib.suppress(TypeError, AttributeError):  # It may have any form.
        if _is_dequantized(quantization):
            return
        method = quantization.get("quant_method") or method
    original = _original(files, config)
    raise ConfigError(
        f"{files}/config.json: quantization_config says that the weights are quantized with {method}, and only FP8 and "
        f"MXFP4 are read. Use the unquantized model{f', which seems to be {original}' if original else ''}. For QLoRA, "
        "easylaunch quantizes that itself: --model.quantization nf4 --lora.rank 16."
    )


def _original(files: ModelFiles, config: dict[str, Any]) -> str | None:
    """The model that this one was quantized from, by its card, its config, or else its own name without the suffix."""
    import huggingface_hub
    import yaml

    named: list[Any] = []
    with contextlib.suppress(Error, ValueError, OSError, yaml.YAMLError):
        if card := files.find("README.md"):
            base = (huggingface_hub.metadata_load(card) or {}).get("base_model")
            named += base if isinstance(base, list) else [base]
    named.append(config.get("_name_or_path"))
    hub_ids = [name for name in named if isinstance(name, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", name)]
    if plain := [name for name in hub_ids if not _SUFFIX.search(name)]:
        return plain[0]
    own = files.name.rpartition("/")[2] if files.is_folder else files.name
    return _SUFFIX.sub("", own) if _SUFFIX.search(own) else None
