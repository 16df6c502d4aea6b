"""Several files of ids as one array of tokens, with no copy of them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from easylaunch.data.ids.files import IdFile
from easylaunch.data.rows import TokenRows
from easylaunch.data.text.cache import FIRST

_SEARCHED = 1 << 20


class IdCorpus:
    """Stands in for the token cache's array, of which only slices are read. Each file begins a document."""

    def __init__(self, files: Sequence[IdFile]) -> None:
        self.files = [file for file in files if file.count]
        self._offsets = [0, *itertools.accumulate(file.count for file in self.files)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: slice) -> np.ndarray:
        """The first token's flag is set only at a file's start: a row begins a segment there in any case."""
        parts = []
        at = index.start
        while at < index.stop:
            number = bisect.bisect(self._offsets, at) - 1
            file, start = self.files[number], at - self._offsets[number]
            ids = file.mapped(start, start + index.stop - at)
            ids[file.starts_within(ids, start)] |= FIRST
            if start == 0:
                ids[0] |= FIRST
            parts.append(ids)
            at += len(ids)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def starts(self) -> np.ndarray:
        return np.concatenate([at + file.all_starts() for at, file in zip(self._offsets, self.files, strict=False)])

    def document_start_near(self, at: int) -> int | None:
        """The start of the first document from `at` on, if one is close by."""
        found = np.flatnonzero(self[at - 1 : min(at + _SEARCHED, len(self))][1:] >= FIRST)
        return at + int(found[0]) if len(found) else None


class IdSpan(NamedTuple):
    """The ids of a corpus from `begin` to `end`, such as its training or evaluation split."""

    corpus: IdCorpus
    begin: int
    end: int

    @property
    def location(self) -> str:
        return "none: the ids are read where they lie"

    @property
    def starts(self) -> np.ndarray:
        starts = self.corpus.starts()
        return np.concatenate([[self.begin], starts[(starts > self.begin) & (starts < self.end)], [self.end]])

    def rows(self, seq_len: int, packing: bool) -> TokenRows:
        starts = np.array([self.begin, self.end]) if packing else self.starts
        return TokenRows(cast(np.ndarray, self.corpus), starts, seq_len, packed=packing)

    def target_counts(self) -> Iterator[int]:
        """Counts the trained tokens, chunk by chunk."""
        for at in range(self.begin, self.end - 1, _SEARCHED):
            yield int(np.count_nonzero(self.corpus[at : min(at + _SEARCHED + 1, self.end)][1:] < FIRST))
