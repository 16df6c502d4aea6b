"""Checks and times attention back ends on this machine's first device."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

        def both(
            q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, ids: jax.Array | None
        ) -> tuple[jax.Array, ...]:
            out, back = jax.vjp(
                lambda *qkv: attention(*qkv, segments=ids, backend=backend, block_size=block_size, **options), q, k, v
            )
            return out, *back(d_out)

        compiled, segments = jax.jit(both), jax.device_put(ids)
        return lambda *arrays: compiled(*arrays, segments)


class Verdict(NamedTuple):
    backend: str
    state: str
    """ok, FAILED or unusable."""
    detail: str


def _results(case: Case, backend: str, dtype: str) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return [np.asarray(x, np.float32) for x in case.passes(backend)(*case.arrays(dtype))]


def _errors(found: list[np.ndarray], exact: list[np.ndarray]) -> np.ndarray:
    return np.array([np.abs(ours - theirs).max() for ours, theirs in zip(found, exact, strict=True)])


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def check_backends() -> Iterator[Verdict]:
    """Output and gradients against `vanilla`: to 1e-4 in float32, and in bfloat16 to twice vanilla's own error."""
    dtypes = ("float32",) if target().platform == "cpu" else ("float32", "bfloat16")
    cases = [
        Case(Needs(target(), dtype, 300, 64, frozenset(features)), 2, 4, 2) for dtype in dtypes for features in _CHECKS
    ]
    exact = {case: _results(case, "vanilla", "float32") for case in cases}
    for name, backend in BACKENDS.items():
        if name == "vanilla":
            continue
        if not (suited := [case for case in cases if backend.objection(case.needs) is None]):
            yield Verdict(name, "unusable", str(backend.objection(cases[-len(_CHECKS)].needs)))
            continue
        worst: dict[str, float] = {}
        for case in suited:
            dtype, about = case.needs.dtype, ", ".join([case.needs.dtype, *sorted(case.needs.features)])
            allowed = 1e-4 if dtype == "float32" else 2 * _errors(_results(case, "vanilla", dtype), exact[case])
            try:
                errors = _errors(_results(case, name, dtype), exact[case])
            except Exception as error:  # A compiler's or a driver's, of any kind.
                yield Verdict(name, "FAILED", f"{about}: {_reason(error)}")
                break
            if not (errors <= allowed).all():
                yield Verdict(
                    name, "FAILED", f"{about}: output, dq, dk, dv are off by {', '.join(f'{e:.1e}' for e in errors)}"
                )
                break
            worst[dtype] = max(worst.get(dtype, 0), float(errors.max()))
        else:
            yield Verdict(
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
