"""Builds the rows of chat and preference data from their settings."""

import collections
import hashlib
import json
from typing import NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data import files
from easylaunch.data.cache import Corpus, cached_corpus, in_memory
from easylaunch.data.encoding import Reader, choose_template, encoded_examples
from easylaunch.data.images.album import digest_of
from easylaunch.data.packing import ExampleRows
from easylaunch.data.readers import find_column
from easylaunch.data.rows import Data, Rows, held_out
from easylaunch.data.settings import Examples, Preference
from easylaunch.data.sources import Source
from easylaunch.data.streaming import buffered_sources, streamed_data
from easylaunch.data.streams import Documents
from easylaunch.errors import DataError
from easylaunch.models.settings.vision import VisionLanguage

_WARNINGS = {
    "unanswered": "have no assistant turn to train, and are dropped.",
    "identical": "have the same chosen and rejected answer, and are dropped.",
    "empty": "have an empty answer, which teaches the model to say nothing.",
    "joined": "have no prompt column, so their common start is the prompt, with no template. data.columns names one.",
    "unseen": "have images, which the model cannot see. Their text alone is trained. vision_language sees them.",
    "quotes": "spell out a special token, which is kept as text. If a template was applied to them, undo that.",
    **{
        what: f"have {what} that the chat template does not write. Set data.chat_template to one that does."
        for what in ("a tool call", "a list of tools", "a message", "reasoning in the last answer")
    },
}


class Part(NamedTuple):
    rows: ExampleRows
    lengths: np.ndarray
    """Of each example's longest text, before truncation."""
    truncated: int
    dropped: int
    corpus: Corpus
    whole: Rows
    """`rows`, with their images."""


def identify(settings: Examples, context: Context) -> dict[str, str]:
    template = json.dumps(choose_template(settings, context), sort_keys=True)
    found = files.identify(settings, context) | {"data.chat_template": hashlib.sha256(template.encode()).hexdigest()}
    if isinstance(context.config.model, VisionLanguage) and not settings.streaming:
        sources = files.sources_of(settings, context, "data.path")
        found["data.path images"] = digest_of(
            _corpus(settings, context, Reader.of(settings, context), sources, "data.path").album
        )
    return found


def _corpus(settings: Examples, context: Context, reader: Reader, sources: list[Source], key: str) -> Corpus:
    tokenizer, counts = context.tokenizer, collections.Counter[str]()
    special = tokenizer.for_transformers.special_tokens_map
    inputs = [settings.parts_of_row(), getattr(settings, "train_on", None), tokenizer.chat_template, special]
    inputs += [vars(reader.sight.tiling), [source.folder for source in sources]] if reader.sight else []
    items, cache = encoded_examples(settings, sources, reader, context, counts), files.cache_of(settings)
    return cached_corpus(sources, items, inputs, tokenizer, cache, key, context.log, counts, bool(reader.sight))


def _reported(settings: Examples, context: Context, reader: Reader, sources: list[Source], key: str) -> Corpus:
    corpus = _corpus(settings, context, reader, sources, key)
    for name, count in corpus.counts.items():
        if count:
            context.log.warning(f"{key}: {count:,} of the rows {_WARNINGS[name]}")
    return _checked(corpus, context)


def _checked(corpus: Corpus, context: Context) -> Corpus:
    if corpus.largest_id >= context.vocab_size:
        raise DataError(
            f"{corpus.largest_at}: token id {corpus.largest_id} is past the vocabulary of {context.vocab_size}. "
            "Raise model.vocab_size, or for a pretrained model, model.new_tokens."
        )
    return corpus


def _reader(settings: Examples, context: Context) -> Reader:
    files.check_paths(settings, context.training)
    encoder = (reader := Reader.of(settings, context)).encoder
    context.facts |= {"end_of_turn": encoder.end_of_turn, "chat_tokens": encoder.markers()}
    if isinstance(encoder.end_of_turn, str):
        fault = f"The chat template ends a turn with {encoder.end_of_turn!r}, which is no token of this tokenizer"
        context.log.warning(f"{fault}. To stop there, generation will need it as a stop string.")
    return reader


