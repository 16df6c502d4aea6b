"""Objectives over pairs of a chosen and a rejected answer.

A row's segments 1 and 2 are its first pair, chosen then rejected, 3 and 4 its second, and so on. The batch's `pairs`
array has one slot for each pair that a row can hold.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from easylaunch.objectives.head import log_probs, without_dropout
from easylaunch.objectives.settings import DPO
from easylaunch.objectives.slots import mean_over, pair_slots


class Answers(NamedTuple):
    """Each answer's summed log-probability and token count. Both are [rows, pairs, 2], chosen then rejected."""

    log_probs: Array
    tokens: Array

    def over_pairs(self, values: Array) -> tuple[Array, Array]:
        return mean_over(self.tokens.all(-1), values)

    def report(self, rewards: Array) -> dict[str, Any]:
        values = {
            "chosen_logp": self.log_probs[..., 0],
            "rejected_logp": self.log_probs[..., 1],
            "reward_margin": _margin(rewards),
            "reward_accuracy": _margin(rewards) > 0,
        }
        return {name: self.over_pairs(value) for name, value in values.items()}


def _answers(model: Any, batch: dict[str, Array]) -> Answers:
    slots = pair_slots(batch)
    return Answers(slots.sum(log_probs(model, batch)), slots.tokens)


def _margin(values: Array) -> Array:
    return values[..., 0] - values[..., 1]


@dataclass(frozen=True)
class DirectPreference:
    settings: DPO

    @property
    def prepares_each_batch(self) -> bool:
        return self.settings.reference == "live"

    def prepare(self, model: Any, batch: dict[str, Array]) -> dict[str, Array]:
        return {"reference": _answers(model, batch).log_probs}

    def __call__(self, model: Any, batch: dict[str, Array]) -> dict[str, Any]:
        # No dropout, as for the reference. With it, the policy would differ from the reference before any training.
        answers = _answers(*without_dropout(model, batch))
        beta, smoothing = self.settings.beta, self.settings.label_smoothing
        rewards = beta * (answers.log_probs - batch["reference"])
        margin = _margin(rewards)
        if self.settings.loss_type == "ipo":
            losses = jnp.square((margin - 0.5) / beta)
        elif self.settings.loss_type == "hinge":
            losses = jax.nn.relu(1 - margin)
        else:
            losses = -(1 - smoothing) * jax.nn.log_sigmoid(margin) - smoothing * jax.nn.log_sigmoid(-margin)
        return {"loss": answers.over_pairs(losses), **answers.report(rewards)}


def log_odds(log_p: Array) -> Array:
    """log(p / (1 − p)). p is capped just below 1, which keeps the result and its gradient finite."""
    return log_p - jnp.log(-jnp.expm1(jnp.minimum(log_p, -1e-10)))


def odds_ratio(model: Any, batch: dict[str, Array], beta: float) -> dict[str, Any]:
    answers = _answers(model, batch)
    means = answers.log_probs / jnp.maximum(answers.tokens, 1)
    nll = -answers.log_probs[..., 0].sum(), answers.tokens[..., 0].sum()
    penalty = answers.over_pairs(-beta * jax.nn.log_sigmoid(_margin(log_odds(means))))
    return {"loss": [nll, penalty], "nll": nll, **answers.report(beta * means)}
