"""Tokenizes conversations. `renderer.py` makes the text, which is tokenized whole; `loss_mask.py` decides the mask."""

import contextlib
import copy
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from easylaunch.data.chat.conversations import Conversation
from easylaunch.data.chat.loss_mask import Span, add_turn_markers, answer_spans, token_mask
from easylaunch.data.chat.messages import Message
from easylaunch.data.chat.omissions import CHANGE_TEMPLATE, check_omissions, omits_reasoning
from easylaunch.data.chat.renderer import QUOTE, ChatRenderer, RenderedChat
from easylaunch.data.chat.tools import as_functions, with_call_ids
from easylaunch.data.fields import Findings
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.errors import DataError

_MOST_VARIANTS = 64


class Rendered(NamedTuple):
    """A conversation that is ready to be tokenized."""

    text: str
    spans: list[Span]
    """The character ranges to train on."""
    where: str
    notes: set[str]
    """Names of warnings for the user. With "quotes", each real special token in `text` has `QUOTE` before it."""


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: Any, image: str | None = None, parse: bool = False) -> None:
        """`image` is the image placeholder token, for a model that takes images.

        With `parse`, a special token that a message spells out is encoded as that token.
        """
        spec = json.loads(tokenizer.for_transformers.backend_tokenizer.to_str())
        self._tokenizer = tokenizer
        self._renderer = ChatRenderer(tokenizer, spec["added_tokens"], template, image, parse)
        self._variants: dict[str, ChatEncoder] = {}
        self.added = self._renderer.added
        self._added_ids = np.array(list(self.added.values()))
        for token in spec["added_tokens"]:
            if token["id"] == self._renderer.closing_id:
                token["special"] = True
        # The template writes BOS if it wants one. The post-processor would also trim spaces off the offsets.
        spec |= {"post_processor": None, "truncation": None, "padding": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))

    def with_kwargs(self, kwargs: Mapping[str, Any], where: str) -> "ChatEncoder":
        """An encoder that passes these variables to its template, except those that the template never names."""
        if not kwargs:
            return self
        self._renderer.check_kwargs(kwargs, where)
        used = {name: value for name, value in kwargs.items() if self.reads(name)}
        key = repr(used)
        if (variant := self._variants.get(key)) is None:
            variant = copy.copy(self)
            variant._renderer = self._renderer.with_kwargs(used, where)
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            self._variants[key] = variant
        return variant

    def reads(self, variable: str) -> bool:
        """Whether the template names this variable."""
        return self._renderer.reads(variable)

    @property
    def end_of_turn(self) -> int | str | None:
        """What generation should stop at: a token, or text where the template ends a turn with no token."""
        turn_format = self._renderer.turn_format
        ending = turn_format.second_ending or turn_format.ending or turn_format.next_header
        if not ending:
            return self._tokenizer.eos_id
        token = self._renderer.added_pattern.search(ending)
        return self.added[token[0]] if token else ending.strip()

    def markers(self) -> dict[str, int]:
        """The added tokens that the template writes."""
        tokens = self._renderer.added_pattern.findall(self._renderer.one_exchange())
        return {token: self.added[token] for token in tokens}

    def render(self, conversation: Conversation, where: str, findings: Findings) -> Rendered:
        """Renders a conversation for training, and finds the spans of its loss mask."""
        chat = RenderedChat(self._renderer, *self._prepare(conversation.messages, conversation.tools, where), where)
        turns = conversation.trained
        answers = answer_spans(chat, turns, findings)
        check_omissions(chat, turns, findings)
        notes = set()
        if conversation.form == "joined":
            notes.add("joined")
        if turns and omits_reasoning(chat, turns[-1]):
            notes.add("reasoning")
        if any(start == end for start, end in answers):
            notes.add("empty")
        text, spans = add_turn_markers(chat, answers, findings)
        return self._move_quotes(Rendered(text, spans, where, notes))

    def encode(self, batch: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's token ids and loss mask. The tokenizer spreads the batch over all cores."""
        encodings = self._backend.encode_batch([rendered.text for rendered in batch], add_special_tokens=False)
        return [self._ids_and_mask(rendered, encoding) for rendered, encoding in zip(batch, encodings, strict=True)]

    def prompt(self, messages: list[Message], where: str, tools: list[Any] | None = None) -> list[int]:
        """The ids up to the start of the assistant's next turn."""
        [(ids, _)] = self.encode([self.render_whole(messages, tools, where, prompt=True)])
        return list(ids.tolist())

    def render_whole(self, messages: list[Message], tools: list[Any] | None, where: str, prompt: bool) -> Rendered:
        """Renders messages with no loss mask. With `prompt`, the header of the assistant's next turn follows."""
        messages, tools = self._prepare(messages, tools, where)
        text = self._renderer.render(messages, tools, where, prompt=prompt)
        if tools and text == self._renderer.render(messages, None, where, prompt=prompt):
            raise DataError(f"{where}: the chat template leaves out the list of tools. {CHANGE_TEMPLATE}.")
        return self._move_quotes(Rendered(text, [], where, set()))

    def ids_of(self, text: str) -> list[int]:
        """Encodes text in which spelled-out special tokens are real ones."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def renders_like_0_1(self, conversation: Conversation, base: "ChatEncoder", where: str) -> bool:
        """Whether version 0.1 rendered the same text. It left tools and calls unconverted.

        `base` is this encoder without template variables, which version 0.1 did not pass.
        """
        messages = self._renderer.prepare(conversation.messages, where)
        tools = self._renderer.escape(conversation.tools, where)
        with contextlib.suppress(DataError):
            old_text = base._renderer.apply_template(messages, tools, where)
            return old_text == self._renderer.render(with_call_ids(messages), as_functions(tools), where)
        return False

    def _prepare(self, messages: list[Message], tools: list[Any] | None, where: str) -> tuple[list[Message], Any]:
        """The messages and the tools, escaped and in OpenAI's format."""
        return self._renderer.prepare(with_call_ids(messages), where), self._renderer.escape(as_functions(tools), where)

    def _move_quotes(self, rendered: Rendered) -> Rendered:
        """Moves each `QUOTE` out of the quoted special tokens, and puts one before each real special token."""
        text, spans, where, notes = rendered
        if QUOTE not in text:
            return rendered
        pattern = re.compile(f"{QUOTE}|({self._renderer.special_pattern.pattern})")

        def moved(text: str) -> str:
            return pattern.sub(lambda found: QUOTE + found[1] if found[1] else "", text)

        spans = [(len(moved(text[:start])), len(moved(text[:end]))) for start, end in spans]
        return Rendered(moved(text), spans, where, notes | {"quotes"})

    @cached_property
    def _quoting_backend(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that reads a special token only after `QUOTE`, and a map from those ids to the real ones."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        special = {token_id: token for token_id, token in backend.get_added_tokens_decoder().items() if token.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(QUOTE + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in special.values()
            ]
        )
        return backend, {backend.token_to_id(QUOTE + token.content): token_id for token_id, token in special.items()}

    def _ids_and_mask(self, rendered: Rendered, encoding: Any) -> tuple[np.ndarray, np.ndarray]:
        if "quotes" in rendered.notes:
            backend, real_ids = self._quoting_backend
            encoding = backend.encode(rendered.text, add_special_tokens=False)
            if unquoted := set(encoding.ids) & (set(real_ids.values()) - {self._renderer.unk_id}):
                token = backend.id_to_token(min(unquoted))
                raise DataError(
                    f"{rendered.where}: this tokenizer cannot keep {token} as text. Mend or remove the row."
                )
            ids = np.array([real_ids.get(token_id, token_id) for token_id in encoding.ids], np.int64)
        else:
            ids = np.array(encoding.ids, np.int64)
        return ids, token_mask(rendered.spans, encoding.offsets, np.isin(ids, self._added_ids))
