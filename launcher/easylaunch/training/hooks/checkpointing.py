"""Saves checkpoints when they are due, and prunes old ones."""

import contextlib
import copy
import time
from collections.abc import Collection
from typing import Any

from easylaunch.build.state import to_checkpoint
from easylaunch.checkpoint import hook_state, index
from easylaunch.checkpoint.save import Saver
from easylaunch.config.units import seconds
from easylaunch.data.batches import Loader
from easylaunch.distributed.voting import Vote
from easylaunch.errors import Error, TrainingError
from easylaunch.runs.metrics import strict
from easylaunch.runs.ranking import Ranking
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.hooks.reporting import Reporting
from easylaunch.training.run import Run
from easylaunch.training.seeking import Start


class Checkpointing:
    def __init__(
        self,
        attempt: RunAttempt,
        saver: Saver,
        base_weights: Collection[str],
        loader: Loader,
        start: Start,
        reporting: Reporting,
        ranking: Ranking,
        vote: Vote,
    ) -> None:
        self.settings = attempt.resolved.config.checkpoint
        self.folder = attempt.folder
        self.steps = list(attempt.steps)
        self.saver = saver
        self.loader = loader
        self.start = start
        self.reporting = reporting
        self.ranking = ranking
        self.vote = vote
        self._base_weights = base_weights
        self._first_step = start.step + 1
        self._last_save_time = time.monotonic()
        self._unpruned_step: int | None = None
        """The step of the last save, until the old checkpoints have been pruned. Then None."""

    def on_start(self, run: Run) -> None:
        self._rank(run)

    def on_step_end(self, run: Run) -> None:
        self.saver.wait(block=False)
        if run.step == self._first_step:  # Check now that the hooks' state can be saved, not at the first checkpoint.
            hook_state.split(run.state.hooks, {})
        self._rank(run)
        is_due = not run.ending and self._is_due(run.step)
        if is_due:
            run.wait()
        # Prune one step after a save: only the next loss shows whether the saved weights are good.
        if self._unpruned_step is not None and run.counted_step > self._unpruned_step:
            self._prune(run)
        # Do not save after a skipped update: the run may be about to fail, and must keep its last good checkpoint.
        if is_due and not run.state.tally.streak:
            self._save(run)

    def on_eval(self, run: Run) -> None:
        metric = self.ranking.metric
        is_meant = metric.startswith("eval/") or f"eval/{metric}" in run.metrics
        is_default = metric == "eval/loss" and not self.settings.keep_best  # With tasks alone, there is no such loss.
        if is_meant and not is_default and metric not in run.metrics:
            known = ", ".join(name for name in run.metrics if name.startswith("eval/"))
            raise TrainingError(f"checkpoint.best_metric {metric!r} is not evaluated. Use one of {known}.")

    def on_end(self, run: Run) -> None:
        self._rank(run)
        if run.finished and self.settings.keep_best and not self.ranking.scores:
            run.context.log.warning(f"checkpoint.keep_best has kept nothing: {self.ranking.metric} was never logged.")
        if self._has_folder and (run.step >= self._first_step or (run.finished and not self.steps)):
            self._save(run)
        with run.clock.timing("save"):
            self.saver.wait()
        if self._unpruned_step is not None:
            self._prune(run, is_last=True)

    @property
    def _has_folder(self) -> bool:
        """Whether the run folder may be written. False while it still holds the run that this one will overwrite."""
        return self.reporting.sinks.is_open

    def _rank(self, run: Run) -> None:
        if (metric := self.ranking.metric) in run.metrics:
            scores = self.ranking.scores
            self.ranking.scores = {step: scores[step] for step in scores.keys() & self.steps}
            self.ranking.add({"step": run.step, metric: float(run.metrics[metric])})

    def _prune(self, run: Run, is_last: bool = False) -> None:
        monitor = run.state.loss_monitor
        ranking = copy.deepcopy(self.ranking)
        # In the middle of a run, a divergence may not have been detected yet. Step 0 protects no checkpoint.
        may_have_diverged = monitor.jump_step is not None or not is_last
        last_normal_step = monitor.last_normal_step if may_have_diverged else 0
        self._unpruned_step = None
        self.saver.then(lambda: index.prune(self.folder, self.settings, ranking, last_normal_step))

    def _is_due(self, step: int) -> bool:
        settings = self.settings
        return (
            any(every and step % every == 0 for every in (settings.every, settings.keep_every))
            or (settings.interval is not None and self._interval_has_passed(seconds(settings.interval)))
            or (step in self.ranking.scores and step in self.ranking.best([*self.steps, step], settings.keep_best))
        )

    def _interval_has_passed(self, interval: float) -> bool:
        return bool(self.vote(int(time.monotonic() - self._last_save_time >= interval)))

    def rescue(self, run: Run) -> None:
        """Saves the current step after an error in an evaluation or in `on_end`, when the step itself is complete."""
        if self._has_folder and run.at_rest and run.step >= self._first_step and run.step not in self.steps:
            self.reporting.on_end(run)
            with contextlib.suppress(Error):  # The first error is the one to show.
                self._save(run)
                self.saver.wait()
                run.context.log.info(f"Step {run.step} is saved.")

    def _save(self, run: Run) -> None:
        step, context = run.step, run.context
        record_fields: dict[str, Any] = {"step": step, "loss_jump": run.state.loss_monitor.jump_step}

        def on_commit() -> None:
            self.folder.update(**record_fields)
            context.log.record(f"Saved the checkpoint of step {step}.")

        self.steps.append(step)
        self._unpruned_step = step
        faults = hook_state.faults(run.state.hooks)
        state = run.state.replace(hooks={name: hook for name, hook in run.state.hooks.items() if name not in faults})
        with run.clock.timing("save"):
            # The metrics up to a checkpoint are on disk before it is, so a resume leaves no gap in them.
            self.reporting.write(run)
            self.reporting.sinks.flush()
            record_fields["eval_loss"] = strict(self.reporting.sinks.latest.get("eval/loss"))
            items, metadata = to_checkpoint(state, self._base_weights)
            metadata |= {"next_rate": context.schedule(step), "stopped_early": run.stopped_early}
            metadata["position"] = self.loader.position(state.cursor).to_json()
            metadata["budget_tokens"] = self.start.tokens_at(step, self.loader, context.row_length)
            metadata["eval_loss"] = strict(run.metrics.get("eval/loss"))
            self.saver.save(
                index.CheckpointRef(self.folder, step), items, metadata, self.loader.iterator_state(), on_commit
            )
            self.saver.wait(block=bool(faults) or not self.settings.asynchronous)
        self._last_save_time = time.monotonic()
        self.vote.reset()
        if faults:
            fault = next(iter(faults.values()))
            raise TrainingError(f"{fault} Step {step} is saved without that hook's state.")
