"""Applies data.transform and data.max_rows to rows as they are read."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from easylaunch.config.functions import code_digest
from easylaunch.data.files.readers import transformed_row
from easylaunch.data.files.sources import Source
from easylaunch.data.files.tables import EVERY_COLUMN, Row
from easylaunch.data.streaming.shards import Position, Record, Shard
from easylaunch.data.text.documents import Ids, TextChunk
from easylaunch.errors import DataError

Transform = Callable[[Any], Any]


def _no_rows(name: str, key: str) -> DataError:
    return DataError(f"{key} needs rows, and {name} has none. Give JSON Lines, CSV or Parquet, or remove the key.")


def transformed_sources(sources: list[Source], transform: Transform) -> list[Source]:
    digest = code_digest(transform)

    def rows(source: Source, columns: Sequence[str]) -> Iterator[Row]:
        assert source.rows is not None
        for where, row in source.rows([*columns, EVERY_COLUMN]):
            if (result := transformed_row(transform, where, row)) is not None:
                yield where, result

    return [
        replace(source, digest=f"{source.digest} {digest}", rows=functools.partial(rows, source))
        for source in _with_rows(sources, "data.transform")
    ]


def _with_rows(sources: list[Source], key: str) -> list[Source]:
    if odd := [source for source in sources if source.rows is None and source.size]:
        raise _no_rows(odd[0].name, key)
    return [source for source in sources if source.rows]


def capped_sources(sources: list[Source], most: int) -> list[Source]:
    """The sources with only their first `most` rows, counted over all of them in turn."""
    sources = _with_rows(sources, "data.max_rows")
    counts: dict[int, int] = {}

    def rows(index: int, columns: Sequence[str]) -> Iterator[Row]:
        for earlier in (one for one in range(index) if one not in counts):
            for _ in rows(earlier, columns):  # This counts them.
                pass
        read = sources[index].rows
        assert read is not None
        count = 0
        for row in itertools.islice(read(columns), most - sum(counts[one] for one in range(index))):
            count += 1
            yield row
        counts[index] = count

    return [
        replace(source, digest=f"{source.digest} first {most}", rows=functools.partial(rows, index))
        for index, source in enumerate(sources)
    ]


def transformed_shards(shards: list[Shard], transform: Transform) -> list[Shard]:
    digest = code_digest(transform)

    def read(shard: Shard, columns: Sequence[str], at: Position) -> Iterator[Record]:
        for position, item in shard.read([*columns, EVERY_COLUMN], at):
            if isinstance(item, TextChunk | Ids):
                raise _no_rows(shard.name, "data.transform")
            if isinstance(item, DataError):
                yield position, item
                continue
            try:
                result = transformed_row(transform, *item)
            except DataError as error:
                yield position, error
            else:
                if result is not None:
                    yield position, (item[0], result)

    def identity(shard: Shard, with_content: bool) -> Any:
        return shard.identity(with_content), digest

    return [
        replace(shard, read=functools.partial(read, shard), identity=functools.partial(identity, shard))
        for shard in shards
    ]


def capped_shards(shards: list[Shard], most: int, needs_one_folder: bool) -> list[Shard]:
    """One shard with the first `most` rows of them all. `needs_one_folder` is for rows that may name images."""
    if len({(shard.is_table, needs_one_folder and shard.folder) for shard in shards}) > 1:
        raise DataError("data.max_rows needs a stream of one format, from one folder. Switch data.streaming off.")

    def read(columns: Sequence[str], at: Position) -> Iterator[Record]:
        items = ((shard, item) for shard in shards for _, item in shard.read(columns, Position()))
        for number, (shard, item) in enumerate(itertools.islice(items, at.records, most), at.records + 1):
            if isinstance(item, TextChunk | Ids):
                raise _no_rows(shard.name, "data.max_rows")
            yield Position(number, share=number / most), item

    def identity(with_content: bool) -> Any:
        return most, [shard.identity(with_content and shard is shards[0]) for shard in shards]

    local_paths = tuple(path for shard in shards for path in shard.local_paths)
    return [replace(shards[0], read=read, identity=identity, local_paths=local_paths)] if shards else []
