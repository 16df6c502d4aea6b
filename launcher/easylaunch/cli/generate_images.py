"""easylaunch generate, for a model that makes images."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easylaunch.config.fields import fields_of
from easylaunch.config.units import is_url, shown_path
from easylaunch.data.fields import unused_notice
from easylaunch.data.files import readers
from easylaunch.errors import DataError, UsageError
from easylaunch.generation.loading import load_image_model
from easylaunch.generation.model_ref import ModelRef
from easylaunch.generation.settings import ImageSampling
from easylaunch.reporting.log import Log


def sample_images(command: Any, model_ref: ModelRef) -> None:
    """Generates the requested images, saves them as PNG, and prints the name of each file."""
    if len(command.image) > 1:
        raise UsageError("This model takes one source image. Give --image once.")
    from_flags = {"The prompt": (command.prompt or "", next(iter(command.image), None))}
    requests = dict(_rows(command.prompts)) if command.prompts else from_flags
    if not requests:
        raise DataError(
            f'{shown_path(command.prompts)} has no rows. Write one on each line, as in {{"prompt": "a cat"}}.'
        )
    # Trailing spaces give each copy of a prompt its own key.
    prompts = {where + " " * copy: prompt for where, prompt in requests.items() for copy in range(command.count)}
    _check_guidance(command, model_ref, any(image for _, image in requests.values()))
    names = _names(command.out or os.path.abspath("images"), len(prompts), command.image)
    from easylaunch.build.compiling import persistent_cache
    from easylaunch.distributed.backend import start_backend

    start_backend()
    with Log(debug=model_ref.resolved.config.debug) as log, persistent_cache():
        options = {key: getattr(command, key) for key in fields_of(ImageSampling)}
        images = load_image_model(model_ref, log, command.batch_size).generate_many(prompts, **options)
        for image, name in zip(images, names, strict=False):
            try:
                name.parent.mkdir(parents=True, exist_ok=True)
                image.save(name, "PNG")
            except OSError as error:
                raise UsageError(f"{name} cannot be written: {error.strerror}. Give another --out.") from None
            print(shown_path(str(name)), flush=True)


def _check_guidance(command: Any, model_ref: ModelRef, has_source: bool) -> None:
    if command.image_guidance != 1 and not has_source:
        raise UsageError("--image-guidance needs a source image. Give --image, or leave it out.")
    for flag, key in (("guidance", "text_dropout"), ("image_guidance", "source_dropout")):
        if getattr(command, flag) != 1 and not getattr(model_ref.resolved.config.objective, key, True):
            raise UsageError(f"--{flag.replace('_', '-')} needs a run with objective.{key} above 0. Leave it out.")


def _rows(path: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    unused = set[str]()
    for where, row in readers.rows(path, shown_path(path), "jsonl", ()):
        row = {"prompt": row} if isinstance(row, str) else row
        if not isinstance(row, dict) or not row.keys() & {"prompt", "image", "source"}:
            raise DataError(f'{where}: a row needs "prompt", "image" or both. Mend or remove it.')
        image = row.get("source") or row.get("image") or None
        unused |= row.keys() - {"prompt", "source" if row.get("source") else "image"}
        is_path = isinstance(image, str) and not image.startswith(("data:", "~")) and not is_url(image)
        yield where, (row.get("prompt") or "", os.path.join(os.path.dirname(path), str(image)) if is_path else image)
    if unused:
        Log().info(unused_notice("--prompts", unused))


def _names(out: str, count: int, sources: tuple[str, ...]) -> Iterator[Path]:
    if is_url(out):
        raise UsageError(f"--out {out}: images go to a mounted file system. Give a path.")
    if out.lower().endswith((".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")):
        raise UsageError(f"--out {shown_path(out)}: images are written as PNG. End it with .png.")
    if not out.lower().endswith(".png"):
        return (name for index in itertools.count(1) if not (name := Path(out, f"{index:04}.png")).exists())
    if count > 1:
        raise UsageError(f"--out names one file, for {count} images. Give a folder.")
    if os.path.realpath(out) in map(os.path.realpath, sources):
        raise UsageError("--out would replace the source image. Give another.")
    return iter([Path(out)])
