"""Builds the rows for image generation: each has a target image, and optionally a source image and a text."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from easylaunch.context import Context
from easylaunch.data.audit import QUOTED, SPELLED, Audit, AuditLog, check_special_tokens_in_stream
from easylaunch.data.chat.conversations import Row
from easylaunch.data.chat.messages import text
from easylaunch.data.fields import Findings
from easylaunch.data.files import paths
from easylaunch.data.files.sources import Source, table_rows
from easylaunch.data.images.image_cache import digest_of
from easylaunch.data.images.pictures import Picture, all_checked, picture
from easylaunch.data.images.rows import PictureRows
from easylaunch.data.rows import Batch, Data, held_out
from easylaunch.data.settings import ImagePairs
from easylaunch.data.streaming.dataset import RunningCounts, buffered_sources, streamed_data
from easylaunch.data.streaming.streams import Documents
from easylaunch.data.text.cache import ID, Corpus, cached_corpus, in_memory
from easylaunch.data.text.documents import Ids, encodable
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.data.text.vocabulary import check_tokenizer
from easylaunch.errors import ConfigError, DataError


def squared(picture: Picture, side: int) -> np.ndarray:
    """Resizes and centre-crops the image to `side` × `side`."""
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
    """Rows of image pairs. Each document in the corpus is one dummy token, followed by the text's tokens."""

    def __init__(self, corpus: Corpus, documents: range, side: int, length: int) -> None:
        super().__init__(partial(squared, side=side))
        self._corpus, self._documents, self._side, self._length = corpus, documents, side, length

    def __len__(self) -> int:
        return len(self._documents)

    def pictures(self, index: int) -> list[Picture]:
        return list(self._corpus.document_images[self._documents[index]])

    def take(self, indices: np.ndarray) -> Batch:
        batch = blank_pairs(len(indices), self._side, self._length)
        starts = self._corpus.starts
        for row, (index, (image, *source)) in enumerate(zip(indices, self.decoded(indices), strict=True)):
            document = self._documents[index]
            ids = self._corpus.tokens[starts[document] + 1 : starts[document + 1]][: self._length] & ID
            batch["text"][row, : len(ids)] = ids
            batch["text_mask"][row, : len(ids)] = True
            batch["image"][row] = image
            if source:
                batch["source"][row] = source[0]
                batch["has_source"][row] = True
            batch["number"][row] = int(self.pictures(index)[0].digest[:7], 16)
        return batch


def _items(settings: ImagePairs, sources: list[Source], tokenizer: Tokenizer, audit: Audit) -> Iterator[Ids]:
    rows = _read(settings, sources, audit)
    while batch := list(itertools.islice(rows, 256)):
        places, texts, pictures = zip(*batch, strict=True)
        encoded = tokenizer.encode(texts, settings.special_tokens == "parse")
        for where, ids, own in zip(places, encoded, all_checked(pictures), strict=True):
            yield Ids(where, np.insert(ids, 0, 0), np.zeros(len(ids) + 1, bool), own)
    audit.check_special_tokens_in_file()


def _read(settings: ImagePairs, sources: list[Source], audit: Audit) -> Iterator[tuple[str, str, list[Picture]]]:
    for source, where, cells in table_rows(sources, settings):
        try:
            row = Row(cells, settings.parts_of_row(), source.is_table, Findings(audit.ignored))
            if row["image"] in (None, ""):
                raise row.lacks("image to learn", "image=NAME")
            images = [row["image"]] if row["source"] in (None, "") else [row["image"], row["source"]]
            caption = encodable(text(row["text"]), where)
        except ValueError as error:
            raise DataError(f"{where}: {error}.") from None
        row.note_unused()
        audit.take(row.findings, where)
        if audit.scan(source.name, caption):
            audit.counts[SPELLED] += 1
        yield where, caption, [picture(one, where, source.folder) for one in images]


def _checked(corpus: Corpus, context: Context) -> Corpus:
    check_tokenizer(context)
    if corpus.largest_id >= context.vocab_size:
        fault = f"token id {corpus.largest_id} is past the vocabulary of {context.vocab_size}"
        raise DataError(f"{corpus.largest_at}: {fault}. Raise model.vocab_size.")
    return corpus


def _corpus(settings: ImagePairs, context: Context, sources: list[Source], key: str) -> Corpus:
    audit = Audit(settings, context, key)
    tokenizer = context.tokenizer
    cache = paths.cache_of(settings)
    items = _items(settings, sources, tokenizer, audit)
    inputs = [settings.parts_of_row(), [x.folder for x in sources]]
    corpus = cached_corpus(sources, items, inputs, tokenizer, cache, key, context.log, audit.counts, audit.rules, True)
    return _checked(corpus, context)


def identify(settings: ImagePairs, context: Context) -> dict[str, str]:
    if settings.streaming:
        return paths.identify(settings, context)
    corpus = _corpus(settings, context, paths.sources_of(settings, context, "data.path"), "data.path")
    return paths.identify(settings, context) | {"data.path images": digest_of(corpus.document_images)}


def pair_data(settings: ImagePairs, context: Context) -> Data:
    side = image_size_of(context)
    seq_len = settings.seq_len
    totals = RunningCounts(context.log, {"cut": f"have a text that is cut to data.seq_len {seq_len}.", SPELLED: QUOTED})
    audit_log = AuditLog(settings, context)

    def reported(sources: list[Source], key: str) -> Corpus:
        corpus = _corpus(settings, context, sources, key)
        audit_log.add(corpus.counts, key)
        if spelled := corpus.counts.get(SPELLED):
            context.log.warning(f"{key}: {spelled:,} of the rows {QUOTED}")
        return corpus

    def buffered(buffer: Documents) -> PairRows | None:
        audit = Audit(settings, context)
        items = list(_items(settings, buffered_sources(buffer), context.tokenizer, audit))
        audit_log.add(audit.counts, "data")
        totals.add({"cut": sum(len(item.ids) - 1 > seq_len for item in items), SPELLED: audit.counts[SPELLED]})
        if not items:
            return None
        return PairRows(_checked(in_memory(items, context.tokenizer), context), range(len(items)), side, seq_len)

    def rows_of(name: str, corpus: Corpus, documents: range) -> PairRows:
        lengths = np.diff(corpus.starts)[documents.start : documents.stop] - 1
        if cut := int((lengths > seq_len).sum()):
            context.log.warning(f"{cut:,} of the {name} texts are cut to data.seq_len {seq_len}.")
        return PairRows(corpus, documents, side, min(max(-(-int(lengths.max()) // 4) * 4, 1), seq_len))

    if settings.streaming:
        columns = settings.wanted_columns()
        check_special_tokens_in_stream(
            settings, context, columns, lambda buffer, audit: _read(settings, buffered_sources(buffer), audit)
        )
        return streamed_data(settings, context, columns, buffered)
    paths.check_paths(settings, context.training)
    found: dict[str, Any] = {}
    if context.training or settings.eval_fraction:
        corpus = reported(paths.sources_of(settings, context, "data.path"), "data.path")
        count = len(corpus.document_images)
        cut = count - held_out(count, settings.eval_fraction, "rows")
        if context.training:
            found["train"] = rows_of("train", corpus, range(cut))
        if cut < count:
            found["eval"] = rows_of("eval", corpus, range(cut, count))
    if held := paths.evaluation_sources(settings, context):
        corpus = reported(*held)
        found["eval"] = rows_of("eval", corpus, range(len(corpus.document_images)))
    return Data(found.get("train"), found.get("eval"), {f"{name} images": len(rows) for name, rows in found.items()})
