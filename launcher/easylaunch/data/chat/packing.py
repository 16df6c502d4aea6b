"""Rows of whole examples. An example is one conversation, or the two of a preference pair."""

import bisect
from collections.abc import Sequence

import numpy as np

from easylaunch.data.text.cache import ID, UNTRAINED

RECORD = "record"
"""The key of a batch's only array that is not numbers: each prompt's row, as JSON. It never goes to a device."""
_MOST_SLOTS = 16
"""The most pairs or labelled examples in a packed row of a stream."""


def pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Best-fit decreasing bin packing. Returns the row of each example."""
    rows = np.empty(len(sizes), np.int64)
    count = 0
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    order = np.argsort(-sizes, kind="stable")
    for example, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect.bisect_left(rooms, size)) == len(rooms):
            row = count
            room = capacity
            count += 1
        else:
            row = by_room[room := rooms[place]].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        rows[example] = row
        if room - size not in by_room:
            bisect.insort(rooms, room - size)
        by_room.setdefault(room - size, []).append(row)
    return rows


def packed_batch(texts_by_row: Sequence[Sequence[np.ndarray]], width: int) -> dict[str, np.ndarray]:
    """Lays texts end to end, each as a segment. A text is token ids with the token cache's flag bits."""
    inputs, targets, segments, positions = np.zeros((4, len(texts_by_row), width), np.int32)
    mask = np.zeros(inputs.shape, bool)
    for row, texts in enumerate(texts_by_row):
        at = 0
        for segment, tokens in enumerate(texts, 1):
            place = row, slice(at, at + len(tokens) - 1)
            inputs[place] = tokens[:-1] & ID
            targets[place] = tokens[1:] & ID
            mask[place] = tokens[1:] < UNTRAINED
            segments[place] = segment
            positions[place] = np.arange(len(tokens) - 1)
            at = place[1].stop
        segments[row, at:] = len(texts) + 1
    return {"inputs": inputs, "targets": targets, "mask": mask, "positions": positions, "segments": segments}


class ExampleRows:
    """Rows of whole examples. `spans` [examples, 1 or 2, 2] give each text's start and end in `tokens`.

    Each text becomes a segment. Rows are only as wide as the fullest needs, so short data is not padded to `seq_len`.
    """

    def __init__(
        self, tokens: np.ndarray, spans: np.ndarray, heads: np.ndarray, seq_len: int, packed: bool, digest: str | None
    ) -> None:
        """`heads` holds, for each example, a BOS id that replaces its first token, or -1.

        With no `digest`, the rows are one buffer of a stream, and take fixed shapes that suit every other buffer too.
        """
        self.tokens, self.spans, self.heads, self.digest = tokens, spans, heads, digest
        self.seq_len = seq_len
        self.segmented = packed or self.has_slots
        # A text's last token is only a target, so it takes no position in the row.
        self.sizes = (np.diff(spans)[..., 0] - 1).sum(1)
        needs = self._positions_needed()
        capacity = seq_len * spans.shape[1]
        least = -(-capacity // _MOST_SLOTS) if digest is None and self.has_slots else 0
        rows = pack(np.maximum(needs, least), capacity) if packed else np.arange(len(spans))
        self.order = np.argsort(rows, kind="stable")
        counts = np.bincount(rows)
        self.row_starts = np.concatenate([[0], np.cumsum(counts)])
        self.slots = int(counts.max())
        """The most examples in a row."""
        fullest = int(np.bincount(rows, needs).max())
        unit = 16 if fullest <= 128 else 64
        self.width = min(-(-fullest // unit) * unit, capacity)
        if digest is None:
            self.width = capacity
            self.slots = _MOST_SLOTS if packed and least else 1

    @property
    def has_slots(self) -> bool:
        """Whether a batch has an array of [rows, slots], with an entry for each example."""
        return bool(self.spans.shape[1] > 1)

    def _positions_needed(self) -> np.ndarray:
        return self.sizes

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    def examples(self, row: int) -> np.ndarray:
        return self.order[self.row_starts[row] : self.row_starts[row + 1]]

    def texts(self, example: int) -> list[np.ndarray]:
        texts = [self.tokens[begin:end] for begin, end in self.spans[example].tolist()]
        if (head := self.heads[example]) < 0:
            return texts
        return [np.append(head | UNTRAINED, text[1:]).astype(np.uint32) for text in texts]

    def by_slot(self, values: np.ndarray, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Lays out each example's value as [rows, slots]. An empty slot has zero."""
        found = np.zeros((len(indices), self.slots), values.dtype)
        for row, index in zip(found, indices, strict=True):
            examples = self.examples(index)
            row[: len(examples)] = values[examples]
        return found

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        texts = [[text for example in self.examples(index) for text in self.texts(example)] for index in indices]
        batch = packed_batch(texts, self.width)
        if not self.segmented:
            del batch["segments"]
        if self.spans.shape[1] > 1:
            batch["pairs"] = self.by_slot(np.broadcast_to(True, len(self.spans)), indices)
        return batch
