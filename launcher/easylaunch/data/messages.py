"""One message, in OpenAI's form, from any of the ways that files write it. A fault is a ValueError."""

import contextlib
import itertools
import json
import re
from typing import Any

from easylaunch.decoding import from_json

Message = dict[str, Any]
"""Its content is text. `images`, if there are any, has each one's place in that text and what the row gave for it."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_PASSED_ON = {key: key for key in ("name", "tool_call_id", "weight", "thinking", "reasoning_content")}
_PASSED_ON["reasoning"] = "reasoning_content"


def shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]


def is_absent(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or value != value


def parsed(value: Any) -> Any:
    """A table's cell, or a tool call, may hold a list or an object as JSON."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with contextlib.suppress(ValueError, RecursionError):
            return from_json(value)
    return value


def text(value: Any) -> str:
    if is_absent(value) or type(value) in (str, int, float):
        return "" if is_absent(value) else str(value)
    if not isinstance(value, list) or (len(value) > 1 and any(isinstance(part, str) for part in value)):
        raise ValueError(f"{shown(value)} is not one text")
    texts = [part.get("text") if isinstance(part, dict) else part for part in value]
    if odd := [part for part, found in zip(value, texts, strict=True) if not isinstance(found, str)]:
        raise ValueError(f"the content part {shown(odd[0])} is not text")
    return "".join(map(str, texts))


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def messages(value: Any) -> list[Message]:
    if not isinstance(value, list | dict):
        raise ValueError(f"the messages are {shown(value)}, not a list")
    return list(map(_message, value if isinstance(value, list) else [value]))


def _first(given: dict[str, Any], *keys: str) -> Any:
    return next((given[key] for key in keys if not is_absent(given.get(key))), None)


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or (written := _first(given, "role", "from")) is None:
        raise ValueError(f"the message {shown(given)} has no role")
    if (role := _ROLES.get(str(written).strip().lower())) is None:
        spelled = json.dumps(written, default=str, ensure_ascii=False)
        raise ValueError(f"unknown role {spelled}. Roles are system, user, assistant and tool")
    content, calls = _first(given, "content", "value", "refusal"), _first(given, "tool_calls", "function_call")
    if written == "function_call":
        calls, content = content, None
    if not calls and not given.keys() & {"content", "value"}:
        raise ValueError(f"the message {shown(given)} has no content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    parts = content if isinstance(content, list) else []
    images = [(len(text(_words(parts[:at]))), _image(part)) for at, part in enumerate(parts) if _is_image(part)]
    if images and role == "assistant":
        raise ValueError("an assistant's turn has an image, which a model cannot write")
    message: Message = {"role": role, "content": text(_words(parts) if images else content)}
    message |= {"images": images} if images else {}
    message |= {ours: given[key] for key, ours in _PASSED_ON.items() if _first(given, key) not in (None, "")}
    calls = parsed(calls or [])
    return message | ({"tool_calls": list(map(_call, calls if isinstance(calls, list) else [calls]))} if calls else {})


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def _words(parts: list[Any]) -> list[Any]:
    return [{"text": part} if isinstance(part, str) else part for part in parts if not _is_image(part)]


def _image(part: dict[str, Any]) -> Any:
    return _first(part, "image", "image_url", "url", "path")


def with_images(turns: list[Message], listed: list[Any], marker: str) -> list[Message]:
    """With the images of a row's own column: for the empty image parts, or each `marker`, or else in front."""
    parts = [value for turn in turns for _, value in turn.get("images", ())]
    asking = [turn for turn in turns if turn["role"] != "assistant"]
    places = sum(x is None for x in parts) if parts else sum(x["content"].count(marker) for x in asking if listed)
    if places != len(listed) and (places or parts or not asking):
        raise ValueError(f"the messages have places for {places} images, and the row lists {len(listed)}")
    images, first = iter(listed), next((turn for turn in asking if turn["role"] == "user"), [*asking, None][0])

    def filled(turn: Message) -> Message:
        if parts:
            return turn | {"images": [(at, next(images) if x is None else x) for at, x in turn.get("images", ())]}
        if not places or turn["role"] == "assistant":
            return turn | {"images": [(0, one) for one in images] if turn is first else []}
        pieces = turn["content"].split(marker)
        return turn | {
            "content": "".join(pieces),
            "images": [(at, next(images)) for at in itertools.accumulate(map(len, pieces[:-1]))],
        }

    return list(map(filled, turns))


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"the tool call {shown(given)} names no function")
    arguments = _first(function, "arguments", "parameters", "args", "input")
    if arguments is None and (others := function.keys() - {"name", "id", "type", "arguments"}):
        raise ValueError(f"the call of {function['name']} has {min(others)}, and no arguments")
    if not isinstance(arguments := parsed(arguments or {}), dict):
        raise ValueError(f"the arguments of {function['name']} are {shown(arguments)}, not a JSON object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": given["id"]} if given.get("id") else {})
