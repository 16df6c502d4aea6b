"""Finds the text or the token ids in each row, and cuts long texts into chunks that tokenize independently."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.data.chat.messages import parsed
from easylaunch.data.fields import LOSS_MASKS, PACKING, TOKEN_WEIGHTS, Findings, find_column, folded, is_empty, shown
from easylaunch.data.files.recognition import kind_of_row
from easylaunch.data.files.sources import Source
from easylaunch.errors import DataError

_CHUNK_CHARACTERS = 1 << 15
IGNORED_LABEL = -100
_LONGEST_TOKEN = 128
_FOR_SEGMENTS = "Write them as messages, with data.chat_template raw, or as input_ids with labels"
# No pre-tokenizer joins a letter to the space or line end after it. Text with neither is cut at its full stops.
_CUTS = (re.compile(r"(?s).*[^\W\d_](?=[ \n])"), re.compile(r"(?s).*\w(?=[^\w'])"))


class TextChunk(NamedTuple):
    """Part of a document's text, or all of it."""

    where: str
    text: str
    before: str = ""
    """The end of the previous chunk, as context: a tokenizer may treat the start of a text specially."""
    last: bool = True
    parse: bool = False
    """Whether special tokens spelled out in the text are encoded as those tokens."""


class Ids(NamedTuple):
    where: str
    ids: np.ndarray
    trained: np.ndarray
    pictures: tuple[Any, ...] = ()
    record: bytes | None = None
    """What is kept beside the tokens: a label, or the row that a prompt is from."""


def documents(
    source: Source, columns: Sequence[str], ignored: Collection[str], on_row: Callable[[Findings, str], None]
) -> Iterator[TextChunk | Ids]:
    """Yields a source's documents as text chunks or token ids, except empty ones. `on_row` gets each row's findings."""
    if source.text:
        yield from chunked(source.text(), source.name)
    if not source.rows:
        return
    for where, row in source.rows(columns or ("input_ids", "text")):
        if isinstance(row, str):
            row = {columns[0] if columns else "text": row}
        if not isinstance(row, dict):
            raise DataError(f'{where}: the row is {shown(row)}. Write an object, such as {{"text": "..."}}.')
        findings = Findings(ignored)
        found = _document(findings.kept(row), columns, source.is_table, where, findings)
        on_row(findings, where)
        yield from found


def _document(
    row: dict[str, Any], columns: Sequence[str], is_table: bool, where: str, findings: Findings
) -> Iterable[TextChunk | Ids]:
    ids_column = find_column(row, "input_ids")
    names = columns or ["input_ids" if ids_column and row[ids_column] is not None else "text"]
    keys = [_column(row, name, where) for name in names]
    values = [row[key] for key in keys]
    others = {key: value for key, value in row.items() if key not in keys}
    if len(values) == 1 and (isinstance(values[0], list) or names[0] == "input_ids"):
        if is_table:
            findings.changes.append("a table's cell is now read as token ids")
        return _ids(parsed(values[0]) if is_table else values[0], others, names[0], where, findings)
    for name, value in zip(names, values, strict=True):
        if not isinstance(value, str):
            raise DataError(f"{where}: {name!r} is {shown(value)}, not text. Mend the row, or set data.columns.")
    for key, value in others.items():
        if folded(key) in LOSS_MASKS and not is_empty(value):
            findings.refuse(key, f"{key} marks tokens to train, but the row is read as text", "Give input_ids with it")
        elif _are_labelled_segments(key, value):
            findings.refuse(key, "segments marks the text to train, and is not read", _FOR_SEGMENTS)
    findings.add_unused(others)
    return chunked([encodable("\n\n".join(filter(None, values)), where)], where)


def _are_labelled_segments(key: str, value: Any) -> bool:
    """Whether a field is Axolotl's `segments`, which have boolean labels. A transcript's segments have none."""
    segments = parsed(value) if folded(key) == "segments" else None
    return isinstance(segments, list) and any(
        isinstance(one, dict) and isinstance(one.get("label"), bool) for one in segments
    )


def _column(row: dict[str, Any], name: str, where: str) -> str:
    if (found := find_column(row, name)) is None:
        advice = f"Set data.type to {kind}." if (kind := kind_of_row(row, {})) else "Set data.columns."
        if any(_are_labelled_segments(*cell) for cell in row.items()):
            advice = f"Labelled segments are not read. {_FOR_SEGMENTS}."
        raise DataError(f"{where}: no column {name!r}; the row has {', '.join(row) or 'none'}. {advice}")
    return found


