"""Finds the text or the token ids in each row, and cuts long texts into pieces that tokenize independently."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.data.readers import find_column
from easylaunch.data.recognition import kind_of_row
from easylaunch.data.sources import Source
from easylaunch.errors import DataError

PIECE = 1 << 15
IGNORED_LABEL = -100
# No pre-tokenizer joins a letter to the space or line end after it. Text with neither is cut at its full stops.
_CUTS = (re.compile(r"(?s).*[^\W\d_](?=[ \n])"), re.compile(r"(?s).*\w(?=[^\w'])"))


class Piece(NamedTuple):
    """Part of a document's text, or all of it."""

    where: str
    text: str
    before: str = ""
    """The end of the previous piece. A tokenizer may treat the start of a text specially, so it sees this first."""
    last: bool = True


class Ids(NamedTuple):
    where: str
    ids: np.ndarray
    trained: np.ndarray
    pictures: tuple[Any, ...] = ()


def documents(source: Source, columns: Sequence[str]) -> Iterator[Piece | Ids]:
    """Documents with nothing in them give nothing."""
    if source.text:
        yield from pieces(source.text(), source.name)
    for where, row in source.rows(columns or ("input_ids", "text")) if source.rows else ():
        row = {(columns or ["text"])[0]: row} if isinstance(row, str) else row
        if not isinstance(row, dict):
            raise DataError(f'{where}: the row is {_shown(row)}. Write an object, such as {{"text": "..."}}.')
        names = columns or ["input_ids" if row.get(find_column(row, "input_ids")) is not None else "text"]
        values = [_cell(row, name, where) for name in names]
        if len(values) == 1 and (isinstance(values[0], list) or names[0] == "input_ids"):
            yield from _ids(values[0], row, names[0], where)
            continue
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, str):
                raise DataError(f"{where}: {name!r} is {_shown(value)}, not text. Mend the row, or set data.columns.")
        yield from pieces([encodable("\n\n".join(filter(None, values)), where)], where)


def _shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:60]


def _cell(row: dict[str, Any], name: str, where: str) -> Any:
    if (found := find_column(row, name)) is None:
        advice = f"Set data.type to {kind}." if (kind := kind_of_row(row, {})) else "Set data.columns."
        raise DataError(f"{where}: no column {name!r}; the row has {', '.join(row) or 'none'}. {advice}")
    return row[found]


def encodable(text: str, where: str) -> str:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise DataError(f"{where}: {half[0]!r} is half of a character. Mend or remove the row.")
    return text


def _integers(value: Any, name: str, where: str) -> np.ndarray:
    if not isinstance(value, list) or not set(map(type, value)) <= {int} or max(map(abs, value), default=0) >= 2**30:
        raise DataError(f"{where}: {name!r} is {_shown(value)}, not a list of token ids. Mend or remove the row.")
    return np.array(value, np.int64)


def _ids(value: Any, row: dict[str, Any], name: str, where: str) -> Iterator[Ids]:
    ids = _integers(value, name, where)
    beside = {
        key: _integers(row[key], key, where) for key in ("labels", "attention_mask") if isinstance(row.get(key), list)
    }
    for key, array in beside.items():
        if len(array) != len(ids):
            raise DataError(f"{where}: {len(array)} {key} for {len(ids)} ids. Give one for each id.")
    real = beside.get("attention_mask", np.ones_like(ids)) != 0
    ids, labels = ids[real], beside.get("labels", ids)[real]
    if (ids < 0).any():
        raise DataError(f"{where}: token id {ids.min()} is negative. Mend or remove the row.")
    if ((labels != ids) & (labels != IGNORED_LABEL)).any():
        raise DataError(f"{where}: each label must be its own token's id, or -100. Do not shift the labels.")
    if len(ids):
        yield Ids(where, ids, labels != IGNORED_LABEL)


def pieces(chunks: Iterable[str], where: str) -> Iterator[Piece]:
    rest, before = "", ""
    for chunk in chunks:
        rest, start = rest + chunk, 0
        while len(rest) - start > 2 * PIECE:
            found = next(filter(None, (cut.match(rest, start, start + PIECE) for cut in _CUTS)), None)
            end = found.end() if found else start + PIECE
            yield Piece(where, rest[start:end], before, last=False)
            before, start = rest[max(start, end - 32) : end], end
        rest = rest[start:]
    if before or rest.strip():
        yield Piece(where, rest, before)
