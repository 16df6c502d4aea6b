"""The settings of the device mesh."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from easylaunch.config.fields import Settings
from easylaunch.config.units import Pattern
from easylaunch.errors import ConfigError

if TYPE_CHECKING:
    import jax

    from easylaunch.context import Context

AXES = ("data", "fsdp", "expert", "sequence", "tensor")
PADDING = "(padding)"
"""In a batch that has this array, the rows that it marks add nothing, and the last micro-batches may have no others."""


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a partition spec."""
    return () if entry is None else tuple(entry.split("+") if isinstance(entry, str) else entry)


def in_use(sizes: Mapping[str, int]) -> dict[str, int]:
    """A mesh's sizes as they are shown and recorded: without the `expert` axis if it is 1, as for any dense model."""
    return {axis: size for axis, size in sizes.items() if (axis, size) != ("expert", 1)}


@dataclass(frozen=True, kw_only=True)
class Mesh(Settings):
    """The device mesh: how work is split over devices. One axis may be -1, to take all the remaining devices."""

    data: int = 1
    """Data parallelism: replicas of the model, each with its share of the batch."""
    fsdp: int | None = None
    """FSDP: devices that shard both the batch and the weights. By default -1, unless another axis is -1."""
    tensor: int = 1
    """Tensor parallelism: devices that split each matrix product."""
    sequence: int = 1
    """Sequence parallelism: devices that split the tokens of each row, for long contexts."""
    expert: int = 1
    """Expert parallelism: devices that each hold some of the experts. For all else they act as more of fsdp."""
    rules: dict[Pattern, tuple[str | tuple[str, ...] | None, ...]] = field(default_factory=dict)
    """Name pattern → a mesh axis or "none" for each dimension of one layer's weight. Overrides the model's rules."""

    def derived(self) -> dict[str, Any]:
        return {"fsdp": 1 if -1 in (self.data, self.tensor, self.sequence, self.expert) else -1}

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def known_batch_devices(self) -> int:
        return max(self.data, 1) * max(self.fsdp or 1, 1) * max(self.expert, 1)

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

        from easylaunch.hardware.topology import arrange

        count = len(jax.devices())
        fixed = math.prod(size for size in self.sizes.values() if size != -1)
        sizes = tuple(count // fixed if size == -1 else size for size in self.sizes.values())
        if math.prod(sizes) != count:
            shape = " × ".join(f"mesh.{axis} {size}" for axis, size in in_use(self.sizes).items())
            devices = f"{count} devices" if count > 1 else f"{count} device"
            raise ConfigError(f"{shape} does not fit {devices}. Make the product {count}; one axis may be -1.")
        grid = arrange(jax.devices(), dict(zip(AXES, sizes, strict=True)), context.log.info)
        return jax.sharding.Mesh(grid, AXES, (jax.sharding.AxisType.Auto,) * len(AXES))
