"""Samples each row's next token on the device. Settings are passed as arrays, so changing them never recompiles."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from easylaunch.build.compiling import Compiler, Program
from easylaunch.generation.runner import LOGITS_BLOCK
from easylaunch.generation.settings import MOST_LOGPROBS, Sampling

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_MIN_TEMPERATURE = 1e-5
_BLOCK = 256


class Pick(NamedTuple):
    token: int
    logprob: float
    """The token's raw log-probability, before penalties, temperature and filters.

    Its softmax includes any padding of the vocabulary, as the loss's and transformers' do.
    """
    likeliest: list[tuple[int, float]]


def penalized(logits: Any, seen: Any, repetition: Any, presence: Any, frequency: Any) -> Any:
    """Applies the repetition, presence and frequency penalties to NumPy or JAX logits.

    `seen` is twice each token's count in the reply, plus one if the token is in the prompt.
    """
    xp = logits.__array_namespace__()
    counts = seen >> 1
    logits = xp.where(seen > 0, xp.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - presence * (counts > 0) - frequency * counts


def seen_in(prompt: Sequence[int], size: int) -> np.ndarray:
    return (np.bincount(prompt, minlength=size)[:size] > 0).astype(np.int32)


def _largest_until(odds: Array, weights: Array, enough: Array) -> Array:
    """Keeps the largest `odds`, until their `weights` add up to `enough`, and zeroes the rest.

    Floats from 0 to 1 are ordered like their low 30 bits, so the threshold is found bit by bit, faster than by sorting.
    """
    bits = lax.bitcast_convert_type(odds, jnp.int32)

    def refine(index: Array, cut: Array) -> Array:
        trial = cut | (1 << (29 - index))
        return jnp.where(jnp.where(bits >= trial, weights, 0).sum(-1, keepdims=True) >= enough, trial, cut)

    cut = lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[:, :1]))
    return jnp.where((bits >= cut) | (odds == odds.max(-1, keepdims=True)), odds, 0)


def filtered(logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array) -> Array:
    """Each token's probability relative to the likeliest token's, or 0 if it is filtered out.

    Temperature, top-k, top-p and min-p apply in that order, as in transformers.
    """
    odds = jnp.exp((logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, _MIN_TEMPERATURE))

    def by_count(odds: Array) -> Array:
        return jnp.where(top_k > 0, _largest_until(odds, jnp.ones_like(odds), top_k), odds)

    def by_mass(odds: Array) -> Array:
        return jnp.where(top_p < 1, _largest_until(odds, odds, top_p * odds.sum(-1, keepdims=True)), odds)

    odds = lax.cond((top_k > 0).any(), by_count, lambda odds: odds, odds)
    odds = lax.cond((top_p < 1).any(), by_mass, lambda odds: odds, odds)
    return jnp.where(odds >= min_p, odds, 0)


def _block_count(size: int) -> int:
    return -(-size // _BLOCK)


def _gumbel_max(odds: Array, noise: Array) -> Array:
    """Samples an id for each row. `noise` is Gumbel noise: a number for each block, then one for each id of a block.

    It draws a block of the vocabulary and then an id within it, which takes far fewer random numbers than one for each
    id. Unlike a search in the cumulative sums, it almost never changes its result over a rounding error in the logits.
    """
    blocks = jnp.pad(odds, ((0, 0), (0, -odds.shape[1] % _BLOCK))).reshape(len(odds), -1, _BLOCK)
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[:, :-_BLOCK], -1)
    return block * _BLOCK + jnp.argmax(jnp.log(blocks[jnp.arange(len(odds)), block]) + noise[:, -_BLOCK:], -1)


def draw(
    logits: Array, keys: Array, positions: Array, size: int, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[Array, Array, Array]:
    """Samples an id below `size` for each row. Returns the ids, their tempered log-probabilities, and the entropies."""
    odds = filtered(logits[:, :size], *(jnp.array([[one]]) for one in (temperature, top_k, top_p, min_p)))

    def noise(key: Array, position: Array) -> Array:
        first, second = jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        )
        return jnp.concatenate([jax.random.gumbel(first, (_block_count(size),)), jax.random.gumbel(second, (_BLOCK,))])

    tokens = _gumbel_max(odds, jax.vmap(noise)(keys, positions))
    log_probs = jax.nn.log_softmax(logits / temperature)
    entropies = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
    return tokens, jnp.take_along_axis(log_probs, tokens[:, None], 1)[:, 0], entropies


def _pick(batch: dict[str, Array], seen: Array) -> tuple[Any, Array]:
    raw = batch["logits"][:, : seen.shape[1]]
    slots = batch["slots"]
    temperature, top_k, top_p, min_p, *penalties = batch["settings"].T[..., None]
    logits = penalized(raw, seen[slots], *penalties)
    most = min(MOST_LOGPROBS, raw.shape[1])
    tokens = logits.argmax(-1)
    if "noise" in batch:
        drawn = _gumbel_max(filtered(logits, temperature, top_k, top_p, min_p), batch["noise"])
        tokens = jnp.where(temperature[:, 0] >= _MIN_TEMPERATURE, drawn, tokens)
    logprobs = jax.nn.log_softmax(batch["logits"])[:, : seen.shape[1]]
    nothing = jnp.zeros((len(raw), most), jnp.float32), jnp.zeros((len(raw), most), jnp.int32)
    likeliest = lax.cond(batch["reports"], lambda: tuple(lax.top_k(logprobs, most)), lambda: nothing)
    token_logprobs = jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0]
    return (tokens, token_logprobs, *likeliest), seen.at[slots, tokens].add(2, mode="drop")


def _report(batch: dict[str, Array], size: int) -> Any:
    logprobs = jax.nn.log_softmax(batch["logits"])
    token_logprobs = jnp.take_along_axis(logprobs, batch["tokens"][:, None], 1)[:, 0]
    return batch["tokens"], token_logprobs, *lax.top_k(logprobs[:, :size], min(MOST_LOGPROBS, size))


def _picks(found: Any, counts: Sequence[int]) -> list[Pick]:
    """A pick for each of the first rows, with `counts[row]` of the likeliest tokens."""
    tokens, token_logprobs, values, ids = (np.asarray(array).tolist() for array in found)
    return [
        Pick(tokens[row], token_logprobs[row], list(zip(ids[row][:count], values[row], strict=False)))
        for row, count in enumerate(counts)
    ]


class Sampler:
    """Samples tokens, and keeps each slot's token counts for the penalties. Only ids below `size` are picked."""

    def __init__(self, compiler: Compiler, slots: int, size: int) -> None:
        self._replicated = replicated = NamedSharding(compiler.mesh, PartitionSpec())
        program = partial(Program, compiler, donate_argnums=1, out_shardings=replicated)
        self._pick = program(_pick)
        self._report = Program(compiler, partial(_report, size=size), out_shardings=replicated)
        self._begin = program(lambda row, seen: seen.at[row["slot"]].set(row["seen"]))
        self._slots, self._size = slots, size
        self._empty = partial(jnp.zeros, (slots, size), jnp.int32, device=replicated)
        self._is_warm = False
        """Whether the program that draws was compiled ahead. It then serves greedy batches too."""
        self.reset()

    def reset(self) -> None:
        self._seen: Array | None = None

    def begin(self, slot: int, prompt: Sequence[int]) -> None:
        self._seen = self._begin(self._row(slot, prompt), self._empty() if self._seen is None else self._seen)

    def _row(self, slot: int, prompt: Sequence[int]) -> dict[str, Any]:
        return {"slot": np.int32(slot), "seen": seen_in(prompt, self._size)}

    def __call__(self, logits: Array, rows: Sequence[tuple[int, Sampling, np.random.Generator]]) -> list[Pick]:
        """Samples a token for each (slot, settings, random generator) in `rows`. Further `logits` rows are padding."""
        found, self._seen = self._pick(self._batch(logits, rows), self._seen)
        return _picks(found, [sampling.logprobs or 0 for _, sampling, _ in rows])

    def compile_in(self, pool: Executor, batch_sizes: Iterable[int], width: int) -> None:
        """Starts to compile the programs for logits of `width` columns, in batches of these sizes."""

        def logits(rows: int) -> Any:
            return jax.ShapeDtypeStruct((rows, width), jnp.float32, sharding=self._replicated)

        self._is_warm = True
        seen = self._empty()
        for rows in batch_sizes:
            self._pick.compile_in(pool, self._batch(logits(rows), []), seen)
        self._begin.compile_in(pool, self._row(0, [0]), seen)
        self._report.compile_in(pool, {"logits": logits(LOGITS_BLOCK), "tokens": np.zeros(LOGITS_BLOCK, np.int32)})

    def _batch(self, logits: Array, rows: Sequence[tuple[int, Sampling, np.random.Generator]]) -> dict[str, Any]:
        slots = np.full(len(logits), self._slots, np.int32)
        settings = np.tile(np.array([getattr(Sampling, name) for name in _SETTINGS], np.float32), (len(logits), 1))
        for row, (slot, sampling, _) in enumerate(rows):
            slots[row] = slot
            settings[row] = [min(getattr(sampling, name), 1e30) for name in _SETTINGS]
        reports = np.bool_(any(sampling.logprobs for _, sampling, _ in rows))
        batch = {"logits": logits, "slots": slots, "settings": settings, "reports": reports}
        drawing = {row: rng for row, (_, sampling, rng) in enumerate(rows) if sampling.temperature >= _MIN_TEMPERATURE}
        if drawing or self._is_warm:  # Without noise the program is greedy, and much quicker to compile.
            batch["noise"] = noise = np.zeros((len(logits), _block_count(self._size) + _BLOCK), np.float32)
            for row, rng in drawing.items():
                noise[row] = -np.log(np.maximum(rng.standard_exponential(noise.shape[1], np.float32), 1e-30))
        return batch

    def report(self, blocks: Iterable[Any], tokens: Sequence[int], count: int) -> list[Pick]:
        """The log-probability of each of `tokens` by its row of the blocks of logits, with `count` of the likeliest."""
        picks: list[Pick] = []
        for logits in blocks:
            own = tokens[len(picks) : len(picks) + len(logits)]
            padded = np.pad(np.array(own, np.int32), (0, len(logits) - len(own)))
            picks += _picks(self._report({"logits": logits, "tokens": padded}), [count] * len(own))
        return picks
