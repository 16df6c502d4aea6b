"""GRPO (Shao et al., 2024): a clipped policy gradient, in which a reply's baseline is the mean reward of its group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from easylaunch.data.chat.replies import Assessment, ReplyGroup
from easylaunch.objectives.head import log_probs, without_dropout
from easylaunch.objectives.rewards import Rewards, TrainerState
from easylaunch.objectives.settings import GRPO
from easylaunch.objectives.slots import Slots, mean_over, require

_STD_EPSILON = 1e-4
"""Added to the standard deviation of the rewards."""


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Each reply's advantage, from rewards of [groups, replies]. A NaN reward is left out, and its advantage is 0."""
    scored = np.ma.masked_invalid(rewards)
    is_constant = scored.max(1, keepdims=True) == scored.min(1, keepdims=True)
    centred = np.ma.where(is_constant, 0, scored - scored.mean(1, keepdims=True))  # A mean can be off by rounding.
    if scale != "none":
        centred /= scored.std(1 if scale == "group" else None, ddof=1, keepdims=True) + _STD_EPSILON
    return np.ma.filled(centred, 0)


@dataclass(frozen=True)
class GroupRelative:
    settings: GRPO
    rewards: Rewards

    def assess(self, groups: Sequence[ReplyGroup], progress: TrainerState) -> Assessment:
        """Rewards the replies, and decides which are trained."""
        settings = self.settings
        rewards, sums = self.rewards(groups, progress)
        advantages = advantages_of(rewards, settings.scale_rewards)
        has_signal = advantages.any(1, keepdims=True)
        lengths = np.array([[len(reply.ids) for reply in group.replies] for group in groups])
        if settings.mask_truncated_completions:
            lengths = np.where([[reply.is_cut for reply in group.replies] for group in groups], 0, lengths)
        normalizers = {
            "dapo": int(lengths.sum()),
            "grpo": lengths.size,
            "dr_grpo": sum(group.prompt.max_tokens * len(group.replies) for group in groups),
        }
        # With no KL term, a reply with no advantage has no gradient. It counts only in the normalizer.
        is_trained = (lengths > 0) & ((advantages != 0) | bool(settings.beta))
        sums["no_signal"] = int(np.sum(~has_signal)), len(groups)
        return Assessment(rewards, advantages, is_trained, float(normalizers[settings.loss_type]), sums)

    def __call__(self, model: Any, batch: dict[str, Array]) -> dict[str, Any]:
        require(batch, ["advantages"], "prompts")
        settings, mask = self.settings, batch["mask"]
        slots = Slots(batch, batch["advantages"].shape[1])
        lengths = jnp.maximum(slots.tokens, 1)
        new = log_probs(*without_dropout(model, batch), settings.temperature)
        old = batch["old_log_probs"] if "old_log_probs" in batch else lax.stop_gradient(new)
        log_ratios = new - old
        if settings.importance_sampling_level == "sequence":
            ratios = jnp.exp(slots.spread(slots.sum(log_ratios) / lengths))
        else:
            ratios = jnp.exp(log_ratios)
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        advantages = slots.spread(batch["advantages"])
        gains, clipped = ratios * advantages, jnp.clip(ratios, 1 - settings.epsilon, 1 + high) * advantages
        losses = -jnp.where(clipped < gains, clipped, gains)
        found = {
            "clipped": mean_over(mask, clipped < gains),
            "logprob_gap": mean_over(mask, jnp.abs(old - batch["sampled_log_probs"])),
        }
        if settings.beta:
            # Schulman's k3 estimator. The ratio makes its gradient that of the KL divergence.
            to_reference = batch["reference"] - new
            kl = (jnp.expm1(to_reference) - to_reference) * jnp.exp(log_ratios)
            losses += settings.beta * kl
            found["kl"] = mean_over(mask, kl)
        if settings.loss_type == "grpo":
            losses *= slots.spread(1 / lengths)
        return {"loss": (jnp.where(mask, losses, 0).sum(), batch["normalizer"].sum()), **found}


class WithReference(GroupRelative):
    def prepare(self, model: Any, batch: dict[str, Array]) -> dict[str, Array]:
        return {"reference": log_probs(model, batch, self.settings.temperature)}


def group_relative(settings: GRPO, rewards: Rewards) -> GroupRelative:
    return (WithReference if settings.beta else GroupRelative)(settings, rewards)
