"""What a branch may change of its trunk, and which batches a branch or a rewind skips."""

import shlex
from dataclasses import replace

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint, split_reference
from easylaunch.config.fields import Role
from easylaunch.config.identity import Change
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import with_value
from easylaunch.errors import ConfigError, RunError
from easylaunch.runs.folder import PREPARED, RunFolder
from easylaunch.runs.record import RunRecord
from easylaunch.schema.config import Config

_OPEN_TO_A_BRANCH = ("data.", "train.batch_size", "train.batch_ramp")
_WHERE_IT_STARTS = ("train.branch_from", "train.fork_from")


def can_branch(change: Change) -> bool:
    return change.role is not Role.FIXED or change.key.startswith(_OPEN_TO_A_BRANCH)


def checked_changes(trunk: CheckpointRef, found: list[Change]) -> list[Change]:
    """The settings that a branch changes. Raises an error if one gives the trunk's state another meaning."""
    changes = [change for change in found if change.key not in _WHERE_IT_STARTS]
    if refused := [change for change in changes if not can_branch(change)]:
        lines = [f"A branch of {trunk.folder} cannot change these settings:", *(f"  {one}" for one in refused)]
        start = shlex.quote(f"{trunk.folder}@{trunk.step}")
        raise RunError("\n".join([*lines, f"To start a new run from its weights, use --train.fork_from {start}."]))
    return changes


def check_tokenizer(trunk: CheckpointRef, content: dict[str, str]) -> None:
    key = "data.tokenizer"
    own, of_trunk = content.get(key), trunk.folder.record().content.get(key)
    if own and of_trunk and own != of_trunk:
        raise RunError(f"{key} is not the one that {trunk.folder} was trained with. Leave it out.")


def with_skipped_range(
    resolved: Resolved[Config], folder: RunFolder, rewind_to: str | None, overwrite: bool
) -> Resolved[Config]:
    """Turns a count in train.skip_batches into the range of steps that follows the branch's start, or the rewind."""
    train = resolved.config.train
    if not any(isinstance(one, int) for one in train.skip_batches):
        return resolved
    start = train.branch_from if rewind_to is None else f"{folder.location}@{rewind_to}"
    if not start:
        advice = "Give it with train.branch_from or `resume RUN@STEP`, or name the steps, as in 1201-1250."
        raise ConfigError(f"train.skip_batches has a count, but no step to count from. {advice}")
    # A repeated command must find the same step, although its checkpoint may be gone, or be no longer the best.
    record, which = folder.stored_record() or RunRecord(), split_reference(start)[1] or ""
    if which.isdecimal():
        step = int(which)
    elif rewind_to is None and record.trunk and not overwrite:
        step = record.first_step
    elif rewind_to is not None and record.rewound_to == rewind_to and record.rewound_step is not None:
        step = record.rewound_step
    else:
        step = find_checkpoint(start).step
    ranges = tuple(f"{step + 1}-{step + one}" if isinstance(one, int) else one for one in train.skip_batches)
    return replace(resolved, config=with_value(resolved.config, ("train", "skip_batches"), ranges))


def check_skips_lie_ahead(changes: list[Change], step: int) -> None:
    for change in (one for one in changes if one.key == "train.skip_batches"):
        for steps in set(change.new) - set(change.old):
            if int(steps.split("-")[0]) <= step:
                advice = "Branch or rewind from an earlier checkpoint."
                raise ConfigError(f"train.skip_batches {steps} begins in the {step} steps that are done. {advice}")


def copy_prepared(trunk: RunFolder, folder: RunFolder) -> None:
    """Copies what the trunk computed or kept before its first step, so that the branch does not need the trunk."""
    for name in (f"{PREPARED}/{name}" for name in trunk.names(PREPARED) if not name.startswith(".")):
        if not folder.has(name):
            folder.write(name, trunk.read(name))
