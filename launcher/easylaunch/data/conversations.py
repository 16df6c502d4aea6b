"""Reads a row of chat or preference data, in any of the usual forms, as OpenAI's messages."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from easylaunch.data.readers import find_column
from easylaunch.errors import DataError

Message = dict[str, Any]

_BESIDE = {"system": ("system", "system_prompt"), "tools": ("tools",), "history": ("history",)}
_PROMPT = {"input": ("input", "context"), "prompt": ("instruction", "question", "prompt")}
CHAT_COLUMNS = {
    **_BESIDE,
    "messages": ("messages", "conversations", "conversation"),
    "completion": ("completion", "output", "response", "answer"),
    **_PROMPT,
}
PAIR_COLUMNS = {
    **_BESIDE,
    "input": _PROMPT["input"],
    "prompt": ("conversations", *_PROMPT["prompt"]),
    "rejected": ("rejected",),
    "chosen": ("chosen",),
}
"""The names that each part of a row is looked for under."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The assistant turns that count."""
    tools: list[Any] | None = None
    form: str = "messages"
    """Or "strings", if it came as a prompt and an answer; or "joined", if as one text that no template can split."""


@dataclass(frozen=True)
class Row:
    where: str
    cells: Any
    columns: Mapping[str, tuple[str, ...]]

    def __getitem__(self, part: str) -> Any:
        values = (self.cells[found] for name in self.columns[part] if (found := find_column(self.cells, name)))
        return next((value for value in values if value is not None), None)

    def fault(self, what: str, advice: str = "Mend or remove the row.") -> DataError:
        return DataError(f"{self.where}: {what}. {advice}")

    def lacks(self, what: str, example: str) -> DataError:
        has = ", ".join(f"{name} (null)" if value is None else name for name, value in self.cells.items())
        return self.fault(f"no {what}; the row has {has or 'no column'}", f"Mend it, or set data.columns {example}.")


def chat(row: Row) -> list[Conversation]:
    row = _checked(row, {"messages": row.cells} if isinstance(row.cells, list) else row.cells)
    if row["messages"] not in (None, ""):
        prompt, answer = [], _messages(row["messages"], row)
    elif (prompt := _prompt(row)) and row["completion"] is not None:
        answer = _answer(row["completion"], row)
    else:
        raise row.lacks("messages, and no prompt with a completion", "prompt=NAME completion=NAME")
    are_strings = len(prompt) == 1 and not _as_messages(row["prompt"]) and not find_column(row.cells, "instruction")
    return [_conversation(prompt, answer, row, "strings" if are_strings else "messages")]


def pair(row: Row) -> list[Conversation]:
    """The chosen and the rejected conversation, which share their prompt."""
    row = _checked(row, row.cells)
    if row["chosen"] is None or row["rejected"] is None:
        raise row.lacks("chosen and rejected answers", "prompt=NAME chosen=NAME rejected=NAME")
    prompt, answers = _prompt(row), [_answer(row[side], row) for side in ("chosen", "rejected")]
    are_strings = not any(_as_messages(row[side]) for side in ("chosen", "rejected"))
    form = "strings" if are_strings and not _as_messages(row["prompt"]) else "messages"
    if are_strings and not prompt:
        texts = [answer[0]["content"] for answer in answers]
        # The space before the first word that differs belongs to that word.
        shared = re.sub(r" ?\S*\Z", "", os.path.commonprefix(texts)) or os.path.commonprefix(texts)
        prompt, form = [{"role": "user", "content": shared}] if shared else [], "joined"
        answers = [[{"role": "assistant", "content": text[len(shared) :]}] for text in texts]
    elif any(answer[0]["role"] != "assistant" for answer in answers):  # They hold the prompt, whatever else does.
        length = len(os.path.commonprefix([[repr(turn) for turn in answer[:-1]] for answer in answers]))
        prompt, answers = answers[0][:length], [answer[length:] for answer in answers]
    if not prompt or any(answer[0]["role"] != "assistant" for answer in answers):
        raise row.fault("chosen and rejected must be assistant turns after one shared prompt")
    return [_conversation(prompt, answer, row, form) for answer in answers]


