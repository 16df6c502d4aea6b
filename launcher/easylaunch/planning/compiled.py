"""Compiles a run's step with XLA, and reads its peak memory and collectives."""

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from easylaunch.build.clock import Clock
from easylaunch.build.compiling import Program
from easylaunch.build.model import build_compiler, build_model
from easylaunch.build.optimizer import build_schedule, build_updater
from easylaunch.build.step import build_step
from easylaunch.build.step_inputs import abstract_arguments, abstract_batch
from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.hardware.topology import arrange
from easylaunch.parallel.settings import AXES
from easylaunch.planning.tracing import widest_row
from easylaunch.reporting.log import Log
from easylaunch.schema.config import Config

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(", re.MULTILINE
)
_ARRAY = re.compile(r"\b[a-z]+(\d+)\w*\[([\d,]+)\]")
_UNITS = {"M": 2**20, "G": 2**30, "T": 2**40}


class Compiled(NamedTuple):
    peak_bytes: int
    collectives: dict[str, dict[str, int]]
    """For each kind of collective: its `count` in the program (once for a loop), and the `largest` array's bytes."""
    involuntary_remats: int
    """The number of places where XLA's partitioner gave up, and gathers a whole array."""
    attention: str | None
    hlo: str
    """The optimized program."""


def peak_bytes(step: Program, batch: dict[str, Any], arguments: Sequence[Any], capacity: int) -> int:
    """Compiles `step` and returns its peak memory, even if that is over `capacity`.

    A TPU's compiler refuses such a step, so the peak is read from its error, which usually states it.
    """
    try:
        step.compile(batch, *arguments)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "vmem" in str(error).split("\n")[0]:
            raise
        used = re.search(r"Used ([\d.]+)([MGT]) of [\d.]+[MGT] hbm", str(error))
        peak = float(used[1]) * _UNITS[used[2]] if used else 1.2 * capacity
        return max(int(peak), capacity + 1)
    return step.planned_bytes()


def compiled_for(config: Config, devices: Sequence[Any], capacity: int) -> Compiled:
    """Compiles the step for `devices`. The only `auto` values left in `config` are those that the hardware decides."""
    context = Context(config, Log("none"))
    context.mesh = jax.sharding.Mesh(arrange(devices, config.mesh.sizes, lambda notice: None), AXES)
    row = widest_row(context)
    context.total_steps = config.train.planned_steps(context.row_length) or 1
    context.layout = build_model(context)
    # cuDNN attention compiles only on a real GPU.
    backends = [context.record.choices.get(key) for key in ("attention", "global_attention")]
    if "cudnn" in backends and devices[0] not in jax.devices():
        return compiled_for(with_value(config, ("model", "attention"), "flash"), devices, capacity)
    context.schedule = build_schedule(context)
    updater = build_updater(context)
    objective = config.objective.create(context)
    step = build_step(context, build_compiler(context, Clock()), objective, updater)
    batch = abstract_batch(objective, context.layout, row, config.rows_per_step)
    with _captured_stderr() as captured:
        peak = peak_bytes(step, batch, abstract_arguments(updater, objective), capacity)
    text = "".join(program.as_text() for program in step.compiled.values())
    remats = captured[0].lower().count("involuntary full rematerialization")
    return Compiled(peak, _collectives(text), remats, backends[0] or backends[1], text)


def _collectives(program: str) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for arrays, kind in _COLLECTIVE.findall(program):
        sizes = (int(bits) // 8 * math.prod(map(int, shape.split(","))) for bits, shape in _ARRAY.findall(arrays))
        seen = found.setdefault(kind, {"count": 0, "largest": 0})
        seen.update(count=seen["count"] + 1, largest=max([seen["largest"], *sizes]))
    return dict(sorted(found.items()))


@contextlib.contextmanager
def _captured_stderr() -> Iterator[list[str]]:
    """Captures file descriptor 2, where XLA writes its warnings. The yielded list gets the text when the block ends."""
    captured: list[str] = []
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield captured
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            captured.append(file.read().decode(errors="replace"))
