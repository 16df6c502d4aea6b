"""Reads a file of a stream from any place that an earlier reading has reached.

Plain JSON Lines and text seek to a byte, and Parquet to a row group. Any other file is read again up to that place.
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
from typing import IO, Any, NamedTuple

from easylaunch import decoding
from easylaunch.config.units import is_url, shown_path
from easylaunch.data import hub, readers
from easylaunch.data.documents import Piece
from easylaunch.data.locations import expand, format_of, is_hub_dataset
from easylaunch.data.sources import Source, find_sources, is_built_in, reaching, remote_files
from easylaunch.decoding import encoding_of, text_chunks
from easylaunch.errors import DataError
from easylaunch.storage import Remote

_PIECE = 1 << 12
_CUTS = (re.compile(rb"(?s).*[A-Za-z](?=[ \r\n])"), re.compile(rb"(?s).*[^\r](?=[^\x80-\xbf])"))
_SAMPLED, _SAMPLE = 16, 1 << 16


class Position(NamedTuple):
    records: int = 0
    byte: int = 0
    share: float = 0.0
    """Of the file, where that is known."""


Record = tuple[Position, readers.Row | Piece | DataError]
"""The position after it, and a row, a piece of plain text, or the fault of a line that reading can go on from."""


@dataclass(frozen=True)
class Shard:
    name: str
    read: Callable[[Sequence[str], Position], Iterator[Record]]
    identity: Callable[[bool], Any]
    """Given whether it is worth a look inside."""
    is_table: bool = False
    folder: str = ""

    def holding(self, records: Sequence[Any]) -> Source:
        return Source(self.name, "", 0, lambda _: iter(records), is_table=self.is_table, folder=self.folder)


def identity(shards: Sequence[Shard]) -> str:
    """The files' sizes, and both ends of a few of them. A hash of it all would take as long as an epoch."""
    step = -(-len(shards) // _SAMPLED) or 1
    facts = [shard.identity(number % step == 0) for number, shard in enumerate(shards)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def find_shards(path: Any, key: str, split: str, revisions: dict[str, str], **which: str | None) -> list[Shard]:
    if not isinstance(path, str | tuple):
        return _of_dataset(path, key, split)
    found: list[Shard] = []
    for one in [path] if isinstance(path, str) else path:
        if is_built_in(one):
            found += map(_of_source, find_sources(one, key, None, split, {}))
        elif is_url(one):
            found += [_of_file(url, url, size) for url, size in remote_files(one, key).items()]
        elif is_hub_dataset(one):
            found += _of_hub(key, hub.files_of(one, key, split, revisions, **which))
        else:
            found += [_of_file(file, shown_path(file), os.path.getsize(file)) for file in expand(one, key)]
    return found


def _of_file(path: str, name: str, size: int | None) -> Shard:
    form = format_of(path) or "text"
    if not is_url(path) and not os.path.isfile(path):
        raise DataError(f"{name} is not a regular file, so a resume could not find its place. Save it to a file.")

    @functools.cache
    def length() -> int:
        with reaching(name):
            if (found := size if size is not None else Remote(path).size()) is None:
                raise DataError(f"{name}: its server does not tell its size. Switch data.streaming off.")
        return found

    def opener() -> IO[bytes]:
        return Remote(path).open(length()) if is_url(path) else open(path, "rb", buffering=1 << 20)

    def identity(inside: bool) -> Any:
        with reaching(name), opener() if inside else io.BytesIO() as file:
            raw = getattr(file, "raw", file)  # Past the buffer, which would fetch far more.
            head = raw.read(_SAMPLE)
            raw.seek(max(length() - _SAMPLE, 0))
            return form, length(), hashlib.sha256(head + raw.read(_SAMPLE)).hexdigest()

    return Shard(
        name,
        functools.partial(_read, opener, length, name, form),
        identity,
        form in ("csv", "tsv"),
        os.path.dirname(path),
    )


def _read(
    opener: Callable[[], IO[bytes]], size: Callable[[], int], name: str, form: str, columns: Sequence[str], at: Position
) -> Iterator[Record]:
    with readers.opened(opener, name) as opened:
        file = opened if isinstance(opened, io.BufferedReader) else io.BufferedReader(opened, 1 << 20)  # type: ignore[type-var]
        head = file.peek(1)[:_SAMPLE]
        is_utf8 = encoding_of(head) == "utf-8-sig"
        if form == "text" and not is_utf8:
            raise DataError(f"{name} is {encoding_of(head).upper()}, which is not streamed. Save it as UTF-8.")
        if form == "text" or (is_utf8 and _is_by_line(head, form, columns)):
            _skip(file, at.byte)
            for records, byte, item in (_pieces if form == "text" else _lines)(file, name, at):
                yield Position(records, byte, byte / size() if file.seekable() else 0.0), item
            return
    for number, row in enumerate(readers.rows(opener, name, form, columns, skip=at.records), at.records + 1):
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


def _pieces(file: IO[bytes], name: str, at: Position) -> Iterator[tuple[int, int, Any]]:
    """A cut depends only on the bytes since the last one."""
    byte, block = at.byte, b""
    for number in itertools.count(at.records + 1):
        if not (block := block + file.read(_PIECE - len(block))):
            return
        last = len(block) < _PIECE
        found = None if last else next(filter(None, (cut.match(block) for cut in _CUTS)), None)
        end, where = found.end() if found else len(block), f"{name}, after byte {byte}"
        text = "".join(text_chunks(io.BytesIO(block[:end]), where))
        # What stands in for the text before it is chosen so that no token spans the two.
        piece = Piece(where, text, "" if not byte else "a" if text[:1] in " \n" else "\n", last)
        byte, block = byte + end, block[end:]
        yield number, byte, piece


def _of_source(source: Source) -> Shard:
    def read(columns: Sequence[str], at: Position) -> Iterator[Record]:
        rows = itertools.islice(source.rows(columns) if source.rows else (), at.records, None)
        return ((Position(number), row) for number, row in enumerate(rows, at.records + 1))

    return Shard(source.name, read, lambda _: source.digest, source.is_table, source.folder)


def _of_dataset(dataset: Any, key: str, split: str) -> list[Shard]:
    dataset = dataset.get(split, dataset) if isinstance(dataset, dict) else dataset
    if not hasattr(dataset, "num_shards") or hasattr(dataset, "_fingerprint"):
        return list(map(_of_source, find_sources(dataset, key, None, split, {})))

    def shard(index: int) -> Shard:
        name = f"{key}, shard {index}"

        def rows(columns: Sequence[str]) -> Iterator[readers.Row]:
            own = dataset.shard(dataset.num_shards, index)
            return ((f"{name}, row {number}", row) for number, row in enumerate(own, 1))

        read = _of_source(Source(name, "", 0, rows)).read
        return Shard(name, read, lambda inside: inside and repr(next(rows(()), None)))

    return list(map(shard, range(dataset.num_shards)))


def _of_hub(key: str, urls: list[str]) -> list[Shard]:
    """A file's URL has the commit, and so identifies it."""
    if odd := [url for url in urls if not format_of(url)]:
        raise DataError(f"{key}: {odd[0]} is in no format that is streamed. Switch data.streaming off.")
    return [replace(_of_file(url, url, None), identity=functools.partial(_own, url)) for url in urls]


def _own(url: str, inside: bool) -> str:
    return url
