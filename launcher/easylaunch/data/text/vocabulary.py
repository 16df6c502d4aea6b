"""Refuses text that would be read as bytes for a model with a large vocabulary, because no tokenizer was named."""

from typing import Any

from easylaunch.config.fields import given
from easylaunch.config.units import is_url
from easylaunch.context import Context
from easylaunch.data.files.locations import is_hub_dataset
from easylaunch.data.files.recognition import first_row
from easylaunch.data.files.selection import FileQuery, select
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import BYTES_SIZE, Files, Text
from easylaunch.errors import ConfigError, DataError

_MOST_PADDED = 1024
"""A vocabulary up to this size may be the byte tokenizer's, padded."""


def _fault(data: Any, model: Any) -> str | None:
    size = getattr(model, "vocab_size", None) or 0
    if not isinstance(data, Files | Mix) or data.tokenizer != "bytes" or "tokenizer" in given(data):
        return None
    if size <= _MOST_PADDED:
        return None
    return (
        f"model.vocab_size is {size:,}, but data.tokenizer is not set, so text would be read as bytes, which use "
        f"{BYTES_SIZE} of those ids. Set data.tokenizer to the model's tokenizer, or to bytes if you mean that."
    )


def check_tokenizer(context: Context) -> None:
    """Refuses the default byte tokenizer for a large vocabulary, once the data is known to be text.

    A run that has already begun is not checked.
    """
    if not context.inherited.record and (fault := _fault(context.config.data, context.config.model)):
        raise ConfigError(fault)


def check_tokenizer_early(data: Any, model: Any) -> None:
    """Like `check_tokenizer`, but judges only from the settings and the first row of a local file."""
    if fault := _fault(data, model):
        sources = data.sources.values() if isinstance(data, Mix) else [data]
        if any(map(_is_known_to_be_text, sources)):
            raise ConfigError(fault)


def _is_known_to_be_text(source: Any) -> bool:
    if not isinstance(source, Text):
        return isinstance(source, Files)
    path = source.path[0] if isinstance(source.path, tuple) and source.path else source.path
    if not isinstance(path, str) or is_url(path) or is_hub_dataset(path):
        return False
    try:
        select(path, FileQuery("data.path", source.split))
    except DataError:  # The path may exist only on the job's hosts.
        return False
    row = first_row(path, {name: name for name in source.column_names}, source.split, source.transform)
    return not isinstance(row, dict) or not any(isinstance(cell, list) for cell in row.values())


def is_tokenizer_known(context: Context) -> bool:
    """Whether data.tokenizer made the data's ids. The default, bytes, did not if the model has another vocabulary."""
    is_from_files = isinstance(context.config.data, Files | Mix)
    return is_from_files and (context.tokenizer.digest != "bytes" or context.vocab_size == BYTES_SIZE)
