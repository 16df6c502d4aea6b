"""The errors that easylaunch raises. Each message says where, what, and what to do."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator

from easylaunch.credentials import redacted

JOB_VARIABLE = "EASYLAUNCH_JOB"
"""The environment variable that holds the name of the submitted job that this process belongs to."""
OUTAGE = 69
STOPPED, INTERRUPTED = 75, 130
"""The exit statuses of a run that can go on: after a signal or its time limit, and after Ctrl-C."""


def outage_status() -> int:
    """The exit status after a lost host, a hang or unresponsive storage.

    In a submitted job it is `OUTAGE`, which distinguishes these failures from errors that a restart would only repeat.
    """
    return OUTAGE if JOB_VARIABLE in os.environ else 1


def first_line(error: BaseException) -> str:
    """The first line of a library's error, redacted and shortened, to quote in one of our messages."""
    return next(iter(redacted(str(error)).strip().splitlines()), type(error).__name__)[:300]


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the closest known word, or an empty string if none is close."""
    near = difflib.get_close_matches(word, list(known), 1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


class Error(Exception):
    """The base of easylaunch's errors.

    The command prints the message, with no traceback, and exits with `exit_status`.
    """

    exit_status = 1
    debug = False
    """Whether the run's settings ask for a traceback."""
    as_json = False
    """Whether the run's settings ask for JSON on standard error."""
    host = ""
    """The name of the process in which the error happened, in a multi-process job."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class UsageError(Error):
    """Something that the user gave is wrong. Nothing was changed."""

    exit_status = 2


class AccessRefused(UsageError):
    """A server or a bucket does not accept the credentials."""


class ConfigError(UsageError):
    """One or more faults in the settings."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = tuple(map(redacted, problems))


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


class RendezvousError(_Outage, TrainingError):
    """The processes of a job could not all connect to each other."""


@contextlib.contextmanager
def naming(key: str) -> Iterator[None]:
    """Prefixes the message of any `UsageError` with the config key that it concerns."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{key}: {error}") from error.__cause__
