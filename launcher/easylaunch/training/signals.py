"""Turns signals and the time limit into a request to stop, which the loop honours between steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from easylaunch.errors import INTERRUPTED, STOPPED

CTRL_C = "Ctrl-C"
REASONS = (None, "train.time_limit", "SIGUSR1", "SIGHUP", "SIGTERM", CTRL_C)
"""The reasons to stop. If processes have different reasons, the one latest in this tuple wins."""


class Interrupted(BaseException):
    """Raised for a signal that arrives before training. It is a BaseException, so `except Exception` misses it."""

    def __init__(self, by: str) -> None:
        super().__init__(f"Stopped by {by} before training began.")
        self.by = by
        self.exit_status = INTERRUPTED if by == CTRL_C else STOPPED


class Signals:
    def __init__(self, time_limit: float | None, started: float) -> None:
        self.received: str | None = None
        self._deadline = started + time_limit if time_limit else float("inf")
        self._raising = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
                handler = signal.getsignal(signum)
                is_nohup = signum == signal.SIGHUP and handler == signal.SIG_IGN
                if handler is not None and not is_nohup:  # A handler installed outside Python could not be restored.
                    self._previous[signum] = signal.signal(signum, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler)

    def _handle(self, signum: int, frame: object) -> None:
        if signum == signal.SIGINT and self.received == CTRL_C:
            raise KeyboardInterrupt
        self.received = CTRL_C if signum == signal.SIGINT else self.received or signal.Signals(signum).name
        if self._raising:
            self._raising = False
            raise Interrupted(self.received)

    def reason(self) -> str | None:
        return self.received or ("train.time_limit" if time.monotonic() >= self._deadline else None)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """Within the block, a signal raises `Interrupted` at once. Use it for long work that has nothing to save."""
        if self.received:
            raise Interrupted(self.received)
        self._raising = True
        try:
            yield
        finally:
            self._raising = False
