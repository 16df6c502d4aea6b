"""Decides which of the files under a data path are read, and gives the reason for each that is not."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from easylaunch.config.units import is_url, shown_path
from easylaunch.data.files import formats, readers
from easylaunch.data.files.formats import (
    FORMATS,
    ID_ENDINGS,
    IDS,
    UNQUOTED_TSV,
    NotFetched,
    compression_of,
    ending_of,
    format_of,
)
from easylaunch.data.files.locations import DataFile, Listing, list_path, reaching
from easylaunch.errors import DataError
from easylaunch.io.caches import cache_root
from easylaunch.runs.folder import CONFIG, INPUTS, JOB, OUTPUTS, RECORD

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
"""The words in a file's name that indicate each split, as in the `datasets` library."""
HIDDEN, DESCRIPTION = "is hidden", "only describes the data"
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|(md5|sha\d+)sums?|checksums)([-_.]?(apache|mit|cc[\w-]*))?(\.(txt|md|rst))?"
    r"|(dataset_(info|infos|dict)|state|config)\.json|cache-\w+\.arrow|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_ARCHIVES = (".tar", ".tgz", ".7z", ".rar", ".lz4")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_SNIFFED = 1 << 20


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)
    """Why each file is not read, as a phrase that follows its name, such as "is hidden"."""

    def differences_from_0_1(self) -> list[str]:
        """The files that version 0.1 read differently, to explain why a run from that version cannot resume."""
        found = [f"{name} is no longer read: it {why}" for name, why in self.unused.items() if _was_read(name, why)]
        for file in self.files:
            is_new = file.member or file.format == "xlsx" or compression_of(file.name) in ("xz", "lzma", "bz2")
            if is_new or file.format != (format_of(file.name) or "text"):
                found.append(f"{file.name} is now read as {file.format}")
        return found


def _was_read(name: str, reason: str) -> bool:
    if reason == DESCRIPTION:
        return format_of(name) == "text" and not name.lower().endswith("readme.md")
    return reason != HIDDEN and (name.endswith("/") or format_of(name) is not None)


@dataclass(frozen=True)
class FileQuery:
    """Which of the files under a path are wanted."""

    key: str
    """The config key that holds the path, for messages."""
    split: str | None = "train"
    """None for data.eval_path, which takes whichever evaluation split there is."""
    held_out: Collection[DataFile] = ()
    """Evaluation files. They are excluded from folders and globs, and trained on only if a path names them directly."""
    downloads: Path | None = None
    cache: Path | None = None


def identity(file: DataFile) -> DataFile:
    """The file with its symlinks resolved, so that all the paths to one file compare equal."""
    return file if is_url(file.path) else DataFile(os.path.realpath(file.path), file.member)


def select(path: str, query: FileQuery) -> Selection:
    listing = list_path(path, query.key, query.downloads)
    selection = Selection(unused=dict(listing.skipped))
    if listing.is_one_named_file:
        [(name, file)] = listing.files.items()
        if format_of(name) != "zip":
            selection.files = [_with_format(_checked(file), {})]
            _refuse_lone_headers(selection.files)
            return selection
        listing = Listing(file.members(), is_folder=True)

    files = dict(listing.files)

    def leave_out(reason_for: Callable[[str, DataFile], str | None]) -> None:
        for name, file in list(files.items()):
            if reason := reason_for(name, file):
                selection.unused[files.pop(name).name] = reason

    _refuse_placeholders(files)
    leave_out(_run_files(listing.files))
    leave_out(_cache_files(query))
    leave_out(lambda name, _: _why_not_data(name))
    leave_out(_duplicates(files))
    files = _unzipped(files, selection)
    leave_out(lambda name, _: _why_not_data(name))
    known: dict[str, str] = {}
    has_only_ids = not any(map(format_of, files))
    files = {name: file for name, file in files.items() if not _is_index(name, files)}
    leave_out(lambda name, file: _why_unreadable(name, file, listing, known, has_only_ids))
    leave_out(_other_splits(files, listing, query, path))
    held_out = set(map(identity, query.held_out))
    leave_out(lambda _, file: "is evaluation data" if held_out and identity(file) in held_out else None)
    if not files:
        raise _nothing_to_read(path, query.key, selection.unused)
    listed = {file.path: file for file in listing.files.values()} if listing.is_folder else None
    selection.files = [_with_format(_checked(file), known, listed) for file in files.values()]
    _refuse_lone_headers(selection.files)
    return selection


def _nothing_to_read(path: str, key: str, unused: dict[str, str]) -> DataError:
    telling = sorted(unused.items(), key=lambda item: item[1] in (HIDDEN, DESCRIPTION))[:5]
    lines = [f"{key}: {shown_path(path)} has no data files ({', '.join([*FORMATS, *ID_ENDINGS])}) to read."]
    return DataError(
        "\n".join([*lines, *(f"  {name} {why}" for name, why in telling), "Name the files that you mean."])
    )


