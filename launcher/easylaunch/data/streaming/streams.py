"""A stream is read by several readers in parallel (`data.cursors`). Each reads some of the files, a buffer at a time.

A reader fills a buffer with documents, turns them into rows, and serves those shuffled while it reads the next buffer
in the background. So a checkpoint needs only the position where each reader's current buffer began.
"""

import collections
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from easylaunch.data.iterable import IterableRows
from easylaunch.data.order import shuffled
from easylaunch.data.position import DataPosition, IteratorState, SourcePosition, Stage
from easylaunch.data.rows import Batch, Rows, gathered
from easylaunch.data.streaming.shards import Position, Record, Shard
from easylaunch.data.text.documents import TextChunk
from easylaunch.errors import DataError

Documents = list[tuple[Shard, Any]]
_BYTES_EACH = 1 << 13
"""Limits a buffer of long documents: it ends early at this many bytes times its capacity in documents."""
_MOST_UNUSABLE = 10_000
"""A stream fails after this many documents in a row that give nothing to train on."""


@dataclass(frozen=True)
class StreamSource:
    """The shards and columns that a stream reads, and how its documents become rows."""

    key: str
    shards: Sequence[Shard]
    columns: Sequence[str]
    rows_of: Callable[[Documents], Rows | None]
    on_fault: Callable[[DataError], None]
    """Called for a bad row. If it does not raise, the row is skipped."""
    wanted: Callable[[int, int], bool] = lambda *_: True
    """Whether to use a record, given the shard's index and the record's number in it."""
    on_epoch: Callable[[int], None] = lambda _: None
    """Called with the number of each epoch that a reader begins, after the first."""

    def records(self, shard: int, at: Position) -> Iterator[Record]:
        for position, item in self.shards[shard].read(self.columns, at):
            if not self.wanted(shard, position.records):
                continue
            if isinstance(item, DataError):
                self.on_fault(item)
            elif isinstance(item, TextChunk) and not self.wanted(shard, position.records - 1):
                yield position, item._replace(before="")  # After a gap, a new document starts.
            else:
                yield position, item


class ReaderState(NamedTuple):
    rows: int = 0
    files: int = 0
    """The number of files that the reader has finished."""
    position: Position = Position()

    @property
    def progress(self) -> float:
        return self.files + self.position.share


class Buffer(NamedTuple):
    start: ReaderState
    end: ReaderState
    rows: Rows | None
    order: np.ndarray


def size_of(value: Any) -> int:
    """A value's approximate size in bytes."""
    if isinstance(value, dict) or (isinstance(value, list) and value and not isinstance(value[0], int)):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes | list | np.ndarray):
        return len(value)
    return 3 * getattr(value, "width", 0) * getattr(value, "height", 0)  # A PIL image. Anything else counts as 0.


