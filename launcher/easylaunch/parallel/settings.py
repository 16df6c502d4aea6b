"""The settings of the device mesh, and of the processes that share it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from easylaunch.config.fields import Settings
from easylaunch.config.units import Count, Duration, Natural, Pattern
from easylaunch.errors import ConfigError

if TYPE_CHECKING:
    import jax

    from easylaunch.context import Context

AXES = ("data", "fsdp", "sequence", "tensor")


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a partition spec."""
    return () if entry is None else tuple(entry.split("+") if isinstance(entry, str) else entry)


@dataclass(frozen=True, kw_only=True)
class Mesh(Settings):
    """How the devices share the work. One axis may be -1: all the devices that the others leave."""

    data: int = 1
    """Copies of the model, each with its share of the batch."""
    fsdp: int | None = None
    """Devices that share out both the batch and the weights. By default -1, unless another axis is."""
    tensor: int = 1
    """Devices that share out each matrix product."""
    sequence: int = 1
    """Devices that share out the tokens of each row, for long contexts."""
    rules: dict[Pattern, tuple[str | tuple[str, ...] | None, ...]] = field(default_factory=dict)
    """Pattern → an axis or "none" for each dimension of one layer's weight. These go ahead of the model's own."""

    def derived(self) -> dict[str, Any]:
        return {"fsdp": 1 if -1 in (self.data, self.tensor, self.sequence) else -1}

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def known_batch_devices(self) -> int:
        return max(self.data, 1) * max(self.fsdp or 1, 1)

    def problems(self) -> Iterator[str]:
        for axis, size in self.sizes.items():
            if size < 1 and size != -1:
                yield f"{axis} {size} must be at least 1, or -1 for all the remaining devices."
        if len(free := [axis for axis, size in self.sizes.items() if size == -1]) > 1:
            yield f"{free[0]} and mesh.{free[1]} are both -1. Give one of them a size."
        for pattern, spec in self.rules.items():
            used = [axis for entry in spec for axis in axes_of(entry)]
            if not set(used) <= set(AXES) or len(set(used)) < len(used):
                yield f"rules for {pattern!r} has the axes {used}. Use each of {', '.join(AXES)} at most once."

    def create(self, context: "Context") -> "jax.sharding.Mesh":
        import jax

        from easylaunch.parallel.topology import arrange

        count, fixed = len(jax.devices()), math.prod(size for size in self.sizes.values() if size != -1)
        sizes = tuple(count // fixed if size == -1 else size for size in self.sizes.values())
        if math.prod(sizes) != count:
            shape = " × ".join(f"mesh.{axis} {size}" for axis, size in self.sizes.items())
            devices = f"{count} device{'s' * (count > 1)}"
            raise ConfigError(f"{shape} does not fit {devices}. Make the product {count}; one axis may be -1.")
        grid = arrange(jax.devices(), dict(zip(AXES, sizes, strict=True)), context.log.info)
        return jax.sharding.Mesh(grid, AXES, (jax.sharding.AxisType.Auto,) * len(AXES))


@dataclass(frozen=True, kw_only=True)
class Distributed(Settings):
    """The processes of a job. Under Slurm's srun, Open MPI's mpirun and on TPU VMs they are detected."""

    coordinator: str | None = None
    """HOST:PORT, where process 0 listens and the others reach it."""
    num_processes: Count | None = None
    """How many processes make the job. With 1, this one runs alone, whatever launched it."""
    process_id: Natural | None = None
    """This process's number, from 0."""
    local_device_ids: tuple[Natural, ...] = ()
    """Which of the GPUs that it sees this process uses. By default all, or its share of them under a launcher."""
    start_timeout: Duration = 600.0
    """How long the processes wait for each other to start."""
    heartbeat_timeout: Duration = 60.0
    """A process that is silent for this long counts as dead, and the job ends."""
    hang_timeout: Duration | None = 1800.0
    """If a step, a compile, a save or a hook takes this long, the job ends and logs every thread's stack."""

    def problems(self) -> Iterator[str]:
        found = re.fullmatch(r"[^/\s]+:(\d{1,5})", self.coordinator or "")
        if self.coordinator is not None and not (found and 0 < int(found[1]) < 65536):
            yield f"coordinator {self.coordinator!r} is not HOST:PORT. Write it as in node1:8476."
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            yield f"process_id {self.process_id} is not below num_processes {self.num_processes}. Count from 0."
