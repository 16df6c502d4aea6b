"""The one training step, for every objective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from easylaunch.models.layout import Layout, Weights, shardings
from easylaunch.objectives.terms import Objective, Terms, mean, means, minimized, terms, totals
from easylaunch.optim.updater import Updater
from easylaunch.parallel.pieces import batch_sharding, summed
from easylaunch.training.compiling import Compiler, Program

Batch = dict[str, Array]
_DROPOUT_STREAM = 0x64726F70


class Outcome(NamedTuple):
    """What a step reports."""

    means: dict[str, Any]
    totals: dict[str, Any]
    applied: Any
    layer_norms: dict[str, Any]
    """Of the gradient, by stored name: one for each layer of a stack."""


def row_keys(seed: Array, step: Array, rows: int) -> Array:
    """A key for each row of the global batch, as raw words. It depends on nothing but these three numbers."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _DROPOUT_STREAM), step)
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows)))


def _gradient(
    objective: Objective, updater: Updater, micro_batches: int, weights: Weights, frozen: Weights, batch: Batch
) -> tuple[Weights, Terms]:
    layout = updater.layout

    def terms_of(weights: Weights, frozen: Weights, rows: Batch) -> Terms:
        keys = jax.random.wrap_key_data(rows["rng"])
        return terms(objective, layout.model(weights | frozen, keys[0]), rows | {"rng": keys})

    def count(shared: Any, rows: Batch) -> tuple[None, list[Array]]:
        return None, [count for _, count in minimized(terms_of(shared[0], shared[1], rows))]

    def share(weights: Weights, frozen: Weights, counts: list[Array] | None, rows: Batch) -> tuple[Array, Terms]:
        """These rows' part of the whole batch's loss."""
        found = terms_of(weights, frozen, rows)
        sums, own_counts = zip(*minimized(found), strict=True)
        return mean(list(zip(sums, jax.lax.stop_gradient(counts or own_counts), strict=True))), found

    def gradient(shared: Any, rows: Batch) -> Any:
        return jax.grad(share, has_aux=True)(*shared, rows)

    # Counts seldom depend on the model, and then the compiler drops it from this pass.
    is_split = micro_batches > 1 or layout.mesh.shape["data"] > 1
    counts = summed(count, (weights, frozen), batch, layout.mesh, micro_batches)[1] if is_split else None
    return summed(gradient, (weights, frozen, counts), batch, layout.mesh, micro_batches, updater.trainable)


def _layer_norms(gradients: Weights, layout: Layout) -> Weights:
    return {
        name: jnp.sqrt(jnp.sum(jnp.square(gradient.astype(jnp.float32)), range(layout.is_stacked(name), gradient.ndim)))
        for name, gradient in gradients.items()
    }


def train_step(
    compiler: Compiler, objective: Objective, updater: Updater, micro_batches: int, layer_norms: bool
) -> Program:
    layout, replicated = updater.layout, updater.layout.replicated

    def step(
        batch: Batch, weights: Weights, optimizer: Any, frozen: Weights, seed: Array, number: Array, rate: Array
    ) -> tuple[Weights, Any, Outcome]:
        batch = batch | {"rng": row_keys(seed, number, len(batch["valid"]))}
        gradients, found = _gradient(objective, updater, micro_batches, weights, frozen, batch)
        finite = jnp.isfinite(mean(minimized(found)))
        weights, optimizer, grad_norm, applied = updater(weights, optimizer, gradients, rate, finite)
        norms = {"grad_norm": grad_norm, "weight_norm": optax.tree.norm(optax.tree.cast(weights, jnp.float32))}
        by_layer = _layer_norms(updater.unfrozen(gradients), layout) if layer_norms else {}
        return weights, optimizer, Outcome(means(found) | norms, totals(found), applied, by_layer)

    state = shardings(updater.trainable), shardings(updater.shapes)
    frozen = {name: shape.sharding for name, shape in layout.shapes.items() if name not in updater.trainable}
    return Program(
        compiler,
        step,
        in_shardings=(batch_sharding(layout.mesh), *state, frozen, replicated, replicated, replicated),
        out_shardings=(*state, replicated),
        donate_argnums=(1, 2),
    )
