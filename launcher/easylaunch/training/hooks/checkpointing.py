"""Decides when a checkpoint is saved."""

import contextlib
import time

from easylaunch.config.units import seconds
from easylaunch.data.batches import Loader
from easylaunch.errors import Error, TrainingError
from easylaunch.parallel.voting import Vote
from easylaunch.persistence import hook_state
from easylaunch.runs import checkpoints
from easylaunch.training.hooks.reporting import Reporting
from easylaunch.training.run import Run
from easylaunch.training.saving import Saver
from easylaunch.training.visit import Visit


class Checkpointing:
    def __init__(
        self, visit: Visit, saver: Saver, loader: Loader, reporting: Reporting, losses: dict[int, float], vote: Vote
    ) -> None:
        self.settings, self.folder, self.steps = visit.resolved.config.checkpoint, visit.folder, list(visit.steps)
        self.saver, self.loader, self.reporting, self.losses, self.vote = saver, loader, reporting, losses, vote
        self._first_step, self._last_time = max(self.steps, default=0) + 1, time.monotonic()

    def on_start(self, run: Run) -> None:
        self._note_loss(run)

    def on_step_end(self, run: Run) -> None:
        self.saver.wait(block=False)
        if run.step == self._first_step:  # A state that cannot be saved shows now, not a quarter of an hour in.
            hook_state.split(run.state.hooks, {})
        self._note_loss(run)
        if not run.ending and self._is_due(run.step):
            run.wait()
            if not run.state.tally.streak:  # Else the run may be about to fail, and its last good checkpoint stays.
                self._save(run)

    def on_end(self, run: Run) -> None:
        self._note_loss(run)
        if run.step >= self._first_step or (run.finished and not self.steps):
            self._save(run)
        with run.clock.timing("save"):
            self.saver.wait()

    def _note_loss(self, run: Run) -> None:
        if "eval/loss" in run.metrics and (loss := float(run.metrics["eval/loss"])) < float("inf"):
            self.losses[run.step] = loss

    def _is_due(self, step: int) -> bool:
        settings = self.settings
        return (
            any(every and step % every == 0 for every in (settings.every, settings.keep_every))
            or (settings.interval is not None and self._is_time(seconds(settings.interval)))
            or (step in self.losses and step in checkpoints.best([*self.steps, step], self.losses, settings.keep_best))
        )

    def _is_time(self, interval: float) -> bool:
        return bool(self.vote(int(time.monotonic() - self._last_time >= interval)))

    def rescue(self, run: Run) -> None:
        """After an error in an evaluation or at the end, when the step itself is whole and need not be lost."""
        if run.at_rest and run.step >= self._first_step and run.step not in self.steps:
            self.reporting.on_end(run)
            with contextlib.suppress(Error):  # The first error is the one to show.
                self._save(run)
                self.saver.wait()
                run.context.log.info(f"Step {run.step} is saved.")

    def _save(self, run: Run) -> None:
        step, losses, context = run.step, dict(self.losses), run.context

        def afterwards() -> None:
            checkpoints.prune(self.folder, self.settings, losses)
            self.folder.update(step=step)
            context.log.record(f"Saved the checkpoint of step {step}.")

        self.steps.append(step)
        faults = hook_state.faults(run.state.hooks)
        state = run.state.replace(hooks={name: own for name, own in run.state.hooks.items() if name not in faults})
        with run.clock.timing("save"):
            # The metrics up to a checkpoint are on disk before it is, so a resume leaves no gap in them.
            self.reporting.write(run)
            self.reporting.sinks.flush()
            facts = {"next_rate": context.schedule(step), "stopped_early": run.stopped_early}
            self.saver.save(checkpoints.Saved(self.folder, step), state, facts, self.loader.bookmarks(), afterwards)
            self.saver.wait(block=bool(faults) or not self.settings.asynchronous)
        self._last_time = time.monotonic()
        self.vote.forget()
        for fault in faults.values():
            raise TrainingError(f"{fault} Step {step} is saved without that hook's state.")
