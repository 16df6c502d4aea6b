"""Reads what a file of token ids says about itself: its dtype, where its ids begin, and where its documents do.

Each format is little-endian:

- nanoGPT's .bin, and OLMo's .npy: the ids and nothing else.
- llm.c's .bin: 256 32-bit integers (a magic number, a version, the count of ids), then the ids.
- Megatron's .bin: the ids. Its .idx has a 34-byte header, then each sequence's length in 32 bits, each sequence's byte
  offset in 64 bits, and the first sequence of each document in 64 bits.
- NumPy's .npy: one axis of ids, or one document in each row.
"""

import io
import struct
from typing import NamedTuple

import numpy as np

from easylaunch.errors import DataError

INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_BYTES = 1024
_LLM_C_SEPARATORS = {20240520: (50256, None), 20240801: (None, 128000)}
"""By magic number, the EOS or else the BOS that parts the documents: GPT-2's, and Llama 3's."""


class Header(NamedTuple):
    dtype: np.dtype
    offset: int = 0
    """The byte at which the ids begin."""
    row_length: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None


class IndexHeader(NamedTuple):
    dtype: np.dtype
    sequences: int
    documents: int
    """The entries in the list of documents, whose last is the number of sequences."""


def read_header(head: bytes, size: int, name: str) -> Header | None:
    """The header at the start of a file of `size` bytes. None if it has none."""
    if head.startswith(b"\x93NUMPY"):
        return _of_numpy(head, size, name)
    if len(head) < _LLM_C_BYTES or (magic := int.from_bytes(head[:4], "little")) not in _LLM_C_SEPARATORS:
        return None
    count = int.from_bytes(head[8:12], "little")
    if (width := (size - _LLM_C_BYTES) / max(count, 1)) not in (2, 4):
        raise DataError(f"{name} does not hold the {count:,} ids that its header names. Check that it is whole.")
    return Header(np.dtype(f"<u{width:.0f}"), _LLM_C_BYTES, None, *_LLM_C_SEPARATORS[magic])


def _of_numpy(head: bytes, size: int, name: str) -> Header:
    file = io.BytesIO(head)
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_transposed, dtype = read(file)
    except ValueError as error:
        raise DataError(f"{name} has a damaged header ({error}). Save it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_transposed:
        order = ", in Fortran order" if is_transposed else ""
        raise DataError(f"{name} holds {dtype} of shape {shape}{order}. Save integers, with one axis or two.")
    if file.tell() + int(np.prod(shape)) * dtype.itemsize != size:
        raise DataError(f"{name} does not hold the {shape} ids that its header names. Check that it is whole.")
    return Header(dtype, file.tell(), shape[1] if len(shape) == 2 else None)


def read_index_header(head: bytes, size: int, name: str) -> IndexHeader:
    if len(head) < INDEX_HEADER.size or not head.startswith(_INDEX_MAGIC):
        raise DataError(f"{name} is not Megatron's memory-mapped index. Write it again, or move it away.")
    _, version, code, sequences, documents = INDEX_HEADER.unpack_from(head)
    if version != 1 or code not in _INDEX_DTYPES:
        raise DataError(f"{name} has version {version} and dtype code {code}. Version 1 with integers is read.")
    if size < INDEX_HEADER.size + 12 * sequences + 8 * documents:
        raise DataError(f"{name} is cut short. Fetch it again.")
    return IndexHeader(np.dtype(_INDEX_DTYPES[code]), sequences, documents)


def document_starts(index: np.ndarray, header: IndexHeader, count: int, name: str) -> np.ndarray:
    """The offset in ids of each document. `index` is the bytes of an .idx, for a .bin of `count` ids."""
    offsets_at = INDEX_HEADER.size + 4 * header.sequences
    documents_at = offsets_at + 8 * header.sequences
    lengths = index[INDEX_HEADER.size : offsets_at].view("<i4")
    if (listed := int(lengths.sum(dtype=np.int64))) != count:
        raise DataError(f"{name} lists {listed:,} ids, but its .bin has {count:,}. Check that both are whole.")
    firsts = index[documents_at : documents_at + 8 * header.documents].view("<i8")
    starts = index[offsets_at:documents_at].view("<i8")[firsts[firsts < header.sequences]] // header.dtype.itemsize
    return np.asarray(starts[starts < count])
