"""The one training step, for every objective."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from easylaunch.build.compiling import Compiler, Program
from easylaunch.context import Context
from easylaunch.models.layout import Layout, Weights, shardings
from easylaunch.models.reports import Reports
from easylaunch.objectives.terms import Objective, Terms, means, minimized, reports, terms, totals, training_loss
from easylaunch.optim.updater import Updater
from easylaunch.parallel.microbatches import accumulate, batch_devices, batch_sharding, mapped

Batch = dict[str, Array]
_DROPOUT_STREAM = 0x64726F70


class Outcome(NamedTuple):
    """What a step reports."""

    means: dict[str, Any]
    totals: dict[str, Any]
    applied: Any
    layer_norms: dict[str, Any]
    """Gradient norms by stored weight name. A stacked weight has one norm for each layer."""
    reports: Reports


def row_keys(seed: Array, step: Array, rows: int) -> Array:
    """An RNG key for each row of the global batch, as raw key data. The keys depend only on these arguments."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _DROPOUT_STREAM), step)
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows)))


def constant_shapes(objective: Any) -> dict[str, Any]:
    return {name: model.layout.shapes for name, model in getattr(objective, "frozen_models", {}).items()}


def constants_of(objective: Any) -> dict[str, Weights]:
    """The weights of the objective's frozen models, such as a teacher, by name."""
    return {name: model.weights for name, model in getattr(objective, "frozen_models", {}).items()}


def shared_inputs(
    objective: Any, layout: Layout, weights: Weights, constants: dict[str, Weights], batch: Batch, micro_batches: int
) -> dict[str, Any]:
    """What every micro-batch gets beside its rows: the constants, and the objective's sums over the whole batch."""
    if not hasattr(objective, "statistics"):
        return constants

    def statistics(arguments: tuple[Weights, Any], rows: Batch) -> tuple[None, Any]:
        without_keys = {name: array for name, array in rows.items() if name != "rng"}
        return None, objective.statistics(layout.model(arguments[0]), without_keys | arguments[1])

    return constants | {
        "statistics": accumulate(statistics, (weights, constants), batch, layout.mesh, micro_batches)[1]
    }


def _gradient(
    objective: Objective,
    updater: Updater,
    micro_batches: int,
    weights: Weights,
    frozen: Weights,
    constants: dict[str, Weights],
    batch: Batch,
) -> tuple[Weights, Terms]:
    layout = updater.layout
    shared = shared_inputs(objective, layout, weights | frozen, constants, batch, micro_batches)

    def terms_of(weights: Weights, frozen: Weights, shared: dict[str, Any], rows: Batch) -> Terms:
        keys = jax.random.wrap_key_data(rows["rng"])
        return terms(objective, layout.model(weights | frozen, keys[0]), rows | shared | {"rng": keys})

    def count_terms(arguments: tuple[Weights, Weights, Any], rows: Batch) -> tuple[None, list[Array]]:
        return None, [count for _, count in minimized(terms_of(*arguments, rows))]

    def micro_batch_loss(
        weights: Weights, frozen: Weights, shared: dict[str, Any], counts: list[Array] | None, rows: Batch
    ) -> tuple[Array, Terms]:
        """These rows' contribution to the whole batch's loss."""
        own_terms = terms_of(weights, frozen, shared, rows)
        sums, own_counts = zip(*minimized(own_terms), strict=True)
        return training_loss(list(zip(sums, jax.lax.stop_gradient(counts or own_counts), strict=True))), own_terms

    def gradient(arguments: Any, rows: Batch) -> Any:
        return jax.grad(micro_batch_loss, has_aux=True)(*arguments, rows)

    # A first pass gets the whole batch's counts, which normalize the loss. They seldom depend on the model, and then
    # the compiler drops the model from this pass.
    is_split = micro_batches > 1 or layout.mesh.shape["data"] > 1
    arguments = weights, frozen, shared
    counts = accumulate(count_terms, arguments, batch, layout.mesh, micro_batches)[1] if is_split else None
    return accumulate(gradient, (*arguments, counts), batch, layout.mesh, micro_batches, updater.trainable)


