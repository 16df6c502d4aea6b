"""Turns conversations into tokens, and finds the ones to train: each assistant turn's text, and its end of turn.

The text is the template's own, rendered once and tokenized whole. To find a turn in it, the conversation is rendered
again with a mark for that turn's content: what lies before and after the mark is not the turn's. So a template needs no
generation block, and may drop earlier reasoning or treat the last turn differently.
"""

import contextlib
import copy
import datetime
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from easylaunch.data.conversations import Conversation
from easylaunch.data.messages import Message
from easylaunch.data.prefixes import shared_length
from easylaunch.data.tokenizer import Tokenizer
from easylaunch.errors import DataError

# Unicode keeps these two for a program's own use.
_HERE, _QUOTE = "\ufdd0", "\ufdd1"
_TURN = {"role": "assistant", "content": _HERE}
_OTHER = "Mend the row, or set data.chat_template."

Span = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The characters to train."""
    where: str
    notes: set[str]
    """What the user should hear about. With "quotes", each special token that is meant as one has a mark before it."""


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: Any, image: str | None = None) -> None:
        """`image` is the token that stands for one, if the model sees them."""
        self._tokenizer, self._renderer = tokenizer, copy.copy(tokenizer.for_transformers)
        self._renderer.chat_template = _dated(template)
        parts = json.loads(self._renderer.backend_tokenizer.to_str())
        self.added = {token["content"]: token["id"] for token in parts["added_tokens"]}
        self._added, self._added_ids = _any_of(self.added), np.array(list(self.added.values()))
        question = {"role": "user", "content": _QUOTE}
        self._image, self._takes_parts = image, image is not None
        if image:
            try:
                seen = self._render(
                    [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _HERE}]}], None, ""
                )
            except DataError:
                seen = ""
            self._takes_parts = image in seen and _HERE in seen
        probe = self._render([question, _TURN], None, "data.chat_template")
        if probe.count(_HERE) != 1:
            raise DataError("data.chat_template: the template must write an assistant's content once. Give another.")
        self._user_header, after = self._added.findall(probe.partition(_QUOTE)[0])[-1:], probe.partition(_HERE)[2]
        self._ending = after[: token.end()] if (token := self._added.search(after)) else after.rstrip()
        asked, prompted = (self._render([question], None, "data.chat_template", prompt) for prompt in (False, True))
        self._header = prompted[shared_length(asked, prompted) :]
        for added in parts["added_tokens"]:  # Some tokenizers do not call their end of turn special.
            added["special"] |= added["id"] == self.end_of_turn
        self._special = _any_of([added["content"] for added in parts["added_tokens"] if added["special"]])
        # The template writes BOS if it wants one. The post-processor would also trim spaces off the offsets.
        parts |= {"post_processor": None, "truncation": None, "padding": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(parts))

    @property
    def end_of_turn(self) -> int | str | None:
        """What generation should stop at: a token, or text where the template ends a turn with no token."""
        if not self._ending:
            return self._tokenizer.eos_id
        return self.added[token[0]] if (token := self._added.search(self._ending)) else self._ending.strip()

    def markers(self) -> dict[str, int]:
        """The added tokens that the template writes."""
        probe = self._render([{"role": "user", "content": _QUOTE}, _TURN], None, "data.chat_template")
        return {token: self.added[token] for token in self._added.findall(probe)}

    def _for_template(self, content: Any) -> Any:
        """Some take only lists of parts, and most only text."""
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if self._takes_parts else content
        return content if self._takes_parts else "".join(part.get("text", self._image) for part in content)

    def _prepared(self, messages: list[Message], where: str) -> list[Message]:
        """Escaped, and with a list of parts as the content of each that has images."""

        def in_parts(message: Message) -> Message:
            text, places = message["content"], [at for at, _ in message.get("images", ())]
            if places and not self._image:
                raise DataError(
                    f"{where}: a message has an image, but the model reads only text. Use a vision_language model."
                )
            pieces = [
                {"type": "text", "text": text[start:end]} for start, end in itertools.pairwise([0, *places, None])
            ]
            parts = [part for piece in pieces for part in ({"type": "image"}, piece) if part.get("text") != ""][1:]
            return {key: value for key, value in message.items() if key != "images"} | {
                "content": parts if places else text
            }

        return list(self._escaped(list(map(in_parts, messages)), where))

    def _render(self, messages: list[Message], tools: Any, where: str, prompt: bool = False) -> str:
        messages = (
            [one | {"content": self._for_template(one["content"])} for one in messages] if self._image else messages
        )
        try:
            return str(
                self._renderer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt)
            )
        except Exception as error:  # A template can raise anything.
            raise DataError(f"{where}: the chat template fails ({type(error).__name__}: {error}). {_OTHER}") from None

    def render(self, conversation: Conversation, where: str) -> Rendered:
        messages, tools = self._prepared(conversation.messages, where), self._escaped(conversation.tools, where)
        text = self._render(messages, tools, where)
        turns = conversation.trained
        spans = self._at_once(text, messages, tools, turns, where)
        spans = spans or [self._alone(text, messages, tools, turn, where) for turn in turns]
        notes = {*self._lost(text, messages, tools, turns, where), *{conversation.form} & {"joined"}}
        notes |= {"empty"} if any(start == end for start, end in spans) else set()
        spans = [(start, self._with_ending(text, end)) for start, end in spans]
        if spans and not self._ending and self._renderer.eos_token:  # Else the model would never learn to stop.
            text = text[: spans[-1][1]] + self._renderer.eos_token
            spans[-1] = spans[-1][0], len(text)
        return self._marked(Rendered(text, spans, where, notes))

    def prompt(self, messages: list[Message], where: str) -> list[int]:
        """The ids up to the start of the assistant's next turn."""
        text = self._render(self._prepared(messages, where), None, where, prompt=True)
        return list(self.encode([self._marked(Rendered(text, [], where, set()))])[0][0].tolist())

    def ids_of(self, text: str) -> list[int]:
        """Of text that means the special tokens in it."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _marked(self, rendered: Rendered) -> Rendered:
        """Moves the marks from the special tokens that are quoted to those that are meant."""
        text, spans, where, notes = rendered
        if _QUOTE not in text:
            return rendered

        def remarked(text: str) -> str:
            return re.sub(
                f"{_QUOTE}|({self._special.pattern})", lambda found: _QUOTE + found[1] if found[1] else "", text
            )

        spans = [(len(remarked(text[:start])), len(remarked(text[:end]))) for start, end in spans]
        return Rendered(remarked(text), spans, where, notes | {"quotes"})

    def _lost(self, text: str, messages: list[Message], tools: Any, turns: list[int], where: str) -> Iterator[str]:
        """What the template leaves out. Earlier reasoning is meant to go."""

        def is_written(said: Any) -> bool:
            if isinstance(said, list):
                return all(is_written(part.get("text", "")) for part in said)
            said = str(said).strip()
            return said in text or json.dumps(said, ensure_ascii=False)[1:-1] in text

        def is_the_same(messages: list[Message], tools: Any) -> bool:
            with contextlib.suppress(DataError):
                return self._render(messages, tools, where) == text
            return False

        if not all(is_written(one["content"]) for one in messages if one["role"] != "assistant"):
            yield "a message"
        last = messages[turns[-1]] if turns else {}
        thoughts = [last.get(key, "") for key in ("reasoning_content", "thinking")]
        if not all(
            map(is_written, thoughts + re.findall(r"(?s)^\s*(?:<think>)?(.*?)</think>", last.get("content", "")))
        ):
            yield "reasoning in the last answer"
        uncalled = [{key: value for key, value in one.items() if key != "tool_calls"} for one in messages]
        if uncalled != messages and is_the_same(uncalled, tools):
            yield "a tool call"
        if tools and is_the_same(messages, None):
            yield "a list of tools"

    def _escaped(self, value: Any, where: str) -> Any:
        """With a mark after the first character of each special token that is spelled out."""
        if isinstance(value, str):
            if not value.isascii() and (odd := re.search(f"[\ud800-\udfff{_HERE}{_QUOTE}]", value)):
                raise DataError(f"{where}: {odd[0]!a} is not a whole character. Mend or remove the row.")
            return self._special.sub(lambda found: found[0][0] + _QUOTE + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key, where): self._escaped(item, where) for key, item in value.items()}
        return [self._escaped(item, where) for item in value] if isinstance(value, list) else value

    def _at_once(self, text: str, messages: list[Message], tools: Any, turns: list[int], where: str) -> list[Span]:
        """The usual case, in one more rendering: each turn is its content, perhaps trimmed. Otherwise nothing."""
        marked = [one | {"content": _HERE} if number in turns else one for number, one in enumerate(messages)]
        frame = self._render(marked, tools, where).split(_HERE)
        if len(frame) != len(turns) + 1 or any(messages[turn].keys() - {*_TURN, "weight"} for turn in turns):
            return []
        for trim in (str, str.strip):
            pieces, spans = [frame[0]], []
            at = len(frame[0])
            for turn, after in zip(turns, frame[1:], strict=True):
                pieces += [content := trim(messages[turn]["content"]), after]
                spans.append((at, at + len(content)))
                at += len(content) + len(after)
            if "".join(pieces) == text:
                return spans
        return []

    def _alone(self, text: str, messages: list[Message], tools: Any, turn: int, where: str) -> Span:
        try:
            before, after = self._render([*messages[:turn], _TURN, *messages[turn + 1 :]], tools, where).split(_HERE)
        except (ValueError, DataError):  # It wants a tool's reply to follow a call. Perhaps it only ever appends.
            before, through = (
                self._render(messages[:turn], tools, where, True),
                self._render(messages[: turn + 1], tools, where),
            )
            after = text[len(through.rstrip()) :] if text.startswith(through) and through.startswith(before) else _HERE
        start = shared_length(text, before)
        shared = shared_length(text[start:][::-1], after[::-1])
        # A turn with reasoning or a call may open and close in its own way. No more than that may differ.
        if (
            (self._ending and self._ending in before[start:])
            or len(after) - shared > len(self._ending)
            or after == _HERE
        ):
            raise DataError(f"{where}: message {turn + 1} cannot be told apart in the template's text. {_OTHER}")
        if start < len(before) and self._header and (header := before.rfind(self._header)) >= 0:
            start = min(start, header + len(self._header))
        return start, len(text) - shared

    def _with_ending(self, text: str, end: int) -> int:
        if self._ending and text.startswith(self._ending, end):
            return end + len(self._ending)
        if any(
            token.start() < end <= token.end() for token in self._special.finditer(text, max(end - 64, 0), end + 64)
        ):
            return end  # The turn has its own ending, which the span reaches into.
        spaces = re.compile(r"\s*").match(text, end)
        token = self._added.match(text, spaces.end() if spaces else end)
        is_header = token and token[0] in self._user_header and token[0] not in self._ending
        return token.end() if token and not is_header else end

    def encode(self, batch: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each, and which of them are trained. A batch is spread over all cores."""
        encodings = self._backend.encode_batch([one.text for one in batch], add_special_tokens=False)
        return [self._tokens(one, encoding) for one, encoding in zip(batch, encodings, strict=True)]

    @cached_property
    def _literal(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that reads a special token only after a mark, and the true id for each of those."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        special = {number: token for number, token in backend.get_added_tokens_decoder().items() if token.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(_QUOTE + one.content, lstrip=one.lstrip, rstrip=one.rstrip, normalized=False)
                for one in special.values()
            ]
        )
        return backend, {backend.token_to_id(_QUOTE + token.content): number for number, token in special.items()}

    def _tokens(self, rendered: Rendered, encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        true_ids: dict[int, int] = {}
        if "quotes" in rendered.notes:
            backend, true_ids = self._literal
            encoding = backend.encode(rendered.text, add_special_tokens=False)
            if real := set(encoding.ids) & set(true_ids.values()) - {self._renderer.unk_token_id}:
                token = backend.id_to_token(min(real))
                raise DataError(
                    f"{rendered.where}: this tokenizer cannot keep {token} as text. Mend or remove the row."
                )
        ids = np.array([true_ids.get(one, one) for one in encoding.ids] if true_ids else encoding.ids, np.int64)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_added, trained = np.isin(ids, self._added_ids), np.zeros(len(ids), bool)
        for start, end in rendered.spans:  # A header's token may have swallowed a space of the text.
            trained |= (starts < end) & (ends > start) & ~(is_added & (starts < start))
        return ids, trained


def _dated(template: Any) -> Any:
    """A template that wrote today's date would change a run's tokens overnight."""
    if isinstance(template, dict):
        return {name: _dated(one) for name, one in template.items()}
    day = datetime.datetime(2024, 7, 26)
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(day.strftime(call[2])), template)


def _any_of(texts: Any) -> re.Pattern[str]:
    """Tokens of white space alone are no markers."""
    return re.compile("|".join(map(re.escape, sorted(filter(str.strip, texts), key=len, reverse=True))) or "(?!)")
