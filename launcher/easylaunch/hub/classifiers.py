"""The keys of config.json that describe a score head, as transformers' ...ForSequenceClassification has."""

import re
from typing import Any

_CLASS = "ForSequenceClassification"
IN_TRANSFORMERS = {
    "llama", "mistral", "ministral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma2",
    "gemma3_text", "phi3", "gpt2", "gpt_oss", "deepseek_v3", "olmo3", "smollm3",
}  # fmt: skip
"""The families that an export with a score head is written as, and that transformers has such a class for."""


def unnamed_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def split_config(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config.json without its score head, and the settings of that head, if it has one."""
    classes = config.get("architectures")
    if not (isinstance(classes, list) and len(classes) == 1 and str(classes[0]).endswith(_CLASS)):
        return config, {}
    names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    labels = tuple(names[number] for number in sorted(names)) or unnamed_labels(config.get("num_labels", 2))
    pad_token_id = (config.get("text_config") or config).get("pad_token_id")
    rest = {key: value for key, value in config.items() if key not in ("architectures", "num_labels", "problem_type")}
    return rest, {"labels": labels, "pad_token_id": pad_token_id}


def with_head(config: dict[str, Any], model_config: Any) -> dict[str, Any]:
    """Turns a language model's config.json into that of the same model with the score head of `model_config`."""
    name = re.sub("ForCausalLM|LMHeadModel|ForConditionalGeneration", "", config["architectures"][0])
    return config | {
        "architectures": [f"{name}Text{_CLASS}" if config["model_type"].endswith("_text") else name + _CLASS],
        "id2label": {str(number): label for number, label in enumerate(model_config.labels)},
        "label2id": {label: number for number, label in enumerate(model_config.labels)},
        "pad_token_id": model_config.pad_token_id,
    }
