"""Passes on a signal or the time limit, to all processes at the same step."""

from easylaunch.parallel.voting import Vote
from easylaunch.training.run import Run
from easylaunch.training.signals import REASONS, Signals


class Stopping:
    def __init__(self, signals: Signals, vote: Vote) -> None:
        self.signals, self.vote = signals, vote

    def on_start(self, run: Run) -> None:
        # Not the time limit: each start makes at least one step, so that a chain of short jobs gets to the end.
        run.interrupted = None if run.finished else self.signalled(at_once=True)

    def on_step_end(self, run: Run) -> None:
        run.interrupted = None if run.finished else self.reason()

    def signalled(self, at_once: bool = False) -> str | None:
        return REASONS[self.vote(REASONS.index(self.signals.received), at_once)]

    def reason(self) -> str | None:
        return REASONS[self.vote(REASONS.index(self.signals.reason()))]
