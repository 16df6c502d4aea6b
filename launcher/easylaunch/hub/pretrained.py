"""What `model.pretrained` names: a model, a PEFT adapter or a run. Opening one reads no weights, and imports no JAX."""

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint, run_folder_of
from easylaunch.config.layers import from_object
from easylaunch.config.merge import merge
from easylaunch.config.units import is_url, shown_path
from easylaunch.credentials import redacted
from easylaunch.data.settings import trained_length
from easylaunch.errors import ConfigError, RunError, UsageError
from easylaunch.hub.classifiers import unnamed_labels
from easylaunch.hub.configs import dropout_rates, family_of, model_config_of
from easylaunch.hub.files import KEY, ModelFiles
from easylaunch.hub.generation_config import trained_generation
from easylaunch.hub.parts import Parts, settings_in
from easylaunch.hub.pretrained_model import PretrainedModel, hash_of
from easylaunch.hub.vision_configs import read_preprocessor_config
from easylaunch.io.storage import Remote
from easylaunch.models.families import FAMILIES
from easylaunch.models.registry import restore_family
from easylaunch.models.settings import KINDS, LanguageNetwork, Lora, Network, VisionLanguage, model_name
from easylaunch.models.settings.score_head import SCORE
from easylaunch.runs.folder import BASE_LINKS, CHECKPOINTS, CONFIG, TOKENIZER, UNTRAINED, RunFolder

if TYPE_CHECKING:
    from easylaunch.hub.tensors import Tensors
    from easylaunch.hub.untrained import Untrained

_ADAPTER_KEYS = re.compile(
    r"peft_.*|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_(alpha|dropout)|bias"
    r"|target_parameters|(target|exclude)_modules|(rank|alpha|layers)_pattern|layers_to_transform|fan_in_fan_out|use_rslora"
    r"|modules_to_save|trainable_token_indices|init_lora_weights|megatron_core|qalora_group_size|eva_config"
)


class Pretrained(Protocol):
    name: str
    dropout: dict[str, Any]
    """The dropout rates in the model's config, which a run does not use."""
    has_parts: bool
    """Whether it has a model.mlp or a model.mixer, which `model_config` leaves out."""

    @property
    def model_config(self) -> Network: ...

    @property
    def tokenizer(self) -> str | None:
        """The model's tokenizer, as a value for data.tokenizer."""

    @property
    def revision(self) -> str | None:
        """The hub commit or checkpoint step that reopens these same weights later."""

    @property
    def digest(self) -> str:
        """A hash that identifies the weights, wherever they are stored."""

    def folders(self) -> list[str]:
        """The folders that the weights are read from. A hub model has none."""

    def check_weights(self) -> None:
        """Raises if the weights are missing from a local folder. Nothing is downloaded."""

    def generation(self) -> dict[str, Any]: ...

    def parts(self) -> Parts: ...

    def tensors(self) -> "Tensors":
        """The weights under our names, with a separate tensor for each layer."""

    def untrained(self) -> "Untrained | None":
        """The rest of the model, if its family has parts that are not loaded."""


def _is_path_or_url(name: str) -> bool:
    return os.path.isabs(name) or is_url(name)


def _run_folder(name: str) -> RunFolder | None:
    may_be_run = os.path.isabs(name) or (name.startswith(("gs://", "s3://")) and redacted(name) == name)
    return run_folder_of(name) if may_be_run else None


def _exists(name: str) -> bool:
    return bool(_run_folder(name) or (Remote(name).names() if is_url(name) else os.path.exists(name)))


def open_pretrained(name: str, revision: str | None = None, ignored: Collection[str] = ()) -> Pretrained:
    if folder := _run_folder(name):
        return PretrainedRun(find_checkpoint(f"{folder.location}@{revision}" if revision else name), name)
    files = ModelFiles(name, revision)
    if (config := files.table("adapter_config.json")) is not None:
        return Adapter(files, config, ignored)
    if (config := files.table("config.json")) is not None:
        return PretrainedModel(files, config, ignored)
    if files.may_hide("config.json"):
        raise files.not_fetched("config.json")
    if files.is_folder:
        raise ConfigError(f"{KEY}: {files} has no config.json. Give a folder from save_pretrained or export, or a run.")
    raise ConfigError(
        f"{KEY}: {files} is no folder here, and the hub gives no config.json. Give OWNER/NAME, or a path."
    )


