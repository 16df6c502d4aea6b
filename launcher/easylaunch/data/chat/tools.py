"""Converts tools and tool calls to OpenAI's format. Bad input raises ValueError."""

import itertools
from typing import Any

from easylaunch.data.chat.messages import Message, is_absent, parsed
from easylaunch.data.fields import shown


def tool_list(value: Any) -> list[Any] | None:
    """Parses a row's tools cell. The list, and each tool in it, may be JSON text."""
    if not isinstance(tools := parsed([] if is_absent(value) else value or []), list):
        raise ValueError(f"tools is {shown(tools)}, not a list")
    return list(map(parsed, tools)) or None


def as_functions(tools: list[Any] | None) -> list[Any] | None:
    """Wraps each bare function, as ShareGPT and OpenAI's older `functions` list them, in a tool object."""

    def wrapped(tool: Any) -> Any:
        if isinstance(tool, dict) and "function" in tool:
            return tool if "type" in tool else {"type": "function"} | tool
        if not isinstance(tool, dict) or "name" not in tool or tool.get("type", "function") != "function":
            return tool
        function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
        return {"type": "function", "function": function}

    return tools and list(map(wrapped, tools))


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Gives each tool call an id, and each result its call's id. Results match by function name, else in order."""
    messages = list(messages)
    numbers = itertools.count(1)
    for turn, message in enumerate(messages):
        if not (calls := message.get("tool_calls")):
            continue
        results = list(itertools.takewhile(lambda at: messages[at]["role"] == "tool", range(turn + 1, len(messages))))
        given = [call.get("id") for call in calls]
        spare = (one for at in results if (one := messages[at].get("tool_call_id")) and one not in given)
        # Nine letters and digits, which Mistral's templates insist on.
        calls = [call | {"id": call.get("id") or next(spare, None) or f"call{next(numbers):05}"} for call in calls]
        messages[turn] = message | {"tool_calls": calls}
        answered = [messages[at].get("tool_call_id") for at in results]
        waiting = [call for call in calls if call["id"] not in answered]
        for at in results:
            if waiting and "tool_call_id" not in messages[at]:
                call = next((one for one in waiting if one["function"]["name"] == messages[at].get("name")), waiting[0])
                waiting.remove(call)
                messages[at] = messages[at] | {"tool_call_id": call["id"]}
    return messages
