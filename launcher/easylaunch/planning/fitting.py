"""`auto` for remat and the micro-batch: the estimate proposes, and the compiled step's own memory decides."""

from typing import Any, NamedTuple

from easylaunch.context import Context
from easylaunch.errors import ConfigError, DataError
from easylaunch.optim.updater import Updater
from easylaunch.parallel.chips import Hardware
from easylaunch.planning.compiled import peak_bytes
from easylaunch.planning.present import limited, present_hardware
from easylaunch.planning.search import Fixed, Option, search, stepped_down
from easylaunch.planning.workload import workload_of
from easylaunch.reporting.figures import size
from easylaunch.training import building
from easylaunch.training.clock import Clock
from easylaunch.training.compiling import Compiler, Program


class Fitted(NamedTuple):
    objective: Any
    compiler: Compiler
    updater: Updater
    step: Program


def fitted_step(context: Context, row: dict[str, Any], clock: Clock) -> Fitted:
    """Every process comes to the same choice, from figures that they share."""
    config, devices = context.config, list(context.mesh.devices.flat)
    building.create_layout(context)
    updater, objective = building.create_updater(context), config.objective.create(context)
    compiler = building.create_compiler(context, clock)
    first = Fitted(objective, compiler, updater, building.create_step(context, compiler, objective, updater))
    if devices[0].platform == "cpu" and not config.train.memory_limit:
        return first

    hardware = present_hardware(devices, 0.1 if devices[0].platform == "cpu" else 100)
    limit = limited(hardware, config.train.memory_limit).capacity
    hardware = hardware._replace(capacity=min(context.hosts.share("capacity", limit)))
    try:
        return _confirmed(context, first, row, hardware)
    except (KeyError, DataError):
        if not config.hooks:
            raise
    # A hook may add what the objective lacks, and then the batch is unknown until the first step.
    updater, objective = building.create_updater(context), config.objective.create(context)
    return Fitted(objective, first.compiler, updater, building.create_step(context, first.compiler, objective, updater))


def _confirmed(context: Context, first: Fitted, row: dict[str, Any], hardware: Hardware) -> Fitted:
    config, (objective, compiler, updater, _) = context.config, first
    options = search(workload_of(context, updater, objective, row), hardware, Fixed.by(config))
    options = _in_turn(options, context.earlier_choices)
    while True:
        setting, estimate = options[0].setting, options[0].memory
        context.choices["micro_batch_size"] = setting.micro_batch_size
        if setting.remat and setting.remat != context.choices["remat"]:
            context.choices["remat"] = setting.remat
            building.create_layout(context)
            updater, objective = building.create_updater(context), config.objective.create(context)
        step = building.create_step(context, compiler, objective, updater)
        batch = building.abstract_batch(objective, context.layout, row, config.train.batch_size)
        peak = peak_bytes(step, batch, building.abstract_arguments(updater))
        peak = max(context.hosts.share("peak", peak)) + int(estimate.beside)
        needs = f"needs {size(peak)} of the {size(hardware.capacity)} on each device"
        if peak <= hardware.capacity:
            context.log.info(f"With {setting}, the compiled step {needs}.")
            return Fitted(objective, compiler, updater, step)
        if not (options := stepped_down(options, peak, hardware.capacity)):
            raise ConfigError(f"With {setting}, the step {needs}. `easylaunch plan` says what would fit.")
        context.log.info(f"With {setting}, the compiled step {needs}. Stepping down.")


def _in_turn(options: list[Option], earlier: dict[str, Any]) -> list[Option]:
    """What the run has used so far comes first, since that keeps a resume exact."""
    used = earlier.get("micro_batch_size"), earlier.get("remat")
    return sorted(options, key=lambda one: (one.setting.micro_batch_size, one.setting.remat) != used)
