"""Builds responses in OpenAI's format, whole or as streamed chunks."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from easylaunch.generation.engine import Request
from easylaunch.generation.sampling import Pick
from easylaunch.generation.text import Detokenizer, ReplyToken
from easylaunch.serving.protocol import Chat, Completion

_MIN_LOGPROB = -9999.0
Json = dict[str, Any]


class TextAnswer:
    """The response to one /v1/completions call. `requests` has one generation request per choice, in order."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Chat | Completion, requests: Sequence[Request], detokenizer: Detokenizer) -> None:
        self.requests = requests
        self._detokenizer = detokenizer
        self._choices_per_prompt = body.n or 1
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}
        self.streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._offsets = [0] * len(requests)

    def usage(self) -> Json:
        prompt = sum(one.prompt_tokens for one in self.requests[:: self._choices_per_prompt])
        generated = sum(len(one.ids) - one.prompt_tokens for one in self.requests)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def whole(self, tokens: Sequence[Sequence[ReplyToken]]) -> Json:
        choices = [self._choice(index, reply, is_chunk=False) for index, reply in enumerate(tokens)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self.usage()}

    def opening(self) -> list[Json]:
        return []

    def chunk(self, index: int, token: ReplyToken) -> Json | None:
        choice = self._choice(index, [token], is_chunk=True)
        has_news = choice.get("text") or choice.get("delta") or token.finish_reason or choice["logprobs"]
        return self._chunk([choice]) if has_news else None

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self.usage()}] if self.streams_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.streams_usage else {}
        return self._head | {"object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, index: int, tokens: Sequence[ReplyToken], is_chunk: bool) -> Json:
        request = self.requests[index]
        generated = [token for token in tokens if token.token not in request.stop_ids]
        logprobs = None if request.sampling.logprobs is None else self._logprobs(index, generated)
        ending = {"logprobs": logprobs, "finish_reason": tokens[-1].finish_reason}
        return {"index": index, **self._content(index, tokens, is_chunk), **ending}

    def _content(self, index: int, tokens: Sequence[ReplyToken], is_chunk: bool) -> Json:
        return {"text": "".join(token.text for token in tokens)}

    def _token_text(self, token_id: int) -> str:
        raw = self._detokenizer.bytes_of(token_id)
        is_whole = raw.decode(errors="ignore").encode() == raw
        return raw.decode() if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _logprobs(self, index: int, tokens: Sequence[ReplyToken | Pick]) -> Json:
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            candidates = [*token.likeliest, (token.token, token.logprob)]
            found["tokens"].append(self._token_text(token.token))
            found["token_logprobs"].append(max(token.logprob, _MIN_LOGPROB))
            found["top_logprobs"].append(
                {self._token_text(token_id): max(value, _MIN_LOGPROB) for token_id, value in candidates}
            )
            found["text_offset"].append(self._offsets[index])
            # The offset counts characters, so UTF-8 continuation bytes (10xxxxxx) are left out.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._detokenizer.bytes_of(token.token))
        return found


class EchoAnswer(TextAnswer):
    """A completion whose text and log-probabilities start with the prompt's."""

    def __init__(self, body: Chat | Completion, requests: Sequence[Request], detokenizer: Detokenizer) -> None:
        super().__init__(body, requests, detokenizer)
        special = set(detokenizer.special.values())
        texts = [one if isinstance(one, str) else detokenizer.text(one, special) for one in body.prompts()]
        self._unsent = {index: texts[index // self._choices_per_prompt] for index in range(len(requests))}
        self._has_reply = body.max_tokens != 0

    def usage(self) -> Json:
        usage = super().usage()
        return usage if self._has_reply else usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}

    def _choice(self, index: int, tokens: Sequence[ReplyToken], is_chunk: bool) -> Json:
        request = self.requests[index]
        prompt = self._unsent.pop(index, None)
        finish_reason = tokens[-1].finish_reason if self._has_reply else "length"
        tokens = tokens if self._has_reply else []
        text = (prompt or "") + "".join(token.text for token in tokens)
        # A stop token is listed too: lm-eval takes the last entry for the reply's, and drops it.
        if request.prompt_picks is None:
            logprobs = None
        elif prompt is None:
            logprobs = self._logprobs(index, tokens)
        else:
            first = self._token_text(request.ids[0])
            self._offsets[index] = len(first) if prompt.startswith(first) else 0  # We may have added a BOS.
            opening = {"tokens": first, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
            rest = self._logprobs(index, [*request.prompt_picks, *tokens])
            logprobs = {key: [opening[key], *values] for key, values in rest.items()}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


class ChatAnswer(TextAnswer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Chat | Completion, requests: Sequence[Request], detokenizer: Detokenizer) -> None:
        super().__init__(body, requests, detokenizer)
        self._call_numbers = [itertools.count() for _ in requests]

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index, **start}]) for index in range(len(self.requests))]

    def _content(self, index: int, tokens: Sequence[ReplyToken], is_chunk: bool) -> Json:
        calls = [call.as_openai() for token in tokens for call in token.tool_calls]
        if is_chunk:
            calls = [{"index": next(self._call_numbers[index]), **call} for call in calls]
        parts = {
            "content": "".join(token.text for token in tokens),
            "reasoning_content": "".join(token.reasoning for token in tokens),
            "tool_calls": calls,
        }
        present = {key: part for key, part in parts.items() if part}
        if is_chunk:
            return {"delta": present}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None} | present}

    def _logprobs(self, index: int, tokens: Sequence[ReplyToken | Pick]) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            raw = list(self._detokenizer.bytes_of(token_id))
            return {"token": self._token_text(token_id), "logprob": max(logprob, _MIN_LOGPROB), "bytes": raw}

        content = [
            entry(token.token, token.logprob) | {"top_logprobs": [entry(*candidate) for candidate in token.likeliest]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}