def _checked(file: DataFile) -> DataFile:
    if is_url(file.path) or os.path.isfile(file.path):
        return file
    if not os.path.exists(file.path):
        raise NotFetched(
            f"{file.name} is a link to a file that is not there, or was never fetched. Fetch or remove it."
        )
    raise DataError(f"{file.name} is not a regular file, and data is read more than once. Save it to a file.")


def _refuse_placeholders(files: dict[str, DataFile]) -> None:
    """Refuses the placeholders of an unfinished sync or download. The run would train on only part of the data."""
    for name, file in files.items():
        meant = re.sub(r"(^|/)\.([^/]+)\.icloud$", r"\1\2", name)
        meant = re.sub(r"\.(dvc|crdownload|part|incomplete|aria2|gstmp)$", "", meant)
        if meant != name and format_of(meant) and (meant not in files or name.endswith(".aria2")):
            fault = f"{file.name} is a placeholder: {os.path.basename(meant)} was never fetched whole"
            raise NotFetched(f"{fault}. Fetch that, or remove this.")


def _run_files(files: Collection[str]) -> Callable[[str, DataFile], str | None]:
    """A filter for a data folder that is also a run folder. The run's own files change, and must not count as data."""
    is_run = RECORD in files and (CONFIG in files or any(name.startswith(f"{JOB}/") for name in files))
    own = {*OUTPUTS, *INPUTS, RECORD, JOB, "wandb"} if is_run else set()
    return lambda name, _: "belongs to the run" if name.split("/")[0] in own else None


def _cache_files(query: FileQuery) -> Callable[[str, DataFile], str | None]:
    roots = {query.cache or cache_root(), cache_root()}
    inside = tuple(f"{root}/{part}/" for root in roots for part in ("tokens", "digests", "downloads", "jobs"))
    return lambda _, file: "belongs to the cache" if file.path.startswith(inside) else None


def _why_not_data(name: str) -> str | None:
    parts = name.split("/")
    if any(part.startswith((".", "__MACOSX", "~$")) and part != ".." for part in parts):
        return HIDDEN
    return DESCRIPTION if _ABOUT_DATA.fullmatch(parts[-1]) else None


def _duplicates(files: dict[str, DataFile]) -> Callable[[str, DataFile], str | None]:
    """A filter for duplicates: links to files that are read anyway, and compressed files beside unpacked copies."""
    firsts: dict[DataFile, DataFile] = {}
    for file in sorted(files.values(), key=lambda file: os.path.islink(file.path)):
        firsts.setdefault(identity(file), file)

    def reason(name: str, file: DataFile) -> str | None:
        if (first := firsts[identity(file)]) != file:
            return f"is a link to {first.name}"
        if compression_of(name) and (unpacked := files.get(os.path.splitext(name)[0])):
            return f"is also there unpacked, as {unpacked.name}"
        return None

    return reason


def _unzipped(files: dict[str, DataFile], selection: Selection) -> dict[str, DataFile]:
    """Replaces each zip archive with its members, except members that are also there unpacked."""
    found = {}
    same_name: dict[str, list[DataFile]] = {}
    for name, file in files.items():
        same_name.setdefault(os.path.basename(name), []).append(file)
    for name, file in files.items():
        if format_of(name) != "zip" or file.member:
            found[name] = file
            continue
        for inner, member in file.members().items():
            if copy := next((x for x in same_name.get(os.path.basename(inner), ()) if x.size == member.size), None):
                selection.unused[member.name] = f"is also there unpacked, as {copy.name}"
            else:
                found[f"{name}/{inner}"] = member
    return found


def _is_index(name: str, files: Collection[str]) -> bool:
    return name.endswith(".idx") and name.removesuffix(".idx") + ".bin" in files


def _why_unreadable(name: str, file: DataFile, listing: Listing, known: dict[str, str], takes_ids: bool) -> str | None:
    """Why a file of unknown format is skipped, or None to read it.

    A file that a glob matches directly is read, as text if it has no other format. In a folder, files of ids are read
    only if there is no other data: beside text, they are its tokens or something else.
    """
    if ending_of(name) in _ARCHIVES or format_of(name) == "zip":
        return "is an archive that is not read: unpack it"
    if format_of(name):
        return None
    if ending_of(name) in _IMAGES:
        return "is an image, which is read only if a row names it"
    depth = listing.pattern.strip("/").count("/")
    is_matched = listing.pattern and ("**" in listing.pattern or name.count("/") == depth) and not file.member
    if is_matched or (takes_ids and ending_of(name) in ID_ENDINGS):
        return None
    try:
        if not ending_of(name) and _format_by_content(file, known) not in (None, "text"):
            return None
    except NotFetched:
        raise
    except DataError as error:
        return str(error).removeprefix(f"{file.name} ").split(". ")[0]
    return "has no ending of a data format"


