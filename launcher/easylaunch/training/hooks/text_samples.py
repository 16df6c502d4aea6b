"""Logs text that the model generates during training."""

from typing import Any

from easylaunch.build.clock import Clock
from easylaunch.build.model import build_compiler
from easylaunch.context import Context
from easylaunch.errors import ConfigError, Error, UsageError, first_line
from easylaunch.generation.generator import Generator
from easylaunch.generation.model import Model
from easylaunch.generation.model_ref import context_of
from easylaunch.generation.prompts import PromptDefaults
from easylaunch.generation.settings import Sampling
from easylaunch.schema.training import Samples
from easylaunch.training.rollouts import recorded_stop_ids
from easylaunch.training.run import Run


class TextSamples:
    """Generates samples with the run's own weights. It holds a decoding cache only while it generates."""

    def __init__(self, settings: Samples, context: Context) -> None:
        if "inputs" not in (context.row or {}):
            raise ConfigError("The samples hook needs a model of text. Remove it.")
        self.settings = settings
        max_context = context_of(context.config, None, trained=True)
        is_chat = context.record.chat_tokens is not None
        stops = recorded_stop_ids(context) if is_chat else []
        compiler = build_compiler(context, Clock())
        self.generator = Generator(compiler, context.layout, context.tokenizer, {"eos_token_id": stops}, max_context)
        self.generator.encode.defaults = PromptDefaults.of(context.record)
        self.prompts: list[Any] = [[{"role": "user", "content": x}] if is_chat else x for x in settings.prompts]
        try:
            encoded = {f"prompt {index}": self.generator.encode(one, "") for index, one in enumerate(self.prompts, 1)}
            requests = [self.generator.request(one, Sampling(), where) for where, one in encoded.items()]
        except UsageError as error:
            raise ConfigError(f"The samples hook: {str(error).replace(', or raise --context', '')}") from None
        self.generator.context = min(max([1, *(len(one.ids) for one in requests)]) + settings.max_tokens, max_context)

    def on_step_end(self, run: Run) -> None:
        settings, log = self.settings, run.context.log
        if not (run.finished or (settings.every and run.step % settings.every == 0)):
            return
        run.wait()
        options = {"max_tokens": settings.max_tokens, "temperature": settings.temperature, "seed": run.context.seed}
        try:
            self.generator.set_weights(run.state.eval_weights)
            replies = Model(self.generator, min(len(self.prompts), 8)).generate_many(self.prompts, **options)
            for prompt, reply in zip(settings.prompts, replies, strict=True):
                reasoning = f"(reasoning {reply.reasoning!r}) " if reply.reasoning else ""
                log.info(f"Sample at step {run.step}: {prompt!r} → {reasoning}{reply.text!r}")
        except Error as error:  # A failed sample must not end the run.
            log.warning(f"No sample at step {run.step}: {first_line(error)}")
        finally:
            self.generator.set_weights(None)
