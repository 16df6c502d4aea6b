"""Scores texts and conversations with a model that has a score head: a reward model or a classifier."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from easylaunch.build.clock import Clock
from easylaunch.build.compiling import Compiler
from easylaunch.build.frozen_model import frozen_model
from easylaunch.build.model import build_compiler
from easylaunch.build.step import forward_program
from easylaunch.context import Context
from easylaunch.data.chat import templates
from easylaunch.data.chat.encoder import ChatEncoder, Rendered
from easylaunch.data.chat.messages import are_messages, messages
from easylaunch.data.chat.packing import pack, packed_batch
from easylaunch.data.fields import Findings, shown
from easylaunch.errors import ConfigError, UsageError
from easylaunch.generation.likelihood import EFFICIENT_ROW
from easylaunch.generation.prompts import PromptDefaults
from easylaunch.generation.runner import bucket
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.models.layout import Weights
from easylaunch.models.settings.score_head import known_labels, pad_id, without_padding
from easylaunch.objectives.head import token_scores
from easylaunch.objectives.rewards import Answered, RewardModel
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.microbatches import batch_devices

Text = str | Sequence[dict[str, Any]]


class Scorer:
    """A text is scored as it is, and a list of messages through the chat template, as in training."""

    def __init__(
        self, compiler: Compiler, context: Context, weights: Callable[[], Weights], defaults: PromptDefaults
    ) -> None:
        self.tokenizer = tokenizer = context.tokenizer
        self.labels = known_labels(context)
        """The name of each score."""
        model = context.config.model
        self._most_tokens = model.max_position_embeddings if getattr(model, "learned_positions", False) else 2**30
        self._pad_id, self._weights = pad_id(context), weights
        raw = templates.built_in("raw", tokenizer)
        self._raw = ChatEncoder(tokenizer, raw, parse=defaults.parse)
        chat = ChatEncoder(tokenizer, tokenizer.chat_template or raw, parse=defaults.parse)
        self._chat = chat.with_kwargs(defaults.template_kwargs or {}, "The model")
        self._feed = Feed(compiler.mesh, batch_devices(compiler.mesh))
        self._shortest_row = EFFICIENT_ROW[compiler.mesh.devices.flat[0].platform]
        self._program = forward_program(compiler, context.layout, token_scores, 1)

    def score(self, text: Text, tools: list[Any] | None = None) -> np.ndarray:
        """The logit of each of `labels`. A reward model has one."""
        return self.score_many({"The text": text}, tools)[0]

    def score_many(self, texts: Iterable[Text] | Mapping[str, Text], tools: list[Any] | None = None) -> np.ndarray:
        """The logits as [texts, labels]. A mapping's keys name its texts in errors."""
        if isinstance(texts, str):
            raise UsageError("score_many takes a list of texts. Use score for one.")
        if not isinstance(texts, Mapping):
            texts = {f"Text {number}": one for number, one in enumerate(texts, 1)}
        return self._scores([self._rendered(text, tools, where) for where, text in texts.items()])

    def rewards(self, answered: Answered) -> np.ndarray:
        """The score of each reply, after its prompt."""
        chats = ((prompt, [*prompt.messages, reply.message]) for prompt, reply in answered)
        return self._scores([self._rendered(turns, prompt.tools, prompt.where) for prompt, turns in chats])[:, 0]

    def _rendered(self, text: Any, tools: list[Any] | None, where: str) -> Rendered:
        if isinstance(text, str):
            return self._raw.render_whole([{"role": "user", "content": text}], None, where, prompt=False)
        if not are_messages(text):
            raise UsageError(f"{where}: {shown(text)} cannot be scored. Give a text, or a list of messages.")
        try:
            turns = messages(text, Findings())
        except ValueError as error:
            raise UsageError(f"{where}: {error}.") from None
        if any("images" in turn for turn in turns):
            raise UsageError(f"{where} has an image. Score such rows with `easylaunch eval`.")
        return self._chat.render_whole(turns, tools, where, prompt=False)

    def _scores(self, rendered: list[Rendered]) -> np.ndarray:
        """Packs the texts, and runs one row at a time on each device."""
        scores = np.zeros((len(rendered), len(self.labels)), np.float32)
        if not rendered:
            return scores
        texts = [without_padding(ids, self._pad_id) for ids, _ in self._chat.encode(rendered)]
        lengths = np.array(list(map(len, texts)))
        if not 0 < lengths.min() <= lengths.max() <= self._most_tokens:
            index = lengths.argmax() if lengths.min() else lengths.argmin()
            raise UsageError(f"{rendered[index].where} has {lengths[index]:,} tokens, which the model cannot score.")
        longest, total = int(lengths.max()), int(lengths.sum())
        width = bucket(max(longest, min(total, self._shortest_row)), self._most_tokens, least=128)
        rows, size = pack(lengths, width), self._feed.batch_size
        for start in range(0, rows.max() + 1, size):
            members = [np.flatnonzero(rows == row) for row in range(start, start + size)]
            batch = packed_batch([[np.append(texts[one], 0) for one in own] for own in members], width)
            by_token = np.asarray(self._program(self._feed(batch | {"valid": np.ones(size, bool)}), self._weights()))
            for row, own in zip(by_token, members, strict=True):
                scores[own] = row[np.cumsum(lengths[own]) - 1]
        return scores


def reward_model(context: Context, key: str, name: str, quantization: str | None) -> RewardModel:
    """Opens a reward model on the run's mesh. It has its own tokenizer and chat template."""
    model = frozen_model(context, key, name, None, quantization)
    if (count := len(known_labels(model.context))) != 1:
        has = f"{count} scores" if count else "no score head"
        raise ConfigError(f"{key} has {has}, and a reward is one score. Train one with objective.type reward.")
    base = model.context.pretrained
    defaults = PromptDefaults.of(base.record) if isinstance(base, PretrainedRun) else PromptDefaults()
    # A reply that spells out a special token must not be able to end its own turn.
    scorer = Scorer(
        build_compiler(context, Clock()), model.context, lambda: model.weights, defaults._replace(parse=False)
    )

    def rewards(answered: Answered) -> np.ndarray:
        scores = scorer.rewards(answered)
        if not np.isfinite(scores).all():
            where = answered[int(np.isfinite(scores).argmin())][0].where
            raise ConfigError(f"{key} gave a score that is not finite, on {where}. Try model.dtype float32.")
        return scores

    return rewards
