"""Builds the rows of chat and preference data from their settings."""

import collections
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data import files, templates
from easylaunch.data.cache import Corpus, cached_corpus
from easylaunch.data.chat import ChatEncoder
from easylaunch.data.conversations import Conversation, Row, chat, pair
from easylaunch.data.documents import Ids
from easylaunch.data.packing import ExampleRows
from easylaunch.data.readers import find_column
from easylaunch.data.rows import Data, held_out
from easylaunch.data.settings import Examples, Preference
from easylaunch.data.sources import Source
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


def _conversations(settings: Examples, sources: list[Source]) -> Iterator[tuple[str, list[Conversation]]]:
    columns, read = settings.parts_of_row(), pair if isinstance(settings, Preference) else chat
    wanted = [name for names in columns.values() for name in names]
    unseen = set(settings.named_columns().values())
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


def choose_template(settings: Examples, context: Context) -> Any:
    """It becomes the tokenizer's own, so the run saves it, and an export or a later run finds it there."""
    tokenizer, name, saved = context.tokenizer, settings.chat_template, context.saved_tokenizer
    was = RunFolder(saved.parent).saved_config().get("data", {}).get("chat_template") if saved else None
    if name and (name != was or os.path.isfile(name)):
        tokenizer.chat_template = templates.named_template(name, tokenizer)
    elif not tokenizer.chat_template:
        sources = files.sources_of(settings, "data.eval_path" if settings.path is None else "data.path")
        forms = (found[0].form for _, found in _conversations(settings, sources))
        name = "plain" if next(forms, "messages") == "messages" else "raw"
        context.log.info(f"The tokenizer has no chat template, so {name} is used. data.chat_template sets another.")
        tokenizer.chat_template = templates.built_in(name, tokenizer)
    return tokenizer.chat_template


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
    if corpus.largest_id >= context.vocab_size:
        raise DataError(
            f"{corpus.largest_at}: token id {corpus.largest_id} is past the vocabulary of {context.vocab_size}. "
            "Raise model.vocab_size, or for a pretrained model, model.new_tokens."
        )
    return corpus


def parts(settings: Examples, context: Context) -> dict[str, Part]:
    """The training part, the evaluation part, or both."""
    files.check_paths(settings, context.training)
    encoder = ChatEncoder(context.tokenizer, choose_template(settings, context))
    context.facts |= {"end_of_turn": encoder.end_of_turn, "chat_tokens": encoder.markers()}
    if isinstance(encoder.end_of_turn, str):
        fault = f"The chat template ends a turn with {encoder.end_of_turn!r}, which is no token of this tokenizer"
        context.log.warning(f"{fault}. To stop there, generation will need it as a stop string.")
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


def _part(name: str, corpus: Corpus, which: slice, texts: int, settings: Examples, context: Context) -> Part:
    spans = np.stack([corpus.starts[:-1], corpus.starts[1:]], -1).reshape(-1, texts, 2)[which]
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


def example_data(settings: Examples, context: Context) -> Data:
    found, notes = parts(settings, context), dict[str, int]()
    for name, part in found.items():
        counts = {"examples": len(part.rows.spans), "truncated": part.truncated, "dropped": part.dropped}
        notes |= {f"{name} {label}": count for label, count in counts.items() if count}
    rows = {name: part.rows for name, part in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)
