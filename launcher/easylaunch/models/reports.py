"""What layers report: losses and statistics, as sums and counts, which add up exactly over any split of a batch.

A layer calls `report` or `add_loss`. `scan_layers` carries the results out of its scan and remat, and they end among
the objective's terms. Where nothing collects them, as in generation, they are never computed.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state

from easylaunch.errors import ConfigError


class Key(NamedTuple):
    name: str
    kind: Literal["loss", "statistic", "expert_load"]
    layers: tuple[int, ...] = ()
    """The layers that the first axis of the sum and of the count runs over. Empty if there is no such axis."""


Reports = dict[Key, tuple[Any, Any]]
"""A sum and a count for each key."""


class Buffer(nnx.Variable):
    """State that no gradient trains. It is saved in checkpoints, and exported with the weights.

    `Buffer(value, report=NAME, rule=function)` is replaced after each step by `function(value, total, count)`, where
    `total` and `count` are what its layer has reported as NAME, summed over the whole batch.
    """


class _Collector(NamedTuple):
    reports: Reports
    valid: Array | None
    trace: Any


_collector: ContextVar[_Collector | None] = ContextVar("collector", default=None)


@contextlib.contextmanager
def collecting(valid: Array | None = None) -> Iterator[Reports]:
    """Collects what is reported within the block. `valid` [rows, length] is false for the batch's padding."""
    reports: Reports = {}
    token = _collector.set(_Collector(reports, valid, get_opaque_trace_state()))
    try:
        yield reports
    finally:
        _collector.reset(token)


def valid_tokens(shape: tuple[int, ...]) -> Array:
    """The mask given to `collecting`. If there is none for tokens of this shape, all are valid."""
    collector = _collector.get()
    if collector is None or collector.valid is None or collector.valid.shape != shape:
        return jnp.ones(shape, bool)
    return collector.valid


def emit(key: Key, total: Any, count: Any) -> None:
    if (collector := _collector.get()) is None:
        return
    if collector.trace != get_opaque_trace_state():
        fault = f"{key.name!r} is reported inside a JAX transformation, such as jit, vmap or scan, and cannot leave it"
        raise ConfigError(f"{fault}. Call the layer outside it, or return the values and report them there.")
    total, count = jnp.asarray(total, jnp.float32), jnp.asarray(count, jnp.float32)
    if key in collector.reports:
        earlier_total, earlier_count = collector.reports[key]
        total, count = earlier_total + total, earlier_count + count
    collector.reports[key] = total, count


def _check(name: str, total: Any, count: Any, most_axes: int) -> None:
    if not re.fullmatch(r"\w+", name):
        raise ConfigError(f"A layer reports {name!r}. Use only letters, digits and underscores in the name.")
    if jnp.ndim(total) > most_axes or jnp.ndim(count):
        shapes = f"a sum of shape {jnp.shape(total)} and a count of shape {jnp.shape(count)}"
        raise ConfigError(f"A layer reports {name!r} as {shapes}. Sum over the tokens, as tokens.sum does.")


def report(name: str, total: Any, count: Any) -> None:
    """Logs `total / count` for the calling layer, with both summed over the batch. `total` may be a vector."""
    _check(name, total, count, 1)
    emit(Key(name, "statistic"), total, count)


def add_loss(name: str, total: Any, count: Any) -> None:
    """Adds `total / count` to what training minimizes, with both summed over the batch, and logs it."""
    _check(name, total, count, 0)
    emit(Key(name, "loss"), total, count)


def refuse_intermediates(module: nnx.Module, subject: str) -> None:
    if sown := [path for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Intermediate)]:
        advice = "Use easylaunch.nn.report for a statistic, or easylaunch.nn.add_loss."
        raise ConfigError(f"{subject} sows {sown[0][-1]!r}, which nothing would read. {advice}")


def by_layer(reports: Reports) -> dict[tuple[str, str], dict[int | None, tuple[Any, Any]]]:
    """Regroups reports by (name, kind), and then by layer. The layer None stands for the model outside its layers."""
    found: dict[tuple[str, str], dict[int | None, tuple[Any, Any]]] = {}
    for (name, kind, layers), (total, count) in reports.items():
        own = found.setdefault((name, kind), {})
        if layers:
            own |= {layer: (total[index], count[index]) for index, layer in enumerate(layers)}
        else:
            own[None] = total, count
    return found


def _values(name: str, kind: str, mean: np.ndarray) -> Iterator[tuple[str, Any, Callable[[Sequence[float]], Any]]]:
    """One layer's metrics: each one's name and value, and the function that combines the layers' values."""
    if kind == "expert_load":
        load = mean / (mean.mean() or 1)
        yield "expert_load_spread", load.std(), np.mean
        yield "expert_load_max", load.max(), np.max
        yield "idle_experts", np.sum(load == 0), np.sum
    elif mean.ndim:
        yield from ((f"{name}/{index}", value, np.mean) for index, value in enumerate(mean))
    elif kind == "loss":
        yield name, mean, np.sum
    else:
        yield name, mean, np.mean


def metrics(reports: Reports) -> dict[str, float]:
    """The metrics of reports that are on the host: NAME for the whole model, and NAME/layer_N for each layer."""
    found: dict[str, float] = {}
    for (name, kind), layers in by_layer(reports).items():
        values: dict[tuple[str, Any], list[float]] = {}
        for layer, (total, count) in layers.items():
            for metric, value, combine in _values(name, kind, np.asarray(total, np.float64) / (count or 1)):
                values.setdefault((metric, combine), []).append(float(value))
                if layer is not None:
                    found[f"{metric}/layer_{layer}"] = float(value)
        found |= {metric: float(combine(each)) for (metric, combine), each in values.items()}
    return found
