"""Trains in a run folder that has been claimed: builds the parts, restores the state, and sets the hooks in order."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax

from easylaunch.context import Context
from easylaunch.data.rows import Data
from easylaunch.models.layout import Weights
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.job import Job
from easylaunch.parallel.machine import idle_accelerator
from easylaunch.parallel.voting import Vote
from easylaunch.reporting import figures
from easylaunch.reporting.sinks import Sinks
from easylaunch.runs.checkpoints import Damaged, Saved, eval_losses
from easylaunch.runs.folder import TENSORBOARD
from easylaunch.runs.metrics import latest, read_metrics
from easylaunch.training import assembly
from easylaunch.training.clock import Clock
from easylaunch.training.hooks.checkpointing import Checkpointing
from easylaunch.training.hooks.collecting import Collecting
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
from easylaunch.training.sinks import open_sinks
from easylaunch.training.state import State
from easylaunch.training.summary import summary
from easylaunch.training.visit import Visit
from easylaunch.training.weights import left_to_base, load_weights

T = TypeVar("T")

_EVALUATING = "(evaluating)"
"""The loop's own hooks have brackets, which keeps their names apart from the config's."""


def train_in(visit: Visit, context: Context, job: Job, signals: Signals, clock: Clock) -> tuple[Run, dict[str, Any]]:
    """The run as it ended, and the last value of each metric."""
    with assembly.on_devices(), contextlib.ExitStack() as stack:
        assembly.check_batch(context)
        if idle := idle_accelerator(jax.default_backend()):
            context.log.warning(idle)
        with signals.raising():
            data = stack.enter_context(contextlib.closing(assembly.create_data(context)))
            if not visit.steps or context.config.lora.rank:  # Its download may take hours, and is no hang.
                context.once_a_disk(lambda: context.pretrained and context.pretrained.digest)
        stack.enter_context(job.watching(lambda: (clock.switches, context.log.advances)))
        run, parts = _set_up(visit, context, data, signals, clock)
        sinks = open_sinks(visit, context, run.step)
        stack.push(lambda error, *_: sinks.close("failed" if error else "finished"))
        checkpointing = _add_hooks(run, parts, visit, sinks, signals, stack)
        try:
            loop(run, parts.loader, parts.step, parts.updater.shapes)
        except Exception as error:
            # A save needs all the processes, and the others do not know of this error.
            checkpointing.rescue(run) if context.hosts.count == 1 else job.fail(error)
            raise
    return run, sinks.latest


def _set_up(visit: Visit, context: Context, data: Data, signals: Signals, clock: Clock) -> tuple[Run, assembly.Parts]:
    """Nothing is written to the run folder until all else has worked."""
    mesh = context.mesh
    devices = {"count": mesh.size, "kind": mesh.devices.flat[0].device_kind, "mesh": dict(mesh.shape)}
    if visit.steps and visit.previous and visit.previous.get("devices") == devices and not visit.changed("model."):
        context.earlier_choices = visit.previous["choices"]
    run, parts = _restored(visit, context, data, clock)
    with signals.raising() if parts.preparation else contextlib.nullcontext():
        parts = _prepared(parts, run, visit)
    _trace(run, parts)
    _announce(visit, run, visit.checkpoint())
    facts = {"total_steps": context.total_steps, "parameters": context.layout.size, "devices": devices}
    if not visit.steps and (fork := visit.fork):
        facts["forked_from"] = f"{fork.folder.location}@{fork.step}"
    visit.begin(context, run.step, **facts, processes=context.hosts.count, **context.facts)
    if parts.preparation and context.hosts.is_first:
        parts.preparation.save(visit.folder)
    return run, parts


def _restored(visit: Visit, context: Context, data: Data, clock: Clock) -> tuple[Run, assembly.Parts]:
    """From the newest checkpoint that all the processes can read."""
    while True:
        saved = visit.checkpoint()
        fork = None if saved else visit.fork
        try:
            _on_all(context, saved, lambda _, saved: saved and saved.facts(), saved)  # Before any waits in `assemble`.
            parts = _on_all(context, saved, assembly.assemble, data, clock, saved)
            assembly.check_hosts(context, data, **visit.content, fork=fork and fork.step)
            if not visit.damaged:
                context.log.info(summary(context, parts, str(visit.folder), _row_length(context)))
            # The state is the run's alone, so that no other reference keeps its memory.
            return Run(
                context, _on_all(context, saved, _state, parts, saved, fork), {}, visit.folder.path, clock
            ), parts
        except Damaged as fault:
            # A copy, since the error's traceback would keep the arrays that were read.
            if not visit.pass_over(Damaged(fault.saved, fault.reason)):
                raise [*visit.damaged, fault][0] from None


def _on_all(context: Context, saved: Saved | None, read: Callable[..., T], *arguments: Any) -> T:
    """Damage that one process finds is raised in all."""
    found, fault = [], None
    try:
        found.append(read(context, *arguments))
    except Damaged as error:
        if error.saved != saved:
            raise
        fault = error.reason
    if saved and (fault := next(filter(None, context.hosts.share("restore", fault)), None)):
        raise Damaged(saved, fault)
    return found[0]


def _add_hooks(
    run: Run, parts: assembly.Parts, visit: Visit, sinks: Sinks, signals: Signals, stack: contextlib.ExitStack
) -> Checkpointing:
    context, config, folder = run.context, run.context.config, visit.folder
    earlier = [line for line in read_metrics(folder) if line["step"] <= run.step]
    sinks.latest = latest(earlier)
    # An evaluation that is still owed finds its step's metrics, as it would have in the unbroken run.
    line = latest([line for line in earlier if line["step"] == run.step])
    run.metrics = {key: value for key, value in line.items() if key != "step" and value is not None}
    reporting, stopping = Reporting(sinks, earlier, run.step), Stopping(signals, Vote(context.mesh))
    base = left_to_base(context, visit.checkpoint() or visit.fork)
    saver = stack.enter_context(contextlib.closing(Saver(context.hosts, context.log, config.checkpoint.retries, base)))
    checkpointing = Checkpointing(visit, saver, parts.loader, reporting, eval_losses(earlier), Vote(context.mesh))
    # In this order: users' hooks see the step's metrics, and what they change is evaluated, logged and saved.
    run.hooks.update({"(settling)": Settling(visit), "(stopping)": stopping})
    if context.hosts.count > 1:
        run.hooks["(collecting)"] = stack.enter_context(contextlib.closing(Collecting()))
    run.hooks["(measuring)"] = Measuring(parts.step, parts.loader, _flops_per_token(run, parts))
    run.hooks.update(parts.hooks)
    if steps := config.log.profile_steps:
        profiling = Profiling(steps[0], steps[-1], folder.path / TENSORBOARD, context.log)
        run.hooks["(profiling)"] = stack.enter_context(contextlib.closing(profiling))
    if parts.evaluator:
        run.hooks[_EVALUATING] = Evaluating(parts.evaluator, config.eval.every, stopping)
    run.hooks.update({"(reporting)": reporting, "(checkpointing)": checkpointing})
    return checkpointing


def _prepared(parts: assembly.Parts, run: Run, visit: Visit) -> assembly.Parts:
    if (prepare := parts.preparation) is None:
        return parts
    is_live = prepare.is_live or parts.loader.is_streamed

    @functools.cache
    def start() -> Weights:
        """Only the weights that train are ever held twice."""
        if run.step or is_live:
            return run.state.frozen | load_weights(run.context, visit.fork, run.state.weights)
        return run.state.frozen | run.state.weights

    folder, loader = visit.folder if visit.previous else None, parts.loader
    if evaluator := parts.evaluator:
        evaluator.sources = {name: prepare(rows, start, folder) for name, rows in evaluator.sources.items()}
    if is_live:
        return replace(parts, loader=replace(loader, prepare=prepare.live(start())))
    return replace(parts, loader=replace(loader, rows=prepare(loader.rows, start, folder)))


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
        feed = Feed(run.context.mesh, parts.loader.batch_size)
        sample = feed(parts.loader.batch(run.state.cursor * parts.loader.is_endless, feed.rows)[0])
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
        if (before := (visit.previous or {})["devices"]["count"]) != run.context.mesh.size:
            log.info(
                f"The run moves from {before} to {run.context.mesh.size} devices, which changes only the rounding."
            )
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
