"""Which checkpoints a run has, which of them stay, and which one RUN@... means."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easylaunch.errors import RunError
from easylaunch.runs.folder import CHECKPOINTS, RunFolder
from easylaunch.runs.metrics import Line, read_metrics
from easylaunch.training.settings import Checkpoint


@dataclass(frozen=True)
class Saved:
    """One checkpoint. It is written under another name, so a folder named by a number is whole."""

    folder: RunFolder
    step: int
    caveat: str | None = None
    """Why it may not be the one that was meant."""

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def name(self) -> str:
        return f"{CHECKPOINTS}/{self.step}"

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    def has(self, item: str) -> bool:
        return self.folder.has(f"{self.name}/{item}")

    def facts(self) -> dict[str, Any]:
        """All of the state that is not arrays, and the shapes of what is."""
        try:
            return dict(json.loads(self.folder.read(f"{self.name}/facts/metadata")))
        except (RunError, ValueError) as error:
            raise self.damaged(error) from None

    def pin_for(self, model: Any) -> dict[str, Any] | None:
        """What the run recorded of its pretrained model, if this is an adapter on the one that `model` names."""
        pin = (self.folder.record() or {}).get("base", {})
        return pin if self.facts().get("without_base") and pin["name"] == getattr(model, "pretrained", None) else None

    def damaged(self, error: Exception) -> RunError:
        reason = next(iter(str(error).splitlines()), type(error).__name__)[:200]
        return RunError(f"{self} is damaged ({reason}). Restore it, or remove it to fall back on an earlier one.")


def saved_steps(folder: RunFolder) -> list[int]:
    return sorted(int(name) for name in folder.names(CHECKPOINTS) if name.isascii() and name.isdigit())


def newest(folder: RunFolder) -> Saved | None:
    return Saved(folder, steps[-1]) if (steps := saved_steps(folder)) else None


def eval_losses(lines: list[Line]) -> dict[int, float]:
    return {line["step"]: line["eval/loss"] for line in lines if line.get("eval/loss") is not None}


def best(steps: Iterable[int], losses: dict[int, float], count: int) -> list[int]:
    return sorted((step for step in steps if step in losses), key=lambda step: (losses[step], step))[:count]


def prune(folder: RunFolder, settings: Checkpoint, losses: dict[int, float]) -> None:
    steps = saved_steps(folder)
    kept = {*steps[-(settings.keep or len(steps)) :], *best(steps, losses, settings.keep_best)}
    for step in steps[:-1]:
        if step not in kept and not (settings.keep_every and step % settings.keep_every == 0):
            folder.remove(Saved(folder, step).name)
        elif settings.weights_only:
            folder.remove(f"{Saved(folder, step).name}/optimizer")


def remove_unfinished(folder: RunFolder) -> None:
    for name in folder.names(CHECKPOINTS):
        if ".orbax-checkpoint-tmp" in name:
            folder.remove(f"{CHECKPOINTS}/{name}")


def find_checkpoint(reference: str) -> Saved:
    """From RUN, RUN@STEP or RUN@best. A folder that exists is never read as a step."""
    whole = "@" not in os.path.basename(reference) or os.path.exists(os.path.expanduser(reference))
    location, which = (reference, None) if whole else reference.rsplit("@", 1)
    folder = RunFolder.of_run(location)
    if not (steps := saved_steps(folder)):
        raise RunError(f"{folder} has no checkpoint yet. Train it further.")
    found = steps[-1:] if which is None else [step for step in steps if str(step) == which]
    losses = eval_losses(read_metrics(folder)) if which == "best" else {}
    if which == "best" and not (found := best(steps, losses, 1)):
        raise RunError(f"No checkpoint of {folder} has an eval/loss. Name a step: {', '.join(map(str, steps))}.")
    if not found:
        raise RunError(f"{folder} has no checkpoint {which!r}. Use best, or one of {', '.join(map(str, steps))}.")
    if losses and (lowest := best(losses, losses, 1)) != found:
        caveat = f"Step {lowest[0]} had the lowest eval/loss, but was not kept; checkpoint.keep_best would have."
        return Saved(folder, found[0], f"{caveat} Step {found[0]} is the best of those that are left.")
    return Saved(folder, found[0])
