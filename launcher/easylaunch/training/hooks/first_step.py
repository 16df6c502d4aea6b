"""Notes when the first step has completed. Only then does --overwrite remove the old run."""

from collections.abc import Callable

from easylaunch.training.recording import RunRecorder
from easylaunch.training.run import Run


class FirstStep:
    def __init__(self, recorder: RunRecorder, begin: Callable[[], None] | None) -> None:
        """`begin` sets up the run folder, if that was postponed until after the first step."""
        self.recorder, self.begin = recorder, begin

    def on_step_end(self, run: Run) -> None:
        if not self.recorder.has_stepped:
            run.wait()
            if not run.state.tally.streak:  # A skipped update does not count.
                self.recorder.has_stepped = True
                if self.begin:
                    self.begin()

    def on_end(self, run: Run) -> None:
        if run.finished:  # A hook may finish the run before its first step.
            self.on_step_end(run)
