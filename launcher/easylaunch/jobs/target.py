"""The interface that `submit`, `status`, `logs` and `cancel` use for each target (a place that runs jobs)."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from easylaunch.errors import OUTAGE, STOPPED, ConfigError, SubmitError, UsageError

if TYPE_CHECKING:
    from easylaunch.jobs.submission import Submission

RESTARTED = (OUTAGE, STOPPED, 129, 134, 135, 137, 138, 139, 143)
"""The exit statuses after which a job restarts. Those from 129 are SIGHUP, ABRT, BUS, KILL, USR1, SEGV and TERM."""


def verdict(statuses: Iterable[int | None]) -> str:
    """An attempt's outcome, from its exit statuses (None for a vanished process). Only `stopped` is restarted."""
    faults = set(statuses) - {0}
    return "finished" if not faults else "stopped" if faults <= {None, *RESTARTED} else "failed"


@dataclass(frozen=True)
class Status:
    status: str
    """queued, running, finished, stopped, failed, cancelled; or unknown, if the scheduler cannot be asked."""
    note: str = ""
    is_ending: bool = False
    """Whether the processes have exited, and the job is still being cleaned up."""

    @property
    def is_live(self) -> bool:
        return self.is_ending or self.status in ("queued", "running", "unknown")


class Target(ABC):
    shares_disk: ClassVar = True
    """Whether the job runs this machine's own easylaunch, from this machine's disk."""
    has_queue: ClassVar = False
    """Whether the scheduler runs the jobs of one `lane` in turn, so that a sweep needs no local starter process."""
    max_parallel = 4
    """How many runs of a sweep the target runs at once, by default."""
    parallel_limit: int | None = None
    """The highest --max-parallel that the target allows, if it has a limit."""
    memory_advice: ClassVar = "A save needs room for the host's share of the state. Use more hosts, or larger ones."
    """What to do when a process is killed for lack of host memory."""

    def __init__(self, settings: Any, submission: "Submission") -> None:
        self.settings, self.submission = settings, submission

    def require(self, *keys: str) -> None:
        """Raises if any of `keys` is unset. Only `submit` checks this, since a packaged config may leave them out."""
        if missing := [f"submit.{key}" for key in keys if not getattr(self.settings, key)]:
            raise ConfigError(f"This submit.type needs {' and '.join(missing)}. Set {'them' if missing[1:] else 'it'}.")

    def check(self, paths: Mapping[str, list[str]]) -> None:  # noqa: B027
        """Refuses a config that cannot work, without contacting the target. `paths` has its local paths, by key."""

    def probe(self, paths: Mapping[str, list[str]]) -> None:
        """Refuses a job that cannot work. It may contact the target, but creates nothing."""
        self.secrets()

    def unset_secrets(self) -> list[str]:
        return [name for name in self.settings.secrets if name not in os.environ]

    def secrets(self) -> dict[str, str]:
        if unset := self.unset_secrets():
            raise UsageError(f"submit.secrets: {', '.join(unset)} is not set here. Export it.")
        return {name: os.environ[name] for name in self.settings.secrets}

    def is_job_only_path(self, path: str) -> bool:
        """Whether the job can see `path` and this machine cannot."""
        return False

    def location_fields(self) -> dict[str, Any]:
        """Where the job is, such as the client's current namespace. state.json keeps this, as defaults may change."""
        return {}

    def announcement(self) -> str | None:
        """A message on what `start` will create that costs money, or None."""
        return None

    @abstractmethod
    def preview(self) -> str:
        """What `start` would send."""

    @abstractmethod
    def start(self) -> str:
        """Starts the job, and returns a message for the user. If it raises, nothing is left running."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def stop(self, force: bool) -> None:
        """Asks a cancelled job to stop. It is called repeatedly, with `force` once the grace period is over."""

    @abstractmethod
    def process_names(self) -> list[str]:
        """The host of each process."""

    def log(self, process: int | None) -> bytes:
        """All that one process has printed. For None, the scheduler's events."""
        return self.submission.log(process)


def is_under(path: str, folders: Iterable[str]) -> str | None:
    return next((folder for folder in folders if f"{path}/".startswith(folder.rstrip("/") + "/")), None)


def refuse_local_paths(paths: Mapping[str, list[str]], folders: Iterable[str], who: str, alternative: str) -> None:
    """Refuses local paths outside `folders`, which are the only ones that the job's hosts can see."""
    unseen = {key: path for key, found in paths.items() for path in found if not is_under(path, folders)}
    if unseen:
        advice = f"Give a gs:// or s3:// one{alternative}."
        raise ConfigError(
            *(f"{key} {path} is on this machine, which {who} cannot see. {advice}" for key, path in unseen.items())
        )


def client(
    command: Sequence[str], stdin: bytes = b"", timeout: float = 300, environment: Mapping[str, str] | None = None
) -> bytes:
    """Runs a client program such as sbatch, kubectl or ssh, with `stdin` as its input. Returns its standard output."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, env=environment, check=False)
    except FileNotFoundError:
        raise SubmitError(f"{command[0]} is not on the PATH. Install it, or work where it is.") from None
    except subprocess.TimeoutExpired:
        raise SubmitError(f"{command[0]} has not answered in {timeout:g} s. Try again.") from None
    if done.returncode:
        output = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")[-2000:]
        raise SubmitError(f"{command[0]} has failed: {output or f'exit status {done.returncode}'}")
    return done.stdout
