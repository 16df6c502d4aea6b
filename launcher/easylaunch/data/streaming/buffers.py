"""Keeps the tokens of a stream's buffer compressed. At four bytes each, they would be several times the text's size."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np

from easylaunch.data.text.cache import Corpus, batches, in_memory
from easylaunch.data.text.documents import Ids, TextChunk
from easylaunch.data.text.tokenizer import Tokenizer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 2048


class CompressedTokens:
    """Stands in for an array of 32-bit tokens, of which only slices and single tokens are read."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = np.zeros(0, "<u4")

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK + len(self._tail)

    def extend(self, tokens: np.ndarray) -> None:
        tokens = np.concatenate([self._tail, tokens], dtype="<u4")
        whole = len(tokens) - len(tokens) % _BLOCK
        # Group the bytes by significance: the high bytes are mostly zero, and so compress well.
        planes = tokens[:whole].view(np.uint8).reshape(-1, _BLOCK, 4).transpose(0, 2, 1)
        self._blocks += [zstd.compress(block.tobytes(), 1) for block in planes]
        self._tail = tokens[whole:].copy()

    def _block(self, index: int) -> np.ndarray:
        if index == len(self._blocks):
            return self._tail
        planes = np.frombuffer(zstd.decompress(self._blocks[index]), np.uint8).reshape(4, _BLOCK)
        return np.stack(list(planes), 1).view("<u4")[:, 0]

    def __getitem__(self, index: slice | int) -> np.ndarray:
        if not isinstance(index, slice):
            return self._block(index // _BLOCK)[index % _BLOCK]
        start, stop, _ = index.indices(len(self))
        first = start // _BLOCK
        last = max(stop - 1, start) // _BLOCK
        tokens = np.concatenate([self._block(block) for block in range(first, last + 1)])
        return tokens[start - first * _BLOCK : stop - first * _BLOCK]


def buffer_corpus(items: Iterable[TextChunk | Ids], tokenizer: Tokenizer) -> Corpus | None:
    """Like `in_memory`, but encodes a batch at a time and compresses the tokens. Returns None if there are no items."""
    tokens = CompressedTokens()
    starts = []
    largest = (-1, "")
    tokenized = False
    document_images: list[tuple[Any, ...]] = []
    records: list[bytes] = []
    for batch in batches(items):
        encoded = in_memory(batch, tokenizer)
        starts.append(len(tokens) + encoded.starts[:-1])
        tokens.extend(encoded.tokens)
        records += encoded.records
        document_images += encoded.document_images or [()] * len(batch)
        if encoded.largest_id > largest[0]:
            largest = encoded.largest_id, encoded.largest_at
        tokenized |= encoded.tokenized
    if not starts:
        return None
    bounds = np.concatenate([*starts, [len(tokens)]])
    return Corpus(
        Path(),
        cast(np.ndarray, tokens),
        bounds,
        *largest,
        tokenized,
        document_images=document_images if any(document_images) else (),
        records=records,
    )
