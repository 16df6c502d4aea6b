"""Where a run stands in each source of its data, as a checkpoint holds it.

A source has an endless order of rows, which its seed fixes. A branch or a fork that reads the same source goes on in
that order, whether the source is read alone or in a mix, and under whichever name.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

IteratorState = dict[str, list[Any]]
"""Iterator state, as JSON: for each reader, the position to resume from. The first number counts the rows before it."""


@dataclass(frozen=True)
class SourcePosition:
    name: str
    """The source's name in a mix. Empty for data that is no mix."""
    identity: str
    """A hash that is the same wherever these rows are read. For a stream, wherever these files are."""
    seed: int
    place: int = 0
    """The place in the source's order that follows every row taken so far."""
    origin: int = 0
    """The place from which this run counts its epochs."""
    readers: int = 0
    """The number of a stream's readers. 0 for a source that is not streamed."""
    buffering: str = ""
    """For a stream, a hash of how its documents become rows."""
    iterator_state: IteratorState = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """The part of a mix that has one set of weights."""

    start: int
    """The place in the mix at which it begins."""
    weights: dict[str, float]
    counts: dict[str, list[int]]
    """For each source, the rows that each of the mix's readers has taken before."""


@dataclass(frozen=True)
class DataPosition:
    sources: list[SourcePosition]
    stage: Stage | None = None
    dropped: list[SourcePosition] = field(default_factory=list)
    """Sources that an earlier run read and this one does not. A later branch may take them up again."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any], iterator_state: IteratorState) -> "DataPosition":
        """`iterator_state` is that of all the hosts, which a checkpoint holds apart."""
        sources = [
            SourcePosition(**one | {"iterator_state": iterator_state_of(one["name"], iterator_state)})
            for one in stored["sources"]
        ]
        dropped = [SourcePosition(**one) for one in stored["dropped"]]
        return cls(sources, stored["stage"] and Stage(**stored["stage"]), dropped)

    def matched(self, fresh: list[SourcePosition]) -> tuple[dict[str, SourcePosition], list[SourcePosition]]:
        """The stored position of each of the `fresh` sources that has one, by name, and the positions left over."""
        left = [*self.sources, *self.dropped]
        found: dict[str, SourcePosition] = {}
        for needs_same_name in (True, False):  # A mix may have the same data under two names.
            for source in (one for one in fresh if one.name not in found):
                same = (one for one in left if one.identity == source.identity)
                if match := next((one for one in same if one.name == source.name or not needs_same_name), None):
                    left.remove(match)
                    found[source.name] = match
        return found, left


def iterator_state_of(name: str, iterator_state: IteratorState) -> IteratorState:
    """One source's part of an iterator state."""
    return {key.rpartition("/")[2]: at for key, at in iterator_state.items() if key.rpartition("/")[0] == name}
