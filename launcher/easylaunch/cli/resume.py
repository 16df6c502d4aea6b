"""easylaunch resume"""

from dataclasses import dataclass

from easylaunch.cli.arguments import Layers, Positional
from easylaunch.cli.train import conclude
from easylaunch.loading import resolve_run
from easylaunch.runs.folder import RunFolder


@dataclass
class Resume:
    """Go on from a run's own saved config. Its length, schedule and optimizer hyperparameters may change."""

    run: Positional[str]
    """The run's folder."""
    layers: Layers

    def __call__(self) -> int:
        resolved = resolve_run(RunFolder.of_run(self.run), self.layers.files, self.layers.flags)
        from easylaunch.launch import launch

        return conclude(launch(resolved, resuming=True))
