"""Scores generated replies to the held-out prompts with the functions of eval.metrics."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from easylaunch.build.compiling import Compiler
from easylaunch.config.fields import fields_of
from easylaunch.config.identity import comparable
from easylaunch.config.tree import settings
from easylaunch.context import Context
from easylaunch.data.batches import evaluation_batches
from easylaunch.data.chat.dataset import splits
from easylaunch.data.chat.prompts import PromptRow, prompts_in
from easylaunch.data.chat.replies import ReplyGroup, SampledReply
from easylaunch.data.chat.row_flags import is_labelled_false
from easylaunch.data.settings import Examples, Prompts
from easylaunch.errors import DataError, naming
from easylaunch.evaluation.live import GenerationRequest, LiveModel
from easylaunch.models.layout import Weights
from easylaunch.objectives.rewards import Rewards, TrainerState
from easylaunch.reporting.log import Log

_NOT_FOR_PROMPTS = ("packing", "seq_len", "streaming", "shuffle_buffer", "cursors", "skip_faulty_rows")


def _as_prompts(data: Examples, max_tokens: int) -> Prompts:
    shared = {key: getattr(data, key) for key in fields_of(Examples) if key not in _NOT_FOR_PROMPTS}
    columns = {part: name for part, name in data.named_columns().items() if part in Prompts.known_columns}
    shared.update(columns=columns or None, seq_len="auto", max_completion_length=max_tokens)
    return Prompts(**shared)


def held_out_prompts(data: Examples, context: Context) -> list[PromptRow]:
    """The prompts of the data's evaluation rows, or of a fixed sample of them if eval.max_batches is set."""
    config = context.config
    rows = splits(_as_prompts(data, config.eval.max_tokens), context)["eval"].rows
    count = len(rows)
    if data.eval_path is None and not data.eval_split:
        # Training drops some rows, such as those with no answer, before it holds out its fraction. So the same fraction
        # of the prompts could reach back into the rows that were trained on.
        silent = copy.copy(context)
        silent.log = Log("none")
        silent.log.is_quiet = True
        count = len(splits(data, silent)["eval"].rows.spans)
    held = _LastRows(rows, count)
    batches = evaluation_batches(held, config.train.batch_size, config.eval.max_batches)
    prompts = [prompt for batch in batches for prompt in prompts_in(batch)]
    if not isinstance(data, Prompts):  # A bad answer is nothing to compare a reply with.
        label = data.named_columns().get("label")
        prompts = [prompt for prompt in prompts if not is_labelled_false(prompt.columns, label)]
    if not prompts:
        raise DataError("every held-out row is labelled false. Hold out more, or set eval.prompts.")
    return prompts


@dataclasses.dataclass
class _LastRows:
    rows: Any
    count: int

    def __len__(self) -> int:
        return min(self.count, len(self.rows))

    def take(self, indices: np.ndarray) -> Any:
        return self.rows.take(indices + len(self.rows) - len(self))


def _own_prompts(context: Context) -> Prompts:
    """The settings that read eval.prompts, and render them as the run's rows were rendered."""
    prompts, record = context.config.evaluation_prompts(), context.run_record
    if record is None:
        return prompts
    if record.chat_tokens is None:  # A run on plain text. Its tokenizer may have a template that it never saw.
        return dataclasses.replace(prompts, chat_template="raw")
    kwargs = (record.chat_template_kwargs or {}) | prompts.chat_template_kwargs
    return dataclasses.replace(prompts, chat_template_kwargs=kwargs)


class ReplyScores:
    def __init__(self, context: Context, compiler: Compiler) -> None:
        config = context.config
        self._total_steps = context.total_steps
        if config.eval.prompts:
            sets = {"": _own_prompts(context)}
        else:
            sets = ({"": config.data} if config.data.evaluates else {}) | config.evaluation_sets()
        # Reading prompts may choose a chat template, which must not turn a run on plain text into one on chats.
        reading, template = context.for_evaluation(), context.tokenizer.chat_template
        reading.record = copy.deepcopy(context.record)
        with naming("eval.metrics"):
            self._prompts = {
                name: context.local_main_first(partial(held_out_prompts, data, reading)) for name, data in sets.items()
            }
        context.tokenizer.chat_template = template
        self._model = LiveModel(context, compiler, reading.record.end_of_turn)
        self._functions = Rewards(config.eval.metrics, (), {}, context.hosts, key="eval.metrics")
        asked = [(prompt.ids, prompt.columns) for prompts in self._prompts.values() for prompt in prompts]
        metrics = [comparable(one.plain, one) for one in settings(config) if one.key == ("eval", "metrics")]
        self.identity = metrics, config.eval.max_tokens, asked
        """Scores can be compared only if this is the same."""

    def __call__(self, weights: Weights, step: int, should_stop: Callable[[], Any]) -> dict[str, float]:
        """Each function's mean over the replies that it judged."""
        metrics: dict[str, float] = {}
        for name, prompts in self._prompts.items():
            with self._model.using(weights, should_stop):
                groups = self._answered(prompts)
            scores, logged = self._functions.by_name(groups, TrainerState(step, self._total_steps))
            means = {key: np.nanmean(values) for key, values in scores.items() if not np.isnan(values).all()}
            means |= {key: total / count for key, (total, count) in logged.items()}
            metrics |= {f"replies/{key}/{name}".removesuffix("/"): float(mean) for key, mean in means.items()}
        return metrics

    def _answered(self, prompts: list[PromptRow]) -> list[ReplyGroup]:
        greedy = {"temperature": 0, "beams": 1}
        replies = self._model.replies(
            [GenerationRequest(one.ids, greedy | {"max_tokens": one.max_tokens}) for one in prompts]
        )
        sampled = (
            SampledReply(one.ids, self._model.text_of(one), one.finish_reason == "length", [], 0) for one in replies
        )
        return [ReplyGroup(prompt, [reply]) for prompt, reply in zip(prompts, sampled, strict=True)]
