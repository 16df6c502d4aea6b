"""The context that is passed to each component's `create`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from easylaunch.distributed.hosts import Hosts
from easylaunch.io.caches import cache_root
from easylaunch.reporting.log import Log
from easylaunch.runs.record import RunRecord

if TYPE_CHECKING:
    from flax import nnx
    from jax.sharding import Mesh

    from easylaunch.data.rows import Data
    from easylaunch.data.text.tokenizer import Tokenizer
    from easylaunch.hub.pretrained import Pretrained
    from easylaunch.models.layout import Layout
    from easylaunch.schema.config import Config

T = TypeVar("T")


@dataclass
class Inherited:
    """What is taken over from the run that is resumed, forked or loaded. All of it is empty for a new run."""

    record: RunRecord | None = None
    """The run's existing run.json, if it has been started before."""
    base_ref: dict[str, Any] | None = None
    """Which pretrained weights that run began with, and where they are."""
    tokenizer_path: Path | None = None
    """That run's saved tokenizer, which is used instead of the one that the config names."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The automatic choices of the run's last start, if its model, mesh and devices are the same.

    Reusing them keeps a resume exact.
    """


@dataclass
class Context:
    """The parts of the run built so far. The order is mesh, data, model, scheduler, optimizer, objective, hooks."""

    config: "Config"
    log: Log
    training: bool = True
    """False when only evaluating, so that only the evaluation data is needed."""
    hosts: Hosts = field(default_factory=Hosts)
    """The job's processes: this one's `index`, their `count`, and whether it `is_first`."""
    record: RunRecord = field(default_factory=RunRecord)
    """Values determined while building, such as the choices for "auto" settings. They go into run.json."""
    inherited: Inherited = field(default_factory=Inherited)
    read_differently: dict[str, None] = field(default_factory=dict)
    """Messages on how version 0.1 read the data files differently. The dict serves as an ordered set."""
    row: dict[str, tuple[int, ...]] | None = None
    """The shapes of one row's arrays, once there is data."""
    frozen_models: dict[str, Any] = field(default_factory=dict)
    """The teacher and the reward models that the objective has opened, by key."""

    data: "Data" = field(init=False)
    """The rows to train and to evaluate on."""
    rngs: "nnx.Rngs" = field(init=False)
    """The random number generators for a model's initial weights."""
    layout: "Layout" = field(init=False)
    """The names, shapes and shardings of the model's weights."""
    total_steps: int = field(init=False)
    schedule: Any = field(init=False)
    """The learning rate schedule, for Optax. Within a step it returns that step's learning rate, for any count."""

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def lr(self) -> float:
        """The peak learning rate."""
        return float(self.config.optimizer.lr)

    @property
    def run_record(self) -> RunRecord | None:
        """The record of the run that is trained or evaluated. None for a model that is no run."""
        return self.record if self.training else self.inherited.record

    @property
    def vocab_size(self) -> int:
        return getattr(self.config.model, "vocab_size", None) or self.tokenizer.size

    @property
    def row_length(self) -> int | None:
        """The number of tokens in a row, or None if the rows are not token sequences."""
        return self.row["inputs"][-1] if self.row and {"mask", "inputs"} <= self.row.keys() else None

    def for_evaluation(self) -> "Context":
        self.tokenizer  # noqa: B018  Load it before copying, so that both contexts share it.
        other = copy.copy(self)
        other.training = False
        return other

    def local_main_first(self, fill: Callable[[], T]) -> T:
        """Calls `fill`, which fills the cache, in one process first while the others that share its disk wait."""
        return self.hosts.local_main_first(Path(getattr(self.config.data, "cache_dir", None) or cache_root()), fill)

    @cached_property
    def mesh(self) -> "Mesh":
        return self.config.mesh.create(self)

    @cached_property
    def pretrained(self) -> "Pretrained | None":
        if not getattr(self.config.model, "pretrained", None):
            return None
        from easylaunch.hub.pretrained import base_of

        return base_of(self.config.model, self.inherited.base_ref)

    @property
    def opened_pretrained(self) -> "Pretrained | None":
        """The pretrained model, only if it has already been opened. A full fine-tune resumes without opening it."""
        return vars(self).get("pretrained")

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from easylaunch.data.text.tokenizer import load_tokenizer
        from easylaunch.models.settings import Network

        model = self.config.model
        named = getattr(self.config.data, "tokenizer", None)
        named = self.inherited.tokenizer_path or named
        name = str(named or (self.pretrained and self.pretrained.tokenizer) or "bytes")
        tokenizer = load_tokenizer(name, model.revision if name == getattr(model, "pretrained", None) else None)
        tokenizer.add_special(model.special_tokens if isinstance(model, Network) else ())
        return tokenizer
