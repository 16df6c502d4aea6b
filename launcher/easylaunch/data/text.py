"""Builds the rows of text data from its settings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data.cache import UNTRAINED, Corpus, cached_corpus, in_memory
from easylaunch.data.documents import Ids, Piece, documents
from easylaunch.data.files import cache_of, check_paths, evaluation_sources, sources_of
from easylaunch.data.rows import Data, TokenRows, held_out
from easylaunch.data.settings import Text
from easylaunch.data.sources import Source
from easylaunch.data.streaming import streamed_data
from easylaunch.data.streams import Documents
from easylaunch.errors import ConfigError, DataError

_STRETCH = 1 << 20


class Part(NamedTuple):
    """The documents of a corpus that lie between two of its tokens."""

    corpus: Corpus
    begin: int
    end: int

    @property
    def starts(self) -> np.ndarray:
        starts = self.corpus.starts
        inside = starts[np.searchsorted(starts, self.begin, "right") : np.searchsorted(starts, self.end)]
        return np.concatenate([[self.begin], inside, [self.end]])

    def rows(self, seq_len: int, packing: bool) -> TokenRows:
        starts = np.array([self.begin, self.end]) if packing else self.starts
        return TokenRows(self.corpus.tokens, starts, seq_len, packed=packing)

    def target_counts(self) -> Iterator[int]:
        """The trained tokens in each stretch. Read from the file, since mapped pages would add up in memory."""
        for at in range(self.begin + 1, self.end, _STRETCH):
            words = np.fromfile(self.corpus.folder / "tokens.bin", "<u4", min(_STRETCH, self.end - at), offset=4 * at)
            yield int(np.count_nonzero(words < UNTRAINED))


def _whole(settings: Text, context: Context, sources: list[Source], key: str) -> Part:
    columns = list(settings.column_names)
    items = (item for source in sources for item in documents(source, columns))
    return _checked(
        cached_corpus(sources, items, columns, context.tokenizer, cache_of(settings), key, context.log), context
    )


def _checked(corpus: Corpus, context: Context) -> Part:
    tokenizer, vocab_size = context.tokenizer, context.vocab_size
    # Some pretrained models have no rows for a few ids that their tokenizers have.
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
    return Part(corpus, 0, len(corpus.tokens))


def parts(settings: Text, context: Context) -> dict[str, Part]:
    """The training part, the evaluation part, or both."""
    check_paths(settings, context.training)
    found = {}
    if context.training or settings.eval_fraction:
        sources = sources_of(settings, context, "data.path")
        corpus, _, end = found["train"] = _whole(settings, context, sources, "data.path")
        count = len(corpus.starts) - 1
        if settings.eval_fraction and (count == 1 or all(source.text for source in sources)):
            cut = end - held_out(end, settings.eval_fraction, "tokens")
            # The token before the cut is the first input, so that the one after it is evaluated.
            found = {"train": Part(corpus, 0, cut), "eval": Part(corpus, cut - 1, end)}
        elif settings.eval_fraction:
            cut = int(corpus.starts[count - held_out(count, settings.eval_fraction, "rows")])
            found = {"train": Part(corpus, 0, cut), "eval": Part(corpus, cut, end)}
    if held := evaluation_sources(settings, context):
        found["eval"] = _whole(settings, context, *held)
    for name, part in found.items():
        if not any(part.target_counts()):
            raise DataError(f"The {name} data has no token to predict. It needs a document of two or more tokens.")
    return found


def _buffered(settings: Text, context: Context, buffer: Documents) -> TokenRows | None:
    items: list[Piece | Ids] = []
    for shard, record in buffer:
        items += [record] if isinstance(record, Piece) else documents(shard.holding([record]), settings.column_names)
    if not items:
        return None
    return _checked(in_memory(items, context.tokenizer), context).rows(settings.seq_len, settings.packing)


def text_data(settings: Text, context: Context) -> Data:
    if settings.streaming:
        columns = settings.column_names or ("input_ids", "text")
        return streamed_data(settings, context, columns, lambda buffer: _buffered(settings, context, buffer))
    found = parts(settings, context)
    rows = {name: part.rows(settings.seq_len, settings.packing) for name, part in found.items()}
    notes = {f"{name} tokens": part.end - part.begin for name, part in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)


def training_texts(settings: Text, context: Context) -> Iterator[str]:
    """The text of data.path, in pieces. Missing files show at once, and not when the first piece is asked for."""
    check_paths(settings, training=True)
    if settings.streaming:
        raise ConfigError(
            "A tokenizer is trained on all of data.path. Give a few of the files, without data.streaming."
        )
    sources = sources_of(settings, context, "data.path")

    def texts() -> Iterator[str]:
        with context.log.task("Reading", sum(source.size for source in sources)) as advance:
            for item in (item for source in sources for item in documents(source, settings.column_names or ["text"])):
                if not isinstance(item, Piece):
                    raise DataError(f"{item.where}: the row holds token ids. Set data.columns to a column of text.")
                advance(len(item.text))
                yield item.text

    return texts()
