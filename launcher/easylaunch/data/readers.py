"""Reads the rows of a data file, a bounded piece at a time, each with its place for error messages."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from easylaunch import decoding
from easylaunch.decoding import from_json, is_too_deep, lines, text_chunks, too_deep, too_long
from easylaunch.errors import DataError

Row = tuple[str, Any]
"""Where it is, and what it holds."""
Opener = Callable[[], Any]

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"%PDF-": "a PDF"}
_HEADER_WITHIN = 30


@contextlib.contextmanager
def opened(path: str | Opener, name: str) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed if its first ones say so."""
    try:
        with open(path, "rb") if isinstance(path, str) else path() as file:
            head = file.peek(8)
            if kind := next((kind for mark, kind in _UNREADABLE.items() if head.startswith(mark)), None):
                raise DataError(f"{name} is {kind}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
            if codec := next((codec for mark, codec in _CODECS.items() if head.startswith(mark)), None):
                import pyarrow

                yield pyarrow.CompressedInputStream(file, codec)
            else:
                yield file
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror or error}. Check that it is whole.") from None


def rows(path: str | Opener, name: str, form: str, columns: Sequence[str], skip: int = 0) -> Iterator[Row]:
    """`columns` are those that may be wanted: they find a table's header, and spare reading the others."""
    with opened(path, name) as file:
        if form in ("parquet", "arrow"):
            yield from _columnar(file, name, form, columns, skip)
        else:
            yield from itertools.islice(_written(text_chunks(file, name), name, form, columns), skip, None)


def _written(chunks: Iterator[str], name: str, form: str, columns: Sequence[str]) -> Iterator[Row]:
    if form in ("csv", "tsv"):
        return _table(lines(chunks, name), name, "\t,;|" if form == "tsv" else ",;\t|", columns)
    first = next(chunks, "")
    chunks = itertools.chain([first], chunks)
    return json_lines(lines(chunks, name), name) if is_by_line(form, first) else _json(chunks, name, columns)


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
        if line := line.lstrip("\ufeff").strip():  # Files joined with `cat` keep their marks.
            try:
                yield f"{name}, line {number}", from_json(line)
            except RecursionError:
                raise too_deep(f"{name}, line {number}") from None
            except ValueError as error:
                raise _bad_json(name, number, error) from None


