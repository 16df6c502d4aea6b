"""Reads the examples of chats, pairs, prompts and labelled rows, chooses their chat template, and tokenizes them."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from easylaunch.context import Context
from easylaunch.data.audit import Audit
from easylaunch.data.chat import templates
from easylaunch.data.chat.conversations import Conversation, Row, chat, last_answer, pair, prompt_to_answer, whole_text
from easylaunch.data.chat.encoder import ChatEncoder, Rendered
from easylaunch.data.chat.labels import label_of, verdict_of
from easylaunch.data.chat.lengths import KeptExamples, truncate
from easylaunch.data.chat.loss_mask import align_pair_masks
from easylaunch.data.chat.messages import shared_length
from easylaunch.data.chat.packing import ExampleRows
from easylaunch.data.chat.prompts import prompt_record
from easylaunch.data.chat.row_flags import is_wanted
from easylaunch.data.fields import TEMPLATE_KWARGS, Findings
from easylaunch.data.files import paths
from easylaunch.data.files.sources import Source, table_rows
from easylaunch.data.images.image_tokens import ImageTokens
from easylaunch.data.images.pictures import all_checked
from easylaunch.data.images.rows import ImageExampleRows
from easylaunch.data.rows import Rows
from easylaunch.data.settings import Chat, Examples, Labelled, Preference, Prompts, Unpaired
from easylaunch.data.streaming.dataset import buffered_sources
from easylaunch.data.streaming.shards import Position
from easylaunch.data.text.cache import Corpus
from easylaunch.data.text.documents import Ids
from easylaunch.errors import ConfigError, DataError
from easylaunch.models.families import why_no_images
from easylaunch.models.settings.score_head import pad_id, without_padding
from easylaunch.models.settings.vision import IMAGE, VisionLanguage
from easylaunch.runs.folder import RunFolder

ROWS, KWARG = "rows", "kwarg:"
"""Keys in `Audit.counts`: the number of rows rendered, and the prefix for each template variable with its value."""


class Example(NamedTuple):
    where: str
    sides: list[Conversation]
    """One conversation, or the two of a pair."""
    folder: str
    """The folder that image paths are relative to."""
    findings: Findings
    is_wanted: bool
    image_column: str
    record: bytes | None
    """Its label, or for a prompt its whole row."""


def _read_row(row: Row, settings: Examples, where: str) -> tuple[list[Conversation], bytes | None]:
    if isinstance(settings, Preference):
        return pair(row), None
    if isinstance(settings, Unpaired):
        return [last_answer(row)], verdict_of(row)
    if isinstance(settings, Labelled):
        return [whole_text(row)], label_of(row)
    if isinstance(settings, Prompts):
        conversation = prompt_to_answer(row)
        return [conversation], prompt_record(row, conversation, where)
    return chat(row), None


def read_examples(settings: Examples, sources: list[Source], audit: Audit) -> Iterator[Example]:
    columns = settings.parts_of_row()
    is_pair = isinstance(settings, Preference)
    for source, where, cells in table_rows(sources, settings):
        findings = Findings(audit.ignored)
        try:
            row = Row(cells, columns, source.is_table, findings)
            wanted = isinstance(settings, Prompts) or is_wanted(row, is_pair)
            sides, record = _read_row(row, settings, where)
        except ValueError as error:
            advice = "" if ". " in str(error) else " Mend or remove the row."
            raise DataError(f"{where}: {next(iter(findings.refusals), f'{error}.{advice}')}") from None
        row.note_unused()
        turns = [*sides[0].messages, *(side.messages[-1] for side in sides[1:])]
        audit.scan(source.name, "\n".join(turn["content"] for turn in turns).replace(IMAGE, ""))
        yield Example(where, sides, source.folder, findings, wanted, " ".join(row.names("images")), record)


def choose_template(settings: Examples, context: Context, needs_turns: Callable[[], bool] | None = None) -> Any:
    """Chooses the chat template and sets it on the tokenizer, so the run saves it for exports and later runs."""
    tokenizer, name, saved = context.tokenizer, settings.chat_template, context.inherited.tokenizer_path
    saved_name = RunFolder(saved.parent).saved_config().get("data", {}).get("chat_template") if saved else None
    if name and (name != saved_name or os.path.isfile(name)):
        tokenizer.chat_template = templates.named_template(name, tokenizer)
    elif not tokenizer.chat_template:
        name = "plain" if (needs_turns() if needs_turns else has_turns(settings, context)) else "raw"
        context.log.info(f"The tokenizer has no chat template, so {name} is used. data.chat_template sets another.")
        tokenizer.chat_template = templates.built_in(name, tokenizer)
    return tokenizer.chat_template


def has_turns(settings: Examples, context: Context) -> bool:
    examples = read_examples(settings, _first_sources(settings, context), Audit(settings, context))
    return next((one.sides[0].form for one in examples), "messages") == "messages"


def _first_sources(settings: Examples, context: Context) -> list[Source]:
    key = "data.eval_path" if settings.path is None else "data.path"
    if not settings.streaming:
        return paths.sources_of(settings, context, key)
    shards = paths.shards_of(settings, context, key)
    records = ((shard, one) for shard in shards for _, one in shard.read(settings.wanted_columns(), Position()))
    return buffered_sources(list(itertools.islice((one for one in records if not isinstance(one[1], DataError)), 1)))


class Encoders(NamedTuple):
    """What turns an example's text and images into tokens."""

    chat: ChatEncoder
    image_tokens: ImageTokens | None
    raw: Callable[[], ChatEncoder]
    """Gives an encoder with the raw template, for a pair of whole texts that have no separate prompt."""
    why_no_images: str = ""
    is_scored: bool = False
    """Whether a score head reads the texts whole."""
    pad_id: int | None = None

    @classmethod
    def of(cls, settings: Examples, context: Context) -> "Encoders":
        model = context.config.model
        template = choose_template(settings, context)
        tokenizer = context.tokenizer
        parse = settings.special_tokens == "parse"
        raw = functools.cache(lambda: ChatEncoder(tokenizer, templates.built_in("raw", tokenizer), parse=parse))
        scores_pairs = isinstance(settings, Preference) and getattr(context.config.objective, "scores_texts", False)
        is_scored = scores_pairs or isinstance(settings, Labelled)
        padding = pad_id(context) if is_scored else None
        if isinstance(settings, Prompts):
            why = ": in training, replies are generated for text alone"
            return cls(ChatEncoder(tokenizer, template, parse=parse), None, raw, why)
        if not isinstance(model, VisionLanguage):
            return cls(
                ChatEncoder(tokenizer, template, parse=parse), None, raw, why_no_images(model), is_scored, padding
            )
        model.image_token(context)
        encoder = ChatEncoder(tokenizer, template, IMAGE, parse)
        return cls(encoder, ImageTokens(model, encoder), raw, "", is_scored, padding)

    def with_images(self, rows: ExampleRows, corpus: Corpus) -> Rows:
        return ImageExampleRows(rows, corpus, self.image_tokens.tiling) if self.image_tokens else rows

    def truncate(
        self, corpus: Corpus, spans: np.ndarray, settings: Examples, seq_len: int, context: Context
    ) -> KeptExamples:
        image_id = self.image_tokens.token if self.image_tokens else None
        if seq_len <= settings.room_for_reply:
            fault = f"data.max_completion_length {settings.max_completion_length} leaves a prompt no room"
            raise ConfigError(f"{fault} in {seq_len} tokens. Lower it, or raise data.seq_len.")
        seq_len -= settings.room_for_reply
        return truncate(corpus.tokens, spans, settings, seq_len, context.tokenizer.bos_id, image_id)


