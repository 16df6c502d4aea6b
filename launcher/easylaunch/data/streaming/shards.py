"""Reads a shard (one file of a stream), and can resume from any position that an earlier read reached.

Uncompressed JSON Lines and text seek to a byte, and Parquet to a row group. Other files are reread up to the position.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from easylaunch.data.files import hub, readers
from easylaunch.data.files.formats import IDS, TABLES, format_of
from easylaunch.data.files.locations import DataFile, is_hub_dataset, reaching
from easylaunch.data.files.sources import FileFinder, Source, dataset_source, find_sources, is_built_in
from easylaunch.data.text.documents import Ids, TextChunk
from easylaunch.errors import DataError
from easylaunch.io import decoding
from easylaunch.io.caches import file_digest
from easylaunch.io.storage import each

_CHUNK_BYTES = 1 << 12
_CUTS = (re.compile(rb"(?s).*[A-Za-z](?=[ \r\n])"), re.compile(rb"(?s).*[^\r](?=[^\x80-\xbf])"))
_SAMPLED, _SAMPLE = 16, 1 << 16
_MOST_HASHED = 1 << 34


class Position(NamedTuple):
    records: int = 0
    byte: int = 0
    share: float = 0.0
    """The fraction of the file that has been read, or 0 if that is unknown."""


Record = tuple[Position, readers.Row | TextChunk | Ids | DataError]
"""The position after a record, and the record: a row, a chunk of plain text, ids, or a skippable line's error."""


@dataclass(frozen=True)
class Shard:
    name: str
    read: Callable[[Sequence[str], Position], Iterator[Record]]
    identity: Callable[[bool], Any]
    """Returns a fingerprint of the shard. The argument says whether to sample the content too."""
    is_table: bool = False
    folder: str = ""
    local_paths: tuple[str, ...] = ()
    id_file: DataFile | None = None
    """For a file of token ids, which is cut into shards of its own before it is read."""

    def holding(self, records: Sequence[Any]) -> Source:
        return Source(self.name, "", 0, lambda _: iter(records), is_table=self.is_table, folder=self.folder)


