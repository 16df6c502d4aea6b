"""easylaunch export"""

import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from tyro.conf import Positional

from easylaunch.cli.arguments import SEVERAL


@dataclass
class Export:
    """Write a run's model as a Hugging Face folder, with LoRA merged in. The folder is printed at the end."""

    run: Positional[str]
    """RUN for its newest checkpoint, RUN@STEP or RUN@best."""
    out: Positional[str]
    """The folder to make."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the exported weights. auto: the one that they were trained in, or float32 for a mix of several."""
    adapter: bool = False
    """Write the LoRA adapter alone, in PEFT's format."""
    average: Annotated[tuple[str, ...], SEVERAL] = ()
    """Export the mean of exactly these checkpoints: steps of the run, or other runs as RUN or RUN@STEP."""
    max_shard_size: str = "2GB"
    """The maximum size of a shard file, unless a single weight is larger."""
    base: str | None = None
    """Where a LoRA run's base model is, if it has moved."""
    overwrite: bool = False
    """Replace a model that is already in the folder or the repository."""
    push: str | None = None
    """Upload the model to this repository on the Hugging Face Hub."""
    public: bool = False
    """Make the --push repository public."""

    def __call__(self) -> int:
        from easylaunch.api.exporting import export
        from easylaunch.training.signals import Interrupted, Signals

        try:
            with Signals(None, 0) as signals, signals.raising():
                print(export(**asdict(self)))
        except Interrupted as stop:
            print(f"Stopped by {stop.by}. The same command starts the export again.", file=sys.stderr)
            return stop.exit_status
        return 0
