"""Builds the rows of streamed data from its settings."""

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from easylaunch.context import Context
from easylaunch.data.batches import MANY_EPOCHS, repeat_warning
from easylaunch.data.files import paths
from easylaunch.data.files.sources import Source
from easylaunch.data.iterable import blank
from easylaunch.data.order import shuffled
from easylaunch.data.position import SourcePosition
from easylaunch.data.rows import Data, Joined, Rows, sampled_digest
from easylaunch.data.settings import Files
from easylaunch.data.streaming.shards import Position, identity
from easylaunch.data.streaming.shared_rows import read_once
from easylaunch.data.streaming.streams import Documents, Stream, StreamSource, size_of
from easylaunch.data.text.documents import TextChunk
from easylaunch.errors import ConfigError, DataError
from easylaunch.reporting.log import Log

_MOST_READERS, _FILES_EACH = 32, 4
_MOST_EVALUATED = 1 << 26
"""The most evaluation tokens, if eval.max_batches is not set. They are kept in memory."""
_MOST_SCANNED = 250_000
"""The most documents that are read, at every start, to find the evaluation rows of data.eval_fraction."""
_MOST_SAMPLED, _BYTES_PER_TOKEN = 1 << 27, 8
"""The most bytes that are read to sample eval.max_batches from, unless that many batches need more."""
_FEWEST_SAMPLED_FILES, _MOST_SAMPLED_FILES = 16, 256
_GOLDEN = 0.6180339887


