"""The text encoder: bytes, or any Hugging Face tokenizer."""

import base64
import contextlib
import hashlib
import json
import logging
import os
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from easylaunch.config.units import is_url
from easylaunch.data.settings import BYTES_SIZE
from easylaunch.distributed.once import has_peers, once_per_job
from easylaunch.errors import DataError, first_line
from easylaunch.io.caches import scratch_root
from easylaunch.io.storage import Remote

_TEMPLATE = "chat_template.jinja"
_ITS_FILES = re.compile(r"[^/]+\.(json|txt|model|jinja)|additional_chat_templates/[^/]+\.jinja")


class Tokenizer(Protocol):
    size: int
    bos_id: int | None
    """The token that starts a document, if any."""
    eos_id: int | None
    digest: str
    chat_template: Any
    """Jinja text, a dict of named templates, or None. It is saved with the tokenizer."""

    @property
    def for_transformers(self) -> Any:
        """The same tokenizer as a `transformers` object."""

    @property
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token."""

    @property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the special tokens, and of other added tokens that are matched whole in a text."""

    def encode(self, texts: Sequence[str], parse: bool = False) -> list[np.ndarray]:
        """Adds no special tokens. Text that spells one out stays text, unless `parse` is set."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def add_special(self, tokens: Sequence[str]) -> None:
        """Adds special tokens. New ones get the next free ids."""

    def save(self, folder: Path) -> None: ...


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A regex that matches any of the tokens, longest first. Tokens that are only white space are left out."""
    return re.compile("|".join(map(re.escape, sorted(filter(str.strip, tokens), key=len, reverse=True))) or "(?!)")


def byte_letters() -> list[str]:
    """The character for each byte in a byte-level vocabulary: itself if printable, else a character from 256 on."""
    from tokenizers import pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = iter(letter for letter in alphabet if ord(letter) >= 256)
    return [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]


