"""easylaunch export"""

from dataclasses import asdict, dataclass
from typing import Literal

from easylaunch.cli.arguments import Positional


@dataclass
class Export:
    """Write a run's model as a Hugging Face folder, with LoRA merged in. The folder is printed at the end."""

    run: Positional[str]
    """RUN for its newest checkpoint, RUN@STEP or RUN@best."""
    out: Positional[str]
    """The folder to make."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Number type of the weights. auto: the one that they trained in, which loses nothing."""
    adapter: bool = False
    """Write the LoRA adapter alone, in PEFT's format."""
    max_shard_size: str = "2GB"
    """The most in one file, unless a single weight is larger."""
    base: str | None = None
    """Where a LoRA run's base model is, if it has moved."""
    overwrite: bool = False
    """Replace the model that the folder, or the repository, holds."""
    push: str | None = None
    """Upload it to this repository on the hub."""
    public: bool = False
    """Let everyone see that repository."""

    def __call__(self) -> None:
        from easylaunch.hub.exporting import export

        print(export(**asdict(self)))
