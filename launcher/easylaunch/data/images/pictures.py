"""Loads one image from any form that a row can give: a path, bytes, a data URL or a PIL image."""

import base64
import contextlib
import functools
import hashlib
import io
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from easylaunch.config.units import is_url, shown_path
from easylaunch.data.fields import shown
from easylaunch.errors import DataError
from easylaunch.io.caches import stamp_of
from easylaunch.io.storage import Remote

MOST_PIXELS, MOST_BYTES = 64_000_000, 1 << 28
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""The allowed formats. Pillow knows others, some of which it hands to external programs."""


@functools.cache
def workers() -> ThreadPoolExecutor:
    """The thread pool for images. Pillow releases the GIL while it decodes and resizes."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "images")


@dataclass(frozen=True, eq=False)
class Picture:
    where: str
    """The image's row and name, for error messages."""
    path: str | None = None
    content: Any = None
    """The file's bytes, if there is no path."""
    size: tuple[int, int] = (0, 0)
    """Width and height, after EXIF rotation. `checked` fills in this field and those below."""
    digest: str = ""
    stamp: list[int] | None = None

    def read(self) -> bytes:
        if self.path is None:
            return bytes(self.content)
        try:
            if is_url(self.path):
                return Remote(self.path).read()
            if os.path.exists(self.path) and not os.path.isfile(self.path):
                raise OSError(0, "it is not a file")
            if os.path.getsize(self.path) > MOST_BYTES:
                raise DataError(f"{self.where} is larger than {MOST_BYTES >> 20} MiB. Scale it down.")
            with open(self.path, "rb") as file:
                return file.read()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"{self.where} cannot be read: {reason}. Check the path.") from None

    @contextlib.contextmanager
    def _opened(self, content: bytes) -> Iterator[Image.Image]:
        enormous = DataError(f"{self.where} has more than {MOST_PIXELS:,} pixels. Scale it down.")
        try:
            with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise enormous
                if image.mode in ("I", "F"):
                    raise DataError(f"{self.where} has 32-bit values, of no known range. Save it with 8 or 16 bits.")
                yield image
        except DataError:
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise enormous from None
        except Image.UnidentifiedImageError:
            raise DataError(f"{self.where} is no image of a known format. Give {', '.join(_FORMATS)}.") from None
        except Exception as error:  # Each format's reader has errors of its own.
            raise DataError(f"{self.where} is damaged ({error}). Replace it.") from None

    def checked(self) -> "Picture":
        """Returns a copy with its size, hash and file stamp. The whole image is decoded, so that any damage shows."""
        content = self.read()
        with self._opened(content) as image:
            size = ImageOps.exif_transpose(image).size
        stamp = stamp_of(self.path) if self.path and not is_url(self.path) else None
        return replace(self, size=size, digest=hashlib.sha256(content).hexdigest()[:32], stamp=stamp)

    def measured(self) -> "Picture":
        """Returns a copy with its size, read from the header without decoding the image."""
        with self._opened(self.read()) as image:
            exif = Image.Image.getexif(image)  # PNG's own method would decode the image.
            # Pillow has already rotated a TIFF's size.
            is_turned = exif.get(ExifTags.Base.Orientation, 1) > 4 and image.format != "TIFF"
            return replace(self, size=(image.height, image.width) if is_turned else image.size)

    def decoded(self) -> Image.Image:
        """Decodes the image to RGB, with its EXIF rotation applied and white behind transparent pixels."""
        with self._opened(self.read()) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # `convert` would clip these.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            if not image.has_transparency_data:
                return image.convert("RGB")
            white = Image.new("RGB", image.size, "white")
            front = image.convert("RGBA")
            white.paste(front, mask=front)
            return white


def picture(value: Any, where: str, folder: str | None) -> Picture:
    """Makes a `Picture` from a row's value. A path is relative to `folder`; if that is None, paths are refused."""
    if isinstance(value, dict):  # As `datasets` and OpenAI write one.
        value = next(filter(None, map(value.get, ("bytes", "path", "url"))), None)
    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        file = io.BytesIO()
        (upright if upright.mode[0] in "IF" else upright.convert("RGBA")).save(file, "TIFF")
        value = file.getvalue()
    if isinstance(value, str) and value[:5].lower() == "data:":
        try:
            value = base64.b64decode(
                re.sub(r"\s", "", urllib.parse.unquote(value.split(";base64,", 1)[1])), validate=True
            )
        except (IndexError, ValueError):
            raise DataError(f"{where}: the image's data URL is not valid. Write data:image/png;base64,...") from None
    if isinstance(value, bytes):
        return Picture(f"{where}: the image", content=value)
    if folder is None:
        raise DataError(f"{where}: an image must be a data URL, as in data:image/png;base64,... Nothing is fetched.")
    if not isinstance(value, str | os.PathLike) or not (name := os.fspath(value)):
        raise DataError(f"{where}: {shown(value)} is no image. Give a path, or a data URL.")
    if is_url(name):
        raise DataError(f"{where}: the image {name[:200]} is not fetched. Download it, and give its path.")
    path = (
        os.path.join(folder, name)
        if is_url(folder)
        else os.path.abspath(os.path.join(folder, os.path.expanduser(name)))
    )
    return Picture(f"{where}: the image {shown_path(path)[:300]}", path)


def all_checked(groups: Iterable[Iterable[Picture]]) -> list[tuple[Picture, ...]]:
    pending = [[workers().submit(one.checked) for one in group] for group in groups]
    return [tuple(one.result() for one in group) for group in pending]
