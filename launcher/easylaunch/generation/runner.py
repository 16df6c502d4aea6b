"""What generation needs of a model: slots that each remember one sequence, and give the logits of its next token."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

Weights = dict[str, Any]
"""By stored name. A stack of layers may be a list of them, which is faster."""


class Feed(NamedTuple):
    """The tokens `ids[start:end]` go into `slot`, which holds those before them."""

    slot: int
    ids: list[int]
    start: int
    end: int
    pixels: Any = None
    """The tiles of the images among `ids`."""


class Runner(Protocol):
    chunk: int
    """The most tokens in one feed."""

    def __call__(self, feeds: Sequence[Feed]) -> Any:
        """Float32 logits [rows, vocabulary]. Padding may follow the feeds' rows. Several feeds are a token each."""

    def held(self, fed: int, length: int) -> int:
        """How many of the `fed` tokens still stand, now that a new token has made it `length`. Ask once for each."""

    def copy(self, source: int, target: int) -> None: ...

    def hold(self, weights: Weights | None) -> None:
        """Takes other weights, and empties the slots. None frees their memory."""


def bucket(size: int, most: int, least: int = 1) -> int:
    """Sizes are rounded up to powers of two, so that a few programs serve them all."""
    return min(max(1 << (size - 1).bit_length(), least), most)
