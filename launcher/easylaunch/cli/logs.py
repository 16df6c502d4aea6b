"""easylaunch logs"""

import sys
import time
from dataclasses import dataclass

from easylaunch.cli.arguments import Positional
from easylaunch.errors import NoRun, UsageError
from easylaunch.runs.folder import LOG, PROCESSES, RunFolder


@dataclass
class Logs:
    """Print what one of a job's processes has printed, over all its restarts."""

    run: Positional[str]
    """The run's folder."""
    follow: bool = False
    """Go on printing until the job has ended."""
    process: str = "0"
    """The number of a process, or the name of a host. "job" gives the scheduler's side: starts, restarts, the end."""

    def __call__(self) -> None:
        from easylaunch.jobs.standing import pause_after, standing_of
        from easylaunch.jobs.submission import Submission

        run, shown = RunFolder(self.run), b""
        job = Submission(run)
        if not job.exists and run.record() is None:
            raise NoRun(run)
        is_the_jobs = job.exists and (job.is_away or (run.record() or {}).get("job", job.name) == job.name)
        process = self._process(job.target.process_names() if is_the_jobs else None)
        own = LOG if process == 0 else f"{PROCESSES}/{process}.log"
        began = time.monotonic()
        while True:
            asked = time.monotonic()
            is_live = self.follow and bool((standing := standing_of(run)) and standing.is_live)
            text = job.target.log(process) if is_the_jobs else b""
            # A scheduler may have dropped its copy.
            if not text and not (is_the_jobs and (is_live or shown or job.is_away)) and run.has(own):
                text = run.read(own)
            # A pod that is replaced takes its log with it, and what is left then starts anew.
            goes_on = text.startswith(shown) or shown.startswith(text)
            sys.stdout.write(text[len(shown) if goes_on else 0 :].decode(errors="replace"))
            sys.stdout.flush()
            if not is_live:
                return
            shown = text or shown
            time.sleep(max(pause_after(asked - began), time.monotonic() - asked))

    def _process(self, names: list[str] | None) -> int | None:
        """`names` is None for a run that was not submitted."""
        if self.process.isdecimal() and (names is None or int(self.process) < len(names)):
            return int(self.process)
        if names is not None and self.process in (*names, "job"):
            return None if self.process == "job" else names.index(self.process)
        known = f", one of {', '.join(dict.fromkeys(names))}, or job" if names else ""
        limit = f" below {len(names)}" if names else ""
        raise UsageError(f"--process {self.process} is not in this job. Give a number{limit}{known}.")
