"""The settings of RoPE's scaling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from easylaunch.config.fields import Bounds, Settings
from easylaunch.config.units import Count, NonNegative, Positive

ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "original_max_position_embeddings"),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor", "original_max_position_embeddings"),
    "proportional": ("factor", "partial_rotary_factor"),
}
"""The keys that each type of scaling reads."""


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Settings):
    """Stretches the rotary embedding to a longer context. The defaults are Llama 3.1's."""

    rope_type: Literal["llama3", "linear", "yarn", "longrope", "proportional"] = "llama3"
    """The scaling rule."""
    factor: Positive = 8.0
    """How much the longest wavelengths grow."""
    low_freq_factor: Positive = 1.0
    """llama3: wavelengths above the original length divided by this grow by the whole factor."""
    high_freq_factor: Positive = 4.0
    """llama3: wavelengths below the original length divided by this stay as they are."""
    original_max_position_embeddings: Count = 8192
    """The context length before scaling."""
    beta_fast: Positive = 32.0
    """yarn: feature pairs with more rotations than this over the original length are not scaled."""
    beta_slow: Positive = 1.0
    """yarn: feature pairs with fewer rotations than this are scaled by the whole factor."""
    truncate: bool = True
    """yarn: round the bounds from beta_fast and beta_slow to whole pairs."""
    short_factor: tuple[Positive, ...] = ()
    """longrope: how much each wavelength grows, in a document of up to the original length."""
    long_factor: tuple[Positive, ...] = ()
    """longrope: how much each wavelength grows, in a document past the original length."""
    attention_factor: Positive | None = None
    """yarn, longrope: scales queries and keys. By default it follows from the factor."""
    mscale_all_dim: NonNegative = 0.0
    """yarn: scales the attention logits by (1 + this × ln(factor) / 10)², as DeepSeek does."""
    partial_rotary_factor: Annotated[float, Bounds(above=0, at_most=1)] = 1.0
    """proportional: the fraction of the feature pairs that turn, which are those with the shortest wavelengths."""
    llama_4_scaling_beta: NonNegative = 0.0
    """Scales the queries by 1 + this × ln(1 + whole original lengths before the token), as Ministral 3 does."""

    @property
    def magnitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        growth = math.log(max(self.factor, 1))
        if self.rope_type == "yarn":
            return self.attention_factor or 1 + growth / 10
        return self.attention_factor or math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))

    @property
    def unused_keys(self) -> set[str]:
        """The keys that only other types read."""
        used = {
            *ROPE_KEYS[self.rope_type],
            *(["original_max_position_embeddings"] if self.llama_4_scaling_beta else []),
        }
        return {key for keys in ROPE_KEYS.values() for key in keys} - used

    def problems(self) -> Iterator[str]:
        if self.high_freq_factor <= self.low_freq_factor:
            yield f"high_freq_factor {self.high_freq_factor} must be above low_freq_factor {self.low_freq_factor}."
