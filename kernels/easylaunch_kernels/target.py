"""The kind of device that a trace is meant for."""

import re
from typing import NamedTuple

import jax

_OLD_OR_OTHER_GPUS = re.compile(r"\b(AMD|Radeon|K80|[MP]4|[MP]40|M60|[PV]100S?|T4G?|GTX|TITAN|RTX 20\d0|Quadro)\b")
_ADA = re.compile(r"\b(L4|L40S?|Ada|RTX 40\d0)\b")
_FROM_HOPPER = re.compile(r"\bG?[HB][123]00")


class Target(NamedTuple):
    platform: str
    """cpu, gpu or tpu."""
    kind: str
    capability: float | None = None
    """An NVIDIA GPU's compute capability, if one of this kind is here."""

    @property
    def compute_capability(self) -> float:
        """Of hardware that is not here, a guess from its name. 0 for what is no NVIDIA GPU."""
        if self.capability:
            return self.capability
        if self.platform != "gpu" or _OLD_OR_OTHER_GPUS.search(self.kind):
            return 0
        return 9 if _FROM_HOPPER.search(self.kind) else 8.9 if _ADA.search(self.kind) else 8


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