def _checked(row: Row, cells: Any) -> Row:
    if not isinstance(cells, dict):
        raise row.fault(f"the row is {_shown(cells)}", 'Write an object, such as {"messages": [...]}.')
    return Row(row.where, cells, row.columns)


def _conversation(prompt: list[Message], answer: list[Message], row: Row, form: str) -> Conversation:
    system = _text(row["system"], row)
    if system and not any(message["role"] == "system" for message in [*prompt, *answer][:1]):
        prompt, form = [{"role": "system", "content": system}, *prompt], form.replace("strings", "messages")
    turns = enumerate(answer, len(prompt))
    trained = [number for number, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    tools = _parsed(row["tools"] or None)
    if tools is not None and not isinstance(tools, list):
        raise row.fault(f"tools is {_shown(tools)}, not a list")
    return Conversation([*prompt, *answer], trained, [_parsed(tool) for tool in tools or ()] or None, form)


def _prompt(row: Row) -> list[Message]:
    if messages := _as_messages(row["prompt"]):
        return _messages(messages, row)
    history = _parsed(row["history"] or [])
    if not isinstance(history, list) or any(not isinstance(turn, list) or len(turn) != 2 for turn in history):
        raise row.fault(f"history is {_shown(history)}, not a list of [question, answer]")
    text = "\n\n".join(filter(None, [_text(row["prompt"], row), _text(row["input"], row)]))
    texts = [*(_text(one, row) for turn in history for one in turn), text] if text else []
    return [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(texts)]


def _answer(value: Any, row: Row) -> list[Message]:
    return _messages(_as_messages(value) or [{"role": "assistant", "content": value}], row)


def _is_message(value: Any) -> bool:
    forms = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
    return isinstance(value, dict) and any(keys <= value.keys() for keys in forms)


def _parsed(value: Any) -> Any:
    """A table's cell, or a tool call, may hold a list or an object as JSON."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_messages(value: Any) -> list[Any] | None:
    """None for text, also if that is JSON of another kind."""
    parsed = [value] if isinstance(value, dict) else _parsed(value)
    is_list = isinstance(parsed, list) and parsed and _is_message(parsed[0])
    return parsed if is_list else None


def _messages(value: Any, row: Row) -> list[Message]:
    if not isinstance(value := _parsed(value), list):
        raise row.fault(f"the messages are {_shown(value)}, not a list")
    return [_message(one, row) for one in value]


def _message(given: Any, row: Row) -> Message:
    if not isinstance(given, dict) or (written := given.get("role") or given.get("from")) is None:
        raise row.fault(f"the message {_shown(given)} has no role", 'Write {"role": "user", "content": "..."}.')
    if (role := _ROLES.get(str(written).strip().lower())) is None:
        raise row.fault(
            f"unknown role {json.dumps(written, default=str)}", "Roles are system, user, assistant and tool."
        )
    content = given.get("content") if given.get("content") is not None else given.get("value")
    calls = _parsed(given.get("tool_calls") or given.get("function_call") or [])
    if written == "function_call":
        calls, content = _parsed(content), None
    if content is None and not calls and not given.keys() & {"content", "value"}:
        raise row.fault(f"the message {_shown(given)} has no content")
    message = {"role": role, "content": _text(content, row)}
    message |= {key: given[key] for key in (*_PASSED_ON, "weight") if given.get(key) not in (None, "")}
    calls = [_call(one, row) for one in (calls if isinstance(calls, list) else [calls])]
    return message | ({"tool_calls": calls} if calls else {})


def _call(given: Any, row: Row) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.fault(f"the tool call {_shown(given)} names no function")
    if not isinstance(arguments := _parsed(function.get("arguments") or {}), dict):
        raise row.fault(f"the arguments of {function['name']} are {_shown(arguments)}, not a JSON object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": given["id"]} if given.get("id") else {})


def _text(value: Any, row: Row) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, list):
        raise row.fault(f"{_shown(value)} is not text")
    texts = [part.get("text") if isinstance(part, dict) else part for part in value]
    for part, text in zip(value, texts, strict=True):
        if not isinstance(text, str):
            raise row.fault(f"the content part {_shown(part)} is not text")
    return "".join(texts)  # type: ignore[arg-type]


def _shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]
