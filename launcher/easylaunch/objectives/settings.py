"""The settings of the built-in objectives."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from easylaunch.config.fields import Settings
from easylaunch.config.units import NonNegative

if TYPE_CHECKING:
    from easylaunch.context import Context


@dataclass(frozen=True, kw_only=True)
class NextToken(Settings):
    """Cross-entropy of each next token."""

    z_loss: NonNegative = 0.0
    """Weight of a penalty on the squared log of the softmax's denominator. It is logged apart from the loss."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.next_token import next_token

        return partial(next_token, z_loss=self.z_loss)
