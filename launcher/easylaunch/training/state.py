"""All that a run carries from one step to the next, and into its checkpoints."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from easylaunch.training.tally import Tally


@dataclass(frozen=True)
class State:
    weights: dict[str, Any]
    """Those that train, by stored name. The next step reuses their memory."""
    frozen: dict[str, Any]
    optimizer: Any
    step: int = 0
    """Batches consumed, those of skipped updates too."""
    cursor: int = 0
    """Rows consumed."""
    hooks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each hook's own state, by the hook's name."""
    tally: Tally = field(default_factory=Tally)

    def replace(self, **parts: Any) -> Self:
        return dataclasses.replace(self, **parts)

    @property
    def eval_weights(self) -> dict[str, Any]:
        """All the weights, with those that a hook keeps under "eval_weights" in place of the trained ones."""
        weights = {**self.frozen, **self.weights}
        for own in self.hooks.values():
            offered = own.get("eval_weights", {})
            weights |= {name: one.astype(weights[name].dtype) for name, one in offered.items() if one is not None}
        return weights