def _rendered(
    example: Example, settings: Examples, encoders: Encoders, audit: Audit
) -> tuple[list[Rendered], list[Any]]:
    """The text of each side, and its images."""
    where, sides, findings = example.where, example.sides, example.findings
    base = encoders.raw() if sides[0].form in ("joined", "text") and not sides[0].images else encoders.chat
    kwargs = settings.chat_template_kwargs | (sides[0].template_kwargs or {})
    encoder = base.with_kwargs(kwargs, where)
    findings.add_unused((name for name in kwargs if not base.reads(name)), f"{TEMPLATE_KWARGS}.")
    advice = "Leave out such rows" if isinstance(settings, Prompts) else "Use a vision_language model"
    if sides[0].images and not encoders.image_tokens:
        fault = f"the row has an image, which the model cannot see{encoders.why_no_images}"
        findings.refuse(example.image_column, fault, advice)
    if encoders.why_no_images and any(turn.get("images") for side in sides for turn in side.messages):
        fault = f"a message has an image, which the model cannot see{encoders.why_no_images}"
        raise DataError(f"{where}: {fault}. {advice}, or give rows of text alone.")
    answers = (turn for turn in sides[0].messages if turn["role"] == "assistant")
    if _trains_everything(settings) and any(turn.get("weight") == 0 for turn in answers):
        findings.refusals.append(
            "a turn is flagged as not trained, but data.train_on is all. Remove that, or name the flag in "
            "data.ignore_fields."
        )
    rendered, pictures = [], []
    for side in sides:
        side_pictures: list[Any] = []
        if encoders.image_tokens:
            turns, side_pictures = ImageTokens.found(side.messages, side.images, where, example.folder)
            side = side._replace(messages=turns)
        if encoders.is_scored or isinstance(settings, Prompts):
            rendered.append(encoder.render_whole(side.messages, side.tools, where, prompt=not encoders.is_scored))
        else:
            rendered.append(encoder.render(side, where, findings))
        pictures.append(side_pictures)
        may_differ = kwargs or side.tools or any("tool_calls" in turn for turn in side.messages)
        if audit.resumes_old_run and may_differ and not encoder.renders_like_0_1(side, base, where):
            what = TEMPLATE_KWARGS if kwargs else "tools and calls in OpenAI's shape"
            findings.changes.append(f"the chat template now gets the row's {what}")
    audit.take(findings, where)
    audit.counts[ROWS] += 1
    for name, value in kwargs.items():
        if base.reads(name):
            audit.count(KWARG + json.dumps((name, value), sort_keys=True, default=str))
    return rendered, pictures