def _head(file: DataFile) -> tuple[bytes, bool]:
    with readers.opened(file.open, file.name) as opened:
        head = opened.read(_SNIFFED)
    return head, len(head) < _SNIFFED


def _series(file: DataFile) -> str:
    """The file's name without digits. Shards that differ only in numbers share a format, so only one is inspected."""
    return re.sub(r"\d+", "", file.name)


def _format_by_content(file: DataFile, known: dict[str, str]) -> str | None:
    """Detects the format from the content, once for each series of shards. Returns None for an empty file."""
    if (series := _series(file)) not in known:
        head, is_whole = _head(_checked(file))
        if not head.strip():
            return None
        known[series] = formats.format_by_content(head, is_whole)
    return known[series]


def _holds_ids(file: DataFile, known: dict[str, str]) -> bool:
    if ending_of(file.name) not in ID_ENDINGS:
        return False
    if (series := f"{_series(file)} holds") not in known:
        with reaching(file.name), file.open() as opened:
            head = opened.read(formats.HEAD)
        if not head:  # An empty shard says nothing of its series.
            return True
        formats.refuse_stand_in(head, file.name)
        is_packed = file.member or compression_of(file.name)
        if is_packed and formats.is_binary(_head(file)[0]):
            raise DataError(f"{file.name} holds ids, which are read in place. Unpack it.")
        if head.startswith(b"PK\3\4"):
            raise DataError(f"{file.name} is a zip archive, as torch.save writes. Save the ids with NumPy.")
        known[series] = IDS if formats.is_binary(head) and not is_packed else "text"
    return known[series] == IDS


def _with_format(file: DataFile, known: dict[str, str], listed: dict[str, DataFile] | None = None) -> DataFile:
    """`listed` has all the files beside this one, by path, if they are known."""
    if _holds_ids(file, known):
        if ending_of(file.name) != ".bin":
            return replace(file, format=IDS)
        index = file.sibling(".idx") if listed is None else listed.get(os.path.splitext(file.path)[0] + ".idx")
        return replace(file, format=IDS, index=index)
    found = format_of(file.name) or _format_by_content(file, known) or "text"
    if found == "tsv":
        if (series := _series(file)) not in known:
            known[series] = UNQUOTED_TSV if formats.is_unquoted_tsv(*_head(file)) else found
        found = known[series]
    return replace(file, format=found)


def _refuse_lone_headers(files: list[DataFile]) -> None:
    if all(file.format in ("csv", "tsv") and formats.has_only_a_header(*_head(file)) for file in files):
        raise DataError(f"{files[0].name} has a header and no rows. Give a file that has some.")


def _has_word(name: str, words: Iterable[str]) -> bool:
    return any(re.search(rf"(^|[-._ 0-9/]){re.escape(word)}($|[-._ 0-9/])", name, re.IGNORECASE) for word in words)


def _split_of(name: str) -> str | None:
    """The split that a path indicates. The folder wins over the file name, and an evaluation split over train."""
    parts = (os.path.dirname(name), os.path.basename(name))
    splits = (split for part in parts for split in reversed(SPLIT_WORDS) if _has_word(part, SPLIT_WORDS[split]))
    return next(splits, None)


def _other_splits(
    files: Collection[str], listing: Listing, query: FileQuery, path: str
) -> Callable[[str, DataFile], str | None]:
    splits = {name: _split_of(name) for name in files}
    wanted = query.split
    standard = next((split for split, words in SPLIT_WORDS.items() if wanted in words), None)
    if "dataset_dict.json" in listing.files:
        splits = {name: name.split("/")[0] for name in files}
        wanted = wanted or next((one for one in ("validation", "test") if one in splits.values()), None)
        if not (kept := {name for name in files if splits[name] == wanted}):
            known = ", ".join(dict.fromkeys(map(str, splits.values())))
            raise DataError(f"{query.key}: {shown_path(path)} holds several splits. Name the folder of one: {known}.")
    elif wanted is None:
        wanted = next((one for one in ("validation", "test") if one in splits.values()), None)
        kept = {name for name in files if wanted is None or splits[name] == wanted}
    elif standard == "train":
        # A pattern such as test-*.jsonl asks for its split by name.
        in_pattern = {
            split for split, words in SPLIT_WORDS.items() if _has_word(re.sub(r"[*?]", "-", listing.pattern), words)
        }
        kept = {name for name in files if splits[name] in (None, "train", *in_pattern)}
    else:
        kept = {name for name in files if (splits[name] == standard if standard else _has_word(name, [wanted]))}
    return lambda name, _: None if name in kept else f"is of the {splits[name] or 'train'} split"
