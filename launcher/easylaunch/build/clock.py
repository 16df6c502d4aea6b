"""Measures the wall time spent on each activity, such as compiling, stepping or saving."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Clock:
    """Sums wall time by activity. When timings nest, only the innermost activity is charged."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.switches = 0
        self._current, self._since = "start", time.perf_counter()

    def _switch(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[self._current] += now - self._since
        self._current, self._since = activity, now
        self.switches += 1

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        outer = self._current
        self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def tick(self) -> None:
        """Shows the watchdog that a long activity is making progress."""
        self._switch(self._current)

    def read(self, *activities: str) -> float:
        self.tick()
        return sum(self.seconds[activity] for activity in activities)
