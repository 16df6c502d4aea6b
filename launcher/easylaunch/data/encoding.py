"""From the rows of chat and preference data to tokens, with the template that suits them."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data import files, templates
from easylaunch.data.cache import Corpus
from easylaunch.data.chat import ChatEncoder
from easylaunch.data.conversations import Conversation, Row, chat, pair
from easylaunch.data.documents import Ids
from easylaunch.data.images.pictures import all_checked
from easylaunch.data.images.rows import Illustrated
from easylaunch.data.images.sight import Sight
from easylaunch.data.packing import ExampleRows
from easylaunch.data.prefixes import shared_length
from easylaunch.data.rows import Rows
from easylaunch.data.settings import Examples, Preference
from easylaunch.data.shards import Position
from easylaunch.data.sources import Source, table_rows
from easylaunch.data.streaming import buffered_sources
from easylaunch.data.truncation import Fitted, fit
from easylaunch.errors import DataError
from easylaunch.models.settings.vision import IMAGE, VisionLanguage
from easylaunch.runs.folder import RunFolder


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
        return files.sources_of(settings, context, key)
    shards = files.shards_of(settings, context, key)
    records = ((shard, one) for shard in shards for _, one in shard.read(settings.wanted_columns(), Position()))
    return buffered_sources(list(itertools.islice((one for one in records if not isinstance(one[1], DataError)), 1)))


class Reader(NamedTuple):
    encoder: ChatEncoder
    sight: Sight | None

    @classmethod
    def of(cls, settings: Examples, context: Context) -> "Reader":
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


def encoded_examples(
    settings: Examples, sources: list[Source], reader: Reader, context: Context, counts: collections.Counter[str]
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
            pictures += [own for _, own in seen]
            counts["unseen"] += bool(conversations[0].images) and not sight
        encoded = iter(encoder.encode([side for sides in rendered for side in sides]))
        albums = iter(all_checked(pictures))
        for sides in rendered:
            where, own = sides[0].where, list(itertools.islice(albums, len(sides)))
            texts = [(ids, trained | everything) for ids, trained in itertools.islice(encoded, len(sides))]
            if not all(trained[1:].any() for _, trained in texts):
                counts["unanswered"] += 1
            elif len(sides) > 1 and sides[0].text == sides[1].text:
                counts["identical"] += 1
            else:
                counts.update({note for side in sides for note in side.notes})
                for (ids, trained), images in zip(_after_one_prompt(texts, where), own, strict=True):
                    end = np.flatnonzero(trained)[-1] + 1  # What follows the last trained token changes nothing.
                    yield (
                        _seen(Ids(where, ids, trained, images), end, sight)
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
    prompt = shared_length(*(ids[:first].tolist() for (ids, _), first in zip(texts, firsts, strict=True)))
    if not prompt:
        raise DataError(f"{where}: the answers share no token of the prompt. Give a longer prompt.")
    for (_, trained), first in zip(texts, firsts, strict=True):
        trained[:prompt], trained[prompt:first] = False, True
    return texts
