"""Finds the text model in a multimodal model's config.json, and among the names of its weights."""

import re
from collections.abc import Callable
from typing import Any

from easylaunch.models.family import Family

_TIED = "tie_word_embeddings"
_TEXT_PREFIX = re.compile(
    r"^(model\.language_model|language_model\.model|model(?=\.(layers|embed_tokens|norm|per_)))\."
)
"""Each version of transformers has saved some family with one of these."""
_INNER_HEAD = "language_model.lm_head."


def text_config(config: dict[str, Any], name: str, family: Family) -> tuple[str, dict[str, Any]]:
    """The text model's model_type and its keys. The other keys of `config` describe the towers."""
    if config.get("text_config"):
        text = dict(config["text_config"])
    else:  # Qwen2.5-VL is published with them at the top level.
        text = {key: value for key, value in config.items() if key != "vision_config"}
    text.pop("architectures", None)
    text_type = text.pop("model_type", None)
    if text_type in (None, name):
        text_type = next(iter(family.text_families))
    if text_type not in family.text_families:
        raise ValueError(f"a text_config of the model_type {text_type!r} is not implemented for {name}")
    return text_type, text


def is_tied(config: dict[str, Any], inner: bool, has_head: Callable[[], bool | None]) -> bool:
    """transformers 4 went by the text model's key, `inner`, and 5 by the outer one. Where they differ, files decide."""
    outer = config.get(_TIED)
    if outer is None and not inner and config.get("model_type") == "mistral3":  # Only its class is tied by default.
        return has_head() is False
    if outer is None or outer == inner:
        return inner
    found = has_head()
    return bool(outer) if found is None else not found


def module_name(name: str, family: Family) -> str:
    """The name in transformers' modules of a weight of the text model, from its name in any file."""
    if not family.text_prefix:
        return name
    prefix = "model.language_model." if family.text_families else "model."
    return _TEXT_PREFIX.sub(prefix, name).replace(_INNER_HEAD, "lm_head.")


def published_name(name: str, family: Family) -> str:
    """The inverse of `module_name`, for the layout in which the family is published."""
    if not family.text_prefix:
        return name
    if family.text_prefix.startswith("language_model.") and name.startswith("lm_head."):
        return name.replace("lm_head.", _INNER_HEAD)
    return _TEXT_PREFIX.sub(f"{family.text_prefix}.", name)
