"""The settings of the loop and of the built-in hooks."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from easylaunch.config.fields import Bounds, Convert, Execution, OneOf, Settings, Tunable, Verbatim
from easylaunch.config.units import Count, Duration, NonNegative, PathText, Pattern, ShareBelowOne, Size, TokenCount
from easylaunch.data.batch_sizes import BatchSizes

if TYPE_CHECKING:
    from easylaunch.context import Context


def _steps(value: int | str) -> int | str:
    """Checks a range of steps, or a count."""
    found = re.fullmatch(r"([1-9]\d*)(?:\s*[-–]\s*([1-9]\d*))?", str(value).strip())
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise ValueError("is not a count or a range of steps. Write 50 or 1201-1250")
    return f"{found[1]}-{found[2]}" if found[2] else int(found[1])


Steps = Annotated[int | str, Convert("range", _steps)]


@dataclass(frozen=True, kw_only=True)
class Train(Settings):
    """The length of the run and the size of its batches."""

    steps: Tunable[Annotated[Count | None, OneOf("length")]] = None
    """Optimizer steps in the run. The data repeats if it runs out."""
    epochs: Tunable[Annotated[Count | Annotated[float, Bounds(above=0)] | None, OneOf("length")]] = None
    """Passes over the data, in place of steps. If no length is set, one epoch."""
    tokens: Tunable[Annotated[TokenCount | None, OneOf("length")]] = None
    """Tokens in the run, as in 2e9 or 2B, in place of steps. A row counts at its full length."""
    batch_size: Count = 8
    """Rows in each update, over all devices. For data of prompts, it counts those."""
    batch_ramp: dict[Count, Count] = field(default_factory=dict)
    """Smaller batch sizes for the start, by the last step of each: 100=8 300=16. Each size is compiled once."""
    skip_batches: Tunable[tuple[Steps, ...]] = ()
    """Passes over the batches that these steps would get, as in 1201-1250. For a branch or a rewind, also a count."""
    micro_batch_size: Execution[Count | Literal["auto"]] = "auto"
    """Rows that a device computes at once; gradients accumulate over the rest. auto: the fastest that fits."""
    memory_limit: Execution[Size | None] = None
    """The most memory that a step may use on each device. By default all of an accelerator's, and no limit on a CPU."""
    freeze: tuple[Pattern, ...] = ()
    """Patterns of the names of the weights to freeze."""
    branch_from: Annotated[PathText | None, OneOf("start")] = None
    """RUN, RUN@STEP or RUN@best: goes on from there in a new folder, with its settings, step and place in the data."""
    fork_from: Annotated[PathText | None, OneOf("start")] = None
    """RUN, RUN@STEP or RUN@best: starts a run at step 0, with that checkpoint's weights and optimizer state."""
    time_limit: Execution[Duration | None] = None
    """Save and exit with status 75 this long after the command starts."""
    deterministic: Execution[bool] = False
    """Use only GPU operations whose results repeat bit for bit, and choose no attention kernel by timing it."""

    def derived(self) -> dict[str, Any]:
        return {"epochs": 1} if self.steps is None and self.tokens is None else {}

    @property
    def batch_sizes(self) -> BatchSizes:
        skips = collections.Counter[int]()
        for first, last in (map(int, steps.split("-")) for steps in map(str, self.skip_batches) if "-" in steps):
            skips[first - 1] += last - first + 1
        return BatchSizes(self.batch_size, self.batch_ramp, skips)

    def planned_steps(self, row_length: int | None) -> int | None:
        """The steps of a run that starts at step 0. None if they depend on the size of the data."""
        if self.tokens and row_length:
            return self.batch_sizes.step_with_rows(int(self.tokens) / row_length)
        return self.steps

    def problems(self) -> Iterator[str]:
        if (largest := max(self.batch_ramp.values(), default=0)) > self.batch_size:
            yield f"batch_ramp has the size {largest}, above batch_size {self.batch_size}, which it ramps up to."

    def batch_problems(self, devices: int, exact: bool, rows_each: int) -> Iterator[str]:
        """Yields errors if the batch does not divide over `devices`. Unless `exact`, the run may have a multiple."""
        share, micro = self.batch_size // devices, self.micro_batch_size
        rows = share * rows_each
        if self.batch_size % devices:
            sizes = " or ".join(str(count * devices) for count in (share, share + 1) if count)
            yield f"train.batch_size {self.batch_size} does not divide over {devices} devices. Use {sizes}."
        elif exact and isinstance(micro, int) and micro < rows and rows % micro:
            sizes = ", ".join(str(size) for size in range(1, rows + 1) if rows % size == 0)
            yield f"train.micro_batch_size {micro} does not divide a device's {rows} rows. Use one of {sizes}."
        for size in [size for size in self.batch_ramp.values() if size % devices]:
            yield f"train.batch_ramp has the size {size}, which does not divide over {devices} devices. Change it."


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Settings):
    """Ends the run when an evaluation metric has stopped improving."""

    metric: str = "eval/loss"
    """The metric to watch."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Whether lower or higher is better. auto goes by the metric's name, and otherwise takes min."""
    patience: Count = 3
    """Evaluations in a row without an improvement that end the run."""
    min_delta: NonNegative = 0.0
    """A smaller gain than this is no improvement."""

    def create(self, context: "Context") -> Any:
        from easylaunch.training.hooks.early_stopping import EarlyStoppingHook

        if context.config.eval.every is None:
            context.log.warning("Early stopping has nothing to watch before the end. Set eval.every.")
        return EarlyStoppingHook(self)


@dataclass(frozen=True, kw_only=True)
class EMA(Settings):
    """Keeps an exponential moving average of the weights, which evaluation then uses."""

    decay: ShareBelowOne = 0.999
    """The decay per step: each step's weights count this much, relative to the next step's."""

    def create(self, context: "Context") -> Any:
        from easylaunch.training.hooks.ema import MovingAverage

        return MovingAverage(self.decay)


@dataclass(frozen=True, kw_only=True)
class Samples(Settings):
    """Logs generated text, or a grid of generated images, at intervals and at the end."""

    prompts: tuple[Verbatim, ...] = ("",)
    """Texts to continue, or user turns if the data is chats or pairs. An image model defaults to held-out rows."""
    every: Count | None = None
    """Steps between samples."""
    max_tokens: Count = 64
    """The most tokens in a sample."""
    temperature: NonNegative = 0.0
    """0 is greedy decoding. Otherwise sampling is seeded, with the same seed at every step."""

    def create(self, context: "Context") -> Any:
        from easylaunch.training.hooks.image_samples import ImageSamples
        from easylaunch.training.hooks.text_samples import TextSamples

        if "has_source" in (context.row or {}):
            return ImageSamples(self, context)
        return TextSamples(self, context)
