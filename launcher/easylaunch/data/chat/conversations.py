"""Extracts the conversation, or the preference pair, from a row in any common format. A bad row raises ValueError."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from easylaunch.data.chat.messages import (
    Message,
    are_messages,
    from_python,
    is_absent,
    messages,
    parsed,
    shared_length,
    text,
)
from easylaunch.data.chat.tools import tool_list
from easylaunch.data.fields import OTHER_ANSWERS, TEMPLATE_KWARGS, Findings, find_column, is_empty, shown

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
"""The column names to look for, for each part of a row."""
PROMPT_COLUMNS = _SHARED | {"prompt": ("problem", *_SHARED["prompt"])}
UNPAIRED_COLUMNS = CHAT_COLUMNS | {"label": ("kto_tag", "label")}
LABELLED_COLUMNS = CHAT_COLUMNS | {"text": ("sentence", "content", "text"), "label": ("labels", "label")}
_USUAL = {name for names in (CHAT_COLUMNS | PAIR_COLUMNS).values() for name in names}
_LISTS = ("messages", "tools", "history", "images")
_TEXT_OR_MESSAGES = ("prompt", "input", "completion", "chosen", "rejected")
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*['"](role|from|content|value)['"]\s*:""")


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The indices of the assistant turns to train on."""
    tools: list[Any] | None = None
    form: str = "messages"
    """How the row gave it: as "messages"; "strings", a prompt and an answer; "joined" into one text; or a "text"."""
    images: tuple[Any, ...] = ()
    """The images in the row's own image column, outside its messages."""
    template_kwargs: dict[str, Any] | None = None


class Row:
    def __init__(
        self, cells: Any, columns: Mapping[str, tuple[str, ...]], from_table: bool, findings: Findings
    ) -> None:
        if not isinstance(cells, dict):
            raise ValueError(f'the row is {shown(cells)}, not an object such as {{"messages": [...]}}')
        self.cells = dict(findings.kept(cells))
        self.columns = dict(columns)
        self.findings = findings
        self.used = set[str]()
        """The fields that have been read, beside those of `columns`."""
        if isinstance(inner := self.cells.get("input"), dict) and self._holds_parts(inner):
            self.cells |= findings.kept(inner) | {"input": None}
        for part, names in OTHER_ANSWERS.items():
            if part in columns and not self.has(part) and (name := next(filter(self.name_of, names), None)):
                self.columns[part] = (name,)
                findings.changes.append(f"{name} is now read")
        self._parse_cells(from_table)

    def _holds_parts(self, inner: dict[str, Any]) -> bool:
        """Whether `input` holds the row's parts, as OpenAI's pairs do. Any other object there is prompt text."""
        names = [name for names in self.columns.values() for name in names]
        found = {key: name for name in names if (key := find_column(inner, name))}
        if found.keys() == inner.keys() and not any(key in self.cells for key in found):
            return True
        return any(name not in _USUAL or name in _SHARED["messages"] for name in found.values())

    def _parse_cells(self, from_table: bool) -> None:
        """Parses cells that hold lists or messages as JSON or in Python's syntax, as a table's cells may.

        Outside a table, a single text that looks like messages stays text, since a model may be taught to generate
        them.
        """
        for key in self.names(*_LISTS):
            if isinstance(parsed(cell := self.cells[key]), str) and (found := from_python(cell)) is not cell:
                self.cells[key] = found
                self.findings.changes.append(f"{key} is now read as a Python list")
        texts = {key: cell for key in self.names(*_TEXT_OR_MESSAGES) if isinstance(cell := self.cells[key], str)}
        if not from_table and sum(cell[:1] == "[" and bool(_LIKE_MESSAGES.match(cell)) for cell in texts.values()) < 2:
            return
        for key, cell in texts.items():
            if are_messages(found := from_python(parsed(cell))):
                self.cells[key] = found
                if not (from_table and are_messages(parsed(cell))):
                    self.findings.changes.append(f"{key} is now read as messages, and not as text")
            elif isinstance(found, str) and (start := _LIKE_MESSAGES.match(cell)) and start[1]:
                self.findings.refusals.append(f"{key} starts as a list of messages, but is not a whole one. Mend it.")

    def name_of(self, wanted: str) -> str | None:
        return find_column(self.cells, wanted)

    def names(self, *parts: str) -> list[str]:
        """The row's column names for these parts."""
        return [key for part in parts for name in self.columns.get(part, ()) if (key := self.name_of(name))]

    def note_unused(self) -> None:
        self.findings.add_unused(self.cells.keys() - self.used - {*self.names(*self.columns)})

    def has(self, *parts: str) -> bool:
        return bool(self.names(*parts))

    def values(self, part: str) -> list[Any]:
        return [self.cells[key] for key in self.names(part) if not is_absent(self.cells[key])]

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
    whole = messages(parsed(row["messages"]), row.findings) if row["messages"] not in (None, "") else None
    if whole is not None and (not whole or whole[-1]["role"] == "assistant" or not row["completion"]):
        return _checked([_conversation([], whole, row, "messages")], row)
    if not (prompt := _prompt(row)) or row["completion"] is None:
        raise row.lacks("messages, and no prompt with a completion", "prompt=NAME completion=NAME")
    answer = _answer(row["completion"], row)
    if answer[: len(prompt)] == prompt:
        answer = answer[len(prompt) :]
    return _checked([_conversation(prompt, answer, row, _form(row, row["completion"]))], row)


