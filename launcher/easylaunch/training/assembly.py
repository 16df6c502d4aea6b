"""Builds a run's parts from its config, in the order that `Context` promises."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from easylaunch.config.fields import Role
from easylaunch.config.identity import changes
from easylaunch.context import Context
from easylaunch.data.batches import Loader
from easylaunch.data.endless import Endless, blank
from easylaunch.data.rows import Data, Rows, as_data, sampled_digest
from easylaunch.errors import ConfigError, TrainingError
from easylaunch.models.settings import VisionLanguage
from easylaunch.optim.updater import Updater
from easylaunch.parallel.agreement import check_same
from easylaunch.parallel.backend import start_backend
from easylaunch.parallel.pieces import batch_devices
from easylaunch.planning.fitting import fitted_step
from easylaunch.runs.checkpoints import Saved
from easylaunch.training.building import micro_batches
from easylaunch.training.clock import Clock
from easylaunch.training.compiling import Compiler, Program, persistent_cache
from easylaunch.training.evaluation import Evaluator
from easylaunch.training.preparation import Preparation
from easylaunch.training.restoring import restore_optimizer, separated
from easylaunch.training.run import check_hook
from easylaunch.training.state import State
from easylaunch.training.weights import load_weights

_OUT_OF_MEMORY = """\
Out of memory: {reason}
These settings need less, and leave the result as it is:
  --train.micro_batch_size N   fewer rows at once on each device, down to 1
  --model.remat full           recompute activations in the backward pass
  --mesh.fsdp, --mesh.tensor   spread the weights over more devices, with mesh.data 1
These change it: --optimizer.state_dtype bfloat16, --optimizer.type adafactor, a shorter --data.seq_len."""


@contextlib.contextmanager
def on_devices() -> Iterator[None]:
    """Around all work with JAX."""
    start_backend()
    try:
        with persistent_cache():
            yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not any(
            sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        raise TrainingError(_OUT_OF_MEMORY.format(reason=str(error).split("\n")[0][:300])) from error


def check_batch(context: Context) -> None:
    if problems := list(context.config.train.batch_problems(batch_devices(context.mesh))):
        raise ConfigError(*problems)


def create_data(context: Context) -> Data:
    has_vocabulary = hasattr(context.config.model, "vocab_size")
    created = context.once_a_disk(lambda: context.config.data.create(context))
    data = context.data = as_data(created, context.vocab_size if has_vocabulary else None)
    for rows in data.eval_sources.values() if data.train is None else [data.train]:
        context.row = (context.row or {}) | {name: array.shape[1:] for name, array in blank(rows).items()}
    if isinstance(context.config.model, VisionLanguage) and "pixels" not in (context.row or {}):
        context.log.warning(
            "The data has no images. They are read from chats: see data.type and data.columns images=NAME."
        )
    return data


def check_hosts(context: Context, data: Data, **facts: Any) -> None:
    """That all processes have the same data, pretrained model and kind of device, and have chosen alike."""
    if context.hosts.count == 1:
        return
    for name, rows in {"training": data.train, **{f"evaluation {k}": v for k, v in data.eval_sources.items()}}.items():
        facts[f"{name.strip()} rows"] = None if rows is None or isinstance(rows, Endless) else sampled_digest(rows)
    if base := vars(context).get("pretrained"):
        facts["model.pretrained"] = base.digest
    facts |= {"devices": [device.device_kind for device in context.mesh.local_devices], **context.revisions}
    facts |= {f"choice of {key}": value for key, value in context.choices.items()}
    check_same(context.hosts, facts, "Give every host the same data, devices and results of `doctor --tune`.")


def create_evaluator(context: Context, compiler: Compiler, objective: Any, sources: dict[str, Rows]) -> Evaluator:
    train = context.config.train
    return Evaluator(
        compiler,
        objective,
        context.layout,
        sources,
        batch_size=train.batch_size,
        micro_batches=micro_batches(context),
        max_batches=context.config.eval.max_batches,
    )


def create_preparation(context: Context, compiler: Compiler, objective: Any) -> Preparation | None:
    if not hasattr(objective, "prepare"):
        return None
    train = context.config.train
    return Preparation(
        compiler, objective, context.layout, train.batch_size, micro_batches(context), context.log, context.hosts
    )


@dataclass(frozen=True)
class Parts:
    data: Data
    loader: Loader
    updater: Updater
    step: Program
    evaluator: Evaluator | None
    preparation: Preparation | None
    hooks: dict[str, Any]
    """Those that the config names."""


def assemble(context: Context, data: Data, clock: Clock, saved: Saved | None) -> Parts:
    """No weight is made or read yet. `saved` is where the run will go on from."""
    config, train = context.config, context.config.train
    loader = Loader(data.train, train.batch_size, config.seed, None if train.steps else train.epochs)
    done, cursor = (saved.step, saved.facts()["cursor"]) if saved else (0, 0)
    loader.seek(saved.facts().get("bookmarks", {}) if saved else {})
    context.total_steps = train.steps or done + loader.steps_left(cursor)
    if saved and (context.total_steps < done or loader.limit < cursor):
        length = f"train.steps {train.steps}" if train.steps else f"train.epochs {train.epochs}"
        raise ConfigError(f"{length} is less than the {done} steps that are done. Give more, or use train.fork_from.")
    objective, compiler, updater, step = fitted_step(context, blank(data.train), clock)
    evaluator = create_evaluator(context, compiler, objective, data.eval_sources) if data.eval_sources else None
    hooks = {name: hook.create(context) for name, hook in config.hooks.items()}
    for name, hook in hooks.items():
        check_hook(name, hook)
    return Parts(data, loader, updater, step, evaluator, create_preparation(context, compiler, objective), hooks)


def starting_state(context: Context, updater: Updater, fork: Saved | None) -> State:
    weights, frozen = separated(load_weights(context, fork), updater)
    if fork is None:
        return State(weights, frozen, updater.initialize(weights))
    differences = {change.key: change for change in changes(fork.folder.saved_config(), context.config)}
    for key, change in differences.items():
        if key in ("data.tokenizer", "data.chat_template") or (
            key.startswith(("model.", "lora.alpha", "lora.tokens")) and change.role is Role.FIXED
        ):
            context.log.warning(f"{fork.folder} was trained with another {change}")
    if fork.caveat:
        context.log.warning(fork.caveat)
    return State(
        weights, frozen, restore_optimizer(fork, updater, weights, context.log, "optimizer.type" not in differences)
    )
