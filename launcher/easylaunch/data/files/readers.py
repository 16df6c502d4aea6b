"""Reads the rows of a data file, a bounded amount at a time, each with its location for error messages."""

import contextlib
import io
import itertools
import json
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from easylaunch.config.layers import Origin
from easylaunch.data.fields import ALWAYS_READ, UNREAD, find_column
from easylaunch.data.files import formats, tables
from easylaunch.data.files.tables import EVERY_COLUMN, Row
from easylaunch.errors import DataError, Error
from easylaunch.io import decoding
from easylaunch.io.decoding import from_json, is_too_deep, text_lines, too_deep, too_long

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]

_CHUNK = 1 << 16


class _Decompressed(io.RawIOBase):
    """Wraps a file to turn the different exceptions of each compression codec into `DataError`."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self._file.read(len(buffer))
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise DataError(
                f"{self._name} cannot be read: {error}. Check that it is whole, and named rightly."
            ) from None
        buffer[: len(block)] = block
        return len(block)


@contextlib.contextmanager
def opened(path: str | Opener, name: str) -> Iterator[io.BufferedReader]:
    """Opens a data file as bytes, decompressed according to its extension. Files that are not data are refused."""
    try:
        with open(path, "rb", buffering=formats.HEAD) if isinstance(path, str) else path() as stored:
            file = stored if isinstance(stored, io.BufferedReader) else _buffered(stored, name)
            formats.refuse_stand_in(head_of(file), name)
            if compression := formats.compression_of(name):
                from fsspec.compression import compr

                file = _buffered(compr[compression](file, mode="rb"), name)
            formats.refuse_non_data(head_of(file), name)
            formats.refuse_rows_named_as_text(head_of(file), name)
            yield file
    except (OSError, NotImplementedError) as error:  # zipfile raises the second for an unknown compression.
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{name} cannot be read: {reason}. Check that it is whole.") from None


def _buffered(file: IO[bytes], name: str) -> io.BufferedReader:
    return io.BufferedReader(_Decompressed(file, name), 1 << 20)


def head_of(file: io.BufferedReader) -> bytes:
    return file.peek(1)[: formats.HEAD]


def text_chunks(file: io.BufferedReader, name: str) -> Iterator[str]:
    """The file's text, in chunks of about 64 kB."""
    chunk, size = [], 0
    for line in text_lines(file, json.detect_encoding(head_of(file)), name, _CHUNK):
        chunk.append(line)
        if (size := size + len(line)) >= _CHUNK:
            yield "".join(chunk)
            chunk, size = [], 0
    if chunk:
        yield "".join(chunk)


def rows(path: str | Opener, name: str, form: str, columns: Sequence[str], skip: int = 0) -> Iterator[Row]:
    """Yields a file's rows. `columns` are the names that may be needed, to find a table's header and skip the rest."""
    with opened(path, name) as file:
        if form in ("parquet", "arrow"):
            yield from _columnar(file, name, form, columns, skip)
        else:
            yield from itertools.islice(_text_format_rows(file, name, form, columns), skip, None)


def transformed_row(transform: Callable[[Any], Any], where: str, row: Any) -> Any:
    """The transform's result for one row: a row, or None to drop it."""
    try:
        result = transform(row)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"data.transform raised {type(error).__name__}: {error} ({Origin(frame.filename, frame.lineno)})"
        raise DataError(f"{where}: {fault}. Mend it, or return None to drop the row.") from error
    if not isinstance(result, Mapping | None):
        raise DataError(f"{where}: data.transform gave a {type(result).__name__}. Return a dict, or None to drop it.")
    return None if result is None else dict(result)


def _text_format_rows(file: io.BufferedReader, name: str, form: str, columns: Sequence[str]) -> Iterator[Row]:
    if form == "xlsx":
        return tables.sheet_rows(file if file.seekable() else io.BytesIO(file.read()), name, columns)
    encoding = json.detect_encoding(head := head_of(file))
    if form in formats.TABLES:
        return tables.delimited_rows(text_lines(file, encoding, name), name, form, columns)
    if is_by_line(form, head.decode(encoding, "replace")):
        return json_lines(text_lines(file, encoding, name), name)
    return _json(text_chunks(file, name), name, columns)


def is_by_line(form: str, start: str) -> bool:
    return form == "jsonl" and not re.match(r"\s*\[\s*[{\]]", start)


def _bad_json(name: str, line: int, error: ValueError) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError(f"{name}, line {line}: a number has too many digits. Put it in quotes.")
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    fault = f"not valid JSON ({error.msg.removesuffix(' at')}) near {near!r}"
    return DataError(f"{name}, line {line}: {fault}. Mend or remove the row.")


def json_lines(text: Iterable[str], name: str, first: int = 1) -> Iterator[Row]:
    for number, line in enumerate(text, first):
        if line := line.lstrip("\ufeff").strip():  # Files joined with `cat` keep their byte order marks.
            try:
                yield f"{name}, line {number}", from_json(line)
            except RecursionError:
                raise too_deep(f"{name}, line {number}") from None
            except ValueError as error:
                raise _bad_json(name, number, error) from None


