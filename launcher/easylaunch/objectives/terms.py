"""What an objective returns, and how its parts add up over micro-batches, devices and evaluation batches.

An objective maps a model and a batch to a dict. A value is a `(sum, count)` pair, which is reported as a mean; a
list of pairs, reported as the sum of their means; or one number, reported as a total. Training minimizes
"objective" if there is one, and else "loss", plus the losses that the model's layers report.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from easylaunch.data.iterable import FROM_SOURCE
from easylaunch.errors import ConfigError
from easylaunch.models.reports import Reports, collecting

Objective = Callable[[Any, dict[str, Array]], dict[str, Any]]
Terms = dict[str, Any]
"""An objective's result. Each value is a list of (sum, count) pairs or a total, so results add leaf by leaf."""
_REPORTS = "(layers)"
"""The key under which the terms hold what the model's layers have reported."""


def _valid_tokens(batch: dict[str, Array]) -> Array | None:
    """The tokens that a loss depends on: each document's, up to the last in its loss mask. The rest are padding."""
    if "inputs" not in batch or jnp.ndim(mask := batch.get("mask", 0)) != 2:
        return None
    length = jnp.shape(mask)[1]
    next_in_mask = lax.cummin(jnp.where(mask, jnp.arange(length), length), 1, reverse=True)
    if "segments" not in batch:
        return next_in_mask < length
    is_last = jnp.diff(batch["segments"], append=-1) != 0
    return next_in_mask <= lax.cummin(jnp.where(is_last, jnp.arange(length), length - 1), 1, reverse=True)


def terms(objective: Objective, model: Any, batch: dict[str, Array]) -> Terms:
    with collecting(_valid_tokens(batch)) as reported:
        result = objective(model, batch)
    if not isinstance(result, dict) or not isinstance(result.get("loss"), tuple | list):
        raise ConfigError('The objective must return a dict with "loss": (sum, count). Add that to what it returns.')
    found: Terms = {}
    if "mask" in batch:
        found["tokens"] = jnp.count_nonzero(batch["mask"])
        for key in batch:
            if key.startswith(FROM_SOURCE):
                found[f"tokens/{key.removeprefix(FROM_SOURCE)}"] = jnp.count_nonzero(batch["mask"].T * batch[key])
    for name, value in result.items():
        if isinstance(value, tuple | list):
            pairs = value if isinstance(value[0], tuple | list) else [value]
            found[name] = [(_scalar(name, total, float), _scalar(name, count, float)) for total, count in pairs]
        else:
            found[name] = _scalar(name, value, int if jnp.issubdtype(jnp.result_type(value), jnp.integer) else float)
    taken = {*found, "grad_norm", "weight_norm", "lr", "perplexity", "epoch", "skipped"}
    for name, _ in dict.fromkeys((key.name, key.kind) for key in reported):
        if name in taken:
            raise ConfigError(f"A layer reports {name!r}, which is the name of another metric. Rename it.")
        taken.add(name)
    return found | {_REPORTS: reported}


def host_terms(sums: dict[str, tuple[float, float]]) -> Terms:
    """Terms from (sum, count) pairs that no program has computed."""
    return {name: [(np.float64(total), np.float64(count))] for name, (total, count) in sums.items()} | {_REPORTS: {}}


def _scalar(name: str, value: Any, kind: type) -> Array:
    if jnp.ndim(value):
        raise ConfigError(f"The objective's {name!r} has shape {jnp.shape(value)}. Sum it over the batch.")
    return jnp.asarray(value, jnp.int32 if kind is int else jnp.float32)


def reports(terms: Terms) -> Reports:
    return dict(terms[_REPORTS])


def minimized(terms: Terms) -> list[tuple[Array, Array]]:
    """The (sum, count) pairs of the training loss. Those from a stack of layers are vectors."""
    from_layers = [pair for key, pair in sorted(reports(terms).items()) if key.kind == "loss"]
    return [*terms["objective" if "objective" in terms else "loss"], *from_layers]


def training_loss(pairs: list[tuple[Array, Array]]) -> Array:
    return jnp.asarray(sum(jnp.sum(mean([pair])) for pair in pairs))


def mean(pairs: list[tuple[Any, Any]]) -> Any:
    """Sums total / count over the pairs. A pair with a count of zero has a total of zero, and adds nothing."""
    return sum(total / (count + (count == 0)) for total, count in pairs)


def means(terms: Terms) -> dict[str, Any]:
    return {name: mean(value) for name, value in terms.items() if isinstance(value, list) and name != "objective"}


def totals(terms: Terms) -> dict[str, Any]:
    return {name: value for name, value in terms.items() if not isinstance(value, list | dict)}
