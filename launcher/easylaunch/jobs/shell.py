"""Builds a job's bash script: a few definitions, then fixed parts from scripts/. Config text goes through `quote`."""

from importlib.resources import files
from shlex import join, quote

from easylaunch.jobs.submission import Submission


def part(name: str) -> str:
    return files("easylaunch.jobs").joinpath("scripts", f"{name}.sh").read_text("utf-8")


def _function(name: str, lines: list[str]) -> str:
    return "\n".join([f"easylaunch_{name}() {{", *(f"  {line}" for line in lines), "}\n"])


def script(submission: Submission, head: list[str], python: list[str], flags: list[str], parts: list[str]) -> str:
    """Assembles a job's script from `head` lines and the files in scripts/ named by `parts`, the last being the body.

    `python` has the commands that set $easylaunch_python, and `flags` the shell words for `easylaunch task`.
    """
    settings = submission.target.settings
    prepare = [f"export {name}={quote(value)}" for name, value in settings.env.items()]
    for position, command in enumerate(settings.setup, 1):
        prepare.append(
            f'eval {quote(command)} || easylaunch_fail "command {position} of submit.setup has exited with $?."'
        )
    train = " \\\n    ".join(['exec "$easylaunch_python" -m easylaunch task "$easylaunch_files"', *flags])
    head = [*head, f"easylaunch_memory_advice={quote(submission.target.memory_advice)}"]
    functions = [_function("prepare", prepare + python), _function("train", [train])]
    return "\n".join(["\n".join(["#!/bin/bash", *head, ""]), *functions, *map(part, ["python", "supervise", *parts])])


def use(python: str) -> str:
    return f"easylaunch_use {quote(python)}"


def install(submission: Submission, extras: tuple[str, ...]) -> str:
    """The command that installs Python and packages, at pinned versions so a recreated host computes the same bits."""
    versions = submission.spec["versions"]
    text = str(submission.config) + submission.run.location
    wanted = {"gcs": "gs://" in text, "s3": "s3://" in text, "wandb": "wandb" in submission.config["log"]}
    wanted["eval"] = bool(submission.config["eval"]["tasks"])
    arguments = [versions["python"].rsplit(".", 1)[0], ",".join([*extras, *filter(wanted.get, wanted)])]
    pins = [f"{name}=={version}" for name, version in versions.items() if name not in ("python", "easylaunch")]
    pins += submission.target.settings.packages
    return f'easylaunch_install "$(dirname "$easylaunch_attempt")" {join(arguments + pins)}'


def distributed_flags(
    submission: Submission, count: int, index: str | None, coordinator: str = '"$easylaunch_coordinator"'
) -> list[str]:
    """The --distributed flags for one of `count` processes.

    `index` and `coordinator` are shell words. With no `index`, the process gets its index and the count from Slurm.
    """
    if count == 1:
        return ["--distributed.num_processes 1"]
    flags = [] if "coordinator" in submission.config["distributed"] else [f"--distributed.coordinator {coordinator}"]
    if index:
        flags += [f"--distributed.num_processes {count}", f"--distributed.process_id {index}"]
    return flags
