"""Builds the rows of streamed data from its settings."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from easylaunch.context import Context
from easylaunch.data import files
from easylaunch.data.documents import Piece
from easylaunch.data.endless import blank
from easylaunch.data.rows import Data, Joined, Rows
from easylaunch.data.settings import Files
from easylaunch.data.shards import Position
from easylaunch.data.shared_rows import read_once
from easylaunch.data.sources import Source
from easylaunch.data.streams import Documents, Reading, Stream
from easylaunch.errors import ConfigError, DataError

_MOST_CURSORS, _FILES_EACH = 32, 4
_MOST_EVALUATED = 1 << 26
"""Tokens. They are kept in memory."""
_MOST_SCANNED = 250_000
"""Documents that are read, at every start, to find those of data.eval_fraction."""
_GOLDEN = 0.6180339887


def buffered_sources(buffer: Documents) -> list[Source]:
    """A piece of plain text has a size and no rows."""
    return [Source(shard.name, "", 1) if isinstance(one, Piece) else shard.holding([one]) for shard, one in buffer]


def streamed_data(
    settings: Files, context: Context, columns: Sequence[str], encode: Callable[[Documents], Rows | None]
) -> Data:
    files.check_paths(settings, context.training)
    fraction, lock, skipped = settings.eval_fraction or 0, threading.Lock(), itertools.count(1)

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

    def reading_of(key: str, split: str | None = None) -> Reading:
        return Reading(key, files.shards_of(settings, context, key, split), columns, rows_of, on_fault)

    train, held, notes = None, None, dict[str, Any]()
    if context.training or fraction:
        whole = reading_of("data.path")
        held = replace(whole, key="data.eval_fraction", wanted=is_held) if fraction else None
    if context.training:
        reading = replace(whole, wanted=lambda *record: not is_held(*record))
        cursors = _cursors(settings, context.config.train.batch_size, len(reading.shards))
        # Most faults show in the first rows, before anything compiles.
        sample = _read_at_start(reading, settings, 1, lambda _: None)
        train = Stream(reading, blank(sample), cursors, settings.shuffle_buffer, context.seed)
        notes = {"files streamed": len(reading.shards), "cursors": cursors}
    if key := files.evaluation_key(settings):
        held = reading_of(key, settings.eval_split)
    return Data(train, _evaluated(held, settings, context) if held else None, notes)


def _cursors(settings: Files, batch_size: int, shards: int) -> int:
    """With several files each, the cursors reach the end of an epoch at about the same time."""
    if (settings.cursors or 1) > max(shards, 1):
        raise ConfigError(f"data.cursors {settings.cursors} is more than the {shards} files. Lower it.")
    most = max(min(shards // _FILES_EACH, _MOST_CURSORS), 1)
    return settings.cursors or max(count for count in range(1, most + 1) if batch_size % count == 0)


def _evaluated(reading: Reading, settings: Files, context: Context) -> Rows:
    batches = context.config.eval.max_batches
    count = batches * context.config.train.batch_size if batches else math.ceil(_MOST_EVALUATED / settings.seq_len)
    with context.log.task("Reading the evaluation data", count) as advance:
        most = math.ceil(_MOST_SCANNED * settings.eval_fraction) if settings.eval_fraction else None
        rows = _read_at_start(reading, settings, count, advance, 1024, most)
    if not batches and len(rows) >= count:
        context.log.warning(f"{reading.key}: only the first {len(rows):,} rows are evaluated. Set eval.max_batches.")
    return rows


def _read_at_start(
    reading: Reading,
    settings: Files,
    count: int,
    advance: Callable[[float], None],
    at_once: int = 16,
    most: int | None = None,
) -> Rows:
    """Every process needs the same first rows. The hub limits requests, so there one process reads for all."""
    read = functools.partial(_first_rows, reading, count, advance, at_once, most)
    names = [shard.name for shard in reading.shards]
    if not any(name.startswith("hf://") for name in names):
        return read()
    return read_once(["first rows", reading.key, names, repr(settings), count, at_once], read)


def _first_rows(reading: Reading, count: int, advance: Callable[[float], None], at_once: int, most: int | None) -> Rows:
    """At least `count`, if there are that many, in the files' order, from at `most` so many documents."""

    def documents() -> Iterator[Any]:
        for number, shard in enumerate(reading.shards):
            yield from ((shard, item) for _, item in reading.records(number, Position()))

    found, parts, total, barren = itertools.islice(documents(), most), list[Rows](), 0, 0
    while total < count and barren < 10_000 and (batch := list(itertools.islice(found, at_once))):
        rows = reading.rows_of(batch)
        barren = 0 if rows else barren + len(batch)
        if rows:
            parts, total = [*parts, rows], total + len(rows)
            advance(len(rows))
    if not parts:
        names = ", ".join(shard.name for shard in reading.shards[:3]) or "an empty list"
        raise DataError(f"{reading.key}: there is nothing to learn from in {names}. Give data that has some.")
    return Joined(parts)
