"""The kind of device that a trace is meant for."""

from typing import NamedTuple

import jax


class Target(NamedTuple):
    platform: str
    """cpu, gpu or tpu."""
    kind: str


def target() -> Target:
    """That of the current mesh, which may be of hardware that is not here; with no mesh, the default device's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return Target("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind)
