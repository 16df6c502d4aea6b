"""What a data path names: files, globs, folders, URLs or a hub data set."""

import difflib
import glob
import os
import re

from easylaunch.config.units import could_be_hub_id, is_url, shown_path
from easylaunch.errors import DataError

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet", "arrow")},
    ".feather": "arrow",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")
# What `datasets` and hub repositories keep beside the data.
_BESIDE_DATA = {"readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def format_of(path: str) -> str | None:
    name = re.sub(r"\?.*", "", path) if is_url(path) else path
    return FORMATS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1])


def is_data(path: str) -> bool:
    """Whether a file at this path inside a folder counts as that folder's data."""
    *folders, name = path.split("/")
    # `datasets` leaves the results of `map` beside a saved data set.
    is_beside = name.lower() in _BESIDE_DATA or re.match(r"\.|cache-\w+\.arrow$", name)
    return bool(format_of(name)) and not is_beside and not any(one.startswith((".", "__MACOSX")) for one in folders)


def is_hub_dataset(text: str) -> bool:
    return "/" in text and could_be_hub_id(text) and not format_of(text) and not _COMPRESSED.search(text)


def expand(path: str, key: str) -> list[str]:
    """The files that a local path means, in a fixed order. A path that exists is never a glob."""
    matches = [path] if os.path.exists(path) else _glob(path)
    files = [file for match in matches for file in (_walk(match, key) if os.path.isdir(match) else [match])]
    if files:
        return files
    if os.path.isdir(path):
        raise DataError(f"{key}: the folder {shown_path(path)} has no data files ({', '.join(FORMATS)}). Name them.")
    folder, name = os.path.split(path)
    near = difflib.get_close_matches(name, os.listdir(folder), 1) if os.access(folder + os.sep, os.R_OK) else []
    advice = f"Did you mean {shown_path(os.path.join(folder, near[0]))}?" if near else "Check the path."
    raise DataError(f"{key}: {'no file matches' if glob.has_magic(name) else 'there is no file'} {path}. {advice}")


def _glob(pattern: str) -> list[str]:
    root = pattern
    while not os.path.isdir(root):  # The folders that exist are names, whatever characters they have.
        root = os.path.dirname(root)
    found = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    paths = sorted(os.path.join(root, match) for match in found)
    # `**` gives both a folder and the files in it.
    return [path for path in paths if "**" not in pattern or not os.path.isdir(path)]


def _walk(root: str, key: str) -> list[str]:
    if os.path.exists(os.path.join(root, "dataset_dict.json")):
        raise DataError(f"{key}: {shown_path(root)} holds several splits. Name the folder of one, such as train.")
    files = []
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [os.path.join(folder, name) for name in filter(is_data, names)]
    return sorted(files)
