"""What the kinds of data that are read from files share: their paths, sources and identity."""

import hashlib
from pathlib import Path
from typing import Any

from easylaunch.caches import cache_root
from easylaunch.config.units import is_url
from easylaunch.context import Context
from easylaunch.data.locations import expand, is_hub_dataset
from easylaunch.data.settings import Files
from easylaunch.data.shards import Shard, find_shards, identity
from easylaunch.data.sources import Source, find_sources
from easylaunch.errors import ConfigError


def _paths(settings: Files, training: bool) -> dict[str, Any]:
    wanted = {"data.path": settings.path} if training or settings.eval_path is None else {}
    return wanted | ({} if settings.eval_path is None else {"data.eval_path": settings.eval_path})


def check_paths(settings: Files, training: bool) -> None:
    if not training and not settings.evaluates:
        raise ConfigError("There is nothing to evaluate. Set data.eval_path.")
    for key, value in _paths(settings, training).items():
        if value is None:
            raise ConfigError("There is no data. Set data.path, or try `easylaunch train --config quickstart`.")
        paths = (value,) if isinstance(value, str) else value if isinstance(value, tuple) else ()
        for path in (path for path in paths if not is_url(path) and not is_hub_dataset(path)):
            expand(path, key)
        has_splits = all(map(is_hub_dataset, paths)) if paths else isinstance(value, dict)
        if settings.eval_split and not has_splits:
            raise ConfigError("data.eval_split needs a data set with splits. Use data.eval_path or data.eval_fraction.")


def cache_of(settings: Files) -> Path:
    return Path(settings.cache_dir) if settings.cache_dir else cache_root()


def _place(settings: Files, key: str) -> tuple[Any, dict[str, str | None]]:
    path, hub = getattr(settings, key.removeprefix("data.")), {"subset": settings.subset, "revision": settings.revision}
    return path, hub if key == "data.path" or path == settings.path else {}


def sources_of(settings: Files, context: Context, key: str, split: str | None = None) -> list[Source]:
    path, hub = _place(settings, key)
    return find_sources(path, key, cache_of(settings), split or settings.split, context.revisions, **hub)


def shards_of(settings: Files, context: Context, key: str, split: str | None = None) -> list[Shard]:
    path, hub = _place(settings, key)
    return find_shards(path, key, split or settings.split, context.revisions, **hub)


def evaluation_key(settings: Files) -> str | None:
    """The key that names the evaluation data, unless that is a fraction of the rest."""
    return "data.path" if settings.eval_split else None if settings.eval_path is None else "data.eval_path"


def evaluation_sources(settings: Files, context: Context) -> tuple[list[Source], str] | None:
    return (sources_of(settings, context, key, settings.eval_split), key) if (key := evaluation_key(settings)) else None


def identify(settings: Files, context: Context) -> dict[str, str]:
    if settings.streaming:
        content = identity(shards_of(settings, context, "data.path"))
    else:
        digests = " ".join(source.digest for source in sources_of(settings, context, "data.path"))
        content = hashlib.sha256(digests.encode()).hexdigest()
    return {"data.path": content, "data.tokenizer": context.tokenizer.digest}
