"""Reads the rows of CSV, TSV and Excel files, in which every cell is text and a header names the columns."""

import csv
import datetime
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any

from easylaunch.data.fields import find_column, folded
from easylaunch.data.files.formats import UNQUOTED_TSV
from easylaunch.errors import DataError, first_line
from easylaunch.io import decoding

Row = tuple[str, Any]
"""A row's location, for error messages, and its content."""

_HEADER_WITHIN = 30

EVERY_COLUMN = "*"
"""Among the wanted columns, it asks for all. A table's header is then its first line that is not blank."""


def delimited_rows(lines: Iterator[str], name: str, form: str, columns: Sequence[str]) -> Iterator[Row]:
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, delimiter, header = _find_header(head, name, ",;\t|" if form == "csv" else "\t,;|", columns)
    # Spaces after the delimiter are layout if the header has them, and text if it does not.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    header = next(csv.reader([head[skipped - 1]], delimiter=delimiter, skipinitialspace=spaced))[: len(header)]
    own_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in itertools.chain(head[skipped:], lines):
            own_lines.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if form == UNQUOTED_TSV else csv.QUOTE_MINIMAL
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=True)
    csv.field_size_limit(decoding.LONGEST_ROW)  # Process-wide, and not restored: a stream reads files in parallel.
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if len(own_lines) > 1 and _are_rows(own_lines, delimiter, len(header)):
                fault = f"a quote opens a cell that takes in the next {len(own_lines) - 1} rows"
                raise DataError(f"{where}: {fault}. Put that cell in quotes, and double the quote inside it.")
            if any(cell.strip() for cell in cells) and cells != header:
                if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < len(header):
                    fault = f"{len(cells)} cells under a header of {len(header)}"
                    raise DataError(f"{where}: {fault}. Put quotes around cells that hold {delimiter!r} or a line end.")
                yield where, dict(zip(header, cells, strict=False))
            where = f"{name}, line {skipped + reader.line_num + 1}"
            own_lines.clear()
    except csv.Error as error:
        raise DataError(f"{where}: not valid CSV ({error}). Close the quote, and double those inside a cell.") from None


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each line of a multi-line record looks like a row of its own, which suggests a stray quote.

    Prose has commas too, so unless the delimiter is a tab, each line must start with a number.
    """
    rows = [line.split(delimiter) for line in lines]
    if width < 2 or any(len(cells) != width or not cells[0].strip() for cells in rows):
        return False
    return delimiter == "\t" or all(cells[0].strip().isdigit() for cells in rows)


def _is_header(cells: list[str], columns: Sequence[str]) -> bool:
    if EVERY_COLUMN in columns:
        return any(cell.strip() for cell in cells)
    return any(find_column(cells, column) for column in columns)


def _checked_header(header: list[str], where: str, columns: Sequence[str]) -> list[str]:
    while not header[-1].strip():
        header.pop()
    wanted = filter(str.strip, header) if EVERY_COLUMN in columns else columns
    if twice := [column for column in wanted if list(map(folded, header)).count(folded(column)) > 1]:
        raise DataError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
    return header


def _no_header(name: str, first: str, columns: Sequence[str]) -> DataError:
    example = ', as in "prompt=Its name" "completion=Its name"' if "completion" in columns else ""
    fault = f"no header names the column {columns[-1]!r}; it starts {first.strip()[:200]!r}"
    return DataError(f"{name}: {fault}. Set data.columns{example}.")


def _find_header(head: list[str], name: str, delimiters: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names a wanted column: its number, its delimiter and its cells."""
    for number, line in enumerate(head, 1):
        candidates = [(one, next(csv.reader([line[:100_000]], delimiter=one), [])) for one in delimiters]
        if headers := [(one, cells) for one, cells in candidates if _is_header(cells, columns)]:
            delimiter, header = max(headers, key=lambda candidate: len(candidate[1]))
            return number, delimiter, _checked_header(header, f"{name}, line {number}", columns)
    raise _no_header(name, next(line for line in head if line.strip()), columns)


def sheet_rows(file: IO[bytes], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of the one sheet that has a requested column. A formula gives its last saved value."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions, which are not read.
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            heads = {sheet: list(itertools.islice(_cells(sheet, name), _HEADER_WITHIN)) for sheet in sheets}
    except DataError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own types.
        raise DataError(f"{name} is not a whole .xlsx file ({first_line(error)}). Save it again.") from None
    if not (heads := {sheet: head for sheet, head in heads.items() if any(map(any, head))}):
        return
    with_header = [sheet for sheet, head in heads.items() if any(_is_header(cells, columns) for cells in head)]
    if not with_header:
        raise _no_header(name, ", ".join(next(filter(any, next(iter(heads.values()))))), columns)
    if len(with_header) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in with_header)
        raise DataError(f"{name}: the sheets {titles} all hold rows. Save the one that you mean as a file of its own.")
    for unused in (sheet.title for sheet in heads if sheet is not with_header[0]):
        logging.getLogger("easylaunch").warning(f"{name}: the sheet {unused!r} is not used.")
    header = None
    for number, cells in enumerate(_cells(with_header[0], name), 1):
        where = f"{name}, row {number}"
        if header is None:
            header = _checked_header(cells, where, columns) if _is_header(cells, columns) else None
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(f"{where}: a cell lies beyond the header's last column. Name that column, or clear it.")
        elif any(cell.strip() for cell in cells) and cells[: len(header)] != header:
            yield where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))


def _cells(sheet: Any, name: str) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs write wrong ones.
    for row in sheet.iter_rows():
        if fault := next((cell for cell in row if cell.data_type == "e"), None):
            raise DataError(f"{name}, cell {fault.coordinate}: Excel shows the error {fault.value}. Mend that cell.")
        yield [unescape(_text(cell.value)).replace("\r\n", "\n") for cell in row]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # As many digits as Excel shows.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