class RunningCounts:
    """Counts a stream's rows of each kind, and warns at the first and then at each power of ten."""

    def __init__(self, log: Log, warnings: Mapping[str, str]) -> None:
        self._log = log
        self._warnings = warnings
        self._totals = collections.Counter[str]()

    def add(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            before = self._totals[name]
            self._totals[name] += count
            # Warns when the total gains a digit. It is multiplied by ten so that going from 0 to 1 counts too.
            if len(str(10 * self._totals[name])) > len(str(10 * before)):
                self._log.warning(f"{self._totals[name]:,} of the rows read so far {self._warnings[name]}")


def buffered_sources(buffer: Documents) -> list[Source]:
    """Groups a buffer's consecutive documents by shard into sources. Plain text gives a source with a size, no rows."""
    sources = []
    for _, group in itertools.groupby(buffer, lambda document: id(document[0])):
        (shard, *_), records = zip(*group, strict=True)
        sources.append(Source(shard.name, "", 1) if isinstance(records[0], TextChunk) else shard.holding(records))
    return sources


def streamed_data(
    settings: Files, context: Context, columns: Sequence[str], encode: Callable[[Documents], Rows | None]
) -> Data:
    paths.check_paths(settings, context.training)
    fraction = settings.eval_fraction or 0
    lock = threading.Lock()
    skipped = itertools.count(1)
    has_warned = threading.Event()

    def on_fault(fault: DataError) -> None:
        if not settings.skip_faulty_rows:
            advice = "A run cannot resume from edited files: to go on without such rows, set data.skip_faulty_rows."
            raise DataError(f"{fault} {advice}") from None
        if str(count := next(skipped)).rstrip("0") == "1":
            context.log.warning(f"Faulty row number {count:,} is left out. {fault}")

    def is_sound(document: Any) -> bool:
        try:
            encode([document])
        except DataError as fault:
            on_fault(fault)
            return False
        return True

    def rows_of(documents: Documents) -> Rows | None:
        with lock:  # A tokenizer uses all the cores for one buffer.
            with contextlib.suppress(DataError):
                return encode(documents)
            return encode(list(filter(is_sound, documents)))

    def is_held(shard: int, record: int) -> bool:
        phase = shard * _GOLDEN % 1 + 1e-9  # So that files of a few records have their share too.
        return math.floor(record * fraction + phase) > math.floor((record - 1) * fraction + phase)

    def on_epoch(epoch: int) -> None:
        if epoch >= MANY_EPOCHS and not has_warned.is_set():
            has_warned.set()
            context.log.warning(repeat_warning(f"The stream has made {epoch:,} epochs over its data"))

    def source_of(key: str, split: str | None = None) -> StreamSource:
        return StreamSource(key, paths.shards_of(settings, context, key, split), columns, rows_of, on_fault)

    train = None
    held = None
    notes: dict[str, Any] = {}
    if context.training or fraction:
        whole = source_of("data.path")
        held = replace(whole, key="data.eval_fraction", wanted=is_held) if fraction else None
    if context.training:
        source = replace(whole, wanted=lambda *record: not is_held(*record), on_epoch=on_epoch)
        num_readers = _num_readers(settings, context.config.train.batch_size, len(source.shards))
        # Most faults show in the first rows, before anything compiles.
        sample = _read_at_start(source, settings, 1, lambda _: None)
        buffering = f"{settings.shuffle_buffer} {fraction} {sampled_digest(sample)}"
        start = SourcePosition("", identity(source.shards), context.seed, readers=num_readers, buffering=buffering)
        train = Stream(
            source, blank(sample), settings.shuffle_buffer, start, functools.partial(_sampled, source, settings)
        )
        notes = {"files streamed": len(source.shards), "cursors": num_readers}
    if key := paths.evaluation_key(settings):
        held = source_of(key, settings.eval_split)
    return Data(train, _evaluated(held, settings, context) if held else None, notes)


def _sampled(source: StreamSource, settings: Files, count: int) -> Rows:
    documents = functools.partial(_sample, source, 16 * count, _MOST_SAMPLED // 4)
    return _read_at_start(source, settings, count, lambda _: None, 1024, sample=documents)


def _num_readers(settings: Files, batch_size: int, shards: int) -> int:
    """The number of readers. By default each gets several files, so that all end an epoch at about the same time."""
    if (settings.cursors or 1) > max(shards, 1):
        raise ConfigError(f"data.cursors {settings.cursors} is more than the {shards} files. Lower it.")
    most = max(min(shards // _FILES_EACH, _MOST_READERS), 1)
    return settings.cursors or max(count for count in range(1, most + 1) if batch_size % count == 0)


def _evaluated(source: StreamSource, settings: Files, context: Context) -> Rows:
    batches = context.config.eval.max_batches
    count = batches * context.config.train.batch_size if batches else math.ceil(_MOST_EVALUATED / settings.seq_len)
    with context.log.task("Reading the evaluation data", count) as advance:
        most = math.ceil(_MOST_SCANNED * settings.eval_fraction) if settings.eval_fraction else None
        budget = max(_MOST_SAMPLED, _BYTES_PER_TOKEN * count * settings.seq_len)
        documents = functools.partial(_sample, source, most or _MOST_SCANNED, budget) if batches else None
        rows = _read_at_start(source, settings, count, advance, 1024, most, documents)
    if not batches and len(rows) >= count:
        context.log.warning(f"{source.key}: only the first {len(rows):,} rows are evaluated. Set eval.max_batches.")
    return rows


def _read_at_start(
    source: StreamSource,
    settings: Files,
    count: int,
    advance: Callable[[float], None],
    at_once: int = 16,
    most: int | None = None,
    sample: Callable[[], Iterator[Documents]] | None = None,
) -> Rows:
    """Reads rows that every process needs: from the first `most` documents, or from `sample` if it is given.

    The hub limits requests, so for hub data one process reads and sends the rows to the others.
    """

    def read() -> Rows:
        return _enough_rows(source, sample() if sample else _in_order(source, at_once, most), count, advance)

    names = [shard.name for shard in source.shards]
    if not any(name.startswith("hf://") for name in names):
        return read()
    return read_once(["first rows", source.key, names, repr(settings), count, at_once], read)


def _in_order(source: StreamSource, at_once: int, most: int | None) -> Iterator[Documents]:
    def documents() -> Iterator[Any]:
        for index, shard in enumerate(source.shards):
            yield from ((shard, item) for _, item in source.records(index, Position()))

    found = itertools.islice(documents(), most)
    while batch := list(itertools.islice(found, at_once)):
        yield batch


def _sample(source: StreamSource, most_documents: int, most_bytes: int) -> Iterator[Documents]:
    """Yields batches of documents, sampled with a fixed seed.

    If the data exceeds the limits, the sample comes from the starts of randomly chosen files.
    """
    files = shuffled(np.arange(len(source.shards)), len(source.shards), 0)[:_MOST_SAMPLED_FILES].tolist()
    found: Documents = []
    for index, shard_index in enumerate(files):
        sharers = min(len(files) - index, _FEWEST_SAMPLED_FILES)
        start = len(found)
        size = 0
        for _, item in itertools.islice(source.records(shard_index, Position()), -(-most_documents // sharers)):
            if isinstance(item, TextChunk):  # A chunk of plain text is scored without the one before it.
                item = item._replace(before="")
            found.append((source.shards[shard_index], item))
            if (size := size + size_of(cast(Any, item)[1])) > most_bytes / sharers:
                break
        most_documents -= len(found) - start
        most_bytes -= size
        if most_documents <= 0 or most_bytes <= 0:
            break
    order = shuffled(np.arange(len(found)), len(found), 0).tolist() if found else []
    for start in range(0, len(order), 1024):
        yield [found[index] for index in sorted(order[start : start + 1024])]


def _enough_rows(
    source: StreamSource, batches: Iterator[Documents], count: int, advance: Callable[[float], None]
) -> Rows:
    """Encodes batches of documents until there are at least `count` rows, or the data runs out."""
    found: list[Rows] = []
    total = 0
    unusable = 0
    while total < count and unusable < 10_000 and (batch := next(batches, None)):
        rows = source.rows_of(batch)
        unusable = 0 if rows else unusable + len(batch)
        if rows:
            found.append(rows)
            total += len(rows)
            advance(len(rows))
    if not found:
        names = ", ".join(shard.name for shard in source.shards[:3]) or "an empty list"
        raise DataError(f"{source.key}: there is nothing to learn from in {names}. Give data that has some.")
    return Joined(found)