@contextlib.contextmanager
def named_by(key: str) -> Iterator[None]:
    """Rewords the errors of a model that `key` names, rather than model.pretrained."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(*(f"{key}: {one.removeprefix(f'{KEY}: ')}" for one in error.problems)) from None


def digest_of(key: str, name: str, revision: str | None) -> str:
    with named_by(key):
        return open_pretrained(name, revision).digest


def base_of(model: Any, base_ref: dict[str, Any] | None) -> Pretrained | None:
    """The pretrained model that a model's settings name. `base_ref` is what a stored run has recorded of it."""
    if not isinstance(model, Network) or not model.pretrained:
        return None
    if base_ref:
        return reopen(model.pretrained, base_ref, model.ignore_options)
    return open_pretrained(model.pretrained, model.revision, model.ignore_options)


def reopen(name: str, base_ref: dict[str, Any], ignored: Collection[str] = ()) -> Pretrained:
    """Reopens the base model that a run recorded as `base_ref`, and checks that its weights are unchanged.

    It reads from `name` if that is a new location, else from the run's hard links, else from the recorded location.
    """
    if _is_path_or_url(name) and not _exists(name):
        name = base_ref["name"]
    if name == base_ref["name"] and "links" in base_ref:
        # Links are no help if the original was written over in place, or if a copy of the run left files out.
        with contextlib.suppress(UsageError):
            if (linked := open_pretrained(base_ref["links"], None, ignored)).digest == base_ref["digest"]:
                return linked
    run = _run_folder(name)
    step = base_ref["revision"] if run and _is_path_or_url(base_ref["name"]) else None
    if run and step and not run.has(f"{CHECKPOINTS}/{step}"):
        raise RunError(f"{KEY}: the run started from step {step} of {shown_path(name)}, which is gone. Restore it.")
    base = open_pretrained(name, base_ref["revision"] if name == base_ref["name"] else step, ignored)
    if base.digest != base_ref["digest"]:
        raise RunError(
            f"{KEY}: the weights of {shown_path(name)} are not those that the run started from, "
            f"in {shown_path(base_ref['name'])}. Give the original."
        )
    return base


