"""Ends a run whose evaluation has stopped improving."""

import math

from easylaunch.errors import TrainingError
from easylaunch.runs.ranking import usual_mode
from easylaunch.schema.training import EarlyStopping
from easylaunch.training.run import Run


class EarlyStoppingHook:
    def __init__(self, settings: EarlyStopping) -> None:
        self.settings = settings

    def on_eval(self, run: Run) -> None:
        settings, state = self.settings, run.hook_state
        if settings.metric not in run.metrics:
            raise TrainingError(f"Early stopping watches {settings.metric!r}. Use one of {', '.join(run.metrics)}.")
        mode = (usual_mode(settings.metric) or "min") if settings.mode == "auto" else settings.mode
        watched = f"{mode} {settings.metric}"
        if state.get("watched") != watched or state.get("since", 0) != run.evaluation_start:
            state.update(watched=watched, since=run.evaluation_start, best=math.inf, waited=0)
        value = float(run.metrics[settings.metric]) * (1 if mode == "min" else -1)
        if value < state["best"] - settings.min_delta:
            state.update(best=value, waited=0)
        else:
            state["waited"] += 1
        if state["waited"] >= settings.patience:
            run.stop(f"{settings.metric} has not improved in {state['waited']} evaluations")
            state["waited"] = 0  # Reset, in case the finished run is extended later.