def _json(chunks: Iterator[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """Parses JSON incrementally: the items of an array, concatenated values, or a list of rows inside an object."""
    decoder = json.JSONDecoder()
    space = re.compile(r"\s*")
    buffer, at, line = "", 0, 1
    expects = "start"  # Or, in an array, "first", "item" or "separator".

    def refill() -> bool:
        nonlocal buffer, at
        if len(buffer) - at > decoding.LONGEST_ROW:
            raise too_long(f"{name}, line {line}")
        # Doubling the buffer keeps the time to parse one huge value linear.
        more = "".join(itertools.islice(chunks, 1 + (len(buffer) - at) // 30000))
        buffer = buffer[at:] + more
        at = 0
        return bool(more)

    while True:
        end = space.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, end)
        at = end
        if at == len(buffer):
            if refill():
                continue
            if expects != "start":
                raise DataError(f"{name}, line {line}: the file ends inside its array. Check that it is whole.")
            return
        after = {("start", "["): "first", ("first", "]"): "start", ("separator", "]"): "start"}
        if following := (after | {("separator", ","): "item"}).get((expects, buffer[at])):
            expects = following
            at += 1
            continue
        try:
            if expects == "separator":
                raise json.JSONDecodeError("Expecting ',' or ']'", buffer, at)
            value, end = decoder.raw_decode(buffer, at)
            if is_too_deep(value):
                raise RecursionError
        except RecursionError:
            raise too_deep(f"{name}, line {line}") from None
        except json.JSONDecodeError as error:
            place = line + buffer.count("\n", at, error.pos)
            if (error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16) and refill():
                continue
            raise _bad_json(name, place, error) from None
        except ValueError as error:
            raise _bad_json(name, line, error) from None
        wrapped = _wrapped_rows(value, columns) if expects == "start" else None
        if wrapped is None:
            yield f"{name}, line {line}", value
        else:
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(wrapped, 1))
        line += buffer.count("\n", at, end)
        at = end
        expects = "start" if expects == "start" else "separator"


def _wrapped_rows(value: Any, columns: Sequence[str]) -> list[Any] | None:
    if not isinstance(value, dict) or any(find_column(value, column) for column in columns):
        return None
    tables = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return tables[0] if len(tables) == 1 else None


def _columnar(file: IO[bytes], name: str, form: str, columns: Sequence[str], skip: int) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    source: Any = file if file.seekable() else pyarrow.BufferReader(file.read())
    magic = source.read(6)
    before = 0
    names: list[str] = []
    source.seek(0)
    try:
        if not magic:
            return
        if form == "parquet":
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            ends = list(itertools.accumulate(table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)))
            groups = [group for group, end in enumerate(ends) if end > skip]
            before = max((end for end in ends if end <= skip), default=0)
            names = table.schema_arrow.names
            batches = table.iter_batches(256, groups, _present(names, columns)) if groups else ()
        elif magic == b"ARROW1":
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        yield from arrow_rows(batches, name, columns, before, skip, names)
    except pyarrow.ArrowException as error:
        raise DataError(f"{name} is not a whole {form.title()} file: {error}") from None


def _present(names: list[str], columns: Sequence[str]) -> list[str]:
    """The columns to read: the requested ones and `ALWAYS_READ`. With no requested one, all, for the error to list."""
    if EVERY_COLUMN in columns:
        return names
    found = [name for column in columns if (name := find_column(names, column))]
    return [*found, *filter(None, (find_column(names, field) for field in ALWAYS_READ))] if found else names


def arrow_rows(
    batches: Iterable[Any], name: str, columns: Sequence[str], before: int = 0, skip: int = 0, names: Sequence[str] = ()
) -> Iterator[Row]:
    """Yields the rows of Arrow batches that start at row `before` of a table, without the table's first `skip` rows.

    `names` are the table's columns, if the batches have only some.
    """
    numbers = itertools.count(max(before, skip) + 1)
    for batch in batches:
        wanted = batch.select(list(dict.fromkeys(_present(batch.schema.names, columns))))
        unread = dict.fromkeys(names or batch.schema.names, UNREAD)
        nested = [column.name for column in wanted.schema if "struct<" in str(column.type)]
        for start in range(max(skip - before, 0), len(wanted), 256):
            block = wanted.slice(start, 256)
            if block.nbytes > decoding.LONGEST_ROW:
                for at in range(len(block)):
                    if block.slice(at, 1).nbytes > decoding.LONGEST_ROW:
                        raise too_long(f"{name}, row {before + start + at + 1}")
            for row in block.to_pylist():
                yield (
                    f"{name}, row {next(numbers)}",
                    unread | row | {column: _own_keys(row[column]) for column in nested},
                )
        before += len(wanted)


def _own_keys(value: Any) -> Any:
    """Drops null keys, except `content`. Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _own_keys(item) for key, item in value.items() if item is not None or key == "content"}
    return list(map(_own_keys, value)) if isinstance(value, list) else value
