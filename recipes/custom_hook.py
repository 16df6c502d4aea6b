"""Your own hook, with state that is saved in each checkpoint."""

from dataclasses import dataclass
from typing import Self

from easylaunch import Config, Context, Run

extends = ["quickstart"]


@dataclass
class SpikeWatch:
    """Counts jumps in the loss, and ends the run after too many."""

    factor: float = 1.5
    """A loss this many times the lowest so far is a spike."""
    limit: int = 3
    """The number of spikes that ends the run."""

    def create(self, context: Context) -> Self:
        return self

    def on_step_end(self, run: Run) -> None:
        if (loss := run.metrics.get("train/loss")) is None:  # It is there on log steps.
            return
        state = run.hook_state
        state["lowest"] = min(state.get("lowest", loss), loss)
        state["spikes"] = state.get("spikes", 0) + (loss > self.factor * state["lowest"])
        run.metrics["train/spikes"] = state["spikes"]
        if state["spikes"] >= self.limit:
            run.stop("the loss keeps spiking")


config = Config(hooks={"spikes": SpikeWatch()})
