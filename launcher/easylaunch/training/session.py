"""Trains in a run folder that has been claimed: builds the parts, restores the state, and sets the hooks in order."""

import contextlib
import functools
import tomllib
from dataclasses import replace
from typing import Any

import jax

from easylaunch.context import Context
from easylaunch.diagnosis.machine import idle_accelerator
from easylaunch.parallel.layout import Weights
from easylaunch.parallel.pieces import batch_sharding
from easylaunch.reporting import figures
from easylaunch.reporting.progress import Progress
from easylaunch.reporting.sinks import Sinks
from easylaunch.runs.checkpoints import Saved, eval_losses
from easylaunch.runs.folder import METRICS, TENSORBOARD
from easylaunch.runs.metrics import MetricsFile, latest, read_metrics
from easylaunch.runs.visit import Visit
from easylaunch.training import assembly
from easylaunch.training.clock import Clock
from easylaunch.training.hooks.checkpointing import Checkpointing
from easylaunch.training.hooks.evaluating import Evaluating
from easylaunch.training.hooks.measuring import Measuring
from easylaunch.training.hooks.profiling import Profiling
from easylaunch.training.hooks.reporting import Reporting
from easylaunch.training.hooks.settling import Settling
from easylaunch.training.hooks.stopping import Stopping
from easylaunch.training.loop import arguments, loop
from easylaunch.training.restoring import restore_state
from easylaunch.training.run import Run
from easylaunch.training.saving import Saver
from easylaunch.training.signals import Signals
from easylaunch.training.state import State
from easylaunch.training.summary import summary
from easylaunch.training.weights import left_to_base, load_weights

_EVALUATING = "(evaluating)"
"""The loop's own hooks have brackets, which keeps their names apart from the config's."""


def train_in(visit: Visit, context: Context, signals: Signals, clock: Clock) -> tuple[Run, dict[str, Any]]:
    """The run as it ended, and the last value of each metric."""
    with assembly.on_devices(), contextlib.ExitStack() as stack:
        run, parts = _set_up(visit, context, signals, clock)
        sinks = _sinks(visit, context, run.step)
        stack.push(lambda error, *_: sinks.close("failed" if error else "finished"))
        checkpointing = _add_hooks(run, parts, visit, sinks, signals, stack)
        try:
            loop(run, parts.loader, parts.step, parts.updater.shapes)
        except Exception:
            checkpointing.rescue(run)
            raise
    return run, sinks.latest


def _set_up(visit: Visit, context: Context, signals: Signals, clock: Clock) -> tuple[Run, assembly.Parts]:
    """Nothing is written to the run folder until all else has worked."""
    saved = visit.checkpoint()
    fork = None if saved else visit.fork
    assembly.check_batch(context)
    kind = context.mesh.devices.flat[0].device_kind
    devices = {"count": context.mesh.size, "kind": kind, "mesh": dict(context.mesh.shape)}
    if saved and visit.previous and visit.previous.get("devices") == devices and not visit.changed("model."):
        context.earlier_choices = visit.previous["choices"]
    if idle := idle_accelerator(jax.default_backend()):
        context.log.warning(idle)
    with signals.raising():
        data = assembly.create_data(context)
    parts = assembly.assemble(context, data, clock, saved)
    context.log.info(summary(context, parts, str(visit.folder), _row_length(context)))
    # The state is the run's alone, so that no other reference keeps its memory.
    run = Run(context, _state(context, parts, saved, fork), {}, visit.folder.path, clock)
    with signals.raising() if parts.preparation else contextlib.nullcontext():
        parts = _prepared(parts, run, visit)
    _trace(run, parts)
    _announce(visit, run, saved)
    facts = {"total_steps": context.total_steps, "parameters": context.layout.size, "devices": devices}
    facts |= {"forked_from": f"{fork.folder.path}@{fork.step}"} if fork else {}
    visit.begin(context, run.step, **facts, **context.facts)
    if parts.preparation:
        parts.preparation.save(visit.folder)
    return run, parts


def _add_hooks(
    run: Run, parts: assembly.Parts, visit: Visit, sinks: Sinks, signals: Signals, stack: contextlib.ExitStack
) -> Checkpointing:
    context, config, folder = run.context, run.context.config, visit.folder
    earlier = [line for line in read_metrics(folder) if line["step"] <= run.step]
    sinks.latest = latest(earlier)
    # An evaluation that is still owed finds its step's metrics, as it would have in the unbroken run.
    line = latest([line for line in earlier if line["step"] == run.step])
    run.metrics = {key: value for key, value in line.items() if key != "step" and value is not None}
    reporting = Reporting(sinks, earlier, run.step)
    saver = Saver(folder.path, left_to_base(context, visit.checkpoint() or visit.fork))
    stack.callback(saver.close)
    checkpointing = Checkpointing(config.checkpoint, folder, saver, reporting, eval_losses(earlier))
    # In this order: users' hooks see the step's metrics, and what they change is evaluated, logged and saved.
    run.hooks.update({"(settling)": Settling(visit), "(stopping)": Stopping(signals)})
    run.hooks["(measuring)"] = Measuring(parts.step, len(parts.data.train), _flops_per_token(run, parts))
    run.hooks.update(parts.hooks)
    if steps := config.log.profile_steps:
        run.hooks["(profiling)"] = Profiling(steps[0], steps[-1], folder.path / TENSORBOARD, context.log)
        stack.callback(run.hooks["(profiling)"].close)
    if parts.evaluator:
        run.hooks[_EVALUATING] = Evaluating(parts.evaluator, config.eval.every, signals)
    run.hooks.update({"(reporting)": reporting, "(checkpointing)": checkpointing})
    return checkpointing


