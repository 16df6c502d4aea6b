"""Rows of prompts, which the model answers as it trains."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.data.chat.conversations import Conversation, Row
from easylaunch.data.chat.lengths import KeptExamples
from easylaunch.data.chat.messages import Message, are_messages, is_absent, parsed
from easylaunch.data.chat.packing import RECORD, ExampleRows
from easylaunch.data.text.cache import Corpus


class PromptRow(NamedTuple):
    """One prompt of a batch."""

    ids: list[int]
    max_tokens: int
    where: str
    messages: list[Message]
    tools: list[Any] | None
    is_text: bool
    """Whether the row gave the prompt as text. Reward functions then get it, and the replies, as text."""
    columns: dict[str, Any]


def prompt_record(row: Row, conversation: Conversation, where: str) -> bytes:
    """All that a reward function gets of a row. A value that JSON cannot hold becomes its text."""
    row.used.update(row.cells)
    is_text = not any(are_messages(parsed(cell)) for part in ("prompt", "messages") for cell in row.values(part))
    columns = {name: None if is_absent(cell) is True else cell for name, cell in row.cells.items()}
    record = [where, conversation.messages, conversation.tools, is_text, columns]
    return json.dumps(record, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)).encode()


class PromptRows(ExampleRows):
    """One prompt in each row, with the shapes that the rows of its replies will have, and with nothing to train."""

    def __init__(self, corpus: Corpus, kept: KeptExamples, seq_len: int, digest: str | None, max_tokens: int) -> None:
        super().__init__(corpus.tokens, kept.spans, kept.heads, seq_len, False, digest)
        self.width, self.segmented = seq_len, True
        self._records, self._max_tokens = corpus.records, max_tokens
        self._documents = corpus.documents_at(kept.spans[:, 0, 0])

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        batch = super().take(indices)
        batch["mask"][:] = False
        batch["max_tokens"] = np.full(len(indices), self._max_tokens, np.int32)
        batch[RECORD] = np.array([self._records[self._documents[index]] for index in indices], object)
        return batch


def prompts_in(batch: dict[str, np.ndarray]) -> list[PromptRow]:
    """The prompts of a batch, without those that only pad it."""
    prompts = []
    for row in np.flatnonzero(batch["valid"]):
        ids = batch["inputs"][row, batch["segments"][row] == 1].tolist()
        prompts.append(PromptRow(ids, int(batch["max_tokens"][row]), *json.loads(batch[RECORD][row])))
    return prompts
