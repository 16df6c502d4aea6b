"""A run's copies of the base model's values that its export holds, so that exporting needs no base.

For a full fine-tune those are the parts that are never loaded. For LoRA they are what a PEFT adapter holds:
PEFT stores a trained token's row in full, not as a change, and stores all of a layer if any part of it was trained.
"""

from collections.abc import Collection, Sequence

import numpy as np
import safetensors.numpy

from easylaunch.context import Context
from easylaunch.errors import StorageError
from easylaunch.hub.checkpoint import base_tensors, rows_of
from easylaunch.hub.configs import weights_family
from easylaunch.hub.names import BY_TOKEN, EMBEDDING, HEAD, Names
from easylaunch.hub.peft import base_weights_in_adapter
from easylaunch.hub.pretrained import Pretrained, PretrainedRun
from easylaunch.hub.tensors import Index, Tensor, Tensors, from_safetensors, grown, on_demand
from easylaunch.models.lora import ADDED
from easylaunch.models.settings import LanguageNetwork
from easylaunch.models.settings.score_head import SCORE
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import BASE_VALUES, UNTRAINED, RunFolder

_TOKEN_ROWS = ".token_rows"


def save_base_values(context: Context, base_only: Collection[str], folder: RunFolder) -> None:
    """Writes the copy, if any value is needed. `base_only` names the weights that the run's checkpoints leave out."""
    base, model = context.opened_pretrained, context.config.model
    if base is None or not isinstance(model, LanguageNetwork) or folder.has(BASE_VALUES):
        return
    if set(context.record.new_weights) - {SCORE} or getattr(model, "parts", None):  # PEFT cannot hold such a model.
        return
    layout, ids = context.layout, context.record.token_ids
    trained = {member for name in layout.shapes if name not in base_only for member in layout.members(name)}
    if not ids and not model.new_tokens and all(name.endswith(ADDED) for name in trained):
        return
    names = Names(base.model_config, weights_family(base.model_config))
    tensors = base.tensors()
    whole = base_weights_in_adapter(trained, names, bool(ids), bool(model.new_tokens))
    values = {name: np.ascontiguousarray(tensors[name].whole()) for name in whole}
    for name in {EMBEDDING, HEAD} - whole - trained:
        if ids and name in tensors:
            values[name + _TOKEN_ROWS] = rows_of(grown(tensors[name], model.new_tokens), ids)
    try:
        if values:
            folder.write(BASE_VALUES, safetensors.numpy.save(values))
    except (OSError, StorageError) as error:
        context.log.warning(f"{folder}/{BASE_VALUES} is not saved ({error}), so `export --adapter` will read the base.")


def save_untrained(source: Pretrained, folder: RunFolder, log: Log) -> None:
    """Copies the parts of `source` that are not loaded, so that a run which holds all the others needs no base."""
    try:
        if not folder.has(UNTRAINED) and (untrained := source.untrained()):
            untrained.save(folder.path / UNTRAINED)
            folder.upload()
    except (OSError, StorageError, safetensors.SafetensorError) as error:
        log.warning(f"{folder}/{UNTRAINED} is not saved ({error}), so `export` will need {source.name}. Keep it.")


def saved_base_tensors(run: PretrainedRun, names: Names) -> Tensors:
    """The base model's weights, read from the run's copy. The base itself is opened only for a value that it lacks."""
    folder = run.checkpoint.folder
    new_tokens = run.config["model"].get("new_tokens", 0)
    tensors = on_demand(names.shapes, lambda: base_tensors(run.base, new_tokens))
    if not folder.has(BASE_VALUES):
        return tensors
    for name, tensor in from_safetensors([folder.local(BASE_VALUES)]).items():
        if name.endswith(_TOKEN_ROWS):
            matrix = name.removesuffix(_TOKEN_ROWS)
            tensors[matrix] = _with_known_rows(tensors[matrix], run.record.token_ids, tensor.whole())
        else:
            tensors[name] = grown(tensor, new_tokens) if name in BY_TOKEN else tensor
    return tensors


def _with_known_rows(matrix: Tensor, ids: Sequence[int], rows: np.ndarray) -> Tensor:
    """`matrix`, except that a read of one of the rows `ids` alone is answered from `rows`."""
    known = dict(zip(ids, rows, strict=True))

    def read(index: Index) -> np.ndarray:
        start, stop = index[0].start, index[0].stop
        return known[start][None, index[1]] if stop == start + 1 and start in known else matrix.read(index)

    return Tensor(matrix.shape, read)
