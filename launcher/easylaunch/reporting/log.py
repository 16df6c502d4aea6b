"""Messages for the user: to standard error, and to train.log once there is a run folder."""

import contextlib
import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

from easylaunch.errors import Error

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 10


class Log:
    """`progress` is the setting `log.progress`. While it is open, the libraries' warnings come through it too."""

    def __init__(self, progress: str = "auto", debug: bool = False) -> None:
        self.mode = ("bar" if sys.stderr.isatty() else "plain") if progress == "auto" else progress
        self._debug = debug
        self.is_quiet = False
        """Whether only errors go to standard error, as in every process of a job but the first."""
        self.advances = 0
        """Counts the progress of tasks, which shows that a long one has not hung."""
        self._file: IO[str] | None = None
        self._unwritten: list[str] = []
        self._storing = threading.RLock()
        self._libraries = _Forward(self)

    def __enter__(self) -> Self:
        # Without a handler at the root, Orbax's logging would install one for good.
        logging.root.addHandler(self._libraries)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            error.debug, error.as_json = self._debug, self.mode == "json"
        logging.root.removeHandler(self._libraries)
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file = None

    def debug(self, message: str) -> None:
        if self._debug:
            self._say("debug", message)

    def info(self, message: str) -> None:
        self._say("info", message)

    def warning(self, message: str) -> None:
        self._say("warning", message)

    def error(self, message: str) -> None:
        self._say("error", message)

    def record(self, message: str, level: str = "INFO") -> None:
        """To train.log alone."""
        self._store(f"{datetime.now():%Y-%m-%d %H:%M:%S} {level:<7} {message}\n")

    def also_to(self, path: Path) -> None:
        """Appends to `path` what has been logged so far, and all that follows."""
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace")
        self._store("")

    def write(self, line: str, style: str | None = None) -> None:
        """To standard error alone. A reader that has gone away does not end the run."""
        with contextlib.suppress(OSError):
            if self.mode == "bar":
                self.bars.console.print(line, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)
            else:
                print(line, file=sys.stderr, flush=True)

    def _say(self, level: str, text: str) -> None:
        self.record(text, level.upper())
        if self.is_quiet and level != "error" and not self._debug:
            return
        if self.mode == "json":
            self.write(json.dumps({"time": datetime.now().astimezone().isoformat(), "level": level, "message": text}))
        else:
            self.write(
                text if level == "info" else f"{level}: {text}", {"warning": "yellow", "debug": "dim"}.get(level)
            )

    def _store(self, message: str) -> None:
        with self._storing:
            self._unwritten.append(message)
            if file := self._file:
                try:
                    file.write("".join(self._unwritten))
                    file.flush()
                    self._unwritten.clear()
                except OSError as error:
                    self._file = None
                    self.write(f"warning: {file.name} cannot be written ({error.strerror}). Training goes on.")

    @cached_property
    def bars(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=False)),
        )
        console = Console(stderr=True, force_terminal=True)
        return Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
        )

    @contextlib.contextmanager
    def bar(self, name: str, total: float) -> Iterator[Callable[[float, str], None]]:
        """Gives a function that takes the amount done and a note. Only the mode `bar` shows anything."""
        if self.mode != "bar" or self.is_quiet:
            yield lambda done, note: None
            return
        task = self.bars.add_task(name, total=total, note="")
        self.bars.start()
        try:
            yield lambda done, note: self.bars.update(task, completed=done, note=note)
        finally:
            self.bars.remove_task(task)
            if not self.bars.tasks:
                self.bars.stop()

    @contextlib.contextmanager
    def task(self, name: str, total: float) -> Iterator[Callable[[float], None]]:
        """Shows the progress of a long job, as a bar or now and then a line. Gives a function that advances it."""
        done, said = 0.0, time.monotonic()

        def advance(amount: float) -> None:
            nonlocal done, said
            done, self.advances = done + amount, self.advances + 1
            share = f"{min(done / max(total, 1), 1):.0%}"
            show(done, share)
            if self.mode in ("plain", "json") and time.monotonic() - said > _QUIET_SECONDS:
                said = time.monotonic()
                self.info(f"{name}: {share}")

        with self.bar(name, total) as show:
            yield advance


class _Forward(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self.log = log

    def emit(self, record: logging.LogRecord) -> None:
        # Orbax's own failures reach the user as errors. A program with handlers of its own has shown the rest.
        quiet = record.name in ("absl", "asyncio") or len(logging.root.handlers) > 1
        (self.log.debug if quiet else self.log.warning)(f"{record.name}: {record.getMessage()}")
