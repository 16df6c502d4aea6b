"""The parts of a pretrained model that are never loaded, such as a vision tower. An export writes them back."""

import copy
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy

from easylaunch.hub.files import ModelFiles
from easylaunch.hub.multimodal import module_name
from easylaunch.hub.tensors import Tensors, from_safetensors, save_safetensors
from easylaunch.io.atomic import atomic_write
from easylaunch.models.families import FAMILIES
from easylaunch.models.family import Family
from easylaunch.models.settings import Transformer

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_KEYS_AND_VALUES = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


class Untrained(NamedTuple):
    config: dict[str, Any]
    """The model's whole config.json."""
    files: dict[str, str]
    """The text of the processor's files, and of any code that config.json names."""
    tensors: Tensors
    """Under their names in the model's files."""

    def save(self, path: Path) -> None:
        arrays = {name: tensor.whole() for name, tensor in self.tensors.items()}
        with atomic_write(path) as partial:
            save_safetensors(arrays, partial, {"easylaunch": json.dumps([self.config, self.files])})

    @classmethod
    def load(cls, path: Path) -> "Untrained":
        tensors = from_safetensors([path])
        with safetensors.safe_open(path, "numpy") as file:
            config, files = json.loads(file.metadata()["easylaunch"])
        return cls(config, {name: text for name, text in files.items() if _is_kept_file(name)}, tensors)

    def config_for(self, model_config: Transformer, dtype: str, token_ids: dict[str, Any]) -> dict[str, Any]:
        """config.json, with what training and exporting may have changed."""
        config = copy.deepcopy(self.config)
        config.pop("quantization_config", None)
        key_names = FAMILIES[str(model_config.family)].config_key_names
        text = config.get("text_config") or config
        for key in ("vocab_size", "max_position_embeddings", "tie_word_embeddings"):
            name = key_names.get(key, key)
            text[name] = getattr(model_config, key)
            if name in config or key == "tie_word_embeddings":
                config[name] = text[name]
        text |= token_ids
        config |= {key: value for key, value in token_ids.items() if key in config}
        if model_config.hidden_size_per_layer_input:
            text["vocab_size_per_layer_input"] = model_config.vocab_size
        for table in [config, *(value for value in config.values() if isinstance(value, dict))]:
            table.pop("_name_or_path", None)  # It may be a private path.
            table |= {key: dtype for key in ("dtype", "torch_dtype") if key in table or table is config}
        return config


def _is_kept_file(name: str) -> bool:
    return name in PROCESSOR_FILES or bool(re.fullmatch(r"\w+\.py", name))


def kept_files(files: ModelFiles, config: dict[str, Any], family: Family) -> dict[str, str]:
    names = list(PROCESSOR_FILES)
    if family.registration:
        names += [f"{str(one).rpartition('.')[0]}.py" for one in (config.get("auto_map") or {}).values()]
    paths = {name: files.find(name) for name in filter(_is_kept_file, names)}
    return {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}


def split(tensors: Tensors, model_config: Any, family: Family) -> tuple[Tensors, Tensors]:
    """A file's tensors as those that are loaded, under transformers' names, and the others.

    Gemma 4 is published with key and value weights in the layers that use an earlier layer's.
    """
    if not family.untrained:
        return tensors, {}
    first_sharing = model_config.num_hidden_layers - model_config.num_kv_shared_layers
    loaded, others = {}, {}
    for name, tensor in tensors.items():
        found = _KEYS_AND_VALUES.search(name)
        if re.match(family.untrained, name) or (
            found and first_sharing <= int(found[1]) < model_config.num_hidden_layers
        ):
            others[name] = tensor
        else:
            loaded[module_name(name, family)] = tensor
    return loaded, others
