"""From a text, a conversation or ids to the prompt's tokens, encoded as in training."""

import numbers
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from easylaunch.data.chat import ChatEncoder
from easylaunch.data.images.sight import Sight
from easylaunch.data.messages import are_messages, messages, shown
from easylaunch.data.tokenizer import Tokenizer
from easylaunch.errors import DataError, UsageError
from easylaunch.generation.settings import Illustrated
from easylaunch.models.settings.vision import IMAGE, VisionLanguage

Prompt = str | Sequence[dict[str, Any]] | Sequence[int]


MOST_IMAGES = 64
_decoding = threading.Lock()
"""A small file may decode to most of a gigabyte, so a server's requests take turns."""


class Encoded(NamedTuple):
    ids: list[int]
    ending: int | str | None = None
    """The token or the text that ends the assistant's turn, for a conversation."""
    is_chat: bool = False
    pixels: Callable[[], Any] = lambda: None
    """Gives the tiles of its images."""


class Prompts:
    def __init__(self, tokenizer: Tokenizer, shape: Any = None) -> None:
        self._tokenizer, self._shape = tokenizer, shape if isinstance(shape, VisionLanguage) else None

    @cached_property
    def chat(self) -> ChatEncoder:
        if not self._tokenizer.chat_template:
            raise UsageError("The model has no chat template. Give it plain text, or set --data.chat_template.")
        return ChatEncoder(self._tokenizer, self._tokenizer.chat_template, IMAGE if self._shape else None)

    def __call__(self, prompt: Any, where: str, folder: str | None = None) -> Encoded:
        """The paths of images are relative to `folder`. With none, they are refused."""
        prompt, images = prompt if isinstance(prompt, Illustrated) else (prompt, [])
        if images and not (self._shape and are_messages(prompt)):
            raise UsageError(
                f"{where} has an image, which needs a vision_language model with a chat template. Remove it."
            )
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            return Encoded(self._text(prompt, where))
        if not isinstance(prompt, list | tuple) or not prompt:
            raise UsageError(f"{where}: {shown(prompt)} is no prompt. Give a text, or a list of messages or of ids.")
        if are_messages(list(prompt)):
            return self._conversation(list(prompt), images, where, folder)
        size = self._tokenizer.size
        if odd := [one for one in prompt if not isinstance(one, numbers.Integral) or not 0 <= int(one) < size]:
            raise UsageError(f"{where}: {shown(odd[0])} is no message, and no token id below {size}. Mend it.")
        return Encoded(list(map(int, prompt)))

    def _text(self, text: str, where: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{where}: {text[error.start]!a} is not a whole character. Give UTF-8 text.") from None
        tokenizer = self._tokenizer
        ids = [tokenizer.bos_id] * (tokenizer.bos_id is not None) + tokenizer.encode([text])[0].tolist()
        if not ids and tokenizer.eos_id is None:
            raise UsageError(f"{where} is empty, and the tokenizer has no token that starts a text. Give a prompt.")
        return ids or [tokenizer.eos_id]  # In training, that came before each document.

    def _conversation(self, turns: list[Any], images: list[Any], where: str, folder: str | None) -> Encoded:
        try:
            turns = messages(turns)
            if self._shape and (images or any("images" in turn for turn in turns)):
                return self._illustrated(Sight(self._shape, self.chat), turns, images, where, folder)
            ids = self.chat.prompt(turns, where)
        except ValueError as error:
            raise UsageError(f"{where}: {error}.") from None
        except DataError as error:
            raise UsageError(str(error).partition(" Mend ")[0]) from None
        return Encoded(ids or self._text("", where), self.chat.end_of_turn, is_chat=True)

    def _illustrated(
        self, sight: Sight, turns: list[Any], images: list[Any], where: str, folder: str | None
    ) -> Encoded:
        turns, found = sight.found(turns, images, where, folder)
        if len(found) > MOST_IMAGES:
            raise UsageError(f"{where} has {len(found):,} images. Give at most {MOST_IMAGES}.")
        sight.check(ids := self.chat.prompt(turns, where), found, where)
        pictures = [one.measured() for one in found]

        @cache
        def pixels() -> np.ndarray:
            with _decoding:
                return np.concatenate(list(map(sight.tiling.tiles, pictures)))

        return Encoded(sight.expanded(np.array(ids), pictures)[0].tolist(), self.chat.end_of_turn, True, pixels)
