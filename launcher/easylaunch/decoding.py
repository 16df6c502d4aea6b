"""Turns a file's bytes into text, the same way for configs and data.

A file is UTF-8, unless it shows itself to be UTF-16 or UTF-32. A byte order mark is dropped, and every line end
becomes a line feed. Other encodings cannot be told apart with certainty, so they are refused.
"""

import codecs
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from easylaunch.errors import DataError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CHUNK = 1 << 16
LONGEST_ROW, LONGEST_DOCUMENT, DEEPEST = 1 << 28, 1 << 26, 100
"""The characters of one row of data, and of a config or a template; and the levels of lists and objects in either."""


def encoding_of(head: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    # With no mark, UTF-16 shows in the zero byte of each ASCII character.
    even, odd = head[0:512:2], head[1:512:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and 0 not in low:
            return name
    return "utf-8-sig"


def text_chunks(file: IO[bytes], name: str) -> Iterator[str]:
    block = file.read(_CHUNK)
    encoding, line = encoding_of(block), 1
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            fault = f"byte 0x{error.object[error.start]:02x} is not valid {encoding.removesuffix('-sig').upper()}"
            raise DataError(f"{name}, line {line}: {fault}. Save the file as UTF-8.") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise DataError(f"{name}, line {line}: a zero byte, so this is not a text file. Save it as UTF-8 text.")
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = file.read(_CHUNK)


def too_long(where: str) -> DataError:
    return DataError(f"{where}: the row is longer than {LONGEST_ROW >> 20} MiB. Split it, with one row on each line.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST + 1):
        nested = [one for one in level if isinstance(one, dict | list)]
        if not (level := [item for one in nested for item in (one.values() if isinstance(one, dict) else one)]):
            return False
    return True


def from_json(text: str) -> Any:
    """Raises RecursionError if it is nested too deeply, at the same depth in every version of Python."""
    value = json.loads(text)
    if text.count("[") + text.count("{") > DEEPEST and is_too_deep(value):
        raise RecursionError
    return value


def too_deep(where: str) -> DataError:
    return DataError(f"{where}: lists or objects are nested more than {DEEPEST} deep. Flatten them.")


def lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, this splits at line feeds alone."""
    pending, size, number = list[str](), 0, 1
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join([*pending, line, "\n"])
            pending.clear()
        pending.append(rest)
        size, number = len(rest) + (0 if whole else size), number + len(whole)
        if size > LONGEST_ROW:
            raise too_long(f"{name}, line {number}")
    if last := "".join(pending):
        yield last


def read_text(path: str) -> str:
    with open(path, "rb") as file:
        chunks = list(itertools.islice(text_chunks(file, path), LONGEST_DOCUMENT // _CHUNK + 1))
        if file.read(1):
            raise DataError(f"{path} is larger than {LONGEST_DOCUMENT >> 20} MiB, so it is no config. Check the path.")
    return "".join(chunks)
