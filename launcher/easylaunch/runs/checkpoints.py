"""Which checkpoints a run has, which of them stay, and which one RUN@... means."""

import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from easylaunch.errors import RunError, first_line
from easylaunch.runs.bucket import WHOLE
from easylaunch.runs.folder import CHECKPOINTS, RECORD, Absent, RunFolder
from easylaunch.runs.metrics import Line, read_metrics
from easylaunch.training.settings import Checkpoint

_UNFINISHED = ".orbax-checkpoint-tmp"


class Damaged(RunError):
    def __init__(self, saved: "Saved", reason: str) -> None:
        super().__init__(f"{saved} is damaged ({reason}). Restore it, or use an earlier one.")
        self.saved, self.reason = saved, reason


@dataclass(frozen=True)
class Saved:
    """One checkpoint. On a disk it is written under another name; in a bucket it counts once it has its mark."""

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
    def unfinished_name(self) -> str:
        return self.name if self.folder.is_remote else self.name + _UNFINISHED

    def commit(self, facts: dict[str, Any]) -> None:
        self.folder.write(f"{self.unfinished_name}/facts/metadata", json.dumps(facts).encode())
        self.folder.write(f"{self.unfinished_name}/{WHOLE}", b"This checkpoint is whole.\n")
        if not self.folder.is_remote:
            self.folder.move(self.unfinished_name, self.name)

    def set_aside(self) -> str:
        names = (f"{self.name}.damaged" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        self.folder.move(self.name, name := next(name for name in names if not self.folder.has(name)))
        return name

    def has(self, item: str) -> bool:
        return self.folder.has(f"{self.name}/{item}")

    def facts(self) -> dict[str, Any]:
        """All of the state that is not arrays, and the shapes of what is."""
        try:
            return dict(json.loads(self.folder.read(f"{self.name}/facts/metadata")))
        except (Absent, ValueError, TypeError) as error:
            raise self.damaged(error) from None

    def pin_for(self, model: Any) -> dict[str, Any] | None:
        """What the run recorded of its pretrained model, if this is an adapter on the one that `model` names."""
        pin = (self.folder.record() or {}).get("base", {})
        return pin if self.facts().get("without_base") and pin["name"] == getattr(model, "pretrained", None) else None

    def damaged(self, error: BaseException) -> Damaged:
        return Damaged(self, first_line(error).split(" [")[0][:200])


def _numbered(folder: RunFolder) -> list[int]:
    return sorted(int(name) for name in folder.names(CHECKPOINTS) if name.isascii() and name.isdigit())


def saved_steps(folder: RunFolder) -> list[int]:
    return [step for step in _numbered(folder) if not folder.is_remote or Saved(folder, step).has(WHOLE)]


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


def unmarked(folder: RunFolder) -> set[int]:
    return set(_numbered(folder)) - set(saved_steps(folder))


def remove_unfinished(folder: RunFolder) -> None:
    for name in [*(name for name in folder.names(CHECKPOINTS) if _UNFINISHED in name), *unmarked(folder)]:
        folder.remove(f"{CHECKPOINTS}/{name}")


def run_folder_of(reference: str) -> RunFolder | None:
    """The run that RUN or RUN@... names, if it names one."""
    places = dict.fromkeys((reference, reference.rsplit("@", 1)[0]))
    return next((folder for folder in map(RunFolder, places) if folder.has(RECORD)), None)


def find_checkpoint(reference: str) -> Saved:
    """From RUN, RUN@STEP or RUN@best. A run's own name is never read as a step."""
    whole = "@" not in os.path.basename(reference) or RunFolder(reference).has(RECORD)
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
