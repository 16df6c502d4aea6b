"""The model card of an export."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from easylaunch.config.render import toml_value
from easylaunch.config.units import is_url
from easylaunch.hub.averaging import AveragedRun
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.runs.metrics import latest, read_metrics

_SECTIONS = ("seed", "model", "lora", "data", "objective", "optimizer", "scheduler", "train")
_WHOLE_CARD = re.compile(
    r'---\ntags: \["easylaunch"\]\n((library_name|pipeline_tag|base_model): .*\n)*---\n\n# \w+ card\n\n'
    r"Trained with easylaunch for [\d,]+ steps\.( The weights are the mean of [\w ,;]+\.)?\n\n"
    r"## Final metrics\n\n(?P<a>`{3,})json\n((?!(?P=a)).*\n)*(?P=a)\n\n"
    r"## Settings\n\n(?P<b>`{3,})toml\n((?!(?P=b)).*\n)*(?P=b)\n"
)


def is_our_card(file: Path) -> bool:
    """Whether `file` is a model card that an export wrote and nobody has added to."""
    return _WHOLE_CARD.fullmatch(file.read_text("utf-8", "replace")) is not None


def model_card(run: PretrainedRun, library: str | None) -> str:
    """Returns the run's model card. It may be published, so paths and URLs are cut to their last component."""
    base = run.config["model"].get("pretrained")
    task = "image-text-to-text" if run.config["model"]["type"] == "vision_language" else "text-generation"
    if "labels" in run.record.shape:
        task = "text-classification"
    header: dict[str, Any] = {"tags": ["easylaunch"]}
    if library:
        header |= {"library_name": library, "pipeline_tag": task}
    if base and not (os.path.isabs(base) or is_url(base)):
        header["base_model"] = base
    metrics = latest(read_metrics(run.checkpoint.folder, until=run.checkpoint.step))
    shown = {key: value for key, value in metrics.items() if key.startswith(("train/", "eval/"))}
    settings = [line for name in _SECTIONS if name in run.config for line in _settings(name, run.config[name])]
    mean = ""
    if isinstance(run, AveragedRun):
        mean = f" The weights are the mean of {len(run.members)} checkpoints, and the metrics are of this step alone."
    return "\n".join(
        [
            "---",
            *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
            "---",
            "",
            f"# {'Adapter' if library == 'peft' else 'Model'} card",
            "",
            f"Trained with easylaunch for {run.checkpoint.step:,} steps.{mean}",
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
    if isinstance(value, dict):
        return {name: _public(item) for name, item in value.items()}
    is_place = isinstance(value, str) and (os.path.isabs(value) or is_url(value))
    if not is_place:
        return value
    return os.path.basename((urlsplit(value).path if is_url(value) else value).rstrip("/"))


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