class Stream(IterableRows):
    is_streamed = True

    def __init__(
        self, source: StreamSource, blank: Batch, buffer: int, start: SourcePosition, sample: Callable[[int], Rows]
    ) -> None:
        """`start` has the stream's identity, seed and number of readers. `sample` gives about so many of its rows."""
        self.source, self._blank, self._buffer, self._start, self.sample = source, blank, buffer, start, sample
        self.workers = ThreadPoolExecutor(4, "stream")
        self.closed = threading.Event()
        self._start_readers(start)

    def _start_readers(self, position: SourcePosition) -> None:
        self.num_readers, self.seed = position.readers, position.seed
        self.capacity = math.ceil(self._buffer / self.num_readers)
        self._readers = [_Reader(self, index, ReaderState()) for index in range(self.num_readers)]

    def take(self, places: np.ndarray) -> Batch:
        rows, readers = np.divmod(places, self.num_readers)
        for reader in np.unique(readers):
            self._readers[reader].read_ahead()
        found = [self._readers[reader].find(row) for reader, row in zip(readers, rows.tolist(), strict=True)]
        return gathered(found) if found else self._blank

    def forget(self, place: int) -> None:
        for reader in self._readers:
            reader.forget(place // self.num_readers)

    def iterator_state(self) -> IteratorState:
        return {str(one.index): [one.state.rows, one.state.files, *one.state.position] for one in self._readers}

    def seek(self, iterator_state: IteratorState) -> None:
        for index, (rows, files, *position) in iterator_state.items():
            self._readers[int(index)] = _Reader(self, int(index), ReaderState(rows, files, Position(*position)))

    def position(self, place: int) -> DataPosition:
        return DataPosition([replace(self._start, seed=self.seed, readers=self.num_readers, place=place)])

    def restore_position(self, place: int, sources: Mapping[str, SourcePosition], stage: Stage | None) -> None:
        if (position := sources.get("")) is None:
            return
        self._start_readers(position)
        self.seek(position.iterator_state)

    def epochs(self, place: int) -> dict[str, float]:
        """The epochs up to `place`, estimated from the readers that this host runs."""
        known = [reader.progress(place / self.num_readers) for reader in self._readers if reader.is_read]
        return {"epoch": float(np.mean(known or [0.0])) * self.num_readers / len(self.source.shards)}

    def close(self) -> None:
        self.closed.set()
        self.workers.shutdown(wait=False, cancel_futures=True)


class _Reader:
    """One reader of a stream. The readers take turns at the files of an endless sequence of shuffles."""

    def __init__(self, stream: Stream, index: int, state: ReaderState) -> None:
        self.stream, self.index = stream, index
        self.state = state
        """Where the first buffer that is still needed starts."""
        self._buffers: collections.deque[Buffer] = collections.deque()
        self._next: Future[Buffer] | None = None
        self._records: Iterator[Record] | None = None

    @property
    def is_read(self) -> bool:
        return self._next is not None

    def read_ahead(self) -> None:
        if self._next is None:
            self._next = self.stream.workers.submit(self._read, self._buffers[-1].end if self._buffers else self.state)

    def find(self, row: int) -> tuple[Any, int]:
        if row < self.state.rows:
            raise DataError(f"{self.stream.source.key}: a stream cannot go back. Do not lower the state's cursor.")
        while not self._buffers or self._buffers[-1].end.rows <= row:
            assert self._next is not None
            self._buffers.append(self._next.result())
            self._next = None
            self.read_ahead()
        buffer = next(one for one in self._buffers if row < one.end.rows)
        return buffer.rows, buffer.order[row - buffer.start.rows]

    def forget(self, row: int) -> None:
        while self._buffers and self._buffers[0].end.rows <= row:
            self.state = self._buffers.popleft().end

    def progress(self, row: float) -> float:
        for start, end, *_ in self._buffers:
            if row <= end.rows:
                return float(np.interp(row, [start.rows, end.rows], [start.progress, end.progress]))
        return self.state.progress

    def _epoch_and_shard(self, files: int) -> tuple[int, int]:
        """The epoch and the shard that this reader reads after it has finished `files` files."""
        shards = self.stream.source.shards
        place = files * self.stream.num_readers + self.index
        return place // len(shards), int(shuffled(np.array([place]), len(shards), self.stream.seed)[0])

    def _read(self, start: ReaderState) -> Buffer:
        """Reads the next buffer, skipping any that yields no rows."""
        stream = self.stream
        at = start
        seen = 0
        while not stream.closed.is_set():
            documents, at = self._documents(at)
            if rows := documents and stream.source.rows_of(documents):
                seed = (stream.seed + (start.rows * stream.num_readers + self.index) * 2**32) % 2**64
                order = shuffled(np.arange(len(rows)), len(rows), seed)
                return Buffer(start, at._replace(rows=start.rows + len(rows)), rows, order)
            seen += len(documents)
            if seen > _MOST_UNUSABLE or at.files - start.files > 8 * len(stream.source.shards):
                break
        first = stream.source.shards[self._epoch_and_shard(start.files)[1]].name
        fault = f"there is nothing to train on in {seen:,} documents in a row, from {first} on"
        raise DataError(f"{stream.source.key}: {fault}. Look at the data, and at data.seq_len.")

    def _documents(self, at: ReaderState) -> tuple[Documents, ReaderState]:
        """Reads one buffer's documents. A buffer ends at the end of an epoch, so it never holds a document twice."""
        stream = self.stream
        epoch, shard = self._epoch_and_shard(at.files)
        documents = Documents()
        size = 0
        while len(documents) < stream.capacity and size < stream.capacity * _BYTES_EACH and not stream.closed.is_set():
            self._records = self._records or stream.source.records(shard, at.position)
            if record := next(self._records, None):
                at = at._replace(position=record[0])
                size += size_of(cast(Any, record[1])[1])
                documents.append((stream.source.shards[shard], record[1]))
                continue
            at = ReaderState(at.rows, at.files + 1)
            self._records = None
            next_epoch, shard = self._epoch_and_shard(at.files)
            if next_epoch != epoch:
                stream.source.on_epoch(next_epoch)
                break
        return documents, at
