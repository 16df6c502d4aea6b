"""Chooses a model's attention kernel. On an accelerator, only one that has passed its check there is used."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from easylaunch.errors import ConfigError, TrainingError, first_line
from easylaunch.models import tuning
from easylaunch.parallel.activations import FEATURES, TOKENS, usable
from easylaunch.parallel.pieces import batch_devices
from easylaunch_kernels import backends
from easylaunch_kernels.backends import BACKENDS, Needs
from easylaunch_kernels.trials import Case, DeviceLost, Kernel, Timing, WrongResult, try_kernels

if TYPE_CHECKING:
    from easylaunch.context import Context

_PLAIN_JAX = "vanilla", "sdpa", "blockwise", "ring"
"""XLA compiles these as it does the rest of the model, so one that is asked for needs no check."""
_TIMED_TOKENS = 16384
"""Enough to fill an accelerator."""


def case_of(context: "Context", shape: Any, needs: Needs) -> Case:
    """The model's attention, as one device computes it."""
    group = shape.num_attention_heads // shape.num_key_value_heads
    kv_heads = max(shape.num_key_value_heads // context.mesh.shape[FEATURES], 1)
    train = context.config.train
    rows = max(min(train.batch_size // batch_devices(context.mesh), _TIMED_TOKENS // needs.length), 1)
    return Case(needs, rows, kv_heads * group, kv_heads, shape.sliding_window, train.deterministic)


def describe_fault(error: Exception) -> str:
    """In words that follow a kernel's name."""
    if isinstance(error, WrongResult):
        return f"disagrees with vanilla: {error}"
    return f"does not run: {type(error).__name__}: {first_line(error)}"


def choose_kernel(context: "Context", shape: Any, needs: Needs, key: str) -> tuple[Kernel, str]:
    """The kernel, and the reason for it. `key` is its name among the run's choices."""
    asked = shape.attention
    heads_cover = shape.num_key_value_heads % (context.mesh.shape[FEATURES] * context.mesh.shape[TOKENS]) == 0
    # An accelerator's own kernel beats the ring's, and serves if the heads can be shared out instead of the tokens.
    if asked == "auto" and usable(TOKENS) and (needs.target.platform == "cpu" or not heads_cover):
        needs = needs._replace(features=needs.features | {"sequence"})
    try:
        preferred, reason = backends.choose(asked, needs)
    except ValueError as error:
        raise ConfigError(f"model.attention: {str(error).removeprefix('attention ')}.") from None
    allowed = backends.usable(needs) if asked == "auto" else [asked]
    case = case_of(context, shape, needs._replace(features=needs.features - {"sequence"}))
    is_checked = _is_on_accelerator(context) and asked not in _PLAIN_JAX and preferred != "ring"

    earlier = Kernel(context.earlier_choices.get(key, ""), context.earlier_choices.get(f"{key}_block"))
    if earlier.backend in allowed and (not is_checked or earlier in _passing(context, case, [earlier], asked)):
        return earlier, "the run began with it"
    if not is_checked:
        tuned = [timing.kernel for timing in tuning.remembered(case) if timing.backend in allowed]
        return (tuned[0], "it was the fastest in `doctor --tune`") if tuned else (Kernel(preferred), reason)
    return _best_checked(context, case, needs, asked, allowed)


def _best_checked(context: "Context", case: Case, needs: Needs, asked: str, allowed: list[str]) -> tuple[Kernel, str]:
    names = [name for name, _ in backends.candidates(needs)] if asked == "auto" else [asked]
    kernels = [Kernel(name, size) for name in names for size in _block_sizes(name, case.needs.length)]
    passing = [kernel for kernel in _passing(context, case, kernels, asked) if kernel.backend in allowed]
    if not passing:
        return Kernel("vanilla"), "no other back end has passed its check"
    if case.deterministic:  # Timings vary, and so would the run's rounding.
        first = next((kernel for kernel in kernels if kernel in passing), Kernel("vanilla"))
        return first, "the first to pass its check, for train.deterministic"
    return passing[0], "the fastest to pass its check" if asked == "auto" else "it was asked for, and passed its check"


def _is_on_accelerator(context: "Context") -> bool:
    """One that is here, and not only planned for."""
    device = context.mesh.devices.flat[0]
    return device.platform != "cpu" and device in jax.devices()


def _block_sizes(name: str, length: int) -> list[int | None]:
    """What fits a TPU's on-chip memory shows only when it compiles. The others' own block sizes suit every device."""
    return [None, *BACKENDS[name].block_sizes_for(length)] if name == "splash" else [None]


def _passing(context: "Context", case: Case, kernels: Sequence[Kernel], asked: str) -> list[Kernel]:
    """The kernels that are right on every host, the fastest first. `doctor --tune` may have added to them."""
    timings, faults = _timings(case, kernels)
    by_host = context.hosts.share("attention", {"timings": timings, "faults": faults})
    seconds = [{Kernel(*kernel): time for time, *kernel in host["timings"]} for host in by_host]
    passing = [kernel for kernel in seconds[0] if all(kernel in host for host in seconds)]
    all_faults = list(dict.fromkeys(fault for host in by_host for fault in host["faults"]))
    if asked != "auto" and not any(kernel.backend == asked for kernel in passing):
        raise ConfigError(*(f"model.attention: {fault}. Use auto, or another back end." for fault in all_faults))
    for fault in all_faults:
        context.log.warning(f"The attention back end {fault}. It is passed over.")
    return sorted(passing, key=lambda kernel: max(host[kernel] for host in seconds))


def _timings(case: Case, kernels: Sequence[Kernel]) -> tuple[list[Timing], list[str]]:
    """This host's timings and faults. A fault may be temporary, and a user's kernel may change: both are retried."""
    known = [timing for timing in tuning.remembered(case) if timing.backend in backends.BUILT_IN]
    if not (untried := [kernel for kernel in kernels if kernel not in {timing.kernel for timing in known}]):
        return known, []
    try:
        timings, faults = try_kernels(case, untried)
    except DeviceLost as lost:
        advice = "Name another back end in model.attention; blockwise needs no kernel."
        raise TrainingError(f"An attention kernel has crashed the device, one of: {lost}. {advice}") from lost
    with contextlib.suppress(OSError):
        tuning.remember(case, known + timings)
    return known + timings, [f"{kernel} {describe_fault(error)}" for kernel, error in faults.items()]
