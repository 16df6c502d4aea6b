"""The text model that `easylaunch.load` returns."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from easylaunch.errors import Error, UsageError
from easylaunch.generation import beams
from easylaunch.generation.engine import Engine, Request
from easylaunch.generation.generator import MEMORY_ADVICE, Generator, explaining_memory
from easylaunch.generation.prompts import Prompt
from easylaunch.generation.sampling import Pick
from easylaunch.generation.settings import ChatPrompt, sampling_for
from easylaunch.generation.text import Reply, ReplyToken, joined


class Model:
    """A prompt is a text to continue, a list of messages to answer, or a list of ids. Use it from one thread.

    The options are the flags of `easylaunch generate`: max_tokens, temperature, top_k, top_p, min_p,
    repetition_penalty, presence_penalty, frequency_penalty, stop, seed, beams, length_penalty and logprobs.
    Messages also take tools and chat_template_kwargs.
    """

    def __init__(
        self, generator: Generator, batch_size: int, folder: str = "", memory_advice: str = MEMORY_ADVICE
    ) -> None:
        """The paths of images are relative to `folder`."""
        self._folder, self._memory_advice = folder, memory_advice
        self.tokenizer, self.context, self.batch_size = generator.tokenizer, generator.context, batch_size
        self._generator = generator
        self._unread: dict[Request, collections.deque[ReplyToken | Error]] = {}

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        (reply,) = self.generate_many({"The prompt": prompt}, **options)
        return reply

    def generate_many(self, prompts: Iterable[Prompt] | Mapping[str, Prompt], **options: Any) -> Iterator[Reply]:
        """Yields the replies in order, generating `batch_size` at a time.

        A mapping's keys name its prompts in errors.
        """
        if isinstance(prompts, str):
            raise UsageError("generate_many takes a list of prompts. Use generate for one.")
        if not isinstance(prompts, Mapping):
            prompts = {f"Prompt {number}": one for number, one in enumerate(prompts, 1)}
        return self.replies_to(self._requests(prompts, options))

    def replies_to(self, requests: list[Request]) -> Iterator[Reply]:
        """Like `generate_many`, for requests that the generator has made. Each may have its own settings."""
        return _replies(self._tokens(requests))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the answer's text as it is generated."""
        return (token.text for token in self.stream_tokens(prompt, **options) if token.text)

    def stream_tokens(self, prompt: Prompt, **options: Any) -> Iterator[ReplyToken]:
        """Yields each token, with the `text`, `reasoning` and `tool_calls` that it completes."""
        return (token for _, token in self._tokens(self._requests({"The prompt": prompt}, options)))

    def _requests(self, prompts: Mapping[str, Any], options: dict[str, Any]) -> list[Request]:
        tools, kwargs = options.pop("tools", None), options.pop("chat_template_kwargs", None)
        if tools or kwargs:
            prompts = {where: ChatPrompt(prompt, (), tools, kwargs) for where, prompt in prompts.items()}
        generator = self._generator
        sampling = sampling_for(generator.generation, options)
        return [
            generator.request(generator.encode(prompt, where, self._folder), sampling, where)
            for where, prompt in prompts.items()
        ]

    def _tokens(self, requests: list[Request]) -> Iterator[tuple[Request, ReplyToken]]:
        """Yields the generated tokens in request order: all of the first request's, then the second's, and so on."""
        if any(request.sampling.beams > 1 for request in requests):
            for request in requests:
                if request.sampling.beams > 1:
                    yield from ((request, token) for token in self._search(request))
                else:
                    yield from self._tokens([request])
            return
        engine = self._engine(self.batch_size if len(requests) > 1 else 1)
        engine.waiting += requests
        self._unread |= {request: collections.deque() for request in requests}
        try:
            for request in requests:
                token: ReplyToken | Error | None = None
                while not (isinstance(token, ReplyToken) and token.finish_reason):
                    while not self._unread[request]:
                        self._step(engine)
                    token = self._unread[request].popleft()
                    if isinstance(token, Error):
                        raise token
                    yield request, token
        finally:
            engine.remove(requests)
            for request in requests:
                del self._unread[request]

    def _engine(self, slots: int, alone: bool = False) -> Engine:
        """Returns an engine with at least `slots` slots, and with no other requests if `alone`.

        If open streams would lose their cache, they are first generated to the end.
        """
        engine = self._generator.engine(1) if self._unread else None
        while engine and (alone or engine.slots < slots) and (engine.running or engine.waiting):
            self._step(engine)
        return self._generator.engine(slots)

    def _step(self, engine: Engine) -> None:
        with self._guarded():
            for request, token in engine.step():
                self._unread[request].append(token)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with explaining_memory(self._memory_advice):
                yield
        except BaseException:
            self._generator.reset()
            for unread in self._unread.values():
                unread.append(Error("This reply was lost when another call failed or was interrupted. Ask again."))
            raise

    def _search(self, request: Request) -> list[ReplyToken]:
        def is_stopped(ids: list[int]) -> bool:
            return any(stop in self._generator.detokenizer.text(ids) for stop in request.stream_decoder.stops)

        runner = self._engine(request.sampling.beams, alone=True).runner
        with self._guarded():
            best = beams.search(runner, request, self.tokenizer.size, is_stopped)
        tokens: list[ReplyToken] = []
        while not tokens or not tokens[-1].finish_reason:
            tokens.append(request.add_token(Pick(best[len(tokens)], 0.0, [])))
        return tokens


def _replies(tokens: Iterable[tuple[Request, ReplyToken]]) -> Iterator[Reply]:
    reply: list[ReplyToken] = []
    for request, token in tokens:
        reply.append(token)
        if token.finish_reason:
            yield joined(reply, request.prompt_tokens, request.sampling.logprobs is not None)
            reply = []
