"""`load`: loads a model for generation, from Python."""

import os
from typing import Any

from easylaunch.errors import UsageError
from easylaunch.generation.loading import load_generator, load_image_model, load_scorer
from easylaunch.generation.model_ref import find, has_score_head, makes_images
from easylaunch.reporting.log import Log

_BATCH_SIZE = 8


def load(
    name: str | os.PathLike[str],
    *,
    context: int | None = None,
    batch_size: int = _BATCH_SIZE,
    trust_code: bool = False,
    **sections: Any,
) -> Any:
    """Loads a model for inference. Returns a `Model`; an `ImageModel` if it makes images; or a `Scorer`.

    `name` is RUN, RUN@STEP, RUN@best, a folder or a hub id. `sections` override config sections, as in
    `model={"quantization": "nf4"}`. `context` is the maximum number of tokens in a prompt plus its reply. `batch_size`
    is how many outputs are generated at once. `trust_code` allows a run's own model code to run even if this user has
    not run it before.
    """
    from easylaunch.generation.model import Model

    if type(batch_size) is not int or batch_size < 1:
        raise UsageError(f"batch_size {batch_size!r} must be a whole number, at least 1.")
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"load takes a run's folder or a model's name, not a {type(name).__name__}. Give its run_dir.")
    model_ref = find(os.fspath(name), context, overrides=sections, trust_code=trust_code)
    with Log() as log:
        if makes_images(model_ref):
            return load_image_model(model_ref, log, batch_size)
        if has_score_head(model_ref):
            if context or batch_size != _BATCH_SIZE:
                raise UsageError(
                    "A model with a score head takes whole texts, and packs them. Remove context and batch_size."
                )
            return load_scorer(model_ref, log)
        return Model(load_generator(model_ref, log), batch_size)
