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
from easylaunch.data.documents import Ids
from easylaunch.data.images.album import digest_of
from easylaunch.data.images.pictures import all_checked
from easylaunch.data.images.rows import Illustrated
from easylaunch.data.images.sight import Sight
from easylaunch.data.packing import ExampleRows
from easylaunch.data.readers import find_column
from easylaunch.data.rows import Data, Rows, held_out
from easylaunch.data.settings import Examples, Preference
from easylaunch.data.shards import Position
from easylaunch.data.sources import Source, table_rows
from easylaunch.data.streaming import buffered_sources, streamed_data
from easylaunch.data.streams import Documents
from easylaunch.data.truncation import Fitted, fit
from easylaunch.errors import DataError
from easylaunch.models.settings.vision import IMAGE, VisionLanguage
from easylaunch.runs.folder import RunFolder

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


def _conversations(settings: Examples, sources: list[Source]) -> Iterator[tuple[str, list[Conversation], str]]:
    """Each row's place, its one or two conversations, and the folder of its images."""
    columns, read = settings.parts_of_row(), pair if isinstance(settings, Preference) else chat
    for source, where, cells in table_rows(sources, settings):
        try:
            yield where, read(Row(cells, columns, source.is_table)), source.folder
        except ValueError as error:
            advice = "" if ". " in str(error) else " Mend or remove the row."
            raise DataError(f"{where}: {error}.{advice}") from None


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
    forms = (found[0].form for _, found, _ in _conversations(settings, _first_sources(settings, context)))
    return next(forms, "messages") == "messages"


def _first_sources(settings: Examples, context: Context) -> list[Source]:
    key = "data.eval_path" if settings.path is None else "data.path"
    if not settings.streaming:
        return files.sources_of(settings, key)
    shards = files.shards_of(settings, context, key)
    records = ((shard, one) for shard in shards for _, one in shard.read(settings.wanted_columns(), Position()))
    return buffered_sources(list(itertools.islice((one for one in records if not isinstance(one[1], DataError)), 1)))


def identify(settings: Examples, context: Context) -> dict[str, str]:
    template = json.dumps(choose_template(settings, context), sort_keys=True)
    found = files.identify(settings, context) | {"data.chat_template": hashlib.sha256(template.encode()).hexdigest()}
    if isinstance(context.config.model, VisionLanguage) and not settings.streaming:
        sources = files.sources_of(settings, "data.path")
        found["data.path images"] = digest_of(
            _corpus(settings, context, _Reader.of(settings, context), sources, "data.path").album
        )
    return found


class _Reader(NamedTuple):
    encoder: ChatEncoder
    sight: Sight | None

    @classmethod
    def of(cls, settings: Examples, context: Context) -> "_Reader":
        model, template = context.config.model, choose_template(settings, context)
        if not isinstance(model, VisionLanguage):
            return cls(ChatEncoder(context.tokenizer, template), None)
        model.image_token(context)
        encoder = ChatEncoder(context.tokenizer, template, IMAGE)
        return cls(encoder, Sight(model, encoder))

    def illustrated(self, rows: ExampleRows, corpus: Corpus) -> Rows:
        return Illustrated(rows, corpus, self.sight.tiling) if self.sight else rows

    def fitted(self, corpus: Corpus, spans: np.ndarray, settings: Examples, context: Context) -> Fitted:
        return fit(corpus.tokens, spans, settings, context.tokenizer.bos_id, self.sight.token if self.sight else None)


