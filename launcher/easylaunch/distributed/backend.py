"""Starts JAX's back end, and refuses the CPU in a job that was given accelerators."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from easylaunch.errors import UsageError, first_line
from easylaunch.hardware.machine import accelerator_advice, allocation

_CPU_ON_PURPOSE = "To run on the CPU anyway, set JAX_PLATFORMS=cpu."


@contextlib.contextmanager
def jax_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """Changes JAX's settings within the block, for all threads."""
    import jax

    with contextlib.ExitStack() as restore:
        for name, value in settings.items():
            restore.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield


@contextlib.contextmanager
def _spare_cpu_threads(devices: int) -> Iterator[None]:
    """A CPU back end that starts in this block gets four threads for each virtual device.

    A collective blocks its thread, and a device may be in several at once. With XLA's one thread each, that deadlocks.
    """
    if devices < 2 or "PJRT_NPROC" in os.environ:
        yield
        return
    os.environ["PJRT_NPROC"] = str(max(4 * devices, os.cpu_count() or 1))
    try:
        yield
    finally:
        del os.environ["PJRT_NPROC"]


def start_backend() -> None:
    """Starts JAX's back end. In a multi-process job, all must call this within two minutes of each other."""
    import jax

    try:
        with _spare_cpu_threads(jax.config.values["jax_num_cpu_devices"]):
            platform = jax.default_backend()
    except RuntimeError as error:
        # JAX raises a plain RuntimeError for every cause. A peer that is late or lost is no fault of this host.
        if "backend 'cuda'" not in str(error) or re.search("DEADLINE_EXCEEDED|UNAVAILABLE", str(error)):
            raise
        fault = f"JAX cannot start on the GPU ({first_line(error).split(' (you may')[0].split(' (set JAX')[0]})"
        raise UsageError(f"{fault}. {accelerator_advice('gpu')} {_CPU_ON_PURPOSE}") from error
    asks_for_cpu = (jax.config.jax_platforms or "").split(",")[0] == "cpu"  # type: ignore[attr-defined, unused-ignore]
    if platform == "cpu" and not asks_for_cpu and (given := allocation()):
        fault = f"This job was given {given.platform.upper()}s by {given.source}, but JAX is on the CPU"
        raise UsageError(f"{fault}. {accelerator_advice(given.platform)} {_CPU_ON_PURPOSE}")


def require_accelerator() -> None:
    """If the job was allocated accelerators, checks that JAX can use them.

    Otherwise JAX is not imported. Call it before downloads and tokenizing, which may take hours.
    """
    if allocation():
        start_backend()
