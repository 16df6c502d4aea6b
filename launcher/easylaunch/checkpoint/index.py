"""Lists and prunes a run's checkpoints, and resolves RUN, RUN@STEP and RUN@best to one of them."""

import itertools
import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from easylaunch.checkpoint.holds import holds_on
from easylaunch.checkpoint.settings import Checkpoint
from easylaunch.credentials import redacted
from easylaunch.errors import RunError, first_line
from easylaunch.runs.bucket import COMMIT_MARKER
from easylaunch.runs.folder import CHECKPOINTS, CONFIG, FORK_LINKS, METADATA_FOLDER, RECORD, Absent, RunFolder
from easylaunch.runs.metrics import read_metrics
from easylaunch.runs.ranking import Ranking

_UNFINISHED = ".orbax-checkpoint-tmp"
_BY_METRIC = re.compile(r"(min|max):(.+)")


class Damaged(RunError):
    def __init__(self, checkpoint: "CheckpointRef", reason: str) -> None:
        super().__init__(f"{checkpoint} is damaged ({reason}). Restore it, or use an earlier one.")
        self.checkpoint, self.reason = checkpoint, reason


@dataclass(frozen=True)
class CheckpointRef:
    """A reference to one checkpoint of a run.

    On a disk, a checkpoint is written under a temporary name and then renamed. In a bucket, it is complete once its
    commit marker exists.
    """

    folder: RunFolder
    step: int
    caveat: str | None = None
    """A warning for the user, if this may not be the checkpoint that they meant."""

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def name(self) -> str:
        return f"{CHECKPOINTS}/{self.step}"

    @property
    def reference(self) -> str:
        return f"{self.folder.location}@{self.step}"

    @property
    def unfinished_name(self) -> str:
        return self.name if self.folder.is_remote else self.name + _UNFINISHED

    def commit(self, metadata: dict[str, Any]) -> None:
        record = replace(self.folder.record(), step=self.step)
        metadata = metadata | {"branch": record.branch}
        files = {"metadata": json.dumps(metadata).encode(), RECORD: record.to_json()}
        if self.folder.has_config():
            files[CONFIG] = self.folder.read(CONFIG)
        for name, content in files.items():
            self.folder.write(f"{self.unfinished_name}/{METADATA_FOLDER}/{name}", content)
        self.folder.write(f"{self.unfinished_name}/{COMMIT_MARKER}", b"This checkpoint is whole.\n")
        if not self.folder.is_remote:
            self.folder.move(self.unfinished_name, self.name)

    def set_aside(self, reason: str) -> str:
        """Renames the checkpoint to STEP.REASON, with a counter if that name is taken. Returns the new name."""
        names = (f"{self.name}.{reason}" + (f"-{index}" if index > 1 else "") for index in itertools.count(1))
        name = next(name for name in names if not self.folder.has(name))
        self.folder.move(self.name, name)
        return name

    def has(self, item: str) -> bool:
        return self.folder.has(f"{self.name}/{item}")

    def metadata(self) -> dict[str, Any]:
        """The checkpoint's JSON metadata: all non-array state, and the shapes of the arrays."""
        try:
            return dict(json.loads(self.folder.read(f"{self.name}/{METADATA_FOLDER}/metadata")))
        except (Absent, ValueError, TypeError) as error:
            raise self.damaged(error) from None

    def base_model_ref_for(self, model: Any) -> dict[str, Any] | None:
        """The run's record of its base model, if this checkpoint is an adapter on `model.pretrained`. Else None."""
        base_ref = self.folder.base_model_ref()
        name = redacted(getattr(model, "pretrained", None) or "")
        return base_ref if self.metadata().get("without_base") and base_ref and base_ref["name"] == name else None

    def damaged(self, error: BaseException) -> Damaged:
        return Damaged(self, first_line(error).split(" [")[0][:200])


def _listed_steps(folder: RunFolder) -> list[int]:
    return sorted(int(name) for name in folder.names(CHECKPOINTS) if name.isascii() and name.isdigit())


def saved_steps(folder: RunFolder) -> list[int]:
    return [
        step for step in _listed_steps(folder) if not folder.is_remote or CheckpointRef(folder, step).has(COMMIT_MARKER)
    ]