def _items(
    settings: Examples, sources: list[Source], reader: _Reader, context: Context, counts: collections.Counter[str]
) -> Iterator[Ids]:
    everything, (encoder, sight) = getattr(settings, "train_on", None) == "all", reader
    raw = functools.cache(lambda: ChatEncoder(context.tokenizer, templates.built_in("raw", context.tokenizer)))
    examples = _conversations(settings, sources)
    while batch := list(itertools.islice(examples, 256)):
        answered = [one for one in batch if all(side.trained or (everything and side.messages) for side in one[1])]
        counts["unanswered"] += len(batch) - len(answered)
        rendered, pictures = [], []
        for where, conversations, folder in answered:
            seen = [
                Sight.found(x.messages, x.images, where, folder) if sight else (x.messages, []) for x in conversations
            ]
            placed = [one._replace(messages=turns) for one, (turns, _) in zip(conversations, seen, strict=True)]
            rendered.append(
                [(raw() if x.form == "joined" and not x.images else encoder).render(x, where) for x in placed]
            )
            pictures.append(seen[0][1])
            counts["unseen"] += bool(conversations[0].images) and not sight
        encoded = iter(encoder.encode([side for sides in rendered for side in sides]))
        for sides, own in zip(rendered, all_checked(pictures), strict=True):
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
                    yield (
                        _seen(Ids(where, ids, trained, own), end, sight)
                        if sight
                        else Ids(where, ids[:end], trained[:end])
                    )


def _seen(whole: Ids, end: int, sight: Sight) -> Ids:
    """Up to `end`, with the tokens of its images, which are never trained."""
    sight.check(whole.ids, whole.pictures, whole.where)
    is_image = whole.ids[:end] == sight.token
    pictures = whole.pictures[: is_image.sum()]
    ids, origins = sight.expanded(whole.ids[:end], pictures)
    return Ids(whole.where, ids, (whole.trained[:end] & ~is_image)[origins], pictures)


def _after_one_prompt(texts: list[tuple[np.ndarray, np.ndarray]], where: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """A prompt's last token may fuse with one answer and not with the other. Then both are scored from there."""
    firsts = [int(np.argmax(trained[1:])) + 1 for _, trained in texts]
    prompt = len(os.path.commonprefix([ids[:first].tolist() for (ids, _), first in zip(texts, firsts, strict=True)]))
    if not prompt:
        raise DataError(f"{where}: the answers share no token of the prompt. Give a longer prompt.")
    for (_, trained), first in zip(texts, firsts, strict=True):
        trained[:prompt], trained[prompt:first] = False, True
    return texts


def _corpus(settings: Examples, context: Context, reader: _Reader, sources: list[Source], key: str) -> Corpus:
    tokenizer, counts = context.tokenizer, collections.Counter[str]()
    special = tokenizer.for_transformers.special_tokens_map
    inputs = [settings.parts_of_row(), getattr(settings, "train_on", None), tokenizer.chat_template, special]
    inputs += [vars(reader.sight.tiling), [source.folder for source in sources]] if reader.sight else []
    items, cache = _items(settings, sources, reader, context, counts), files.cache_of(settings)
    return cached_corpus(sources, items, inputs, tokenizer, cache, key, context.log, counts, bool(reader.sight))


def _reported(settings: Examples, context: Context, reader: _Reader, sources: list[Source], key: str) -> Corpus:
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


def _reader(settings: Examples, context: Context) -> _Reader:
    files.check_paths(settings, context.training)
    encoder = (reader := _Reader.of(settings, context)).encoder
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
        corpus = _reported(settings, context, reader, files.sources_of(settings, "data.path"), "data.path")
        count = (len(corpus.starts) - 1) // texts
        cut = count - held_out(count, settings.eval_fraction, "rows")
        found |= {"train": (corpus, slice(cut))} if context.training else {}
        found |= {"eval": (corpus, slice(cut, count))} if cut < count else {}
    if held := files.evaluation_sources(settings):
        found["eval"] = _reported(settings, context, reader, *held), slice(None)
    return {
        name: _part(name, corpus, _spans(corpus, texts)[which], reader, settings, context)
        for name, (corpus, which) in found.items()
    }


def _spans(corpus: Corpus, texts: int) -> np.ndarray:
    return np.stack([corpus.starts[:-1], corpus.starts[1:]], -1).reshape(-1, texts, 2)


def _part(name: str, corpus: Corpus, spans: np.ndarray, reader: _Reader, settings: Examples, context: Context) -> Part:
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
        if items := list(_items(settings, buffered_sources(buffer), reader, context, counts)):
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
