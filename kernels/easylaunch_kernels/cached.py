"""Attention over a KV cache, for decoding. Its cost grows with the tokens cached, not with the cache's size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.padding import round_up
from easylaunch_kernels.scores import MASKED, Scoring
from easylaunch_kernels.target import target


class Cache(NamedTuple):
    """One layer's KV cache, with the slots and positions of the current call's tokens."""

    k: Array
    """[slots, places, heads, size]. Each slot is one sequence's ring buffer, with position p at index p % places."""
    v: Array
    slots: Array
    """[batch]"""
    positions: Array
    """[batch, length], and -1 for padding."""

    def written(self, k: Array, v: Array) -> "Cache":
        """The cache with the current tokens' keys and values. A slot needs no clearing: later positions are masked."""
        places = self.k.shape[1]
        at = self.slots[:, None], jnp.where(self.positions < 0, places, self.positions % places)
        return self._replace(k=self.k.at[at].set(k, mode="drop"), v=self.v.at[at].set(v, mode="drop"))


def _block() -> int:
    return 64 if target().platform == "cpu" else 512


def places_for(context: int, window: int | None, longest_call: int) -> int:
    """The length of a slot's ring buffer: enough that a call never overwrites a key its first query still sees."""
    places = min(context, window + longest_call - 1) if window else context
    return round_up(places, min(places, _block()))


def cached_attention(q: Array, cache: Cache, scoring: Scoring, sinks: Array | None = None) -> Array:
    """Attends to a cache to which the current tokens have been `written`."""
    batch, length, _, size = q.shape
    _, places, heads, _ = cache.k.shape
    block = min(places, _block())
    last = cache.positions.max(1, keepdims=True)
    grouped = q.reshape(batch, length, heads, -1, size)

    def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def read(buffer: Array, slot: Array) -> Array:
            return lax.dynamic_slice(buffer, (slot, index * block, 0, 0), (1, block, *buffer.shape[2:]))[0]

        k, v = (jax.vmap(read, (None, 0))(buffer, cache.slots) for buffer in (cache.k, cache.v))
        # The position of the key at each place in this block. It is negative where this sequence has written none.
        key_positions = last - (last - index * block - jnp.arange(block)) % places
        is_written = key_positions >= 0
        distance = cache.positions[:, :, None] - key_positions[:, None, :]
        seen = scoring.reaches(distance, distance) & is_written[:, None, :]
        logits = scoring.logits(jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32))
        logits = jnp.where(seen[:, None, None], logits, MASKED)
        v = jnp.where(is_written[:, :, None, None], v, 0)  # The slot's previous sequence may have left an infinity.
        out, peak, total = carry
        top = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - top), jnp.exp(peak - top)
        part = jnp.einsum("bhgqk,bkhd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return out * decay + part, top, total * decay + weights.sum(-1, keepdims=True)

    rows = (batch, heads, grouped.shape[3], length)
    empty = jnp.zeros((*rows, cache.v.shape[3])), jnp.full((*rows, 1), MASKED, jnp.float32), jnp.zeros((*rows, 1))
    out, peak, total = lax.fori_loop(0, jnp.clip(last.max(), 0, places - 1) // block + 1, add_block, empty)
    if sinks is not None:
        total += jnp.exp(sinks.astype(jnp.float32).reshape(heads, -1, 1, 1) - peak)
    attended = (out / total).transpose(0, 3, 1, 2, 4).reshape(*q.shape[:3], -1)
    return attended.astype(q.dtype)
