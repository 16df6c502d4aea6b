"""Builds the rows of text data from its settings."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data.audit import QUOTED, SPELLED, Audit, AuditLog, check_special_tokens_in_stream
from easylaunch.data.fields import Findings, folded, unused_notice
from easylaunch.data.files.paths import cache_of, check_paths, evaluation_sources, id_files, sources_of
from easylaunch.data.files.sources import Source
from easylaunch.data.ids.corpus import IdCorpus, IdSpan
from easylaunch.data.rows import Data, TokenRows, held_out
from easylaunch.data.settings import Text
from easylaunch.data.streaming.buffers import buffer_corpus
from easylaunch.data.streaming.dataset import RunningCounts, streamed_data
from easylaunch.data.streaming.streams import Documents
from easylaunch.data.text.cache import UNTRAINED, Corpus, cached_corpus
from easylaunch.data.text.documents import Ids, TextChunk, documents, with_whole_tokens
from easylaunch.data.text.tokenizer import any_of
from easylaunch.data.text.vocabulary import check_tokenizer
from easylaunch.errors import ConfigError, DataError

_TOKENS_PER_READ = 1 << 20
_SPELLED = "special tokens are spelled out, and kept as text. data.special_tokens parse reads them as tokens."


class TokenSpan(NamedTuple):
    """The tokens of a corpus from `begin` to `end`, such as its training or evaluation split."""

    corpus: Corpus
    begin: int
    end: int

    @property
    def location(self) -> str:
        return str(self.corpus.folder)

    @property
    def starts(self) -> np.ndarray:
        starts = self.corpus.starts
        inside = starts[np.searchsorted(starts, self.begin, "right") : np.searchsorted(starts, self.end)]
        return np.concatenate([[self.begin], inside, [self.end]])

    def rows(self, seq_len: int, packing: bool) -> TokenRows:
        starts = np.array([self.begin, self.end]) if packing else self.starts
        return TokenRows(self.corpus.tokens, starts, seq_len, packed=packing)

    def target_counts(self) -> Iterator[int]:
        """Counts the trained tokens, chunk by chunk. It reads the file, since mapped pages would add up in memory."""
        for at in range(self.begin + 1, self.end, _TOKENS_PER_READ):
            count = min(_TOKENS_PER_READ, self.end - at)
            tokens = np.fromfile(self.corpus.folder / "tokens.bin", "<u4", count, offset=4 * at)
            yield int(np.count_nonzero(tokens < UNTRAINED))


Span = TokenSpan | IdSpan


def _scanned(settings: Text, sources: Iterable[Source], audit: Audit) -> Iterator[TextChunk | Ids]:
    for source in sources:
        for item in documents(source, settings.column_names, audit.ignored, audit.take):
            if isinstance(item, TextChunk) and (spelled := audit.scan(source.name, item.text, is_row=not source.text)):
                audit.counts[SPELLED] += spelled
            yield item
    audit.check_special_tokens_in_file()


def _scanned_buffer(settings: Text, buffer: Documents, audit: Audit) -> Iterator[TextChunk | Ids]:
    for shard, record in buffer:
        if isinstance(record, Ids):
            yield record
            continue
        is_row = not isinstance(record, TextChunk)
        source = shard.holding([record])
        items = documents(source, settings.column_names, audit.ignored, audit.take) if is_row else [record]
        for item in items:
            if isinstance(item, TextChunk) and audit.scan(shard.name, item.text, is_row):
                audit.counts[SPELLED] += 1
            yield item


def _for_tokenizer(items: Iterable[TextChunk | Ids], settings: Text, context: Context) -> Iterable[TextChunk | Ids]:
    if settings.special_tokens != "parse":
        return items
    return with_whole_tokens(items, any_of(context.tokenizer.special_tokens))


def _whole(settings: Text, context: Context, audit_log: AuditLog, sources: list[Source], key: str) -> Span:
    if files := id_files(sources, settings, context):
        ids = IdCorpus(files)
        return IdSpan(ids, 0, len(ids))
    audit = Audit(settings, context, key)
    columns = list(settings.column_names)
    items = _for_tokenizer(_scanned(settings, sources, audit), settings, context)
    cache = cache_of(settings)
    corpus = cached_corpus(
        sources, items, columns, context.tokenizer, cache, key, context.log, audit.counts, audit.rules
    )
    audit_log.add(corpus.counts, key)
    if spelled := corpus.counts.get(SPELLED):
        context.log.warning(f"{key}: {spelled:,} {_SPELLED}")
    return _checked(corpus, context)


def _checked(corpus: Corpus, context: Context) -> TokenSpan:
    tokenizer, vocab_size = context.tokenizer, context.vocab_size
    if corpus.tokenized:
        check_tokenizer(context)
    # Some pretrained models have no embeddings for a few ids that their tokenizers have.
    if corpus.tokenized and vocab_size < tokenizer.size and not getattr(context.config.model, "pretrained", None):
        raise ConfigError(
            f"model.vocab_size {vocab_size} is smaller than the tokenizer's {tokenizer.size} ids. "
            'Raise it, or set it to "none".'
        )
    if corpus.largest_id >= vocab_size:
        raise DataError(
            f"{corpus.largest_at}: token id {corpus.largest_id} is past the vocabulary of {vocab_size}. "
            "Raise model.vocab_size or model.new_tokens, or set data.tokenizer to the one that made the ids."
        )
    return TokenSpan(corpus, 0, len(corpus.tokens))


def _held_out(whole: Span, sources: list[Source], fraction: float) -> dict[str, Span]:
    """Cuts off the last documents, or for plain text or a single document the last tokens."""
    if isinstance(whole, IdSpan):  # Its documents are not counted, since that would read them all.
        cut = whole.corpus.document_start_near(whole.end - held_out(whole.end, fraction, "tokens"))
    elif (count := len(whole.corpus.starts) - 1) > 1 and not all(source.text for source in sources):
        cut = int(whole.corpus.starts[count - held_out(count, fraction, "rows")])
    else:
        cut = None
    if cut is not None:
        return {"train": whole._replace(end=cut), "eval": whole._replace(begin=cut)}
    cut = whole.end - held_out(whole.end, fraction, "tokens")
    # The token before the cut is the first input, so that the one after it is evaluated.
    return {"train": whole._replace(end=cut), "eval": whole._replace(begin=cut - 1)}


def splits(settings: Text, context: Context) -> dict[str, Span]:
    """The "train" split, the "eval" split, or both."""
    check_paths(settings, context.training)
    found: dict[str, Span] = {}
    audit_log = AuditLog(settings, context)
    if context.training or settings.eval_fraction:
        sources = sources_of(settings, context, "data.path")
        whole = _whole(settings, context, audit_log, sources, "data.path")
        found = _held_out(whole, sources, settings.eval_fraction) if settings.eval_fraction else {"train": whole}
    if held := evaluation_sources(settings, context):
        found["eval"] = _whole(settings, context, audit_log, *held)
    for name, split in found.items():
        if not any(split.target_counts()):
            raise DataError(f"The {name} data has no token to predict. It needs a document of two or more tokens.")
    return found


def _streamed(settings: Text, context: Context) -> Data:
    columns = settings.column_names or ("input_ids", "text")
    audit_log = AuditLog(settings, context)
    check_special_tokens_in_stream(settings, context, columns, partial(_scanned_buffer, settings))
    totals = RunningCounts(context.log, {SPELLED: QUOTED})

    def rows_of(buffer: Documents) -> TokenRows | None:
        audit = Audit(settings, context)
        items = _for_tokenizer(_scanned_buffer(settings, buffer, audit), settings, context)
        corpus = buffer_corpus(items, context.tokenizer)
        audit_log.add(audit.counts, "data")
        totals.add({SPELLED: audit.counts[SPELLED]})
        return _checked(corpus, context).rows(settings.seq_len, settings.packing) if corpus else None

    return streamed_data(settings, context, columns, rows_of)


def text_data(settings: Text, context: Context) -> Data:
    if settings.streaming:
        return _streamed(settings, context)
    found = splits(settings, context)
    rows = {name: split.rows(settings.seq_len, settings.packing) for name, split in found.items()}
    notes = {f"{name} tokens": split.end - split.begin for name, split in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)


def training_texts(settings: Text, context: Context) -> Iterator[str]:
    """The text of data.path, in chunks. Missing files raise at once, not when the first chunk is requested."""
    check_paths(settings, training=True)
    if settings.streaming:
        raise ConfigError(
            "A tokenizer is trained on all of data.path. Give a few of the files, without data.streaming."
        )
    sources = sources_of(settings, context, "data.path")
    if sources and sources[0].id_file:
        raise DataError(f"{sources[0].name} holds token ids. A tokenizer is trained on text.")

    columns = settings.column_names or ["text"]
    ignored = set(map(folded, settings.ignore_fields))
    unused: set[str] = set()

    def on_row(findings: Findings, where: str) -> None:
        unused.update(findings.unused)

    def texts() -> Iterator[str]:
        with context.log.task("Reading", sum(source.size for source in sources)) as advance:
            for item in (item for source in sources for item in documents(source, columns, ignored, on_row)):
                if not isinstance(item, TextChunk):
                    raise DataError(f"{item.where}: the row holds token ids. Set data.columns to a column of text.")
                advance(len(item.text))
                yield item.text
        if unused:
            context.log.info(unused_notice("data.path", unused))

    return texts()
