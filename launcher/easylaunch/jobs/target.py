"""What `submit`, `status`, `logs` and `cancel` ask of a place that runs jobs."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from easylaunch.errors import OUTAGE, ConfigError, SubmitError, UsageError

if TYPE_CHECKING:
    from easylaunch.jobs.submission import Submission

RESTARTED = (OUTAGE, 75, 129, 134, 135, 137, 138, 139, 143)
"""The exit statuses after which a job starts again. From 129: SIGHUP, ABRT, BUS, KILL, USR1, SEGV and TERM."""


def verdict(statuses: Iterable[int | None]) -> str:
    """How an attempt has ended. None stands for a process that has vanished. Only `stopped` is started again."""
    faults = set(statuses) - {0}
    return "finished" if not faults else "stopped" if faults <= {None, *RESTARTED} else "failed"


@dataclass(frozen=True)
class Standing:
    status: str
    """queued, running, finished, stopped, failed, cancelled; or unknown, if the scheduler cannot be asked."""
    note: str = ""
    is_ending: bool = False
    """The processes are gone, but the job is not yet cleared away."""

    @property
    def is_live(self) -> bool:
        return self.is_ending or self.status in ("queued", "running", "unknown")


class Target(ABC):
    shares_disk: ClassVar = True
    """Whether the job runs this machine's own easylaunch, from this machine's disk."""
    has_queue: ClassVar = False
    """Whether it runs the jobs of one `lane` in turn, so that nothing here has to stay and start them."""
    at_once = 4
    """How many runs of a sweep it runs at once, by default."""
    most_at_once: int | None = None
    memory_advice: ClassVar = "A save needs room for the host's share of the state. Use more hosts, or larger ones."
    """What to do when a process is killed for lack of host memory."""

    def __init__(self, settings: Any, submission: "Submission") -> None:
        self.settings, self.submission = settings, submission

    def require(self, *keys: str) -> None:
        """A layer for a kind of hardware may leave these to the next, so only `submit` insists."""
        if missing := [f"submit.{key}" for key in keys if not getattr(self.settings, key)]:
            raise ConfigError(f"This submit.type needs {' and '.join(missing)}. Set {'them' if missing[1:] else 'it'}.")

    def check(self, paths: Mapping[str, list[str]]) -> None:  # noqa: B027
        """Refuses what cannot work, without asking a client. `paths` are the config's local ones, by key."""

    def probe(self, paths: Mapping[str, list[str]]) -> None:
        """Refuses what cannot work, and may ask a client. It creates nothing."""
        self.secrets()

    def unset_secrets(self) -> list[str]:
        return [name for name in self.settings.secrets if name not in os.environ]

    def secrets(self) -> dict[str, str]:
        if unset := self.unset_secrets():
            raise UsageError(f"submit.secrets: {', '.join(unset)} is not set here. Export it.")
        return {name: os.environ[name] for name in self.settings.secrets}

    def is_away(self, path: str) -> bool:
        """Whether the job has this path, and this machine has not."""
        return False

    def place(self) -> dict[str, Any]:
        """The client's defaults that say where the job is. state.json keeps them, since they may change."""
        return {}

    def announcement(self) -> str | None:
        """What `start` will create that costs money."""
        return None

    @abstractmethod
    def preview(self) -> str:
        """What `start` would send."""

    @abstractmethod
    def start(self) -> str:
        """Gives a line for the user. If it raises, nothing is left running."""

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def stop(self, force: bool) -> None:
        """Called again and again once the job is marked as cancelled; with `force` when its grace is over."""

    @abstractmethod
    def process_names(self) -> list[str]:
        """The host of each process."""

    def log(self, process: int | None) -> bytes:
        """All that one process has printed, or with None the scheduler's side."""
        return self.submission.log(process)


def is_under(path: str, folders: Iterable[str]) -> str | None:
    return next((folder for folder in folders if f"{path}/".startswith(folder.rstrip("/") + "/")), None)


def refuse_unseen(paths: Mapping[str, list[str]], folders: Iterable[str], who: str, way_out: str) -> None:
    unseen = {key: path for key, found in paths.items() for path in found if not is_under(path, folders)}
    if unseen:
        advice = f"Give a gs:// or s3:// one{way_out}."
        raise ConfigError(
            *(f"{key} {path} is on this machine, which {who} cannot see. {advice}" for key, path in unseen.items())
        )


def client(
    command: Sequence[str], given: bytes = b"", timeout: float = 300, environment: Mapping[str, str] | None = None
) -> bytes:
    """The output of a scheduler's own program."""
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=timeout, env=environment, check=False)
    except FileNotFoundError:
        raise SubmitError(f"{command[0]} is not on the PATH. Install it, or work where it is.") from None
    except subprocess.TimeoutExpired:
        raise SubmitError(f"{command[0]} has not answered in {timeout:g} s. Try again.") from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")[-2000:]
        raise SubmitError(f"{command[0]} has failed: {said or f'exit status {done.returncode}'}")
    return done.stdout
