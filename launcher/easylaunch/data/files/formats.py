"""Detects a data file's format, and refuses files that are plainly not data."""

import codecs
import contextlib
import csv
import json
import os
import re

from easylaunch.config.units import is_url
from easylaunch.errors import DataError

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet", "arrow", "xlsx", "zip")},
    ".feather": "arrow",
}
IDS = "ids"
ID_ENDINGS = (".bin", ".npy")
"""The endings of a file of token ids. It is one only if it holds no text."""
UNQUOTED_TSV = "unquoted tsv"
TABLES = ("csv", "tsv", UNQUOTED_TSV, "xlsx")
"""The formats in which every cell is text."""
COMPRESSIONS = {
    ".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".lzma": "lzma", ".bz2": "bz2"
}  # fmt: skip
"""fsspec's name for each compression, by file extension."""
HEAD = 1 << 16
"""The number of bytes at a file's start that are inspected before it is read."""

_UNPACK = "Unpack it, and give what it holds."
_CONVERT = "Save it as text, JSON Lines, CSV, Parquet or .xlsx."
_PLACEHOLDERS = (
    (rb"version https://git-lfs", "a Git LFS placeholder for a file that was never fetched. Run `git lfs pull`."),
    (rb"(\.\./)*(\.git)?/annex/objects/", "a git-annex placeholder for a file that was never fetched. Fetch it."),
)
_NOT_DATA = (
    (rb".{257}ustar[\0 ]", f"a tar archive, which is not read. {_UNPACK}"),
    (rb"7z\xbc\xaf", f"a 7z archive, which is not read. {_UNPACK}"),
    (rb"Rar!\x1a", f"a RAR archive, which is not read. {_UNPACK}"),
    (rb"PK\x03\x04", "a zip archive or a spreadsheet. End its name with .zip or .xlsx."),
    (rb"\x1f\x8b", "compressed with gzip. Add .gz to its name."),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd. Add .zst to its name."),
    (rb"\xfd7zXZ", "compressed with xz. Add .xz to its name."),
    (rb"BZh\d1AY&SY", "compressed with bzip2. Add .bz2 to its name."),
    (rb"\x04\x22\x4d\x18", f"compressed with LZ4, which is not read. {_UNPACK}"),
    (rb"%PDF-", "a PDF. Extract its text, and give that."),
    (rb"\xd0\xcf\x11\xe0", f"an old or encrypted Office file. {_CONVERT}"),
    (rb"\{\\rtf1", f"a Rich Text file. {_CONVERT}"),
    (rb"MMIDIDX\0\0", "the index of Megatron's data. Name the .bin beside it."),
    (rb"SQLite format 3", f"an SQLite database. {_CONVERT}"),
    (rb"\x80[\x02-\x05]", f"a pickle, which could run code. {_CONVERT}"),
)
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)", re.IGNORECASE)


class NotFetched(DataError):
    """A file is only a placeholder for data that has not been downloaded."""


def _split_name(path: str) -> tuple[str, str | None]:
    """The file's name without its compression extension, and that compression."""
    name = os.path.basename(re.sub(r"\?.*", "", path) if is_url(path) else path).lower()
    stem, ending = os.path.splitext(name)
    return (stem, COMPRESSIONS[ending]) if ending in COMPRESSIONS else (name, None)


def compression_of(path: str) -> str | None:
    return _split_name(path)[1]


def ending_of(path: str) -> str:
    """The file's extension, ignoring a compression extension. A number, as in rows.1, does not count as one."""
    ending = os.path.splitext(_split_name(path)[0])[1]
    return "" if re.fullmatch(r"\.[\d_-]*", ending) else ending


def format_of(path: str) -> str | None:
    """The format that the file's extension indicates, or None."""
    return FORMATS.get(ending_of(path))


def refuse_stand_in(head: bytes, name: str) -> None:
    """Refuses a Git LFS or git-annex pointer, or a web page from a failed download. `head` is not decompressed."""
    for signature, what in _PLACEHOLDERS:
        if re.match(signature, head):
            raise NotFetched(f"{name} is {what}")
    if ending_of(name) not in (".html", ".htm", ".md", ".text") and _WEB_PAGE.match(head):
        advice = "Fetch the file itself. To train on the page as it is, end its name with .html."
        raise DataError(f"{name} is a web page, as a failed download leaves one. {advice}")


def refuse_rows_named_as_text(head: bytes, name: str) -> None:
    if ending_of(name) == ".txt" and (found := format_by_content(head, is_whole=not head[HEAD - 1 :])) != "text":
        advice = f"End its name with .{found} to read its rows, or with .text to train on it as it is."
        raise DataError(f"{name} is named as text, but holds rows. {advice}")


def refuse_non_data(head: bytes, name: str) -> None:
    """Refuses archives, PDFs, pickles and the like by their magic bytes. `head` is the file's start, decompressed."""
    for signature, what in _NOT_DATA:
        if re.match(signature, head, re.DOTALL) and not (head.startswith(b"PK") and format_of(name) == "xlsx"):
            raise DataError(f"{name} is {what}")


def _first_lines(head: bytes, is_whole: bool) -> list[str]:
    lines = re.split(r"\r\n?|\n", head.decode(json.detect_encoding(head), "replace"))
    return [line for line in (lines if is_whole else lines[:-1]) if line.strip()]


def format_by_content(head: bytes, is_whole: bool) -> str:
    """Guesses the format from the file's first bytes. `is_whole` means that `head` is the entire file."""
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if re.match(r'\s*\[\s*\{\s*"', text := head[:1000].decode(json.detect_encoding(head), "replace")):
        return "json"
    if not (lines := _first_lines(head, is_whole)):
        return "jsonl" if re.match(r'\s*\{\s*"', text) else "text"
    with contextlib.suppress(ValueError, RecursionError):
        if all(isinstance(json.loads(line), dict) for line in lines[:2]):
            return "jsonl"
    return "text"


def is_binary(head: bytes) -> bool:
    """Whether a file's start has control characters that no text has. UTF-16 and UTF-32 need a byte order mark."""
    has_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    return not has_mark and re.search(rb"[\0-\x08\x0e-\x1a]", head) is not None


def is_unquoted_tsv(head: bytes, is_whole: bool) -> bool:
    """Whether a TSV file's quotes are plain characters: each line is a whole row, and CSV quoting would misread it."""
    lines = _first_lines(head, is_whole)
    if len(tabs := {line.count("\t") for line in lines}) != 1 or tabs == {0}:
        return False
    try:
        return len(list(csv.reader(lines, delimiter="\t", strict=True))) < len(lines)
    except csv.Error as error:
        return "field limit" not in str(error)


def has_only_a_header(head: bytes, is_whole: bool) -> bool:
    return is_whole and len([line for line in _first_lines(head, True) if line.strip(",;\t| ")]) == 1
