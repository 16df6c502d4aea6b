"""Splits a reply, as its text arrives, into reasoning, the answer and tool calls."""

import contextlib
import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from easylaunch.generation.reply_formats import Call, ReplyFormat, Schemas


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    # Nine letters and digits, which Mistral's templates insist on.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:9], compare=False)

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class ReplyParts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """White space next to a marker is dropped. A call that is cut off or malformed stays in the answer, as text."""

    def __init__(self, format: ReplyFormat, prompt_end: str, schemas: Schemas | None, one_call: bool = False) -> None:
        """Calls are looked for only with `schemas`. `prompt_end` may have begun the reasoning."""
        self._format, self._schemas, self._one_call = format, schemas, one_call
        is_reasoning = prompt_end.rstrip().endswith(format.reasoning[0])
        self._section: Literal["answer", "reasoning", "call"] = "reasoning" if is_reasoning else "answer"
        self._unread = ""
        self._gap = ""
        """The white space before the call that is being read."""
        self._follows_marker = is_reasoning
        self._has_answered = False
        self.call_count = 0

    @property
    def is_complete(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._one_call and self.call_count > 0

    def add(self, text: str, is_last: bool) -> ReplyParts:
        """Returns the new parts that later text can no longer change. A call is given only when it is whole."""
        self._unread += text
        parts = ReplyParts()
        while not self.is_complete:
            read = self._read_call if self._section == "call" else self._read_text
            if not read(parts, is_last):
                break
        return parts

    def _markers(self) -> list[str]:
        """The markers that mean something here."""
        format = self._format
        if self._section == "reasoning":
            return [format.reasoning[1]]
        markers = [*format.skipped] if self._has_answered else [*format.skipped, format.reasoning[0]]
        if self._schemas is not None and not (format.calls_open_reply and self._has_answered):
            markers += format.call_starts
        return markers

    def _read_text(self, parts: ReplyParts, is_last: bool) -> bool:
        """Reads up to the next marker. Returns whether there may be more to read."""
        unread, markers = self._unread, self._markers()
        found = re.search("|".join(map(re.escape, markers)) or "(?!)", unread)
        if found:
            end = found.start()
        elif is_last or not markers:
            end = len(unread)
        else:
            starts = range(max(len(unread) - max(map(len, markers)), 0), len(unread))
            end = next((at for at in starts if any(one.startswith(unread[at:]) for one in markers)), len(unread))
        if found or (markers and not is_last):
            end = len(unread[:end].rstrip())
        if end:
            self._emit(parts, unread[:end])
            self._unread = unread[end:]
            return True  # Now that there is an answer, some markers no longer count.
        if not found:
            return False
        self._follows_marker = True
        if self._section == "answer" and found[0] in self._format.call_starts:
            self._section = "call"
            self._gap, self._unread = unread[: found.start()], unread[found.start() :]
        else:
            self._section = "reasoning" if found[0] == self._format.reasoning[0] else "answer"
            self._unread = unread[found.end() :]
        return True

    def _emit(self, parts: ReplyParts, text: str) -> None:
        if self._follows_marker:
            # Text on both sides of a call must not run together.
            text = text.lstrip() if self._section == "reasoning" or not self._has_answered else text
        if not text.strip() and self._follows_marker:
            return
        self._follows_marker = False
        if self._section == "reasoning":
            parts.reasoning += text
        else:
            parts.text += text
            self._has_answered = True

    def _read_call(self, parts: ReplyParts, is_last: bool) -> bool:
        """Reads up to the call's end, if that has come. An end marker may also be inside one of its strings."""
        ending, unread = self._format.call_end, self._unread
        ends = [(one.start(), one.end()) for one in re.finditer(re.escape(ending), unread)] if ending else []
        if is_last:
            ends.append((len(unread), len(unread)))
        for start, end in ends:
            if calls := self._calls(unread[:start]):
                calls = calls[:1] if self._one_call else calls
                parts.tool_calls += [ToolCall(*call) for call in calls]
                self.call_count += len(calls)
                self._section, self._unread = "answer", unread[end:]
                return True
        if not is_last:
            return False
        end = ends[0][1]
        self._section, self._unread, self._follows_marker = "answer", unread[end:], False
        self._emit(parts, self._gap + unread[:end])
        return True

    def _calls(self, text: str) -> list[Call]:
        with contextlib.suppress(ValueError, RecursionError):
            return self._format.read_calls(text, self._schemas or {})
        return []