def identity(shards: Sequence[Shard]) -> str:
    """Hashes the files' sizes, and both ends of a few files. Hashing everything would take as long as an epoch."""
    step = -(-len(shards) // _SAMPLED) or 1
    fingerprints = [shard.identity(index % step == 0) for index, shard in enumerate(shards)]
    return hashlib.sha256(repr(fingerprints).encode()).hexdigest()


def whole_digest(shards: Sequence[Shard], cache: Path) -> str | None:
    """Hashes local files in full, to detect an edit anywhere. Above 16 GiB, about that much of evenly spaced files."""
    if not (paths := list(dict.fromkeys(path for shard in shards for path in shard.local_paths))):
        return None
    sizes = {path: os.path.getsize(path) for path in paths}
    chosen = [path for path in paths[:: -(-sum(sizes.values()) // _MOST_HASHED) or 1] if sizes[path] <= _MOST_HASHED]
    return hashlib.sha256(repr(each(lambda path: file_digest(path, cache), chosen)).encode()).hexdigest()


def find_shards(
    path: Any, key: str, split: str, revisions: dict[str, str], files_at: FileFinder, **version: str | None
) -> list[Shard]:
    if not isinstance(path, str | tuple):
        return _of_dataset(path, key, split)
    found: list[Shard] = []
    for one in [path] if isinstance(path, str) else path:
        if is_built_in(one):
            found += map(_of_source, find_sources(one, key, None, split, {}, files_at))
        elif is_hub_dataset(one):
            found += _of_hub(key, hub.files_of(one, key, split, revisions, **version))
        else:
            found += map(_of_file, files_at(one))
    return found


def _of_file(file: DataFile) -> Shard:
    def identity(with_content: bool) -> Any:
        with reaching(file.name), file.open() if with_content and not file.member else io.BytesIO() as opened:
            raw = getattr(opened, "raw", opened)  # Bypass the buffer, which would fetch far more.
            head = raw.read(_SAMPLE)
            raw.seek(max(file.size - _SAMPLE, 0))
            return file.format, file.size, hashlib.sha256(head + raw.read(_SAMPLE)).hexdigest()

    read = functools.partial(_read, file)
    id_file = file if file.format == IDS else None
    local_paths = (file.local_path,) if file.local_path else ()
    return Shard(file.name, read, identity, file.format in TABLES, os.path.dirname(file.path), local_paths, id_file)


def _read(data_file: DataFile, columns: Sequence[str], at: Position) -> Iterator[Record]:
    name, form = data_file.name, data_file.format
    with readers.opened(data_file.open, name) as file:
        encoding = json.detect_encoding(head := readers.head_of(file))
        is_utf8 = encoding.startswith("utf-8")
        if form == "text" and not is_utf8:
            raise DataError(f"{name} is {encoding.upper()}, which is not streamed. Save it as UTF-8.")
        if form == "text" or (is_utf8 and _is_by_line(head, form, columns)):
            _skip(file, at.byte)
            read = _chunks if form == "text" else _lines
            for records, byte, item in read(file, name, at):
                yield Position(records, byte, byte / data_file.size if file.seekable() else 0.0), item
            return
    for number, row in enumerate(readers.rows(data_file.open, name, form, columns, skip=at.records), at.records + 1):
        yield Position(number), row


def _is_by_line(head: bytes, form: str, columns: Sequence[str]) -> bool:
    text = head.decode("utf-8-sig", "replace")
    if form == "json":
        with contextlib.suppress(ValueError, RecursionError):
            first = json.loads(text.split("\n")[0])
            return isinstance(first, dict) and any(readers.find_column(first, column) for column in columns)
    return readers.is_by_line(form, text)


def _skip(file: IO[bytes], count: int) -> None:
    if file.seekable():
        file.seek(count)
        return
    while count and (block := file.read(min(count, 1 << 20))):
        count -= len(block)


def _lines(file: IO[bytes], name: str, at: Position) -> Iterator[tuple[int, int, Any]]:
    byte = at.byte
    for number, line in enumerate(iter(lambda: file.readline(decoding.LONGEST_ROW + 1), b""), at.records + 1):
        if len(line) > decoding.LONGEST_ROW:
            raise decoding.too_long(f"{name}, line {number}")
        byte += len(line)
        try:
            found: list[Any] = list(readers.json_lines([line.decode()], name, number))
        except UnicodeDecodeError:
            found = [DataError(f"{name}, line {number}: it is not valid UTF-8.")]
        except DataError as error:
            found = [error]
        yield from ((number, byte, item) for item in found)


def _chunks(file: IO[bytes], name: str, at: Position) -> Iterator[tuple[int, int, Any]]:
    """Cuts plain text into chunks. A cut depends only on the bytes since the last cut, so a resumed read cuts alike."""
    byte = at.byte
    block = b""
    for number in itertools.count(at.records + 1):
        if not (block := block + file.read(_CHUNK_BYTES - len(block))):
            return
        last = len(block) < _CHUNK_BYTES
        found = None if last else next(filter(None, (cut.match(block) for cut in _CUTS)), None)
        end = found.end() if found else len(block)
        where = f"{name}, after byte {byte}"
        text = "".join(decoding.text_lines(io.BytesIO(block[:end]), "utf-8-sig", where))
        # `before` is a stand-in for the preceding text, chosen so that no token spans it and this chunk.
        before = ""
        if byte:
            before = "a" if text[:1] in " \n" else "\n"
        chunk = TextChunk(where, text, before, last)
        byte += end
        block = block[end:]
        yield number, byte, chunk


def _of_source(source: Source) -> Shard:
    def read(columns: Sequence[str], at: Position) -> Iterator[Record]:
        rows = itertools.islice(source.rows(columns) if source.rows else (), at.records, None)
        return ((Position(number), row) for number, row in enumerate(rows, at.records + 1))

    return Shard(source.name, read, lambda _: source.digest, source.is_table, source.folder)


def _of_dataset(dataset: Any, key: str, split: str) -> list[Shard]:
    dataset = dataset.get(split, dataset) if isinstance(dataset, dict) else dataset
    if not hasattr(dataset, "num_shards") or hasattr(dataset, "_fingerprint"):
        return [_of_source(dataset_source(dataset, key, split))]

    def shard(index: int) -> Shard:
        name = f"{key}, shard {index}"

        def rows(columns: Sequence[str]) -> Iterator[readers.Row]:
            own = dataset.shard(dataset.num_shards, index)
            return ((f"{name}, row {number}", row) for number, row in enumerate(own, 1))

        read = _of_source(Source(name, "", 0, rows)).read
        return Shard(name, read, lambda with_content: with_content and repr(next(rows(()), None)))

    return list(map(shard, range(dataset.num_shards)))


def _of_hub(key: str, urls: list[str]) -> list[Shard]:
    """Makes shards of hub files. A file's URL includes the commit, so it serves as the fingerprint."""
    if odd := [url for url in urls if format_of(url) in (None, "zip")]:
        raise DataError(f"{key}: {odd[0]} is in no format that is streamed. Switch data.streaming off.")
    files = [DataFile(url, format=format_of(url) or "") for url in urls]
    return [replace(_of_file(file), identity=functools.partial(_url_identity, file.path)) for file in files]


def _url_identity(url: str, with_content: bool) -> str:
    return url
