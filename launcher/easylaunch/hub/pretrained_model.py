"""A model in transformers' format, in a folder or on the hub. Opening one reads no weights."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easylaunch.hub.configs import dropout_rates, family_of, read_config
from easylaunch.hub.files import ModelFiles
from easylaunch.hub.parts import Parts, read_parts
from easylaunch.hub.quantized_configs import check_quantization
from easylaunch.io.caches import cache_root, file_digest
from easylaunch.models.families import FAMILIES
from easylaunch.models.family import OWN

if TYPE_CHECKING:
    from easylaunch.hub.tensors import Tensors
    from easylaunch.hub.untrained import Untrained

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json")


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class PretrainedModel:
    stem = "model"

    def __init__(self, files: ModelFiles, config: dict[str, Any], ignored: Collection[str]) -> None:
        self.files, self.name, self.config = files, files.name, config
        check_quantization(files, config)
        self.model_config: Any = read_config(
            config, f"{files}/config.json", ignored, self._preprocessor_config, self._has_head
        )
        self.family = FAMILIES[family_of(self.model_config)]
        self.dropout = dropout_rates(self._text_config)
        self.has_parts = bool(config.get("parts")) and config["model_type"] == OWN

    def parts(self) -> Parts:
        return read_parts(self.files, self.config["parts"])

    def check_weights(self) -> None:
        if self.files.is_local:
            self.paths  # noqa: B018

    def _preprocessor_config(self) -> Any:
        alone = self.files.table("preprocessor_config.json")
        return alone or (self.files.table("processor_config.json") or {}).get("image_processor", {})

    @property
    def _text_config(self) -> dict[str, Any]:
        """The config, over that of the text model if this is a multimodal model."""
        inner = self.config.get("text_config") if self.family.text_families else None
        return (inner or {}) | {key: value for key, value in self.config.items() if value is not None}

    def _has_head(self) -> bool | None:
        """Whether the weights include an output matrix, or None if that would take a download of them."""
        if index := self.files.table(f"{self.stem}.safetensors.index.json"):
            names = list(index.get("weight_map", ()))
        elif self.files.is_local and (path := self.files.find(f"{self.stem}.safetensors")):
            from easylaunch.hub.tensors import from_safetensors

            names = list(from_safetensors([path]))
        else:
            return None
        return any(name.endswith("lm_head.weight") for name in names)

    @cached_property
    def paths(self) -> list[Path]:
        return self.files.weights(self.stem)

    @cached_property
    def _has_tokenizer(self) -> bool:
        return any(map(self.files.find, _TOKENIZER_FILES))

    @cached_property
    def tokenizer(self) -> str | None:
        """The model's name, if it has a tokenizer.

        If that is unknown offline, assume that it has, so that loading fails. Falling back to bytes would train on
        noise.
        """
        return self.name if self._has_tokenizer or self.files.may_hide(_TOKENIZER_FILES[0]) else None

    @property
    def revision(self) -> str | None:
        return None if self.files.is_folder else self.files.revision

    @cached_property
    def digest(self) -> str:
        return hash_of(*(file_digest(str(path), cache_root()) for path in self.paths))

    def folders(self) -> list[str]:
        if not self.files.is_folder:
            return []
        return [os.path.realpath(self.name) if self.files.is_local else self.name]

    def generation(self) -> dict[str, Any]:
        ids = {
            key: value for key, value in self._text_config.items() if key.endswith("_token_id") and value is not None
        }
        if self.family.text_families:  # The others mark images and sound.
            ids = {key: ids[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in ids}
        return ids | (self.files.table("generation_config.json") or {})

    def _split_tensors(self) -> "tuple[Tensors, Tensors]":
        from easylaunch.hub.dequantizing import dequantized_tensors
        from easylaunch.hub.tensors import from_safetensors
        from easylaunch.hub.untrained import split

        if quantization := self.config.get("quantization_config"):
            tensors = dequantized_tensors(self.paths, quantization, str(self.files))
        else:
            tensors = from_safetensors(self.paths)
        return split(tensors, self.model_config, self.family)

    def untrained(self) -> "Untrained | None":
        from easylaunch.hub.untrained import Untrained, kept_files

        if not self.family.has_untrained_parts:
            return None
        tensors = self._split_tensors()[1]
        dequantized = {name: tensor.rounded("bfloat16") for name, tensor in tensors.items() if tensor.dtype is None}
        tensors |= {name: replace(tensor, dtype="bfloat16") for name, tensor in dequantized.items()}
        return Untrained(self.config, kept_files(self.files, self.config, self.family), tensors)

    def tensors(self) -> "Tensors":
        from easylaunch.hub.names import Names

        tensors = self._split_tensors()[0]
        if self.has_parts:  # Its files have our names.
            return tensors
        return Names(self.model_config, family_of(self.model_config)).to_ours(tensors, str(self.files))
