"""Searches every mesh, remat policy and micro-batch size that the config leaves open."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from easylaunch.errors import ConfigError
from easylaunch.hardware.chips import Hardware
from easylaunch.parallel.settings import AXES, in_use
from easylaunch.planning.memory import Memory, memory
from easylaunch.planning.speed import Seconds, step_seconds
from easylaunch.planning.strategy import Strategy
from easylaunch.planning.workload import Workload
from easylaunch.schema.config import Config

_REMATS = "none", "selective", "full"


@dataclass(frozen=True)
class Fixed:
    """What the search must leave as it is."""

    mesh: dict[str, int] = field(default_factory=dict)
    """The sizes of the fixed mesh axes. An axis of -1 takes the devices that the others leave."""
    remat: str = "auto"
    micro_batch_size: int | str = "auto"

    @classmethod
    def by(cls, config: Config, axes: tuple[str, ...] = AXES) -> "Fixed":
        mesh = {axis: config.mesh.sizes[axis] for axis in axes}
        return cls(mesh, getattr(config.model, "remat", "auto"), config.train.micro_batch_size)


class Option(NamedTuple):
    strategy: Strategy
    memory: Memory
    seconds: Seconds
    fits: bool


def _divisors(number: int) -> list[int]:
    small = [one for one in range(1, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)})


def _meshes(work: Workload, devices: int, fixed: dict[str, int]) -> Iterator[tuple[int, ...]]:
    decoder = work.decoder
    free = _divisors(devices)
    # Only the built-in decoder is known to use the sequence and tensor axes.
    whole = {
        "data": work.batch_size,
        "fsdp": work.batch_size,
        "expert": math.gcd(work.batch_size, decoder.num_experts or 1) if decoder else 1,
        "sequence": work.length if decoder else 1,
        "tensor": work.most_tensor_devices if decoder else 1,
    }
    sizes = {axis: [one for one in free if whole[axis] % one == 0] for axis in AXES}
    sizes |= {axis: free if size == -1 else [size] for axis, size in fixed.items()}
    for data, fsdp, expert, sequence in itertools.product(*(sizes[axis] for axis in AXES[:-1])):
        tensor, rest = divmod(devices, data * fsdp * expert * sequence)
        if not rest and tensor in sizes["tensor"] and work.loaded_rows % (data * fsdp * expert) == 0:
            yield data, fsdp, expert, sequence, tensor


def settings(work: Workload, devices: int, fixed: Fixed) -> Iterator[Strategy]:
    remats: Sequence[str | None] = [None]
    if work.decoder:
        remats = _REMATS if fixed.remat == "auto" else [fixed.remat]
    for mesh in _meshes(work, devices, fixed.mesh):
        rows = work.batch_size // math.prod(mesh[:3])
        given = fixed.micro_batch_size
        sizes = [
            one
            for one in _divisors(rows)
            if (one <= work.most_rows if isinstance(given, str) else one == min(given, rows))
        ]
        yield from (Strategy._make((*mesh, size, remat)) for size in reversed(sizes) for remat in remats)


def fits_somehow(work: Workload, hardware: Hardware, fixed: Fixed) -> bool:
    return any(memory(work, hardware, one).fits(hardware) for one in settings(work, hardware.devices, fixed))


def search(work: Workload, hardware: Hardware, fixed: Fixed) -> list[Option]:
    """Ranks all the options: first those that fit, fastest first; then the others, smallest first."""
    options = []
    for strategy in settings(work, hardware.devices, fixed):
        estimate = memory(work, hardware, strategy)
        options.append(Option(strategy, estimate, step_seconds(work, hardware, strategy), estimate.fits(hardware)))
    if not options:
        given = "".join(f", mesh.{axis} {size}" for axis, size in in_use(fixed.mesh).items())
        if fixed.micro_batch_size != "auto":
            given += f", train.micro_batch_size {fixed.micro_batch_size}"
        raise ConfigError(
            f"No mesh of {hardware.devices} devices suits train.batch_size {work.loaded_rows}{given}. The mesh's "
            f"product must be {hardware.devices}, and data × fsdp × micro-batch must divide the batch. "
            f"Set train.batch_size to a multiple of {hardware.devices}, or set mesh.tensor."
        )
    return sorted(options, key=lambda one: (not one.fits, one.seconds.total if one.fits else one.memory.peak))


def stepped_down(options: list[Option], peak: int, capacity: int) -> list[Option]:
    """The smaller options left to try, after the first has compiled to `peak` bytes.

    Their estimates are assumed to be off by the same factor, and those that would then fit come first.
    """
    estimate = options[0].memory.peak
    smaller = [one for one in options if one.memory.peak < estimate]
    return sorted(smaller, key=lambda one: max(one.memory.peak * peak / estimate, capacity))
