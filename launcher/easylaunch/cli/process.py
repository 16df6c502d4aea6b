"""The command's entry point. Settings of the whole process are made here, and never by the library."""

import io
import os
import sys
from typing import Any

from easylaunch.cli.main import main
from easylaunch.diagnosis.machine import attached
from easylaunch.parallel.flags import environment_for


def _unraisable(event: Any) -> None:
    # After a failed save or restore, TensorStore's other writes each complain that Orbax no longer waits for them.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def run() -> int:
    sys.unraisablehook = _unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are TOML, JSON and paths, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    os.environ.update(environment_for(attached(), os.environ))
    return main()
