"""Checks that a user's model or part does not read what it must not: another document of the row, or later tokens."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from easylaunch.build.clock import Clock
from easylaunch.build.compiling import Program
from easylaunch.build.model import build_compiler
from easylaunch.context import Context
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import Examples, Preference, Prompts
from easylaunch.errors import ConfigError
from easylaunch.models.language import LanguageModel
from easylaunch.models.layout import Weights
from easylaunch.objectives.head import log_probs, takes_segments, token_scores
from easylaunch.schema.config import OBJECTIVES

_ROUNDING = 1e-5
_INFLUENCE = 1e-4


def check_isolation(context: Context, weights: Weights) -> None:
    """Raises if a packed example can see another. A user's whole model may attend across documents of plain text."""
    config = context.config
    layout = context.layout
    row = context.row or {}
    if "inputs" not in row or not isinstance(config.objective, tuple(OBJECTIVES.built_in.values())):
        return
    model = layout.model(cast(Weights, layout.shapes))
    if isinstance(model, LanguageModel) and (parts := getattr(config.model, "parts", None)):
        earlier, later = _influence(context, weights, row["inputs"][-1], is_packed="segments" in row)
        subject = f"With this model.{' and model.'.join(parts)}"
        if earlier > _INFLUENCE and "segments" in row:
            fault = f"{subject}, one document of a packed row changes the next"
            raise ConfigError(f"{fault}. Honour tokens.segments, or set data.packing to false.")
        if later > _INFLUENCE:
            raise ConfigError(f"{subject}, a token sees later ones, which it should predict. Make the part causal.")
        return
    if "segments" not in row or takes_segments(model):
        return
    sources = config.data.members().values() if isinstance(config.data, Mix) else [config.data]
    if any(isinstance(source, Examples) for source in sources) and _leaks(context, weights, row["inputs"][-1]):
        fault = "The model takes no `segments`, so one example of a row would see another. Take and honour them"
        must_share = any(isinstance(source, Preference | Prompts) for source in sources)
        raise ConfigError(f"{fault}." if must_share else f"{fault}, or set data.packing to false.")


def _leaks(context: Context, weights: Weights, length: int) -> bool:
    """Whether the log-probabilities of a row's second document change when its first document does."""

    def score(batch: dict[str, Any], weights: Weights) -> Any:
        model = context.layout.model(weights)
        if getattr(context.config.objective, "scores_texts", False):
            return token_scores(model, batch)[..., 0] * batch["mask"]
        return log_probs(model, batch)

    program = Program(build_compiler(context, Clock()), score, out_shardings=context.layout.replicated)
    index = np.arange(length, dtype=np.int32)[None]
    is_second = index >= length // 2
    positions = np.where(is_second, index - length // 2, index)
    batch = {
        "targets": index % 2,
        "mask": is_second,
        "positions": positions,
        "segments": 1 + is_second.astype(np.int32),
    }
    one, other = (program(batch | {"inputs": np.where(is_second, index % 2, first)}, weights) for first in (0, 1))
    return bool(np.abs(np.asarray(one) - np.asarray(other)).max() > _ROUNDING)


def _influence(context: Context, weights: Weights, length: int, is_packed: bool) -> tuple[float, float]:
    """How much the middle third of a row depends on the first third and on the last, relative to on itself.

    In a packed row the first third is another document. This uses gradients, since with experts or FP8 a change to any
    token changes the rounding for the others.
    """

    def by_third(batch: dict[str, Any], weights: Weights) -> Any:
        decoder, third = context.layout.model(weights).model, batch["third"]

        def middle(embeddings: Any) -> Any:
            hidden = decoder(batch["inputs"], embeddings, batch["positions"], batch.get("segments"), None)
            return jnp.where(third == 1, hidden[..., 0], 0).sum()

        sizes = jnp.abs(jax.grad(middle)(decoder.embed_tokens(batch["inputs"]))).max(-1)
        return jnp.stack([jnp.where(third == part, sizes, 0).max() for part in range(3)])

    index = np.arange(length, dtype=np.int32)[None]
    batch = {"inputs": index % 3, "third": 3 * index // length, "positions": index}
    if is_packed:
        is_second = batch["third"] > 0
        batch["segments"] = 1 + is_second.astype(np.int32)
        batch["positions"] = np.where(is_second, index - np.int32(np.sum(~is_second)), index)
    program = Program(build_compiler(context, Clock()), by_third, out_shardings=context.layout.replicated)
    earlier, own, later = np.asarray(program(batch, weights), float)
    return earlier / (own or 1), later / (own or 1)
