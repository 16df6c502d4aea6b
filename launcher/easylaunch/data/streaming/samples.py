"""Looks at the first rows of a few of a stream's files, for what must be known before step 1."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from easylaunch.data.streaming.shards import Position, Shard
from easylaunch.data.streaming.streams import Documents
from easylaunch.distributed.once import once_per_job
from easylaunch.errors import DataError

T = TypeVar("T")


def evenly_spaced(shards: list[Shard], most: int) -> list[Shard]:
    return shards[:: -(-len(shards) // most) or 1]


def first_documents(shard: Shard, columns: Sequence[str], count: int) -> Documents:
    """Bad rows are left for the stream to report."""
    documents: Documents = []
    with contextlib.suppress(DataError):
        for _, record in itertools.islice(shard.read(columns, Position()), count):
            if not isinstance(record, DataError):
                documents.append((shard, record))
    return documents


def once_if_on_hub(key: Sequence[str], shards: Sequence[Shard], read: Callable[[], T]) -> T:
    """Calls `read`. The hub limits requests, so for its files one process does that for the whole job."""
    names = [shard.name for shard in shards]
    return once_per_job([*key, names], read) if any(name.startswith("hf://") for name in names) else read()
