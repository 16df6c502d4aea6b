"""Builds the rows of chat and preference data from their settings."""

import collections
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data import files, templates
from easylaunch.data.cache import Corpus, cached_corpus, in_memory
from easylaunch.data.chat import ChatEncoder
from easylaunch.data.conversations import Conversation, Row, chat, pair
from easylaunch.data.documents import Ids, Piece
from easylaunch.data.packing import ExampleRows
from easylaunch.data.readers import find_column
from easylaunch.data.rows import Data, held_out
from easylaunch.data.settings import Examples, Preference
from easylaunch.data.shards import Position
from easylaunch.data.sources import Source
from easylaunch.data.streaming import streamed_data
from easylaunch.data.streams import Documents
from easylaunch.data.truncation import fit
from easylaunch.errors import DataError
from easylaunch.runs.folder import RunFolder

_WARNINGS = {
    "unanswered": "have no assistant turn to train, and are dropped.",
    "identical": "have the same chosen and rejected answer, and are dropped.",
    "empty": "have an empty answer, which teaches the model to say nothing.",
    "joined": "have no prompt column, so their common start is the prompt, with no template. data.columns names one.",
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


def _wanted(settings: Examples) -> list[str]:
    return [name for names in settings.parts_of_row().values() for name in names]


def _of_buffer(buffer: Documents) -> list[Source]:
    """A piece of plain text has a size and no rows."""
    return [Source(shard.name, "", 1) if isinstance(one, Piece) else shard.holding([one]) for shard, one in buffer]


def _conversations(settings: Examples, sources: list[Source]) -> Iterator[tuple[str, list[Conversation]]]:
    columns, read = settings.parts_of_row(), pair if isinstance(settings, Preference) else chat
    # One buffer of a stream may well lack a column that only some rows have.
    wanted, unseen = _wanted(settings), set(() if settings.streaming else settings.named_columns().values())
    for source in sources:
        if source.rows is None and source.size:
            raise DataError(f"{source.name} is plain text, not rows. Name it .jsonl or .csv, or use data.type text.")
        for where, cells in source.rows(wanted) if source.rows else ():
            try:
                row = Row(cells, columns, source.is_table)
                unseen = {name for name in unseen if not find_column(row.cells, name)}
                yield where, read(row)
            except ValueError as error:
                advice = "" if ". " in str(error) else " Mend or remove the row."
                raise DataError(f"{where}: {error}.{advice}") from None
    if unseen and sources:
        raise DataError(f"data.columns: no row of {sources[0].name} has a column {min(unseen)!r}. Check its spelling.")


def choose_template(settings: Examples, context: Context, needs_turns: Callable[[], bool] | None = None) -> Any:
    """It becomes the tokenizer's own, so the run saves it, and an export or a later run finds it there."""
    tokenizer, name, saved = context.tokenizer, settings.chat_template, context.saved_tokenizer
    was = RunFolder(saved.parent).saved_config().get("data", {}).get("chat_template") if saved else None
    if name and (name != was or os.path.isfile(name)):
        tokenizer.chat_template = templates.named_template(name, tokenizer)
    elif not tokenizer.chat_template:
        name = "plain" if (needs_turns() if needs_turns else has_turns(settings, context)) else "raw"
        context.log.info(f"The tokenizer has no chat template, so {name} is used. data.chat_template sets another.")
        tokenizer.chat_template = templates.built_in(name, tokenizer)
    return tokenizer.chat_template


def has_turns(settings: Examples, context: Context) -> bool:
    forms = (found[0].form for _, found in _conversations(settings, _first_sources(settings, context)))
    return next(forms, "messages") == "messages"


def _first_sources(settings: Examples, context: Context) -> list[Source]:
    key = "data.eval_path" if settings.path is None else "data.path"
    if not settings.streaming:
        return files.sources_of(settings, key)
    shards = files.shards_of(settings, context, key)
    records = ((shard, one) for shard in shards for _, one in shard.read(_wanted(settings), Position()))
    return _of_buffer(list(itertools.islice((one for one in records if not isinstance(one[1], DataError)), 1)))


def identify(settings: Examples, context: Context) -> dict[str, str]:
    template = json.dumps(choose_template(settings, context), sort_keys=True)
    return files.identify(settings, context) | {"data.chat_template": hashlib.sha256(template.encode()).hexdigest()}


def _items(
    settings: Examples, sources: list[Source], encoder: ChatEncoder, context: Context, counts: collections.Counter[str]
) -> Iterator[Ids]:
    everything = getattr(settings, "train_on", None) == "all"
    raw = functools.cache(lambda: ChatEncoder(context.tokenizer, templates.built_in("raw", context.tokenizer)))
    examples = _conversations(settings, sources)
    while batch := list(itertools.islice(examples, 256)):
        answered = [one for one in batch if all(side.trained or (everything and side.messages) for side in one[1])]
        counts["unanswered"] += len(batch) - len(answered)
        rendered = [
            [(raw() if side.form == "joined" else encoder).render(side, where) for side in sides]
            for where, sides in answered
        ]
        encoded = iter(encoder.encode([side for sides in rendered for side in sides]))
        for sides in rendered:
            where = sides[0].where
            texts = [(ids, trained | everything) for ids, trained in itertools.islice(encoded, len(sides))]
            if not all(trained[1:].any() for _, trained in texts):
                counts["unanswered"] += 1
            elif len(sides) > 1 and sides[0].text == sides[1].text:
                counts["identical"] += 1
            else:
                counts.update({note for side in sides for note in side.notes})
                for ids, trained in _after_one_prompt(texts, where):
                    end = np.flatnonzero(trained)[-1] + 1  # What follows the last trained token changes nothing.
                    yield Ids(where, ids[:end], trained[:end])


def _after_one_prompt(texts: list[tuple[np.ndarray, np.ndarray]], where: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """A prompt's last token may fuse with one answer and not with the other. Then both are scored from there."""
    firsts = [int(np.argmax(trained[1:])) + 1 for _, trained in texts]
    prompt = len(os.path.commonprefix([ids[:first].tolist() for (ids, _), first in zip(texts, firsts, strict=True)]))
    if not prompt:
        raise DataError(f"{where}: the answers share no token of the prompt. Give a longer prompt.")
    for (_, trained), first in zip(texts, firsts, strict=True):
        trained[:prompt], trained[prompt:first] = False, True
    return texts


def _corpus(settings: Examples, context: Context, encoder: ChatEncoder, sources: list[Source], key: str) -> Corpus:
    tokenizer, counts = context.tokenizer, collections.Counter[str]()
    special = tokenizer.for_transformers.special_tokens_map
    inputs = [settings.parts_of_row(), getattr(settings, "train_on", None), tokenizer.chat_template, special]
    items = _items(settings, sources, encoder, context, counts)
    corpus = cached_corpus(sources, items, inputs, tokenizer, files.cache_of(settings), key, context.log, counts)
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


def _encoder(settings: Examples, context: Context) -> ChatEncoder:
    files.check_paths(settings, context.training)
    encoder = ChatEncoder(context.tokenizer, choose_template(settings, context))
    context.facts |= {"end_of_turn": encoder.end_of_turn, "chat_tokens": encoder.markers()}
    if isinstance(encoder.end_of_turn, str):
        fault = f"The chat template ends a turn with {encoder.end_of_turn!r}, which is no token of this tokenizer"
        context.log.warning(f"{fault}. To stop there, generation will need it as a stop string.")
    return encoder


def parts(settings: Examples, context: Context) -> dict[str, Part]:
    """The training part, the evaluation part, or both."""
    encoder = _encoder(settings, context)
    texts, found = 2 if isinstance(settings, Preference) else 1, dict[str, tuple[Corpus, slice]]()
    if context.training or settings.eval_fraction:
        corpus = _corpus(settings, context, encoder, files.sources_of(settings, "data.path"), "data.path")
        count = (len(corpus.starts) - 1) // texts
        cut = count - held_out(count, settings.eval_fraction, "rows")
        found |= {"train": (corpus, slice(cut))} if context.training else {}
        found |= {"eval": (corpus, slice(cut, count))} if cut < count else {}
    if held := files.evaluation_sources(settings):
        found["eval"] = _corpus(settings, context, encoder, *held), slice(None)
    return {name: _part(name, corpus, which, texts, settings, context) for name, (corpus, which) in found.items()}


def _spans(corpus: Corpus, texts: int) -> np.ndarray:
    return np.stack([corpus.starts[:-1], corpus.starts[1:]], -1).reshape(-1, texts, 2)


def _part(name: str, corpus: Corpus, which: slice, texts: int, settings: Examples, context: Context) -> Part:
    spans = _spans(corpus, texts)[which]
    fitted = fit(corpus.tokens, spans, settings, context.tokenizer.bos_id)
    if fitted.dropped:
        fault = f"{fitted.dropped:,} of {len(spans):,} {name} rows are dropped: cut to data.seq_len {settings.seq_len}"
        message = f"{fault}, they have nothing to learn from. Raise that, or set data.truncation to keep_end."
        if fitted.dropped == len(spans):
            raise DataError(message)
        context.log.warning(message)
    if fitted.truncated:
        context.log.info(f"{fitted.truncated:,} of {len(spans):,} {name} rows are truncated.")
    layout = fitted.spans.tobytes() + repr((corpus.folder.name, settings.seq_len, settings.packing)).encode()
    digest = hashlib.sha256(layout).hexdigest()
    rows = ExampleRows(corpus.tokens, fitted.spans, fitted.heads, settings.seq_len, settings.packing, digest)
    return Part(rows, np.diff(spans).max((1, 2)), fitted.truncated, fitted.dropped, corpus)


def _streamed(settings: Examples, context: Context) -> Data:
    encoder, totals = _encoder(settings, context), collections.Counter[str]()
    unchecked = list(settings.named_columns().values())
    unfit = {"unfit": "are dropped: cut to data.seq_len, they have nothing to learn from."}

    def rows_of(buffer: Documents) -> ExampleRows | None:
        counts, rows = collections.Counter[str](), None
        cells = [record[1] for _, record in buffer if isinstance(record[1], dict)] if unchecked else []
        while unchecked and cells:
            if not any(find_column(row, unchecked[-1]) for row in cells):
                context.log.warning(f"data.columns: none of the first rows has {unchecked[-1]!r}. Check its spelling.")
            unchecked.pop()
        if items := list(_items(settings, _of_buffer(buffer), encoder, context, counts)):
            corpus = _checked(in_memory(items, context.tokenizer), context)
            spans = _spans(corpus, 2 if isinstance(settings, Preference) else 1)
            fitted = fit(corpus.tokens, spans, settings, context.tokenizer.bos_id)
            counts["unfit"] = fitted.dropped
            if len(fitted.spans):
                rows = ExampleRows(corpus.tokens, fitted.spans, fitted.heads, settings.seq_len, settings.packing, None)
        for name, count in counts.items():  # At the first, and then at each power of ten.
            if len(str(10 * (totals[name] + count))) > len(str(10 * totals[name])):
                context.log.warning(f"{totals[name] + count:,} of the rows read so far {(_WARNINGS | unfit)[name]}")
        totals.update(counts)
        return rows

    return streamed_data(settings, context, _wanted(settings), rows_of)


def example_data(settings: Examples, context: Context) -> Data:
    if settings.streaming:
        return _streamed(settings, context)
    found, notes = parts(settings, context), dict[str, int]()
    for name, part in found.items():
        counts = {"examples": len(part.rows.spans), "truncated": part.truncated, "dropped": part.dropped}
        notes |= {f"{name} {label}": count for label, count in counts.items() if count}
    rows = {name: part.rows for name, part in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)
