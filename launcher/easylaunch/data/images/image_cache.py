"""Stores the images of a token cache's documents.

`images.jsonl` has a line for each document. An image that is a local file is not copied, and the cache is stale once
that file changes. The bytes of other images are in `images.bin`.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from easylaunch.data.images.pictures import Picture
from easylaunch.io.caches import stamp_of

DocumentImages = Sequence[tuple[Picture, ...]]


def append(folder: Path, document_images: DocumentImages) -> None:
    with open(folder / "images.jsonl", "a") as index, open(folder / "images.bin", "ab") as contents:
        for pictures in document_images:
            entries = []
            for one in pictures:
                start = contents.tell()
                place = one.path if one.stamp else [start, start + contents.write(one.read())]
                entries.append([one.where, place, one.size, one.digest, one.stamp])
            index.write(json.dumps(entries) + "\n")


def read(folder: Path) -> DocumentImages:
    """Reads each document's images. Raises OSError or ValueError if the cache is damaged or stale."""
    contents = (
        np.memmap(folder / "images.bin", np.uint8, "r") if (folder / "images.bin").stat().st_size else np.zeros(0)
    )

    def picture(where: str, place: str | list[int], size: list[int], digest: str, stamp: list[int] | None) -> Picture:
        is_sound = stamp_of(place) == stamp if isinstance(place, str) else place[1] <= len(contents)
        if not is_sound:
            raise ValueError(f"{where} has changed")
        path, content = (place, None) if isinstance(place, str) else (None, contents[slice(*place)])
        return Picture(where, path, content, (size[0], size[1]), digest, stamp)

    with open(folder / "images.jsonl") as index:
        return [tuple(picture(*entry) for entry in json.loads(line)) for line in index]


def digest_of(document_images: DocumentImages) -> str:
    return hashlib.sha256(
        json.dumps([[one.digest for one in pictures] for pictures in document_images]).encode()
    ).hexdigest()
