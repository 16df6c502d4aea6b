"""The trainer: its constructor builds every part of a run in order, and `run` trains."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax

from easylaunch.build.base_model import token_ids_for_adapter
from easylaunch.build.clock import Clock
from easylaunch.build.data import build_data, check_batch_size, check_hosts_agree
from easylaunch.build.model import build_compiler, build_model
from easylaunch.build.optimizer import build_schedule, build_updater
from easylaunch.build.state import State, restore_state, starting_state
from easylaunch.build.step import build_step, constants_of
from easylaunch.build.step_inputs import abstract_batch, step_row
from easylaunch.build.weights import base_only_weights, load_weights
from easylaunch.checkpoint.index import CheckpointRef, Damaged
from easylaunch.checkpoint.save import Saver
from easylaunch.context import Context
from easylaunch.data.batches import Loader, repeat_warnings
from easylaunch.data.iterable import blank
from easylaunch.distributed.job import Job
from easylaunch.distributed.voting import Vote
from easylaunch.hardware.machine import unused_accelerator_warning
from easylaunch.hub import links
from easylaunch.hub.base_values import save_base_values, save_untrained
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.models.layout import Weights
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.settings import in_use
from easylaunch.planning.autotune import MemoryTuner
from easylaunch.reporting.progress import Progress
from easylaunch.reporting.sinks import Sinks
from easylaunch.runs.folder import TENSORBOARD
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.branching import copy_prepared
from easylaunch.training.evaluation import build_evaluator
from easylaunch.training.history import History, read_history
from easylaunch.training.hooks.checkpointing import Checkpointing
from easylaunch.training.hooks.evaluation import PeriodicEvaluation
from easylaunch.training.hooks.first_step import FirstStep
from easylaunch.training.hooks.garbage_collection import GarbageCollection
from easylaunch.training.hooks.profiling import Profiling
from easylaunch.training.hooks.reporting import Reporting
from easylaunch.training.hooks.stopping import Stopping
from easylaunch.training.hooks.throughput import Throughput
from easylaunch.training.isolation import check_isolation
from easylaunch.training.loop import step_arguments, train_loop
from easylaunch.training.preparation import build_preparation
from easylaunch.training.recording import RunRecorder
from easylaunch.training.rollouts import build_rollouts
from easylaunch.training.run import Run, check_hook, edit_batches
from easylaunch.training.seeking import seek, total_steps
from easylaunch.training.signals import Signals
from easylaunch.training.sinks import open_sinks
from easylaunch.training.summary import announce_start, summary

T = TypeVar("T")

_EVALUATION = "(evaluating)"
"""Built-in hooks have names in parentheses, so that they cannot clash with hooks in the config."""


class Trainer:
    def __init__(
        self, context: Context, attempt: RunAttempt, signals: Signals, clock: Clock, stack: contextlib.ExitStack,
        job: Job | None = None,
    ) -> None:  # fmt: skip
        """Writes nothing to the run folder. `stack` closes what is opened here; `job` watches for hangs."""
        self.context = context
        self.attempt = attempt
        self.signals = signals
        self.job = job
        self._stack = stack
        config = context.config
        checkpoint = attempt.resumed_from()
        fork = None if checkpoint else attempt.fork

        # The mesh. Choices that the run has made on the same devices are kept, so that a resume is exact.
        mesh = context.mesh
        check_batch_size(context)
        context.record.devices = {
            "count": mesh.size,
            "kind": mesh.devices.flat[0].device_kind,
            "mesh": in_use(mesh.shape),
        }
        context.record.processes = context.hosts.count
        earlier = context.inherited.record
        has_changed = attempt.changed_since_checkpoint("model.", "train.batch_size")
        if checkpoint and earlier and earlier.devices == context.record.devices and not has_changed:
            context.inherited.choices = earlier.choices

        # The data. Tokenizing and downloading may take hours, so the watchdog starts after them.
        with signals.raising():
            self.data = stack.enter_context(contextlib.closing(build_data(context)))
            if not checkpoint or config.lora.rank:
                context.local_main_first(lambda: context.pretrained and context.pretrained.digest)
        if job:
            stack.enter_context(job.watching(lambda: (clock.switches, context.log.advances)))
        epochs = None if config.train.steps or config.train.tokens else config.train.epochs
        self.loader = Loader(self.data.train, config.train.batch_sizes, config.seed, epochs)
        metadata = self._on_all_hosts(checkpoint, checkpoint.metadata) if checkpoint else {}
        self.start = seek(self.loader, context, attempt, metadata)
        context.total_steps = total_steps(self.loader, context, attempt, self.start)
        for warning in repeat_warnings(self.loader, context.total_steps, attempt.first_step):
            context.log.warning(warning)

        # The model, schedule, optimizer, objective and step. They are built again if they do not fit in memory.
        if config.lora.rank:
            context.record.token_ids = token_ids_for_adapter(context, checkpoint, fork)
        self.compiler = build_compiler(context, clock)
        tuner = MemoryTuner(context, step_row(context, blank(self.data.train)))
        choices = dict[str, Any]()
        while True:
            context.record.choices.update(choices)
            context.layout = build_model(context, announce=not choices)
            if not choices:
                context.schedule = build_schedule(context)
            self.updater = build_updater(context)
            self.objective = config.objective.create(context)
            self.step = build_step(context, self.compiler, self.objective, self.updater)
            if not (choices := tuner.next_choices(self.updater, self.objective, self.step)):
                break
        context.record.total_steps, context.record.parameters = context.total_steps, context.layout.size

        # Generation, evaluation, the objective's pass over the data, and the user's hooks.
        self.rollouts = build_rollouts(context, self.compiler, self.objective, tuner.concurrent_replies)
        self.evaluator = build_evaluator(context, self.compiler, self.objective, self.data, self.rollouts)
        self.preparation = build_preparation(context, self.compiler, self.objective)
        self.user_hooks = {name: hook.create(context) for name, hook in config.hooks.items()}
        for name, hook in self.user_hooks.items():
            check_hook(name, hook)
        check_hosts_agree(context, self.data, **attempt.content, fork=fork and fork.step, step=self.start.step)
        if job and not attempt.damaged:
            context.log.info(summary(context, self.data, self.loader, self.start, self.updater, str(attempt.folder)))

        # The state. Only the `Run` refers to it, so that each step can reuse its memory.
        self.current_run = Run(context, self._state(checkpoint, fork), {}, attempt.folder.path, clock)
        if checkpoint:
            self.current_run.rate = context.schedule(max(checkpoint.step - 1, 0))
        if checkpoint and not attempt.trunk:
            self.current_run.stopped_early = metadata["stopped_early"] and attempt.reopened_at != checkpoint.step
        self.sinks = Sinks(context.log)

    @classmethod
    def from_newest_checkpoint(
        cls,
        context: Context,
        attempt: RunAttempt,
        signals: Signals,
        clock: Clock,
        stack: contextlib.ExitStack,
        job: Job,
    ) -> Self:
        """Builds a trainer from the newest checkpoint, if any, skipping those that any process finds damaged."""
        if warning := unused_accelerator_warning(jax.default_backend()):
            context.log.warning(warning)
        config = context.config
        while True:
            context.config = config  # Building the data fills in data.seq_len.
            try:
                with contextlib.ExitStack() as trainer_stack:
                    trainer = cls(context, attempt, signals, clock, trainer_stack, job)
                    trainer._stack = stack.enter_context(trainer_stack.pop_all())
                    return trainer
            except Damaged as fault:
                # Pass a copy of the error, since its traceback would keep the loaded arrays in memory.
                if not attempt.skip_damaged(Damaged(fault.checkpoint, fault.reason)):
                    first_fault = attempt.damaged[0] if attempt.damaged else fault
                    raise first_fault from None

    def run(self, recorder: RunRecorder) -> None:
        """Trains until the run is finished or is asked to stop."""
        context, attempt, run = self.context, self.attempt, self.current_run
        if not attempt.steps:
            check_isolation(context, run.state.eval_weights)
        for model in context.frozen_models.values():
            with self.signals.raising():
                model.weights  # noqa: B018  They load now, so that a fault shows before the folder is touched.
        self._prepare_rows()
        self._trace()
        announce_start(attempt, run)
        recorder.check_folder(context)
        history = read_history(attempt, run.step, self.evaluator)
        context.record.evaluations = history.evaluations
        self._stack.push(lambda error, *_: self.sinks.close("failed" if error else "finished"))
        checkpointing = self._add_hooks(history, recorder)
        try:
            train_loop(run, self.loader, self.rollouts, self.step, constants_of(self.objective), self.updater.shapes)
        except Exception as error:
            if self.job and context.hosts.count > 1:  # A save needs all processes, and the others know of no error.
                self.job.fail(error)
            else:
                checkpointing.rescue(run)
            raise

    def _state(self, checkpoint: CheckpointRef | None, fork: CheckpointRef | None) -> State:
        if checkpoint is None:
            return starting_state(self.context, self.updater, fork)
        hook_names = [*self.user_hooks, _EVALUATION]
        return self._on_all_hosts(checkpoint, lambda: restore_state(self.context, checkpoint, self.updater, hook_names))

    def _on_all_hosts(self, checkpoint: CheckpointRef, read: Callable[[], T]) -> T:
        """Calls `read`. If any process finds the checkpoint damaged, all processes raise `Damaged`."""
        found, fault = [], None
        try:
            found.append(read())
        except Damaged as error:
            if error.checkpoint != checkpoint:
                raise
            fault = error.reason
        if fault := next(filter(None, self.context.hosts.all_gather_object("restore", fault)), None):
            raise Damaged(checkpoint, fault)
        return found[0]

    @property
    def _prepares_each_batch(self) -> bool:
        has_new_rows = self.loader.is_streamed or self.rollouts is not None
        return self.preparation is not None and (self.preparation.prepares_each_batch or has_new_rows)

    def _prepare_rows(self) -> None:
        """Adds what the objective computes with the starting weights, such as DPO's reference, to the rows."""
        if (prepare := self.preparation) is None:
            return
        state = self.current_run.state
        folder = self.attempt.folder if self.attempt.previous else None
        if self.attempt.trunk:
            folder = self.attempt.trunk.folder

        @functools.cache
        def starting_weights() -> Weights:
            """The weights that the run began with. Only those that change are ever loaded a second time."""
            if state.step or self._prepares_each_batch:
                changing = [*state.weights, *self.updater.buffers]
                return state.frozen | load_weights(self.context, self.attempt.fork, changing)
            return state.frozen | state.weights

        with self.signals.raising():
            if self.evaluator:
                self.evaluator.prepare(prepare, starting_weights, folder)
            if self.rollouts:
                self.rollouts.prepare = prepare.for_each_batch(starting_weights())
            elif self._prepares_each_batch:
                self.loader.prepare = prepare.for_each_batch(starting_weights())
            else:
                self.loader.rows = prepare(self.loader.rows, starting_weights, folder)

    def _trace(self) -> None:
        """Traces the step and the evaluation, so that errors in them show before the run folder is touched."""
        state, loader = self.current_run.state, self.loader
        # A hook with `on_step_start` may add arrays to the batch, so the step's inputs are not known yet.
        if not edit_batches(self.user_hooks.values()) and not self.current_run.finished:
            size = loader.sizes.at(state.step)
            if self.rollouts:
                rows = size * self.context.config.replies_per_prompt
                sample = abstract_batch(self.objective, self.context.layout, step_row(self.context, {}), rows)
            else:
                feed = Feed(self.context.mesh, size)
                sample = feed(loader.batch(state.cursor, feed.rows, state.step)[0])
            self.step.trace(sample, *step_arguments(state, constants_of(self.objective), 0, 0))
            if self.updater.schedule.ignored:
                self.context.log.warning("The optimizer does not use context.schedule, so the scheduler has no effect.")
        if self.evaluator:
            self.evaluator.trace(state.eval_weights)

    def _begin(self, recorder: RunRecorder, step: int, base_weights: set[str]) -> None:
        """Makes the first writes to the run folder, and opens the metric sinks."""
        context, attempt = self.context, self.attempt
        recorder.begin(context, step)
        if context.hosts.is_first:
            # A reference that is computed for each batch needs the starting weights again at every resume.
            if self._prepares_each_batch or context.config.lora.rank:
                links.keep_base(context, attempt.folder)
            if attempt.trunk:
                copy_prepared(attempt.trunk.folder, attempt.folder)
            elif base_weights:
                save_base_values(context, base_weights, attempt.folder)
            elif step == 0 and attempt.fork:
                save_untrained(PretrainedRun(attempt.fork, attempt.fork.folder.location), attempt.folder, context.log)
            elif base := context.opened_pretrained:
                save_untrained(base, attempt.folder, context.log)
            if self._prepares_each_batch and attempt.fork:
                links.keep_fork(attempt.fork, attempt.folder, context.log)
            if self.preparation:
                self.preparation.save(attempt.folder)
        open_sinks(self.sinks, attempt, context, step)

    def _add_hooks(self, history: History, recorder: RunRecorder) -> Checkpointing:
        context, config, attempt, run = self.context, self.context.config, self.attempt, self.current_run
        self.sinks.latest = history.latest
        run.evaluation_start = history.ranking.starts[-1]
        # Restore this step's metrics, so that a redone evaluation sees them as it would in an uninterrupted run.
        run.metrics = {key: value for key, value in history.line.items() if key != "step" and value is not None}
        base_weights = base_only_weights(context, attempt.resumed_from() or attempt.fork)
        begin = functools.partial(self._begin, recorder, run.step, base_weights)
        waits = attempt.waits_for_first_step
        if not waits:
            begin()
        self.sinks.add("The progress display", lambda: Progress(context.log, run.step, context.total_steps))

        def closing(hook: Any) -> Any:
            return self._stack.enter_context(contextlib.closing(hook))

        saver = closing(Saver(context.hosts, context.log, config.checkpoint.retries))
        reporting = Reporting(self.sinks, run.step, history.line)
        stopping = Stopping(self.signals, Vote(context.mesh))
        checkpointing = Checkpointing(
            attempt, saver, base_weights, self.loader, self.start, reporting, history.ranking, Vote(context.mesh)
        )
        # In this order: users' hooks see the step's metrics, and what they change is evaluated, logged and saved.
        run.hooks["(first step)"] = FirstStep(recorder, begin if waits else None)
        run.hooks["(stopping)"] = stopping
        if context.hosts.count > 1:
            run.hooks["(garbage collection)"] = closing(GarbageCollection())
        run.hooks["(throughput)"] = Throughput(run, self.step, self.loader, self.updater.size)
        run.hooks.update(self.user_hooks)
        if steps := config.log.profile_steps:
            folder = attempt.folder.path / TENSORBOARD
            run.hooks["(profiling)"] = closing(Profiling(steps[0], steps[-1], folder, context.log))
        if self.evaluator:
            run.hooks[_EVALUATION] = PeriodicEvaluation(self.evaluator, config.eval.every, stopping)
        run.hooks["(reporting)"] = reporting
        run.hooks["(checkpointing)"] = checkpointing
        return checkpointing
