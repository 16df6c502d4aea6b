"""Builds the rows of chats, pairs, prompts and labelled data from their settings."""

import collections
import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.data.audit import (
    CHANGED,
    QUOTED,
    ROW_RULES,
    Audit,
    AuditLog,
    check_special_tokens_in_stream,
    rules_of,
)
from easylaunch.data.chat.examples import (
    ROWS,
    Encoders,
    choose_template,
    encoded_examples,
    read_examples,
    shared_kwargs,
)
from easylaunch.data.chat.labels import LabelledRows, UnpairedRows, class_numbers, imbalance_warning
from easylaunch.data.chat.lengths import KeptExamples, length_for, length_limit, run_length
from easylaunch.data.chat.packing import ExampleRows
from easylaunch.data.chat.prompts import PromptRows
from easylaunch.data.fields import find_column
from easylaunch.data.files import paths
from easylaunch.data.files.sources import Source
from easylaunch.data.images.image_cache import digest_of
from easylaunch.data.rows import Data, Rows, held_out
from easylaunch.data.settings import Chat, Examples, Labelled, Preference, Prompts, Unpaired
from easylaunch.data.streaming.buffers import buffer_corpus
from easylaunch.data.streaming.dataset import RunningCounts, buffered_sources, streamed_data
from easylaunch.data.streaming.samples import evenly_spaced, first_documents, once_if_on_hub
from easylaunch.data.streaming.streams import Documents
from easylaunch.data.text.cache import Corpus, cached_corpus, in_memory
from easylaunch.data.text.vocabulary import check_tokenizer
from easylaunch.errors import DataError
from easylaunch.models.settings.vision import VisionLanguage

_SAMPLED_ROWS, _SAMPLED_FILES = 1024, 4
"""How many rows and files of a stream are read to choose seq_len."""
_WARNINGS = {
    "unanswered": "have no assistant turn to train, and are dropped.",
    "identical": "have the same chosen and rejected answer, and are dropped.",
    "empty": "have an empty answer, which teaches the model to say nothing.",
    "joined": "have no prompt column, so their common start is the prompt, with no template. data.columns names one.",
    "undesirable": "are labelled false, as bad answers, and are dropped.",
    "quotes": QUOTED,
    "reasoning": (
        "have reasoning in the last answer that the chat template does not write. "
        "Set data.chat_template to one that does."
    ),
}


class ExampleSplit(NamedTuple):
    rows: ExampleRows
    lengths: np.ndarray
    """The length of each example's longest text, before truncation."""
    truncated: int
    dropped: int
    corpus: Corpus
    rows_with_images: Rows


def identify(settings: Examples, context: Context) -> dict[str, str]:
    template = json.dumps(choose_template(settings, context), sort_keys=True)
    found = paths.identify(settings, context) | {"data.chat_template": hashlib.sha256(template.encode()).hexdigest()}
    if isinstance(context.config.model, VisionLanguage) and not settings.streaming:
        sources = paths.sources_of(settings, context, "data.path")
        found["data.path images"] = digest_of(
            _corpus(settings, context, Encoders.of(settings, context), sources, "data.path").document_images
        )
    return found


def _corpus(settings: Examples, context: Context, encoders: Encoders, sources: list[Source], key: str) -> Corpus:
    tokenizer = context.tokenizer
    audit = Audit(settings, context, key)
    special = tokenizer.for_transformers.special_tokens_map
    inputs = [
        settings.parts_of_row(),
        settings.train_on if isinstance(settings, Chat) else None,
        tokenizer.chat_template,
        special,
    ]
    if encoders.image_tokens:
        inputs += [vars(encoders.image_tokens.tiling), [source.folder for source in sources]]
    if encoders.is_scored:
        inputs += ["scored", encoders.pad_id]
    items = encoded_examples(settings, sources, encoders, audit)
    cache = paths.cache_of(settings)
    rules = [*audit.rules, settings.chat_template_kwargs]
    images, records = bool(encoders.image_tokens), isinstance(settings, Unpaired | Labelled | Prompts)
    return cached_corpus(
        sources, items, inputs, tokenizer, cache, key, context.log, audit.counts, rules, images=images, records=records
    )


