"""Keeps a job that cannot fit out of the queue."""

from collections.abc import Callable

from easylaunch.config.code import importable
from easylaunch.config.merge import Resolved
from easylaunch.config.tree import settings
from easylaunch.errors import ConfigError, DataError
from easylaunch.hardware.chips import Hardware
from easylaunch.planning.plan import estimated
from easylaunch.planning.search import Fixed
from easylaunch.planning.showing import refusal
from easylaunch.reporting.figures import size
from easylaunch.schema.config import Config

_NO_EFFECT_ON_MEMORY = ("run_dir", "seed", "scheduler", "optimizer.lr", "optimizer.weight_decay")


def check_fit(runs: list[Resolved[Config]], hardware: Hardware, say: Callable[[str], None]) -> None:
    """Raises if a run cannot fit on `hardware` with its own mesh. Runs that need the same memory are checked once."""
    for resolved in {_memory_key(one.config): one for one in runs}.values():
        try:
            with importable(resolved):
                plan = estimated(resolved.config, hardware, Fixed.by(resolved.config))
                fault = None if plan.fits else refusal(plan)
        except (DataError, ImportError, OSError) as error:  # Its data or code may be only on the job's hosts.
            say(f"warning: it is not known whether the run fits: {error}")
            continue
        if plan.is_doubtful:
            say("warning: the run may not fit. `easylaunch plan --compile` settles it.")
            continue
        if fault:
            which = f"{resolved.config.run_dir}: " if len(runs) > 1 else ""
            raise ConfigError(f"{which}{fault}\n--skip-fit-check submits it all the same.")
        say(f"It fits on {hardware}: about {size(plan.peak_bytes)} of {size(plan.hardware.capacity)} on each device.")


def _memory_key(config: Config) -> str:
    """Equal for two configs that differ only in settings with no effect on memory."""
    return repr([one.plain for one in settings(config) if not ".".join(one.key).startswith(_NO_EFFECT_ON_MEMORY)])
