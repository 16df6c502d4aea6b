"""The XLA settings that each platform is known to want. They must be in the environment before JAX starts."""

from collections.abc import Mapping

_FLAGS: dict[str, tuple[str, dict[str, object]]] = {
    "gpu": (
        "XLA_FLAGS",
        {
            # Overlap collectives with compute.
            "xla_gpu_enable_latency_hiding_scheduler": "true",
            "xla_gpu_all_reduce_combine_threshold_bytes": 256 * 2**20,
            # Small weights travel together, but large ones alone: each arrives while the one before is multiplied.
            "xla_gpu_all_gather_combine_threshold_bytes": 64 * 2**20,
            # Joined, a layer's gradients would leave only after its last product, with nothing left to hide behind.
            "xla_gpu_reduce_scatter_combine_threshold_bytes": 256 * 2**10,
            # cuBLAS is as fast on a transformer's products, and spares the autotuning of generated ones.
            "xla_gpu_enable_triton_gemm": "false",
        },
    ),
    "tpu": (
        "LIBTPU_INIT_ARGS",
        {
            # Gather the next layer's weights while this one computes.
            "xla_enable_async_all_gather": "true",
            "xla_tpu_enable_async_collective_fusion": "true",
            "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
            "xla_tpu_overlap_compute_collective_tc": "true",
        },
    ),
}
_MEMORY = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses the two together.
_FRACTION = "0.9"  # JAX's own 0.75 leaves a quarter of the memory unused.


def environment_for(platform: str | None, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to set. Whatever the user has set stays: a flag of theirs, or a whole file of flags."""
    if platform not in _FLAGS:
        return {}
    variable, flags = _FLAGS[platform]
    theirs = environment.get(variable, "").strip()
    named = {word.lstrip("-").split("=")[0] for word in theirs.split()}
    ours = [f"--{name}={value}" for name, value in flags.items() if not {name, f"no{name}"} & named]
    changes = {variable: " ".join([*ours, theirs]).strip()} if not theirs or theirs.startswith("-") else {}
    if platform == "gpu" and not any(name in environment for name in _MEMORY):
        changes[_MEMORY[0]] = _FRACTION
    return changes


def memory_fraction(environment: Mapping[str, str]) -> float:
    """The share of a GPU's memory that a run's allocator hands out."""
    given = next((environment[name] for name in _MEMORY if name in environment), _FRACTION)
    try:
        return float(given)
    except ValueError:
        return float(_FRACTION)


def environment_for_compilers(environment: Mapping[str, str]) -> dict[str, str]:
    """To compile as a run would, for hardware that is not here. libtpu then asks no metadata server."""
    detached = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}  # It opens no chip, so it needs no lock.
    quiet = {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_LOG_DIR": "disabled"}
    return environment_for("gpu", environment) | environment_for("tpu", environment) | quiet | detached
