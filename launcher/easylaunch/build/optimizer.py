"""Builds the learning rate schedule, and the optimizer with its freezing and clipping."""

import re
from functools import partial
from typing import Any

import jax

from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.optim.optimizers import Optimizer
from easylaunch.optim.transforms import Schedule
from easylaunch.optim.updater import Updater


def _on_host(lr_at: Any) -> Any:
    """Runs the schedule on the CPU. A jax.numpy schedule would otherwise queue behind the accelerator's steps."""
    if not callable(lr_at):
        raise ConfigError(f"The scheduler's create gave a {type(lr_at).__name__}. Return a function of the step.")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return lr_at

    def on_cpu(step: int) -> Any:
        with jax.default_device(cpu):
            return lr_at(step)

    return on_cpu


def build_schedule(context: Context) -> Schedule:
    return Schedule(_on_host(context.config.scheduler.create(context)))


def build_updater(context: Context) -> Updater:
    config, layout = context.config, context.layout
    layout.check_patterns("optimizer.no_decay", getattr(config.optimizer, "no_decay", ()))
    layout.check_patterns("train.freeze", config.train.freeze)

    def is_frozen(weight: str) -> bool:
        return any(re.search(pattern, weight) for pattern in config.train.freeze)

    is_trained = partial(config.lora.trains, new=set(context.record.new_weights))
    clip_norm = getattr(config.optimizer, "clip_norm", None)
    optimizer = config.optimizer.create(context)
    if isinstance(config.optimizer, Optimizer):
        names = [member for name in layout.parameters for member in layout.members(name)]
        _check_groups(context, [name for name in names if is_trained(name) and not is_frozen(name)])
    return Updater(optimizer, context.schedule, layout, is_trained, clip_norm, is_frozen)


def _check_groups(context: Context, trained: list[str]) -> None:
    owners: dict[str, str] = {}
    for name, group in context.config.optimizer.groups.items():
        key = f"optimizer.groups.{name}"
        context.layout.check_patterns(f"{key}.pattern", [group.pattern])
        if name not in context.schedule.scaled_groups:
            advice = "Define `direction` in its place, or call super().create(context)."
            raise ConfigError(f"{key} is not applied, since the optimizer has a `create` of its own. {advice}")
        if not (members := [weight for weight in trained if re.search(group.pattern, weight)]):
            raise ConfigError(f"{key} has no weight that trains. Change its pattern, or remove it.")
        if shared := [weight for weight in members if weight in owners]:
            raise ConfigError(f"{shared[0]} is in {owners[shared[0]]} and in {key}. Narrow one of the patterns.")
        owners |= dict.fromkeys(members, key)
        context.log.once(f"{key} has {len(members):,} of the weights, such as {members[0]}.")
