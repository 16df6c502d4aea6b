"""Resolves `auto` for remat and the micro-batch: the estimate ranks the options, and the compiled memory decides."""

from dataclasses import replace
from typing import Any

import jax

from easylaunch.build.compiling import Program
from easylaunch.build.step_inputs import abstract_arguments, abstract_batch, blank_inputs
from easylaunch.context import Context
from easylaunch.distributed.agreement import check_same
from easylaunch.errors import ConfigError, DataError
from easylaunch.hardware.chips import Hardware
from easylaunch.objectives.terms import terms
from easylaunch.optim.updater import Updater
from easylaunch.planning.compiled import peak_bytes
from easylaunch.planning.local_devices import limited, local_hardware
from easylaunch.planning.memory import concurrent_replies, generation_memory
from easylaunch.planning.search import Fixed, Option, search, stepped_down
from easylaunch.planning.strategy import Strategy
from easylaunch.planning.tracing import is_built_in_decoder, workload_of
from easylaunch.planning.workload import Workload
from easylaunch.reporting.figures import size

Choices = dict[str, Any]

_HEADROOM = 0.02
"""The fraction of memory to leave free for the batches in flight, and for fragmentation."""


class MemoryTuner:
    """Checks whether each step that the trainer builds fits in memory, and proposes other settings if needed.

    It builds nothing itself, and only reads the context. Every process makes the same choices, from shared figures.
    """

    def __init__(self, context: Context, row: dict[str, Any]) -> None:
        self._context, self._row = context, row
        self._hardware: Hardware | None = None
        self._options: list[Option] = []
        """The options that are left to try, best first."""
        self._workload: Workload | None = None
        self._is_done = False

    @property
    def concurrent_replies(self) -> int | None:
        """The replies that a replica has the memory to generate at once. None if nothing is known of the memory."""
        if not (self._hardware and self._workload and self._workload.generation):
            return None
        mesh: Any = dict(self._context.mesh.shape)
        strategy = Strategy(**mesh, micro_batch_size=1, remat=None)
        needed = generation_memory(self._workload, self._hardware, strategy)
        if needed and needed.peak > self._hardware.capacity:
            needs = f"Generation needs about {size(needed.peak)} of the {size(self._hardware.capacity)} on each device"
            raise ConfigError(f"{needs}. mesh.tensor spreads its copy of the weights. `easylaunch plan` says more.")
        return concurrent_replies(self._workload, self._hardware, strategy)

    def next_choices(self, updater: Updater, objective: Any, step: Program) -> Choices:
        """The choices to rebuild the step with, or an empty dict to keep this step."""
        if self._is_done:
            return {}
        if self._hardware is None:
            if (hardware := self._shared_hardware()) is None:
                return {}
            self._hardware = hardware
            if self._context.config.hooks and (lack := self._lack_of_batch(objective)):
                self._is_done = True
                return self._by_estimate(updater, objective, hardware, lack)
        self._options = self._options or self._search(updater, objective, self._hardware)
        return self._by_compiler(updater, objective, step, self._hardware.capacity)

    def _shared_hardware(self) -> Hardware | None:
        """The hardware to fit, with the smallest memory capacity of any host. None if memory has no known limit."""
        context = self._context
        limit = context.config.train.memory_limit
        devices = list(context.mesh.devices.flat)
        is_cpu = devices[0].platform == "cpu"
        if is_cpu and not limit:
            return None
        hardware = limited(local_hardware(devices, 0.1 if is_cpu else 100), limit)
        # Processes that compile different programs could wait for each other for ever.
        device_kinds = [device.device_kind for device in context.mesh.local_devices]
        advice = "Give every host the same data, devices and results of `doctor --tune`."
        check_same(context.hosts, {"rows": context.row, "devices": device_kinds, **context.record.choices}, advice)
        capacity = min(context.hosts.all_gather_object("capacity", hardware.capacity))
        return hardware._replace(capacity=capacity) if capacity else None

    def _search(self, updater: Updater, objective: Any, hardware: Hardware) -> list[Option]:
        context = self._context
        workload = self._workload = workload_of(context, updater, objective, self._row, hardware.chip.platform)
        # The cache is fitted afterwards, and is the same for every option.
        options = search(replace(workload, generation=None), hardware, Fixed.by(context.config))
        if workload.decoder is None:  # The estimate is too rough to rule anything out.
            options.sort(key=lambda one: one.seconds.total)
        # The settings that the run has used so far come first, since they keep a resume exact.
        options.sort(key=lambda one: not _choices(one.strategy).items() <= context.inherited.choices.items())
        return options

    def _by_compiler(self, updater: Updater, objective: Any, step: Program, capacity: int) -> Choices:
        context = self._context
        while _choices(strategy := self._options[0].strategy).items() <= context.record.choices.items():
            batch = abstract_batch(objective, context.layout, self._row, context.config.rows_per_step)
            peak = peak_bytes(step, batch, abstract_arguments(updater, objective), capacity)
            peak = max(context.hosts.all_gather_object("peak", peak)) + int(self._options[0].memory.beside)
            needs = f"With {strategy}, the compiled step needs {size(peak)} of the {size(capacity)} on each device."
            self._options = stepped_down(self._options, peak, capacity)
            if peak <= (capacity * (1 - _HEADROOM) if self._options else capacity):
                context.log.info(needs)
                return {}
            if not self._options:
                may_remat = getattr(context.config.model, "remat", None) == "auto"
                is_fully_rematted = context.record.choices.get("remat", "full") == "full"
                if may_remat and not is_fully_rematted and not is_built_in_decoder(context):
                    return {"remat": "full"}  # The search has no estimate for such a model's remat.
                raise ConfigError(f"{needs} `easylaunch plan` says what would fit.")
            context.log.info(f"{needs} Stepping down.")
        return _choices(strategy)

    def _lack_of_batch(self, objective: Any) -> str | None:
        """A message on what the objective lacks in the data's batch, or None.

        A hook may add what is missing, in which case the step's shape is not yet known.
        """
        layout = self._context.layout

        def forward(weights: Any, batch: dict[str, Any]) -> Any:
            batch = blank_inputs(objective, layout, weights, batch)
            return terms(objective, layout.model(weights, batch["rng"][0]), batch)

        try:
            batch = abstract_batch(objective, layout, self._row, self._context.config.rows_per_step)
            with jax.set_mesh(layout.mesh):
                jax.eval_shape(forward, layout.shapes, batch)
        except KeyError as error:
            return f"The data has no {error}."
        except DataError as error:
            return str(error)
        return None

    def _by_estimate(self, updater: Updater, objective: Any, hardware: Hardware, lack: str) -> Choices:
        """Chooses without compiling. Only the built-in decoder can be estimated without tracing the objective."""
        log = self._context.log
        why = f"The step cannot be compiled before a hook has completed the batch. {lack}"
        if not is_built_in_decoder(self._context):
            log.warning(f"Memory is not fitted. {why} If it runs out, set train.micro_batch_size.")
            return {}
        strategy = self._search(updater, objective, hardware)[0].strategy
        log.warning(f"Memory is fitted by the estimate alone, with {strategy}. {why}")
        return _choices(strategy)


def _choices(strategy: Strategy) -> Choices:
    choices: Choices = {"micro_batch_size": strategy.micro_batch_size}
    if strategy.remat:
        choices["remat"] = strategy.remat
    return choices
