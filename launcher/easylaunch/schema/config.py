"""The whole config: one field for each section."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from easylaunch.checkpoint.settings import Checkpoint
from easylaunch.config.fields import Bounds, Execution, Kinds, Role, Settings, given
from easylaunch.config.tree import with_value
from easylaunch.config.units import PathText
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import (
    BYTES_SIZE,
    Chat,
    Examples,
    Files,
    ImagePairs,
    Labelled,
    Preference,
    Prompts,
    Synthetic,
    Text,
    Unpaired,
)
from easylaunch.distributed.settings import Distributed
from easylaunch.errors import naming
from easylaunch.models.settings import KINDS, RWKV, ImageTransformer, LanguageNetwork, Lora, Mamba, Network, Transformer
from easylaunch.objectives.settings import DPO, GRPO, KTO, ORPO, Classify, Distill, Flow, NextToken, OnPolicy, Reward
from easylaunch.optim.optimizers import SGD, Adafactor, AdamW, Lion, Muon
from easylaunch.optim.schedulers import WSD, Constant, Cosine, Linear, Sqrt
from easylaunch.parallel.settings import Mesh
from easylaunch.reporting.settings import Logging
from easylaunch.schema import pairing
from easylaunch.schema.evaluation import Eval
from easylaunch.schema.submit import SSH, Kubernetes, Local, Slurm, TpuVm
from easylaunch.schema.training import EMA, EarlyStopping, Samples, Train

MODELS = Kinds(KINDS)
OPTIMIZERS = Kinds(
    {"adamw": AdamW, "muon": Muon, "adafactor": Adafactor, "lion": Lion, "sgd": SGD}, ("create", "lr"), Role.FIXED
)
SCHEDULERS = Kinds({"cosine": Cosine, "linear": Linear, "sqrt": Sqrt, "wsd": WSD, "constant": Constant})
DATA = Kinds(
    {
        "text": Text,
        "chat": Chat,
        "preference": Preference,
        "unpaired": Unpaired,
        "labelled": Labelled,
        "prompts": Prompts,
        "mix": Mix,
        "image_pairs": ImagePairs,
        "synthetic": Synthetic,
    }
)
OBJECTIVES = Kinds(
    {
        "lm": NextToken,
        "dpo": DPO,
        "orpo": ORPO,
        "kto": KTO,
        "reward": Reward,
        "classify": Classify,
        "grpo": GRPO,
        "distill": Distill,
        "flow": Flow,
    }
)
HOOKS = Kinds({"early_stopping": EarlyStopping, "ema": EMA, "samples": Samples})
TARGETS = Kinds({"local": Local, "ssh": SSH, "slurm": Slurm, "tpu_vm": TpuVm, "kubernetes": Kubernetes})


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """All the settings of a run. A section may also be given as a dict."""

    run_dir: Execution[PathText | None] = None
    """The run's folder: a path, gs:// or s3://. By default runs/<config names>-<hash of the defining settings>."""
    seed: Annotated[int, Bounds(at_least=0, below=2**32)] = 0
    """Seeds the weights, the order of the data and dropout."""
    debug: Execution[bool] = False
    """Verbose logs, tracebacks for every error, and a stop at the first non-finite step."""
    model: Annotated[Any, MODELS] = field(default_factory=Transformer)
    """The network."""
    optimizer: Annotated[Any, OPTIMIZERS, Role.TUNABLE] = field(default_factory=AdamW)
    """How gradients become updates."""
    scheduler: Annotated[Any, SCHEDULERS, Role.TUNABLE] = field(default_factory=Cosine)
    """The learning rate over the run."""
    data: Annotated[Any, DATA] = field(default_factory=Text)
    """What is trained and evaluated on."""
    objective: Annotated[Any, OBJECTIVES] = field(default_factory=NextToken)
    """What is minimized. By default lm, or the one that suits the data: dpo, kto, classify, grpo or flow."""
    lora: Lora = field(default_factory=Lora)
    mesh: Execution[Mesh] = field(default_factory=Mesh)
    train: Train = field(default_factory=Train)
    eval: Execution[Eval] = field(default_factory=Eval)
    checkpoint: Execution[Checkpoint] = field(default_factory=Checkpoint)
    log: Execution[Logging] = field(default_factory=Logging)
    hooks: Execution[dict[str, Annotated[Any, HOOKS]]] = field(default_factory=dict)
    """Code that runs around each step, under names of your choice."""
    distributed: Execution[Distributed] = field(default_factory=Distributed)
    submit: Execution[Annotated[Any, TARGETS]] = field(default_factory=Local)
    """Where `submit` runs the job."""

    @property
    def evaluates(self) -> bool:
        """Whether there is evaluation data. A user's own data may have some."""
        return bool(self.eval.sets) or getattr(self.data, "evaluates", True)

    @property
    def data_sources(self) -> dict[str, Any]:
        """A mix's sources by name, or else the data under the name ""."""
        return self.data.members() if isinstance(self.data, Mix) else {"": self.data}

    @property
    def replies_per_prompt(self) -> int:
        """0 unless the run generates its rows from prompts."""
        sources = self.data.sources.values() if isinstance(self.data, Mix) else [self.data]
        generates = isinstance(self.objective, OnPolicy) and any(isinstance(one, Prompts) for one in sources)
        return self.objective.num_generations if generates else 0

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_size * (self.replies_per_prompt or 1)

    @property
    def other_models(self) -> dict[str, tuple[str, str | None]]:
        """The name and the revision of each teacher and reward model, by key."""
        return self.objective.other_models() if isinstance(self.objective, GRPO | Distill) else {}

    def evaluation_sets(self) -> dict[str, Any]:
        """For each of eval.sets, data settings that evaluate on it."""
        found = {}
        for name, path in self.eval.sets.items():
            found[name] = with_value(with_value(self.data, ("eval_path",), path), ("eval_fraction",), None)
            if isinstance(self.data, Files):
                found[name] = with_value(found[name], ("eval_split",), None)
        return found

    def evaluation_prompts(self) -> Prompts:
        """Data settings that read eval.prompts, and encode them as the run's own rows are."""
        keys = "tokenizer", "special_tokens", "chat_template", "chat_template_kwargs", "cache_dir"
        shared = {key: getattr(self.data, key) for key in keys if hasattr(self.data, key)}
        return Prompts(eval_path=self.eval.prompts, **shared)

    def reads_data(self, training: bool) -> bool:
        """False for an evaluation on eval.sets, eval.tasks or eval.prompts alone."""
        return training or not (self.eval.sets or self.eval.has_own_data) or getattr(self.data, "evaluates", True)

    def check_data(self, training: bool) -> None:
        """Finds missing files before anything slow starts."""
        if self.eval.prompts:
            with naming("eval.prompts"):
                self.evaluation_prompts().check(training=False)
        if hasattr(self.data, "check") and self.reads_data(training):
            self.data.check(training=training)
        for name, settings in self.evaluation_sets().items():
            with naming(f"eval.sets.{name}"):
                settings.check(training=False)

    def derived(self) -> dict[str, Any]:
        known = getattr(self.data, "tokenizer", None) == "bytes" and hasattr(self.model, "vocab_size")
        found: dict[str, Any] = {"model.vocab_size": BYTES_SIZE} if known else {}
        if isinstance(self.objective, Reward) and isinstance(self.model, LanguageNetwork):
            found["model.labels"] = ("reward",)
        return found

    def batch_problems(self, devices: int, exact: bool = True) -> Iterator[str]:
        return self.train.batch_problems(devices, exact, self.replies_per_prompt or 1)

    def problems(self) -> Iterator[str]:
        is_exact = -1 not in (self.mesh.data, self.mesh.fsdp, self.mesh.expert)
        yield from self.batch_problems(self.mesh.known_batch_devices(), is_exact)
        sources = self.data_sources
        yield from self._image_problems()
        if self.eval.sets and not isinstance(self.data, Files | Mix):
            yield "eval.sets needs data that is read from files. Remove it, or change data.type."
        yield from self._scoring_problems()
        for name in self.eval.sets.keys() & sources.keys():
            yield f"eval.sets and data.sources both have the name {name}, which goes into metrics. Rename one."
        if isinstance(self.model, Mamba | RWKV) and self.mesh.sequence != 1:
            yield f"mesh.sequence cannot split {self.model.kind}'s tokens, which come in turn. Use fsdp or tensor."
        if isinstance(self.model, Network):
            experts = getattr(self.model, "num_experts", 0)
            if self.mesh.expert != 1 and not experts:
                yield "mesh.expert needs a model with experts. Set model.num_experts, or use mesh.fsdp."
            elif self.mesh.expert > 0 and experts % self.mesh.expert:
                yield f"mesh.expert {self.mesh.expert} does not divide model.num_experts {experts}. Change one."
        yield from pairing.data_problems(self.objective, self.data, list(sources.values()))
        for name, source in sources.items():
            if (cursors := getattr(source, "cursors", None)) and self.train.batch_size % cursors:
                key = f"data.sources.{name}.cursors" if name else "data.cursors"
                yield f"{key} {cursors} does not divide train.batch_size {self.train.batch_size}. Change one."
        if getattr(self.model, "learned_positions", False):
            length = getattr(self.data, "seq_len", 0)
            longest = getattr(self.model, "max_position_embeddings", None)
            for key, value in {"data.seq_len": length, "eval.max_length": self.eval.max_length or 0}.items():
                if longest and value != "auto" and value > longest:
                    yield f"{key} {value} is past the model's {longest} learned positions. Lower it."

    def _scoring_problems(self) -> Iterator[str]:
        """Checks eval.tasks and eval.metrics against the model and the data."""
        has_no_text = isinstance(self.model, ImageTransformer) or isinstance(self.objective, Reward | Classify)
        for key in ("tasks", "metrics"):
            if getattr(self.eval, key) and (has_no_text or getattr(self.model, "labels", None)):
                yield f"eval.{key} needs a model that generates text, and this one does not. Remove it."
        if not self.eval.metrics or self.eval.prompts:
            return
        if not isinstance(self.data, Examples):
            yield "eval.metrics needs prompts to reply to, and takes none from text or a mix. Set eval.prompts."
        elif not self.evaluates:
            yield "eval.metrics needs held-out prompts. Set eval.prompts, data.eval_path or data.eval_fraction."
        elif self.data.streaming and self.data.eval_fraction:
            yield "eval.metrics cannot use a stream's data.eval_fraction. Set eval.prompts or data.eval_path."

    def _image_problems(self) -> Iterator[str]:
        """Checks that the built-in image model, data and objective are combined with no other built-in type."""
        components: dict[str, tuple[Any, Any, Any]] = {
            "model.type image": (self.model, ImageTransformer, Network),
            "data.type image_pairs": (self.data, ImagePairs, tuple(DATA.built_in.values())),
            "objective.type flow": (self.objective, Flow, tuple(OBJECTIVES.built_in.values())),
        }
        for_images, mismatched = [], []
        for name, (component, image_type, built_in_types) in components.items():
            if isinstance(component, image_type):
                for_images.append(name)
            elif isinstance(component, built_in_types):
                mismatched.append(name)
        if for_images and mismatched:
            yield f"{for_images[0]} needs {' and '.join(mismatched)}. Set that, or change the type."

    def objective_problems(self) -> Iterator[str]:
        """Yields the errors that matter only if the objective runs: with such a config, a model can still be loaded."""
        return pairing.objective_problems(self.objective, self.model, self.data, list(self.data_sources.values()))

    def training_problems(self) -> Iterator[str]:
        """Yields the errors that matter only to training: such a config can still be printed or evaluated."""
        yield from self.objective_problems()
        if self.replies_per_prompt and self.train.tokens:
            yield "train.tokens cannot count replies that are yet to be generated. Set train.steps or epochs."
        for key in ("dtype", "param_dtype"):
            if getattr(self.model, key, None) == "float16":
                yield f"model.{key} float16 is for inference: its gradients underflow. Use bfloat16."
        if getattr(self.model, "quantization", None) and not self.lora.rank:
            yield "model.quantization leaves weights that cannot train. Set lora.rank for QLoRA, or remove it."
        for key in ("targets", "also_train", "tokens", "dropout"):
            if getattr(self.lora, key) and not self.lora.rank and "rank" not in given(self.lora):
                yield f"lora.{key} does nothing while LoRA is off. Set lora.rank."
        is_endless = isinstance(self.data, Mix) or getattr(self.data, "streaming", False)
        if is_endless and not (self.train.steps or self.train.tokens):
            yield "train.epochs cannot end a stream or a mix, which repeat without end. Set train.steps or tokens."
        if self.evaluates:
            return
        is_ranked = self.checkpoint.keep_best and self.checkpoint.best_metric.startswith("eval/")
        watched = {"checkpoint.keep_best": self.checkpoint.best_metric} if is_ranked else {}
        watched |= {f"hooks.{name}": one.metric for name, one in self.hooks.items() if isinstance(one, EarlyStopping)}
        for key, metric in watched.items():
            if not self.eval.has_own_data:
                yield f"{key} needs evaluation data. Set data.eval_path or data.eval_fraction."
            elif metric == "eval/loss":
                yield f"{key} watches eval/loss, which needs evaluation data. Name a metric such as eval/TASK/acc."
