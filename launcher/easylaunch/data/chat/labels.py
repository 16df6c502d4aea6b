"""Examples with a label: a class, or a verdict on an answer."""

import collections
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from easylaunch.context import Context
from easylaunch.data.chat.conversations import Row
from easylaunch.data.chat.lengths import KeptExamples
from easylaunch.data.chat.packing import ExampleRows, packed_batch
from easylaunch.data.fields import folded, is_empty, shown, truth
from easylaunch.data.order import shuffled
from easylaunch.data.text.cache import UNTRAINED, Corpus
from easylaunch.errors import DataError, did_you_mean
from easylaunch.models.settings.score_head import known_labels

_BALANCED = 0.5, 2.0
"""The range in which the good answers' total weight should lie, relative to the bad ones'."""


def _label(row: Row) -> Any:
    if is_empty(label := row["label"]):
        raise row.lacks("label", "label=NAME")
    return label


def verdict_of(row: Row) -> bytes:
    if (is_good := truth(label := _label(row))) is None:
        raise ValueError(f"the label {shown(label)} is neither true nor false")
    return b"1" if is_good else b"0"


def label_of(row: Row) -> bytes:
    """The class's name, which is the same whether a number or a truth value came from JSON or from a table's text."""
    label = _label(row)
    if not isinstance(label, str | numbers.Real) or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name := str(label).strip()):
        raise ValueError(f"the label {shown(label)} is not one class. Give a name or a whole number")
    if folded(name) in ("true", "false"):
        name = folded(name)
    return re.sub(r"^(-?\d+)\.0*$", r"\1", unicodedata.normalize("NFC", name)).encode()


def class_numbers(records: Sequence[bytes], context: Context) -> np.ndarray:
    """Each document's output of the score head. Unless the model has labels, the first data read gives them."""
    found = [record.decode() for record in records]
    if not (labels := known_labels(context)):
        are_numbers = all(re.fullmatch(r"-?\d+", name) for name in set(found))
        labels = context.record.shape["labels"] = sorted(set(found), key=int if are_numbers else str)
        if len(labels) < 2:
            raise DataError(f"Every row has the label {labels[0]!r}. Give two classes or more, or set model.labels.")
        spellings: dict[str, str] = {}
        for name in labels:
            other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
            if other != name:
                fault = f"The labels {other!r} and {name!r} look like one class"
                raise DataError(f"{fault}. Spell them alike, or if they are two, list all the labels in model.labels.")
        counts = collections.Counter(found)
        listed = ", ".join(f"{name!r} ({counts[name]:,})" for name in labels[:20])
        context.log.info(f"The {len(labels):,} labels and their rows: {listed}{', ...' if labels[20:] else ''}.")
    outputs = {unicodedata.normalize("NFC", name): number for number, name in enumerate(labels)}
    if not any(name.isdecimal() for name in labels):  # As in transformers, a row may give its label's number.
        outputs |= {str(number): number for number in range(len(labels))}
    if unknown := next((name for name in found if name not in outputs), None):
        fault = f"A row has the label {unknown!r}, but the model's are {', '.join(map(repr, labels[:20]))}."
        raise DataError(f"{fault}{did_you_mean(unknown, labels)} Mend the row, or list all in model.labels.")
    return np.array([outputs[name] for name in found], np.int32)


def imbalance_warning(verdicts: Sequence[bytes], objective: Any) -> str | None:
    """KTO learns badly if one kind of answer far outweighs the other."""
    good = sum(map(int, verdicts))
    bad = len(verdicts) - good
    counts = f"data.path has {good:,} good answers and {bad:,} bad ones"
    if not good or not bad:
        return f"{counts}, and KTO needs both. For good ones alone, set objective.type to lm."
    ratio = good / bad * getattr(objective, "desirable_weight", 1) / getattr(objective, "undesirable_weight", 1)
    if _BALANCED[0] <= ratio <= _BALANCED[1]:
        return None
    key, weight = ("undesirable", good / bad) if good > bad else ("desirable", bad / good)
    return f"{counts}. To balance them, set objective.{key}_weight to {weight:.2g}, and leave the other at 1."


class LabelledRows(ExampleRows):
    """Adds `label` [rows, slots]. Slot n is about segment n + 1."""

    has_slots = True

    def __init__(
        self, corpus: Corpus, kept: KeptExamples, seq_len: int, packed: bool, digest: str | None, labels: np.ndarray
    ) -> None:
        """`labels` has a number for each document of the corpus."""
        super().__init__(corpus.tokens, kept.spans, kept.heads, seq_len, packed, digest)
        self._labels = labels[corpus.documents_at(kept.spans[:, 0, 0])]

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        return super().take(indices) | {"label": self.by_slot(self._labels, indices)}


class UnpairedRows(LabelledRows):
    """Adds each prompt with another example's answer, in arrays named kl_inputs and so on. KTO's KL is over those.

    An example always has the same partner, so the estimate does not depend on how a batch is split.
    """

    def _positions_needed(self) -> np.ndarray:
        order = shuffled(np.arange(len(self.spans)), len(self.spans), 0)
        self._partners = np.roll(order, 1)[np.argsort(order)]
        texts = (self.tokens[begin:end] for begin, end in self.spans[:, 0].tolist())
        self._prompt_lengths = np.array([1 + np.argmax(text[1:] < UNTRAINED) for text in texts])
        mismatched = self._prompt_lengths + (self.sizes - self._prompt_lengths)[self._partners]
        return np.maximum(self.sizes, np.minimum(mismatched, self.seq_len))

    def _mismatched(self, example: int) -> np.ndarray:
        partner = self._partners[example]
        prompt = self.texts(example)[0][: self._prompt_lengths[example]]
        answer = self.texts(partner)[0][self._prompt_lengths[partner] :]
        return np.concatenate([prompt, answer])[: self.seq_len + 1]

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        texts = [list(map(self._mismatched, self.examples(index))) for index in indices]
        return super().take(indices) | {f"kl_{name}": one for name, one in packed_batch(texts, self.width).items()}
