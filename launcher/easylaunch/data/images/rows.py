"""Rows with images, which are decoded by threads, ahead of the batch that needs them."""

import abc
import hashlib
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from easylaunch.data.chat.packing import ExampleRows
from easylaunch.data.images.image_cache import digest_of
from easylaunch.data.images.pictures import Picture, workers
from easylaunch.data.images.tiling import Tiling
from easylaunch.data.rows import Batch, BuiltIn
from easylaunch.data.text.cache import Corpus


class PictureRows(BuiltIn, abc.ABC):
    def __init__(self, decode: Callable[[Picture], np.ndarray]) -> None:
        self._decode = decode
        self._expected: dict[Picture, Future[np.ndarray]] = {}

    @abc.abstractmethod
    def pictures(self, index: int) -> list[Picture]: ...

    def _start_decoding(self, indices: np.ndarray) -> dict[Picture, Future[np.ndarray]]:
        wanted = dict.fromkeys(one for index in indices for one in self.pictures(index))
        return {one: self._expected.get(one) or workers().submit(self._decode, one) for one in wanted}

    def expect(self, indices: np.ndarray) -> None:
        """Starts to decode the images of the rows that will be taken next."""
        self._expected = self._start_decoding(indices)

    def decoded(self, indices: np.ndarray) -> list[list[np.ndarray]]:
        futures = self._start_decoding(indices)
        return [[futures[one].result() for one in self.pictures(index)] for index in indices]


class ImageExampleRows(PictureRows):
    """Adds `pixels` to rows of examples. Every row is padded to the same number of tiles, so all have one shape."""

    def __init__(self, rows: ExampleRows, corpus: Corpus, tiling: Tiling) -> None:
        super().__init__(tiling.tiles)
        self._rows, self._document_images, self._side = rows, corpus.document_images, tiling.side
        self._documents = corpus.documents_at(rows.spans[..., 0])
        if rows.digest is None:
            self.tiles_per_row = tiling.most_tiles(rows.width)
        else:
            self.tiles_per_row = max(sum(map(tiling.count, self.pictures(index))) for index in range(len(rows)))
            about = repr([vars(tiling), rows.width, len(rows), digest_of(corpus.document_images)]).encode()
            self.digest = hashlib.sha256(
                hashlib.sha256(corpus.tokens.data).digest() + rows.spans.tobytes() + about
            ).hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def pictures(self, index: int) -> list[Picture]:
        if not self._document_images:
            return []
        documents = self._documents[self._rows.examples(index)].flat
        return [one for document in documents for one in self._document_images[document]]

    def take(self, indices: np.ndarray) -> Batch:
        pixels = np.zeros((len(indices), self.tiles_per_row, self._side, self._side, 3), np.uint8)
        for row, images in zip(pixels, self.decoded(indices), strict=True):
            if images:
                row[: sum(map(len, images))] = np.concatenate(images)
        return self._rows.take(indices) | ({"pixels": pixels} if self.tiles_per_row else {})
