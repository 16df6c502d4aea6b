"""How each family's chat template marks reasoning and tool calls, and how to read the calls."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Call = tuple[str, dict[str, Any]]
"""A function's name, and its arguments."""
Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each parameter, by function and by parameter."""

_JSON = json.JSONDecoder(strict=False)  # Models write line ends inside strings.
_NAME = r"[\w.:/-]+"


class ReplyFormat(NamedTuple):
    sign: str
    """A text that only the templates of this format have."""
    call_starts: tuple[str, ...]
    call_end: str | None
    """None if the calls run to the end of the reply."""
    read_calls: Callable[[str, Schemas], list[Call]]
    """Takes the text from a call's start marker up to its end marker. Raises ValueError if that is no call."""
    reasoning: tuple[str, str] = ("<think>", "</think>")
    skipped: tuple[str, ...] = ()
    """Markers that belong to no part of the reply."""
    call_tokens: tuple[str, ...] = ()
    """Markers within a call, which may be special tokens."""
    ending: str | None = None
    """What ends a turn that has calls, if that is not the usual end of a turn."""
    calls_open_reply: bool = False
    """Whether a call has no marker of its own, and so is recognized only at the start of the reply."""

    def tokens(self, with_calls: bool) -> list[str]:
        """The parts of the markers that may be special tokens, which a parser must see spelled out."""
        markers = [*self.reasoning, *self.skipped]
        if with_calls:
            markers += [*self.call_starts, self.call_end or "", *self.call_tokens]
        return re.findall(r"<[^<>]+>|\[[^\]]+\]", "".join(markers))


def _matched(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text.strip(), re.DOTALL):
        return found
    raise ValueError(f"{text!r} is no call")


def _call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # NaN or half a character could not be sent.
    return name, arguments


def _json_calls(text: str, schemas: Schemas) -> list[Call]:
    """Objects with a name and arguments: one, a list, or several in a row."""
    objects = []
    rest = re.sub(r"^(<tool_call>|\[TOOL_CALLS\])", "", text)
    while rest := rest.lstrip(" \n;,"):
        value, end = _JSON.raw_decode(rest)
        objects += value if isinstance(value, list) else [value]
        rest = rest[end:]
    if not all(isinstance(one, dict) for one in objects):
        raise ValueError("a call is an object")
    return [_call(one.get("name"), one.get("arguments", one.get("parameters", {}))) for one in objects]


def _bare_json_calls(text: str, schemas: Schemas) -> list[Call]:
    """With no marker, an answer in JSON is told from a call by its name."""
    calls = _json_calls(text, schemas)
    return calls if all(name in schemas for name, _ in calls) else []


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """A value that is written without quotes. Only its schema tells the string "3" from the number."""
    options = schema.get("anyOf") or schema.get("oneOf") or [schema]
    kinds = [option.get("type") for option in options if isinstance(option, dict)]
    types = [one for kind in kinds for one in (kind if isinstance(kind, list) else [kind])]
    if any(isinstance(one, dict) and isinstance(one.get("enum"), list) and text in one["enum"] for one in options):
        return text
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with contextlib.suppress(ValueError):
        return _JSON.decode(text.strip())
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))  # Jinja writes True and None as Python does.
    return text


def _tagged_call(name: str, body: str, pair: str, schemas: Schemas) -> list[Call]:
    """`pair` is the pattern of one argument, with groups for its name and its value."""
    if re.sub(pair, "", body, flags=re.DOTALL).strip():
        raise ValueError("a call has text outside its arguments")
    parameters = schemas.get(name, {})
    pairs = re.findall(pair, body, re.DOTALL)
    return [_call(name, {key: _typed(value, parameters.get(key, {})) for key, value in pairs})]


