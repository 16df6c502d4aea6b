"""Rows, which batches are made of. Any row can be read by its index, so resuming needs no replay of the data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from easylaunch.data.chat.packing import RECORD, ExampleRows
from easylaunch.data.iterable import IterableRows
from easylaunch.data.order import mix
from easylaunch.data.text.cache import FIRST, ID, UNTRAINED
from easylaunch.data.text.documents import IGNORED_LABEL
from easylaunch.errors import DataError

Batch = dict[str, Any]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> Batch:
        """Arrays whose first axis follows `indices`."""


class BuiltIn:
    """Base class of easylaunch's own rows in other modules. They skip the checks that a user's rows get."""


class BySource(dict[str, Any]):
    """Evaluation rows by source name. Metrics are reported for each source, and for all together."""


@dataclass(frozen=True)
class Data:
    """What a data component's `create` returns. `train` and `eval` are `Rows`, or any sequence of dicts of arrays."""

    train: Any
    eval: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    """Facts for the start-up summary."""
    eval_sets: dict[str, Rows] = field(default_factory=dict)
    """The rows of eval.sets, by name. They are reported apart from `eval`."""

    @property
    def eval_sources(self) -> dict[str, Rows]:
        if self.eval is None:
            return dict(self.eval_sets)
        return (dict(self.eval) if isinstance(self.eval, BySource) else {"": self.eval}) | self.eval_sets

    def close(self) -> None:
        if isinstance(self.train, IterableRows):
            self.train.close()


def as_data(created: Any, vocab_size: int | None = None) -> Data:
    """Converts the result of `create` to `Data`. With `vocab_size`, the token ids in a user's rows are checked."""
    data = created if isinstance(created, Data) else Data(created)
    train, held = (
        rows if rows is None or isinstance(rows, _OWN) else SequenceRows(rows, vocab_size)
        for rows in (data.train, data.eval)
    )
    if train is not None and not train:
        raise DataError("The data has no rows to train on. Give it some.")
    for rows in (train, held):
        if isinstance(rows, SequenceRows) and len(rows):  # Most faults show in a sample, before anything compiles.
            rows.take(np.arange(min(len(rows), 16)))
    return Data(train, held or None, data.notes)


def sampled_digest(rows: Rows) -> str:
    batch = rows.take(np.linspace(0, len(rows) - 1, 16, dtype=np.int64))
    content = b"".join(np.ascontiguousarray(batch[key]).tobytes() for key in sorted(batch.keys() - {RECORD}))
    return f"{len(rows)} of hash {getattr(rows, 'digest', None) or hashlib.sha256(content).hexdigest()}"[:40]


def gathered(picks: Sequence[tuple[Rows, int]]) -> Batch:
    """Builds a batch from (rows, index) pairs, in their order. All the rows must have one shape."""
    groups: dict[int, list[int]] = {}
    for place, (rows, _) in enumerate(picks):
        groups.setdefault(id(rows), []).append(place)
    batches = [picks[group[0]][0].take(np.array([picks[place][1] for place in group])) for group in groups.values()]
    order = np.argsort(np.concatenate(list(groups.values())))
    return {key: np.concatenate([batch[key] for batch in batches])[order] for key in batches[0]}


