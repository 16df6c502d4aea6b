"""The text encoder: bytes, or any Hugging Face tokenizer."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from easylaunch.data.settings import BYTES_SIZE
from easylaunch.errors import DataError


class Tokenizer(Protocol):
    size: int
    bos_id: int | None
    """What a document starts with, if anything."""
    eos_id: int | None
    digest: str

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Adds no special tokens, and reads none: a text that spells one out stays text."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def save(self, folder: Path) -> None: ...


class Bytes:
    """Each byte of UTF-8 is its own id. Special ids follow those."""

    size = BYTES_SIZE
    bos_id: int | None = 257
    eos_id: int | None = 258
    digest = "bytes"
    _SPECIAL = (b"<pad>", b"<bos>", b"<eos>")

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        names = dict(enumerate(self._SPECIAL, 256))
        parts = (bytes([one]) if one < 256 else names.get(one, b"<%d>" % one) for one in map(int, ids))
        return b"".join(parts).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """There is nothing to save."""


class HuggingFace:
    def __init__(self, loaded: Any) -> None:
        import tokenizers

        self._loaded = loaded
        self._backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self.size = max(self._backend.get_vocab().values()) + 1
        probe = self._backend.encode("a")
        self.bos_id: int | None = probe.ids[0] if any(probe.special_tokens_mask[:1]) else None
        self.eos_id: int | None = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        parts = json.loads(self._backend.to_str())
        encoding = [parts[name] for name in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        self.digest = hashlib.sha256(json.dumps([encoding, self.bos_id, self.eos_id]).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(map(int, ids)), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        self._loaded.save_pretrained(folder)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Bytes()
    if os.path.isabs(name) and not os.path.isdir(name):
        raise DataError(f"data.tokenizer: there is no folder {name}. Give bytes, a hub id or a tokenizer's folder.")
    # Its import warns that torch is absent, which is how easylaunch is meant to be installed.
    logger, quiet = logging.getLogger("transformers"), logging.Filter("nothing")
    logger.addFilter(quiet)
    try:
        import transformers
    finally:
        logger.removeFilter(quiet)
    try:
        tokenizer = HuggingFace(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        # With no vocabulary file, transformers builds a tokenizer of special tokens alone.
        if not len(tokenizer.encode(["a"])[0]):
            raise ValueError("it has no vocabulary")
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        advice = "Give bytes, a hub id, or a folder that holds tokenizer.json."
        raise DataError(f"data.tokenizer: {name} does not load ({reason}). {advice}") from error
    return tokenizer
