"""The shapes of the step's inputs, for tracing and planning it with no data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.build.step import Batch, constant_shapes, shared_inputs
from easylaunch.context import Context
from easylaunch.data.chat.replies import blank_replies
from easylaunch.models.layout import Layout, Weights
from easylaunch.optim.updater import Updater


def step_row(context: Context, row: dict[str, Any]) -> dict[str, Any]:
    """An empty batch with the arrays that the step gets: those of `row`, or for data of prompts, those of replies."""
    if not context.config.replies_per_prompt:
        return row
    replies = blank_replies(0, context.row_length or 0)
    if context.config.objective.num_iterations > 1:
        replies["old_log_probs"] = replies["sampled_log_probs"]
    return replies


def abstract_batch(objective: Any, layout: Layout, row: dict[str, Any], size: int) -> dict[str, Any]:
    """The shapes and dtypes of a batch of `size` rows, with the arrays that the loader and `objective.prepare` add.

    `row` is any batch from the data.
    """
    arrays = row | {"valid": np.ones(0, bool)}
    batch = {
        name: jax.ShapeDtypeStruct((size, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
        for name, array in arrays.items()
    }
    with jax.set_mesh(layout.mesh):
        if hasattr(objective, "prepare"):
            batch |= jax.eval_shape(
                lambda weights, rows: objective.prepare(layout.model(weights), rows), layout.shapes, batch
            )
    return {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in batch.items()}


def blank_inputs(objective: Any, layout: Layout, weights: Weights, batch: Batch) -> dict[str, Any]:
    """A batch with all that the step adds to it, and zeros for the constants. It is for tracing an objective."""
    constants = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), constant_shapes(objective))
    keys = jax.random.split(jax.random.key(0), len(batch["valid"]))
    return batch | shared_inputs(objective, layout, weights, constants, batch, 1) | {"rng": keys}


def abstract_arguments(updater: Updater, objective: Any) -> tuple[Any, ...]:
    """The shapes and dtypes of the step's arguments after the batch."""
    frozen = {name: shape for name, shape in updater.layout.shapes.items() if name not in updater.trainable}
    scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in ("uint32", "uint32", "float32"))
    return updater.trainable, updater.shapes, frozen, constant_shapes(objective), *scalars
