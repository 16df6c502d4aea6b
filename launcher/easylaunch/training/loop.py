"""The training loop. It feeds batches to the step, and leaves everything else to hooks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.build.compiling import Program
from easylaunch.build.state import State
from easylaunch.data.batches import Loader
from easylaunch.parallel.feed import Feed
from easylaunch.training.rollouts import Rollout, Rollouts
from easylaunch.training.run import RUN_AHEAD, Run, edit_batches


class Fetched(NamedTuple):
    cursor: int
    next_cursor: int
    on_host: dict[str, Any]
    on_devices: dict[str, Any]


def train_loop(
    run: Run, loader: Loader, rollouts: Rollouts | None, step: Program, constants: Any, optimizer_shapes: Any
) -> None:
    """With `rollouts`, the loader gives prompts. The current weights generate replies, which are the step's rows."""
    context = run.context
    # A hook that edits batches sees the global batch on every host, so its result cannot depend on the number of hosts.
    edits_batches = bool(rollouts) or edit_batches(run.hooks[name] for name in context.config.hooks)
    feed_of = functools.cache(functools.partial(Feed, context.mesh))

    def fetch(cursor: int) -> Fetched:
        feed = feed_of(loader.sizes.at(run.step))
        with run.clock.timing("data"):
            batch, next_cursor = loader.batch(cursor, None if edits_batches else feed.rows, run.step)
            return Fetched(cursor, next_cursor, batch, batch if edits_batches else feed(batch))

    def update(batch: dict[str, Any], state: State, means: dict[str, Any]) -> State:
        weights, optimizer, buffers, outcome = step(batch, *step_arguments(state, constants, context.seed, run.rate))
        run.in_flight.append((state.step + 1, outcome._replace(means=outcome.means | means)))
        return state.replace(weights=weights, frozen=state.frozen | buffers, optimizer=optimizer)

    fetched = None
    step_outputs = _leaves(run.state)
    run.emit("on_start")
    with run.clock.timing("step"):
        while not run.ending:
            if fetched is None or fetched.cursor != run.state.cursor:
                fetched = fetch(run.state.cursor)
            rollout = rollouts.for_training(fetched.on_host, run) if rollouts else Rollout(fetched.on_host, {})
            run.batch = rollout.batch
            run.metrics = {}
            run.rate = context.schedule(run.step)
            feed = feed_of(len(run.batch["valid"])) if edits_batches else None
            run.emit("on_step_start")
            batch = feed(run.batch) if feed else fetched.on_devices
            state = _donatable_state(run, optimizer_shapes, step_outputs) if context.config.hooks else run.state
            for _ in range(rollout.updates):
                state = update(batch, state, rollout.means)
            run.state = state.replace(step=state.step + 1, cursor=fetched.next_cursor)
            step_outputs = _leaves(run.state) if context.config.hooks else {}
            # The next batch is made and sent while the devices compute this one.
            fetched = None if run.finished else fetch(run.state.cursor)
            run.wait(keep=RUN_AHEAD)
            run.emit("on_step_end")
    run.wait()
    run.at_rest = True
    run.emit("on_end")


def step_arguments(state: State, constants: Any, seed: int, lr: float) -> tuple[Any, ...]:
    """The step's arguments after the batch."""
    scalars = np.uint32(seed), np.uint32(state.step), np.float32(lr)
    return state.weights, state.optimizer, state.frozen, constants, *scalars


def _leaves(state: State) -> dict[int, Any]:
    return {id(leaf): leaf for leaf in jax.tree.leaves((state.weights, state.optimizer, state.frozen))}


def _donatable_state(run: Run, optimizer_shapes: Any, step_outputs: dict[int, Any]) -> State:
    """Prepares the state for the step, after hooks may have changed it.

    The step's inputs are donated, so each array must have the right sharding, and must not be referenced twice.
    `step_outputs` holds the arrays that the last step returned, by id. They need no copy unless a hook has shared them.
    """
    state, shapes = run.state, run.context.layout.shapes

    def donatable(leaf: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if step_outputs.pop(id(leaf), None) is not None and leaf.sharding == shape.sharding:
            return leaf
        return jax.device_put(jnp.array(leaf, shape.dtype), shape.sharding)

    def unshared(value: Any) -> Any:
        if not any(id(leaf) in step_outputs for leaf in jax.tree.leaves(value)):
            return value
        return jax.tree.map(lambda leaf: jnp.copy(leaf) if id(leaf) in step_outputs else leaf, value)

    for hook_state in state.hooks.values():
        hook_state.update({key: unshared(value) for key, value in hook_state.items()})
    weights, frozen = (
        {name: donatable(leaf, shapes[name]) for name, leaf in part.items()} for part in (state.weights, state.frozen)
    )
    return state.replace(
        weights=weights, frozen=frozen, optimizer=jax.tree.map(donatable, state.optimizer, optimizer_shapes)
    )
