"""Generates replies and computes likelihoods with the weights that are being evaluated."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from easylaunch.build.compiling import Compiler
from easylaunch.context import Context
from easylaunch.generation.decoding_weights import decoding_copies
from easylaunch.generation.engine import Request
from easylaunch.generation.generator import Generator
from easylaunch.generation.likelihood import Continuation, Likelihood, Likelihoods
from easylaunch.generation.model import Model
from easylaunch.generation.model_ref import context_of
from easylaunch.generation.prompts import Encoded
from easylaunch.generation.runner import bucket
from easylaunch.generation.settings import sampling_for
from easylaunch.generation.text import Detokenizer, Reply
from easylaunch.hub.generation_config import stop_ids, trained_generation
from easylaunch.models.layout import Weights
from easylaunch.models.parts import can_cache, is_built_in
from easylaunch.models.settings import Transformer
from easylaunch.objectives.head import takes_segments

_MEMORY_ADVICE = "Lower eval.concurrent_replies or eval.max_length, which size the cache."


class Stopped(Exception):
    """The run was asked to stop during an evaluation."""


class GenerationRequest(NamedTuple):
    ids: list[int]
    options: Mapping[str, Any]
    """Sampling options. They must include max_tokens."""


def _isolates_segments(context: Context) -> bool:
    """Whether texts can share a row. A user's model or mixer is trusted with that only if it trains on packed rows."""
    model = context.layout.model(cast(Weights, context.layout.shapes))
    settings = context.config.model
    is_ours = is_built_in(type(model)) and not (isinstance(settings, Transformer) and settings.parts)
    return takes_segments(model) and (is_ours or "segments" in (context.row or {}))


class LiveModel:
    """Every process must make the same calls, and each gets all the results."""

    def __init__(self, context: Context, compiler: Compiler, ending: int | str | None) -> None:
        """`ending` is the token or the text that ends the assistant's turn, if the prompts are chats."""
        self._context, self._compiler, self._ending = context, compiler, ending
        self.tokenizer = context.tokenizer
        self._detokenizer = Detokenizer(self.tokenizer)
        is_run = context.run_record is not None
        self.max_length = context.config.eval.max_length or context_of(context.config, None, trained=is_run)
        self._likelihoods = Likelihoods(compiler, context.layout, packs=_isolates_segments(context))
        self._generator = functools.cache(self._new_generator)

    @contextlib.contextmanager
    def using(self, weights: Weights, should_stop: Callable[[], Any]) -> Iterator[None]:
        """Within the block, calls use `weights`, and raise `Stopped` as soon as `should_stop()` is true."""
        self._weights, self._should_stop = weights, should_stop
        try:
            yield
        finally:
            del self._weights

    def likelihoods(self, continuations: Sequence[Continuation]) -> list[Likelihood]:
        with self._task("Scoring", len(continuations)) as advance:
            return self._likelihoods(continuations, self._weights, self.max_length, advance)

    def replies(self, questions: Sequence[GenerationRequest]) -> list[Reply]:
        """The cache is only as long as these questions need, and is freed on return."""
        longest = max(len(one.ids) + one.options["max_tokens"] for one in questions)
        generator = self._generator(bucket(longest, max(longest, self.max_length), least=128))
        requests: list[Request] = []
        for index, (ids, options) in enumerate(questions):
            sampling = sampling_for(self._generation, {**options, "seed": self._context.seed})
            requests.append(generator.request(Encoded(ids, self._ending), sampling, "A prompt", choice=index))
        slots = min(self._context.config.eval.concurrent_replies, len(requests))
        replies = []
        generator.set_weights(self._decoding_weights())
        try:
            with self._task("Generating", len(requests)) as advance:
                for reply in Model(generator, slots, memory_advice=_MEMORY_ADVICE).replies_to(requests):
                    replies.append(reply)
                    advance(1)
        finally:
            generator.set_weights(None)
        return replies

    @functools.cached_property
    def _generation(self) -> dict[str, Any]:
        """The generation config. A run has recorded its base's by its first evaluation."""
        context = self._context
        if record := context.run_record:
            return trained_generation(record)
        return context.pretrained.generation() if context.pretrained else {}

    def text_of(self, reply: Reply) -> str:
        """The reply decoded apart from its prompt, and without what ended the turn."""
        stop_tokens = [*stop_ids(self._generation, self.tokenizer.eos_id), self._ending]
        text = self._detokenizer.text(reply.ids[:-1] if reply.ids[-1] in stop_tokens else reply.ids)
        return text.partition(self._ending)[0] if isinstance(self._ending, str) else text

    def _new_generator(self, length: int) -> Generator:
        return Generator(self._compiler, self._context.layout, self.tokenizer, self._generation, length)

    def _decoding_weights(self) -> Weights:
        """A copy decodes faster, but an accelerator that is also training may have no memory for one."""
        layout = self._context.layout
        has_room = not self._context.training or layout.mesh.devices.flat[0].platform == "cpu"
        copies = decoding_copies(layout, ()) if has_room and can_cache(layout) else {}
        return self._weights | {name: copy(self._weights[name]) for name, copy in copies.items()}

    @contextlib.contextmanager
    def _task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        with self._context.log.task(name, total) as advance:

            def advance_or_stop(amount: int) -> None:
                advance(amount)
                if self._should_stop():
                    raise Stopped

            yield advance_or_stop
