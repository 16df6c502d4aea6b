"""`export`: a run's checkpoint as a folder that transformers, PEFT or vLLM loads, and llama.cpp converts."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from easylaunch.checkpoint.index import find_checkpoint
from easylaunch.config.imports import EXPORTED_CODE
from easylaunch.config.units import is_url, shown_path, size_in_bytes
from easylaunch.credentials import redacted
from easylaunch.data.chat.templates import with_defaults
from easylaunch.data.text.tokenizer import Tokenizer, load_tokenizer
from easylaunch.distributed.joining import is_first_process
from easylaunch.distributed.membership import is_first_launched
from easylaunch.errors import UsageError
from easylaunch.hub import classifiers
from easylaunch.hub.averaging import AveragedRun
from easylaunch.hub.card import is_our_card, model_card
from easylaunch.hub.configs import weights_family, write_config
from easylaunch.hub.generation_config import stop_ids
from easylaunch.hub.llama_cpp import write_sentencepiece
from easylaunch.hub.parts import NOTE, write_parts
from easylaunch.hub.pretrained import PretrainedRun, reference_to
from easylaunch.hub.vision_configs import processor_files
from easylaunch.hub.writing import README, check_target, replacing, write_json, write_weights
from easylaunch.models.family import OWN, OWN_IMAGE
from easylaunch.models.settings import VisionLanguage, model_name
from easylaunch.reporting.log import Log

_UNWANTED_TOKENIZER_KEYS = (
    "backend", "is_local", "local_files_only", "max_length", "stride", "truncation_strategy", "pad_to_multiple_of"
)  # fmt: skip


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    adapter: bool = False,
    average: Sequence[int | str | os.PathLike[str]] = (),
    max_shard_size: str | int = "2GB",
    base: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Exports a run's checkpoint to the folder `out`, and returns that folder's path.

    `run` is RUN, RUN@STEP or RUN@best. The options are those of `easylaunch export`.
    """
    if is_url(os.fspath(out)):
        raise UsageError(f"{out}: an export goes to a mounted file system, or with --push to the hub. Give a path.")
    checkpoint = find_checkpoint(os.fspath(run))
    target = Path(os.path.abspath(os.path.expanduser(out)))
    if not (is_first_process() and is_first_launched()):
        Log().info("Process 0 of this job writes the export.")
        return target
    base = model_name(os.fspath(base)) if base else None
    if average and adapter:
        raise UsageError("The mean of several adapters is no adapter of their rank. Leave out --adapter or --average.")
    if average:
        trained: PretrainedRun = AveragedRun(checkpoint, os.fspath(run), base, list(map(str, average)))
    else:
        trained = PretrainedRun(checkpoint, os.fspath(run), base)
    shard_bytes = _bytes(max_shard_size)
    _check(trained, target, dtype, adapter, base)
    check_target(target, overwrite)
    if public and not push:
        raise UsageError("--public is for an upload. Add --push REPO.")
    if push and adapter and trained.base_model_ref["folders"]:
        raise UsageError(
            f"The adapter's base, {trained.base_model_ref['name']}, is not on the hub. Push the merged model instead."
        )
    if push:
        from easylaunch.hub import push as uploading

        push = uploading.check_repository(push, public, overwrite)
    if dtype == "auto":
        is_mixed = trained.lora.rank or trained.has_parts  # A part's own variables may be in any dtype.
        dtype = "float32" if is_mixed else trained.config["model"].get("param_dtype", "float32")
    with Log("auto", False) as log:
        if checkpoint.caveat:
            log.warning(checkpoint.caveat)
        with replacing(target) as folder:
            library = _write(trained, folder, dtype, adapter, base, shard_bytes, log)
            if not (target / README).exists() or is_our_card(target / README):
                (folder / README).write_text(model_card(trained, library), "utf-8", "replace")
            else:
                log.info(f"{shown_path(str(target / README))} is not a card of ours as we wrote it, so it stays.")
            files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        exported = f"the mean of {len(average)} checkpoints" if average else f"step {checkpoint.step}"
        log.info(f"Exported {exported} of {checkpoint.folder}, in {dtype}.")
        if push:
            uploading.push(target, files, push, public)
            log.info(f"Uploaded to {push}.")
    return target


