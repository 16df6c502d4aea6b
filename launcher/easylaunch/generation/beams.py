"""Beam search, with the default scoring and stopping rule of transformers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from easylaunch.errors import Error
from easylaunch.generation.engine import NOT_FINITE, Request
from easylaunch.generation.runner import Runner, SlotInput
from easylaunch.generation.sampling import penalized, seen_in


class _Beam(NamedTuple):
    ids: list[int]
    score: float
    slot: int


def _logits(runner: Runner, beams: list[_Beam], num_cached: int, pixels: np.ndarray | None) -> np.ndarray:
    length = len(beams[0].ids)
    num_cached = runner.valid_prefix(num_cached, length)
    if num_cached == length - 1:
        slot_inputs = [SlotInput(beam.slot, beam.ids, num_cached, length) for beam in beams]
        return np.asarray(runner(slot_inputs))[: len(beams)]
    rows = []
    for ids, _, slot in beams:
        for start in range(num_cached, length, runner.chunk):
            logits = np.asarray(runner([SlotInput(slot, ids, start, min(start + runner.chunk, length), pixels)]))
        rows.append(logits[0])
    return np.stack(rows)


def _scores(logits: np.ndarray, beams: list[_Beam], request: Request, vocab_size: int) -> np.ndarray:
    """The score of each beam extended by each next token: [beams, vocab_size]. The softmax includes any padding."""
    sampling, start = request.sampling, request.prompt_tokens
    shifted = logits - logits.max(-1, keepdims=True)
    logprobs = shifted[:, :vocab_size] - np.log(np.exp(shifted).sum(-1, keepdims=True))
    if np.isnan(logprobs).any():
        raise Error(NOT_FINITE)
    counts = np.stack([np.bincount(np.array(beam.ids[start:], int), minlength=vocab_size) for beam in beams])
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    scores = penalized(logprobs, seen_in(request.ids, vocab_size) + 2 * counts, *penalties)
    return np.asarray(scores + [[beam.score] for beam in beams])


def _in_own_slots(runner: Runner, beams: list[_Beam], width: int) -> list[_Beam]:
    """Gives each beam its own cache slot. A parent's first child keeps the slot, and the others get copies."""
    free = [slot for slot in range(width) if all(beam.slot != slot for beam in beams)]
    placed: list[_Beam] = []
    for beam in beams:
        if any(other.slot == beam.slot for other in placed):
            runner.copy({free[-1]: beam.slot})
            beam = beam._replace(slot=free.pop())
        placed.append(beam)
    return placed


def search(runner: Runner, request: Request, vocab_size: int, is_stopped: Callable[[list[int]], bool]) -> list[int]:
    """Returns the best reply's token ids, all below `vocab_size`. Each beam uses one of the runner's first slots."""
    width, start = request.sampling.beams, request.prompt_tokens
    beams = [_Beam(request.ids, 0.0, 0)]
    finished: list[_Beam] = []
    num_cached = 0
    while beams:
        scores = _scores(_logits(runner, beams, num_cached, request.pixels), beams, request, vocab_size)
        num_cached = len(beams[0].ids)
        children: list[_Beam] = []
        divisor = (num_cached + 1 - start) ** request.sampling.length_penalty
        count = min(max(2, 1 + len(request.stop_ids)) * width, scores.size)
        best = np.argpartition(-scores.ravel(), count - 1)[:count]
        for rank, index in enumerate(sorted(best.tolist(), key=lambda index: -scores.flat[index])):
            parent, token = divmod(index, scores.shape[1])
            child = _Beam([*beams[parent].ids, token], float(scores.flat[index]), beams[parent].slot)
            has_room = len(child.ids) < request.max_length
            if token not in request.stop_ids and has_room and not is_stopped(child.ids[start:]):
                children.append(child)
            elif rank < width:
                finished.append(child._replace(score=child.score / divisor))
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        is_done = len(finished) == width and children and children[0].score / divisor <= finished[-1].score
        beams = [] if is_done else _in_own_slots(runner, children[:width], width)
    return finished[0].ids[start:]
