"""The attention back ends, what each of them can do, and which one suits a call."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from easylaunch_kernels.target import Target

FEATURES = frozenset({"bidirectional", "segments", "window", "soft_cap"})
MOST_FUSED_BLOCKS = 4
"""The most key blocks for splash's fused backward pass, which keeps a dq for each of them."""
Function = Callable[..., Array]
"""`function(q, k, v, segments, scoring, tuning)`. A call with attention sinks also gets the keyword `sinks`."""


class Needs(NamedTuple):
    """What a call asks of a back end."""

    target: Target
    dtype: str
    length: int
    head_size: int
    features: frozenset[str] = frozenset()
    """A subset of FEATURES, plus "sinks", and "sequence" if the sequence must stay sharded across devices."""
    interpret: bool = False


class Caller(NamedTuple):
    file: str
    is_script: bool
    """Whether the call is at the top level of a file outside any package, so that running the file repeats it."""


@dataclass(frozen=True)
class Backend:
    function: Function
    features: frozenset[str] = frozenset()
    platform: str | None = None
    """The only platform that the back end runs on, or None if it runs on any."""
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    largest_head: int | None = None
    block_sizes: tuple[int, ...] = ()
    """The block sizes worth timing."""
    largest_head_before_hopper: int | None = None
    most_blocks: int | None = None
    """A block size is not timed if it would split a row into more blocks than this."""
    registered_by: tuple[Caller, ...] = ()
    """The calls that led to `register_backend`, innermost first. A launcher finds the file to save among them."""

    def block_sizes_for(self, length: int) -> list[int]:
        fewest_tokens = length / self.most_blocks if self.most_blocks else 0
        return [size for size in self.block_sizes if fewest_tokens <= size < 2 * length]

    def objection(self, needs: Needs) -> str | None:
        """Why the back end cannot meet `needs`, as a phrase to put after its name. None if it can."""
        if self.platform and not needs.interpret:
            if self.platform != needs.target.platform:
                return f"needs a {self.platform.upper()}"
            if self.platform == "gpu" and needs.target.compute_capability < 8:
                return "needs an NVIDIA GPU from Ampere on"
            is_too_large = needs.head_size > (self.largest_head_before_hopper or needs.head_size)
            if is_too_large and needs.target.compute_capability < 9:
                return f"takes heads of at most {self.largest_head_before_hopper} before Hopper"
        if lacking := needs.features - self.features:
            return f"lacks {', '.join(sorted(lacking))}"
        if needs.dtype not in self.dtypes:
            return f"takes only {' and '.join(self.dtypes)}"
        if self.largest_head and needs.head_size > self.largest_head:
            return f"takes heads of at most {self.largest_head}"
        return None


def _on_demand(module: str, name: str) -> Function:
    """Imports a back end on its first call. Pallas is slow to import, and a CPU never needs it."""

    def function(*arguments: Any, **sinks: Array) -> Array:
        attend = getattr(importlib.import_module(f"easylaunch_kernels.{module}"), f"{name}_attention")
        return attend(*arguments, **sinks)

    return function


_HALF, _NO_CAP, _ALL = ("bfloat16", "float16"), FEATURES - {"soft_cap"}, FEATURES | {"sinks"}
BACKENDS = {
    "vanilla": Backend(_on_demand("vanilla", "vanilla"), _ALL),
    "sdpa": Backend(_on_demand("fused", "sdpa"), _NO_CAP),
    "blockwise": Backend(_on_demand("blockwise", "blockwise"), _ALL, block_sizes=(64, 128, 256, 512, 1024)),
    "flash": Backend(_on_demand("flash", "flash"), _ALL, "gpu", largest_head=512, block_sizes=(32, 64, 128, 256)),
    "cudnn": Backend(_on_demand("fused", "cudnn"), _NO_CAP, "gpu", _HALF, 256, largest_head_before_hopper=128),
    "splash": Backend(
        _on_demand("splash", "splash"),
        _ALL,
        "tpu",
        ("float32", "bfloat16"),
        256,
        (512, 1024, 2048),
        most_blocks=MOST_FUSED_BLOCKS,
    ),
    "ring": Backend(_on_demand("ring", "ring"), _ALL | {"sequence"}),
}
BUILT_IN = frozenset(BACKENDS)


def register_backend(
    name: str,
    function: Function,
    features: Iterable[str] = (),
    *,
    platform: str | None = None,
    dtypes: tuple[str, ...] = Backend.dtypes,
    largest_head: int | None = None,
    block_sizes: tuple[int, ...] = (),
) -> None:
    """Registers `function(q, k, v, segments, scoring, tuning)`. Calls that need more than `features` are refused.

    It must compute what `vanilla` does: a back end changes the speed of attention, and never its result.
    """
    if name in BUILT_IN or name == "auto":
        raise ValueError(f"{name!r} is a built-in back end. Choose another name")
    if unknown := set(features) - (known := _ALL | {"sequence"}):
        raise ValueError(f"unknown feature {unknown.pop()!r}. The features are {', '.join(sorted(known))}")
    callers = tuple(
        Caller(frame.f_code.co_filename, frame.f_code.co_name == "<module>" and not frame.f_globals.get("__package__"))
        for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    BACKENDS[name] = Backend(
        function, frozenset(features), platform, dtypes, largest_head, block_sizes, registered_by=callers
    )


def usable(needs: Needs) -> list[str]:
    return [name for name, backend in BACKENDS.items() if backend.objection(needs) is None]


def candidates(needs: Needs) -> list[tuple[str, str]]:
    """The back ends that `auto` considers, each with its reason. The likeliest to be fastest comes first."""
    # Longer packed rows seldom have few enough documents for cuDNN's offsets.
    takes_offsets = needs.target.compute_capability >= 9 and needs.length <= 16384
    is_two_sided = {"bidirectional", "window"} <= needs.features
    suits_cudnn = not is_two_sided and (takes_offsets or "segments" not in needs.features)
    # cuDNN's backward pass takes heads above 128 only on some GPUs.
    preferences = [
        ("ring", "sequence" in needs.features, "the sequence is spread over devices"),
        ("cudnn", suits_cudnn and needs.head_size <= 128, "NVIDIA's own kernel, which takes this mask as it is"),
        ("flash", True, "it skips masked blocks, and cuDNN does not suit this mask, head size or dtype"),
        ("splash", needs.length >= 128, "the TPU's own kernel"),
        ("blockwise", True, "no accelerator kernel suits, and it skips masked blocks in linear memory"),
    ]
    native = usable(needs._replace(interpret=False))
    return [(name, reason) for name, suits, reason in preferences if suits and name in native]


def choose(name: str, needs: Needs) -> tuple[str, str]:
    """Resolves `name`, which may be auto, to a back end and a reason. Raises ValueError if it cannot meet `needs`."""
    able = usable(needs)
    if name in able:
        return name, "it was asked for"
    if name == "auto" and able:
        return candidates(needs)[0]
    if name in BACKENDS:
        fault = BACKENDS[name].objection(needs)
    elif name == "auto":
        fault = "finds none"
    else:
        fault = "is unknown"
    raise ValueError(f"attention back end {name!r} {fault}. Use one of: {', '.join(able)}")
