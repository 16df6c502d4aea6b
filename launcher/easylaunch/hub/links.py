"""Protects the weights that a run depends on: an adapter's base, or the reference model of a preference objective.

The run gets hard links to their files, which take no space and survive if the original is moved or deleted. Where links
cannot be made, as across file systems or in a bucket, the original gets a hold: a marker that stops easylaunch from
deleting it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from easylaunch.checkpoint.holds import HOLDS, place_hold
from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.config.units import is_url
from easylaunch.context import Context
from easylaunch.errors import Error
from easylaunch.hub.pretrained import Adapter, Pretrained, PretrainedRun
from easylaunch.hub.pretrained_model import PretrainedModel
from easylaunch.io.atomic import atomic_write
from easylaunch.io.caches import cache_root, hard_link
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import BASE_LINKS, CONFIG, FORK_LINKS, RECORD, TOKENIZER, UNTRAINED, RunFolder

_MODEL_FILES = ("*config.json", "*.safetensors.index.json", "*.py")


def keep_base(context: Context, folder: RunFolder) -> None:
    """Links or holds the pretrained model, if this process has opened it."""
    if base := context.opened_pretrained:
        _keep(base, folder, BASE_LINKS, context.log)


def keep_fork(fork: CheckpointRef, folder: RunFolder, log: Log) -> None:
    _keep(PretrainedRun(fork, fork.folder.location), folder, FORK_LINKS, log)


def _keep(base: Pretrained, folder: RunFolder, name: str, log: Log) -> None:
    """Hard-links the files of `base` into `name` in the run's `folder`, or else places a hold on them.

    A hub model needs neither, because its commit can be fetched again.
    """
    chain = [one for one in _chain(base) if one.folders()]
    if not chain or folder.has(name):
        return
    has_links = not folder.is_remote and _link(chain, folder, name)
    for one in chain:
        # A command that names RUN@STEP must find that step again.
        if not has_links or (isinstance(one, PretrainedRun) and one.name.endswith(f"@{one.checkpoint.step}")):
            try:
                _hold(one, folder, has_links)
            except (Error, OSError):
                if not has_links:
                    log.warning(f"The run needs {one.name}, which it can neither link to nor write a hold in. Keep it.")


def _chain(base: Pretrained) -> Iterator[Pretrained]:
    """A model and, if it is an adapter, its base."""
    yield base
    if isinstance(base, Adapter) or (isinstance(base, PretrainedRun) and base.needs_base):
        yield from _chain(base.base)


def _hold(base: Pretrained, holder: RunFolder, has_links: bool) -> None:
    if isinstance(base, PretrainedRun):
        place_hold(base.checkpoint.folder, f"{base.checkpoint.name}/", holder, has_links)
    elif not is_url(base.name):  # An export never goes to a URL.
        place_hold(RunFolder(base.name), "", holder, has_links)


def _files(base: Pretrained) -> dict[Path, Path]:
    """The files to link, keyed by their relative path in a folder that will load like `base`."""
    if isinstance(base, PretrainedRun):
        root = base.checkpoint.folder.path
        items = [one for one in (root / base.checkpoint.name).iterdir() if one.name not in ("optimizer", HOLDS)]
        inner = (file for item in [*items, root / TOKENIZER] for file in item.rglob("*") if file.is_file())
        files = [root / RECORD, root / CONFIG, *filter(Path.is_file, [*items, root / UNTRAINED]), *inner]
    else:
        assert isinstance(base, PretrainedModel)
        root = Path(base.name)
        files = [*base.paths, *(file for pattern in _MODEL_FILES for file in root.glob(pattern))]
    return {file.relative_to(root): file for file in files}


def _link(chain: list[Pretrained], folder: RunFolder, name: str) -> bool:
    if any(is_url(one.name) for one in chain):
        return False
    with contextlib.suppress(OSError), atomic_write(folder.path / name, only_writer=True) as target:
        for one in chain:
            for place, file in _files(one).items():
                (target / place).parent.mkdir(parents=True, exist_ok=True)
                hard_link(str(file), str(target / place), cache_root())
            target /= BASE_LINKS
    return folder.has(name)
