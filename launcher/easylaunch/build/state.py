"""The training state: all that a run carries from step to step. It starts new, from a fork or from a checkpoint."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from easylaunch.build.divergence import LossMonitor
from easylaunch.build.tally import Tally
from easylaunch.build.weights import load_weights
from easylaunch.checkpoint import hook_state
from easylaunch.checkpoint.index import CheckpointRef, Damaged
from easylaunch.checkpoint.restore import restore_hooks, restore_optimizer
from easylaunch.checkpoint.save import by_path
from easylaunch.config.fields import Role, given
from easylaunch.config.identity import Change, changes
from easylaunch.context import Context
from easylaunch.errors import ConfigError, RunError
from easylaunch.models.layout import Weights
from easylaunch.models.settings import Network
from easylaunch.optim.updater import Updater


@dataclass(frozen=True)
class State:
    weights: dict[str, Any]
    """The trainable weights, by stored name. Their buffers are donated to the next step."""
    frozen: dict[str, Any]
    optimizer: Any
    step: int = 0
    """Batches consumed, including those whose update was skipped."""
    cursor: int = 0
    """Rows consumed, over all hosts, including those that train.skip_batches passed over."""
    hooks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each hook's own state, by the hook's name."""
    tally: Tally = field(default_factory=Tally)
    loss_monitor: LossMonitor = field(default_factory=LossMonitor)

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def eval_weights(self) -> dict[str, Any]:
        """The weights to evaluate. A hook's "eval_weights" (such as an EMA) replace the trained ones."""
        weights = {**self.frozen, **self.weights}
        for own in self.hooks.values():
            offered = own.get("eval_weights", {})
            weights |= {name: one.astype(weights[name].dtype) for name, one in offered.items() if one is not None}
        return weights


def _separated(weights: Weights, updater: Updater) -> tuple[Weights, Weights]:
    """Splits the weights into the trainable and the frozen ones."""
    frozen = {name: weight for name, weight in weights.items() if name not in updater.trainable}
    return {name: weights[name] for name in updater.trainable}, frozen


def restore_state(context: Context, checkpoint: CheckpointRef, updater: Updater, hook_names: Iterable[str]) -> State:
    metadata = checkpoint.metadata()
    if any(map(math.prod, metadata["shapes"]["optimizer"].values())) and not checkpoint.has("optimizer"):
        if not checkpoint.folder.saved_config().get("checkpoint", {}).get("weights_only"):
            raise Damaged(checkpoint, "it has no optimizer state")
        raise RunError(f"{checkpoint} holds weights only, so it cannot resume. Start from it with train.fork_from.")
    weights, frozen = _separated(load_weights(context, checkpoint), updater)
    optimizer = restore_optimizer(checkpoint, updater, weights, context.log)
    hooks = restore_hooks(checkpoint, updater.layout, hook_names)
    monitor = LossMonitor(**metadata.get("loss_monitor", {"last_normal_step": checkpoint.step + 1}))
    tally = Tally.from_metadata(metadata["tally"])
    return State(weights, frozen, optimizer, checkpoint.step, metadata["cursor"], hooks, tally, monitor)


def _differs_because_unset(change: Change, context: Context) -> bool:
    """Whether a setting that gives the forked weights their meaning differs only because it was left unset."""
    config = context.config
    section, _, name = change.key.partition(".")
    if name in given(getattr(config, section)) or getattr(config.model, "pretrained", None):
        return False
    if section == "model" and isinstance(config.model, Network):
        return name in config.model.architecture_keys and name not in ("max_position_embeddings", "vocab_size")
    return change.key == "data.tokenizer" or (change.key == "lora.alpha" and "none" not in (change.old, change.new))


def starting_state(context: Context, updater: Updater, fork: CheckpointRef | None) -> State:
    if fork:
        context.log.info(f"Starting from {fork}.")
    weights, frozen = _separated(load_weights(context, fork), updater)
    if fork is None:
        return State(weights, frozen, updater.initialize(weights))
    differences = {change.key: change for change in changes(fork.folder.saved_config(), context.config)}
    if forgotten := [change for change in differences.values() if _differs_because_unset(change, context)]:
        lines = [f"{fork.folder} was trained with settings that are not set here:", *(f"  {one}" for one in forgotten)]
        raise ConfigError("\n".join([*lines, f"Set them, or put --config {fork.folder}/config.toml first."]))
    for key, change in differences.items():
        if key in ("data.tokenizer", "data.chat_template") or (
            key.startswith(("model.", "lora.alpha", "lora.tokens")) and change.role is Role.FIXED
        ):
            context.log.warning(f"{fork.folder} was trained with another {change}")
    if fork.caveat:
        context.log.warning(fork.caveat)
    is_same_optimizer = "optimizer.type" not in differences
    return State(weights, frozen, restore_optimizer(fork, updater, weights, context.log, is_same_optimizer))


def to_checkpoint(state: State, base: Collection[str]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns a checkpoint's arrays, by item, and its metadata.

    `base` names the weights to leave out, because the pretrained model has them.
    """
    weights = {name: x for name, x in (state.frozen | state.weights).items() if name not in base}
    items = {"weights": weights, "optimizer": by_path(state.optimizer), "hooks": {}}
    return items, {
        "without_base": bool(base),
        "cursor": state.cursor,
        "tally": dataclasses.asdict(state.tally),
        "loss_monitor": dataclasses.asdict(state.loss_monitor),
        "hooks": hook_state.split(state.hooks, items["hooks"]),
        "shapes": {item: {name: list(x.shape) for name, x in items[item].items()} for item in ("weights", "optimizer")},
    }
