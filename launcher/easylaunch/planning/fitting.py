"""`auto` for remat and the micro-batch: the estimate proposes, and the compiled step's own memory decides."""

from typing import Any, NamedTuple

from easylaunch.context import Context
from easylaunch.errors import ConfigError, DataError
from easylaunch.optim.updater import Updater
from easylaunch.parallel.agreement import check_same
from easylaunch.parallel.chips import Hardware
from easylaunch.planning.compiled import peak_bytes
from easylaunch.planning.present import limited, present_hardware
from easylaunch.planning.search import Fixed, search, stepped_down
from easylaunch.planning.setting import Setting
from easylaunch.planning.workload import workload_of
from easylaunch.reporting.figures import size
from easylaunch.training import building
from easylaunch.training.clock import Clock
from easylaunch.training.compiling import Compiler, Program

_HEADROOM = 0.02
"""For the batches in flight, and the allocator's holes."""


class Fitted(NamedTuple):
    objective: Any
    compiler: Compiler
    updater: Updater
    step: Program


def fitted_step(context: Context, row: dict[str, Any], clock: Clock) -> Fitted:
    """Every process comes to the same choice, from figures that they share."""
    config, devices = context.config, list(context.mesh.devices.flat)
    fitted = _built(context, building.create_compiler(context, clock), first=True)
    if devices[0].platform == "cpu" and not config.train.memory_limit:
        return fitted
    hardware = limited(
        present_hardware(devices, 0.1 if devices[0].platform == "cpu" else 100), config.train.memory_limit
    )
    # Processes that compile different programs could wait for each other for ever.
    facts = {"rows": context.row, "devices": [one.device_kind for one in context.mesh.local_devices], **context.choices}
    check_same(context.hosts, facts, "Give every host the same data, devices and results of `doctor --tune`.")
    if not (capacity := min(context.hosts.share("capacity", hardware.capacity))):
        return fitted
    try:
        return _confirmed(context, fitted, row, hardware._replace(capacity=capacity))
    except (KeyError, DataError):
        if not config.hooks:
            raise
    # A hook may add what the objective lacks, and then the batch is unknown until the first step.
    return _built(context, fitted.compiler)


def _built(context: Context, compiler: Compiler, first: bool = False) -> Fitted:
    """With the choices that the context has."""
    building.create_layout(context)
    updater = building.create_updater(context, None if first else context.schedule)
    objective = context.config.objective.create(context)
    return Fitted(objective, compiler, updater, building.create_step(context, compiler, objective, updater))


def _confirmed(context: Context, fitted: Fitted, row: dict[str, Any], hardware: Hardware) -> Fitted:
    config, work = context.config, workload_of(context, fitted.updater, fitted.objective, row)
    options, earlier = search(work, hardware, Fixed.by(config)), context.earlier_choices
    if work.decoder is None:  # The estimate is too rough to rule anything out.
        options.sort(key=lambda one: one.seconds.total)
    # What the run has used so far comes first, since that keeps a resume exact.
    options.sort(key=lambda one: not _choices(one.setting).items() <= earlier.items())
    while True:
        setting, beside = options[0].setting, int(options[0].memory.beside)
        if not _choices(setting).items() <= context.choices.items():
            context.choices.update(_choices(setting))
            fitted = _built(context, fitted.compiler)
        batch = building.abstract_batch(fitted.objective, context.layout, row, config.train.batch_size)
        peak = peak_bytes(fitted.step, batch, building.abstract_arguments(fitted.updater), hardware.capacity)
        peak = max(context.hosts.share("peak", peak)) + beside
        needs = f"With {setting}, the compiled step needs {size(peak)} of the {size(hardware.capacity)} on each device."
        options = stepped_down(options, peak, hardware.capacity)
        if peak <= hardware.capacity * (1 - _HEADROOM * bool(options)):
            context.log.info(needs)
            return fitted
        if (
            not options
            and context.choices.get("remat", "full") != "full"
            and work.decoder is None
            and getattr(config.model, "remat", None) == "auto"
        ):
            context.choices["remat"] = "full"
            return _confirmed(context, _built(context, fitted.compiler), row, hardware)
        if not options:
            raise ConfigError(f"{needs} `easylaunch plan` says what would fit.")
        context.log.info(f"{needs} Stepping down.")


def _choices(setting: Setting) -> dict[str, Any]:
    return {"micro_batch_size": setting.micro_batch_size} | ({"remat": setting.remat} if setting.remat else {})
