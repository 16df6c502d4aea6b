"""The replies that a model generates as it trains, and the packed rows that are made of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easylaunch.data.chat.messages import Message
from easylaunch.data.chat.packing import pack, packed_batch
from easylaunch.data.chat.prompts import PromptRow
from easylaunch.data.text.cache import UNTRAINED
from easylaunch.parallel.settings import PADDING

Sums = dict[str, tuple[float, float]]
"""A sum and a count for each metric."""
_SLOTS = 64
"""The most replies in a row."""


class SampledReply(NamedTuple):
    ids: list[int]
    """With the token that ended it, if any."""
    text: str
    is_cut: bool
    log_probs: list[float]
    """The log-probability of each token, at the sampling temperature."""
    entropy: float
    """The sum of the tokens' entropies."""

    @property
    def message(self) -> Message:
        return {"role": "assistant", "content": self.text}


class ReplyGroup(NamedTuple):
    prompt: PromptRow
    replies: list[SampledReply]


class Assessment(NamedTuple):
    """The rewards and advantages that an objective gives the replies. The arrays are [groups, replies]."""

    rewards: np.ndarray
    advantages: np.ndarray
    is_trained: np.ndarray
    normalizer: float
    """The count that divides the whole batch's loss. It may include replies that are not trained."""
    sums: Sums

    @classmethod
    def unscored(cls, groups: Sequence[ReplyGroup]) -> "Assessment":
        """For an objective that judges no reply, and trains on them all."""
        shape = len(groups), len(groups[0].replies)
        tokens = sum(len(reply.ids) for group in groups for reply in group.replies)
        return cls(np.full(shape, np.nan), np.zeros(shape), np.ones(shape, bool), tokens, {})


def blank_replies(rows: int, width: int) -> dict[str, np.ndarray]:
    """A batch of replies in which every row is padding."""
    return packed_batch([()] * rows, width) | {
        "sampled_log_probs": np.zeros((rows, width), np.float32),
        "advantages": np.zeros((rows, _SLOTS), np.float32),
        "normalizer": np.zeros(rows, np.float32),
        "valid": np.zeros(rows, bool),
        PADDING: np.ones(rows, bool),
    }


def reply_batch(
    groups: Sequence[ReplyGroup], assessment: Assessment, rows: int, width: int, devices: int
) -> dict[str, np.ndarray]:
    """Packs the trained replies, each after its prompt.

    The batch has `rows` rows, enough for the longest replies possible, so one program serves every step. The rows in
    use are the first of each device, which leaves whole micro-batches of padding for the step to skip.
    """
    batch = blank_replies(rows, width)
    places = np.argwhere(assessment.is_trained).tolist()
    trained = [(groups[group].prompt, groups[group].replies[index]) for group, index in places]
    if not trained:
        return batch
    advantages = assessment.advantages[assessment.is_trained]
    texts = [np.array([*(np.array(prompt.ids) | UNTRAINED), *reply.ids], np.uint32) for prompt, reply in trained]
    packed = pack(np.maximum([len(text) - 1 for text in texts], -(-width // _SLOTS)), width)
    for number in range(packed.max() + 1):
        row = number % devices * (rows // devices) + number // devices
        members = np.flatnonzero(packed == number)
        for name, array in packed_batch([[texts[one] for one in members]], width).items():
            batch[name][row] = array[0]
        batch["sampled_log_probs"][row, batch["mask"][row]] = np.concatenate(
            [trained[one][1].log_probs for one in members]
        )
        batch["advantages"][row, : len(members)] = advantages[members]
        batch["valid"][row], batch[PADDING][row] = True, False
    batch["normalizer"][0] = assessment.normalizer
    return batch
