"""Finds the conversation, or the pair of them, in a row of any of the usual forms. A fault is a ValueError."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from easylaunch.data.messages import Message, are_messages, is_absent, messages, parsed, shown, text
from easylaunch.data.prefixes import shared_length
from easylaunch.data.readers import find_column

_SHARED = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "images": ("images", "image"),
    "messages": ("messages", "conversations", "conversation"),
    "input": ("input", "context"),
    "prompt": ("instruction", "question", "prompt"),
}
CHAT_COLUMNS = _SHARED | {"completion": ("output", "response", "answer", "completion")}
PAIR_COLUMNS = _SHARED | {"rejected": ("non_preferred_output", "rejected"), "chosen": ("preferred_output", "chosen")}
"""The names that each part of a row is looked for under."""


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The assistant turns that count."""
    tools: list[Any] | None = None
    form: str = "messages"
    """Or "strings", if it came as a prompt and an answer; or "joined", if as one text that no template can split."""
    images: tuple[Any, ...] = ()
    """Those that the row has beside its messages."""


class Row:
    def __init__(self, cells: Any, columns: Mapping[str, tuple[str, ...]], from_table: bool) -> None:
        if not isinstance(cells, dict):
            raise ValueError(f'the row is {shown(cells)}, not an object such as {{"messages": [...]}}')
        # OpenAI's pairs have their messages and tools inside `input`.
        self.cells = cells | cells["input"] | {"input": None} if isinstance(cells.get("input"), dict) else cells
        self.columns, self.from_table = columns, from_table

    def has(self, *parts: str) -> bool:
        return any(find_column(self.cells, name) for part in parts for name in self.columns[part])

    def values(self, part: str) -> list[Any]:
        """A table's cell may hold messages as JSON. Elsewhere, text that looks like them is text."""
        found = (self.cells[column] for name in self.columns[part] if (column := find_column(self.cells, name)))
        present = [value for value in found if not is_absent(value)]
        return [parsed(value) if self.from_table and are_messages(parsed(value)) else value for value in present]

    def __getitem__(self, part: str) -> Any:
        values = self.values(part)
        filled = [value for value in values if value not in ("", [])]
        if any(value != filled[0] for value in filled):
            raise ValueError(f"two columns could be the {part}. Name one, as in data.columns {part}=NAME")
        return next(iter(filled or values), None)

    def lacks(self, what: str, example: str) -> ValueError:
        has = ", ".join(f"{name} (null)" if is_absent(value) else name for name, value in self.cells.items())
        return ValueError(f"no {what}; the row has {has or 'no column'}. Mend it, or set data.columns {example}")


def chat(row: Row) -> list[Conversation]:
    whole = messages(parsed(row["messages"])) if row["messages"] not in (None, "") else None
    if whole is not None and (not whole or whole[-1]["role"] == "assistant" or not row["completion"]):
        return [_conversation([], whole, row, "messages")]
    if not (prompt := _prompt(row)) or row["completion"] is None:
        raise row.lacks("messages, and no prompt with a completion", "prompt=NAME completion=NAME")
    answer = _answer(row["completion"])
    answer = answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer
    return [_conversation(prompt, answer, row, _form(row, row["completion"]))]


def pair(row: Row) -> list[Conversation]:
    """The chosen and the rejected conversation, which share their prompt."""
    given, example = [row["chosen"], row["rejected"]], "prompt=NAME chosen=NAME rejected=NAME"
    if None in given:
        raise row.lacks("chosen and rejected answers", example)
    answers, form = list(map(_answer, given)), _form(row, *given)
    length = shared_length(*([repr(turn) for turn in answer[:-1]] for answer in answers))
    if any(turn["role"] == "user" for turn in answers[0][:length]):  # They hold the prompt, whatever else does.
        prompt, answers = answers[0][:length], [answer[length:] for answer in answers]
        earlier = next((messages(value) for value in row.values("prompt") if are_messages(value)), [])
        prompt = prompt if all(turn in prompt for turn in earlier) else earlier + prompt
    elif any(map(are_messages, given)) or row.has("messages", "prompt", "input"):
        prompt = _prompt(row)
    else:
        texts = [answer[0]["content"] for answer in answers]
        alike = texts[0][: shared_length(*texts)]
        # The space before the first word that differs belongs to that word.
        shared = re.sub(r" ?\S*\Z", "", alike) or alike
        prompt, form = [{"role": "user", "content": shared}] if shared else [], "joined"
        answers = [[{"role": "assistant", "content": one[len(shared) :]}] for one in texts]
    if not prompt:
        raise row.lacks("prompt", example)
    if any(answer[0]["role"] != "assistant" for answer in answers):
        raise ValueError("chosen and rejected must be assistant turns after one shared prompt")
    return [_conversation(prompt, answer, row, form) for answer in answers]


def _form(row: Row, *answers: Any) -> str:
    has_turns = row.has("system", "history", "messages") or any(map(are_messages, [*row.values("prompt"), *answers]))
    return "messages" if has_turns or find_column(row.cells, "instruction") else "strings"


def _conversation(prompt: list[Message], answer: list[Message], row: Row, form: str) -> Conversation:
    if (system := text(row["system"])) and not any(turn["role"] == "system" for turn in [*prompt, *answer][:1]):
        prompt = [{"role": "system", "content": system}, *prompt]
    turns = enumerate(answer, len(prompt))
    trained = [number for number, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    if not isinstance(tools := parsed(row["tools"] or []), list):
        raise ValueError(f"tools is {shown(tools)}, not a list")
    cells = [parsed(value) for value in row.values("images") if value != ""]
    images = tuple(one for cell in cells for one in (cell if isinstance(cell, list) else [cell]))
    return Conversation([*prompt, *answer], trained, list(map(parsed, tools)) or None, form, images)


def _prompt(row: Row) -> list[Message]:
    """Several columns of text are joined, but for those that another already holds."""
    values = [*row.values("prompt"), *row.values("input")]
    if listed := [value for value in (parsed(row["messages"]), *values) if are_messages(value)]:
        turns = messages(listed[0])
    else:
        history = parsed(row["history"] or [])
        if not isinstance(history, list) or any(not isinstance(turn, list) or len(turn) != 2 for turn in history):
            raise ValueError(f"history is {shown(history)}, not a list of [question, answer]")
        said = [*(text(one) for turn in history for one in turn), ""]
        turns = [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(said)]
    pieces = [turns[-1]["content"]] if turns[-1]["content"] else []
    for piece in filter(
        None, (text(value) for value in row.values("prompt") if not listed and not are_messages(value))
    ):
        pieces += [] if any(piece in other or other in piece for other in pieces) else [piece]
    inputs = dict.fromkeys(text(value) for value in row.values("input") if not are_messages(value))
    pieces += [piece for piece in inputs if piece and not (listed and piece in turns[-1]["content"])]
    turns[-1]["content"] = "\n\n".join(pieces)
    return turns if listed or pieces else []


def _answer(value: Any) -> list[Message]:
    return messages(value if are_messages(value) else {"role": "assistant", "content": value})