def _json(chunks: Iterator[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """The items of an array, or values one after another, or the rows that an object wraps."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    buffer, at, line = "", 0, 1
    expects = "start"  # Or, in an array, "first", "item" or "separator".

    def refill() -> bool:
        nonlocal buffer, at
        if len(buffer) - at > decoding.LONGEST_ROW:
            raise too_long(f"{name}, line {line}")
        # Doubling keeps the parsing of one huge value linear.
        more = "".join(itertools.islice(chunks, 1 + (len(buffer) - at) // 30000))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while True:
        end = space.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, end), end
        if at == len(buffer):
            if refill():
                continue
            if expects != "start":
                raise DataError(f"{name}, line {line}: the file ends inside its array. Check that it is whole.")
            return
        after = {("start", "["): "first", ("first", "]"): "start", ("separator", "]"): "start"}
        if following := (after | {("separator", ","): "item"}).get((expects, buffer[at])):
            expects, at = following, at + 1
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
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(wrapped or [], 1))
        line, at = line + buffer.count("\n", at, end), end
        expects = "start" if expects == "start" else "separator"


def _wrapped_rows(value: Any, columns: Sequence[str]) -> list[Any] | None:
    if not isinstance(value, dict) or any(find_column(value, column) for column in columns):
        return None
    tables = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return tables[0] if len(tables) == 1 else None


def _folded(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """`wanted` among `names`: as it is, or else in another letter case or with spaces around it."""
    return wanted if wanted in names else next((name for name in names if _folded(name) == _folded(wanted)), None)


def _table(text: Iterator[str], name: str, delimiters: str, columns: Sequence[str]) -> Iterator[Row]:
    head = list(itertools.islice(text, _HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, delimiter, header = _find_header(head, name, delimiters, columns)
    # Spaces after the delimiter are layout if the header has them, and text if it does not.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    header = next(csv.reader([head[skipped - 1]], delimiter=delimiter, skipinitialspace=spaced))[: len(header)]
    reader = csv.reader(
        itertools.chain(head[skipped:], text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    csv.field_size_limit(decoding.LONGEST_ROW)  # It is the process's, and stays: a stream reads several files at once.
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != header:
                if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < len(header):
                    fault = f"{len(cells)} cells under a header of {len(header)}"
                    raise DataError(f"{where}: {fault}. Put quotes around cells that hold {delimiter!r} or a line end.")
                yield where, dict(zip(header, cells, strict=False))
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise DataError(f"{where}: not valid CSV ({error}). Close the quote, and double those inside a cell.") from None


def _find_header(head: list[str], name: str, delimiters: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names a wanted column: its number, its delimiter and its cells."""
    for number, line in enumerate(head, 1):
        readings = [(one, next(csv.reader([line[:100_000]], delimiter=one), [])) for one in delimiters]
        fits = [reading for reading in readings if any(find_column(reading[1], column) for column in columns)]
        if fits:
            delimiter, header = max(fits, key=lambda reading: len(reading[1]))
            while not header[-1].strip():
                header.pop()
            if twice := [column for column in columns if list(map(_folded, header)).count(_folded(column)) > 1]:
                raise DataError(f"{name}, line {number}: two columns are named {twice[0]!r}. Rename one.")
            return number, delimiter, header
    first = next(line for line in head if line.strip()).strip()[:200]
    example = ', as in "prompt=Its name" "completion=Its name"' * ("completion" in columns)
    raise DataError(
        f"{name}: no header names the column {columns[-1]!r}; it starts {first!r}. Set data.columns{example}."
    )


def _columnar(file: IO[bytes], name: str, form: str, columns: Sequence[str], skip: int) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    source: Any = file if file.seekable() else pyarrow.BufferReader(file.read())
    magic, before = source.read(6), 0
    source.seek(0)
    try:
        if not magic:
            return
        if form == "parquet":
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            ends = list(itertools.accumulate(table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)))
            groups = [number for number, end in enumerate(ends) if end > skip]
            before = max((end for end in ends if end <= skip), default=0)
            batches = table.iter_batches(256, groups, _present(table.schema_arrow.names, columns)) if groups else ()
        elif magic == b"ARROW1":
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        yield from arrow_rows(batches, name, columns, before, skip)
    except pyarrow.ArrowException as error:
        raise DataError(f"{name} is not a whole {form.title()} file: {error}") from None


def _present(names: list[str], columns: Sequence[str]) -> list[str]:
    """The wanted columns that a table has; if it has none, all, so that the error can list them."""
    found = [name for column in columns if (name := find_column(names, column))]
    return [*found, *(name for name in ("labels", "attention_mask") if name in names)] if found else names


def arrow_rows(
    batches: Iterable[Any], name: str, columns: Sequence[str], before: int = 0, skip: int = 0
) -> Iterator[Row]:
    """`before` rows lie before the batches. The first `skip` of them all are left out."""
    numbers = itertools.count(max(before, skip) + 1)
    for batch in batches:
        wanted = batch.select(list(dict.fromkeys(_present(batch.schema.names, columns))))
        nested = [column.name for column in wanted.schema if "struct<" in str(column.type)]
        for start in range(max(skip - before, 0), len(wanted), 256):
            part = wanted.slice(start, 256)
            for at in range(len(part) if part.nbytes > decoding.LONGEST_ROW else 0):
                if part.slice(at, 1).nbytes > decoding.LONGEST_ROW:
                    raise too_long(f"{name}, row {before + start + at + 1}")
            for row in part.to_pylist():
                yield f"{name}, row {next(numbers)}", row | {column: _own_keys(row[column]) for column in nested}
        before += len(wanted)


def _own_keys(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others too, as nulls."""
    if isinstance(value, dict):
        return {key: _own_keys(item) for key, item in value.items() if item is not None or key == "content"}
    return list(map(_own_keys, value)) if isinstance(value, list) else value
