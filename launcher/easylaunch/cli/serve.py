"""easylaunch serve"""

import importlib.util
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional

from easylaunch.cli.arguments import Layers
from easylaunch.config.fields import Bounds, Verbatim
from easylaunch.config.units import Count, Natural, Size, size_in_bytes
from easylaunch.errors import UsageError
from easylaunch.models.settings import VisionLanguage


@dataclass
class Serve:
    """Serve models over OpenAI's API. EASYLAUNCH_API_KEY sets a key. The address is printed when it is ready."""

    layers: Layers
    model: Positional[tuple[str, ...]]
    """RUN, RUN@STEP, RUN@best, a folder or a hub id."""
    name: tuple[Verbatim, ...] = ()
    """The name that clients use for a model; give it once per model. By default, MODEL as it is written."""
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: Annotated[int, Bounds(at_least=0, below=65536)] = 8000
    """The port to listen on. 0 picks a free one."""
    context: Count | None = None
    """The most tokens in a prompt and its reply. By default the model's own, up to 4,096."""
    batch_size: Count = 8
    """How many replies each model generates at once."""
    max_queue: Natural = 64
    """How many replies may wait in the queue. A request past that gets status 429."""
    max_body: Size | None = None
    """The largest request. A larger one gets status 413. By default 2MiB, or 32MiB if a model reads images."""
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        from easylaunch.generation.model_ref import find, makes_images

        names = self.name or self.model
        if len(names) != len(self.model):
            raise UsageError(f"There are {len(self.model)} models, and {len(names)} of --name. Give one for each.")
        if len(set(names)) < len(names):
            raise UsageError("Two models have the same name. Give each its own --name.")
        if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
            raise UsageError("The server is an extra. Install it: pip install 'easylaunch[serve]'")
        files, flags = self.layers.files, self.layers.flags
        model_refs = [find(one, self.context, files, flags, trust_code=self.trust_code) for one in self.model]
        if image_models := [
            name for name, model_ref in zip(self.model, model_refs, strict=True) if makes_images(model_ref)
        ]:
            raise UsageError(
                f"{image_models[0]} makes images, and the server gives only text. Use `easylaunch generate`."
            )
        from easylaunch.serving.server import Limits, serve

        reads_images = any(isinstance(model_ref.resolved.config.model, VisionLanguage) for model_ref in model_refs)
        limits = Limits(
            self.batch_size, self.max_queue, size_in_bytes(self.max_body or ("32MiB" if reads_images else "2MiB"))
        )
        serve(dict(zip(names, model_refs, strict=True)), self.host, self.port, limits)