def _layer_norms(gradients: Weights, layout: Layout) -> Weights:
    norms = {}
    for name, gradient in gradients.items():
        first_axis = 1 if layout.is_stacked(name) else 0
        norms[name] = jnp.sqrt(jnp.sum(jnp.square(gradient.astype(jnp.float32)), range(first_axis, gradient.ndim)))
    return norms


def _jit_train_step(
    compiler: Compiler, objective: Objective, updater: Updater, micro_batch_size: int, layer_norms: bool
) -> Program:
    layout, replicated = updater.layout, updater.layout.replicated

    def train_step(
        batch: Batch, weights: Weights, opt_state: Any, frozen: Weights, constants: Any, seed: Array, step: Array,
        lr: Array,
    ) -> tuple[Weights, Any, Weights, Outcome]:  # fmt: skip
        batch = batch | {"rng": row_keys(seed, step, len(batch["valid"]))}
        count = micro_batch_count(batch, layout.mesh, micro_batch_size)
        gradients, batch_terms = _gradient(objective, updater, count, weights, frozen, constants, batch)
        finite = jnp.isfinite(training_loss(minimized(batch_terms)))
        weights, opt_state, grad_norm, applied = updater(weights, opt_state, gradients, lr, finite)
        norms = {"grad_norm": grad_norm, "weight_norm": optax.tree.norm(optax.tree.cast(weights, jnp.float32))}
        by_layer = _layer_norms(updater.zero_frozen(gradients), layout) if layer_norms else {}
        buffers = updater.updated_buffers(frozen, reports(batch_terms), applied)
        outcome = Outcome(means(batch_terms) | norms, totals(batch_terms), applied, by_layer, reports(batch_terms))
        return weights, opt_state, buffers, outcome

    state = shardings(updater.trainable), shardings(updater.shapes)
    frozen = {name: shape.sharding for name, shape in layout.shapes.items() if name not in updater.trainable}
    constants = shardings(constant_shapes(objective))
    return Program(
        compiler,
        train_step,
        in_shardings=(batch_sharding(layout.mesh), *state, frozen, constants, replicated, replicated, replicated),
        out_shardings=(*state, {name: frozen[name] for name in updater.buffers}, replicated),
        donate_argnums=(1, 2),
    )


def micro_batch_size(context: Context) -> int:
    """The most rows that a device computes at once: as recorded, or else as the config says."""
    config = context.config
    most = context.record.choices.get("micro_batch_size") or config.train.micro_batch_size
    if most == "auto":
        most = largest_micro_batch(context, context.mesh.devices.flat[0].platform)
    return int(min(most, config.rows_per_step // batch_devices(context.mesh)))


def largest_micro_batch(context: Context, platform: str) -> int:
    """The limit for auto. A batch of replies ends in padding, which is skipped only by whole micro-batches."""
    if not context.config.replies_per_prompt:
        return context.config.train.batch_size
    return max((512 if platform == "cpu" else 16384) // (context.row_length or 1), 1)


def micro_batch_count(batch: Batch, mesh: Mesh, most_rows: int) -> int:
    """The fewest equal micro-batches for this batch, which in a ramp is smaller than train.batch_size."""
    rows = len(batch["valid"]) // batch_devices(mesh)
    return next(count for count in range(1, rows + 1) if rows % count == 0 and rows // count <= most_rows)


def build_step(context: Context, compiler: Compiler, objective: Any, updater: Updater) -> Program:
    rows = context.record.choices["micro_batch_size"] = micro_batch_size(context)
    return _jit_train_step(compiler, objective, updater, rows, context.config.log.grad_norms)


def forward_program(
    compiler: Compiler, layout: Layout, function: Callable[[Any, Batch], Any], most_rows: int
) -> Program:
    """A program of a batch and the weights. It gives every process the results of `function(model, rows)`, by row."""

    def forward(batch: Batch, weights: Weights) -> Any:
        count = micro_batch_count(batch, layout.mesh, most_rows)
        return mapped(lambda weights, rows: function(layout.model(weights), rows), weights, batch, layout.mesh, count)

    placements = batch_sharding(layout.mesh), shardings(layout.shapes)
    return Program(compiler, forward, in_shardings=placements, out_shardings=layout.replicated)
