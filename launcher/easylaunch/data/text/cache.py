"""The token cache: all of a corpus's tokens in one file, built once and shared between runs.

A cache is a folder named after the hash of its inputs, so changed text gets a new cache. `tokens.bin` holds
little-endian 32-bit integers: a token id, and two flags in the top bits. `starts.bin` holds each document's offset in
64 bits, and `records.arrow` any record that each has. The folder is built under another name and renamed, so it is
complete or absent. Checksums detect any later damage, and the cache is then built again.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from easylaunch.data.files.sources import Source
from easylaunch.data.text.checksums import is_intact, seal
from easylaunch.data.text.documents import Ids, TextChunk
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.errors import DataError
from easylaunch.io.atomic import atomic_write
from easylaunch.io.lock import locked
from easylaunch.reporting.log import Log

FIRST = np.uint32(1 << 31)
"""The flag bit of a token that starts a document."""
UNTRAINED = np.uint32(1 << 30)
ID = np.uint32((1 << 30) - 1)

_VERSION = 1
_BATCH = 1 << 19
_RECORDS = "records.arrow"


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokens: np.ndarray
    starts: np.ndarray
    """The offset of each document in `tokens`, followed by the total number of tokens."""
    largest_id: int
    largest_at: str
    """Where in the data the largest id occurs, for the error if it is outside the model's vocabulary."""
    tokenized: bool
    """Whether any document was text, rather than token ids."""
    counts: dict[str, int] = field(default_factory=dict)
    """The `Audit.counts` from reading the data."""
    document_images: Sequence[tuple[Any, ...]] = ()
    """Each document's images, if the data was read for a model that takes images."""
    records: Sequence[bytes] = ()
    """Each document's `Ids.record`, if the data has such."""

    def documents_at(self, offsets: np.ndarray) -> np.ndarray:
        """The index of the document that holds each of these tokens."""
        return np.searchsorted(self.starts, offsets, "right") - 1


def cached_corpus(
    sources: Sequence[Source],
    items: Iterable[TextChunk | Ids],
    inputs: list[Any],
    tokenizer: Tokenizer,
    root: Path,
    key: str,
    log: Log,
    counts: Mapping[str, int],
    rules: list[Any],
    images: bool = False,
    records: bool = False,
) -> Corpus:
    """Opens the token cache of these sources, building it from `items` only if it is missing, stale or damaged.

    `inputs` and `rules` hold all the other settings that the tokens depend on.
    """
    hashed = [_VERSION, [source.digest for source in sources], inputs, tokenizer.digest]
    folder = root / "tokens" / f"{_hash(hashed)[:32]}-{_hash(rules)[:16]}"
    if is_intact(folder, root) and (corpus := _open(folder)):
        return corpus
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), lambda owner: log.info(f"Waiting for {owner} to tokenize this data.")):
            if is_intact(folder, root):
                if corpus := _open(folder):
                    return corpus
            elif folder.exists():
                log.info(f"The token cache {folder} is damaged, or cannot be checked. It is built again.")
            shutil.rmtree(folder, ignore_errors=True)
            with atomic_write(folder, only_writer=True) as partial:
                partial.mkdir()
                if images:
                    items = _caching_images(items, partial)
                if records:
                    items = _caching_records(items, partial)
                about = _write(partial, sources, items, tokenizer, key, log)
                if counts:
                    about["counts"] = counts
                (partial / "about.json").write_text(json.dumps(about))
                seal(partial, root)
    except OSError as error:
        raise DataError(f"The token cache {root} cannot be written: {error.strerror}. Set data.cache_dir.") from None
    if not (corpus := _open(folder)):
        raise DataError(f"{key}: an image has changed while the data was read. Run the command again.")
    return corpus


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _open(folder: Path) -> Corpus | None:
    """Memory-maps a cache folder. Returns None if it is missing, or if one of its images has changed."""
    try:
        about = json.loads((folder / "about.json").read_text())
        tokens = np.memmap(folder / "tokens.bin", "<u4", "r", shape=about.pop("tokens"))
        starts = np.memmap(folder / "starts.bin", "<i8", "r", shape=about.pop("documents") + 1)
        if (folder / "images.jsonl").exists():
            from easylaunch.data.images import image_cache

            about["document_images"] = image_cache.read(folder)
        if (folder / _RECORDS).exists():
            about["records"] = _MappedRecords(folder / _RECORDS)
    except (OSError, ValueError):
        return None
    return Corpus(folder, np.asarray(tokens), np.asarray(starts), **about)


def _caching_images(items: Iterable[Any], folder: Path) -> Iterator[TextChunk | Ids]:
    from easylaunch.data.images import image_cache

    for batch in batches(items):
        image_cache.append(folder, [_pictures(item) for item in batch])
        yield from batch