def _bytes(size: str | int) -> float:
    try:
        return size_in_bytes(size)
    except ValueError as error:
        raise UsageError(f"--max-shard-size {size} {error}.") from None


def _check(run: PretrainedRun, target: Path, dtype: str, adapter: bool, base: str | None) -> None:
    folder = run.checkpoint.folder
    if dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise UsageError(f"dtype {dtype!r} is unknown. Use float32, bfloat16 or float16.")
    if adapter and not run.lora.rank:
        raise UsageError(f"{folder} has no adapter: its lora.rank is 0. Leave out --adapter.")
    if adapter and run.config["model"]["type"] == "image":
        raise UsageError("PEFT has no class for this model of images. Leave out --adapter.")
    if adapter and run.has_parts:
        raise UsageError("PEFT cannot hold a model.mlp or a model.mixer of your own. Leave out --adapter.")
    if (adapter or base) and not run.needs_base:
        flag = "--adapter" if adapter else "--base"
        raise UsageError(f"{folder} is no adapter on a model.pretrained, and holds all its weights. Leave out {flag}.")
    if str(target.resolve()) in [*(run.record.base or {}).get("folders", ()), *(run.base.folders() if base else ())]:
        raise UsageError(f"{target} is a model that {folder} started from. Give another folder.")


def _write(
    run: PretrainedRun, folder: Path, dtype: str, adapter: bool, base: str | None, shard_bytes: float, log: Log
) -> str | None:
    """Writes the export's files. Returns the library that loads them ("transformers" or "peft"), or None."""
    from easylaunch.hub.names import Names

    tokenizer = load_tokenizer(run.tokenizer)
    if run.is_built_in:
        tokenizer.add_special(run.model_config.special_tokens)
    if (kwargs := run.record.chat_template_kwargs) and tokenizer.chat_template:
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, kwargs)
    has_score_head = run.is_built_in and bool(getattr(run.model_config, "labels", None))
    if has_score_head and (pad_id := run.model_config.pad_token_id) is not None:
        tokenizer.for_transformers.pad_token = tokenizer.for_transformers.convert_ids_to_tokens(pad_id)
    if run.is_built_in or "tokenizer" in run.config["data"]:
        _write_tokenizer(tokenizer, folder)
    if not run.is_built_in:
        write_weights(folder, "model", run.tensors(), dtype, shard_bytes, log)
        return None
    family, config = write_config(run.model_config, run.has_parts)
    untrained = None if run.has_parts or adapter or has_score_head else run.untrained()
    if untrained or adapter:
        family = weights_family(run.model_config)
    is_own = OWN in (family, config.get("text_config", {}).get("model_type"))
    if family == OWN_IMAGE:
        write_json(folder / "config.json", config | {"dtype": dtype})
        write_weights(folder, "model", run.tensors(), dtype, shard_bytes, log)
        return None
    if isinstance(run.model_config, VisionLanguage):
        for name, content in processor_files(run.model_config, family).items():
            write_json(folder / name, content)
    if isinstance(run.model_config, VisionLanguage) and "bos_token" in str(tokenizer.chat_template):
        # A processor adds special tokens to the rendered chat template too, which would give a second BOS.
        tokenizer_json = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json | {"post_processor": None}), "utf-8")
    if run.has_parts:
        config |= write_parts(run.parts(), folder)
        code = ", ".join(f"{EXPORTED_CODE}/{name}" for name in config["parts"]["files"]) or "none of their code"
        log.warning(f"{NOTE} The export includes {code}.")
    elif is_own:
        log.warning("No class of transformers has this shape's options together, so only easylaunch loads the export.")
    elif getattr(run.model_config, "family", None) not in (None, family):
        log.warning(f"The family {run.model_config.family} cannot hold this shape, so it is written as {family}.")
    generation = _generation(run, tokenizer)
    if not has_score_head:
        _write_generation(run, generation, adapter, folder, log)
    if adapter:
        _write_adapter(run, family, base, folder, dtype, log)
        return "peft"
    write_sentencepiece(folder, run.model_config.vocab_size)
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if untrained:
        has_same_tokenizer = (run.record.base or {}).get("same_tokenizer", True)
        config = untrained.config_for(run.model_config, dtype, {} if has_same_tokenizer else ids)
        for name, text in untrained.files.items():
            (folder / name).write_text(text, "utf-8")
    else:
        config |= ids | {"dtype": dtype, "torch_dtype": dtype}
    if has_score_head:
        config = classifiers.with_head(config, run.model_config)
        if not is_own and family not in classifiers.IN_TRANSFORMERS:
            is_own = True
            log.warning(f"transformers has no classifier of the family {family}, so only easylaunch loads the export.")
    write_json(folder / "config.json", config)
    tensors = run.tensors() if run.has_parts else Names(run.model_config, family).to_files(run.tensors())
    write_weights(folder, "model", tensors, dtype, shard_bytes, log, untrained.tensors if untrained else None)
    return None if is_own else "transformers"


