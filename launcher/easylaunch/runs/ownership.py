"""Which files in a run folder the run itself has written. No other is ever removed or written over.

The folder may be the user's project, and its subfolders may be links to storage that holds other things too.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from easylaunch.errors import RunError
from easylaunch.runs import folder as names
from easylaunch.runs.folder import CHECKPOINTS, CONFIG, SAMPLES, SOURCES, TENSORBOARD, TOKENIZER, RunFolder
from easylaunch.runs.record import RunRecord
from easylaunch.runs.sources import is_original

_EVENTS = r"events\.out\.tfevents\.[\d.]+\.easylaunch"
_CHECKPOINT = r"\d+(\.(damaged|rewound)(-\d+)?|\.orbax-checkpoint-tmp.*)?"
_TEMPLATE = r"chat_template\.jinja"
_TOKENIZER = (
    r"tokenizer(_config)?\.json|tokenizer\.model|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
    rf"|{_TEMPLATE}|additional_chat_templates"
)


def _matching(folder: RunFolder, subfolder: str, pattern: str) -> list[str]:
    return [f"{subfolder}/{name}" for name in folder.names(subfolder) if re.fullmatch(pattern, name, re.ASCII)]


def _is_checkpoint(folder: RunFolder, name: str) -> bool:
    return ".orbax-" in name or bool({names.METADATA_FOLDER, "weights", "optimizer", "hooks"} & {*folder.names(name)})


def _settings(folder: RunFolder) -> dict[str, Any]:
    with contextlib.suppress(RunError):
        return folder.saved_config()
    return {}


def _sources(folder: RunFolder, record: RunRecord) -> Iterator[str]:
    for name, entry in record.sources.items():
        if name.startswith(f"{SOURCES}/") and ".." not in name.split("/"):
            subfolder, file = name.rsplit("/", 1)
            yield from _matching(folder, subfolder, rf"{re.escape(file)}\.until-\d+")
            if not is_original(name, entry):
                yield from _matching(folder, f"{subfolder}/__pycache__", rf"{re.escape(file[:-3])}\..+\.pyc")
                yield name


def unfinished_writes(folder: RunFolder) -> list[str]:
    """The temporary files, which may be large, that a killed process has left."""
    return _matching(folder, names.PREPARED, r"\..+\.[0-9a-f]{8}\.partial")


def written_files(folder: RunFolder, record: RunRecord) -> list[str]:
    """Lists the files that the run wrote, except run.json.

    The order is safe for removal: if that is interrupted, what remains is still a consistent run.
    """
    if record.id is None:  # It was queued, and never began.
        return []
    found = [name for name in _matching(folder, CHECKPOINTS, _CHECKPOINT) if _is_checkpoint(folder, name)]
    found += [
        names.METRICS,
        names.LOG,
        names.BASE_VALUES,
        names.UNTRAINED,
        f"{TENSORBOARD}/plugins/profile",
        *_matching(folder, TENSORBOARD, _EVENTS),
    ]
    for board in _matching(folder, TENSORBOARD, r"process-\d+"):
        found += _matching(folder, board, _EVENTS)
    found += _matching(folder, names.PREPARED, r"[0-9a-f]{32}\.npz")
    found += unfinished_writes(folder)
    found += _matching(folder, names.PROCESSES, r"\d+\.(log|jsonl)")
    config = _settings(folder)
    data = config.get("data", {})
    hooks = [hook.get("type") for hook in config.get("hooks", {}).values()]
    if data.get("type") == "image_pairs" and "samples" in hooks:
        found += _matching(folder, SAMPLES, r"\d+\.png")
    tokenizer = record.tokenizer_files
    if tokenizer is None:
        is_bytes = data.get("tokenizer", None if record.base else "bytes") == "bytes"
        found += _matching(folder, TOKENIZER, _TEMPLATE if is_bytes else _TOKENIZER)
    else:
        found += [f"{TOKENIZER}/{name}" for name in folder.names(TOKENIZER) if name in tokenizer]
    return [*found, names.BASE_LINKS, names.FORK_LINKS, *_sources(folder, record), CONFIG]


def check_room(folder: RunFolder, record: RunRecord, sources: Mapping[str, bytes], has_tokenizer: bool) -> None:
    """Refuses to replace a run if the new one would overwrite a user's file, or mistake it for its own."""
    own = written_files(folder, record)
    found = _matching(folder, CHECKPOINTS, r"\d+")
    if has_tokenizer:
        found += _matching(folder, TOKENIZER, _TOKENIZER)
    found += [name for name, content in sources.items() if folder.has(name) and folder.read(name) != content]
    if foreign := [name for name in found if name not in own]:
        fault = f"{folder}/{foreign[0]} was not written by the run there, and a new run needs that name"
        raise RunError(f"{fault}. Move it away, or give another --run-dir.")


def remove_run(folder: RunFolder, record: RunRecord) -> None:
    """Removes the run's files, except run.json. Subfolders that hold other files are kept."""
    files = written_files(folder, record)
    for name in files:
        folder.remove(name)
    parents = {name.rsplit("/", cut)[0] for name in files for cut in range(1, name.count("/") + 1)}
    for name in sorted(parents, reverse=True):
        with contextlib.suppress(OSError):
            (folder.path / name).rmdir()
