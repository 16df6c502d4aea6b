"""Builds a run's data, and checks it against the mesh and the other processes."""

from functools import partial
from typing import Any

from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.data.iterable import IterableRows, blank
from easylaunch.data.rows import Data, as_data, sampled_digest
from easylaunch.data.settings import SEQ_LEN
from easylaunch.distributed.agreement import check_same
from easylaunch.errors import ConfigError, naming
from easylaunch.models.settings import VisionLanguage
from easylaunch.parallel.microbatches import batch_devices


def check_batch_size(context: Context) -> None:
    if problems := list(context.config.batch_problems(batch_devices(context.mesh))):
        raise ConfigError(*problems)


def build_data(context: Context) -> Data:
    has_vocabulary = hasattr(context.config.model, "vocab_size")
    config = context.config
    data = Data(None)
    if config.reads_data(context.training):
        created = context.local_main_first(lambda: config.data.create(context))
        data = as_data(created, context.vocab_size if has_vocabulary else None)
    for name, settings in config.evaluation_sets().items():
        with naming(f"eval.sets.{name}"):
            data.eval_sets[name] = context.local_main_first(partial(settings.create, context.for_evaluation())).eval
    context.data = data
    if getattr(context.config.data, "seq_len", None) == "auto":
        # Only training data settles the length, so an evaluation takes the one that the run trained with.
        choices = (context.inherited.record or context.record).choices | context.record.choices
        context.config = with_value(context.config, ("data", "seq_len"), choices.get("seq_len", SEQ_LEN))
    datasets = list(data.eval_sources.values()) if data.train is None else [data.train]
    for rows in datasets:
        context.row = (context.row or {}) | {name: array.shape[1:] for name, array in blank(rows).items()}
    if (
        isinstance(context.config.model, VisionLanguage)
        and context.row
        and "pixels" not in context.row
        and not config.replies_per_prompt
    ):
        context.log.warning(
            "The data has no images. They are read from chats: see data.type and data.columns images=NAME."
        )
    return data


def check_hosts_agree(context: Context, data: Data, **shared: Any) -> None:
    """Checks that all processes have the same data, pretrained model, device kind and automatic choices."""
    if context.hosts.count == 1:
        return
    for name, rows in {"training": data.train, **{f"evaluation {k}": v for k, v in data.eval_sources.items()}}.items():
        digest = None if rows is None or isinstance(rows, IterableRows) else sampled_digest(rows)
        shared[f"{name.strip()} rows"] = digest
    if base := context.opened_pretrained:
        shared["model.pretrained"] = base.digest
    shared |= {"devices": [device.device_kind for device in context.mesh.local_devices], **context.record.revisions}
    shared |= {f"choice of {key}": value for key, value in context.record.choices.items()}
    check_same(context.hosts, shared, "Give every host the same data, devices and results of `doctor --tune`.")