def _write_generation(run: PretrainedRun, generation: dict[str, Any], adapter: bool, folder: Path, log: Log) -> None:
    write_json(folder / "generation_config.json", generation)
    # In generation_config.json, a stop string would make every plain call of `generate` fail.
    if isinstance(ending := run.record.end_of_turn, str):
        log.warning(f"A turn ends with {ending!r}, which is no token. Give that to generation as a stop string.")
    elif adapter and ending not in (None, *stop_ids(run.base_model_ref["generation"], None)):
        log.warning("PEFT takes the base's stop tokens. Pass generate the generation_config.json of this folder.")


def _write_adapter(run: PretrainedRun, family: str, moved_base: str | None, folder: Path, dtype: str, log: Log) -> None:
    """Writes the adapter in PEFT's format, without reading the base model's weights."""
    from easylaunch.hub.base_values import saved_base_tensors
    from easylaunch.hub.checkpoint import merged_tensors, stored_tensors
    from easylaunch.hub.names import Names
    from easylaunch.hub.peft import adapter

    names = Names(run.trained_model_config, family)
    merged = merged_tensors(run, saved_base_tensors(run, names))
    base = reference_to(run.base, run.base_model_ref) if moved_base else run.base_model_ref
    grown = bool(run.config["model"].get("new_tokens"))
    tensors, config = adapter(stored_tensors(run), merged, run.lora, run.record.token_ids, names, grown)
    config |= {"base_model_name_or_path": redacted(base["name"]), "revision": base["revision"]}
    if base["folders"] and not os.path.isfile(os.path.join(base["name"], "config.json")):
        advice = "Give PEFT an export of those weights."
        log.warning(f"The base, {base['name']}, is no folder that transformers loads. {advice}")
    if labels := run.model_config.labels:
        arguments = f"id2label={dict(enumerate(labels))}, pad_token_id={run.model_config.pad_token_id}"
        log.info(f"Give PEFT the base as AutoModelForSequenceClassification loads it, with {arguments}.")
    elif names.family.text_families:
        log.info(f"The adapter has the weight names of {names.family.architecture}, so give PEFT that class.")
    if grown:
        vocab_size = run.model_config.vocab_size
        log.warning(f"Call resize_token_embeddings({vocab_size}) on the base before PEFT loads this adapter.")
    write_json(folder / "adapter_config.json", config)
    write_weights(folder, "adapter_model", tensors, dtype, math.inf, log)


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Saves tokenizer.json with the generic tokenizer class, which gives the same ids in transformers 4 and 5."""
    tokenizer.for_transformers.save_pretrained(folder)
    # Servers that read only tokenizer.json would truncate or pad every text to the length that the base last used.
    tokenizer_json = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json | {"truncation": None, "padding": None}), "utf-8")
    written = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    config = {key: value for key, value in written.items() if key not in _UNWANTED_TOKENIZER_KEYS}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", config)


def _generation(run: PretrainedRun, tokenizer: Tokenizer) -> dict[str, Any]:
    config = {key: value for key, value in run.generation().items() if key[0] != "_" and key != "transformers_version"}
    named = tokenizer.for_transformers
    stops = stop_ids(config, tokenizer.eos_id)
    ids = {"bos_token_id": named.bos_token_id, "pad_token_id": named.pad_token_id}
    ids |= {"eos_token_id": stops if len(stops) > 1 else next(iter(stops), None)}
    return config | {key: value for key, value in ids.items() if value is not None}
