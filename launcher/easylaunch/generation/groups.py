"""Generates a group of replies to each prompt, for training, with continuous batching on every replica of the mesh.

All processes run this same schedule, and each sees every token. So no replies need to be exchanged afterwards.
"""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from easylaunch.build.compiling import Compiler, Program
from easylaunch.data.chat.prompts import PromptRow
from easylaunch.data.chat.replies import ReplyGroup, SampledReply
from easylaunch.errors import TrainingError
from easylaunch.generation.cached import Cached
from easylaunch.generation.decoding_weights import decoding_copies
from easylaunch.generation.recomputed import Recomputed
from easylaunch.generation.runner import Runner, SlotInput, Weights, bucket, padded_rows
from easylaunch.generation.sampling import draw
from easylaunch.generation.text import Detokenizer
from easylaunch.hardware.usage import release_host_memory
from easylaunch.models.layout import Layout
from easylaunch.models.parts import can_cache
from easylaunch.objectives.settings import OnPolicy
from easylaunch.parallel.activations import devices_on


def replica_axes(layout: Layout) -> tuple[str, ...]:
    """The mesh axes along which devices generate for prompts of their own. A model with no cache has one replica."""
    return tuple(axis for axis in ("data", "fsdp") if layout.mesh.shape[axis] > 1 and can_cache(layout))


@dataclass(eq=False)
class _Sequence:
    """A prompt, and a reply to it as far as it has come."""

    ids: list[int]
    max_length: int
    key: np.ndarray
    slot: int = 0
    num_cached: int = 0
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    is_stopped: bool = False


