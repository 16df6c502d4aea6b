"""The devices' peak FLOP/s, and the memory use of the devices and the host."""

import ctypes
import functools
import platform
import resource
import sys
import time

import jax
import jax.numpy as jnp

from easylaunch.hardware.chips import chip_of


@functools.cache
def peak_flops() -> float:
    """The peak FLOP/s of all the devices together. For an unlisted kind of device, a matmul is timed."""
    if chip := chip_of(jax.local_devices()[0].device_kind):
        return chip.tflops * 1e12 * jax.device_count()
    return timed_flops()


def timed_flops() -> float:
    """The measured FLOP/s of a large matmul on one device, scaled up to all the devices."""
    on_cpu = jax.local_devices()[0].platform == "cpu"
    matrix = jnp.ones((1024, 1024), jnp.float32) if on_cpu else jnp.ones((8192, 8192), jnp.bfloat16)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    # A host's virtual CPU devices share its cores.
    return 2 * len(matrix) ** 3 / min(seconds) * (jax.process_count() if on_cpu else jax.device_count())


def peak_device_bytes() -> int | None:
    """The peak memory use of the fullest local device. None on a CPU, which keeps no statistics."""
    return max(_peak_bytes(device.memory_stats() or {}) for device in jax.local_devices()) or None


def _peak_bytes(stats: dict[str, int]) -> int:
    """One device's peak. A TPU counts arrays as in use and temporaries as reserved; a GPU counts both as in use."""
    during_a_step = stats.get("bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    return max(stats.get("peak_bytes_in_use", 0), during_a_step)


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_host_memory() -> None:
    """Hands freed arrays of a CPU device back to the system. glibc keeps them, yet fits no large array among them."""
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
