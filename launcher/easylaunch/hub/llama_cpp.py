"""Adds what llama.cpp's converter needs to an export with the `bytes` tokenizer.

The converter knows a byte-level tokenizer.json only by a hash, from a list of published models. But it looks for a
SentencePiece tokenizer.model first, and takes any. transformers prefers tokenizer.json, so both can be in one folder.
"""

import json
from pathlib import Path
from typing import Any

from easylaunch.data.text.tokenizer import byte_letters
from easylaunch.hub.writing import write_json

_SPACE = "\u2581"
"""SentencePiece and llama.cpp replace each space with this character before they look it up."""


def write_sentencepiece(folder: Path, vocab_size: int) -> None:
    """Writes tokenizer.model if the folder's tokenizer is `bytes`. `vocab_size` is the model's."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    if not _is_bytes(tokenizer):
        return
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model(tokenizer, vocab_size))
    config = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    # Without this key, llama.cpp puts a space before every text.
    write_json(folder / "tokenizer_config.json", config | {"add_prefix_space": False})


def _is_bytes(tokenizer: dict[str, Any]) -> bool:
    """Judges by the content, since a run that starts from an export has `bytes` as a Hugging Face tokenizer."""
    model, pre_tokenizer = tokenizer["model"], tokenizer["pre_tokenizer"] or {}
    if model["type"] != "BPE" or model["merges"] or tokenizer["normalizer"]:
        return False
    if pre_tokenizer.get("type") != "ByteLevel" or pre_tokenizer["add_prefix_space"]:
        return False
    return all(model["vocab"].get(letter) == byte for byte, letter in enumerate(byte_letters()))


def _sentencepiece_model(tokenizer: dict[str, Any], vocab_size: int) -> bytes:
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    types = model.SentencePiece
    pieces = {byte: (f"<0x{byte:02X}>", types.BYTE) for byte in range(256)}
    pieces[ord(" ")] = (_SPACE, types.NORMAL)
    for token in tokenizer["added_tokens"]:
        pieces[token["id"]] = (token["content"], types.CONTROL if token["special"] else types.USER_DEFINED)
    for token_id in range(max(vocab_size, max(pieces) + 1)):
        piece, piece_type = pieces.get(token_id, (f"<{token_id}>", types.UNUSED))
        model.pieces.add(piece=piece, type=piece_type)
    # SentencePiece loads no model without these two, but no text gives them. The converter drops ids past the model's.
    model.pieces.add(piece="<0x20>", type=types.BYTE)
    model.pieces.add(piece=f"<{len(model.pieces)}>", type=types.UNKNOWN)
    return bytes(model.SerializeToString())
