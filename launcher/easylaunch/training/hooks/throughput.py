"""Adds the training metrics, the throughput and the memory use to the metrics of each logging step."""

from easylaunch.build.compiling import Program
from easylaunch.build.tally import with_perplexity
from easylaunch.data.batches import Loader
from easylaunch.hardware import usage
from easylaunch.training.run import Run

_TRAINING = ("step", "data", "hooks")
_ACTIVITIES = ("start", "compile", *_TRAINING, "eval", "save")
_ROLLOUTS = ("generate", "reward")


class Throughput:
    def __init__(self, run: Run, step: Program, loader: Loader, trained_size: int) -> None:
        self.program = step
        self.loader = loader
        self.flops_per_token = _flops_per_token(run, trained_size)
        self.peak_flops = usage.peak_flops() if self.flops_per_token else None

    def on_start(self, run: Run) -> None:
        self._last_counters = self._counters(run)

    def on_step_end(self, run: Run) -> None:
        if run.is_log_step:
            self._measure(run)

    def on_end(self, run: Run) -> None:
        """Logs the last training metrics of a run that a hook has ended early."""
        if run.finished and run.state.tally.line_step < run.step:
            self._measure(run)

    def _counters(self, run: Run) -> tuple[float, int, float]:
        """The seconds, steps and tokens of training so far."""
        return run.clock.read(*_TRAINING, *_ROLLOUTS), run.step, run.state.tally.totals.get("tokens", 0)

    def _measure(self, run: Run) -> None:
        run.wait()
        tally = run.state.tally
        lr = run.context.lr if run.context.schedule.ignored else run.rate
        train = with_perplexity(tally.take_means(run.step) | tally.totals)
        train |= {"lr": lr, **self.loader.epochs_at(run.state.cursor), "skipped": tally.skipped}
        run.metrics.update({f"train/{name}": value for name, value in train.items()})
        if run.outcome:
            for name, norms in run.outcome.layer_norms.items():
                members = zip(run.context.layout.members(name), norms.reshape(-1).tolist(), strict=True)
                run.metrics.update({f"grad_norm/{member}": norm for member, norm in members})
        run.metrics.update(self._speed(run))
        run.metrics["memory/device_gib"] = (usage.peak_device_bytes() or self.program.planned_bytes()) / 2**30
        run.metrics["memory/host_gib"] = usage.peak_host_bytes() / 2**30
        activities = (*_ACTIVITIES, *_ROLLOUTS) if run.context.config.replies_per_prompt else _ACTIVITIES
        run.metrics.update({f"time/{activity}_s": run.clock.read(activity) for activity in activities})

    def _speed(self, run: Run) -> dict[str, float]:
        """Step time, tokens per second and MFU since the last line, excluding compiling, evaluating and saving."""
        before = self._last_counters
        self._last_counters = self._counters(run)
        seconds, steps, tokens = (now - then for now, then in zip(self._last_counters, before, strict=True))
        speed = {"perf/step_s": seconds / steps} if steps else {}
        if tokens:
            speed["perf/tokens_per_s"] = tokens / seconds
        if tokens and self.flops_per_token and self.peak_flops:
            speed["perf/mfu"] = tokens / seconds * self.flops_per_token / self.peak_flops
        return speed


def _flops_per_token(run: Run, trained_size: int) -> float | None:
    """Training FLOPs per token: the model's own count, or else the usual 6 per parameter.

    A third of those compute the weights' gradients, which frozen weights do not need.
    """
    if (length := run.context.row_length) is None:
        return None
    count = getattr(run.model(), "flops_per_token", None)
    size = run.context.layout.size
    return (float(count(length)) if count else 6.0 * run.context.layout.active_size) * (2 + trained_size / size) / 3