def encodable(text: str, where: str) -> str:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise DataError(f"{where}: {half[0]!r} is half of a character. Mend or remove the row.")
    return text


def _integers(value: Any, name: str, where: str) -> np.ndarray:
    if not isinstance(value, list) or not set(map(type, value)) <= {int} or max(map(abs, value), default=0) >= 2**30:
        raise DataError(f"{where}: {name!r} is {shown(value)}, not a list of token ids. Mend or remove the row.")
    return np.array(value, np.int64)


def _is_packed(name: str, values: list[Any]) -> bool:
    """Whether the field shows several documents in one row. Positions that drop to 0 and stay there are padding."""
    return len(values) > 1 if name == "seq_lengths" else list(itertools.pairwise(values)).count((0, 1)) > 1


def _ids(value: Any, others: dict[str, Any], name: str, where: str, findings: Findings) -> list[Ids]:
    ids = _integers(value, name, where)
    labels = ids
    real = np.ones(len(ids), bool)
    trained = np.ones(len(ids), bool)
    for key, cell in others.items():
        known = folded(key) in ("labels", "attention_mask", *LOSS_MASKS, *TOKEN_WEIGHTS, *PACKING)
        if not known or not isinstance(listed := parsed(cell), list):
            if folded(key) in LOSS_MASKS and not is_empty(cell):
                findings.refuse(key, f"{key} is not a list", "Give a 0 or a 1 for each id")
            findings.add_unused([key])
        elif folded(key) in PACKING:
            if _is_packed(folded(key), listed):
                findings.refuse(key, f"{key} says that the row packs several documents", "Give each its own row")
            findings.add_unused([key])
        elif folded(key) in ("labels", "attention_mask"):
            if len(array := _integers(listed, key, where)) != len(ids):
                raise DataError(f"{where}: {len(array)} {key} for {len(ids)} ids. Give one for each id.")
            if folded(key) == "labels":
                labels = array
            else:
                real = array != 0
            if key != folded(key) or listed is not cell:
                findings.changes.append(f"{key} is now read")
        elif len(listed) != len(ids) or any(one not in (0, 1) for one in listed):
            findings.refuse(key, f"{key} does not have a 0 or a 1 for each id", "Mend the row")
        else:
            trained &= np.array(listed, bool)
    ids = ids[real]
    labels = labels[real]
    trained = trained[real]
    if (ids < 0).any():
        raise DataError(f"{where}: token id {ids.min()} is negative. Mend or remove the row.")
    if ((labels != ids) & (labels != IGNORED_LABEL)).any():
        raise DataError(f"{where}: each label must be its own token's id, or -100. Do not shift the labels.")
    if (~trained & (labels != IGNORED_LABEL)).any():
        findings.changes.append("the tokens that its mask leaves out are no longer trained")
    return [Ids(where, ids, trained & (labels != IGNORED_LABEL))] if len(ids) else []


def with_whole_tokens(items: Iterable[TextChunk | Ids], special: re.Pattern[str]) -> Iterator[TextChunk | Ids]:
    """Marks the chunks for parsing, and moves each cut that falls inside a special token to that token's end."""
    previous: TextChunk | Ids | None = None
    for item in items:
        item = item._replace(parse=True) if isinstance(item, TextChunk) else item
        if isinstance(previous, TextChunk) and isinstance(item, TextChunk) and item.before and not previous.last:
            tail = previous.text[-_LONGEST_TOKEN:]
            for token in special.finditer(tail + item.text[:_LONGEST_TOKEN]):
                if token.start() < len(tail) < token.end():
                    moved = token.end() - len(tail)
                    previous = previous._replace(text=previous.text + item.text[:moved])
                    item = item._replace(text=item.text[moved:], before=token[0])
        if previous is not None:
            yield previous
        previous = item
    if previous is not None:
        yield previous


def chunked(texts: Iterable[str], where: str) -> Iterator[TextChunk]:
    rest, before = "", ""
    for text in texts:
        rest += text
        start = 0
        while len(rest) - start > 2 * _CHUNK_CHARACTERS:
            found = next(filter(None, (cut.match(rest, start, start + _CHUNK_CHARACTERS) for cut in _CUTS)), None)
            end = found.end() if found else start + _CHUNK_CHARACTERS
            yield TextChunk(where, rest[start:end], before, last=False)
            before = rest[max(start, end - 32) : end]
            start = end
        rest = rest[start:]
    if before or rest.strip():
        yield TextChunk(where, rest, before)
