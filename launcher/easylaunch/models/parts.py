"""The parts of the decoder's blocks: the built-in token mixers and MLPs, and a user's own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from easylaunch.config.tree import dotted, with_value
from easylaunch.errors import ConfigError
from easylaunch.models.attention import attend_for
from easylaunch.models.delta_net import GatedDeltaNet
from easylaunch.models.language import LanguageModel, LayerCache
from easylaunch.models.layers import ModelConfig
from easylaunch.models.layout import Layout
from easylaunch.models.mixers import Attention, LatentAttention
from easylaunch.models.mlp import MLP
from easylaunch.models.reports import refuse_intermediates
from easylaunch.models.settings.transformer import LayerKind
from easylaunch.models.tokens import Tokens

if TYPE_CHECKING:
    from easylaunch.context import Context

MakePart = Callable[[nnx.Rngs], Any]
PartMakers = Callable[[LayerKind], tuple[MakePart, MakePart]]


def part_makers(config: ModelConfig, context: "Context | None") -> PartMakers:
    """Returns a function from a kind of layer to the makers of its mixer and of its MLP."""

    def makers(kind: LayerKind) -> tuple[MakePart, MakePart]:
        own = config.layer_config(kind)
        return _mixer_maker(kind, own, context), _mlp_maker(kind, own, context)

    return makers


def _mixer_maker(kind: LayerKind, config: ModelConfig, context: "Context | None") -> MakePart:
    if kind.mixer == "delta_net":
        return partial(GatedDeltaNet, config)
    attend = attend_for(context, config)  # For a user's mixer too: choosing runs kernels, which `stack` would trace.
    if kind.mixer == "mixer":
        return partial(_users_part, "mixer", config, context)
    if config.kv_lora_rank:
        return partial(LatentAttention, config, attend)
    return partial(Attention, config, attend, shares_kv=kind.shares_kv)


def _mlp_maker(kind: LayerKind, config: ModelConfig, context: "Context | None") -> MakePart:
    if config.num_experts:
        from easylaunch.models.experts import ExpertsBesideMLP, MixtureOfExperts
        from easylaunch.models.experts_choice import experts_kernel

        kernel = experts_kernel(context, config)
        if kind.mlp == "experts":
            return partial(ExpertsBesideMLP if config.experts_beside_mlp else MixtureOfExperts, config, kernel)
    return partial(MLP, config) if kind.mlp == "dense" else partial(_users_part, "mlp", config, context)


def _users_part(key: str, config: ModelConfig, context: "Context | None", rngs: nnx.Rngs) -> nnx.Module:
    """Calls the part's `create`, with a context that has the layer's `rngs` and the model's resolved settings."""
    assert context is not None
    context = copy.copy(context)
    context.config = with_value(context.config, ("model",), config)
    context.rngs = rngs
    part = getattr(config, key).create(context)
    if not isinstance(part, nnx.Module) or not callable(part):
        raise ConfigError(f"The create of model.{key} gave a {type(part).__name__}. Return a callable flax.nnx.Module.")
    return part


def is_built_in(cls: type) -> bool:
    """False for a user's class, and so for their subclass of one of ours."""
    return cls.__module__.startswith("easylaunch.")


def call_part(part: Any, x: Array, tokens: Tokens) -> Array:
    """Calls a mixer or an MLP. A user's part may not change its variables, since the layers' scan would lose that."""
    if is_built_in(type(part)):
        return part(x, tokens)
    subject = f"The part {type(part).__name__}"
    before = _variables(part)
    out = part(x, tokens)
    refuse_intermediates(part, subject)
    if changed := [name for name, value in _variables(part).items() if before.get(name) is not value]:
        raise ConfigError(f"{subject} changes {changed[0]} as it runs, which would be lost. Use easylaunch.nn.Buffer.")
    if getattr(out, "shape", None) != x.shape:
        found = f"the shape {out.shape}" if hasattr(out, "shape") else f"a {type(out).__name__}"
        raise ConfigError(f"{subject} gave {found}. Return one array like its input, {x.shape}.")
    return out.astype(x.dtype)


def _variables(part: nnx.Module) -> dict[str, Any]:
    flat = nnx.to_flat_state(nnx.state(part, nnx.Not(nnx.RngState)))
    return {dotted(path): jax.tree.leaves(variable)[0] for path, variable in flat}


def _nearest_definer(mixer: Any) -> type:
    return next(cls for cls in type(mixer).__mro__ if {"__call__", "decode"} & vars(cls).keys())


def has_cache(mixer: Any) -> bool:
    """Whether a mixer can decode. A subclass that overrides `__call__` cannot use the `decode` that it inherits."""
    return "decode" in vars(_nearest_definer(mixer))


def decode_part(mixer: Any, x: Array, tokens: Tokens, cache: LayerCache, slots: Array) -> tuple[Array, LayerCache]:
    """Calls a mixer's `decode`. A user's own finds zeros in the slot of a sequence that starts."""
    if not is_built_in(_nearest_definer(mixer)):
        assert tokens.positions is not None
        starts = tokens.positions[:, 0] == 0
        cache = tuple(array.at[jnp.where(starts, slots, len(array))].set(0, mode="drop") for array in cache)
    out, updated = mixer.decode(x, tokens, cache, slots)
    return out.astype(x.dtype), tuple(updated)


def can_cache(layout: Layout) -> bool:
    """Only built-in models use a cache. A user's subclass may compute anything, so it is always called whole."""
    model = layout.model(cast(Any, layout.shapes))
    return isinstance(model, LanguageModel) and is_built_in(type(model)) and model.model.has_cache
