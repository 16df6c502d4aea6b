"""Gives a model its attention function, which runs shard by shard."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from easylaunch.models.attention_choice import choose_kernel
from easylaunch.parallel.activations import FEATURES, ROWS, TOKENS, devices_on, head_axes, per_shard, usable
from easylaunch_kernels import attention, backends
from easylaunch_kernels.padding import needed_segments, pad, round_up
from easylaunch_kernels.target import target

if TYPE_CHECKING:
    from easylaunch.context import Context


def needs_of(context: "Context", model_config: Any, dtype: str) -> backends.Needs:
    """What the model requires of an attention back end. Call it under the run's mesh.

    With no example row at hand, the row length and packing come from the config.
    """
    data, row = context.config.data, context.row
    length = row["inputs"][-1] if row and "inputs" in row else getattr(data, "seq_len", 1024)
    features = {
        "segments": "segments" in row if row else getattr(data, "packing", False),
        "window": model_config.sliding_window,
        "soft_cap": model_config.attn_logit_softcapping,
        "sinks": model_config.attention_sinks,
    }
    needed = frozenset(name for name, value in features.items() if value)
    return backends.Needs(target(), dtype, length, max(model_config.head_dim, model_config.value_size), needed)


def attend_for(
    context: "Context | None",
    model_config: Any,
    key: str = "attention",
    length: int | None = None,
    segments: bool = False,
) -> Any:
    """Returns the attention function for a model's layers, and records the chosen back end under `key`.

    Attention is causal over the run's rows or, if `length` is given, bidirectional over that many tokens.
    """
    if context is None:
        return None
    needs = needs_of(context, model_config, model_config.dtype)
    if length:
        features = {"bidirectional", "segments"} if segments else {"bidirectional"}
        needs = needs._replace(length=length, features=frozenset(features))
    if model_config.global_head_dim and not model_config.sliding_window:  # Their size may need another back end.
        key = f"global_{key}"
    if key not in context.record.reasons:  # The model is built several times, but chooses only once.
        kernel, reason = choose_kernel(context, model_config, needs, key)
        context.record.reasons[key] = reason
        context.record.choices[key] = kernel.backend
        if kernel.block_size:
            context.record.choices[f"{key}_block"] = kernel.block_size
    backend, block = context.record.choices[key], context.record.choices.get(f"{key}_block")
    options = {"block_size": block, "soft_cap": model_config.attn_logit_softcapping, "causal": not length}
    return partial(sharded_attention, backend=backend, **options)


def sharded_attention(
    q: Array, k: Array, v: Array, segments: Array | None, backend: str, sinks: Array | None = None, **options: Any
) -> Array:
    """Runs attention on each device's own rows and heads, so it skips masked blocks with no communication.

    On the `sequence` mesh axis, a back end that can pass keys between devices keeps the tokens sharded. For any other
    back end, the arrays are resharded from tokens to heads.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    length = q.shape[1]
    ring = usable(TOKENS) if "sequence" in backends.BACKENDS[backend].features else None
    over_heads = head_axes(q.shape[2], (FEATURES,) if ring else (FEATURES, TOKENS))
    copies = math.lcm(k.shape[2], devices_on(over_heads)) // k.shape[2]
    if copies > 1:  # Repeat KV heads, so that devices which share one each have a copy.
        k, v = jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)
    padded = round_up(length, sizes[ring] if ring else 1)
    segments = needed_segments(segments, q, padded, options.get("causal", True))
    rows = PartitionSpec(usable(ROWS, len(q)), ring)
    heads = PartitionSpec(*rows, over_heads or None)

    def attend(q: Array, k: Array, v: Array, segments: Array | None, sinks: Array | None) -> Array:
        return attention(q, k, v, segments=segments, sinks=sinks, backend=backend, axis_name=ring, **options)

    # Back ends other than these two may be custom kernels, which the compiler cannot partition.
    specs = heads, heads, heads, rows, PartitionSpec(over_heads or None)
    attend = per_shard(attend, specs, heads, wholly=backend not in ("blockwise", "ring"))
    return attend(pad(q, padded), pad(k, padded), pad(v, padded), segments, sinks)[:, :length]