class Bytes:
    """The byte tokenizer: each byte of UTF-8 is its own id, and the special ids start at 256."""

    size = BYTES_SIZE
    bos_id: int | None = 257
    eos_id: int | None = 258
    digest = "bytes"

    def __init__(self, chat_template: str | None = None) -> None:
        self.chat_template: Any = chat_template
        self._special = ["<pad>", "<bos>", "<eos>"]

    def add_special(self, tokens: Sequence[str]) -> None:
        self._special = list(dict.fromkeys([*self._special, *tokens]))
        vars(self).pop("_converted", None)

    @cached_property
    def _converted(self) -> Any:
        import tokenizers
        from tokenizers import decoders, models, pre_tokenizers, processors

        letters = byte_letters()
        special = [self.decode([one]) for one in range(256, self.size)]
        backend = tokenizers.Tokenizer(models.BPE({token: one for one, token in enumerate(letters + special)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(self._special)
        backend.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A <bos> $B", [("<bos>", 257)])
        names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=False))
        return _transformers().PreTrainedTokenizerFast(tokenizer_object=backend, **names)

    @property
    def for_transformers(self) -> Any:
        self._converted.chat_template = self.chat_template
        return self._converted

    @property
    def special_tokens(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self._special, 256)}

    @property
    def added_tokens(self) -> dict[str, int]:
        return self.special_tokens

    def encode(self, texts: Sequence[str], parse: bool = False) -> list[np.ndarray]:
        if not parse:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        special = self.special_tokens
        split = re.compile(f"({any_of(self._special).pattern})").split

        def ids(part: str) -> np.ndarray:
            return np.array([special[part]], np.uint32) if part in special else np.frombuffer(part.encode(), np.uint8)

        return [np.concatenate(list(map(ids, split(text)))) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        names = dict(enumerate(map(str.encode, self._special), 256))
        parts = (bytes([one]) if one < 256 else names.get(one, b"<%d>" % one) for one in map(int, ids))
        return b"".join(parts).decode(errors="replace")

    def save(self, folder: Path) -> None:
        if self.chat_template:
            folder.mkdir(exist_ok=True)
            template = self.chat_template if isinstance(self.chat_template, str) else self.chat_template["default"]
            (folder / _TEMPLATE).write_bytes(template.encode())


class HuggingFace:
    def __init__(self, loaded: Any) -> None:
        self._loaded, self.chat_template = loaded, loaded.chat_template
        self._read_vocabulary()

    def add_special(self, tokens: Sequence[str]) -> None:
        known = {token.content for token in self._loaded.added_tokens_decoder.values() if token.special}
        if new := [token for token in tokens if token not in known]:
            self._loaded.add_tokens(new, special_tokens=True)
            self._read_vocabulary()

    def _read_vocabulary(self) -> None:
        import tokenizers

        loaded = self._loaded
        self._backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        added = self._backend.get_added_tokens_decoder().items()
        self.added_tokens = {token.content: token_id for token_id, token in added}
        self.special_tokens = {token.content: token_id for token_id, token in added if token.special}
        vars(self).pop("_parsing", None)
        self.size = max(self._backend.get_vocab().values()) + 1
        probe = self._backend.encode("a")
        self.bos_id: int | None = probe.ids[0] if any(probe.special_tokens_mask[:1]) else None
        self.eos_id: int | None = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        spec = json.loads(self._backend.to_str())
        encoding = [spec[name] for name in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        self.digest = hashlib.sha256(json.dumps([encoding, self.bos_id, self.eos_id]).encode()).hexdigest()

    @property
    def for_transformers(self) -> Any:
        self._loaded.chat_template = self.chat_template
        return self._loaded

    @cached_property
    def _parsing(self) -> Any:
        backend = type(self._backend).from_str(self._backend.to_str())
        backend.encode_special_tokens = False
        return backend

    def encode(self, texts: Sequence[str], parse: bool = False) -> list[np.ndarray]:
        backend = self._parsing if parse else self._backend
        encodings = backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(map(int, ids)), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        self.for_transformers.save_pretrained(folder)


@contextlib.contextmanager
def _silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    quiet = logging.Filter("nothing")
    logger.addFilter(quiet)
    try:
        yield
    finally:
        logger.removeFilter(quiet)


def _transformers() -> Any:
    # Importing transformers warns that torch is absent, but easylaunch is meant to be installed without torch.
    with _silenced("transformers"):
        import transformers
    return transformers


def _pretrained(name: str, revision: str | None) -> Any:
    load = _transformers().AutoTokenizer.from_pretrained
    options = {"revision": revision, "trust_remote_code": False}
    # Both would only speak of config.json: its layout, or a model type that transformers lacks.
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        _silenced("transformers.configuration_utils"),
    ):
        try:
            return load(name, **options)
        except AttributeError:  # transformers fails on RoPE scaling in the config of an unknown model type.
            return load(name, config=_transformers().PretrainedConfig(), **options)


def load_tokenizer(name: str, revision: str | None = None, key: str = "data.tokenizer") -> Tokenizer:
    if name == "bytes":
        return Bytes()
    if is_url(name):
        remote = Remote(name.rstrip("/"))
        folder = Path(tempfile.mkdtemp(dir=scratch_root()))
        if not (files := list(filter(_ITS_FILES.fullmatch, (url[len(remote.url) + 1 :] for url in remote.files())))):
            raise DataError(f"{key}: {name} has no tokenizer's files. Give bytes, a hub id or a tokenizer's folder.")
        for file in files:
            (remote / file).get(folder / file)
        return load_tokenizer(str(folder), key=key)
    if os.path.isabs(name) and not os.path.isdir(name):
        raise DataError(f"{key}: there is no folder {name}. Give bytes, a hub id or a tokenizer's folder.")
    if os.path.isabs(name) and os.listdir(name) == [_TEMPLATE]:
        return Bytes(Path(name, _TEMPLATE).read_bytes().decode())
    if has_peers() and not os.path.isdir(name):
        return _from_one_process(name, revision, key)
    return _load(name, revision, key)


def _from_one_process(name: str, revision: str | None, key: str) -> Tokenizer:
    """Loads a hub tokenizer in one process of the job, which sends its files to the others."""

    def packed_files() -> dict[str, str]:
        with tempfile.TemporaryDirectory(dir=scratch_root()) as saved:
            _load(name, revision, key).save(Path(saved))
            files = {str(file.relative_to(saved)): file for file in Path(saved).rglob("*") if file.is_file()}
            return {one: base64.b64encode(zlib.compress(file.read_bytes(), 1)).decode() for one, file in files.items()}

    packed = once_per_job(["tokenizer", name, revision], packed_files)
    folder = Path(tempfile.mkdtemp(dir=scratch_root()))
    for file in filter(_ITS_FILES.fullmatch, packed):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(zlib.decompress(base64.b64decode(packed[file])))
    return _load(str(folder), None, key)


def _processors_template(name: str, revision: str | None) -> str | None:
    """Some multimodal models have their chat template only in a file that their processor reads."""
    from transformers.utils import cached_file

    path = cached_file(name, "chat_template.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_text("utf-8-sig"))["chat_template"] if path else None


def _load(name: str, revision: str | None, key: str) -> Tokenizer:
    try:
        tokenizer = HuggingFace(_pretrained(name, revision))
        # With no vocabulary file, transformers builds a tokenizer of special tokens alone.
        if not len(tokenizer.encode(["a"])[0]):
            raise ValueError("it has no vocabulary")
        if not tokenizer.chat_template and tokenizer.for_transformers.init_kwargs.get("processor_class"):
            tokenizer.chat_template = _processors_template(name, revision)
    except Exception as error:
        from huggingface_hub import is_offline_mode

        reason = first_line(error)
        advice = "Give bytes, a hub id, or a folder that holds tokenizer.json."
        if is_offline_mode() and not os.path.isabs(name):
            advice = "Only the cache was read: fetch it once without HF_HUB_OFFLINE, or give a tokenizer's folder."
        raise DataError(f"{key}: {name} does not load ({reason}). {advice}") from error
    return tokenizer
