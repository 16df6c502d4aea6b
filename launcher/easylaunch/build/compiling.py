"""Compiles a function of a batch once for each shape of batch, and keeps the result on disk."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from easylaunch.build.clock import Clock
from easylaunch.distributed.backend import jax_settings, start_backend
from easylaunch.errors import TrainingError
from easylaunch.io.caches import cache_root


@contextlib.contextmanager
def _cache_settings(settings: dict[str, Any]) -> Iterator[None]:
    """The compile cache reads its settings only once, so it is reset when they change."""
    with jax_settings(settings):
        compilation_cache.reset_cache()
        try:
            yield
        finally:
            compilation_cache.reset_cache()


def persistent_cache() -> contextlib.AbstractContextManager[None]:
    """Enables JAX's compile cache within the block, unless the user has set one up or it cannot be written.

    Several CPU devices use no cache at all. When XLA loads a CPU program, it no longer orders the collectives inside a
    loop against those outside it, so two devices can wait for each other in different ones.
    """
    if jax.default_backend() == "cpu" and len(jax.devices()) > 1:
        return _cache_settings({"jax_enable_compilation_cache": False})
    folder = cache_root() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # Only process 0 writes the cache. GPU processes autotune together, so if only one had a cache hit, the others would
    # wait for it.
    is_lopsided = jax.process_count() > 1 and jax.default_backend() == "gpu"
    if jax.config.values["jax_compilation_cache_dir"] or is_lopsided or not os.access(folder, os.W_OK):
        return contextlib.nullcontext()
    settings = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.2}
    return _cache_settings(settings)


def _identical_programs() -> contextlib.AbstractContextManager[None]:
    """Makes the processes of a job compile identical programs, down to their metadata.

    JAX 0.12 pairs up the processes' collectives by a fingerprint of the whole program, and they hang if it differs. So
    programs hold no source locations, which depend on a host's paths and on the command that compiled a cached program.
    The names of their operations stay, and a cached program is used only if those match too.
    """
    if jax.process_count() == 1:
        return contextlib.nullcontext()
    return jax_settings({"jax_traceback_in_locations_limit": 0, "jax_compilation_cache_include_metadata_in_key": True})


@dataclass(frozen=True)
class Compiler:
    """The mesh and the options that all of a run's programs are compiled with."""

    mesh: Mesh
    precision: str = "default"
    deterministic: bool = False
    clock: Clock = field(default_factory=Clock)

    @property
    def options(self) -> dict[str, Any]:
        platform = self.mesh.devices.flat[0].platform
        if platform == "cpu":  # Without this, XLA copies the optimizer's state before it updates it in place.
            return {"xla_cpu_copy_insertion_use_region_analysis": True}
        if self.deterministic and platform == "gpu":
            # Autotuning picks kernels by timing them, so two compiles could round differently.
            return {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
        return {}


class Program:
    """A jitted function, compiled once for each batch shape. The batch is its first argument."""

    def __init__(self, compiler: Compiler, function: Callable[..., Any], **jit_options: Any) -> None:
        self._compiler = compiler
        self._jitted = jax.jit(function, **jit_options)
        self._traced: dict[Any, Any] = {}
        self.compiled: dict[Any, Any] = {}

    def trace(self, batch: dict[str, Any], *arguments: Any) -> Any:
        """Traces and lowers the function, which reveals errors in the model, objective and optimizer code."""
        if (shape := _shape(batch)) not in self._traced:
            mesh, precision = self._compiler.mesh, self._compiler.precision
            with self._compiler.clock.timing("compile"), jax.set_mesh(mesh), contextlib.ExitStack() as stack:
                if precision != "default":
                    stack.enter_context(jax.default_matmul_precision(precision))
                self._traced[shape] = self._jitted.trace(batch, *arguments).lower()
        return self._traced[shape]

    def compile(self, batch: dict[str, Any], *arguments: Any) -> Any:
        if (shape := _shape(batch)) not in self.compiled:
            with self._compiler.clock.timing("compile"):
                self.compiled[shape] = self.trace(batch, *arguments).compile(self._compiler.options)
        return self.compiled[shape]

    def compile_in(self, pool: Executor, batch: dict[str, Any], *arguments: Any) -> Any:
        """Traces now, compiles in the pool, and returns the shapes of the outputs. An error shows at the first call."""
        is_new = (shape := _shape(batch)) not in self._traced
        lowered = self.trace(batch, *arguments)
        if is_new:
            pool.submit(lambda: self.compiled.setdefault(shape, lowered.compile(self._compiler.options)))
        return lowered.out_info

    def __call__(self, batch: dict[str, Any], *arguments: Any) -> Any:
        return self.compile(batch, *arguments)(batch, *arguments)

    def planned_bytes(self) -> int:
        """XLA's estimate of the memory needed on each device, for the largest of the compiled batch shapes."""
        plans = filter(None, (one.memory_analysis() for one in self.compiled.values()))
        # On a TPU, temp_size_in_bytes overstates what is allocated.
        if self._compiler.mesh.devices.flat[0].platform == "tpu":
            return max((plan.peak_memory_in_bytes for plan in plans), default=0)
        sizes = (
            p.argument_size_in_bytes + p.output_size_in_bytes + p.temp_size_in_bytes - p.alias_size_in_bytes
            for p in plans
        )
        return max(sizes, default=0)


def _shape(batch: dict[str, Any]) -> Any:
    return tuple(sorted((name, array.shape, array.dtype) for name, array in batch.items()))


_OUT_OF_MEMORY = """\
Out of memory: {reason}
These settings need less, and leave the result as it is:
  --train.micro_batch_size N   fewer rows at once on each device, down to 1
  --model.remat full           recompute activations in the backward pass
  --mesh.fsdp, --mesh.tensor   spread the weights over more devices, with mesh.data 1
These change it: --optimizer.state_dtype bfloat16, --optimizer.type adafactor, a shorter --data.seq_len."""


@contextlib.contextmanager
def on_devices() -> Iterator[None]:
    """Wraps all JAX work: starts the back end, enables the compile cache and explains out-of-memory errors."""
    start_backend()
    try:
        with persistent_cache(), _identical_programs():
            yield
    except (RuntimeError, ValueError, MemoryError) as error:
        says_so = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if not isinstance(error, MemoryError) and not says_so:
            raise
        raise TrainingError(_OUT_OF_MEMORY.format(reason=str(error).split("\n")[0][:300])) from error
