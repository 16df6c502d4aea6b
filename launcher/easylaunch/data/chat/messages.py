"""Converts messages from the common file formats to OpenAI's format. A bad message raises ValueError."""

import ast
import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from easylaunch.data.fields import TRAIN_FLAGS, Findings, is_empty, shown, truth
from easylaunch.io.decoding import from_json, is_too_deep

Message = dict[str, Any]
"""`content` is text. The optional `images` lists each image's offset in that text, and the row's value for it."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython", "tool_response"], "tool"),
}
_PASSED_ON = {key: key for key in ("name", "tool_call_id", "weight", "thinking", "reasoning_content")}
_PASSED_ON["reasoning"] = "reasoning_content"
_FLAGS = (*TRAIN_FLAGS, "label", "learn", "masked")
_PARTIAL = ("train_detail", "training_detail", "train_details", "training_details", "mask")
_NOT_READ = ("tool_responses", "audio", "audios", "image", "images", "video", "videos")
_READ = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", *_PASSED_ON}
_WHOLE_TURNS = "Give whole assistant turns a weight of 0 or 1"
# A string; or what NumPy and pandas print differently from Python: no commas, array(...), and nan.
_PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=[}\]])(\s+)(?=[{\[])|\barray(?=\()|,\s*dtype=\w+|\b(nan)\b""", re.S
)


def shared_length(*sequences: Sequence[object]) -> int:
    """The length of the common prefix of texts, turns or token ids."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return index
    return min(map(len, sequences))


def is_absent(value: Any) -> bool:
    """Whether a value is None or NaN, which is how pandas writes a missing value."""
    return value is None or value != value


def parsed(value: Any) -> Any:
    """Parses text that holds a JSON list or object, as a cell or a tool call may. Other values are unchanged."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with contextlib.suppress(ValueError, RecursionError):
            return from_json(value)
    return value


def from_python(value: Any) -> Any:
    """Parses the Python repr of a list or dict, as pandas writes in a table. Other values are returned unchanged."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    source = _PRINTED.sub(lambda found: found[1] or ("," if found[2] else "None" if found[3] else ""), value.strip())
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escape sequences.
            found = json.loads(json.dumps(ast.literal_eval(source)))
        return value if is_too_deep(found) else found
    return value


def text(value: Any) -> str:
    if is_absent(value):
        return ""
    if type(value) in (str, int, float):
        return str(value)
    if not isinstance(value, list) or (len(value) > 1 and any(isinstance(part, str) for part in value)):
        raise ValueError(f"{shown(value)} is not one text")
    texts = [_text_of(part) if isinstance(part, dict) else part for part in value]
    if odd := [part for part, found in zip(value, texts, strict=True) if not isinstance(found, str)]:
        raise ValueError(f"the content part {shown(odd[0])} is not text")
    return "".join(map(str, texts))


def _text_of(part: dict[str, Any]) -> Any:
    return _first(part, "text", "value", "content") if part.get("type") == "text" else part.get("text")


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def messages(value: Any, findings: Findings) -> list[Message]:
    if not isinstance(value, list | dict):
        raise ValueError(f"the messages are {shown(value)}, not a list")
    found: list[Message] = []
    for given in value if isinstance(value, list) else [value]:
        message = _message(findings.kept(given) if isinstance(given, dict) else given, findings)
        if given.get("role") == "tool_call" and found and found[-1]["role"] == "assistant":
            # ms-swift writes each call of one turn as a message.
            found[-1] |= {key: message[key] for key in message.keys() & {"weight"}}
            found[-1]["tool_calls"] = [*found[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            found.append(message)
    return found


def _first(given: dict[str, Any], *keys: str) -> Any:
    return next((given[key] for key in keys if not is_absent(given.get(key))), None)


def _message(given: Any, findings: Findings) -> Message:
    if not isinstance(given, dict) or (written := _first(given, "role", "from")) is None:
        raise ValueError(f"the message {shown(given)} has no role")
    if (role := _ROLES.get(str(written).strip().lower())) is None:
        spelled = json.dumps(written, default=str, ensure_ascii=False)
        raise ValueError(f"unknown role {spelled}. Roles are system, user, assistant and tool")
    content = _first(given, "content", "value", "refusal")
    calls = _first(given, "tool_calls", "function_call")
    if written in ("tool_call", "tool_response"):
        findings.changes.append(f"the role {written} is now read")
    if written in ("function_call", "tool_call"):
        calls = content
        content = None
    if not calls and not given.keys() & {"content", "value"}:
        raise ValueError(f"the message {shown(given)} has no content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    parts = content if isinstance(content, list) else []
    images = [(len(text(_text_parts(parts[:at]))), _image(part)) for at, part in enumerate(parts) if _is_image(part)]
    if images and role == "assistant":
        raise ValueError("an assistant's turn has an image, which a model cannot write")
    message: Message = {"role": role, "content": text(_text_parts(parts) if images else content)}
    if images:
        message["images"] = images
    message |= {ours: given[key] for key, ours in _PASSED_ON.items() if _first(given, key) not in (None, "")}
    _check_parts(parts, findings)
    if given.keys() - {"role", "content"} and not _is_trained(given, role, findings):
        message["weight"] = 0
    if calls := parsed(calls or []):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _is_trained(given: dict[str, Any], role: str, findings: Findings) -> bool:
    """Whether a message's flags allow training on it. Fields that are unused or unsupported go to `findings`."""
    is_trained = True
    for key, value in given.items():
        if is_empty(value) and key in (*_READ, *_FLAGS, *_PARTIAL, *_NOT_READ):
            continue
        flag = truth(value)
        if key in _NOT_READ:
            findings.refuse(key, f"a message has {key}, which is not read", "Write it as content or as a message")
        elif key in _PARTIAL and (role == "assistant" or key != "mask"):
            findings.refuse(key, f"a message has {key}, which is not applied", _WHOLE_TURNS)
        elif key not in _FLAGS or (key == "label" and not isinstance(value, bool)):
            findings.add_unused({key} - _READ, "messages.")
        elif role != "assistant":
            if flag and key in ("train", "training", "learn"):
                findings.refuse(key, f"{key} asks to train a {role} turn", "Only assistant turns have flags: remove it")
            elif flag != (key == "masked"):
                findings.add_unused([key], "messages.")
        elif flag is None:
            findings.refuse(key, f"a message's {key} is neither 0 nor 1, and turns are not weighted", _WHOLE_TURNS)
        elif flag == (key == "masked"):
            is_trained = False
            if given.get("weight") != 0:
                findings.changes.append(f"a turn with {key} = {value!r} is no longer trained")
    return is_trained


