"""Evaluates every so many steps, and at the end."""

from collections.abc import Callable

from easylaunch.training.evaluation import Evaluator
from easylaunch.training.hooks.stopping import Stopping
from easylaunch.training.run import Run


class PeriodicEvaluation:
    """Runs the evaluations. A stop request interrupts an evaluation, which is then redone when the run resumes."""

    def __init__(self, evaluator: Evaluator, every: int | None, stopping: Stopping) -> None:
        self.evaluator, self.every, self.stopping = evaluator, every, stopping

    def on_start(self, run: Run) -> None:
        if run.hook_state.get("owed") or run.finished:
            self._evaluate(run, self.stopping.signalled)

    def on_step_end(self, run: Run) -> None:
        if run.finished or (self.every and run.step % self.every == 0):
            self._evaluate(run, self.stopping.reason)

    def _evaluate(self, run: Run, stop_reason: Callable[[], str | None]) -> None:
        if run.hook_state.get("done") == run.step:
            return
        run.wait()
        run.hook_state["owed"] = True  # Stays set if the evaluation is interrupted, so that a resume redoes it.
        run.at_rest = True
        with run.clock.timing("eval"):
            metrics = self.evaluator(run.state.eval_weights, run.context.log, run.step, stop_reason)
        if metrics is None:
            run.interrupted = stop_reason()
        else:
            run.metrics.update({f"eval/{name}": value for name, value in metrics.items()})
            run.emit("on_eval")
            run.hook_state.update(owed=False, done=run.step)
        run.at_rest = False
