"""Computes log-probabilities, losses over the vocabulary and scores from a model and a batch of tokens.

For a model with `hidden_states` and `output_matrix`, the full logits are never materialized.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from easylaunch.errors import ConfigError
from easylaunch.models.language import LanguageModel
from easylaunch.models.reports import collecting, refuse_intermediates
from easylaunch.parallel.activations import (
    FEATURES,
    ROWS,
    TOKENS,
    axes_in,
    constrain,
    gathered,
    per_shard,
    token_spec,
    usable,
)
from easylaunch_kernels import CrossEntropy, cross_entropy, token_log_probs
from easylaunch_kernels.divergence import Criterion, Divergence, Head, divergence
from easylaunch_kernels.loss import log_probs_of_choices
from easylaunch_kernels.scores import soft_capped


def log_probs(model: Any, batch: dict[str, Array], temperature: float = 1.0) -> Array:
    """The log-probability of each target token, [rows, length]. It is 0 outside the loss mask."""
    if not _has_head(model):
        picked, log_z, _ = _from_logits(_logits(model, batch) / temperature, batch)
        return (picked - log_z) * batch["mask"]

    def shard(head: Head, targets: Array, mask: Array, skips: bool) -> Array:
        options: dict[str, Any] = {"soft_cap": head.soft_cap, "temperature": temperature}
        return token_log_probs(head.hidden, head.matrix, targets, mask=mask if skips else None, **options) * mask

    return _on_shards(shard, [_head(model, batch)], batch)


def choice_log_probs(model: Any, batch: dict[str, Array]) -> tuple[Array, Array]:
    """The log-probabilities of batch["choices"], [rows, length, choices], and the likeliest ids, within the mask."""
    if not _has_head(model):
        logits = _logits(model, batch)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), batch["choices"], -1), logits.argmax(-1)

    def shard(head: Head, choices: Array, mask: Array, skips: bool) -> tuple[Array, Array]:
        return log_probs_of_choices(head.hidden, head.matrix, choices, mask, soft_cap=head.soft_cap, sparse=skips)

    return _on_shards(shard, [_head(model, batch)], batch | {"targets": batch["choices"]})


def summed_cross_entropy(model: Any, batch: dict[str, Array], z_loss: float, sparse: bool) -> CrossEntropy:
    """Sums the cross-entropy over the loss mask.

    `sparse` means that many tokens are outside the mask, so sorting the tokens to skip those pays off.
    """
    if not _has_head(model):
        mask = batch["mask"]
        picked, log_z, rival = _from_logits(_logits(model, batch), batch)
        nll = jnp.sum(mask * (log_z - picked))
        z = z_loss * jnp.sum(mask * jnp.square(log_z))
        return CrossEntropy(nll + z, nll, z, jnp.sum(mask * (picked > rival)))

    def shard(head: Head, targets: Array, mask: Array, skips: bool) -> CrossEntropy:
        hidden, matrix, cap = head
        sums = cross_entropy(hidden, matrix, targets, mask, z_loss=z_loss, soft_cap=cap, sparse=sparse and skips)
        return jax.tree.map(lambda total: total[None, None], sums)

    return jax.tree.map(jnp.sum, _on_shards(shard, [_head(model, batch)], batch))


def summed_divergence(
    model: Any, teacher: Any, batch: dict[str, Array], criterion: Criterion, sparse: bool
) -> Divergence:
    """Sums the divergence from the teacher over the loss mask. Ids that only one model has are left out."""
    if not _has_head(model):
        with collecting():
            taught = _logits(*without_dropout(teacher, batch))
        own = _logits(model, batch)
        size = min(own.shape[-1], taught.shape[-1])
        own, taught = (logits[..., :size].reshape(-1, size) for logits in (own, taught))
        return criterion.of_logits(own, taught, batch["targets"].reshape(-1), batch["mask"].reshape(-1))

    def shard(student: Head, teacher: Head, targets: Array, mask: Array, skips: bool) -> Divergence:
        size = min(len(student.matrix), len(teacher.matrix))
        student, teacher = (head._replace(matrix=head.matrix[:size]) for head in (student, teacher))
        sums = divergence(student, teacher, targets, mask, criterion, sparse and skips)
        return jax.tree.map(lambda total: total[None, None], sums)

    with collecting():  # The teacher's reports, such as its routers' losses, are dropped.
        teachers = _head(*without_dropout(teacher, batch))
    return jax.tree.map(jnp.sum, _on_shards(shard, [_head(model, batch), teachers], batch))


def token_scores(model: Any, batch: dict[str, Array]) -> Array:
    """A score head's outputs at every token, [rows, length, labels]. A user's own model returns them when called."""
    if not isinstance(model, LanguageModel):
        return _logits(model, batch)
    assert model.score is not None
    return model.score(_call(model.hidden_states, batch).astype(jnp.float32))


def without_dropout(model: Any, batch: dict[str, Array]) -> tuple[Any, dict[str, Array]]:
    model.eval()
    return model, {name: array for name, array in batch.items() if name != "rng"}


def check_width(model: Any, batch: dict[str, Array], vocab_size: int) -> None:
    """Checks that the logits cover the vocabulary. An out-of-range id would only show as a non-finite loss."""

    def logits() -> Array:
        with collecting():  # This call's reports are dropped.
            return _call(nnx.clone(model), batch)

    if not _has_head(model) and (width := jax.eval_shape(logits).shape[-1]) < vocab_size:
        raise ConfigError(f"The model gives {width} numbers for each token. Return logits for all {vocab_size} ids.")


def logits_at(model: Any, batch: dict[str, Array], index: Array) -> Array:
    """The next-token logits at the position or positions `index`, [rows, *index.shape, vocabulary]."""
    if not _has_head(model):
        return _call(model, batch)[:, index].astype(jnp.float32)
    hidden = _call(model.hidden_states, batch)[:, index]
    cap = getattr(model, "logit_soft_cap", None)
    logits = jnp.matmul(hidden, model.output_matrix().astype(hidden.dtype).T, preferred_element_type=jnp.float32)
    return soft_capped(logits, cap)


def _has_head(model: Any) -> bool:
    return hasattr(model, "hidden_states") and hasattr(model, "output_matrix")


def takes_segments(model: Any) -> bool:
    return "segments" in _wanted(model.hidden_states if _has_head(model) else model)


def _wanted(function: Any, batch: Collection[str] = ()) -> set[str]:
    """The names of a function's parameters.

    `**kwargs` accepts all optional inputs, but `pixels` only if the batch has them.
    """
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set(parameters)
    return {*parameters, "positions", "segments", "keys"} | {"pixels"}.intersection(batch)


def _call(function: Any, batch: dict[str, Array]) -> Array:
    """Passes a model whichever of the optional arguments it takes."""
    offered = {name: batch.get(name) for name in ("positions", "segments", "pixels")} | {"keys": batch.get("rng")}
    wanted = _wanted(function, batch)
    return function(batch["inputs"], **{name: value for name, value in offered.items() if name in wanted})


def _head(model: Any, batch: dict[str, Array]) -> Head:
    hidden = _call(model.hidden_states, batch)
    refuse_intermediates(model, "The model")
    return Head(hidden, model.output_matrix(), getattr(model, "logit_soft_cap", None))


def _on_shards(shard: Callable[..., Any], heads: list[Head], batch: dict[str, Array]) -> Any:
    """Runs `shard` on each device's own tokens, so that an output matrix is gathered once, not once per chunk."""
    count, length = batch["mask"].shape
    rows = PartitionSpec(usable(ROWS, count), usable(TOKENS, length))
    # Devices may skip different chunks only if computing a chunk needs no communication between them.
    skips = all(axis in axes_in(rows) or not usable(axis) for axis in (*ROWS, TOKENS, FEATURES))
    column_axes = [axes_in(token_spec(*head.hidden.shape)) for head in heads]

    def own(hiddens: list[Array], matrices: list[Array], targets: Array, mask: Array) -> Any:
        local = (
            Head(hidden, gathered(matrix.astype(hidden.dtype), axes) if axes else matrix, head.soft_cap)
            for hidden, matrix, axes, head in zip(hiddens, matrices, column_axes, heads, strict=True)
        )
        return shard(*local, targets, mask, skips)

    pairs = zip(heads, column_axes, strict=True)
    matrices = [head.matrix if axes else constrain(head.matrix, FEATURES, None) for head, axes in pairs]
    run = per_shard(own, (rows, [PartitionSpec(None, axes or None) for axes in column_axes], rows, rows), rows)
    return run([head.hidden for head in heads], matrices, batch["targets"], batch["mask"])


def _logits(model: Any, batch: dict[str, Array]) -> Array:
    logits = _call(model, batch).astype(jnp.float32)
    refuse_intermediates(model, "The model")
    if logits.shape[:-1] != batch["targets"].shape:
        raise ConfigError(f"The model gave the shape {logits.shape}. Return logits, [rows, length, vocabulary].")
    return logits


def _from_logits(logits: Array, batch: dict[str, Array]) -> tuple[Array, Array, Array]:
    """The target's logit, the log of the softmax's denominator, and the highest logit of any other id."""
    picked = jnp.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
    is_target = jnp.arange(logits.shape[-1]) == batch["targets"][..., None]
    return picked, jax.nn.logsumexp(logits, -1), jnp.where(is_target, -jnp.inf, logits).max(-1)
