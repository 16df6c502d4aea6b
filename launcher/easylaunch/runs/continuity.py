"""Decides whether a config may go on in a folder: the same run, a changed one, or another."""

import shlex
from typing import Any

from easylaunch.config.fields import Role
from easylaunch.config.identity import Change, changes
from easylaunch.config.render import toml_value
from easylaunch.errors import RunError
from easylaunch.runs.checkpoints import saved_steps
from easylaunch.runs.folder import CONFIG, INPUTS, OUTPUTS, RECORD, RunFolder


def previous_record(folder: RunFolder, overwrite: bool) -> dict[str, Any] | None:
    """The record of the run to go on with, or None to start one. Files that are no run's are never replaced."""
    if (record := folder.record()) is None:
        if strangers := [name for name in OUTPUTS + INPUTS if folder.has(name)]:
            fault = f"{folder} holds {', '.join(strangers)} but no {RECORD}, so it is not a run that can go on."
            raise RunError(f"{fault} Move those away, or give another --run-dir.")
        return None
    if not overwrite and not folder.has(CONFIG) and saved_steps(folder):
        raise RunError(f"{folder} has checkpoints but no {CONFIG}. Restore that, or start again with --overwrite.")
    return record if folder.has(CONFIG) and not overwrite else None


def allowed_changes(folder: RunFolder, config: Any, resuming: bool, verb: str) -> list[Change]:
    saved = folder.saved_config()
    found = [change for change in changes(saved, config) if change.key.split(".")[0] not in ("run_dir", "distributed")]
    gone = {name: hook for name, hook in saved.get("hooks", {}).items() if name not in config.hooks}
    found += [Change(f"hooks.{name}.type", hook.get("type"), "none", Role.EXECUTION) for name, hook in gone.items()]
    defining = [change for change in found if change.role in (Role.FIXED, Role.TUNABLE)]
    fixed = [change for change in defining if change.role is Role.FIXED]
    run = shlex.quote(str(folder))
    fitting = ", if their shapes stay" if any(change.key.startswith("model.") for change in fixed) else ""
    if fixed and resuming:
        lines = ["These settings cannot change within a run:", *(f"  {change}" for change in fixed)]
        lines.append(f"To start a new run from its weights{fitting}, train with --train.fork_from {run}.")
        raise RunError("\n".join(lines))
    if defining and not resuming:
        flags = " ".join(_flag(change) for change in defining)
        if (folder.record() or {}).get("status") == "finished" and "--train." not in flags:
            flags += " --train.steps MORE"
        offer = (
            f"  to start from its weights: --train.fork_from {run}, with another --run-dir{fitting}"
            if fixed
            else f"  to go on with the change:  easylaunch {verb} {run} {flags}"
        )
        lines = [
            f"{folder} holds a run with other settings:",
            *(f"  {change}" for change in defining),
            "Choose:",
            offer,
        ]
        note = f" (`easylaunch {verb} {run}` goes on with it as it is)" if fixed else ""
        lines += [f"  to keep both:              another --run-dir{note}", "  to replace that run:       --overwrite"]
        raise RunError("\n".join(lines))
    return found


def _flag(change: Change) -> str:
    values = change.new if isinstance(change.new, list) else [change.new]
    return shlex.join([f"--{change.key}", *(one if isinstance(one, str) else toml_value(one) for one in values)])


def check_content(folder: RunFolder, recorded: dict[str, str], found: dict[str, str]) -> None:
    if changed := [key for key in recorded if found.get(key) != recorded[key]]:
        run = shlex.quote(str(folder))
        raise RunError(
            f"{' and '.join(changed)}: the content is not what {folder} was trained on. Give the original, "
            f"or start anew: in another --run-dir (--train.fork_from {run} keeps the weights), or with --overwrite."
        )