def parts(settings: Examples, context: Context) -> dict[str, Part]:
    """The training part, the evaluation part, or both."""
    reader = _reader(settings, context)
    texts, found = 2 if isinstance(settings, Preference) else 1, dict[str, tuple[Corpus, slice]]()
    if context.training or settings.eval_fraction:
        corpus = _reported(settings, context, reader, files.sources_of(settings, context, "data.path"), "data.path")
        count = (len(corpus.starts) - 1) // texts
        cut = count - held_out(count, settings.eval_fraction, "rows")
        found |= {"train": (corpus, slice(cut))} if context.training else {}
        found |= {"eval": (corpus, slice(cut, count))} if cut < count else {}
    if held := files.evaluation_sources(settings, context):
        found["eval"] = _reported(settings, context, reader, *held), slice(None)
    return {
        name: _part(name, corpus, _spans(corpus, texts)[which], reader, settings, context)
        for name, (corpus, which) in found.items()
    }


def _spans(corpus: Corpus, texts: int) -> np.ndarray:
    return np.stack([corpus.starts[:-1], corpus.starts[1:]], -1).reshape(-1, texts, 2)


def _part(name: str, corpus: Corpus, spans: np.ndarray, reader: Reader, settings: Examples, context: Context) -> Part:
    fitted = reader.fitted(corpus, spans, settings, context)
    if fitted.dropped:
        fault = f"{fitted.dropped:,} of {len(spans):,} {name} rows are dropped: cut to data.seq_len {settings.seq_len}"
        message = f"{fault}, they have nothing to learn from. Raise that, or set data.truncation to keep_end."
        if any(corpus.album):
            message = f"{fault}, they lose their answer or part of an image. Raise that, or lower model.longest_edge."
        if fitted.dropped == len(spans):
            raise DataError(message)
        context.log.warning(message)
    if fitted.truncated:
        context.log.info(f"{fitted.truncated:,} of {len(spans):,} {name} rows are truncated.")
    layout = fitted.spans.tobytes() + repr((corpus.folder.name, settings.seq_len, settings.packing)).encode()
    digest = hashlib.sha256(layout).hexdigest()
    rows = ExampleRows(corpus.tokens, fitted.spans, fitted.heads, settings.seq_len, settings.packing, digest)
    return Part(
        rows, np.diff(spans).max((1, 2)), fitted.truncated, fitted.dropped, corpus, reader.illustrated(rows, corpus)
    )


def _streamed(settings: Examples, context: Context) -> Data:
    reader, totals = _reader(settings, context), collections.Counter[str]()
    unchecked = list(settings.named_columns().values())
    unfit = {"unfit": "are dropped: cut to data.seq_len, they lose their answer or part of an image."}

    def rows_of(buffer: Documents) -> Rows | None:
        counts, rows = collections.Counter[str](), None
        cells = [record[1] for _, record in buffer if isinstance(record[1], dict)] if unchecked else []
        while unchecked and cells:
            if not any(find_column(row, unchecked[-1]) for row in cells):
                context.log.warning(f"data.columns: none of the first rows has {unchecked[-1]!r}. Check its spelling.")
            unchecked.pop()
        if items := list(encoded_examples(settings, buffered_sources(buffer), reader, context, counts)):
            corpus = _checked(in_memory(items, context.tokenizer), context)
            spans = _spans(corpus, 2 if isinstance(settings, Preference) else 1)
            fitted = reader.fitted(corpus, spans, settings, context)
            counts["unfit"] = fitted.dropped
            if len(fitted.spans):
                own = ExampleRows(corpus.tokens, fitted.spans, fitted.heads, settings.seq_len, settings.packing, None)
                rows = reader.illustrated(own, corpus)
        for name, count in counts.items():  # At the first, and then at each power of ten.
            if len(str(10 * (totals[name] + count))) > len(str(10 * totals[name])):
                context.log.warning(f"{totals[name] + count:,} of the rows read so far {(_WARNINGS | unfit)[name]}")
        totals.update(counts)
        return rows

    return streamed_data(settings, context, settings.wanted_columns(), rows_of)


def example_data(settings: Examples, context: Context) -> Data:
    if settings.streaming:
        return _streamed(settings, context)
    found, notes = parts(settings, context), dict[str, int]()
    for name, part in found.items():
        counts = {"examples": len(part.rows.spans), "truncated": part.truncated, "dropped": part.dropped}
        notes |= {f"{name} {label}": count for label, count in counts.items() if count}
    rows = {name: part.whole for name, part in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)
