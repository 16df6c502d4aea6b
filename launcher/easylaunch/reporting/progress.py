"""Shows a run's progress on standard error: as a bar, as plain lines or as JSON."""

import contextlib
import json

from easylaunch.reporting import figures
from easylaunch.reporting.log import Log
from easylaunch.runs.metrics import Line, strict

_SHOWN = {
    "train/reward": "reward {:.4f}".format,
    "train/reply_length": "length {:.1f}".format,
    "train/loss": "loss {:.4f}".format,
    "train/lr": lambda lr: f"lr {figures.learning_rate(lr)}",
    "train/grad_norm": "grad {:.3g}".format,
    "perf/tokens_per_s": lambda speed: f"{figures.count(speed)} tokens/s",
    "perf/mfu": "MFU {:.1%}".format,
}
_IN_BAR = ("train/reward", "train/loss", "perf/tokens_per_s", "perf/mfu")


class Progress:
    def __init__(self, log: Log, step: int, total_steps: int) -> None:
        self.log, self.total = log, total_steps
        self._stack = contextlib.ExitStack()
        self._show = self._stack.enter_context(log.bar("Training", total_steps))
        self._figures: list[str] = []
        self._step_seconds: float | None = None
        self._show(step, "compiling")

    def _time_left(self, step: int) -> list[str]:
        if self._step_seconds is None or step >= self.total:
            return []
        return [f"{figures.duration((self.total - step) * self._step_seconds)} left"]

    def advance(self, step: int) -> None:
        if self.log.mode == "bar":
            self._show(step, "  ".join([f"{step}/{self.total}", *self._figures, *self._time_left(step)]))

    def write(self, line: Line) -> None:
        step = line["step"]
        if seconds := line.get("perf/step_s"):
            self._step_seconds = 0.7 * (self._step_seconds or seconds) + 0.3 * seconds
        if self.log.mode == "json" and not self.log.is_quiet:
            self.log.write(json.dumps(strict({**line, "total_steps": self.total})))
        start = f"step {step:>{len(str(self.total))}}/{self.total}"
        if shown := {key: show(line[key]) for key, show in _SHOWN.items() if key in line}:
            self._figures = [shown[key] for key in _IN_BAR if key in shown]
            self._emit("  ".join([start, *shown.values(), *self._time_left(step)]), ("plain",))
        main = "eval/reward" if "eval/reward" in line else "eval/loss"
        if held_out := [
            f"{key} {line[key]:.4f}" for key in (main, "eval/accuracy", "eval/reward_accuracy") if key in line
        ]:
            self._emit("  ".join([start, *held_out]), ("plain", "bar"))

    def _emit(self, text: str, modes: tuple[str, ...]) -> None:
        self.log.record(text)
        if self.log.mode in modes and not self.log.is_quiet:
            self.log.write(text)

    def close(self, status: str) -> None:
        self._stack.close()
