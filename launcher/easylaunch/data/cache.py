"""The token cache: all of a corpus's tokens in one file, built once and shared between runs.

A cache is a folder named after the hash of what went into it, so no text is stale. `tokens.bin` holds
little-endian 32-bit words: a token id, and two flags in the top bits. `starts.bin` holds each document's offset
as 64 bits. The folder is built under another name and renamed, so it is whole or absent.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from easylaunch.data.documents import Ids, Piece
from easylaunch.data.sources import Source
from easylaunch.data.tokenizer import Tokenizer
from easylaunch.errors import DataError
from easylaunch.reporting.log import Log
from easylaunch.runs.lock import locked

FIRST = np.uint32(1 << 31)
"""The token starts a document."""
UNTRAINED = np.uint32(1 << 30)
ID = np.uint32((1 << 30) - 1)

_VERSION = 1
_BATCH = 1 << 19


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokens: np.ndarray
    starts: np.ndarray
    """Where each document starts, and last, where the tokens end."""
    largest_id: int
    largest_at: str
    """The place of the largest id, for when that does not fit the model."""
    tokenized: bool
    """Whether any of it was text."""
    counts: dict[str, int] = field(default_factory=dict)
    """What the reader counted on the way."""
    album: Sequence[tuple[Any, ...]] = ()
    """Each document's images, if it was read for a model that sees them."""


def cached_corpus(
    sources: Sequence[Source],
    items: Iterable[Piece | Ids],
    reading: list[Any],
    tokenizer: Tokenizer,
    root: Path,
    key: str,
    log: Log,
    counts: Mapping[str, int] | None = None,
    images: bool = False,
) -> Corpus:
    """`items` are read only if the cache lacks them. `reading` is all else that they depend on."""
    inputs = [_VERSION, [source.digest for source in sources], reading, tokenizer.digest]
    folder = root / "tokens" / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]
    if corpus := _open(folder):
        return corpus
    scratch = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), lambda owner: log.info(f"Waiting for {owner} to tokenize this data.")):
            if corpus := _open(folder):
                return corpus
            try:
                for leftover in (scratch, folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                scratch.mkdir()
                about = _write(scratch, sources, _albumed(items, scratch) if images else items, tokenizer, key, log)
                (scratch / "about.json").write_text(json.dumps(about | ({"counts": counts} if counts else {})))
                scratch.rename(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise DataError(f"The token cache {root} cannot be written: {error.strerror}. Set data.cache_dir.") from None
    if not (corpus := _open(folder)):
        raise DataError(f"{key}: an image has changed while the data was read. Run the command again.")
    return corpus


def _open(folder: Path) -> Corpus | None:
    """None if it is absent, or has been damaged or gone stale since."""
    try:
        about = json.loads((folder / "about.json").read_text())
        tokens = np.memmap(folder / "tokens.bin", "<u4", "r", shape=about.pop("tokens"))
        starts = np.memmap(folder / "starts.bin", "<i8", "r", shape=about.pop("documents") + 1)
        if (folder / "images.jsonl").exists():
            from easylaunch.data.images import album

            about["album"] = album.read(folder)
    except (OSError, ValueError):
        return None
    return Corpus(folder, np.asarray(tokens), np.asarray(starts), **about)


def _albumed(items: Iterable[Any], folder: Path) -> Iterator[Piece | Ids]:
    from easylaunch.data.images import album

    for batch in _batches(items):
        album.append(folder, [getattr(item, "pictures", ()) for item in batch])
        yield from batch


def _write(
    folder: Path, sources: Sequence[Source], items: Iterable[Piece | Ids], tokenizer: Tokenizer, key: str, log: Log
) -> dict[str, Any]:
    count, document_count, largest, tokenized = 0, 0, (-1, ""), False
    with (
        open(folder / "tokens.bin", "wb") as tokens,
        open(folder / "starts.bin", "wb") as starts,
        log.task("Tokenizing", sum(source.size for source in sources)) as advance,
    ):
        for batch in _batches(items):
            part = in_memory(batch, tokenizer)
            if part.largest_id > largest[0]:
                largest = part.largest_id, part.largest_at
            tokens.write(part.tokens.astype("<u4", copy=False).data)
            starts.write((count + part.starts[:-1]).astype("<i8").data)
            count, document_count = count + len(part.tokens), document_count + len(part.starts) - 1
            tokenized |= part.tokenized
            advance(sum(map(_size, batch)))
        starts.write(np.array([count], "<i8").data)
        for file in (tokens, starts):
            file.flush()
            os.fsync(file.fileno())
    if not count:
        names = ", ".join(source.name for source in sources[:3]) + (", ..." if len(sources) > 3 else "")
        raise DataError(
            f"{key}: there is no text to train on in {names or 'an empty list'}. Give a file that has some."
        )
    about = {"tokens": count, "documents": document_count, "largest_id": largest[0], "largest_at": largest[1]}
    return about | {"tokenized": tokenized}


def in_memory(items: Sequence[Piece | Ids], tokenizer: Tokenizer) -> Corpus:
    """Of one or more items. The first may go on with a document that began before it."""
    parts = [part for batch in _batches(items) for part in _encode(batch, tokenizer)]
    words, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
    offsets = np.concatenate([[0], ends[:-1]])
    begins = np.array([isinstance(item, Ids) or not item.before for item in items]) & (ends > offsets)
    words[offsets[begins]] |= FIRST
    ids, tokenized = words & ID, any(isinstance(item, Piece) for item in items)
    largest = (int(ids.max()), items[np.searchsorted(ends, ids.argmax(), "right")].where) if len(ids) else (-1, "")
    starts, album = np.append(offsets[begins], len(words)), [getattr(item, "pictures", ()) for item in items]
    return Corpus(Path(), words, starts, largest[0], largest[1], tokenized, album=album if any(album) else ())


def _size(item: Piece | Ids) -> int:
    return (
        len(item.text)
        if isinstance(item, Piece)
        else 4 * len(item.ids) + sum(len(x.content or ()) for x in item.pictures)
    )


def _batches(items: Iterable[Piece | Ids]) -> Iterator[list[Piece | Ids]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + _size(item) + 64) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[Piece | Ids], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each item's words. A Hugging Face tokenizer spreads the batch over all cores."""
    texts = [item for item in batch if isinstance(item, Piece)]
    encoded = iter(tokenizer.encode([item.before + item.text for item in texts]))
    overlaps = iter(tokenizer.encode([item.before for item in texts if item.before]))
    bos, eos = (np.array([] if one is None else [one], np.uint32) for one in (tokenizer.bos_id, tokenizer.eos_id))
    parts = []
    for item in batch:
        if isinstance(item, Ids):
            parts.append(np.where(item.trained, item.ids, item.ids | UNTRAINED).astype(np.uint32))
        else:
            body = next(encoded)[len(next(overlaps)) if item.before else 0 :]
            parts.append(np.concatenate([bos[: not item.before], body, eos[: item.last]]))
    return parts
