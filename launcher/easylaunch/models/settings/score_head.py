"""What a run's score head is for: its labels, and the token at which it reads a text."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from easylaunch.context import Context

SCORE = "score.weight"


def known_labels(context: "Context") -> list[str]:
    """model.labels, or else those that the run has found in its data. Empty for a model with an LM head."""
    earlier = context.inherited.record.shape if context.inherited.record else {}
    return list(getattr(context.config.model, "labels", None) or (earlier | context.record.shape).get("labels", ()))


def pad_id(context: "Context") -> int | None:
    """The id that pads a batch in transformers: the model's own, else the tokenizer's, else EOS, as in TRL."""
    own = getattr(context.config.model, "pad_token_id", None)
    tokenizer = context.tokenizer
    ids = own, tokenizer.for_transformers.pad_token_id, tokenizer.eos_id
    return next((int(one) for one in ids if one is not None), None)


def without_padding(ids: np.ndarray, pad: int | None) -> np.ndarray:
    """transformers scores a text at its last token that is not the pad id, even if that id ends the text itself."""
    return ids[: max(np.flatnonzero(ids != pad), default=0) + 1]
