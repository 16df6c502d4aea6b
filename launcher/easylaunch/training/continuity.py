"""Decides whether a config may resume the run in a folder: it is the same run, a changed one, or a different one."""

import shlex
from collections.abc import Sequence
from typing import Any

from easylaunch.checkpoint.index import saved_steps
from easylaunch.config.fields import Role
from easylaunch.config.identity import Change, changes
from easylaunch.config.render import toml_value
from easylaunch.errors import RunError
from easylaunch.runs.folder import INPUTS, OUTPUTS, RECORD, RunFolder
from easylaunch.runs.metrics import recent_metrics
from easylaunch.runs.record import RunRecord
from easylaunch.training.branching import can_branch


def stored_record(folder: RunFolder) -> RunRecord | None:
    """The folder's run.json, or None. Raises an error if it has none, but holds files that a run would write."""
    record = folder.stored_record()
    if record is None and (existing := list(filter(folder.has, OUTPUTS + INPUTS))):
        fault = f"{folder} holds {', '.join(existing)} but no {RECORD}, so it is not a run that can go on."
        raise RunError(f"{fault} Move those away, or give another --run-dir.")
    return record


def has_trained(folder: RunFolder, record: RunRecord) -> bool:
    """Whether the run has made any progress that replacing it would lose."""
    return bool(record.step > record.first_step or saved_steps(folder) or recent_metrics(folder).get("step"))


def found_changes(folder: RunFolder, config: Any) -> list[Change]:
    """The differences between the run's saved config and `config`."""
    found = changes(folder.saved_config(), config)
    return [change for change in found if change.key.split(".")[0] not in ("run_dir", "distributed")]


def is_defining(change: Change) -> bool:
    """Whether the change can affect the run's result."""
    return change.role in (Role.FIXED, Role.TUNABLE)


def check_changes(folder: RunFolder, found: list[Change], resuming: bool, verb: str) -> None:
    defining = list(filter(is_defining, found))
    fixed = [change for change in defining if change.role is Role.FIXED]
    run = shlex.quote(str(folder))
    shapes_caveat = ", if their shapes stay" if any(change.key.startswith("model.") for change in fixed) else ""
    is_branchable = all(map(can_branch, fixed))
    if fixed and resuming:
        lines = ["These settings cannot change within a run:", *(f"  {change}" for change in fixed)]
        if is_branchable:
            lines.append(f"To go on with them in a new folder, train with --train.branch_from {run}.")
        else:
            lines.append(f"To start a new run from its weights{shapes_caveat}, train with --train.fork_from {run}.")
        raise RunError("\n".join(lines))
    if defining and not resuming:
        flags = " ".join(_flag(change) for change in defining)
        if folder.record().status == "finished" and "--train." not in flags:
            flags += " --train.steps MORE"
        if not fixed:
            offer = f"  to go on with the change:  easylaunch {verb} {run} {flags}"
        elif is_branchable:
            offer = f"  to go on with the change:  --train.branch_from {run}, with another --run-dir"
        else:
            offer = f"  to start from its weights: --train.fork_from {run}, with another --run-dir{shapes_caveat}"
        lines = [
            f"{folder} holds a run with other settings:",
            *(f"  {change}" for change in defining),
            "Choose:",
            offer,
        ]
        note = f" (`easylaunch {verb} {run}` goes on with it as it is)" if fixed else ""
        lines += [f"  to keep both:              another --run-dir{note}", "  to replace that run:       --overwrite"]
        raise RunError("\n".join(lines))


def _flag(change: Change) -> str:
    values = change.new if isinstance(change.new, list) else [change.new]
    return shlex.join([f"--{change.key}", *(one if isinstance(one, str) else toml_value(one) for one in values)])


def check_content(folder: RunFolder, record: RunRecord, found: dict[str, str], reading_changes: Sequence[str]) -> None:
    """Raises an error if the content hashes in `found` differ from the recorded ones.

    `reading_changes` describes how version 0.1 read these files differently.
    """
    # A resume may change the list of rewards, and so drop a reward model.
    recorded = {key: one for key, one in record.content.items() if key in found or not key.startswith("objective.")}
    if not (changed := [key.split(" (")[0] for key in recorded if found.get(key) != recorded[key]]):
        return
    fault = f"{' and '.join(dict.fromkeys(changed))}: the content is not what {folder} was trained on"
    run = shlex.quote(str(folder))
    is_from_0_1 = record.attempt is None  # Its checkpoints branch only with the same data.
    is_branchable = "data.tokenizer" not in changed and not is_from_0_1
    start = "branch_from {} keeps the progress" if is_branchable else "fork_from {} keeps the weights"
    advice = f"start anew: in another --run-dir (--train.{start.format(run)}), or with --overwrite."
    if reading_changes and is_from_0_1:
        lines = [f"{fault}, since the files are read differently now:", *(f"  {one}" for one in reading_changes[:8])]
        raise RunError("\n".join([*lines, f"List the files that it was trained on in data.path, or {advice}"]))
    raise RunError(f"{fault}. Give the original, or {advice}")