def _trains_everything(settings: Examples) -> bool:
    return isinstance(settings, Chat) and settings.train_on == "all"


def shared_kwargs(counts: Mapping[str, int]) -> dict[str, Any]:
    """The template variables that all the rows had."""
    shared = (name for name, count in counts.items() if name.startswith(KWARG) and count == counts[ROWS])
    return dict(json.loads(name.removeprefix(KWARG)) for name in shared)


def encoded_examples(settings: Examples, sources: list[Source], encoders: Encoders, audit: Audit) -> Iterator[Ids]:
    train_all = _trains_everything(settings)
    needs_no_answer = train_all or encoders.is_scored or isinstance(settings, Prompts)
    counts = audit.counts
    examples = read_examples(settings, sources, audit)
    while batch := list(itertools.islice(examples, 64)):
        rendered, pictures = [], []
        for example in batch:
            if example.is_wanted and all(side.messages if needs_no_answer else side.trained for side in example.sides):
                texts_of_sides, unchecked_images = _rendered(example, settings, encoders, audit)
                rendered.append((texts_of_sides, example.record))
                pictures += unchecked_images
            else:
                audit.take(example.findings, example.where)
                counts["unanswered" if example.is_wanted else "undesirable"] += 1
        encoded = iter(encoders.chat.encode([side for sides, _ in rendered for side in sides]))
        images_by_side = iter(all_checked(pictures))
        for sides, record in rendered:
            where = sides[0].where
            images_of_sides = list(itertools.islice(images_by_side, len(sides)))
            tokenized = list(itertools.islice(encoded, len(sides)))
            if encoders.is_scored:
                tokenized = _for_scoring([ids for ids, _ in tokenized], encoders.pad_id)
            elif isinstance(settings, Prompts):
                tokenized = [_with_last_target(ids, len(ids)) for ids, _ in tokenized]
            elif train_all:
                tokenized = [(ids, np.ones_like(mask)) for ids, mask in tokenized]
            if not all(mask[1:].any() for _, mask in tokenized):
                counts["unanswered"] += 1
            elif len(sides) > 1 and sides[0].text == sides[1].text:
                counts["identical"] += 1
            else:
                counts.update({note for side in sides for note in side.notes})
                align_pair_masks(tokenized, where)
                for (ids, mask), images in zip(tokenized, images_of_sides, strict=True):
                    end = int(np.flatnonzero(mask)[-1]) + 1  # What follows the last trained token changes nothing.
                    if encoders.image_tokens:
                        yield _with_image_tokens(Ids(where, ids, mask, images, record), end, encoders.image_tokens)
                    else:
                        yield Ids(where, ids[:end], mask[:end], record=record)
    audit.check_special_tokens_in_file()


def _with_last_target(ids: np.ndarray, untrained: int) -> tuple[np.ndarray, np.ndarray]:
    """Appends a token that nothing reads, so that all of `ids` are inputs. Returns the ids and a loss mask."""
    return np.append(ids, 0), np.arange(len(ids) + 1) >= untrained


def _for_scoring(texts: list[np.ndarray], pad: int | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each text's ids and mask. The mask leaves out a pair's common start, which truncation takes for the prompt."""
    texts = [without_padding(ids, pad) for ids in texts]
    prompt = shared_length(*(ids.tolist() for ids in texts)) if len(texts) > 1 else 0
    return [_with_last_target(ids, prompt) for ids in texts]


def _with_image_tokens(whole: Ids, end: int, image_tokens: ImageTokens) -> Ids:
    """Cuts the example at `end`, and expands each image placeholder into image tokens, which are never trained."""
    image_tokens.check(whole.ids, whole.pictures, whole.where)
    is_image = whole.ids[:end] == image_tokens.token
    pictures = whole.pictures[: is_image.sum()]
    ids, origins = image_tokens.expanded(whole.ids[:end], pictures)
    return Ids(whole.where, ids, (whole.trained[:end] & ~is_image)[origins], pictures, whole.record)
