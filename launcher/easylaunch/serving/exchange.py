"""Handles one completion call, from encoding its prompts to sending the last byte of its response."""

import asyncio
from collections.abc import AsyncIterator

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from easylaunch.errors import Error, UsageError
from easylaunch.generation.engine import Request
from easylaunch.generation.generator import Generator
from easylaunch.generation.settings import sampling_for
from easylaunch.generation.text import ReplyToken
from easylaunch.serving.answers import TextAnswer
from easylaunch.serving.protocol import Chat, Completion, Refusal, event
from easylaunch.serving.worker import Worker

_COMPLETION_TOKENS = 16
"""OpenAI's default `max_tokens` for /v1/completions."""


def requests_for(body: Chat | Completion, generator: Generator) -> list[Request]:
    """Builds one generation request for each choice. The choices of one prompt are adjacent."""
    is_chat = isinstance(body, Chat)
    param = "messages" if is_chat else "prompt"
    default = generator.generation.get("max_new_tokens") or (generator.context if is_chat else _COMPLETION_TOKENS)
    # A request for no tokens gets one, which the answer leaves out.
    limit = 1 if body.token_limit == 0 else body.token_limit or default
    requests = []
    try:
        sampling = sampling_for(generator.generation, body.options() | {"max_tokens": limit})
        prompts = [generator.encode(prompt, param) for prompt in body.prompts()]
        for prompt in prompts:
            if len(prompt.ids) + (body.token_limit or 1) > generator.context:
                wanted = f"{len(prompt.ids):,} tokens in the prompt and {body.token_limit or 1:,} in the reply"
                fault = f"This model's maximum context length is {generator.context:,} tokens, less than {wanted}."
                raise Refusal(400, f"{fault} Shorten one.", param, "context_length_exceeded")
            requests += [generator.request(prompt, sampling, param, choice) for choice in range(body.n or 1)]
    except UsageError as error:
        raise Refusal(400, str(error), param) from None
    if isinstance(body, Completion) and body.echo and body.logprobs is not None:
        for request in requests:
            request.prompt_picks = []
    return requests


class Exchange(Response):
    """A response that submits its requests to the worker when created, and cancels them if the client leaves."""

    def __init__(self, worker: Worker, name: str, answer: TextAnswer, streams: bool) -> None:
        super().__init__()
        self._worker = worker
        self._name = name
        self._answer = answer
        self._streams = streams
        self._queue: asyncio.Queue[tuple[int, ReplyToken | Error]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(index: int, token: ReplyToken | Error) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._queue.put_nowait, (index, token))

        worker.submit(name, answer.requests, deliver)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(one) for one in (self._respond(scope, receive, send), wait_for_disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._worker.cancel(self._name, self._answer.requests)
            for task in tasks:
                task.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams:
            headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            response = StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
            await response.stream_response(send)
            return
        replies: list[list[ReplyToken]] = [[] for _ in self._answer.requests]
        async for index, token in self._tokens():
            replies[index].append(token)
        await JSONResponse(self._answer.whole(replies))(scope, receive, send)

    async def _tokens(self) -> AsyncIterator[tuple[int, ReplyToken]]:
        unfinished = len(self._answer.requests)
        while unfinished:
            index, token = await self._queue.get()
            if isinstance(token, Error):
                raise Refusal(500, str(token))
            if token.finish_reason is not None:
                unfinished -= 1
            yield index, token

    async def _events(self) -> AsyncIterator[str]:
        yield "".join(map(event, self._answer.opening()))
        try:
            async for index, token in self._tokens():
                if chunk := self._answer.chunk(index, token):
                    yield event(chunk)
        except Refusal as refusal:  # The HTTP status has already been sent, so report the error as an event.
            yield event(refusal.body)
        else:
            yield "".join(map(event, [*self._answer.closing(), "[DONE]"]))
