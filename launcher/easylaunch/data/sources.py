"""Turns the value of a path setting into sources: things with a content hash, which can be read."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from easylaunch.caches import cache_root, file_digest
from easylaunch.config.files import packaged_root
from easylaunch.config.units import is_url, shown_path
from easylaunch.data import hub, readers
from easylaunch.data.locations import expand, format_of, is_data, is_hub_dataset
from easylaunch.decoding import text_chunks
from easylaunch.errors import DataError
from easylaunch.storage import Remote

PYDOC = "pydoc://topics"
EXAMPLES = "examples://"
DRAWN = ("drawn://shapes", "drawn://edits")


@dataclass(frozen=True)
class Source:
    name: str
    digest: str
    size: int
    """In bytes, roughly, for the progress bar."""
    rows: Callable[[Sequence[str]], Iterator[readers.Row]] | None = None
    """Given the columns that may be wanted."""
    text: Callable[[], Iterator[str]] | None = None
    """In place of rows: the chunks of one document."""
    is_table: bool = False
    """Whether every cell is text."""
    folder: str = ""
    """What the paths in its rows are relative to."""


def is_built_in(path: str) -> bool:
    return path in (PYDOC, *DRAWN) or path.startswith(EXAMPLES)


def find_sources(
    path: Any, key: str, cache: Path | None, split: str, revisions: dict[str, str], **which: str | None
) -> list[Source]:
    if not isinstance(path, str | tuple):
        return [_dataset(path, key, split)]
    found, cache = [], cache or cache_root()
    for one in [path] if isinstance(path, str) else path:
        if one == PYDOC:
            found.append(_pydoc())
        elif one in DRAWN:
            found.append(_drawn(one))
        elif one.startswith(EXAMPLES):
            examples = expand(str(packaged_root() / "recipes/examples" / one.removeprefix(EXAMPLES)), key)
            found += [_file(file, EXAMPLES + os.path.basename(file), cache) for file in examples]
        elif is_url(one):
            found += [_file(_download(url, cache), url, cache) for url in remote_files(one, key)]
        elif is_hub_dataset(one):
            found.append(_dataset(hub.whole(one, key, revisions, **which), one, split))
        else:
            found += [_file(file, shown_path(file), cache) for file in expand(one, key)]
    return found


def table_rows(sources: Sequence[Source], settings: Any) -> Iterator[tuple[Source, str, Any]]:
    """Each row with its source and its place. A column that the `Columns` settings name must be in some row."""
    # One buffer of a stream may well lack a column that only some rows have.
    wanted, unseen = settings.wanted_columns(), set(() if settings.streaming else settings.named_columns().values())
    for source in sources:
        if source.rows is None and source.size:
            raise DataError(f"{source.name} is plain text, not rows. Name it .jsonl or .csv, or use data.type text.")
        for where, cells in source.rows(wanted) if source.rows else ():
            yield source, where, cells
            if unseen:
                names = [*cells, *(cells["input"] if isinstance(cells.get("input"), dict) else ())]
                unseen = {name for name in unseen if not readers.find_column(names, name)}
    if unseen and sources:
        raise DataError(f"data.columns: no row of {sources[0].name} has a column {min(unseen)!r}. Check its spelling.")


def _file(path: str, name: str, cache: Path) -> Source:
    if not os.path.isfile(path):
        raise DataError(f"{name} is not a regular file, and data is read more than once. Save it to a file.")
    try:
        form, digest = format_of(name) or "text", file_digest(path, cache)
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.") from None

    def text() -> Iterator[str]:
        with readers.opened(path, name) as file:
            yield from text_chunks(file, name)

    read: dict[str, Any] = {"text": text} if form == "text" else {"rows": partial(readers.rows, path, name, form)}
    return Source(
        name,
        f"{form}:{digest}",
        os.path.getsize(path),
        **read,
        is_table=form in ("csv", "tsv"),
        folder=os.path.dirname(name if is_url(name) and not is_built_in(name) else path),
    )


def _pydoc() -> Source:
    from pydoc_data.topics import topics

    texts = sorted(topics.items())
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()
    size = sum(len(text) for _, text in texts)
    return Source(PYDOC, digest, size, lambda _: ((f"{PYDOC}, {name}", {"text": text}) for name, text in texts))


def _drawn(name: str) -> Source:
    from easylaunch.data.images import drawn

    draw = getattr(drawn, name.removeprefix("drawn://"))
    return Source(name, name, 0, lambda _: ((f"{name}, row {number}", row) for number, row in enumerate(draw(), 1)))


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{url} cannot be fetched: {error.strerror}. Check the URL.") from error


def remote_files(url: str, key: str) -> Mapping[str, int | None]:
    """With their sizes, where a listing tells them."""
    if url.lower().startswith(("http://", "https://")):
        return {url: None}
    if (about := (remote := Remote(url)).about()) and about["type"] == "file":
        return {url: about["size"]}
    if (remote / "dataset_dict.json").about():
        raise DataError(f"{key}: {url} holds several splits. Name the folder of one, such as train.")
    inside = {file: size for file, size in remote.files().items() if is_data(file[len(url) :].strip("/"))}
    if not (files := inside if about else remote.glob()):
        raise DataError(f"{key}: no file matches {url}. Check the URL.")
    return files


def _download(url: str, cache: Path) -> str:
    with reaching(url):
        return str(Remote(url).download(cache))


def _dataset(dataset: Any, name: str, split: str) -> Source:
    if isinstance(dataset, dict):
        if split not in dataset:
            raise DataError(f"{name} has no split {split!r}. Its splits are {', '.join(map(str, dataset))}.")
        dataset = dataset[split]
    if not hasattr(dataset, "_fingerprint"):
        raise DataError(f"{name}: a {type(dataset).__name__} has no fixed content. Give a datasets.Dataset.")
    if dataset.format["type"] == "custom":
        raise DataError(f"{name}: a transform set by with_transform is not applied here. Apply it with map.")

    def batches() -> Iterator[Any]:
        return iter(dataset.with_format("arrow").iter(256))

    # On disk, the fingerprint follows the files. In memory it can be random, so the rows themselves are hashed.
    digest = hashlib.sha256(dataset._fingerprint.encode() if dataset.cache_files else b"")
    for batch in () if dataset.cache_files else batches():
        digest.update(repr(batch.to_pydict()).encode())
    return Source(name, digest.hexdigest(), dataset.data.nbytes, partial(_dataset_rows, batches, name))


def _dataset_rows(batches: Callable[[], Iterator[Any]], name: str, columns: Sequence[str]) -> Iterator[readers.Row]:
    return readers.arrow_rows(batches(), name, columns)
