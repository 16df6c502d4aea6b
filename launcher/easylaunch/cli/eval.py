"""easylaunch eval"""

import json
from dataclasses import dataclass

from tyro.conf import Positional

from easylaunch.cli.arguments import Layers


@dataclass
class Evaluate:
    """Evaluate a run, a model or a config's starting weights, on held-out data and tasks. Prints one JSON object."""

    layers: Layers
    run: Positional[str | None] = None
    """RUN, RUN@STEP or RUN@best, whose saved config is the lowest layer; or a model's folder or hub id."""
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        from easylaunch.api.evaluation import score
        from easylaunch.distributed.joining import is_first_process
        from easylaunch.runs.metrics import strict

        metrics = score(self.run, self.layers.files, self.layers.flags, trust_code=self.trust_code)
        if is_first_process():
            print(json.dumps(strict(metrics)))