class Joined:
    """Several `Rows`, one after another."""

    def __init__(self, members: Sequence[Rows]) -> None:
        self.members = members
        self.starts = np.cumsum([0, *map(len, members)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: np.ndarray) -> Batch:
        owners = np.searchsorted(self.starts, indices, "right") - 1
        picks = zip(owners, indices, strict=True)
        return gathered([(self.members[owner], index - self.starts[owner]) for owner, index in picks])


def held_out(count: int, fraction: float | None, unit: str) -> int:
    if not fraction:
        return 0
    if (held := max(1, round(count * fraction))) >= count:
        raise DataError(f"data.eval_fraction {fraction} of {count} {unit} leaves none to train on. Give more data.")
    return held


class TokenRows:
    """Windows of `seq_len` + 1 tokens that overlap by one, so that every token is a target exactly once.

    When packed, the windows run across document boundaries. Otherwise they start anew at each of `starts`.
    """

    def __init__(self, tokens: np.ndarray, starts: np.ndarray, seq_len: int, packed: bool) -> None:
        self.tokens, self.starts, self.seq_len, self.packed = tokens, starts, seq_len, packed
        self.row_starts = np.concatenate([[0], np.cumsum(-(-np.maximum(np.diff(starts) - 1, 0) // seq_len))])

    def __len__(self) -> int:
        return int(self.row_starts[-1])

    def take(self, indices: np.ndarray) -> Batch:
        span = np.searchsorted(self.row_starts, indices, "right") - 1
        begins = self.starts[span] + (indices - self.row_starts[span]) * self.seq_len
        ends = np.minimum(begins + self.seq_len + 1, self.starts[span + 1])
        tokens = np.full((len(indices), self.seq_len + 1), UNTRAINED)
        for row, begin, end in zip(tokens, begins.tolist(), ends.tolist(), strict=True):
            row[: end - begin] = self.tokens[begin:end]
            row[end - begin : end - begin + 1] |= FIRST  # Padding is a segment of its own.
        return _batch_of(tokens, self.packed)


def _batch_of(tokens: np.ndarray, packed: bool = False) -> Batch:
    """Builds a batch from token ids that carry the token cache's flag bits.

    Unpacked rows hold one document each and get no `segments`, which lets attention take a faster path.
    """
    ids = (tokens & ID).view(np.int32)
    first = tokens[:, :-1] >= FIRST
    first[:, 0] = True
    index = np.arange(first.shape[1], dtype=np.int32)
    return {
        "inputs": ids[:, :-1],
        "targets": ids[:, 1:],
        "mask": tokens[:, 1:] < UNTRAINED,
        **({"segments": np.cumsum(first, 1, np.int32)} if packed else {}),
        "positions": index - np.maximum.accumulate(np.where(first, index, 0), 1),
    }


@dataclass(frozen=True)
class RandomRows:
    indices: range
    seq_len: int
    vocab_size: int
    seed: int

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: np.ndarray) -> Batch:
        rows = mix((self.indices.start + indices[:, None]).astype(np.uint64) ^ mix(np.array([self.seed], np.uint64)))
        noise = mix(rows + np.arange(self.seq_len + 1, dtype=np.uint64))
        return _batch_of((noise % np.uint64(self.vocab_size)).astype(np.uint32))


@dataclass(frozen=True)
class SequenceRows:
    """Wraps a user's sequence of rows. Rows with `input_ids` are converted to inputs, targets and a loss mask."""

    rows: Any
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.rows, "__len__") or not hasattr(self.rows, "__getitem__") or isinstance(self.rows, Mapping):
            kind = type(self.rows).__name__
            raise DataError(f"The data's create gave a {kind}. Return a sequence of dicts, or easylaunch.Data of two.")

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> Batch:
        first_row = self.rows[0]
        rows = [self.rows[index] for index in indices.tolist()]
        for index, row in zip(indices, rows, strict=True):
            if not isinstance(row, Mapping) or _shapes(row) != _shapes(first_row):
                raise DataError(f"data, row {index}: every row must be a dict of arrays with the shapes of row 0.")
        batch = {name: np.stack([row[name] for row in rows]) for name in first_row}
        if text := [name for name, array in batch.items() if array.dtype.kind in "OUS"]:
            raise DataError(f"data: the column {text[0]!r} is not numbers. Leave it out of the rows.")
        if self.vocab_size:
            for name in {"input_ids", "inputs", "targets"} & batch.keys():
                outside = (batch[name] < 0) | (batch[name] >= self.vocab_size)
                fault = f"{name} has an id outside the vocabulary of {self.vocab_size}. Raise model.vocab_size."
                _refuse(outside, indices, fault)
        if "input_ids" in batch and "inputs" not in batch:
            ids = batch.pop("input_ids")
            labels = batch.pop("labels", ids)
            real = batch.pop("attention_mask", 1) != 0
            trained = (labels != IGNORED_LABEL) & real
            _refuse(
                trained & (labels != ids), indices, "each label must be its own token's id, or -100. Do not shift them."
            )
            batch = _batch_of(np.where(trained, ids, ids | UNTRAINED).astype(np.uint32)) | batch
        return batch


def _refuse(faulty: np.ndarray, indices: np.ndarray, fault: str) -> None:
    if faulty.any():
        raise DataError(f"data, row {indices[np.nonzero(faulty)[0][0]]}: {fault}")


def _shapes(row: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(value) for name, value in row.items()}


_OWN = (TokenRows, RandomRows, SequenceRows, ExampleRows, Joined, IterableRows, BySource, BuiltIn)