def _caching_records(items: Iterable[Any], folder: Path) -> Iterator[TextChunk | Ids]:
    import pyarrow

    schema = pyarrow.schema({"record": pyarrow.large_binary()})
    with pyarrow.ipc.new_file(str(folder / _RECORDS), schema) as file:
        for batch in batches(items):
            file.write(pyarrow.record_batch([_records(batch)], schema))
            yield from batch


class _MappedRecords(Sequence[bytes]):
    def __init__(self, path: Path) -> None:
        import pyarrow

        self._column = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()[0]

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        return self._column[int(index)].as_py()


def _records(items: Sequence[TextChunk | Ids]) -> list[bytes]:
    return [item.record for item in items if isinstance(item, Ids) and item.record is not None]


def _write(
    folder: Path, sources: Sequence[Source], items: Iterable[TextChunk | Ids], tokenizer: Tokenizer, key: str, log: Log
) -> dict[str, Any]:
    count = 0
    document_count = 0
    largest = (-1, "")
    tokenized = False
    with (
        open(folder / "tokens.bin", "wb") as tokens,
        open(folder / "starts.bin", "wb") as starts,
        log.task("Tokenizing", sum(source.size for source in sources)) as advance,
    ):
        for batch in batches(items):
            encoded = in_memory(batch, tokenizer)
            if encoded.largest_id > largest[0]:
                largest = encoded.largest_id, encoded.largest_at
            tokens.write(encoded.tokens.astype("<u4", copy=False).data)
            starts.write((count + encoded.starts[:-1]).astype("<i8").data)
            count += len(encoded.tokens)
            document_count += len(encoded.starts) - 1
            tokenized |= encoded.tokenized
            advance(sum(map(_size, batch)))
        starts.write(np.array([count], "<i8").data)
    if not count:
        names = ", ".join(source.name for source in sources[:3]) + (", ..." if len(sources) > 3 else "")
        raise DataError(
            f"{key}: there is no text to train on in {names or 'an empty list'}. Give a file that has some."
        )
    about = {"tokens": count, "documents": document_count, "largest_id": largest[0], "largest_at": largest[1]}
    return about | {"tokenized": tokenized}


def in_memory(items: Sequence[TextChunk | Ids], tokenizer: Tokenizer) -> Corpus:
    """Tokenizes one or more items into a corpus in memory. The first item may continue an earlier document."""
    encoded = [one for batch in batches(items) for one in _encode(batch, tokenizer)]
    tokens = np.concatenate(encoded)
    ends = np.cumsum([len(one) for one in encoded])
    offsets = np.concatenate([[0], ends[:-1]])
    begins = np.array([isinstance(item, Ids) or not item.before for item in items]) & (ends > offsets)
    tokens[offsets[begins]] |= FIRST
    ids = tokens & ID
    tokenized = any(isinstance(item, TextChunk) for item in items)
    largest = (int(ids.max()), items[int(ends.searchsorted(ids.argmax(), "right"))].where) if len(ids) else (-1, "")
    starts = np.append(offsets[begins], len(tokens))
    document_images = [_pictures(item) for item in items]
    return Corpus(
        Path(),
        tokens,
        starts,
        largest[0],
        largest[1],
        tokenized,
        document_images=document_images if any(document_images) else (),
        records=_records(items),
    )


def _pictures(item: TextChunk | Ids) -> tuple[Any, ...]:
    return item.pictures if isinstance(item, Ids) else ()


def _size(item: TextChunk | Ids) -> int:
    if isinstance(item, TextChunk):
        return len(item.text)
    return 4 * len(item.ids) + len(item.record or b"") + sum(len(picture.content or ()) for picture in item.pictures)


def batches(items: Iterable[TextChunk | Ids]) -> Iterator[list[TextChunk | Ids]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + _size(item) + 64) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[TextChunk | Ids], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each item's token ids, with the `UNTRAINED` flag. A Hugging Face tokenizer spreads the batch over all cores."""
    texts = [item for item in batch if isinstance(item, TextChunk)]
    parse = any(item.parse for item in texts)
    encoded = iter(tokenizer.encode([item.before + item.text for item in texts], parse))
    overlaps = iter(tokenizer.encode([item.before for item in texts if item.before], parse))
    bos, eos = (np.array([] if one is None else [one], np.uint32) for one in (tokenizer.bos_id, tokenizer.eos_id))
    tokens = []
    for item in batch:
        if isinstance(item, Ids):
            tokens.append(np.where(item.trained, item.ids, item.ids | UNTRAINED).astype(np.uint32))
        else:
            body = next(encoded)[len(next(overlaps)) if item.before else 0 :]
            has_bos = parse and np.array_equal(body[:1], bos)
            has_eos = parse and np.array_equal(body[-1:], eos)
            start = bos[:0] if item.before or has_bos else bos
            tokens.append(np.concatenate([start, body, eos if item.last and not has_eos else eos[:0]]))
    return tokens
