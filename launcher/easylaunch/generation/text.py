"""Streaming detokenization, which emits only whole characters and never part of a stop string."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

from easylaunch.data.text.tokenizer import Tokenizer, byte_letters
from easylaunch.generation.reply_parser import ToolCall

Finish = Literal["stop", "length", "tool_calls"]


class ReplyToken(NamedTuple):
    """One token of a reply."""

    token: int
    text: str
    """The new text that is safe to show, which may lag behind the tokens."""
    logprob: float
    likeliest: list[tuple[int, float]]
    finish_reason: Finish | None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer, without the reasoning and the tool calls."""
    ids: list[int]
    """Every generated token id, including those of a stop token or stop string."""
    finish_reason: Finish
    prompt_tokens: int
    logprobs: list[float] | None = None
    """The log-probability of each id, if `logprobs` was set."""
    top_logprobs: list[list[tuple[int, float]]] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn to append to the conversation."""
        calls = [call.as_openai() for call in self.tool_calls or ()]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: part for key, part in parts.items() if part}

    def __str__(self) -> str:
        return self.text


def joined(tokens: Sequence[ReplyToken], prompt_tokens: int, with_logprobs: bool) -> Reply:
    assert tokens[-1].finish_reason
    return Reply(
        text="".join(one.text for one in tokens),
        ids=[one.token for one in tokens],
        finish_reason=tokens[-1].finish_reason,
        prompt_tokens=prompt_tokens,
        logprobs=[one.logprob for one in tokens] if with_logprobs else None,
        top_logprobs=[one.likeliest for one in tokens] if with_logprobs else None,
        reasoning="".join(one.reasoning for one in tokens) or None,
        tool_calls=[call for one in tokens for call in one.tool_calls] or None,
    )


class Detokenizer:
    """Decodes a tokenizer's ids to text or to bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._named = tokenizer, tokenizer.for_transformers
        added = self._named.added_tokens_decoder
        self.special = {token.content: token_id for token_id, token in added.items() if token.special}
        self._special = set(self.special.values())
        self.bytes_of = cache(self._bytes_of)

    def text(self, ids: Iterable[int], kept: Collection[int] = ()) -> str:
        """Decodes `ids`, leaving out the special tokens that are not `kept`."""
        return self._tokenizer.decode([one for one in ids if one not in self._special or one in kept])

    @cached_property
    def _letters(self) -> dict[str, int]:
        return {letter: byte for byte, letter in enumerate(byte_letters())}

    @cached_property
    def _lead_in(self) -> tuple[list[int], str]:
        """Ids to decode before a token, and their text. Alone, a token may lose its leading space."""
        ids = self._tokenizer.encode(["a"])[0].tolist()
        return ids, self._tokenizer.decode(ids)

    def _bytes_of(self, token: int) -> bytes:
        lead_ids, lead_text = self._lead_in
        text = self._tokenizer.decode([*lead_ids, token]).removeprefix(lead_text)
        name = self._named.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and (byte := re.fullmatch("<0x(..)>", name)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(letter in self._letters for letter in name):
            return bytes(self._letters[letter] for letter in name)
        return text.encode()


def byte_lengths(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The bytes of UTF-8 that each id stands for. A special token has none."""
    if tokenizer.digest == "bytes":
        return [int(one < 256) for one in ids]
    detokenizer = Detokenizer(tokenizer)
    special = set(detokenizer.special.values())
    return [0 if one in special else len(detokenizer.bytes_of(one)) for one in ids]


class StreamDecoder:
    """Decodes one reply, token by token.

    `before` holds the prompt's last tokens, which can affect how the reply's first token is decoded. `kept` are
    the special tokens to spell out.
    """

    def __init__(
        self, detokenizer: Detokenizer, before: Sequence[int], stops: Sequence[str], kept: Collection[int] = ()
    ) -> None:
        self._decode, self.stops = partial(detokenizer.text, kept=kept), stops
        while detokenizer.text(before).startswith("\ufffd"):  # Half a character can spoil the bytes that follow it.
            before = before[1:]
        self._recent = list(before)
        self._read = len(before)
        """How many of the recent tokens are already decoded, and are kept only as context for the others."""
        self._withheld = ""
        """Decoded text that may be the start of a stop string."""
        self.stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """Adds a token, and returns the new text that later tokens can no longer change."""
        if token is not None:
            self._recent.append(token)
        known = self._decode(self._recent[: self._read])
        whole = self._decode(self._recent)
        if len(whole) > len(known) and (is_last or not whole.endswith("\ufffd")):
            self._withheld += whole[len(known) :]
            self._recent = self._recent[self._read :]
            self._read = len(self._recent)
        text = self._withheld
        ahead = text
        if self._read < len(self._recent):  # A token may complete a stop string and also begin a character.
            ahead += whole[len(known) :].rstrip("\ufffd")
        if found := [at for stop in self.stops if (at := ahead.find(stop)) >= 0]:
            self.stopped = True
            return ahead[: min(found)]
        opens = (at for at in range(len(text)) if any(stop.startswith(ahead[at:]) for stop in self.stops))
        cut = len(text) if is_last else next(opens, len(text))
        self._withheld = text[cut:]
        return text[:cut]
