"""`read_metrics` and `read_weights`: a run's numbers, without building its model or running its code."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from easylaunch.checkpoint.index import find_checkpoint
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.runs import metrics
from easylaunch.runs.folder import RunFolder

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from easylaunch.hub.tensors import Tensors


def read_metrics(run: str | os.PathLike[str]) -> "pd.DataFrame":
    """A run's metrics, with a row for each logged step and a column for each metric. One that a step lacks is NaN."""
    import pandas as pd

    lines = list(metrics.read_metrics(RunFolder.of_run(os.fspath(run))))
    return pd.DataFrame(lines or {"step": []}).groupby("step").last()


class StoredWeights(Mapping[str, "np.ndarray"]):
    """Weights by name. Each is read from the checkpoint when it is asked for."""

    def __init__(self, tensors: "Tensors") -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> "np.ndarray":
        return self._tensors[name].whole().astype("float32")

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def read_weights(run: str | os.PathLike[str], *, merged: bool = False) -> Mapping[str, "np.ndarray"]:
    """The weights of RUN, RUN@STEP or RUN@best in float32, by names such as model.layers.3.mlp.up_proj.weight.

    They are those that the step trained: for LoRA, the adapter. With `merged` they are those of an export, which has
    the adapter merged into its base, and any moving average in place of the trained weights.
    """
    from easylaunch.hub.checkpoint import stored_tensors

    trained = PretrainedRun(find_checkpoint(os.fspath(run)), os.fspath(run))
    return StoredWeights(trained.tensors() if merged else stored_tensors(trained, for_evaluation=False))
