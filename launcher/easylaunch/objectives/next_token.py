"""The next-token objective."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from easylaunch.errors import DataError
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, constrain, per_shard, usable
from easylaunch_kernels import CrossEntropy, cross_entropy


def next_token(model: Any, batch: dict[str, Array], z_loss: float = 0.0) -> dict[str, Any]:
    if missing := [key for key in ("inputs", "targets", "mask") if key not in batch]:
        raise DataError(f"objective lm needs rows with input_ids, or with {', '.join(missing)}. Add them to the data.")
    targets, mask = batch["targets"], batch["mask"]
    if hasattr(model, "hidden_states") and hasattr(model, "output_matrix"):
        sums = _from_hidden(_call(model.hidden_states, batch), model.output_matrix(), targets, mask, z_loss)
    else:
        sums = _from_logits(_call(model, batch), targets, mask, z_loss)
    count = mask.sum()
    terms = {"loss": (sums.nll, count), "accuracy": (sums.correct, count), "objective": (sums.total, count)}
    return terms | ({"z_loss": (sums.z_loss, count)} if z_loss else {})


def _call(function: Any, batch: dict[str, Array]) -> Array:
    """Passes a model whichever of the optional arguments it names."""
    offered = {"positions": batch.get("positions"), "segments": batch.get("segments"), "keys": batch.get("rng")}
    wanted = inspect.signature(function).parameters
    return function(batch["inputs"], **{name: value for name, value in offered.items() if name in wanted})


def _from_hidden(hidden: Array, head: Array, targets: Array, mask: Array, z_loss: float) -> CrossEntropy:
    # Each device cuts its own rows into chunks, so the head is gathered once, not once for each chunk.
    def shard(hidden: Array, head: Array, targets: Array, mask: Array) -> CrossEntropy:
        return jax.tree.map(lambda total: total[None, None], cross_entropy(hidden, head, targets, mask, z_loss=z_loss))

    rows = PartitionSpec(usable(ROWS, len(hidden)), usable(TOKENS, hidden.shape[1]))
    sums = per_shard(shard, (rows, PartitionSpec(), rows, rows), rows)(
        hidden, constrain(head, FEATURES, None), targets, mask
    )
    return jax.tree.map(jnp.sum, sums)


def _from_logits(logits: Array, targets: Array, mask: Array, z_loss: float) -> CrossEntropy:
    logits = logits.astype(jnp.float32)
    log_z, picked = jax.nn.logsumexp(logits, -1), jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    nll, z = jnp.sum(mask * (log_z - picked)), z_loss * jnp.sum(mask * jnp.square(log_z))
    return CrossEntropy(nll + z, nll, z, jnp.sum(mask * (picked >= logits.max(-1))))
