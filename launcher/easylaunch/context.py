"""What a component's `create` is given."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from easylaunch.caches import cache_root
from easylaunch.models.settings import Network
from easylaunch.parallel.hosts import Hosts
from easylaunch.reporting.log import Log

if TYPE_CHECKING:
    from flax import nnx
    from jax.sharding import Mesh

    from easylaunch.data.rows import Data
    from easylaunch.data.tokenizer import Tokenizer
    from easylaunch.hub.pretrained import Pretrained
    from easylaunch.models.layout import Layout
    from easylaunch.schema import Config

T = TypeVar("T")


@dataclass
class Context:
    """What has been built so far. The order is mesh, data, model, scheduler, optimizer, objective, hooks."""

    config: "Config"
    log: Log
    training: bool = True
    """False when only evaluating, so that only the evaluation data is needed."""
    saved_tokenizer: Path | None = None
    """A run's own copy, which stands in for the tokenizer that the config names."""
    choices: dict[str, Any] = field(default_factory=dict)
    """What components chose for "auto". It goes into run.json."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why, for some of those."""
    earlier_choices: dict[str, Any] = field(default_factory=dict)
    """Those of the run's last start, if its model, mesh and devices are the same. Keeping them keeps a resume exact."""
    row: dict[str, tuple[int, ...]] | None = None
    """The shapes of one row's arrays, once there is data."""
    pin: dict[str, Any] | None = None
    """What the run has recorded of its pretrained model, if it has begun."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What components have found that an export needs. It goes into run.json."""
    hosts: Hosts = field(default_factory=Hosts)
    """The job's processes: this one's `index`, their `count`, and whether it `is_first`."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each hub data set. A resume keeps to those."""

    data: "Data" = field(init=False)
    """The rows to train and to evaluate on."""
    rngs: "nnx.Rngs" = field(init=False)
    """For a model's initial weights."""
    layout: "Layout" = field(init=False)
    """The names, shapes and shardings of the model's weights."""
    total_steps: int = field(init=False)
    schedule: Callable[[Any], Any] = field(init=False)
    """The learning rate, for Optax. Within a step it gives that step's rate, whatever count it is asked for."""

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def lr(self) -> float:
        """The peak learning rate."""
        return float(self.config.optimizer.lr)

    @property
    def vocab_size(self) -> int:
        return getattr(self.config.model, "vocab_size", None) or self.tokenizer.size

    def for_evaluation(self) -> "Context":
        self.tokenizer  # noqa: B018  The two share it.
        other = copy.copy(self)
        other.training = False
        return other

    def once_a_disk(self, fill: Callable[[], T]) -> T:
        """For work that fills the cache: one process does it, while those that share its disk wait."""
        return self.hosts.once_a_disk(Path(getattr(self.config.data, "cache_dir", None) or cache_root()), fill)

    @cached_property
    def mesh(self) -> "Mesh":
        return self.config.mesh.create(self)

    @cached_property
    def pretrained(self) -> "Pretrained | None":
        model = self.config.model
        if not isinstance(model, Network) or not model.pretrained:
            return None
        from easylaunch.hub.pretrained import open_pretrained, reopen

        if self.pin:
            return reopen(model.pretrained, self.pin, model.ignore_options)
        return open_pretrained(model.pretrained, model.revision, model.ignore_options)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from easylaunch.data.tokenizer import load_tokenizer

        model, named = self.config.model, getattr(self.config.data, "tokenizer", None)
        name = str(self.saved_tokenizer or named or (self.pretrained and self.pretrained.tokenizer) or "bytes")
        tokenizer = load_tokenizer(name, model.revision if name == getattr(model, "pretrained", None) else None)
        tokenizer.add_special(model.special_tokens if isinstance(model, Network) else ())
        return tokenizer
