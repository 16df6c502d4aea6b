"""A hook that makes a run print a line as soon as its first step is done."""

from dataclasses import dataclass
from typing import Self

from easylaunch import Context, Run


@dataclass
class FirstStep:
    def create(self, context: Context) -> Self:
        return self

    def on_step_end(self, run: Run) -> None:
        if run.step == 1:
            run.metrics["first_step"] = 1
