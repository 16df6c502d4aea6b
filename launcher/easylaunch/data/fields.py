"""The fields in other trainers' data formats that affect what is trained, and the findings from reading one row."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask", "loss_masks",
    "label_mask", "labels_mask", "response_mask", "action_mask", "train_mask",
)  # fmt: skip
"""Names of loss masks beside token ids: 1 for each token that is trained."""
TOKEN_WEIGHTS = ("mask", "loss_scale", "loss_weight", "loss_weights", "weights")
"""More names of loss masks. In a row without token ids, these names mean other things."""
PACKING = ("position_ids", "seq_lengths")
VERDICTS = ("label", "kto_tag")
"""Fields that say whether a conversation's answer is a good one."""
TRAIN_FLAGS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
"""Fields that say whether a turn is trained."""
MEDIA = ("videos", "audios", "objects", "rejected_images")
OTHER_ANSWERS = {
    "chosen": ("chosen_messages", "chosen_conversations", "chosen_response"),
    "rejected": ("rejected_messages", "rejected_conversations", "rejected_response"),
}
"""Fallback columns for a preference pair's answers, in a row that lacks the usual ones."""
TEMPLATE_KWARGS = "chat_template_kwargs"

ALWAYS_READ: tuple[str, ...] = (
    "labels", "attention_mask", "segments", "margin", "rejected", "non_preferred_output", TEMPLATE_KWARGS,
    *LOSS_MASKS, *TOKEN_WEIGHTS, *PACKING, *VERDICTS, *TRAIN_FLAGS, *MEDIA,
    *OTHER_ANSWERS["chosen"], *OTHER_ANSWERS["rejected"],
)  # fmt: skip
"""The fields of a row that are read whatever data.columns says."""

_TRUTH = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


class Unread:
    """Placeholder for a cell of a Parquet or Arrow column that is neither requested nor in `ALWAYS_READ`."""


UNREAD = Unread()


def folded(name: Any) -> str:
    return str(name).strip().casefold()


def is_empty(value: Any) -> bool:
    """Whether a value is missing or empty. A table writes a missing value as empty text, and pandas as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", [], {}))


def truth(value: Any) -> bool | None:
    """Parses a boolean as JSON or a table's cell writes it (true, 1, yes, ...). Returns None for any other value."""
    return _TRUTH.get(folded(value)) if isinstance(value, str | int | float) else None


def unused_notice(where: str, names: Iterable[str]) -> str:
    return f"{where}: unused fields: {', '.join(repr(name[:80]) for name in sorted(names))}."


@dataclass
class Findings:
    """The problems and unused fields found while reading one row."""

    ignored: Collection[str] = ()
    """The case-folded names in data.ignore_fields."""
    unused: set[str] = field(default_factory=set)
    """The fields that nothing has read."""
    refusals: list[str] = field(default_factory=list)
    """Reasons why the row would not be trained as its author meant, each with advice on how to fix it."""
    changes: list[str] = field(default_factory=list)
    """Reasons why version 0.1 tokenized the row differently."""

    def kept(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not self.ignored:
            return fields
        return {name: value for name, value in fields.items() if folded(name) not in self.ignored}

    def refuse(self, name: str, fault: str, advice: str) -> None:
        self.unused.add(name)
        self.refusals.append(f"{fault}. {advice}, or leave the field out with --data.ignore_fields {name}.")

    def add_unused(self, names: Iterable[Any], prefix: str = "") -> None:
        self.unused.update(f"{prefix}{name}" for name in names)


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """Finds `wanted` among `names`: exactly, or else ignoring letter case and surrounding spaces."""
    return wanted if wanted in names else next((name for name in names if folded(name) == folded(wanted)), None)


def shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]
