"""Sampling settings, and how they are read from a model's generation config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from easylaunch.config.fields import Bounds, Settings, Verbatim, fields_of
from easylaunch.config.units import Count, Natural, NonNegative, Positive, Share
from easylaunch.config.values import coerce
from easylaunch.errors import UsageError

MOST_LOGPROBS = 20
Penalty = Annotated[float, Bounds(at_least=-2, at_most=2)]

FILTERS = ("top_k", "top_p", "min_p")
_THEIR_NAMES = {key: key for key in ("temperature", *FILTERS, "repetition_penalty", "length_penalty")}
_THEIR_NAMES |= {"max_tokens": "max_new_tokens", "stop": "stop_strings", "beams": "num_beams"}
# Generation config keys that are not implemented, each with the value at which it has no effect.
_NOT_IMPLEMENTED = {
    "bad_words_ids": [], "begin_suppress_tokens": [], "early_stopping": False, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beam_groups": 1, "penalty_alpha": 0,
    "sequence_bias": [], "suppress_tokens": [], "typical_p": 1, "guidance_scale": 1, "forced_bos_token_id": None,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip


class ChatPrompt(NamedTuple):
    """Chat messages, with the images, tools and template variables that a training row may also have."""

    messages: Any
    images: Sequence[Any] = ()
    tools: list[Any] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    one_call: bool = False
    """Whether the reply ends with its first tool call."""


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    """Sampling settings. An unset one comes from the model's generation config, or else from these defaults."""

    max_tokens: Count = 256
    """The most tokens in a reply. A reply also ends when the context is full."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token. It is 1 if only --top-k, --top-p or --min-p is set."""
    top_k: Natural = 0
    """Sample from this many of the likeliest tokens. 0 is all."""
    top_p: Share = 1.0
    """Sample from the fewest tokens whose probabilities add up to this."""
    min_p: Share = 0.0
    """Leave out tokens less likely than this share of the likeliest."""
    repetition_penalty: Positive = 1.0
    """Divides the logit of each token in the prompt or the reply, or multiplies it if it is negative."""
    presence_penalty: Penalty = 0.0
    """Subtracted from the logit of each token that is in the reply."""
    frequency_penalty: Penalty = 0.0
    """Subtracted from a token's logit for each time that it is in the reply."""
    stop: tuple[Verbatim, ...] = ()
    """End the reply before this text. It may be given several times."""
    seed: int | None = None
    """Random seed, for reproducible sampling."""
    beams: Count = 1
    """Above 1, use beam search with this many beams instead of sampling."""
    length_penalty: float = 1.0
    """A finished beam's log-probability is divided by its length to this power."""
    logprobs: Annotated[int | None, Bounds(at_least=0, at_most=MOST_LOGPROBS)] = None
    """Report each token's log-probability, with those of this many of the likeliest."""


def _checked(key: str, value: Any, name: str, kind: type = Sampling) -> Any:
    if key not in (declared := fields_of(kind)):
        kind(**{key: value})  # Raises an error that suggests the nearest key.
    try:
        return coerce(value, declared[key].hint)
    except ValueError as error:
        raise UsageError(f"{name} = {value!r} {error}.") from None


def sampling_for(generation: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
    """Builds the sampling settings: the options in `given` override the model's generation config."""
    own = {key: _checked(key, value, key) for key, value in given.items() if value is not None}
    theirs = {
        key: _checked(key, generation[name], f"The generation config's {name}")
        for key, name in _THEIR_NAMES.items()
        if key not in own and generation.get(name) is not None
    }
    filters = bool(own.keys() & FILTERS)
    if own.get("beams", 1) > 1 and (filters or own.get("temperature")):
        raise UsageError("Beam search draws nothing. Leave out beams, or temperature, top_k, top_p and min_p.")
    if filters or own.get("temperature") or "logprobs" in own:
        theirs.pop("beams", None)
    theirs["temperature"] = theirs.get("temperature", 1.0) if filters or generation.get("do_sample") else 0.0
    sampling = Sampling(**theirs | own)
    if sampling.beams > 1 and sampling.logprobs is not None:
        raise UsageError("Beam search reports no logprobs. Leave out one of the two.")
    if "" in sampling.stop:
        raise UsageError("stop holds an empty text, which would end each reply before it starts. Remove it.")
    return sampling


def ignored_keys(generation: Mapping[str, Any]) -> list[str]:
    return [key for key, neutral in _NOT_IMPLEMENTED.items() if generation.get(key) not in (None, neutral)]


@dataclass(frozen=True, kw_only=True)
class ImageSampling(Settings):
    """Settings for image generation."""

    steps: Count = 20
    """Images: the number of denoising steps."""
    guidance: NonNegative = 1.0
    """Images: classifier-free guidance scale for the text. Above 1, follow the text more closely."""
    image_guidance: NonNegative = 1.0
    """Images: classifier-free guidance scale for the source image."""
    seed: int | None = None
    """Random seed, for reproducible sampling."""


def image_sampling_for(given: Mapping[str, Any]) -> ImageSampling:
    return ImageSampling(
        **{key: _checked(key, value, key, ImageSampling) for key, value in given.items() if value is not None}
    )
