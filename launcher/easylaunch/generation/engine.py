"""Continuous batching: requests join and leave between steps, and each step gives every running one a token."""

import collections
import math
import os
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from easylaunch.errors import Error
from easylaunch.generation.reply_parser import ReplyParser
from easylaunch.generation.runner import Runner, SlotInput, Weights, row_bucket
from easylaunch.generation.sampling import Pick, Sampler
from easylaunch.generation.settings import Sampling
from easylaunch.generation.text import Finish, ReplyToken, StreamDecoder

NOT_FINITE = "The model's logits are not finite. Try --model.dtype float32, or an earlier checkpoint."


class Request:
    """One reply being generated. Requests with the same seed but a different `choice` sample differently."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        stream_decoder: StreamDecoder,
        stop_ids: Collection[int],
        context: int,
        choice: int = 0,
        pixels: Any = None,
        parser: ReplyParser | None = None,
    ) -> None:
        self.ids = list(prompt)
        self.prompt_tokens = len(prompt)
        self.sampling = sampling
        self.stream_decoder = stream_decoder
        self.stop_ids = stop_ids
        self.pixels = pixels
        self.parser = parser
        self.prompt_picks: list[Pick] | None = None
        """Set it to a list, to have it filled with the log-probabilities of the prompt's tokens after the first."""
        self.max_length = min(len(prompt) + sampling.max_tokens, context)
        self.rng = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, choice])
        self.num_cached = 0
        """How many of `ids` are in the request's cache slot."""

    def add_token(self, pick: Pick) -> ReplyToken:
        self.ids.append(pick.token)
        is_stop_token = pick.token in self.stop_ids
        is_full = len(self.ids) >= self.max_length
        text = self.stream_decoder.add(None if is_stop_token else pick.token, is_last=is_stop_token or is_full)
        finish: Finish | None = None
        if is_stop_token or self.stream_decoder.stopped:
            finish = "stop"
        elif is_full:
            finish = "length"
        if self.parser is None:
            return ReplyToken(pick.token, text, pick.logprob, pick.likeliest, finish)
        parts = self.parser.add(text, is_last=finish is not None)
        if self.parser.is_complete or (finish == "stop" and self.parser.call_count):
            finish = "tool_calls"
        return ReplyToken(
            pick.token, parts.text, pick.logprob, pick.likeliest, finish, parts.reasoning, parts.tool_calls
        )


class Engine:
    def __init__(self, runner: Runner, sampler: Sampler, slots: int) -> None:
        self.runner, self._sampler, self.slots = runner, sampler, slots
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, int] = {}
        """The cache slot of each running request."""

    def reset(self, weights: Weights | None) -> None:
        self.remove([*self.waiting, *self.running])
        self.runner.set_weights(weights)
        self._sampler.reset()

    def compile_all(self) -> None:
        """Compiles every program that any mix of requests can need, on all cores."""
        runner = self.runner
        batch_sizes = {row_bucket(count + 1, self.slots) for count in range(self.slots)}
        with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="compile") as pool:
            self._sampler.compile_in(pool, batch_sizes, runner.compile_in(pool, 1, 1))
            runner.compile_prefill_in(pool)
            for rows in batch_sizes:
                runner.compile_in(pool, rows, 1)

    def remove(self, requests: Iterable[Request]) -> None:
        gone = set(requests)
        self.waiting = collections.deque(one for one in self.waiting if one not in gone)
        self.running = {one: slot for one, slot in self.running.items() if one not in gone}

    def step(self) -> list[tuple[Request, ReplyToken | Error]]:
        """Prefills about one chunk of prompts, so a long one does not stall other requests, then decodes a token."""
        while self.waiting and len(self.running) < self.slots:
            request = self.waiting.popleft()
            slot = min({*range(self.slots)} - {*self.running.values()})
            self.running[request] = slot
            self._sampler.begin(slot, request.ids)
        results = []
        budget = self.runner.chunk
        for request in [one for one in self.running if len(one.ids) - one.num_cached > 1]:
            if budget > 0:
                count = min(len(request.ids) - request.num_cached, self.runner.chunk)
                if request.prompt_picks is not None and len(request.ids) == request.prompt_tokens:
                    request.prompt_picks += self._score_prompt(request)
                else:
                    results += self._run_tokens([request], count)
                budget -= count
        decoding = [one for one in self.running if one.num_cached == len(one.ids) - 1]
        if decoding:
            results += self._run_tokens(decoding, 1)
        return results

    def _score_prompt(self, request: Request) -> list[Pick]:
        """Prefills the prompt's next chunk, and reports on the token after each of its tokens. The last one is left."""
        start = request.num_cached
        request.num_cached = end = min(start + self.runner.chunk, request.prompt_tokens - 1)
        blocks = self.runner.all_logits(SlotInput(self.running[request], request.ids, start, end, request.pixels))
        return self._sampler.report(blocks, request.ids[start + 1 : end + 1], request.sampling.logprobs or 0)

    def _run_tokens(self, requests: list[Request], count: int) -> list[tuple[Request, ReplyToken | Error]]:
        """Runs the next `count` tokens of each request, and samples a token if that leaves none to prefill."""
        slot_inputs = [
            SlotInput(self.running[one], one.ids, one.num_cached, one.num_cached + count, one.pixels)
            for one in requests
        ]
        logits = self.runner(slot_inputs)
        for request in requests:
            request.num_cached += count
        if requests[0].num_cached < len(requests[0].ids):
            np.asarray(logits)  # A host that runs far ahead of CPU devices can deadlock them.
            return []
        picks = self._sampler(logits, [(self.running[one], one.sampling, one.rng) for one in requests])
        results: list[Any] = []
        for request, pick in zip(requests, picks, strict=True):
            result = Error(NOT_FINITE) if math.isnan(pick.logprob) else request.add_token(pick)
            request.num_cached = self.runner.valid_prefix(request.num_cached, len(request.ids))
            if isinstance(result, Error) or result.finish_reason:
                del self.running[request]
            results.append((request, result))
        return results
