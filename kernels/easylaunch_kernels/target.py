"""The kind of device that a trace is meant for."""

import re
from typing import NamedTuple

import jax


class Target(NamedTuple):
    platform: str
    """cpu, gpu or tpu."""
    kind: str
    capability: float | None = None
    """An NVIDIA GPU's compute capability, if one of this kind is here."""


def target() -> Target:
    """That of the current mesh, which may be of hardware that is not here; with no mesh, the default device's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    stated = (
        getattr(jax.devices()[0], "compute_capability", "")
        if jax.devices()[0].device_kind == device.device_kind
        else ""
    )
    capability = float(stated) if re.fullmatch(r"\d+\.\d", str(stated)) else None
    return Target("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind, capability)
