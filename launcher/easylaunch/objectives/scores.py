"""The objectives of a score head, which reads each text at its last token."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from easylaunch.objectives.head import token_scores
from easylaunch.objectives.slots import Slots, mean_over, pair_slots, require


def bradley_terry(model: Any, batch: dict[str, Array], centering: float) -> dict[str, Any]:
    slots = pair_slots(batch)
    chosen, rejected = jnp.unstack(slots.last(token_scores(model, batch))[..., 0], axis=-1)
    values = {
        "loss": -jax.nn.log_sigmoid(chosen - rejected) + centering * jnp.square(chosen + rejected),
        "reward_accuracy": chosen > rejected,
        "reward_margin": chosen - rejected,
        "mean_score": (chosen + rejected) / 2,
    }
    return {name: mean_over(slots.tokens.all(-1), value) for name, value in values.items()}


def classification(model: Any, batch: dict[str, Array]) -> dict[str, Any]:
    require(batch, ["label"], "labelled")
    slots = Slots(batch, batch["label"].shape[1])
    logits = slots.last(token_scores(model, batch))
    real = slots.tokens > 0
    return {
        "loss": mean_over(real, optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])),
        "accuracy": mean_over(real, logits.argmax(-1) == batch["label"]),
        "texts": real.sum(),
    }
