"""Cuts a file of ids into shards of a stream, so that even one large file has many readers."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from easylaunch.data.ids.files import IdFile
from easylaunch.data.streaming.shards import Position, Record, Shard
from easylaunch.data.text.documents import Ids

SHARD_IDS = 1 << 26
BLOCK_IDS = 1 << 20
"""The ids that are read at once. A longer document is cut, as is one that spans two shards."""


def id_shards(file: IdFile) -> list[Shard]:
    shards = []
    for begin in range(0, file.count, SHARD_IDS):
        read = functools.partial(_documents, file, begin, min(begin + SHARD_IDS, file.count))
        shards.append(Shard(file.name, read, lambda _: file.digest, folder=os.path.dirname(file.file.path)))
    return shards


def _documents(file: IdFile, begin: int, end: int, columns: Sequence[str], at: Position) -> Iterator[Record]:
    """A position's `byte` counts the shard's ids before the next document."""
    start = begin + at.byte
    numbers = itertools.count(at.records + 1)
    trained = np.ones(BLOCK_IDS, bool)
    while start < end:
        ids = file.read(start, min(start + BLOCK_IDS, end))
        bounds = [0, *np.unique(file.starts_within(ids, start)).tolist()]
        if len(bounds) == 1 or start + len(ids) == end:
            bounds.append(len(ids))
        for first, last in itertools.pairwise(bounds):
            done = start + last - begin
            document = Ids(file.name, ids[first:last].copy(), trained[: last - first])
            yield Position(next(numbers), done, done / (end - begin)), document
        start += bounds[-1]