def _prepared(parts: assembly.Parts, run: Run, visit: Visit) -> assembly.Parts:
    if (prepare := parts.preparation) is None:
        return parts

    @functools.cache
    def start() -> Weights:
        """Only the weights that train are ever held twice."""
        if run.step or prepare.is_live:
            return run.state.frozen | load_weights(run.context, visit.fork, run.state.weights)
        return run.state.frozen | run.state.weights

    folder = visit.folder if visit.previous else None
    if parts.evaluator:
        parts.evaluator.rows = prepare(parts.evaluator.rows, start, folder)
    return replace(parts, loader=replace(parts.loader, rows=prepare(parts.loader.rows, start, folder)))


def _row_length(context: Context) -> int | None:
    return context.row["inputs"][-1] if context.row and {"mask", "inputs"} <= context.row.keys() else None


def final_state(context: Context, saved: Saved) -> State:
    """Of a run that had finished before this process came to it."""
    with assembly.on_devices():
        return _state(context, assembly.assemble(context, assembly.create_data(context), Clock(), saved), saved, None)


def _state(context: Context, parts: assembly.Parts, saved: Saved | None, fork: Saved | None) -> State:
    if saved:
        return restore_state(
            saved, parts.updater, load_weights(context, saved), [*parts.hooks, _EVALUATING], context.log
        )
    if fork:
        context.log.info(f"Starting from {fork}.")
    return assembly.starting_state(context, parts.updater, fork)


def _trace(run: Run, parts: assembly.Parts) -> None:
    """Finds faults in the model and the objective before the run folder is touched."""
    if not any(hasattr(hook, "on_step_start") for hook in parts.hooks.values()):  # Such a hook may add to the batch.
        sample = jax.device_put(parts.loader.batch(0)[0], batch_sharding(run.context.mesh))
        parts.step.trace(sample, *arguments(run.state, 0, 0))
        if parts.updater.schedule.ignored:
            run.context.log.warning("The optimizer does not use context.schedule, so the scheduler has no effect.")
    if parts.evaluator:
        parts.evaluator.trace(run.state.eval_weights)


def _announce(visit: Visit, run: Run, saved: Saved | None) -> None:
    log = run.context.log
    for change in visit.changes:
        log.info(f"Changed {change}")
    for change_of_source in visit.sources.changes((visit.previous or {}).get("sources", {})):
        log.warning(change_of_source)
    if saved:
        facts = saved.facts()
        run.stopped_early = facts["stopped_early"] and visit.reopened_at != run.step
        run.rate = run.context.schedule(max(run.step - 1, 0))
        old, new = figures.rate(facts["next_rate"]), figures.rate(run.context.schedule(run.step))
        log.info(f"Resuming from step {run.step}." + (f" The rate moves from {old} to {new}." if old != new else ""))


def _flops_per_token(run: Run, parts: assembly.Parts) -> float | None:
    """The model's own count, or else the usual six for each parameter. Two of those six are a weight's gradient."""
    if (length := _row_length(run.context)) is None:
        return None
    count, size = getattr(run.model(), "flops_per_token", None), run.context.layout.size
    return (float(count(length)) if count else 6.0 * size) * (2 + parts.updater.size / size) / 3


def _sinks(visit: Visit, context: Context, step: int) -> Sinks:
    settings, folder, sinks = context.config.log, visit.folder, Sinks(context.log)

    def tensorboard() -> Any:
        from easylaunch.reporting.tensorboard import TensorBoard

        return TensorBoard(folder.path / TENSORBOARD, step, visit.config_text())

    def wandb() -> Any:
        from easylaunch.reporting.wandb import WeightsAndBiases

        assert settings.wandb is not None
        return WeightsAndBiases(
            settings.wandb, (folder.record() or {})["id"], folder.path, tomllib.loads(visit.config_text())
        )

    sinks.add(METRICS, lambda: MetricsFile(folder, step))
    if settings.tensorboard:
        sinks.add("TensorBoard", tensorboard)
    if settings.wandb:
        sinks.add("Weights & Biases", wandb)
    sinks.add("The progress display", lambda: Progress(context.log, step, context.total_steps))
    return sinks