def _reported(
    settings: Examples, context: Context, encoders: Encoders, audit_log: AuditLog, sources: list[Source], key: str
) -> Corpus:
    corpus = _corpus(settings, context, encoders, sources, key)
    audit_log.add(corpus.counts, key)
    for name, count in _warned_of(corpus.counts, settings).items():
        context.log.warning(f"{key}: {count:,} of the rows {_WARNINGS[name]}")
    return _checked(corpus, context)


def _warned_of(counts: Mapping[str, int], settings: Examples) -> dict[str, int]:
    names = _WARNINGS.keys() - ({"quotes"} if settings.special_tokens else set())
    return {name: count for name, count in counts.items() if count and name in names}


def _record_kwargs(counts: Mapping[str, int], context: Context) -> None:
    """Records the template variables that all rows of all sources share. They become the defaults for generation."""
    if context.training:
        own = shared_kwargs(counts)
        others = own if context.record.chat_template_kwargs is None else context.record.chat_template_kwargs
        context.record.chat_template_kwargs = {name: value for name, value in own.items() if others.get(name) == value}


def _checked(corpus: Corpus, context: Context) -> Corpus:
    if corpus.largest_id >= context.vocab_size:
        raise DataError(
            f"{corpus.largest_at}: token id {corpus.largest_id} is past the vocabulary of {context.vocab_size}. "
            "Raise model.vocab_size, or for a pretrained model, model.new_tokens."
        )
    return corpus


def _encoders(settings: Examples, context: Context) -> Encoders:
    paths.check_paths(settings, context.training)
    check_tokenizer(context)
    encoders = Encoders.of(settings, context)
    encoder = encoders.chat.with_kwargs(settings.chat_template_kwargs, "data")
    context.record.end_of_turn = encoder.end_of_turn
    context.record.chat_tokens = encoder.markers()
    if isinstance(encoder.end_of_turn, str):
        fault = f"The chat template ends a turn with {encoder.end_of_turn!r}, which is no token of this tokenizer"
        context.log.warning(f"{fault}. To stop there, generation will need it as a stop string.")
    return encoders


def splits(settings: Examples, context: Context) -> dict[str, ExampleSplit]:
    """The "train" split, the "eval" split, or both."""
    encoders = _encoders(settings, context)
    audit_log = AuditLog(settings, context)
    found: dict[str, tuple[Corpus, np.ndarray]] = {}
    if context.training or settings.eval_fraction:
        sources = paths.sources_of(settings, context, "data.path")
        corpus = _reported(settings, context, encoders, audit_log, sources, "data.path")
        _record_kwargs(corpus.counts, context)
        if isinstance(settings, Unpaired) and (warning := imbalance_warning(corpus.records, context.config.objective)):
            context.log.warning(warning)
        trained, evaluated = _hold_out(corpus, settings)
        if context.training:
            found["train"] = corpus, trained
        if len(evaluated):
            found["eval"] = corpus, evaluated
    if held := paths.evaluation_sources(settings, context):
        corpus = _reported(settings, context, encoders, audit_log, *held)
        found["eval"] = corpus, _spans(corpus, settings)
    return {
        name: _example_split(name, corpus, spans, encoders, settings, context)
        for name, (corpus, spans) in found.items()
    }


def _spans(corpus: Corpus, settings: Examples) -> np.ndarray:
    texts = 2 if isinstance(settings, Preference) else 1
    return np.stack([corpus.starts[:-1], corpus.starts[1:]], -1).reshape(-1, texts, 2)


