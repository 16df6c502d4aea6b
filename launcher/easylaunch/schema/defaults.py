"""Defaults that depend on the task: learning rate, weight decay, warm-up and sequence length.

The dataclasses declare the defaults for pre-training with AdamW. A value filled in here still counts as not set.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from easylaunch.config.fields import given
from easylaunch.config.layers import Key, Origin
from easylaunch.config.merge import Given, Resolved
from easylaunch.config.tree import with_value
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import Examples, Files, Preference, Synthetic, Text
from easylaunch.models.settings import Network
from easylaunch.objectives.settings import DPO, GRPO, KTO, ORPO, Reward
from easylaunch.optim.optimizers import SGD, Lion, Optimizer
from easylaunch.optim.schedulers import Scheduler
from easylaunch.schema.config import Config

LR, WEIGHT_DECAY = ("optimizer", "lr"), ("optimizer", "weight_decay")
WARMUP, SEQ_LEN = ("scheduler", "warmup_steps"), ("data", "seq_len")
DECLARED: dict[Key, Any] = {
    LR: Optimizer.lr,
    WEIGHT_DECAY: Optimizer.weight_decay,
    WARMUP: Scheduler.warmup_steps,
    SEQ_LEN: Text.seq_len,
}
"""The keys whose default depends on the task, with the default that their dataclass declares."""


class Task(NamedTuple):
    name: str
    lr: float
    """The learning rate for AdamW, and for Muon and Adafactor, whose updates have the same scale."""
    weight_decay: float = 0.0
    warmup_steps: int | str = "auto"


FROM_SCRATCH = Task("training from scratch", DECLARED[LR], DECLARED[WEIGHT_DECAY], DECLARED[WARMUP])
FINE_TUNE = Task("a full fine-tune", 2e-5)
LORA = Task("a fine-tune with LoRA", 2e-4)
PREFERENCE = Task("preference tuning", 1e-6)
LORA_PREFERENCE = Task("preference tuning with LoRA", 1e-5)
REINFORCEMENT = Task("reinforcement learning", 1e-6)
LORA_REINFORCEMENT = Task("reinforcement learning with LoRA", 1e-5)

_LION_SCALE = 0.2
"""Lion moves every weight by the whole learning rate, and AdamW by about a fifth of it."""
_SGD_SCALE = 100
"""SGD moves all the weights together by at most the learning rate times clip_norm."""


def task_of(config: Config) -> Task:
    """The task whose defaults apply. A fork is a fine-tune only if it uses LoRA, or has only chats or pairs."""
    sources = config.data_sources.values()
    is_pretrained = isinstance(config.model, Network) and config.model.pretrained
    is_tuning_data = all(isinstance(source, Examples) for source in sources)
    if not is_pretrained and not (config.train.fork_from and (config.lora.rank or is_tuning_data)):
        return FROM_SCRATCH
    if isinstance(config.objective, GRPO):
        return LORA_REINFORCEMENT if config.lora.rank else REINFORCEMENT
    has_pairs = any(isinstance(source, Preference) for source in sources)
    if isinstance(config.objective, DPO | ORPO | KTO) or (has_pairs and not isinstance(config.objective, Reward)):
        return LORA_PREFERENCE if config.lora.rank else PREFERENCE
    return LORA if config.lora.rank else FINE_TUNE


def _inherits(component: Any, base: Any, name: str) -> bool:
    """Whether `component` inherits the field `name` from `base`. A user's class that declares a default keeps it."""
    return isinstance(component, base) and component.__dataclass_fields__[name] is base.__dataclass_fields__[name]


def _defaults(config: Config) -> Iterator[tuple[Key, Any, str]]:
    """Yields each key that has a task default in this config, the value, and a description of the task."""
    task, optimizer, scheduler = task_of(config), config.optimizer, config.scheduler
    lr, weight_decay, purpose = task.lr, task.weight_decay, task.name
    if isinstance(optimizer, Lion):
        lr, purpose = lr * _LION_SCALE, f"{purpose}, scaled for Lion"
    elif isinstance(optimizer, SGD):
        lr, purpose = lr * _SGD_SCALE, f"{purpose}, scaled for SGD"
        if "lr" not in given(optimizer):  # A step's decay is the learning rate times weight_decay.
            weight_decay /= _SGD_SCALE
    if _inherits(optimizer, Optimizer, "lr"):
        yield LR, float(f"{lr:.3g}"), purpose
    if _inherits(optimizer, Optimizer, "weight_decay"):
        yield WEIGHT_DECAY, weight_decay, purpose
    # A subclass with its own `create` or `factor` expects warmup_steps to be a number, not "auto".
    takes_auto = all(getattr(type(scheduler), name, None) is getattr(Scheduler, name) for name in ("create", "factor"))
    if takes_auto and _inherits(scheduler, Scheduler, "warmup_steps") and scheduler.warmup_ratio is None:
        yield WARMUP, task.warmup_steps, task.name
    if isinstance(config.data, Text | Examples | Mix) and type(config.data).seq_len == DECLARED[SEQ_LEN]:
        # "auto" needs the model's maximum length, which is unknown for a user's own model.
        fits = isinstance(config.model, Network) and any(
            isinstance(one, Examples) for one in config.data_sources.values()
        )
        yield SEQ_LEN, "auto" if fits else DECLARED[SEQ_LEN], "chats and pairs: it fits the data"


def add_task_defaults(resolved: Resolved[Config]) -> None:
    for key, value, purpose in _defaults(resolved.config):
        source = Origin(note="default" if value == DECLARED[key] else f"default for {purpose}", is_derived=True)
        resolved.history.setdefault(key, []).insert(0, Given(value, source))
        if key[1] not in given(getattr(resolved.config, key[0])):
            resolved.config = with_value(resolved.config, key, value)
    data = resolved.config.data
    if isinstance(data, Files | Mix | Synthetic) and "tokenizer" not in given(data) and data.tokenizer == "bytes":
        # Marked as derived too, so that a job's frozen config tells this default from an explicit "bytes".
        resolved.history["data", "tokenizer"] = [Given("bytes", Origin(note="default", is_derived=True))]


def unset_keys(resolved: Resolved[Config]) -> list[Key]:
    """The keys of `DECLARED` that no layer sets, and that therefore have the task's default."""
    return [key for key in DECLARED if key in resolved.history and resolved.history[key][-1].source.is_derived]


def keys_set_to_declared(resolved: Resolved[Config]) -> list[Key]:
    """The keys that a layer explicitly sets to the dataclass's default, although the task's default differs."""
    other = [key for key, value, _ in _defaults(resolved.config) if value != DECLARED[key]]
    return [key for key in other if resolved.history[key][-1].value == DECLARED[key]]
