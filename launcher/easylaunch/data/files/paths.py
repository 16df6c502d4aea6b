"""Shared by all data read from files: checks the paths, finds their sources or shards, and hashes the content."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from easylaunch.config.functions import code_digest
from easylaunch.config.units import is_url
from easylaunch.context import Context
from easylaunch.data.files.formats import format_of
from easylaunch.data.files.locations import DataFile, is_hub_dataset
from easylaunch.data.files.row_edits import capped_shards, capped_sources, transformed_shards, transformed_sources
from easylaunch.data.files.selection import FileQuery, Selection, select
from easylaunch.data.files.sources import FileFinder, Source, find_sources, is_built_in
from easylaunch.data.ids.files import IdFile, IdRules
from easylaunch.data.ids.shards import id_shards
from easylaunch.data.settings import Files, ImagePairs, Text
from easylaunch.data.streaming.shards import Shard, find_shards, identity, whole_digest
from easylaunch.data.text.vocabulary import is_tokenizer_known
from easylaunch.errors import ConfigError, DataError
from easylaunch.io.caches import cache_root
from easylaunch.io.storage import each
from easylaunch.models.settings import VisionLanguage
from easylaunch.reporting.log import Log

_MOST_SHOWN = 8
_FEWEST_SAMPLED_IDS = 1 << 14


def _paths(settings: Files, training: bool) -> dict[str, Any]:
    wanted = {}
    if training or settings.eval_path is None:
        wanted["data.path"] = settings.path
    if settings.eval_path is not None:
        wanted["data.eval_path"] = settings.eval_path
    return wanted


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return value if isinstance(value, tuple) else ()


def _is_local(path: str) -> bool:
    return not is_url(path) and not is_hub_dataset(path)


def check_paths(settings: Files, training: bool) -> None:
    if not training and not settings.evaluates:
        raise ConfigError("There is nothing to evaluate. Set data.eval_path.")
    for key, value in _paths(settings, training).items():
        if value is None:
            raise ConfigError("There is no data. Set data.path, or try `easylaunch train --config quickstart`.")
        paths = _names(value)
        for path in filter(_is_local, paths):
            select(path, FileQuery(key, settings.split if key == "data.path" else None, cache=cache_of(settings)))
        has_splits = not any(map(_is_one_file, paths)) if paths else isinstance(value, dict)
        if settings.eval_split and not has_splits:
            raise ConfigError("data.eval_split needs a data set with splits. Use data.eval_path or data.eval_fraction.")


def _is_one_file(path: str) -> bool:
    if format_of(path) == "zip":
        return False
    is_remote_file = is_url(path) and (path.lower().startswith("http") or (format_of(path) and "*" not in path))
    return bool(is_built_in(path) or is_remote_file or os.path.isfile(path))


def cache_of(settings: Files) -> Path:
    return Path(settings.cache_dir) if settings.cache_dir else cache_root()


def _path_and_version(settings: Files, key: str) -> tuple[Any, dict[str, str | None]]:
    path = settings.path if key == "data.path" else settings.eval_path
    version = {"subset": settings.subset, "revision": settings.revision}
    return path, version if key == "data.path" or path == settings.path else {}


def _held_out_files(path: str, context: Context, query: FileQuery) -> list[DataFile]:
    """The files of every eval_path that may lie under `path`. That includes eval.sets, and those of other sources."""
    data = context.config.data
    sections = [data, *getattr(data, "sources", {}).values()]
    others = [one for section in sections for one in _names(getattr(section, "eval_path", None))]
    others += [
        one for paths in [*context.config.eval.sets.values(), context.config.eval.prompts] for one in _names(paths)
    ]
    found = []
    for other in others:
        is_near = _is_local(other) if _is_local(path) else other.split("/")[:3] == path.split("/")[:3]
        # The same path twice means to evaluate on the training data, unless it has splits.
        if is_near and other != path and not is_built_in(other):
            found += select(other, replace(query, key="data.eval_path", split=None)).files
    return found


def _finder(settings: Files, context: Context, key: str, split: str | None) -> FileFinder:
    is_trained = key == "data.path" and split is None
    cache = cache_of(settings)
    wanted = None if key == "data.eval_path" else split or settings.split
    query = FileQuery(key, wanted, downloads=None if settings.streaming else cache, cache=cache)

    def files_at(path: str) -> list[DataFile]:
        held_out = _held_out_files(path, context, query) if is_trained else []
        selection = select(path, replace(query, held_out=held_out))
        if split is None:  # The other splits of data.path were already logged when its training files were found.
            _log_unused(selection, key, context.log)
        if is_trained:
            context.read_differently |= dict.fromkeys(selection.differences_from_0_1())
        return selection.files

    return files_at


def _log_unused(selection: Selection, key: str, log: Log) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in selection.unused.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        shown = ", ".join(names[:_MOST_SHOWN])
        rest = names[_MOST_SHOWN:]
        more = f" and {len(rest):,} more" if rest else ""
        if log.once(f"{key}: not used, since {'each' if names[1:] else 'it'} {reason}: {shown}{more}") and rest:
            log.record(f"The others are {', '.join(rest)}")


def sources_of(settings: Files, context: Context, key: str, split: str | None = None) -> list[Source]:
    path, version = _path_and_version(settings, key)
    files_at = _finder(settings, context, key, split)
    sources = find_sources(
        path, key, cache_of(settings), split or settings.split, context.record.revisions, files_at, **version
    )
    _check_ids(sources, settings, key)
    if callable(settings.transform):
        sources = transformed_sources(sources, settings.transform)
    if settings.max_rows and key == "data.path" and split is None:
        sources = capped_sources(sources, settings.max_rows)
    return sources


def _check_ids(found: Sequence[Source | Shard], settings: Files, key: str) -> None:
    if not (of_ids := [one.name for one in found if one.id_file]):
        return
    if not isinstance(settings, Text):
        raise DataError(f"{key}: {of_ids[0]} holds only token ids. Set data.type to text.")
    if others := [one.name for one in found if not one.id_file]:
        raise DataError(f"{key} has ids, in {of_ids[0]}, and text, in {others[0]}. Make each a source of a mix.")


def id_files(found: Sequence[Source | Shard], settings: Files, context: Context) -> list[IdFile]:
    """Opens the files, if they hold token ids."""
    if not (files := [one.id_file for one in found if one.id_file]):
        return []
    assert isinstance(settings, Text)
    eos_id = context.tokenizer.eos_id if is_tokenizer_known(context) else None
    rules = IdRules(context.vocab_size, settings.ids_dtype, settings.eos_id, settings.bos_id, eos_id)
    opened = each(lambda file: IdFile(file, rules), files)
    if len((file := opened[0]).sample) >= _FEWEST_SAMPLED_IDS:
        separator = file.eos_id if file.bos_id is None else file.bos_id
        if separator is not None and separator not in file.sample:
            fault = f"none of {len(file.sample):,} sampled ids is {separator}, which should part its documents"
            context.log.once(f"{file.name}: {fault}. Unless they are that long, set data.eos_id or data.bos_id.")
    return opened


def shards_of(settings: Files, context: Context, key: str, split: str | None = None) -> list[Shard]:
    path, version = _path_and_version(settings, key)
    files_at = _finder(settings, context, key, split)
    shards = find_shards(path, key, split or settings.split, context.record.revisions, files_at, **version)
    _check_ids(shards, settings, key)
    if of_ids := id_files(shards, settings, context):
        shards = [shard for file in of_ids for shard in id_shards(file)]
    if callable(settings.transform):
        shards = transformed_shards(shards, settings.transform)
    if settings.max_rows and key == "data.path" and split is None:
        has_images = isinstance(context.config.model, VisionLanguage) or isinstance(settings, ImagePairs)
        shards = capped_shards(shards, settings.max_rows, has_images)
    return shards


def evaluation_key(settings: Files) -> str | None:
    """The config key that holds the evaluation data's path. None if there is none, as with data.eval_fraction."""
    if settings.eval_split:
        return "data.path"
    return None if settings.eval_path is None else "data.eval_path"


def evaluation_sources(settings: Files, context: Context) -> tuple[list[Source], str] | None:
    return (sources_of(settings, context, key, settings.eval_split), key) if (key := evaluation_key(settings)) else None


def identify(settings: Files, context: Context) -> dict[str, str]:
    if settings.streaming:
        found = {"data.path": identity(shards := shards_of(settings, context, "data.path"))}
        if whole := whole_digest(shards, cache_of(settings)):
            found["data.path (whole files)"] = whole
    else:
        sources = sources_of(settings, context, "data.path")
        digests = " ".join(one.digest for one in id_files(sources, settings, context) or sources)
        found = {"data.path": hashlib.sha256(digests.encode()).hexdigest()}
    if callable(settings.transform):  # So that an error names the code, which is part of the other hashes too.
        found["data.path with data.transform"] = code_digest(settings.transform)
    return found | {"data.tokenizer": context.tokenizer.digest}
