"""One file of token ids, read where it lies. Opening it reads a few samples, whatever its size."""

import functools
import hashlib
import os
from dataclasses import dataclass
from typing import Literal

import numpy as np

from easylaunch.data.files.locations import DataFile, reaching
from easylaunch.data.ids.headers import INDEX_HEADER, Header, document_starts, read_header, read_index_header
from easylaunch.errors import DataError

_SAMPLE_BYTES, _LOCAL_SAMPLES = 1 << 16, 16
_SCANNED_AT_ONCE = 1 << 22
_MOST_MAPPED = 256
"""Each mapping keeps a file open, and a process may have few."""


@dataclass(frozen=True)
class IdRules:
    """What the config says about files of ids."""

    vocab_size: int
    dtype: str | None
    eos_id: int | Literal["auto"] | None
    bos_id: int | None
    tokenizer_eos_id: int | None
    """None if no tokenizer is known to have made the ids."""


@functools.lru_cache(_MOST_MAPPED)
def _mapped(path: str, version: tuple[int, int]) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _version(file: DataFile) -> tuple[int, int]:
    return file.size, os.stat(file.local_path).st_mtime_ns if file.local_path else 0


def _read(file: DataFile, start: int, count: int) -> bytes:
    with reaching(file.name), file.open() as opened:
        raw = getattr(opened, "raw", opened)  # Bypass the buffer, which would fetch far more.
        raw.seek(start)
        content = b""
        while len(content) < count and (block := raw.read(count - len(content))):
            content += block
        return content


