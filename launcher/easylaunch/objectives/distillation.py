"""Distillation: the divergence of the model's next-token distribution from a frozen teacher's."""

from dataclasses import dataclass
from typing import Any

from easylaunch.errors import DataError
from easylaunch.objectives.head import summed_divergence
from easylaunch.objectives.settings import Distill
from easylaunch_kernels.divergence import Criterion


@dataclass(frozen=True)
class Distillation:
    settings: Distill
    teacher: Any
    beta: float
    sparse: bool

    @property
    def frozen_models(self) -> dict[str, Any]:
        """The step adds the weights of each to the batch, under its name here."""
        return {"teacher": self.teacher}

    def __call__(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if missing := [key for key in ("inputs", "targets", "mask") if key not in batch]:
            raise DataError(f"objective distill needs rows with input_ids, or with {', '.join(missing)}. Add them.")
        criterion = Criterion(self.beta, self.settings.temperature, self.settings.lm_weight)
        sums = summed_divergence(model, self.teacher.layout.model(batch["teacher"]), batch, criterion, self.sparse)
        named = {"loss": sums.total, "divergence": sums.divergence, "nll": sums.nll, "agreement": sums.agreement}
        return {name: (total, batch["mask"].sum()) for name, total in named.items()}
