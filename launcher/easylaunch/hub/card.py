"""The model card of an export."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from easylaunch.config.render import toml_value
from easylaunch.config.units import is_url
from easylaunch.hub.pretrained import Run
from easylaunch.runs.metrics import latest, read_metrics

_SECTIONS = ("seed", "model", "lora", "data", "objective", "optimizer", "scheduler", "train")


def model_card(run: Run, library: str | None) -> str:
    """It may be published, so a path is cut to its last part."""
    base = run.config["model"].get("pretrained")
    task = "image-text-to-text" if run.config["model"]["type"] == "vision_language" else "text-generation"
    header: dict[str, Any] = {"tags": ["easylaunch"]}
    header |= {"library_name": library, "pipeline_tag": task} if library else {}
    header |= {"base_model": base} if base and not os.path.isabs(base) else {}
    metrics = latest([line for line in read_metrics(run.saved.folder) if line["step"] <= run.saved.step])
    shown = {key: value for key, value in metrics.items() if key.startswith(("train/", "eval/"))}
    settings = [line for name in _SECTIONS if name in run.config for line in _settings(name, run.config[name])]
    return "\n".join(
        [
            "---",
            *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
            "---",
            "",
            f"# {'Adapter' if library == 'peft' else 'Model'} card",
            "",
            f"Trained with easylaunch for {run.saved.step:,} steps.",
            "",
            "## Final metrics",
            "",
            _fenced("json", json.dumps(shown, indent=2)),
            "",
            "## Settings",
            "",
            _fenced("toml", "\n".join(settings)),
            "",
        ]
    )


def _settings(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in value):
        for name, item in value.items():
            yield from _settings(f"{key}.{name}", item)
    else:
        yield f"{key} = {toml_value(_public(value))}"


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_public, value))
    is_place = isinstance(value, str) and (os.path.isabs(value) or is_url(value))
    return os.path.basename(value.split("?")[0].rstrip("/")) if is_place else value


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
