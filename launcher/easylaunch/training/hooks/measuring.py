"""Puts the training metrics, the speed and the memory into a log step's line."""

from easylaunch.data.batches import Loader
from easylaunch.parallel import hardware
from easylaunch.training.compiling import Program
from easylaunch.training.run import Run
from easylaunch.training.tally import with_perplexity

_TRAINING = ("step", "data", "hooks")
_ACTIVITIES = ("start", "compile", *_TRAINING, "eval", "save")


class Measuring:
    def __init__(self, step: Program, loader: Loader, flops_per_token: float | None) -> None:
        self.program, self.loader, self.flops_per_token = step, loader, flops_per_token
        self.peak_flops = hardware.peak_flops() if flops_per_token else None

    def on_start(self, run: Run) -> None:
        self.mark = self._mark(run)

    def on_step_end(self, run: Run) -> None:
        if run.is_log_step:
            self._measure(run)

    def on_end(self, run: Run) -> None:
        """A run that a hook has ended early gets its last line here."""
        if run.finished and run.state.tally.line_step < run.step:
            self._measure(run)

    def _mark(self, run: Run) -> tuple[float, int, float]:
        return run.clock.read(*_TRAINING), run.step, run.state.tally.totals.get("tokens", 0)

    def _measure(self, run: Run) -> None:
        run.wait()
        tally = run.state.tally
        rate = run.context.lr if getattr(run.context.schedule, "ignored", False) else run.rate
        train = with_perplexity(tally.take_means(run.step) | tally.totals)
        train |= {"lr": rate, **self.loader.epochs_at(run.state.cursor), "skipped": tally.skipped}
        run.metrics.update({f"train/{name}": value for name, value in train.items()})
        for name, norms in (run.outcome.layer_norms if run.outcome else {}).items():
            members = zip(run.context.layout.members(name), norms.reshape(-1).tolist(), strict=True)
            run.metrics.update({f"grad_norm/{member}": norm for member, norm in members})
        run.metrics.update(self._speed(run))
        run.metrics["memory/device_gib"] = (hardware.peak_device_bytes() or self.program.planned_bytes()) / 2**30
        run.metrics["memory/host_gib"] = hardware.peak_host_bytes() / 2**30
        run.metrics.update({f"time/{activity}_s": run.clock.read(activity) for activity in _ACTIVITIES})

    def _speed(self, run: Run) -> dict[str, float]:
        """Since the last line, leaving out the time spent compiling, evaluating and saving."""
        before, self.mark = self.mark, self._mark(run)
        seconds, steps, tokens = (now - then for now, then in zip(self.mark, before, strict=True))
        speed = {"perf/step_s": seconds / steps} if steps else {}
        if tokens:
            speed["perf/tokens_per_s"] = tokens / seconds
        if tokens and self.flops_per_token and self.peak_flops:
            speed["perf/mfu"] = tokens / seconds * self.flops_per_token / self.peak_flops
        return speed
