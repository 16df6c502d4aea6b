"""KTO (Ethayarajh et al., 2024): raises good answers' log-ratios above a reference point, and lowers bad ones'."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from easylaunch.objectives.head import log_probs, without_dropout
from easylaunch.objectives.settings import KTO
from easylaunch.objectives.slots import Slots, mean_over, require
from easylaunch.objectives.terms import mean


def _slots(batch: dict[str, Any]) -> Slots:
    require(batch, ["label", "kl_inputs"], "unpaired")
    return Slots(batch, batch["label"].shape[1])


def _answer_log_probs(model: Any, batch: dict[str, Any]) -> Array:
    return _slots(batch).sum(log_probs(model, batch))


def _mismatched(batch: dict[str, Any]) -> dict[str, Any]:
    """The rows in which each prompt has another example's answer."""
    return batch | {name: batch[f"kl_{name}"] for name in ("inputs", "targets", "mask", "positions", "segments")}


@dataclass(frozen=True)
class KahnemanTversky:
    settings: KTO

    @property
    def prepares_each_batch(self) -> bool:
        return self.settings.reference == "live"

    def prepare(self, model: Any, batch: dict[str, Any]) -> dict[str, Array]:
        reference = _answer_log_probs(model, batch)
        return {"reference": reference, "kl_reference": _answer_log_probs(model, _mismatched(batch))}

    def statistics(self, model: Any, batch: dict[str, Any]) -> tuple[Array, Array]:
        """The sum and the count for the KL estimate, which is one number for the whole batch."""
        log_ratios = _answer_log_probs(model, _mismatched(batch)) - batch["kl_reference"]
        return mean_over(_slots(batch).tokens > 0, log_ratios)

    def __call__(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        real, is_good = _slots(batch).tokens > 0, batch["label"] > 0
        kl = jnp.maximum(mean([batch["statistics"]]), 0)
        log_ratios = _answer_log_probs(*without_dropout(model, batch)) - batch["reference"]
        gains = settings.beta * jnp.where(is_good, log_ratios - kl, kl - log_ratios)
        losses = jnp.where(is_good, settings.desirable_weight, settings.undesirable_weight) * jax.nn.sigmoid(-gains)
        chosen_sum, chosen_count = mean_over(real & is_good, settings.beta * log_ratios)
        rejected_sum, rejected_count = mean_over(real & ~is_good, settings.beta * log_ratios)
        return {
            "loss": mean_over(real, losses),
            "kl": mean_over(real, kl),
            "chosen_reward": (chosen_sum, chosen_count),
            "rejected_reward": (rejected_sum, rejected_count),
            "reward_margin": [(chosen_sum, chosen_count), (-rejected_sum, rejected_count)],
        }
