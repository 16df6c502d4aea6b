"""Builds the rows for making images: each has an image, and perhaps a source image and a text."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from easylaunch.context import Context
from easylaunch.data import files
from easylaunch.data.cache import ID, Corpus, cached_corpus, in_memory
from easylaunch.data.conversations import Row
from easylaunch.data.documents import Ids, encodable
from easylaunch.data.images.album import digest_of
from easylaunch.data.images.pictures import Picture, all_checked, picture
from easylaunch.data.images.rows import PictureRows
from easylaunch.data.messages import text
from easylaunch.data.rows import Batch, Data, held_out
from easylaunch.data.settings import ImagePairs
from easylaunch.data.sources import Source, table_rows
from easylaunch.data.streaming import buffered_sources, streamed_data
from easylaunch.data.streams import Documents
from easylaunch.data.tokenizer import Tokenizer
from easylaunch.errors import ConfigError, DataError


def squared(picture: Picture, side: int) -> np.ndarray:
    """Scaled, and cut to its middle."""
    return np.asarray(ImageOps.fit(picture.decoded(), (side, side), Image.Resampling.LANCZOS))


def image_size_of(context: Context) -> int:
    if not (side := getattr(context.config.model, "image_size", None)):
        raise ConfigError("data.type image_pairs needs a model with an image_size. Add that field to yours.")
    return int(side)


def blank_pairs(rows: int, side: int, length: int) -> Batch:
    images = {name: np.zeros((rows, side, side, 3), np.uint8) for name in ("image", "source")}
    texts = {"text": np.zeros((rows, length), np.int32), "text_mask": np.zeros((rows, length), bool)}
    return images | texts | {"has_source": np.zeros(rows, bool), "number": np.zeros(rows, np.int32)}


class PairRows(PictureRows):
    """A document of the corpus is one token that only marks its place, and then the text."""

    def __init__(self, corpus: Corpus, documents: range, side: int, length: int) -> None:
        super().__init__(partial(squared, side=side))
        self._corpus, self._documents, self._side, self._length = corpus, documents, side, length

    def __len__(self) -> int:
        return len(self._documents)

    def pictures(self, index: int) -> list[Picture]:
        return list(self._corpus.album[self._documents[index]])

    def take(self, indices: np.ndarray) -> Batch:
        batch, starts = blank_pairs(len(indices), self._side, self._length), self._corpus.starts
        for row, (index, (image, *source)) in enumerate(zip(indices, self.decoded(indices), strict=True)):
            document = self._documents[index]
            ids = self._corpus.tokens[starts[document] + 1 : starts[document + 1]][: self._length] & ID
            batch["text"][row, : len(ids)], batch["text_mask"][row, : len(ids)] = ids, True
            batch["image"][row] = image
            if source:
                batch["source"][row], batch["has_source"][row] = source[0], True
            batch["number"][row] = int(self.pictures(index)[0].digest[:7], 16)
        return batch


def _items(settings: ImagePairs, sources: list[Source], tokenizer: Tokenizer) -> Iterator[Ids]:
    def read() -> Iterator[tuple[str, str, list[Picture]]]:
        for source, where, cells in table_rows(sources, settings):
            try:
                row = Row(cells, settings.parts_of_row(), source.is_table)
                if row["image"] in (None, ""):
                    raise row.lacks("image to learn", "image=NAME")
                images = [row["image"], *[row["source"]] * (row["source"] not in (None, ""))]
                yield where, encodable(text(row["text"]), where), [picture(x, where, source.folder) for x in images]
            except ValueError as error:
                raise DataError(f"{where}: {error}.") from None

    rows = read()
    while batch := list(itertools.islice(rows, 256)):
        places, texts, pictures = zip(*batch, strict=True)
        for where, ids, own in zip(places, tokenizer.encode(texts), all_checked(pictures), strict=True):
            yield Ids(where, np.append(0, ids), np.zeros(len(ids) + 1, bool), own)


def _checked(corpus: Corpus, context: Context) -> Corpus:
    if corpus.largest_id >= context.vocab_size:
        fault = f"token id {corpus.largest_id} is past the vocabulary of {context.vocab_size}"
        raise DataError(f"{corpus.largest_at}: {fault}. Raise model.vocab_size.")
    return corpus


def _corpus(settings: ImagePairs, context: Context, sources: list[Source], key: str) -> Corpus:
    items, reading = (
        _items(settings, sources, context.tokenizer),
        [settings.parts_of_row(), [x.folder for x in sources]],
    )
    cache = files.cache_of(settings)
    return _checked(
        cached_corpus(sources, items, reading, context.tokenizer, cache, key, context.log, images=True), context
    )


def identify(settings: ImagePairs, context: Context) -> dict[str, str]:
    if settings.streaming:
        return files.identify(settings, context)
    corpus = _corpus(settings, context, files.sources_of(settings, context, "data.path"), "data.path")
    return files.identify(settings, context) | {"data.path images": digest_of(corpus.album)}


def pair_data(settings: ImagePairs, context: Context) -> Data:
    side, most = image_size_of(context), settings.seq_len

    def buffered(buffer: Documents) -> PairRows | None:
        items = list(_items(settings, buffered_sources(buffer), context.tokenizer))
        return (
            PairRows(_checked(in_memory(items, context.tokenizer), context), range(len(items)), side, most)
            if items
            else None
        )

    def rows_of(name: str, corpus: Corpus, documents: range) -> PairRows:
        lengths = np.diff(corpus.starts)[documents.start : documents.stop] - 1
        if cut := int((lengths > most).sum()):
            context.log.warning(f"{cut:,} of the {name} texts are cut to data.seq_len {most}.")
        return PairRows(corpus, documents, side, min(max(-(-int(lengths.max()) // 4) * 4, 1), most))

    if settings.streaming:
        return streamed_data(settings, context, settings.wanted_columns(), buffered)
    files.check_paths(settings, context.training)
    found: dict[str, Any] = {}
    if context.training or settings.eval_fraction:
        corpus = _corpus(settings, context, files.sources_of(settings, context, "data.path"), "data.path")
        cut = (count := len(corpus.album)) - held_out(count, settings.eval_fraction, "rows")
        found |= {"train": rows_of("train", corpus, range(cut))} if context.training else {}
        found |= {"eval": rows_of("eval", corpus, range(cut, count))} if cut < count else {}
    if held := files.evaluation_sources(settings, context):
        corpus = _corpus(settings, context, *held)
        found["eval"] = rows_of("eval", corpus, range(len(corpus.album)))
    return Data(found.get("train"), found.get("eval"), {f"{name} images": len(rows) for name, rows in found.items()})
