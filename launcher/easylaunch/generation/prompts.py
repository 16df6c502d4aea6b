"""Encodes a text, a conversation or token ids as a prompt, in the same way as training."""

import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from easylaunch.data.chat.encoder import ChatEncoder
from easylaunch.data.chat.messages import are_messages, messages
from easylaunch.data.chat.tools import as_functions, tool_list
from easylaunch.data.fields import TEMPLATE_KWARGS, Findings, shown
from easylaunch.data.images.image_tokens import ImageTokens
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.errors import DataError, UsageError
from easylaunch.generation.settings import ChatPrompt
from easylaunch.models.families import why_no_images
from easylaunch.models.settings.vision import IMAGE, VisionLanguage
from easylaunch.runs.record import RunRecord

Prompt = str | Sequence[dict[str, Any]] | Sequence[int]


MOST_IMAGES = 64
_decoding = threading.Lock()
"""A small image file may decode to almost a gigabyte, so a server's requests decode one at a time."""


class Encoded(NamedTuple):
    ids: list[int]
    ending: int | str | None = None
    """The token or the text that ends the assistant's turn, for a conversation."""
    is_chat: bool = False
    pixels: Callable[[], Any] = lambda: None
    """Returns the tiles of the prompt's images."""
    tools: list[Any] | None = None
    """The tools that the reply may call, in OpenAI's format."""
    one_call: bool = False


class PromptDefaults(NamedTuple):
    """How a run's training rows were encoded. Its prompts are encoded the same way."""

    template_kwargs: Mapping[str, Any] | None = None
    parse: bool = False
    """Whether text that spells a special token is encoded as that token."""

    @classmethod
    def of(cls, record: RunRecord) -> "PromptDefaults":
        return cls(record.chat_template_kwargs, record.parses_special_tokens)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, model_config: Any = None) -> None:
        self.defaults = PromptDefaults()
        """Set this before encoding the first prompt."""
        self._tokenizer = tokenizer
        self._vision_config = model_config if isinstance(model_config, VisionLanguage) else None
        self._why_no_images = why_no_images(model_config)

    @cached_property
    def chat(self) -> ChatEncoder:
        if not self._tokenizer.chat_template:
            raise UsageError("The model has no chat template. Give it plain text, or set --data.chat_template.")
        return ChatEncoder(
            self._tokenizer, self._tokenizer.chat_template, IMAGE if self._vision_config else None, self.defaults.parse
        )

    def __call__(self, prompt: Any, where: str, folder: str | None = None) -> Encoded:
        """Encodes `prompt`. Image paths are relative to `folder`, and are refused if it is None."""
        chat_prompt = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt(prompt)
        prompt = chat_prompt.messages
        if (chat_prompt.tools or chat_prompt.template_kwargs) and not are_messages(prompt):
            name = "tools" if chat_prompt.tools else TEMPLATE_KWARGS
            raise UsageError(f"{where} has {name}, which only a chat template reads. Give messages, or remove that.")
        if chat_prompt.images and not (self._vision_config and are_messages(prompt)):
            fault = f"{where} has an image, which needs a vision_language model with a chat template"
            raise UsageError(f"{fault}{self._why_no_images}. Remove it.")
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            return Encoded(self._text(prompt, where))
        if not isinstance(prompt, list | tuple) or not prompt:
            raise UsageError(f"{where}: {shown(prompt)} is no prompt. Give a text, or a list of messages or of ids.")
        if are_messages(list(prompt)):
            try:
                tools = as_functions(tool_list(chat_prompt.tools))
            except ValueError as error:
                raise UsageError(f"{where}: {error}.") from None
            encoded = self._conversation(chat_prompt._replace(tools=tools), where, folder)
            return encoded._replace(tools=tools, one_call=chat_prompt.one_call)
        size = self._tokenizer.size
        if invalid := [one for one in prompt if not isinstance(one, numbers.Integral) or not 0 <= int(one) < size]:
            raise UsageError(f"{where}: {shown(invalid[0])} is no message, and no token id below {size}. Mend it.")
        return Encoded(list(map(int, prompt)))

    def _text(self, text: str, where: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{where}: {text[error.start]!a} is not a whole character. Give UTF-8 text.") from None
        tokenizer = self._tokenizer
        ids = tokenizer.encode([text], self.defaults.parse)[0].tolist()
        if tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
            ids.insert(0, tokenizer.bos_id)
        if not ids and tokenizer.eos_id is None:
            raise UsageError(f"{where} is empty, and the tokenizer has no token that starts a text. Give a prompt.")
        return ids or [tokenizer.eos_id]  # In training, EOS came before each document.

    def _conversation(self, chat_prompt: ChatPrompt, where: str, folder: str | None) -> Encoded:
        try:
            chat = self.chat.with_kwargs(
                {**(self.defaults.template_kwargs or {}), **(chat_prompt.template_kwargs or {})}, where
            )
            turns = messages(list(chat_prompt.messages), Findings())
            if self._vision_config and (chat_prompt.images or any("images" in turn for turn in turns)):
                return self._with_images(
                    ImageTokens(self._vision_config, chat), chat, chat_prompt._replace(messages=turns), where, folder
                )
            if self._why_no_images and any("images" in turn for turn in turns):
                raise ValueError(f"a message has an image, which the model cannot see{self._why_no_images}")
            ids = chat.prompt(turns, where, chat_prompt.tools)
        except ValueError as error:
            raise UsageError(f"{where}: {error}.") from None
        except DataError as error:
            raise UsageError(str(error).partition(" Mend ")[0]) from None
        return Encoded(ids or self._text("", where), chat.end_of_turn, is_chat=True)

    def _with_images(
        self, image_tokens: ImageTokens, chat: ChatEncoder, chat_prompt: ChatPrompt, where: str, folder: str | None
    ) -> Encoded:
        turns, found = image_tokens.found(chat_prompt.messages, chat_prompt.images, where, folder)
        if len(found) > MOST_IMAGES:
            raise UsageError(f"{where} has {len(found):,} images. Give at most {MOST_IMAGES}.")
        ids = chat.prompt(turns, where, chat_prompt.tools)
        image_tokens.check(ids, found, where)
        pictures = [one.measured() for one in found]

        @cache
        def pixels() -> np.ndarray:
            with _decoding:
                return np.concatenate(list(map(image_tokens.tiling.tiles, pictures)))

        return Encoded(image_tokens.expanded(np.array(ids), pictures)[0].tolist(), chat.end_of_turn, True, pixels)
