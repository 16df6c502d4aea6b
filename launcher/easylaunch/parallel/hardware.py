"""What the devices can do, and how much of their memory is in use."""

import functools
import resource
import sys
import time

import jax
import jax.numpy as jnp

# Dense bfloat16 TFLOP/s of one JAX device, as its maker states them. The first name that the device's kind has counts.
_PEAKS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "L40S": 362,
}


@functools.cache
def peak_flops() -> float:
    """Of all the devices together. For a kind that is not listed, a matrix product is timed."""
    device = jax.local_devices()[0]
    if stated := next((peak for kind, peak in _PEAKS.items() if kind in device.device_kind), None):
        return stated * 1e12 * jax.device_count()
    return timed_flops()


def timed_flops() -> float:
    """Of a large matrix product, times the devices."""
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
    """Of the fullest local device. A CPU keeps no count."""
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()) or None


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
