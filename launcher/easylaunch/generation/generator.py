"""Generates text with one loaded model. The Python API, the command, the server and the hook all use it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

from easylaunch.build.compiling import Compiler
from easylaunch.data.text.tokenizer import Tokenizer
from easylaunch.errors import Error, UsageError
from easylaunch.generation.cached import Cached
from easylaunch.generation.engine import Engine, Request
from easylaunch.generation.prompts import Encoded, PromptEncoder
from easylaunch.generation.recomputed import Recomputed
from easylaunch.generation.reply_formats import format_of, schemas_of
from easylaunch.generation.reply_parser import ReplyParser
from easylaunch.generation.runner import Runner, Weights
from easylaunch.generation.sampling import Sampler
from easylaunch.generation.settings import Sampling
from easylaunch.generation.text import Detokenizer, StreamDecoder
from easylaunch.hub.generation_config import stop_ids
from easylaunch.models.language import LanguageModel
from easylaunch.models.layout import Layout
from easylaunch.models.parts import can_cache, is_built_in

MEMORY_ADVICE = "Lower --context or --batch-size, which size the cache, or set --model.quantization."
_MARKER_TOKENS = 32
"""Enough of a prompt's end to hold a marker, even with a token for each byte."""


@contextlib.contextmanager
def explaining_memory(advice: str = MEMORY_ADVICE) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise Error(f"Out of memory: {str(error).splitlines()[0][:300]}\n{advice}") from error


class Generator:
    """Turns prompts into requests, and owns the engine that runs them.

    `generation` is the model's generation config. `context` is the most tokens in a prompt and its reply together.
    """

    def __init__(
        self, compiler: Compiler, layout: Layout, tokenizer: Tokenizer, generation: Mapping[str, Any], context: int
    ) -> None:
        self.tokenizer = tokenizer
        self.generation = dict(generation)
        self.context = context
        model = layout.model(cast(Weights, layout.shapes))
        is_ours = isinstance(model, LanguageModel) and is_built_in(type(model))
        self.has_cache = can_cache(layout)
        self.encode = PromptEncoder(tokenizer, model.model.config if is_ours else None)
        self.detokenizer = Detokenizer(tokenizer)
        self._compiler, self._layout = compiler, layout
        self._engine: Engine | None = None
        self._weights: Weights | None = None

    def set_weights(self, weights: Weights | None) -> None:
        """Replaces the weights, and empties the cache. None frees the memory of both."""
        self._weights = weights
        self.reset()

    def reset(self) -> None:
        """Drops all requests and the cache, since a failed program may have consumed the cache's donated buffers."""
        if self._engine:
            self._engine.reset(self._weights)

    def request(self, prompt: Encoded, sampling: Sampling, where: str, choice: int = 0) -> Request:
        if len(prompt.ids) >= self.context:
            fault = f"{where} has {len(prompt.ids):,} tokens, which leaves no room in a context of {self.context:,}"
            raise UsageError(f"{fault}. Shorten it, or raise --context.")
        stops = [*sampling.stop, prompt.ending] if isinstance(prompt.ending, str) else [*sampling.stop]
        special = self.detokenizer.special
        parser, markers = None, set[int]()
        if prompt.is_chat:
            format = format_of(self.tokenizer.chat_template)
            schemas = schemas_of(prompt.tools) if prompt.tools else None
            parser = ReplyParser(format, self.tokenizer.decode(prompt.ids[-_MARKER_TOKENS:]), schemas, prompt.one_call)
            markers = {special[one] for one in format.tokens(with_calls=bool(prompt.tools)) if one in special}
            if format.ending and prompt.tools:
                stops.append(format.ending)
        special_ids = [special.get(stop) for stop in stops]
        candidates = [*stop_ids(self.generation, self.tokenizer.eos_id), prompt.ending, *special_ids]
        stop_tokens = {one for one in candidates if isinstance(one, int)}
        stream_decoder = StreamDecoder(self.detokenizer, [] if prompt.is_chat else prompt.ids[-6:], stops, markers)
        return Request(prompt.ids, sampling, stream_decoder, stop_tokens, self.context, choice, prompt.pixels(), parser)

    def engine(self, slots: int) -> Engine:
        """Returns an engine with at least `slots` slots. Growing replaces the engine, and drops its requests."""
        if self._engine is None or self._engine.slots < slots:
            if self._engine:
                self._engine.reset(None)
            runner_class = Cached if self.has_cache else Recomputed
            runner: Runner = runner_class(self._compiler, self._layout, slots, self.context)
            self._engine = Engine(runner, Sampler(self._compiler, slots, self.tokenizer.size), slots)
            self.reset()
        return self._engine

    def warm_up(self, slots: int) -> None:
        """Compiles ahead, and generates one token, so that a cache which does not fit shows now."""
        engine = self.engine(slots)
        with explaining_memory():
            engine.compile_all()
            engine.waiting.append(self.request(Encoded([0]), Sampling(max_tokens=1), ""))
            engine.step()
