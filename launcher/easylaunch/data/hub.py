"""Finds a data set on the hub, at one commit."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from easylaunch.errors import DataError, Error, StorageError, first_line


@contextlib.contextmanager
def _loading(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # `datasets` and its HTTP client raise many kinds.
        status = getattr(getattr(error, "response", None), "status_code", 0)
        # `datasets` reports some outages as a missing file, with the cause only in its words.
        if (
            isinstance(error, ConnectionError | TimeoutError)
            or status >= 429
            or "LocalEntryNotFoundError" in str(error)
        ):
            raise StorageError(
                f"{key}: {name} is out of reach ({first_line(error)}). Run the command again."
            ) from error
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise DataError(f"{key}: {name} is no file here, and no hub data set that loads ({reason})") from error


def _builder(name: str, revisions: dict[str, str], subset: str | None = None, revision: str | None = None) -> Any:
    """The commit is noted in `revisions`, or taken from there. So a later commit does not stop a resume."""
    import datasets

    pin = f"{name}@{revision or 'main'}"
    builder = datasets.load_dataset_builder(name, subset, revision=revisions.get(pin, revision))
    for files in (builder.config.data_files or {}).values():
        if commit := re.search(r"@([0-9a-f]{40})/", "".join(files[:1])):
            revisions[pin] = commit[1]
    return builder


def whole(name: str, key: str, revisions: dict[str, str], **which: str | None) -> Any:
    """All of its splits."""
    with _loading(name, key):
        builder = _builder(name, revisions, **which)
        builder.download_and_prepare()
        return builder.as_dataset()


def files_of(name: str, key: str, split: str, revisions: dict[str, str], **which: str | None) -> list[str]:
    """For our own readers, which know nothing of the options that a data set may give those of `datasets`."""
    with _loading(name, key):
        builder = _builder(name, revisions, **which)
    if (files := builder.config.data_files) is None:  # It has fallen back to its cache.
        raise StorageError(f"{key}: the hub is out of reach, so {name} cannot be streamed. Run the command again.")
    if split not in files:
        raise DataError(f"{name} has no split {split!r}. Its splits are {', '.join(map(str, files))}.")
    if builder.name == "text" or any(getattr(builder.config, one, None) for one in ("field", "column_names", "names")):
        raise DataError(f"{key}: {name} says how its files are read, which a stream cannot. Switch data.streaming off.")
    return list(files[split])