def _hold_out(corpus: Corpus, settings: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Splits the examples' spans into those to train on and those that data.eval_fraction holds out."""
    spans = _spans(corpus, settings)
    cut = len(spans) - held_out(len(spans), settings.eval_fraction, "rows")
    return spans[:cut], spans[cut:]


def _longest(corpus: Corpus, spans: np.ndarray, encoders: Encoders, settings: Examples, context: Context) -> int:
    """The input length of the longest example, after the limits on prompts, completions and the model's context."""
    limit = length_limit(context.config.model)
    kept = encoders.truncate(corpus, spans, settings, limit, context)
    longest = int(np.diff(spans if kept.dropped else kept.spans).max()) - 1 + settings.room_for_reply
    return min(longest, limit)


def measured_length(settings: Examples, context: Context) -> int:
    """The seq_len that this data needs, regardless of other sources in a mix."""
    paths.check_paths(settings, context.training)
    check_tokenizer(context)
    encoders = Encoders.of(settings, context)
    if settings.streaming:
        return _sampled_length(settings, encoders, context)
    corpus = _corpus(settings, context, encoders, paths.sources_of(settings, context, "data.path"), "data.path")
    trained, _ = _hold_out(corpus, settings)
    return length_for(_longest(corpus, trained, encoders, settings, context), context.config.model)


def _sampled_length(settings: Examples, encoders: Encoders, context: Context) -> int:
    """Estimates seq_len from the first rows of a few files. Unless that is all the data, the longest is doubled."""
    key = "data.eval_path" if settings.path is None else "data.path"
    shards = paths.shards_of(settings, context, key)
    sampled = evenly_spaced(shards, _SAMPLED_FILES)

    def lengths(documents: Documents) -> list[int]:
        """A list with the longest usable example's length. Bad rows are left for the stream to report."""
        try:
            items = list(encoded_examples(settings, buffered_sources(documents), encoders, Audit(settings, context)))
        except DataError:
            return [length for one in documents for length in lengths([one])] if len(documents) > 1 else []
        if not items:
            return []
        corpus = in_memory(items, context.tokenizer)
        return [_longest(corpus, _spans(corpus, settings), encoders, settings, context)]

    def measure() -> int:
        each = _SAMPLED_ROWS // max(len(sampled), 1)
        samples = [first_documents(shard, settings.wanted_columns(), each) for shard in sampled]
        longest = max((length for sample in samples for length in lengths(sample)), default=0)
        is_all = len(sampled) == len(shards) and all(len(sample) < each for sample in samples)
        return length_for(longest if is_all else 2 * longest, context.config.model)

    return once_if_on_hub(["seq_len", repr(settings)], sampled, measure)


def _length_limits(settings: Examples, seq_len: int, context: Context) -> str:
    """Names the settings that limit an example's length, for messages."""
    is_context = settings.seq_len == "auto" and seq_len == length_limit(context.config.model)
    limits = [f"data.seq_len {seq_len}" + (" (as far as auto goes with this model)" if is_context else "")]
    if settings.room_for_reply:
        limits[0] += f", less data.max_completion_length {settings.room_for_reply}"
    if settings.max_prompt_length:
        limits.append(f"data.max_prompt_length {settings.max_prompt_length}")
    if settings.max_completion_length and not settings.room_for_reply:
        limits.append(f"data.max_completion_length {settings.max_completion_length}")
    return " or ".join(limits)


def _rows(
    corpus: Corpus, kept: KeptExamples, seq_len: int, digest: str | None, settings: Examples, context: Context
) -> ExampleRows:
    if isinstance(settings, Prompts):
        return PromptRows(corpus, kept, seq_len, digest, settings.max_completion_length)
    if isinstance(settings, Labelled):
        return LabelledRows(corpus, kept, seq_len, settings.packing, digest, class_numbers(corpus.records, context))
    if isinstance(settings, Unpaired):
        verdicts = np.array(list(map(int, corpus.records)), np.int32)
        return UnpairedRows(corpus, kept, seq_len, settings.packing, digest, verdicts)
    return ExampleRows(corpus.tokens, kept.spans, kept.heads, seq_len, settings.packing, digest)


def _example_split(
    name: str, corpus: Corpus, spans: np.ndarray, encoders: Encoders, settings: Examples, context: Context
) -> ExampleSplit:
    def measure() -> int:
        return length_for(_longest(corpus, spans, encoders, settings, context), context.config.model)

    if settings.seq_len != "auto":
        seq_len = settings.seq_len
    else:  # Evaluation data may change within a run, so it has a length of its own.
        seq_len = run_length(context, measure) if name == "train" else measure()
    kept = encoders.truncate(corpus, spans, settings, seq_len, context)
    cut_by = _length_limits(settings, seq_len, context)
    if kept.dropped:
        fault = f"{kept.dropped:,} of {len(spans):,} {name} rows are dropped: cut to {cut_by}"
        message = f"{fault}, they have nothing to learn from. Raise that, or set data.truncation to keep_end."
        if isinstance(settings, Prompts):
            message = f"{fault}, they lose their end. Make room for them, or set data.truncation to keep_end."
        if any(corpus.document_images):
            message = f"{fault}, they lose their answer or part of an image. Raise that, or lower model.longest_edge."
        if kept.dropped == len(spans):
            raise DataError(message)
        context.log.warning(message)
    lengths = np.diff(spans).max((1, 2))
    if kept.truncated:
        fault = f"{kept.truncated:,} of {len(spans):,} {name} rows are truncated to {cut_by}"
        context.log.warning(f"{fault}. The longest needs {int(lengths.max()) - 1 + settings.room_for_reply:,} tokens.")
    # A resumed run finds its DPO reference by this digest, so it leaves out rules that did not change the tokens.
    is_as_stored = rules_of(context) < ROW_RULES and not corpus.counts.get(CHANGED)
    content = corpus.folder.name.partition("-")[0] if is_as_stored else corpus.folder.name
    layout = kept.spans.tobytes() + repr((content, seq_len, settings.packing)).encode()
    digest = hashlib.sha256(layout).hexdigest()
    rows = _rows(corpus, kept, seq_len, digest, settings, context)
    return ExampleSplit(rows, lengths, kept.truncated, kept.dropped, corpus, encoders.with_images(rows, corpus))


def _streamed(settings: Examples, context: Context) -> Data:
    encoders = _encoders(settings, context)
    unchecked_columns = list(settings.named_columns().values())
    if settings.seq_len == "auto":
        seq_len = run_length(context, lambda: _sampled_length(settings, encoders, context))
    else:
        seq_len = settings.seq_len
    cut_by = _length_limits(settings, seq_len, context)
    length_warnings = {
        "dropped": f"are dropped: cut to {cut_by}, they lose their answer or part of an image.",
        "truncated": f"are truncated to {cut_by}.",
    }
    totals = RunningCounts(context.log, _WARNINGS | length_warnings)
    audit_log = AuditLog(settings, context)
    columns = settings.wanted_columns()
    first_counts = collections.Counter[str]()
    check_special_tokens_in_stream(
        settings, context, columns, lambda buffer, audit: read_examples(settings, buffered_sources(buffer), audit)
    )

    def rows_of(buffer: Documents) -> Rows | None:
        audit = Audit(settings, context)
        rows = None
        cells = [record[1] for _, record in buffer if isinstance(record[1], dict)] if unchecked_columns else []
        while unchecked_columns and cells:
            if not any(find_column(row, unchecked_columns[-1]) for row in cells):
                context.log.warning(
                    f"data.columns: none of the first rows has {unchecked_columns[-1]!r}. Check its spelling."
                )
            unchecked_columns.pop()
        items = encoded_examples(settings, buffered_sources(buffer), encoders, audit)
        if corpus := buffer_corpus(items, context.tokenizer):
            _checked(corpus, context)
            kept = encoders.truncate(corpus, _spans(corpus, settings), settings, seq_len, context)
            totals.add({"dropped": kept.dropped, "truncated": kept.truncated})
            if len(kept.spans):
                own = _rows(corpus, kept, seq_len, None, settings, context)
                rows = encoders.with_images(own, corpus)
        audit_log.add(audit.counts, "data")
        totals.add(_warned_of(audit.counts, settings))
        if not first_counts[ROWS]:
            first_counts.update(audit.counts)
        return rows

    data = streamed_data(with_value(settings, ("seq_len",), seq_len), context, columns, rows_of)
    _record_kwargs(first_counts, context)
    return data


def example_data(settings: Examples, context: Context) -> Data:
    if settings.streaming:
        return _streamed(settings, context)
    found = splits(settings, context)
    notes: dict[str, int] = {}
    for name, split in found.items():
        counts = {"examples": len(split.rows.spans), "truncated": split.truncated, "dropped": split.dropped}
        notes |= {f"{name} {label}": count for label, count in counts.items() if count}
    rows = {name: split.rows_with_images for name, split in found.items()}
    return Data(rows.get("train"), rows.get("eval"), notes)
