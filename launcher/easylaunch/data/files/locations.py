"""Lists the files that a data path names: a file, a glob, a folder, a zip archive, a URL or a hub data set."""

import contextlib
import difflib
import fnmatch
import glob
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO

from easylaunch.config.units import could_be_hub_id, is_url, shown_path
from easylaunch.credentials import redacted
from easylaunch.data.files.formats import ID_ENDINGS, compression_of, ending_of, format_of, refuse_stand_in
from easylaunch.errors import AccessRefused, DataError
from easylaunch.io.storage import Remote


def is_hub_dataset(text: str) -> bool:
    return (
        "/" in text
        and could_be_hub_id(text)
        and not (format_of(text) or compression_of(text) or ending_of(text) in ID_ENDINGS)
    )


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{url} cannot be fetched: {error.strerror}. Check the URL.") from error


@dataclass(frozen=True)
class DataFile:
    path: str
    """A local path or a URL."""
    member: str | None = None
    """The file's name inside `path`, if that is a zip archive."""
    listed_size: int | None = field(default=None, compare=False)
    downloads: Path | None = field(default=None, compare=False)
    """The cache folder that a URL is downloaded to. If None, the URL is read with range requests."""
    format: str = field(default="text", compare=False)
    index: "DataFile | None" = field(default=None, compare=False)
    """For Megatron's .bin, its .idx."""

    @property
    def name(self) -> str:
        """The name to show in messages. It keeps the file's extension."""
        if self.member is None:
            return redacted(shown_path(self.path))
        return f"{redacted(shown_path(self.path)).split('?')[0]}/{self.member}"

    @cached_property
    def local_path(self) -> str | None:
        if not is_url(self.path):
            return self.path
        with reaching(self.name):
            return str(Remote(self.path).download(self.downloads)) if self.downloads else None

    @cached_property
    def _stored_size(self) -> int:
        if self.local_path:
            return os.path.getsize(self.local_path)
        with reaching(self.name):
            size = self.listed_size if self.member is None else None
            if size is None and (size := Remote(self.path).size()) is None:
                raise DataError(f"{self.name}: its server does not tell its size. Switch data.streaming off.")
        return size

    @property
    def size(self) -> int:
        return self._stored_size if self.member is None else self.listed_size or 0

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file, or the zip member, as bytes. Compression such as gzip is not undone."""
        path = self.local_path
        with open(path, "rb", buffering=1 << 20) if path else Remote(self.path).open(self._stored_size) as file:
            if self.member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(self.member) as member:
                    yield member

    def sibling(self, ending: str) -> "DataFile | None":
        """The file beside this one that differs only in its ending, if there is one."""
        location, mark, query = self.path.partition("?") if is_url(self.path) else (self.path, "", "")
        path = os.path.splitext(location)[0] + ending + mark + query
        if not is_url(path):
            return DataFile(path) if os.path.exists(path) else None
        try:
            with reaching(self.name):
                about = Remote(path).about()
        except AccessRefused:
            if not path.startswith(("http://", "https://")):
                raise
            return None  # A public bucket answers so for a file that it lacks, and a signed URL fits only its own.
        return DataFile(path, None, about["size"], self.downloads) if about else None

    def members(self) -> dict[str, "DataFile"]:
        """The files inside this zip archive, by name."""
        try:
            with self.open() as file:
                refuse_stand_in(file.read(1000), self.name)
                entries = sorted(zipfile.ZipFile(file).infolist(), key=lambda entry: entry.filename)
        except (zipfile.BadZipFile, OSError) as error:
            raise DataError(f"{self.name} is not a whole zip archive ({error}). Fetch it again.") from None
        if any(entry.flag_bits & 1 for entry in entries):
            raise DataError(f"{self.name} is encrypted. Unpack it, and give what it holds.")
        files = (entry for entry in entries if not entry.is_dir())
        return {one.filename: replace(self, member=one.filename, listed_size=one.file_size) for one in files}


@dataclass(frozen=True)
class Listing:
    """All the files that one path matches, before any is filtered out."""

    files: dict[str, DataFile]
    """Keyed by path relative to the folder, or to the part of the glob before its wildcards."""
    is_folder: bool = False
    pattern: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    """Folders that were not entered, each with the reason."""

    @property
    def is_one_named_file(self) -> bool:
        return not (self.is_folder or self.pattern)


def list_path(path: str, key: str, downloads: Path | None) -> Listing:
    return _list_url(path, key, downloads) if is_url(path) else _list_local(path, key)


def _after_scheme(url: str) -> str:
    return url.partition("://")[2].lstrip("/")


def _list_url(url: str, key: str, downloads: Path | None) -> Listing:
    def files(sizes: dict[str, int], root: str) -> dict[str, DataFile]:
        start = len(_after_scheme(root))
        return {_after_scheme(one)[start:].strip("/"): DataFile(one, None, sizes[one], downloads) for one in sizes}

    if url.lower().startswith(("http://", "https://")):
        return Listing({url: DataFile(url, downloads=downloads)})
    if (about := (remote := Remote(url)).about()) and about["type"] == "file":
        return Listing({url: DataFile(url, None, about["size"], downloads)})
    if not (sizes := remote.files() if about else remote.glob()):
        raise DataError(f"{key}: no file matches {url}. Check the URL.")
    if about:
        return Listing(files(sizes, url), is_folder=True)
    root = url
    while glob.has_magic(root):
        root = root.rpartition("/")[0]
    return Listing(files(sizes, root), pattern=url[len(root) :])


def _list_local(path: str, key: str) -> Listing:
    """Lists a local file, folder or glob. A path that exists is never treated as a glob."""
    if os.path.isdir(path):
        listing = Listing({}, is_folder=True)
        _walk(path, path, listing, set())
        return listing
    if os.path.lexists(path):
        return Listing({path: DataFile(path)})
    root = path
    while not os.path.isdir(root):  # An existing folder is taken literally, even with wildcards in its name.
        root = os.path.dirname(root)
    pattern = os.path.relpath(path, root)
    # glob's `**` would follow a symlink loop, so the folders are walked first and then filtered by the pattern.
    listing = Listing({}, pattern=pattern)
    if "**" in pattern:
        _walk(root, root, listing, set())
        for name in [name for name in listing.files if not _matches(name, pattern)]:
            del listing.files[name]
    else:
        seen: set[str] = set()
        for match in sorted(glob.glob(pattern, root_dir=root)):
            if os.path.isdir(place := os.path.join(root, match)):
                _walk(place, root, listing, seen)
            else:
                listing.files[match] = DataFile(place)
    if listing.files:
        return listing
    folder, name = os.path.split(path)
    near = difflib.get_close_matches(name, os.listdir(folder), 1) if os.access(folder + os.sep, os.R_OK) else []
    advice = f"Did you mean {shown_path(os.path.join(folder, near[0]))}?" if near else "Check the path."
    raise DataError(f"{key}: {'no file matches' if glob.has_magic(name) else 'there is no file'} {path}. {advice}")


def _matches(name: str, pattern: str) -> bool:
    def fits(parts: list[str], wanted: list[str]) -> bool:
        if not parts or not wanted:
            return not parts and not wanted
        if wanted[0] == "**":
            return fits(parts, wanted[1:]) or fits(parts[1:], wanted) or wanted == ["**"]
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and fits(parts[1:], wanted[1:])

    return fits(name.split("/"), pattern.split("/"))


def _walk(top: str, root: str, listing: Listing, seen: set[str]) -> None:
    """Adds the files under `top` to `listing`. Symlinks to folders are followed last, and only to unvisited folders."""
    found: dict[str, DataFile] = {}
    pending = [top]
    inside = Path(root).resolve()

    def refuse(error: OSError) -> None:
        if os.path.basename(error.filename) != "lost+found":
            raise DataError(f"{shown_path(error.filename)} cannot be read: {error.strerror}.")

    for start in pending:
        for folder, folders, names in os.walk(start, onerror=refuse):
            real = os.path.realpath(folder)
            is_repeat = real in seen or inside.is_relative_to(real)
            reason = "leads back to a folder that is read" if is_repeat else _not_data_folder(folder, names)
            if folder != root and (reason or (reason := _hidden(folder, top))):
                listing.skipped[shown_path(folder) + "/"] = reason
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            pending += filter(os.path.islink, (os.path.join(folder, name) for name in folders))
            found |= {os.path.relpath(path := os.path.join(folder, name), root): DataFile(path) for name in names}
    listing.files.update(sorted(found.items()))


def _hidden(folder: str, top: str) -> str | None:
    return "is hidden" if folder != top and os.path.basename(folder).startswith((".", "__MACOSX")) else None


def _not_data_folder(folder: str, names: list[str]) -> str | None:
    if "run.json" in names and any(
        os.path.exists(os.path.join(folder, one)) for one in ("config.toml", "job", ".lock")
    ):
        return "is a run"
    if "tokenizer.json" in names or ("config.json" in names and any(one.endswith(".safetensors") for one in names)):
        return "is a model or a tokenizer"
    return "is a token cache" if {"tokens.bin", "starts.bin"} <= {*names} else None
