"""Turns a batch of prompts into the rows of an update, with replies that the current weights generate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.build.compiling import Compiler
from easylaunch.build.step import forward_program, micro_batch_size
from easylaunch.context import Context
from easylaunch.data.chat.prompts import prompts_in
from easylaunch.data.chat.replies import Assessment, ReplyGroup, Sums, reply_batch
from easylaunch.data.rows import Batch
from easylaunch.generation.groups import GroupEngine, replica_axes
from easylaunch.generation.text import Detokenizer
from easylaunch.hub.generation_config import stop_ids
from easylaunch.models.layout import Weights
from easylaunch.objectives.head import log_probs
from easylaunch.objectives.rewards import TrainerState
from easylaunch.objectives.settings import MOST_REPLIES, OnPolicy
from easylaunch.parallel.activations import devices_on
from easylaunch.parallel.feed import Feed
from easylaunch.parallel.microbatches import batch_devices
from easylaunch.training.run import Run

_TRAINING, _EVALUATION = 0, 1
_SHOWN_CHARACTERS = 600
_PATIENCE = 5


class Rollout(NamedTuple):
    """The rows of a step."""

    batch: Batch
    sums: Sums
    """The metrics of the replies."""
    updates: int = 1

    @property
    def means(self) -> dict[str, Any]:
        return {name: np.float64(total / (count or 1)) for name, (total, count) in self.sums.items()}


class Rollouts:
    def __init__(self, context: Context, compiler: Compiler, objective: Any, slots: int) -> None:
        self._context, self._objective, self._clock = context, objective, compiler.clock
        self._settings: OnPolicy = context.config.objective
        self._width = context.row_length or 0
        self._steps_without_signal = 0
        self.has_rewards = hasattr(objective, "assess")
        self.prepare: Callable[[Batch, int], Batch] | None = None
        """Computes extra arrays to add to each batch, given its size."""
        tokenizer, layout, temperature = context.tokenizer, context.layout, self._settings.temperature
        ending = context.record.end_of_turn
        self._engine = GroupEngine(
            compiler,
            layout,
            self._settings,
            slots,
            self._width,
            Detokenizer(tokenizer),
            tokenizer.size,
            [*recorded_stop_ids(context), *([] if ending is None else [ending])],
        )
        self._log_probs = forward_program(
            compiler, layout, lambda model, rows: log_probs(model, rows, temperature), micro_batch_size(context)
        )

    def for_training(self, prompts: Batch, run: Run) -> Rollout:
        run.wait()  # The last update's memory is needed for the cache.
        settings, weights = self._settings, run.state.frozen | run.state.weights
        with self._clock.timing("generate"):
            groups = self._generate(prompts, settings.num_generations, (_TRAINING, run.step), weights)
        with self._clock.timing("reward"):
            assessment = self._assess(groups, run.step)
        if settings.log_replies_every and (run.step == 0 or (run.step + 1) % settings.log_replies_every == 0):
            self._context.log.info(_sample_text(run.step + 1, groups, assessment.rewards))
        self._steps_without_signal = 0 if assessment.advantages.any() else self._steps_without_signal + 1
        if self.has_rewards and self._steps_without_signal == _PATIENCE:
            fault = f"For {_PATIENCE} steps, no reply has been rewarded above another to the same prompt"
            self._context.log.warning(f"{fault}, so there is nothing to learn. Look at the replies and the rewards.")
        batch = self._rows(groups, assessment, len(prompts["valid"]))
        if settings.num_iterations > 1:
            rows = Feed(self._context.mesh, len(batch["valid"]))(batch)
            batch["old_log_probs"] = self._log_probs(rows, weights)
        return Rollout(batch, _reply_sums(groups) | assessment.sums, settings.num_iterations)

    def for_evaluation(self, prompts: Batch, batch_index: int, weights: Weights, step: int) -> Rollout:
        """A batch has the same randomness in every evaluation. With rewards, no rows are made."""
        replies = self._settings.num_generations_eval or self._settings.num_generations
        groups = self._generate(prompts, replies, (_EVALUATION, batch_index), weights)
        assessment = self._assess(groups, step)
        batch = {} if self.has_rewards else self._rows(groups, assessment, len(prompts["valid"]))
        return Rollout(batch, _reply_sums(groups) | assessment.sums)

    def _generate(self, batch: Batch, replies: int, seed_path: tuple[int, int], weights: Weights) -> list[ReplyGroup]:
        prompts = prompts_in(batch)
        seeds = ((self._context.seed, *seed_path, place) for place in range(len(prompts)))
        keys = np.array([np.random.SeedSequence(one).generate_state(2 * replies) for one in seeds])
        return self._engine(prompts, keys.reshape(len(prompts), replies, 2), weights, self._clock.tick)

    def _assess(self, groups: Sequence[ReplyGroup], step: int) -> Assessment:
        if not self.has_rewards:
            return Assessment.unscored(groups)
        return self._objective.assess(groups, TrainerState(step, self._context.total_steps))

    def _rows(self, groups: Sequence[ReplyGroup], assessment: Assessment, batch_size: int) -> Batch:
        rows = batch_size * len(groups[0].replies)
        batch = reply_batch(groups, assessment, rows, self._width, batch_devices(self._context.mesh))
        return batch | self.prepare(batch, rows) if self.prepare else batch


def recorded_stop_ids(context: Context) -> list[int]:
    """The tokens that end a reply. They are recorded, since a full fine-tune resumes without its pretrained model."""
    record = context.record
    record.stop_ids = context.inherited.record.stop_ids if context.inherited.record else None
    if record.stop_ids is None:
        base = context.pretrained
        has_its_tokenizer = base and context.config.data.tokenizer == base.tokenizer
        record.stop_ids = stop_ids(base.generation() if base and has_its_tokenizer else {}, context.tokenizer.eos_id)
    return record.stop_ids


def _reply_sums(groups: Sequence[ReplyGroup]) -> Sums:
    replies = [reply for group in groups for reply in group.replies]
    tokens = sum(len(reply.ids) for reply in replies)
    return {
        "reply_length": (tokens, len(replies)),
        "longest_reply": (max(len(reply.ids) for reply in replies), 1),
        "cut_replies": (sum(reply.is_cut for reply in replies), len(replies)),
        "entropy": (sum(reply.entropy for reply in replies), tokens),
    }


def _sample_text(step: int, groups: Sequence[ReplyGroup], rewards: np.ndarray) -> str:
    """The first prompt, with its best and its worst reply."""

    def shortened(text: str) -> str:
        half = _SHOWN_CHARACTERS // 2
        return repr(text) if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"

    prompt, replies = groups[0]
    lines = [f"Replies at step {step} to {shortened(prompt.messages[-1]['content'])}"]
    ranked = np.argsort(-rewards[0], kind="stable")
    for index in dict.fromkeys([ranked[0], ranked[-1]]):
        reward = "" if np.isnan(rewards[0, index]) else f"reward {rewards[0, index]:.4g}: "
        lines.append(f"  {reward}{shortened(replies[index].text)}")
    return "\n".join(lines)


def build_rollouts(
    context: Context, compiler: Compiler, objective: Any, max_in_memory: int | None = None
) -> Rollouts | None:
    """`max_in_memory` is how many replies a replica has the memory for, if that is known."""
    config, settings = context.config, context.config.objective
    if not config.replies_per_prompt:
        return None
    most = settings.concurrent_replies
    if most == "auto":
        earlier = context.inherited.record.choices if context.inherited.record and not context.training else {}
        most = (earlier | context.inherited.choices).get("concurrent_replies") or max_in_memory or MOST_REPLIES
    share = config.rows_per_step // devices_on(replica_axes(context.layout), context.mesh)
    slots = context.record.choices["concurrent_replies"] = max(min(most, share), settings.largest_group)
    return Rollouts(context, compiler, objective, slots)
