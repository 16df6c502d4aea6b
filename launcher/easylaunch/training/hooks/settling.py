"""Tells the run folder when the first step has been made, and the new run can no longer be taken back."""

from easylaunch.training.run import Run
from easylaunch.training.visit import Visit


class Settling:
    def __init__(self, visit: Visit) -> None:
        self.visit = visit

    def on_step_end(self, run: Run) -> None:
        if not self.visit.settled:
            run.wait()
            self.visit.settle()
