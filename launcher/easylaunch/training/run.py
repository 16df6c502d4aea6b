"""A run in progress: the one argument that hooks are given."""

import collections
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easylaunch.build.clock import Clock
from easylaunch.build.state import State
from easylaunch.context import Context
from easylaunch.errors import ConfigError, TrainingError
from easylaunch.models import reports

if TYPE_CHECKING:
    from easylaunch.build.step import Outcome

EVENTS = ("on_start", "on_step_start", "on_step_end", "on_eval", "on_end")
RUN_AHEAD = 2
"""How many steps may be in flight at once.

A few hide the host's work; more would delay a stop, and can deadlock CPU devices.
"""
_MAX_SKIPPED = 3


def check_hook(name: str, hook: Any) -> None:
    events = [event for event in dir(hook) if event.startswith("on_") and callable(getattr(hook, event))]
    if not events or not set(events) <= set(EVENTS):
        fault = f"has no event {min(set(events) - set(EVENTS))}" if events else "handles no event"
        raise ConfigError(f"hooks.{name} {fault}. Its create must give an object with some of {', '.join(EVENTS)}.")


def edit_batches(hooks: Iterable[Any]) -> bool:
    """Whether any of the hooks may change a batch."""
    return any(hasattr(hook, "on_step_start") for hook in hooks)


class Run:
    def __init__(self, context: Context, state: State, hooks: dict[str, Any], folder: Path, clock: Clock) -> None:
        self.context = context
        self.folder = folder
        self.clock = clock
        self.hooks = hooks
        self.state = state
        """The training state. A hook may replace it: `run.state = run.state.replace(weights=...)`."""
        self.batch: dict[str, Any] = {}
        """The current batch, as NumPy arrays.

        `on_step_start` may change it. It is the global batch if any configured hook has `on_step_start`, and otherwise
        only this host's rows.
        """
        self.metrics: dict[str, Any] = {}
        """The metrics that will be logged for this step. Hooks may add numbers."""
        self.rate = 0.0
        """The learning rate of this step."""
        self.stopped_early = False
        self.evaluation_start = 0
        """The step from which the current evaluation set has been in use."""
        self.counted_step = state.step
        """The last step whose outcome has been waited for."""
        self.interrupted: str | None = None
        """The signal or limit that ends this process before the run is finished."""
        self.at_rest = False
        """Whether every hook has seen the end of this step, and none the start of the next."""
        self.outcome: Outcome | None = None
        """The outcome of the last step that has been waited for."""
        self.in_flight: collections.deque[tuple[int, Outcome]] = collections.deque()
        self._hook = ""

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.state.step

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.step >= self.context.total_steps

    @property
    def ending(self) -> bool:
        return self.finished or self.interrupted is not None

    @property
    def is_log_step(self) -> bool:
        """Whether this step logs the training metrics. The loop has then waited for it, so reading arrays is cheap."""
        return self.finished or self.step % self.context.config.log.every == 0

    @property
    def hook_state(self) -> dict[str, Any]:
        """The calling hook's state, saved in checkpoints: numbers, text, arrays, and containers of them."""
        return self.state.hooks.setdefault(self._hook, {})

    def stop(self, reason: str = "") -> None:
        """Finishes the run after this step, with a last evaluation and checkpoint."""
        if not self.finished:
            self.context.log.info(
                f"hooks.{self._hook} ends the run at step {self.step}{': ' if reason else ''}{reason}."
            )
            self.stopped_early = True

    def model(self) -> Any:
        """The module with the current weights, in evaluation mode. It is valid until the next step."""
        return self.context.layout.model({**self.state.frozen, **self.state.weights})

    def emit(self, event: str) -> None:
        outer = self._hook
        with self.clock.timing("hooks"):
            for name, hook in self.hooks.items():
                if handle := getattr(hook, event, None):
                    self._hook = name
                    handle(self)
        self._hook = outer

    def wait(self, keep: int = 0) -> None:
        """Waits for all but the last `keep` steps in flight, and accumulates their metrics."""
        import jax

        while len(self.in_flight) > keep:
            step, outcome = self.in_flight.popleft()
            with self.clock.timing("step"):
                self.outcome = jax.device_get(outcome)
            self._accumulate(step, self.outcome)
            self.counted_step = step

    def _accumulate(self, step: int, outcome: "Outcome") -> None:
        tally = self.state.tally
        means, totals = (
            {name: value.item() for name, value in part.items()} for part in (outcome.means, outcome.totals)
        )
        advice = "Any checkpoints are from before that. Lower optimizer.lr, or look at the data."
        if not math.isfinite(means["weight_norm"]):
            raise TrainingError(f"Step {step} left weights that are not finite. {advice}")
        if outcome.applied:
            tally.add(means | reports.metrics(outcome.reports), totals)
            self._watch_loss(step, means["loss"], totals)
            return
        if step == self.counted_step and tally.streak:  # Another update of the same step was skipped just before.
            return
        tally.skip()
        found = f"loss {means['loss']:.4g}, gradient norm {means['grad_norm']:.4g}"
        self.context.log.warning(f"The update of step {step} is not finite ({found}), and is skipped.")
        all_skipped = tally.skipped == step == self.context.total_steps
        if tally.streak >= _MAX_SKIPPED or self.context.config.debug or all_skipped:
            raise TrainingError(f"No update has been finite from step {step - tally.streak + 1} on. {advice}")

    def _watch_loss(self, step: int, loss: float, totals: dict[str, float]) -> None:
        monitor, log = self.state.loss_monitor, self.context.log
        if totals.get("tokens") == 0:  # A batch whose loss mask is empty has no loss.
            return
        earlier_jump = monitor.jump_step
        monitor.add(step, loss)
        if monitor.jump_step and not earlier_jump:
            jump = f"The loss has jumped from about {monitor.level:.4g} to {loss:.4g} at step {monitor.jump_step}."
            log.warning(f"{jump} Until it comes back, the last checkpoint from before that is kept.")
        elif earlier_jump and not monitor.jump_step:
            log.info(f"The loss has come back from its jump at step {earlier_jump}.")
