"""How many rows each step takes from the data. A `step` argument is the number of steps that are done."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_MOST_STEPS = 1 << 62


@dataclass(frozen=True)
class BatchSizes:
    full: int
    ramp: Mapping[int, int] = field(default_factory=dict)
    """Smaller sizes, by the last step that has each."""
    skips: Mapping[int, int] = field(default_factory=dict)
    """How many batches are passed over, by the number of steps done before."""

    @property
    def distinct(self) -> list[int]:
        return sorted({self.full, *self.ramp.values()})

    def at(self, step: int) -> int:
        return next((size for until, size in sorted(self.ramp.items()) if step < until), self.full)

    def rows(self, start: int, stop: int) -> int:
        """The rows that are trained on from step `start` to step `stop`."""
        total = 0
        for until, size in sorted(self.ramp.items()):
            if start < (end := min(until, stop)):
                total += (end - start) * size
                start = end
        return total + (stop - start) * self.full

    def skipped_rows(self, step: int) -> int:
        return self.rows(step, step + self.skips.get(step, 0))

    def consumed(self, start: int, stop: int) -> int:
        """The rows that are trained on or passed over from step `start` until the batch after step `stop` begins."""
        return self.rows(start, stop) + sum(self.skipped_rows(step) for step in self.skips if start <= step <= stop)

    def step_with_rows(self, rows: float, start: int = 0) -> int:
        """The first step at which `rows` rows have been trained on since step `start`."""
        return _first_step(start, rows, self.rows)

    def step_that_exhausts(self, rows: float, start: int = 0) -> int:
        """The first step at which none is left of the `rows` rows that remain at step `start`."""
        return _first_step(start, rows, self.consumed)


def _first_step(start: int, wanted: float, count: Callable[[int, int], int]) -> int:
    return bisect.bisect_left(range(_MOST_STEPS), wanted, start, key=lambda step: count(start, step))