def question(row: Row) -> Conversation:
    """Only a row's prompt, for generation."""
    return _checked([_conversation(_prompt(row) or [{"role": "user", "content": ""}], [], row, "messages")], row)[0]


def prompt_to_answer(row: Row) -> Conversation:
    """A row's prompt, for the model to answer in training. An answer that ends its messages is left out."""
    if not (turns := _prompt(row, without_answer=True)):
        raise row.lacks("prompt", "prompt=NAME")
    conversation = _conversation(turns, [], row, _form(row))
    _check_history([conversation], row)
    return conversation


def last_answer(row: Row) -> Conversation:
    """A conversation in which only the answer that the row's label is about counts."""
    [conversation] = chat(row)
    if row["completion"] and not _has_answer(row):
        return conversation
    return conversation._replace(trained=conversation.trained[-1:])


def _has_answer(row: Row) -> bool:
    """Whether the row's messages end with an answer, so that a completion beside them is not needed."""
    turns = parsed(row["messages"])
    return are_messages(turns) and messages(turns, Findings())[-1]["role"] == "assistant"


def whole_text(row: Row) -> Conversation:
    """What a row has to classify: a text, or else a conversation, which need not end with an answer."""
    if row["text"] is not None:
        conversation = _conversation([{"role": "user", "content": text(row["text"])}], [], row, "text")
        row.findings.add_unused(row.names("messages"))
        return _checked([conversation], row)[0]
    if row["messages"] or row["completion"] is not None:
        return chat(row)[0]
    if not (turns := _prompt(row)):
        raise row.lacks("text", "text=NAME label=NAME")
    return _conversation(turns, [], row, "text" if _form(row) == "strings" else "messages")


def pair(row: Row) -> list[Conversation]:
    """The chosen and the rejected conversation, which share their prompt."""
    given = [row["chosen"], row["rejected"]]
    example = "prompt=NAME chosen=NAME rejected=NAME"
    if not row.has("chosen") and given[1] is not None and row.columns["rejected"][0] in OTHER_ANSWERS["rejected"]:
        given = _ms_swift_pair(row) or given
    if None in given:
        raise row.lacks("chosen and rejected answers", example)
    answers = [_answer(one, row) for one in given]
    form = _form(row, *given)
    length = shared_length(*([repr(turn) for turn in answer[:-1]] for answer in answers))
    if any(turn["role"] == "user" for turn in answers[0][:length]):  # The answers include the prompt.
        prompt = answers[0][:length]
        answers = [answer[length:] for answer in answers]
        earlier = next((messages(value, row.findings) for value in row.values("prompt") if are_messages(value)), [])
        if not all(turn in prompt for turn in earlier):
            prompt = earlier + prompt
    elif any(map(are_messages, given)) or row.has("messages", "prompt", "input"):
        prompt = _prompt(row)
    else:
        texts = [answer[0]["content"] for answer in answers]
        alike = texts[0][: shared_length(*texts)]
        # The space before the first word that differs belongs to that word.
        shared = re.sub(r" ?\S*\Z", "", alike) or alike
        prompt = [{"role": "user", "content": shared}] if shared else []
        form = "joined"
        answers = [[{"role": "assistant", "content": one[len(shared) :]}] for one in texts]
    if not prompt:
        raise row.lacks("prompt", example)
    if any(answer[0]["role"] != "assistant" for answer in answers):
        raise ValueError("chosen and rejected must be assistant turns after one shared prompt")
    return _checked([_conversation(prompt, answer, row, form) for answer in answers], row)


def _ms_swift_pair(row: Row) -> list[Any] | None:
    """Reads ms-swift's format: `messages` ends with the chosen answer, and the rejected answer replaces that turn."""
    whole = parsed(row["messages"])
    rejected = row["rejected"]
    if not isinstance(whole, list) or not are_messages(whole):
        return None
    if not are_messages(rejected):
        rejected = [{"role": "assistant", "content": rejected}]
    rejected = rejected if isinstance(rejected, list) else [rejected]
    is_whole = any(turn["role"] == "user" for turn in messages(rejected, row.findings))
    return [whole, rejected if is_whole else [*whole[:-1], *rejected]]


