"""Passes on a signal or the time limit."""

from easylaunch.training.run import Run
from easylaunch.training.signals import Signals


class Stopping:
    def __init__(self, signals: Signals) -> None:
        self.signals = signals

    def on_start(self, run: Run) -> None:
        # Not the time limit: each start makes at least one step, so that a chain of short jobs gets to the end.
        run.interrupted = None if run.finished else self.signals.received

    def on_step_end(self, run: Run) -> None:
        run.interrupted = None if run.finished else self.signals.reason()