class IdFile:
    def __init__(self, file: DataFile, rules: IdRules) -> None:
        self.file, self.name, self._vocab_size = file, file.name, rules.vocab_size
        self._version = _version(file)
        head = _read(file, 0, _SAMPLE_BYTES)
        self.header = self._header(head, rules)
        self.count, rest = divmod(file.size - self.header.offset, self.header.dtype.itemsize)
        if rest:
            raise DataError(f"{self.name} is no whole number of {self.header.dtype} ids. Check that it is whole.")
        self.eos_id, self.bos_id = self._separators(rules)
        self.sample = self._sample(head)
        """Ids from a few places in the file."""
        index = self.file.index and (self._index_header, self.file.index.size)
        identity = self.count, index, self.header.row_length, self.eos_id, self.bos_id, self.sample.tobytes()
        self.digest = hashlib.sha256(repr(identity).encode()).hexdigest()

    def _header(self, head: bytes, rules: IdRules) -> Header:
        if index := self.file.index:
            self._index_header = read_index_header(_read(index, 0, INDEX_HEADER.size), index.size, index.name)
            header = Header(self._index_header.dtype)
        elif (found := read_header(head, self.file.size, self.name)) is not None:
            header = found
        else:
            return Header(np.dtype(rules.dtype or self._default_dtype(head)).newbyteorder("<"))
        if rules.dtype not in (None, header.dtype.name):
            raise DataError(f"{self.name} says that it holds {header.dtype.name}. Remove data.ids_dtype.")
        return header

    def _default_dtype(self, head: bytes) -> str:
        """A file without a header holds 16-bit ids, unless anything speaks against that."""
        advice = "Set data.ids_dtype to uint16, uint32 or whichever it holds."
        if self._vocab_size > 1 << 16:
            raise DataError(f"{self.name} has no header, and the vocabulary is too large for 16-bit ids. {advice}")
        halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2)
        if len(halves) and halves[:, 1].max() < 16:  # The upper half of a 32-bit id is nearly always that small.
            raise DataError(f"{self.name} has no header, and its ids look wider than 16 bits. {advice}")
        return "uint16"

    @property
    def lists_documents(self) -> bool:
        return bool(self.file.index or self.header.row_length)

    def _separators(self, rules: IdRules) -> tuple[int | None, int | None]:
        """The id that ends each document, or else the one that begins each."""
        if self.lists_documents:
            if rules.bos_id is not None or rules.eos_id not in ("auto", None):
                fault = (
                    f"{self.name} has {'an index, which gives' if self.file.index else 'rows, which are'} its documents"
                )
                advice = "" if self.file.index else ", or flatten the array"
                raise DataError(f"{fault}. Remove data.eos_id and data.bos_id{advice}.")
            return None, None
        if rules.bos_id is not None or rules.eos_id != "auto":
            return None if rules.eos_id == "auto" else rules.eos_id, rules.bos_id
        if rules.tokenizer_eos_id is not None and self.header.bos_id is None:
            return rules.tokenizer_eos_id, None
        if self.header.eos_id is None and self.header.bos_id is None:
            advice = 'Set data.tokenizer to the one that made the ids, or data.eos_id; "none" makes one document of it.'
            raise DataError(f"{self.name} does not say where its documents end. {advice}")
        return self.header.eos_id, self.header.bos_id

    def _sample(self, head: bytes) -> np.ndarray:
        """The first ids, and for a local file more from all over it. A remote file costs a request for each."""
        dtype, offset = self.header.dtype, self.header.offset
        each = (len(head) - offset) // dtype.itemsize
        samples = [self._checked(np.frombuffer(head, dtype, each, offset), 0)]
        if self.file.local_path and each < self.count:
            for start in np.linspace(0, self.count - each, _LOCAL_SAMPLES, dtype=np.int64)[1:].tolist():
                samples.append(self.read(start, start + each))
        return np.concatenate(samples)

    def _checked(self, ids: np.ndarray, start: int) -> np.ndarray:
        if len(ids) and (ids.max() >= self._vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
            at = int(np.flatnonzero((ids >= self._vocab_size) | (ids < 0))[0])
            fault = f"{self.name}, id {start + at + 1:,}: {ids[at]} is outside the vocabulary of {self._vocab_size}"
            advice = "Set data.tokenizer to the one that made the ids, or raise model.vocab_size"
            raise DataError(f"{fault}. {advice}. It is read as {self.header.dtype.name}: see data.ids_dtype.")
        return ids.astype(np.uint32)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of these ids, in 32 bits."""
        first, last = (self.header.offset + at * self.header.dtype.itemsize for at in (start, stop))
        return self._checked(np.frombuffer(_read(self.file, first, last - first), self.header.dtype), start)

    def mapped(self, start: int, stop: int) -> np.ndarray:
        """As `read`, for the many small reads of a local file."""
        assert self.file.local_path is not None
        content = _mapped(self.file.local_path, self._version)[self.header.offset :]
        return self._checked(content.view(self.header.dtype)[start:stop], start)

    @functools.cached_property
    def _listed_starts(self) -> np.ndarray:
        if (index := self.file.index) is None:
            return np.arange(0, self.count, self.header.row_length)
        if index.local_path:
            content = np.asarray(np.memmap(index.local_path, np.uint8, "r"))
        else:
            content = np.frombuffer(_read(index, 0, index.size), np.uint8)
        return document_starts(content, self._index_header, self.count, index.name)

    def starts_within(self, ids: np.ndarray, start: int) -> np.ndarray:
        """The offsets in `ids` at which a document begins, other than 0. `ids` are the file's from `start` on."""
        if self.lists_documents:
            first, last = np.searchsorted(self._listed_starts, [start + 1, start + len(ids)])
            return self._listed_starts[first:last] - start
        if self.bos_id is not None:
            return np.flatnonzero(ids[1:] == self.bos_id) + 1
        return np.flatnonzero(ids[:-1] == self.eos_id) + 1 if self.eos_id is not None else np.zeros(0, np.int64)

    def all_starts(self) -> np.ndarray:
        """The offset of every document. Unless they are listed, this reads the whole file."""
        if self.lists_documents:
            return np.union1d([0], self._listed_starts)
        found = [np.zeros(1, np.int64)]
        for start in range(0, self.count, _SCANNED_AT_ONCE):
            ids = self.read(start, min(start + _SCANNED_AT_ONCE + 1, self.count))
            found.append(start + self.starts_within(ids, start))
        return np.concatenate(found)
