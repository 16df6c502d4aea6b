"""Checks and times attention back ends on this machine's first device; `ring`, on its first two."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.errors import first_line
from easylaunch.models.tuning import Timing
from easylaunch_kernels import attention
from easylaunch_kernels.backends import BACKENDS, Needs, usable
from easylaunch_kernels.target import target

_OPTIONS: dict[str, dict[str, Any]] = {
    "window": {"window": 100},
    "soft_cap": {"soft_cap": 4.0},
    "bidirectional": {"causal": False},
}
_CHECKS = ((), ("segments",), ("window",), ("soft_cap", "window", "segments"), ("bidirectional",))
_ROUNDS = 7


class Case(NamedTuple):
    """Random inputs of one shape."""

    needs: Needs
    rows: int
    heads: int
    kv_heads: int
    window: int | None = None

    def arrays(self, dtype: str) -> list[jax.Array]:
        """q, k, v and the output's gradient. Both number types hold them exactly."""
        chance, needs = np.random.default_rng(0), self.needs
        shapes = [
            (self.rows, needs.length, h, needs.head_size)
            for h in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        ]
        return [
            jnp.asarray(chance.standard_normal(shape, np.float32)).astype(jnp.bfloat16).astype(dtype)
            for shape in shapes
        ]

    def passes(self, backend: str, block_size: int | None = None) -> Callable[..., tuple[jax.Array, ...]]:
        """A function of `arrays` that gives the output, dq, dk and dv."""
        features, length = self.needs.features, self.needs.length
        options: dict[str, Any] = {key: value for one in features for key, value in _OPTIONS.get(one, {}).items()}
        options |= {"window": self.window} if self.window else {}
        # About two documents in a row.
        ids = (
            np.cumsum(np.random.default_rng(1).random((self.rows, length)) < 1 / length, 1)
            if "segments" in features
            else None
        )

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array | None) -> jax.Array:
            axis = "ring" if backend == "ring" else None
            return attention(q, k, v, segments=ids, backend=backend, block_size=block_size, axis_name=axis, **options)

        def both(*arrays: Any) -> tuple[jax.Array, ...]:
            (*qkv, d_out, ids), function = arrays, attend
            if backend == "ring":
                mesh, tokens = jax.sharding.Mesh(jax.devices()[:2], ("ring",)), jax.sharding.PartitionSpec(None, "ring")
                function = jax.shard_map(attend, mesh=mesh, in_specs=tokens, out_specs=tokens, check_vma=False)
            out, back = jax.vjp(lambda q, k, v: function(q, k, v, ids), *qkv)
            return out, *back(d_out)

        compiled, segments = jax.jit(both), jax.device_put(ids)
        return lambda *arrays: compiled(*arrays, segments)


class Verdict(NamedTuple):
    backend: str
    state: str
    """ok, FAILED, unusable or unchecked."""
    detail: str


def _results(case: Case, backend: str, dtype: str, block_size: int | None = None) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return [np.asarray(x, np.float32) for x in case.passes(backend, block_size)(*case.arrays(dtype))]


def _errors(found: list[np.ndarray], exact: list[np.ndarray]) -> np.ndarray:
    return np.array([np.abs(ours - theirs).max() for ours, theirs in zip(found, exact, strict=True)])


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


@functools.cache
def _vanilla(case: Case, dtype: str) -> list[np.ndarray]:
    return _results(case, "vanilla", dtype)


def check_backends() -> Iterator[Verdict]:
    return (check_backend(name) for name in list(BACKENDS) if name != "vanilla")


def check_backend(name: str, block_size: int | None = None) -> Verdict:
    """Output and gradients against `vanilla`: to 1e-4 in float32, and in bfloat16 to twice vanilla's own error."""
    # Each length is a few of that device's blocks, and no whole number of them.
    dtypes, length = (("float32",), 300) if target().platform == "cpu" else (("float32", "bfloat16"), 1100)
    cases = [
        Case(Needs(target(), dtype, length, 64, frozenset(features)), 2, 4, 2)
        for dtype in dtypes
        for features in _CHECKS
    ]
    if not (suited := [case for case in cases if BACKENDS[name].objection(case.needs) is None]):
        return Verdict(name, "unusable", str(BACKENDS[name].objection(cases[-len(_CHECKS)].needs)))
    if name == "ring" and len(jax.devices()) < 2:
        return Verdict(name, "unchecked", "on one device it is blockwise")
    worst: dict[str, float] = {}
    for case in suited:
        dtype, about = case.needs.dtype, ", ".join([case.needs.dtype, *sorted(case.needs.features)])
        exact = _vanilla(case, "float32")
        allowed = 1e-4 if dtype == "float32" else 2 * _errors(_vanilla(case, dtype), exact)
        try:
            errors = _errors(_results(case, name, dtype, block_size), exact)
        except Exception as error:  # A compiler's or a driver's, of any kind.
            return Verdict(name, "FAILED", f"{about}: {_reason(error)}")
        if not (errors <= allowed).all():
            sizes = ", ".join(f"{error:.1e}" for error in errors)
            return Verdict(name, "FAILED", f"{about}: output, dq, dk, dv are off by {sizes}")
        worst[dtype] = max(worst.get(dtype, 0), float(errors.max()))
    return Verdict(
        name, "ok", "largest error " + ", ".join(f"{error:.1e} in {dtype}" for dtype, error in worst.items())
    )


def time_backends(case: Case, warn: Callable[[str], None]) -> list[Timing]:
    """A forward and a backward pass, as the median of interleaved rounds. The fastest comes first."""
    arrays, runs, length = case.arrays(case.needs.dtype), {}, case.needs.length
    # The whole score matrix may be quick by itself, but every layer would keep one. Alone, `ring` is `blockwise`.
    left_out = {"ring", *(("vanilla", "sdpa") if length > 512 else ())}
    for name in (name for name in usable(case.needs) if name not in left_out):
        sizes: list[int | None] = [size for size in BACKENDS[name].block_sizes if size < 2 * length]
        for size in sizes or [None]:
            try:
                jax.block_until_ready((run := case.passes(name, size))(*arrays))
                runs[name, size] = run
            except Exception as error:  # Such as a block too large for the chip's memory.
                warn(f"{name} with blocks of {size} does not run ({_reason(error)}).")
    seconds: dict[Any, list[float]] = {key: [] for key in runs}
    for key in [*runs] * _ROUNDS:
        start = time.perf_counter()
        jax.block_until_ready(runs[key](*arrays))
        seconds[key].append(time.perf_counter() - start)
    return sorted(
        (Timing(statistics.median(times), *key) for key, times in seconds.items()), key=lambda one: one.seconds
    )