class GroupEngine:
    def __init__(
        self,
        compiler: Compiler,
        layout: Layout,
        settings: OnPolicy,
        slots: int,
        max_length: int,
        detokenizer: Detokenizer,
        vocab_size: int,
        stops: Collection[int | str],
    ) -> None:
        """Each replica has `slots` slots. Only ids below `vocab_size` are sampled, and any of `stops` ends a reply."""
        self._compiler, self._layout = compiler, layout
        self._axes = replica_axes(layout)
        self._replicas = devices_on(self._axes, layout.mesh)
        self._slots, self._max_length = slots, max_length
        self._detokenizer = detokenizer
        self._stop_ids = {one for one in stops if isinstance(one, int)}
        self._stop_texts = [one for one in stops if isinstance(one, str)]
        self._runners: dict[int, Runner] = {}
        self._copies = decoding_copies(layout, self._axes) if can_cache(layout) else {}

        def sample(batch: dict[str, Array]) -> Any:
            filters = settings.temperature, settings.top_k, settings.top_p, settings.min_p
            return draw(batch["logits"], batch["keys"], batch["positions"], vocab_size, *filters)

        self._sample = Program(compiler, sample, out_shardings=layout.replicated)

    def __call__(
        self, prompts: Sequence[PromptRow], keys: np.ndarray, weights: Weights, on_token: Callable[[], Any]
    ) -> list[ReplyGroup]:
        """`keys` is [prompts, replies, 2]: all that is random in each reply. The cache is freed on return."""
        groups = [
            [_Sequence(list(prompt.ids), len(prompt.ids) + prompt.max_tokens, key) for key in own]
            for prompt, own in zip(prompts, keys, strict=True)
        ]
        runner = self._runner(max(group[0].max_length - 1 for group in groups))
        runner.set_weights(weights | {name: copy(weights[name]) for name, copy in self._copies.items()})
        try:
            waiting, running = collections.deque(groups), list[_Sequence]()
            while waiting or running:
                while admitted := self._admitted(waiting, running):
                    self._prefill_groups(runner, admitted)
                    running += [sequence for group in admitted for sequence in group]
                self._decode(runner, running)
                running = [one for one in running if not one.is_stopped and len(one.ids) < one.max_length]
                on_token()
        finally:
            runner.set_weights(None)
        release_host_memory()
        pairs = zip(prompts, groups, strict=True)
        return [ReplyGroup(prompt, list(map(self._reply, group))) for prompt, group in pairs]

    def _runner(self, length: int) -> Runner:
        """A runner whose cache is not much longer than these replies need."""
        context = bucket(length, self._max_length, least=128)
        if context not in self._runners:
            arguments = self._compiler, self._layout, self._slots, context
            self._runners[context] = (
                Cached(*arguments, self._axes) if can_cache(self._layout) else Recomputed(*arguments)
            )
        return self._runners[context]

    def _admitted(self, waiting: collections.deque[list[_Sequence]], running: list[_Sequence]) -> list[list[_Sequence]]:
        """Gives slots to the next group, on each replica that has room for one."""
        if not waiting:
            return []
        is_free = np.ones(self._replicas * self._slots, bool)
        is_free[[sequence.slot for sequence in running]] = False
        admitted = []
        for replica, own in enumerate(is_free.reshape(self._replicas, -1)):
            if waiting and own.sum() >= len(waiting[0]):
                admitted.append(group := waiting.popleft())
                for sequence, slot in zip(group, np.flatnonzero(own).tolist(), strict=False):
                    sequence.slot = replica * self._slots + slot
        return admitted

    def _prefill_groups(self, runner: Runner, groups: list[list[_Sequence]]) -> None:
        """Reads each prompt once, and copies its cache. Its last token is left for the first decoding step."""
        self._prefill(runner, [group[0] for group in groups])
        if sources := {one.slot: first.slot for first, *others in groups for one in others if first.num_cached}:
            runner.copy(sources)
        for first, *others in groups:
            for sequence in others:
                sequence.num_cached = first.num_cached

    def _prefill(self, runner: Runner, sequences: list[_Sequence]) -> None:
        """Caches all but the last token of each sequence. No two are on one replica."""
        while behind := [one for one in sequences if one.num_cached < len(one.ids) - 1]:
            inputs = []
            for one in behind:
                start, one.num_cached = one.num_cached, min(one.num_cached + runner.chunk, len(one.ids) - 1)
                inputs.append(SlotInput(one.slot, one.ids, start, one.num_cached))
            jax.block_until_ready(runner(inputs))  # A host that runs far ahead of CPU devices can deadlock them.

    def _decode(self, runner: Runner, running: list[_Sequence]) -> None:
        """Adds a token to each sequence."""
        for outdated in [one for one in running if one.num_cached < len(one.ids) - 1]:
            self._prefill(runner, [outdated])
        logits = runner([SlotInput(one.slot, one.ids, one.num_cached, len(one.ids)) for one in running])
        size, rows = padded_rows([one.slot for one in running], self._slots, self._replicas)
        keys, positions = np.zeros((size, 2), np.uint32), np.zeros(size, np.uint32)
        keys[rows], positions[rows] = [one.key for one in running], [len(one.ids) for one in running]
        drawn = self._sample({"logits": logits, "keys": keys, "positions": positions})
        by_row = zip(running, *(np.asarray(array)[rows].tolist() for array in drawn), strict=True)
        for sequence, token, log_prob, entropy in by_row:
            if not math.isfinite(log_prob):
                raise TrainingError(
                    "The model's logits are not finite. Lower optimizer.lr, or set model.dtype float32."
                )
            sequence.ids.append(token)
            sequence.log_probs.append(log_prob)
            sequence.entropy += entropy
            sequence.num_cached = runner.valid_prefix(len(sequence.ids) - 1, len(sequence.ids))
            sequence.is_stopped = token in self._stop_ids or self._has_stop_text(sequence)

    def _has_stop_text(self, sequence: _Sequence) -> bool:
        return any(
            stop in self._detokenizer.text(sequence.ids[-min(len(stop.encode()) + 1, len(sequence.log_probs)) :])
            for stop in self._stop_texts
        )

    def _reply(self, sequence: _Sequence) -> SampledReply:
        ids = sequence.ids[-len(sequence.log_probs) :]
        text = self._detokenizer.text(ids[:-1] if ids[-1] in self._stop_ids else ids)
        for stop in self._stop_texts:
            text = text.partition(stop)[0]
        return SampledReply(ids, text, not sequence.is_stopped, sequence.log_probs, sequence.entropy)
