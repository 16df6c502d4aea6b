"""Plans a run: chooses the mesh, remat and micro-batch for a config on given hardware."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax

from easylaunch.build.planned_length import with_planned_length
from easylaunch.config.merge import Resolved
from easylaunch.hardware.chips import Hardware
from easylaunch.hardware.usage import peak_flops
from easylaunch.parallel.settings import AXES
from easylaunch.planning.aot_devices import aot_devices
from easylaunch.planning.compiled import Compiled, compiled_for
from easylaunch.planning.local_devices import limited, local_hardware
from easylaunch.planning.memory import Memory, concurrent_replies, generation_memory, update_memory
from easylaunch.planning.remedies import remedies
from easylaunch.planning.search import Fixed, Option, search, stepped_down
from easylaunch.planning.speed import RANGE
from easylaunch.planning.tracing import trace_workload
from easylaunch.planning.workload import Workload
from easylaunch.schema.config import Config

_MOST_COMPILES = 4


@dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    work: Workload
    fixed: Fixed
    options: list[Option]
    """The candidate settings, best first. The first is the plan's choice."""
    compiled: Compiled | None = None
    rejected: list[tuple[Option, int]] = field(default_factory=list)
    """Earlier choices that did not fit when compiled, each with its peak memory."""

    @property
    def choice(self) -> Option:
        return self.options[0]

    @property
    def peak_bytes(self) -> int:
        estimate = self.choice.memory
        if not self.compiled:
            return estimate.peak
        return max(self.compiled.peak_bytes + int(estimate.beside), self.generation.peak if self.generation else 0)

    @property
    def update(self) -> Memory:
        return update_memory(self.work, self.hardware, self.choice.strategy)

    @property
    def generation(self) -> Memory | None:
        return generation_memory(self.work, self.hardware, self.choice.strategy)

    @property
    def concurrent_replies(self) -> int:
        return concurrent_replies(self.work, self.hardware, self.choice.strategy)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.capacity if self.compiled else self.choice.fits

    @property
    def is_doubtful(self) -> bool:
        """Whether the run may fit although the estimate says that it does not."""
        return not self.compiled and not self.fits and (self.peak_bytes <= self.hardware.capacity or self._is_guess)

    @property
    def _is_guess(self) -> bool:
        return self.work.decoder is None and self.peak_bytes - self.choice.memory.activations <= self.hardware.capacity

    @property
    def runners_up(self) -> list[Option]:
        return [one for one in self.options[1:4] if one.fits]

    @cached_property
    def remedies(self) -> list[str]:
        return [] if self.fits else list(remedies(self.config, self.work, self.hardware, self.fixed))

    def step_seconds(self, option: Option) -> list[float]:
        return [option.seconds.total * factor for factor in RANGE]

    @property
    def steps(self) -> int | None:
        return self.config.train.planned_steps(self.work.length)

    @property
    def device_hours(self) -> list[float] | None:
        """The low and high estimates of the run's accelerator hours. None if the data decides the run's length."""
        if not (steps := self.steps):
            return None
        steps = round(self.config.train.batch_sizes.rows(0, steps) / self.config.train.batch_size)  # At full size.
        return [one * steps * self.hardware.devices / 3600 for one in self.step_seconds(self.choice)]

    def as_json(self) -> dict[str, Any]:
        def about(option: Option) -> dict[str, Any]:
            seconds = self.step_seconds(option)
            return {"settings": option.strategy.layer(), "peak_bytes": option.memory.peak, "step_seconds": seconds}

        return {
            "target": str(self.hardware),
            "devices": self.hardware.devices,
            "parameters": self.work.parameters,
            "fits": self.fits,
            **about(self.choice),
            "peak_bytes": self.peak_bytes,
            "capacity_bytes": self.hardware.capacity,
            "estimate": {name: round(size) for name, size in self.choice.memory._asdict().items()},
            "phases": {"update": self.update.peak} | ({"generation": self.generation.peak} if self.generation else {}),
            "device_hours": self.device_hours,
            "runners_up": list(map(about, self.runners_up)),
            "remedies": self.remedies,
            "compiled": self.compiled and {key: one for key, one in self.compiled._asdict().items() if key != "hlo"},
        }


def estimated(config: Config, hardware: Hardware | None, fixed: Fixed) -> Plan:
    """Makes a plan from the estimates, without compiling. If `hardware` is None, the plan is for this machine."""
    config = with_planned_length(config)
    hardware = hardware or local_hardware(jax.devices(), peak_flops() / jax.device_count() / 1e12)
    hardware = limited(hardware, config.train.memory_limit)
    work = trace_workload(config, hardware.chip)
    return Plan(config, hardware, work, fixed, search(work, hardware, fixed))


def set_by_user(resolved: Resolved[Config]) -> Fixed:
    return Fixed.by(resolved.config, tuple(axis for axis in AXES if ("mesh", axis) in resolved.history))


def confirmed(plan: Plan, is_here: bool) -> Plan:
    """Checks the plan's choice by compiling it. If it does not fit, a smaller option is tried."""
    devices = jax.devices() if is_here else aot_devices(plan.hardware)
    while True:
        config = plan.choice.strategy.applied(plan.config)
        plan = replace(plan, compiled=compiled_for(config, devices, plan.hardware.capacity))
        smaller = stepped_down(plan.options, plan.peak_bytes, plan.hardware.capacity)
        if plan.fits or not smaller or len(plan.rejected) + 1 == _MOST_COMPILES:
            return plan
        plan = replace(plan, options=smaller, rejected=[*plan.rejected, (plan.choice, plan.peak_bytes)])