def _check_parts(parts: list[Any], findings: Findings) -> None:
    for part in (findings.kept(one) for one in parts if isinstance(one, dict) and not _is_image(one)):
        if part.get("text") is None:
            findings.changes.append("a content part's value is now read")
        for key in part.keys() - {"type", "text", "value", "content"}:
            if key in (*TRAIN_FLAGS, *_PARTIAL) and not is_empty(part[key]) and not truth(part[key]):
                findings.refuse(key, f"a content part has its own {key}, which is not applied", _WHOLE_TURNS)
            findings.add_unused([key], "messages.content.")


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def _text_parts(parts: list[Any]) -> list[Any]:
    return [{"text": part} if isinstance(part, str) else part for part in parts if not _is_image(part)]


def _image(part: dict[str, Any]) -> Any:
    return _first(part, "image", "image_url", "url", "path", "value")


def with_images(turns: list[Message], listed: list[Any], marker: str) -> list[Message]:
    """Adds the images of a row's image column to its turns.

    They fill the empty image parts, or else replace each `marker`, or else go at the start of the first user turn.
    """
    in_parts = [value for turn in turns for _, value in turn.get("images", ())]
    prompts = [turn for turn in turns if turn["role"] != "assistant"]
    places = 0
    if in_parts:
        places = sum(value is None for value in in_parts)
    elif listed:
        places = sum(turn["content"].count(marker) for turn in prompts)
    if places != len(listed) and (places or in_parts or not prompts):
        raise ValueError(f"the messages have places for {places} images, and the row lists {len(listed)}")
    images = iter(listed)
    first = next((turn for turn in prompts if turn["role"] == "user"), prompts[0] if prompts else None)

    def filled(turn: Message) -> Message:
        if in_parts:
            own = turn.get("images", ())
            return turn | {"images": [(at, next(images) if value is None else value) for at, value in own]}
        if not places or turn["role"] == "assistant":
            return turn | {"images": [(0, image) for image in images] if turn is first else []}
        texts = turn["content"].split(marker)
        return turn | {
            "content": "".join(texts),
            "images": [(at, next(images)) for at in itertools.accumulate(map(len, texts[:-1]))],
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
    if given.get("id"):
        call["id"] = given["id"]
    return call
