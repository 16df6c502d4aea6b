"""The command's entry point. Settings of the whole process are made here, and never by the library."""

import sys
from typing import Any

from easylaunch.cli.main import main


def _unraisable(event: Any) -> None:
    # After a failed save or restore, TensorStore's other writes each complain that Orbax no longer waits for them.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def run() -> int:
    sys.unraisablehook = _unraisable
    return main()