def _qwen_calls(text: str, schemas: Schemas) -> list[Call]:
    name, body = _matched(r"<tool_call>\s*<function=([^>\n]+)>(.*)</function>", text).groups()
    return _tagged_call(name, body, r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", schemas)


def _glm_calls(text: str, schemas: Schemas) -> list[Call]:
    name, body = _matched(rf"<tool_call>\s*({_NAME})(.*)", text).groups()
    return _tagged_call(name, body, r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", schemas)


def _mistral_calls(text: str, schemas: Schemas) -> list[Call]:
    if re.match(r"\[TOOL_CALLS\]\s*[\[{]", text):
        return _json_calls(text, schemas)
    pattern = rf"({_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)"
    return [_call(*_matched(pattern, one).groups()) for one in text.split("[TOOL_CALLS]")[1:]]


def _gemma_calls(text: str, schemas: Schemas) -> list[Call]:
    """The arguments are JSON, but with bare keys, and with a token in place of quotes."""
    name, body = _matched(rf"<\|tool_call>call:({_NAME})(\{{.*)", text).groups()
    parts = body.split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    for index in range(0, len(parts), 2):
        quoted = re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", lambda key: json.dumps(key[1]) + ":", parts[index])
        parts[index] = re.sub(r"(?<=[:\[,])None\b", "null", quoted)
    return [_call(name, "".join(parts))]


def _olmo_calls(text: str, schemas: Schemas) -> list[Call]:
    """Calls as in Python, one on each line, whose values are JSON."""
    calls = []
    rest = text.removeprefix("<function_calls>")
    while rest.strip():
        name, rest = _matched(rf"({_NAME})\((.*)", rest).groups()
        arguments = {}
        while not rest.lstrip().startswith(")"):
            key, rest = _matched(rf",?\s*({_NAME})\s*=\s*(.*)", rest).groups()
            arguments[key], end = _JSON.raw_decode(rest)
            rest = rest[end:]
        calls.append(_call(name, arguments))
        rest = rest.lstrip()[1:]
    return calls


def _harmony_calls(text: str, schemas: Schemas) -> list[Call]:
    return [_call(*_matched(rf".*?to=functions\.({_NAME}).*?<\|message\|>(.*)", text).groups())]


def _deepseek_calls(text: str, schemas: Schemas) -> list[Call]:
    body = text.removeprefix("<｜tool▁call▁begin｜>")
    if body.startswith("function<｜tool▁sep｜>") and "```" in body:
        return [_call(*_matched(rf"function<｜tool▁sep｜>({_NAME})\s*```json(.*)```", body).groups())]
    return [_call(*_matched(rf"({_NAME})<｜tool▁sep｜>(.*)", body).groups())]


_HERMES = ReplyFormat("<tool_call>", ("<tool_call>",), "</tool_call>", _json_calls)
_FORMATS = (
    ReplyFormat("<function=", ("<tool_call>",), "</tool_call>", _qwen_calls),
    ReplyFormat(
        "<arg_key>",
        ("<tool_call>",),
        "</tool_call>",
        _glm_calls,
        call_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ending="<|observation|>",
    ),
    ReplyFormat("<function_calls>", ("<function_calls>",), "</function_calls>", _olmo_calls),
    ReplyFormat(
        "[TOOL_CALLS]",
        ("[TOOL_CALLS]",),
        None,
        _mistral_calls,
        ("[THINK]", "[/THINK]"),
        call_tokens=("[CALL_ID]", "[ARGS]"),
    ),
    ReplyFormat(
        "<|tool_call>",
        ("<|tool_call>",),
        "<tool_call|>",
        _gemma_calls,
        ("<|channel>thought", "<channel|>"),
        call_tokens=('<|"|>',),
        ending="<|tool_response>",
    ),
    ReplyFormat(
        "<|channel|>",
        (" to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
        None,
        _harmony_calls,
        ("<|channel|>analysis<|message|>", "<|end|>"),
        ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>"),
        call_tokens=("<|constrain|>",),
        ending="<|call|>",
    ),
    ReplyFormat(
        "<｜tool▁call▁begin｜>",
        ("<｜tool▁call▁begin｜>",),
        "<｜tool▁call▁end｜>",
        _deepseek_calls,
        skipped=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        call_tokens=("<｜tool▁sep｜>",),
    ),
    _HERMES,
    ReplyFormat("ipython", ("{",), None, _bare_json_calls, skipped=("<|python_tag|>",), calls_open_reply=True),
)


def format_of(template: Any) -> ReplyFormat:
    """The format that a chat template, or a dict of named ones, writes. Most that name none are tuned on Hermes'."""
    text = "".join(template.values()) if isinstance(template, dict) else template
    return next((one for one in _FORMATS if one.sign in text), _HERMES)


def schemas_of(tools: list[Any]) -> Schemas:
    """`tools` are in OpenAI's format. Whatever else they hold is left out."""

    def table(parent: Any, key: str) -> dict[str, Any]:
        return parent[key] if isinstance(parent, dict) and isinstance(parent.get(key), dict) else {}

    schemas = {}
    for function in (table(tool, "function") for tool in tools):
        properties = table(table(function, "parameters"), "properties")
        schemas[str(function.get("name"))] = {name: table(properties, name) for name in properties}
    return schemas
