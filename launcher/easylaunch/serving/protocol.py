"""The request bodies and error responses of OpenAI's API."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from easylaunch.config.fields import fields_of
from easylaunch.generation.settings import MOST_LOGPROBS, ChatPrompt, Sampling

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_TYPES = {429: "rate_limit_error", 500: "server_error"}


def _whole_number(value: Any) -> Any:
    """JSON has one type of number, and some clients write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Integer, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Logprobs = Annotated[Integer, Field(ge=0, le=MOST_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class BaseRequest(BaseModel):
    """The request fields that chat and text completions share. A null counts as an omitted field."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {"logit_bias": ({},)}
    """Unsupported options, each with the values that are accepted because they have no effect."""

    model: str
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Like `user`, these only label a request.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # Extensions to OpenAI's API.
    top_k: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None
    """-1 is all tokens, as in vLLM."""
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def options(self) -> dict[str, Any]:
        """The request's sampling options, under the field names of `Sampling`."""
        shared = {key: getattr(self, key) for key in fields_of(Sampling).keys() & type(self).model_fields}
        if self.stop is not None:
            shared["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
        if self.top_k == -1:  # It asks for no filter, and so must not switch sampling on.
            shared["top_k"] = 0 if self.temperature is not None else None
        return shared | {"max_tokens": self.token_limit, "beams": 1}

    def check(self) -> None:
        for key, value in (self.model_extra or {}).items():
            if value is not None and value not in self.harmless.get(key, ()):
                fault = f"{key[:80]} is not supported by this server. Leave it out."
                raise Refusal(400, fault, key[:80], "unsupported_parameter")
        if self.max_tokens not in (None, self.token_limit):
            raise Refusal(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if self.stream_options and not self.stream:
            raise Refusal(400, "stream_options is for a stream. Set stream to true.", "stream_options")


class Completion(BaseRequest):
    harmless: ClassVar = BaseRequest.harmless | {"best_of": (1,), "suffix": ("",)}

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    logprobs: Logprobs | None = None
    echo: bool | None = None

    def check(self) -> None:
        super().check()
        if self.max_tokens == 0 and not self.echo:
            raise Refusal(400, "max_tokens is 0, which leaves nothing to return. Raise it, or set echo.", "max_tokens")

    def prompts(self) -> list[Any]:
        prompts = [self.prompt] if isinstance(self.prompt, str) or type(self.prompt[0]) is int else self.prompt
        if not all(isinstance(x, str) or (isinstance(x, list) and {*map(type, x)} == {int}) for x in prompts):
            raise Refusal(400, "prompt must be a text, a list of token ids, or a list of either.", "prompt")
        return prompts


class Chat(BaseRequest):
    harmless: ClassVar = BaseRequest.harmless | {
        "functions": ([],),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Logprobs | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # As in vLLM.

    def prompts(self) -> list[Any]:
        tools = None if self.tool_choice == "none" else self.tools
        return [ChatPrompt(self.messages, (), tools, self.chat_template_kwargs, self.parallel_tool_calls is False)]

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        if not all(isinstance(message.get("role"), str) for message in self.messages):
            raise Refusal(400, "Each of the messages needs a role.", "messages")
        if self.tool_choice not in (None, "auto", "none"):
            fault = 'This server cannot force a call. Set tool_choice to "auto" or "none".'
            raise Refusal(400, fault, "tool_choice", "unsupported_parameter")
        for tool in self.tools or ():
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise Refusal(400, 'Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")


Kind = TypeVar("Kind", bound=BaseRequest)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        faults = error.errors(include_url=False)
        # A union reports an error for each member. The one that is not a type mismatch is the most informative.
        fault = next((one for one in faults if not one["type"].endswith("_type")), faults[0])
        param = str(fault["loc"][0]) if fault["loc"] else None
        raise Refusal(400, f"{param or 'The body'}: {fault['msg']}.", param) from None
    request.check()
    return request


def event(content: Any) -> str:
    """Formats one server-sent event. It is ASCII, since some clients also break lines at Unicode's separators."""
    return f"data: {content if isinstance(content, str) else json.dumps(content, separators=(',', ':'))}\n\n"