def prune(folder: RunFolder, settings: Checkpoint, ranking: Ranking, last_normal_step: int) -> None:
    """Removes the checkpoints, or their optimizer state, that the settings do not keep.

    The newest checkpoint before `last_normal_step` is always kept in full, in case the loss has diverged since.
    """
    steps = saved_steps(folder)
    protected = [step for step in steps if step < last_normal_step][-1:]
    kept = {*steps[-(settings.keep or len(steps)) :], *ranking.best(steps, settings.keep_best)}
    for checkpoint in (CheckpointRef(folder, step) for step in steps[:-1] if step not in protected):
        is_kept = checkpoint.step in kept or (settings.keep_every and checkpoint.step % settings.keep_every == 0)
        if not is_kept and not holds_on(folder, f"{checkpoint.name}/"):
            folder.remove(checkpoint.name)
        elif settings.weights_only and not (folder.path / checkpoint.name).is_symlink():
            folder.remove(f"{checkpoint.name}/optimizer")


def unmarked(folder: RunFolder) -> set[int]:
    """The steps of the checkpoints in a bucket that have no commit marker."""
    return set(_listed_steps(folder)) - set(saved_steps(folder))


def remove_unfinished(folder: RunFolder) -> None:
    for name in [*(name for name in folder.names(CHECKPOINTS) if _UNFINISHED in name), *unmarked(folder)]:
        folder.remove(f"{CHECKPOINTS}/{name}")


def run_folder_of(reference: str) -> RunFolder | None:
    """The run that RUN or RUN@... names, if it names one."""
    locations = dict.fromkeys((reference, reference.rsplit("@", 1)[0]))
    return next((folder for folder in map(RunFolder, locations) if folder.has(RECORD)), None)


def split_reference(reference: str) -> tuple[str, str | None]:
    """Splits RUN@WHICH into the run and the suffix. A run folder whose own name contains @ is not split."""
    has_suffix = "@" in os.path.basename(reference) or _BY_METRIC.fullmatch(reference.rpartition("@")[2])
    if "@" not in reference or not has_suffix or RunFolder(reference).has(RECORD):
        return reference, None
    location, which = reference.rsplit("@", 1)
    return location, which


def find_checkpoint(reference: str) -> CheckpointRef:
    """Resolves RUN (its newest checkpoint), RUN@STEP, RUN@best, RUN@min:METRIC or RUN@max:METRIC."""
    location, which = split_reference(reference)
    folder = RunFolder.of_run(location)
    if not (steps := saved_steps(folder)):
        raise RunError(f"{folder} has no checkpoint yet. Train it further.")
    if which == "best":
        return _best(folder, steps, folder.saved_config().get("checkpoint", {}))
    if by_metric := _BY_METRIC.fullmatch(which or ""):
        return _best(folder, steps, {"best_mode": by_metric[1], "best_metric": by_metric[2]})
    if which is not None and which not in map(str, steps):
        raise RunError(f"{folder} has no checkpoint {which!r}. Use best, or one of {', '.join(map(str, steps))}.")
    return CheckpointRef(folder, steps[-1] if which is None else int(which))


def _best(folder: RunFolder, steps: list[int], settings: dict[str, Any]) -> CheckpointRef:
    ranking = Ranking.by_settings(folder.record(), settings)
    saved = set(steps)
    for line in read_metrics(folder):
        ranking.add(line, line["step"] in saved)
    if not (found := ranking.best(steps, 1)):
        fault = f"No checkpoint of {folder} has a value of {ranking.metric}"
        raise RunError(f"{fault}. Name a step: {', '.join(map(str, steps))}.")
    step = found[0]
    lowest = ranking.lowest[1]
    if lowest and lowest != step:
        extreme = "lowest" if ranking.mode == "min" else "highest"
        caveat = f"Step {lowest} had the {extreme} {ranking.metric}, but was not kept; checkpoint.keep_best would have."
        return CheckpointRef(folder, step, f"{caveat} Step {step} is the best of those that are left.")
    return CheckpointRef(folder, step)


def forked_checkpoint(folder: RunFolder) -> CheckpointRef | None:
    """The checkpoint that a run was forked from: the run's hard-linked copy if it has one, or else the original."""
    if not (reference := folder.record().forked_from):
        return None
    return find_checkpoint(f"{folder.location}/{FORK_LINKS}" if folder.has(FORK_LINKS) else reference)