def _is_included(value: Any, conversations: list[Conversation]) -> bool:
    """Whether a cell's text is somewhere in the messages."""
    with contextlib.suppress(ValueError):
        if are_messages(value):
            return all(_is_included(turn["content"], conversations) for turn in messages(value, Findings()))
        wanted = _input_text(value).strip()
        return any(wanted in turn["content"] for one in conversations for turn in one.messages)
    return False


def _checked(conversations: list[Conversation], row: Row) -> list[Conversation]:
    """Returns `conversations`, after recording in the findings any column whose content the messages leave out."""
    cells = {key: row.cells[key] for key in row.names("system", "prompt", "input", "completion")}
    if len(conversations) > 1:
        cells |= {key: parsed(row.cells[key]) for key in row.names("messages")}
    filled = {key: value for key, value in cells.items() if not is_empty(value)}
    row.findings.add_unused(key for key, value in filled.items() if not _is_included(value, conversations))
    _check_history(conversations, row)
    return conversations


def _check_history(conversations: list[Conversation], row: Row) -> None:
    for key in row.names("history"):
        history = parsed(row.cells[key])
        if isinstance(history, list) and not all(
            isinstance(turn, list) and all(_is_included(one, conversations) for one in turn) for turn in history
        ):
            row.findings.refuse(key, f"the row has messages, and {key} that they lack", "Put it into the messages")


def _form(row: Row, *answers: Any) -> str:
    has_turns = row.has("system", "history", "messages") or any(map(are_messages, [*row.values("prompt"), *answers]))
    return "messages" if has_turns or find_column(row.cells, "instruction") else "strings"


def _conversation(prompt: list[Message], answer: list[Message], row: Row, form: str) -> Conversation:
    if (system := text(row["system"])) and not any(turn["role"] == "system" for turn in [*prompt, *answer][:1]):
        prompt = [{"role": "system", "content": system}, *prompt]
    turns = enumerate(answer, len(prompt))
    trained = [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    cells = [parsed(value) for value in row.values("images") if value != ""]
    images = tuple(one for cell in cells for one in (cell if isinstance(cell, list) else [cell]))
    return Conversation([*prompt, *answer], trained, tool_list(row["tools"]), form, images, _template_kwargs(row))


def _template_kwargs(row: Row) -> dict[str, Any] | None:
    if (key := row.name_of(TEMPLATE_KWARGS)) is None:
        return None
    row.used.add(key)
    if is_empty(kwargs := from_python(parsed(row.cells[key]))):
        return None
    if not isinstance(kwargs, dict):
        row.findings.refuse(key, f"{key} is not an object", "Mend the row")
        return None
    return {name: value for name, value in kwargs.items() if value is not None}


def _input_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else text(value)


def _prompt(row: Row, without_answer: bool = False) -> list[Message]:
    """Builds the prompt's messages. Text columns are joined, except those whose text another already contains."""
    values = [*row.values("prompt"), *row.values("input")]
    if listed := [value for value in (parsed(row["messages"]), *values) if are_messages(value)]:
        turns = messages(listed[0], row.findings)
        while without_answer and turns[-1]["role"] == "assistant":
            turns.pop()
            if not turns:
                return []
    else:
        history = parsed(row["history"] or [])
        if not isinstance(history, list) or any(not isinstance(turn, list) or len(turn) != 2 for turn in history):
            raise ValueError(f"history is {shown(history)}, not a list of [question, answer]")
        turns = []
        for user, assistant in history:
            turns += [{"role": "user", "content": text(user)}, {"role": "assistant", "content": text(assistant)}]
        turns.append({"role": "user", "content": ""})
    for key in row.names("prompt"):
        cell = row.cells[key]
        if listed and isinstance(cell, str) and not any(cell.strip() in turn["content"] for turn in turns):
            row.findings.refuse(key, f"the prompt is a list of messages, which lacks the text of {key}", "Put it there")
    whole = turns[-1]["content"]  # A prompt that has been put together already, and may hold the input.
    paragraphs = [whole] if whole else []
    for value in row.values("prompt"):
        if listed or are_messages(value):
            continue
        paragraph = text(value)
        if not paragraph or any(paragraph in other for other in paragraphs):
            continue
        if any(other in paragraph for other in paragraphs):
            row.findings.changes.append("a prompt column that holds another one's text is no longer dropped")
            whole = paragraph
        paragraphs = [*(other for other in paragraphs if other not in paragraph), paragraph]
    if any(isinstance(value, dict) and not are_messages(value) for value in row.values("input")):
        row.findings.changes.append("an input that is an object now reaches the prompt")
    inputs = dict.fromkeys(_input_text(value) for value in row.values("input") if not are_messages(value))
    paragraphs += [paragraph for paragraph in inputs if paragraph not in whole]
    turns[-1]["content"] = "\n\n".join(paragraphs)
    return turns if listed or paragraphs else []


def _answer(value: Any, row: Row) -> list[Message]:
    return messages(value if are_messages(value) else {"role": "assistant", "content": value}, row.findings)
