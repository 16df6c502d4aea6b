"""easylaunch eval"""

import json
from dataclasses import dataclass

from easylaunch.cli.arguments import Layers, Positional


@dataclass
class Evaluate:
    """Evaluate a run's weights, or a config's starting weights. Prints one JSON object."""

    layers: Layers
    run: Positional[str | None] = None
    """RUN for its newest checkpoint, RUN@STEP or RUN@best. Its saved config is the lowest layer."""

    def __call__(self) -> None:
        from easylaunch.parallel.joining import is_first_process
        from easylaunch.runs.metrics import strict
        from easylaunch.scoring import score

        metrics = score(self.run, self.layers.files, self.layers.flags)
        if is_first_process():
            print(json.dumps(strict(metrics)))
