"""Turns the value of a path setting into `Source` objects: readable files or data sets, each with a content hash."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from easylaunch.config.files import packaged_root
from easylaunch.config.units import is_url
from easylaunch.data.files import hub, readers
from easylaunch.data.files.formats import IDS, TABLES
from easylaunch.data.files.locations import DataFile, is_hub_dataset
from easylaunch.errors import DataError
from easylaunch.io.caches import cache_root, file_digest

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
    """Yields the rows, given the column names that may be needed."""
    text: Callable[[], Iterator[str]] | None = None
    """For plain text, instead of `rows`: yields the chunks of its one document."""
    is_table: bool = False
    """Whether every cell is text."""
    folder: str = ""
    """The folder that paths in the rows are relative to."""
    id_file: DataFile | None = None
    """For a file of token ids, instead of `rows` or `text`."""


FileFinder = Callable[[str], list[DataFile]]
"""Gives the files that are read for one path or URL."""


def is_built_in(path: str) -> bool:
    return path in (PYDOC, *DRAWN) or path.startswith(EXAMPLES)


def find_sources(
    path: Any,
    key: str,
    cache: Path | None,
    split: str,
    revisions: dict[str, str],
    files_at: FileFinder,
    **version: str | None,
) -> list[Source]:
    if not isinstance(path, str | tuple):
        return [dataset_source(path, key, split)]
    found = []
    cache = cache or cache_root()
    for one in [path] if isinstance(path, str) else path:
        if one == PYDOC:
            found.append(_pydoc())
        elif one in DRAWN:
            found.append(_drawn(one))
        elif one.startswith(EXAMPLES):
            examples = files_at(str(packaged_root() / "recipes/examples" / one.removeprefix(EXAMPLES)))
            found += [_file(file, EXAMPLES + os.path.basename(file.path), cache) for file in examples]
        elif is_hub_dataset(one):
            found.append(dataset_source(hub.load_splits(one, key, revisions, **version), one, split))
        else:
            found += [_file(file, file.name, cache) for file in files_at(one)]
    return found


def table_rows(sources: Sequence[Source], settings: Any) -> Iterator[tuple[Source, str, Any]]:
    """Yields each row with its source and location. Unless streaming, some row must have each of data.columns."""
    # One buffer of a stream may well lack a column that only some rows have.
    wanted = settings.wanted_columns()
    unseen = set(() if settings.streaming else settings.named_columns().values())
    has_rows = False
    for source in sources:
        if source.rows is None:
            if not source.size:
                continue
            raise DataError(f"{source.name} is plain text, not rows. Name it .jsonl or .csv, or use data.type text.")
        for where, cells in source.rows(wanted):
            yield source, where, cells
            has_rows = True
            if unseen:
                names = [*cells, *(cells["input"] if isinstance(cells.get("input"), dict) else ())]
                unseen = {name for name in unseen if not readers.find_column(names, name)}
    if unseen and has_rows:
        raise DataError(f"data.columns: no row of {sources[0].name} has a column {min(unseen)!r}. Check its spelling.")


def _file(file: DataFile, name: str, cache: Path) -> Source:
    assert file.local_path is not None
    if file.format == IDS:
        return Source(name, "", file.size, id_file=file)
    try:
        digest = file_digest(file.local_path, cache) + (f"/{file.member}" if file.member else "")
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.") from None

    def text() -> Iterator[str]:
        with readers.opened(file.open, name) as opened:
            yield from readers.text_chunks(opened, name)

    rows = partial(readers.rows, file.open, name, file.format)
    return Source(
        name,
        f"{file.format}:{digest}",
        file.size,
        rows=None if file.format == "text" else rows,
        text=text if file.format == "text" else None,
        is_table=file.format in TABLES,
        folder=os.path.dirname(file.name if is_url(file.path) else file.path),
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


def dataset_source(dataset: Any, name: str, split: str) -> Source:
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

    # On disk, the fingerprint depends on the files. In memory it can be random, so the rows themselves are hashed.
    digest = hashlib.sha256()
    if dataset.cache_files:
        digest.update(dataset._fingerprint.encode())
    else:
        for batch in batches():
            digest.update(repr(batch.to_pydict()).encode())
    return Source(name, digest.hexdigest(), dataset.data.nbytes, partial(_dataset_rows, batches, name))


def _dataset_rows(batches: Callable[[], Iterator[Any]], name: str, columns: Sequence[str]) -> Iterator[readers.Row]:
    return readers.arrow_rows(batches(), name, columns)
