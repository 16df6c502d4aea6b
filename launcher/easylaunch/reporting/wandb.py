"""Sends metrics to Weights & Biases."""

from pathlib import Path
from typing import Any

from easylaunch.reporting.settings import Wandb
from easylaunch.runs.metrics import Line


class WeightsAndBiases:
    """`run_id` is kept in run.json, so every resume goes on in the same run."""

    def __init__(self, settings: Wandb, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.name,
            group=settings.group,
            tags=settings.tags or None,
            mode=settings.mode,
            dir=folder,
            settings=wandb.Settings(silent=True, console="off"),
        )
        self._run.config.update(config, allow_val_change=True)
        # The client's own step may only rise, and would drop the steps that a resume makes again.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: Line) -> None:
        self._run.log(dict(line))

    def image(self, step: int, key: str, pixels: Any) -> None:
        import wandb

        self._run.log({"step": step, key: wandb.Image(pixels)})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))