def reference_to(base: Pretrained, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The reference that a run records to its base model. `earlier` is the reference that `base` was opened from."""
    if earlier and base.name == earlier.get("links"):
        return {key: value for key, value in earlier.items() if key not in ("links", "same_tokenizer")}
    place = {"name": base.name, "revision": base.revision, "folders": base.folders()}
    return place | {"digest": base.digest, "generation": base.generation()}


class Adapter(PretrainedModel):
    """A PEFT adapter, read as its base model with the adapter merged in."""

    stem = "adapter_model"
    has_parts = False

    def __init__(self, files: ModelFiles, config: dict[str, Any], ignored: Collection[str]) -> None:
        from easylaunch.hub.tensors import from_safetensors

        self.files, self.name, self.config = files, files.name, config
        unknown = [key for key, value in config.items() if value and not _ADAPTER_KEYS.fullmatch(key)]
        if config.get("peft_type") != "LORA":
            unknown.append("peft_type")
        # PEFT's other initializations also change the base weights.
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva"):
            unknown.append("init_lora_weights")
        base = config.get("base_model_name_or_path")
        if not isinstance(base, str):
            unknown.append("base_model_name_or_path")
        unknown = [key for key in unknown if key not in ignored]
        if not base:  # The adapter is of no use without its base, so this key cannot be ignored.
            unknown.append("base_model_name_or_path")
        if unknown:
            fault = f"{unknown[0]} = {repr(config.get(unknown[0]))[:60]} is not implemented"
            raise ConfigError(
                f"{files}/adapter_config.json: {fault}. Merge the adapter with PEFT, and give the result."
            )
        base = model_name(str(base))
        if os.path.isfile(os.path.join(base, "adapter_config.json")) and os.path.samefile(base, self.name):
            raise ConfigError(f"{files}/adapter_config.json names itself as its base. Mend base_model_name_or_path.")
        if files.is_local and files.find("model.safetensors"):
            raise ConfigError(f"{KEY}: {files} holds both a model and an adapter. Move one of them away.")
        try:
            if files.is_local and os.path.isdir(links := os.path.join(self.name, BASE_LINKS)):
                self.base = open_pretrained(links, None, ignored)
            else:
                self.base = open_pretrained(base, config.get("revision"), ignored)
        except ConfigError as error:
            advice = f"That is the base of {files}: set base_model_name_or_path in its adapter_config.json."
            raise ConfigError(f"{error} {advice}") from None
        if not isinstance(self.base.model_config, LanguageNetwork):
            raise ConfigError(f"{KEY}: the base of {files} is no model of text. Mend base_model_name_or_path.")
        self.family = FAMILIES[family_of(self.base.model_config)]
        self.adapter = from_safetensors(self.paths)
        self.dropout = self.base.dropout | dropout_rates(config)
        ends = [
            name for name in self.adapter if re.search(r"\.((lm_)?head|embed_tokens|wte|embeddings(?!\.p))\.", name)
        ]
        tied = self.base.model_config.tie_word_embeddings and all("token_adapter" in name for name in ends)
        rows = [self.adapter[name].shape[0] for name in ends if name.endswith(".weight") and "lora_" not in name]
        vocab_size = rows[0] if rows else self.base.model_config.vocab_size
        self.model_config = replace(self.base.model_config, tie_word_embeddings=tied, vocab_size=vocab_size)
        score = self.adapter.get(f"base_model.model.{SCORE}")
        if score and score.shape[0] != len(self.model_config.labels or ()):
            self.model_config = replace(self.model_config, labels=unnamed_labels(score.shape[0]))
        if isinstance(self.model_config, VisionLanguage) and (own := self._preprocessor_config()):
            found = read_preprocessor_config(own, self.model_config.image_size, f"{files}/preprocessor_config.json")
            inherited = {key: found[key] for key in found.keys() & self.model_config.inherited_keys}
            self.model_config = replace(self.model_config, **inherited)

    @cached_property
    def tokenizer(self) -> str | None:
        return self.name if self._has_tokenizer else self.base.tokenizer

    @cached_property
    def digest(self) -> str:
        scales = [self.config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return hash_of(super().digest, self.base.digest, scales)

    def folders(self) -> list[str]:
        return super().folders() + self.base.folders()

    def generation(self) -> dict[str, Any]:
        return self.base.generation() | super().generation()

    def untrained(self) -> "Untrained | None":
        return self.base.untrained()

    def tensors(self) -> "Tensors":
        from easylaunch.hub.configs import write_config
        from easylaunch.hub.names import Names
        from easylaunch.hub.peft import merged

        family = getattr(self.model_config, "family", None) or write_config(self.model_config)[0]
        base = Names(self.base.model_config, family).to_theirs(self.base.tensors())
        names = Names(self.model_config, family)
        return names.to_ours(merged(base, self.adapter, self.config, names, str(self.files)), str(self.files))


class PretrainedRun:
    """A checkpoint, with its adapter merged in. None of the run's own code is needed."""

    def __init__(self, checkpoint: CheckpointRef, name: str, base: str | None = None) -> None:
        """`base` is where the adapter's base model is now, if it has moved."""
        self.checkpoint = checkpoint
        self.name = name
        self.revision = str(checkpoint.step)
        folder = checkpoint.folder
        self.config = folder.saved_config()
        self.record = folder.record()
        self.lora = merge(Lora, [from_object(self.config.get("lora", {}))]).config
        self.dropout = dict[str, Any]()
        self.tokenizer = f"{folder.location}/{TOKENIZER}" if folder.has_tokenizer() else "bytes"
        self.is_built_in = self.config["model"]["type"] in KINDS
        self.has_parts = self.is_built_in and bool(settings_in(self.config["model"]))
        self._base = base
        restore_family(self.record.family)

    def parts(self) -> Parts:
        return Parts(settings_in(self.config["model"]), self.checkpoint.folder.path)

    @cached_property
    def digest(self) -> str:
        """Hashes the run id, step and branch: after a rewind, the same step of the same run has other weights."""
        identity = self.record.id, self.checkpoint.step
        branch = self.checkpoint.metadata().get("branch")
        return hash_of(*identity, branch) if branch else hash_of(*identity)

    @cached_property
    def needs_base(self) -> bool:
        return bool(self.checkpoint.metadata().get("without_base"))

    @cached_property
    def base_model_ref(self) -> dict[str, Any]:
        if (base_ref := self.checkpoint.folder.base_model_ref()) is None:
            advice = f"`easylaunch resume {shlex.quote(str(self.checkpoint.folder))}` records it again."
            raise RunError(f"{self.checkpoint.folder} has lost the record of its base. {advice}")
        return base_ref

    def check_weights(self) -> None:
        """Does nothing, since the checkpoint has already been found."""

    @cached_property
    def trained_model_config(self) -> Any:
        """The model's settings as it was trained, before any adapter is merged in."""
        if not self.is_built_in:
            advice = "Start from it with train.fork_from."
            raise ConfigError(f"{KEY}: {self.checkpoint.folder} has a model of its own. {advice}")
        stored = self.checkpoint.metadata()["shapes"]["weights"].items()
        rows = next((shape[0] for name, shape in stored if name.endswith("embed_tokens.weight")), None)
        table = {"vocab_size": rows} | self.config["model"] | self.record.shape
        longest = trained_length(self.config, self.record) or 0
        table["max_position_embeddings"] = max(table.get("max_position_embeddings", 0), longest) or 2048
        return model_config_of(table, f"{self.checkpoint.folder}/{CONFIG}")

    @cached_property
    def model_config(self) -> Any:
        """The merged model's settings. Merging an adapter into a tied head unties it."""
        untied = "lm_head.lora_A" in self.checkpoint.metadata()["shapes"]["weights"]
        if untied:
            return replace(self.trained_model_config, tie_word_embeddings=False)
        return self.trained_model_config

    @cached_property
    def base(self) -> Pretrained:
        base_ref, folder = self.base_model_ref, self.checkpoint.folder
        if self._base and _is_path_or_url(self._base) and not _exists(self._base):
            raise ConfigError(f"--base: there is no folder {shown_path(self._base)}. Check the path.")
        try:
            return reopen(self._base or base_ref["name"], base_ref, self.config["model"].get("ignore_options", ()))
        except ConfigError as error:
            command = f"easylaunch resume {shlex.quote(str(folder))} --model.pretrained NEW"
            raise RunError(f"{folder} needs its base. If that has moved, say where: {command}\n  {error}") from None

    def folders(self) -> list[str]:
        return [self.checkpoint.folder.real_location, *(self.base_model_ref["folders"] if self.needs_base else ())]

    def generation(self) -> dict[str, Any]:
        return trained_generation(self.record)

    def tensors(self) -> "Tensors":
        from easylaunch.hub.checkpoint import base_tensors, merged_tensors

        new_tokens = self.config["model"].get("new_tokens", 0)
        return merged_tensors(self, base_tensors(self.base, new_tokens) if self.needs_base else {})

    def untrained(self) -> "Untrained | None":
        """From the run's own copy. An adapter's run has none, since it needs its base anyway."""
        from easylaunch.hub.untrained import Untrained

        folder = self.checkpoint.folder
        if not self.is_built_in or not FAMILIES[family_of(self.model_config)].has_untrained_parts:
            return None
        if folder.has(UNTRAINED):
            return Untrained.load(folder.local(UNTRAINED))
        return self.base.untrained() if self.record.base else None
