"""The errors that easylaunch raises. Each message says where, what, and what to do."""

import difflib
import os
from collections.abc import Iterable

JOB_VARIABLE = "EASYLAUNCH_JOB"
"""Holds the name of the submitted job that this process belongs to."""
OUTAGE = 69


def outage_status() -> int:
    """After a lost host, a hang or silent storage. A submitted job tells these from faults that would only recur."""
    return OUTAGE if JOB_VARIABLE in os.environ else 1


def first_line(error: BaseException) -> str:
    """Of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence with a space before it, or nothing."""
    return "".join(f" Did you mean {prefix}{near}?" for near in difflib.get_close_matches(word, list(known), 1))


class Error(Exception):
    """Base of them all. The command prints the message, with no traceback, and exits with `exit_status`."""

    exit_status = 1
    debug = False
    """Whether the run's settings ask for a traceback."""
    as_json = False
    """Whether they ask for standard error to be JSON."""
    host = ""
    """The process that it happened in, if there are several."""


class UsageError(Error):
    """Something that the user gave is wrong. Nothing was changed."""

    exit_status = 2


class ConfigError(UsageError):
    """One or more faults in the settings."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class DataError(UsageError):
    """The data or its tokenizer cannot be read, or does not suit the run."""


class RunError(UsageError):
    """The run folder cannot be used: it is another run's, in use, or not writable."""


class NoRun(RunError):
    def __init__(self, folder: object) -> None:
        super().__init__(f"{folder} is not a run, and none was submitted there. `easylaunch status` lists them.")


class _Outage(Error):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_status = outage_status()


class StorageError(_Outage):
    """A bucket or a server has not answered, though it was asked several times."""


class SubmitError(Error):
    """A scheduler, a host or a cloud has refused a request, or has not answered."""


class TrainingError(Error):
    """A run that had started cannot go on. Its finished checkpoints are whole."""


class MeetingError(_Outage, TrainingError):
    """The processes of a job have not come together."""
