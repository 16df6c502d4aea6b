"""`export`: a run's checkpoint as a folder that transformers, PEFT or vLLM loads."""

import json
import math
import os
from pathlib import Path
from typing import Any, Literal

from easylaunch.config.units import is_url, size_in_bytes
from easylaunch.data.tokenizer import Tokenizer, load_tokenizer
from easylaunch.errors import UsageError
from easylaunch.hub.card import model_card
from easylaunch.hub.configs import write_config
from easylaunch.hub.families import OWN, OWN_IMAGE
from easylaunch.hub.pretrained import Run, stop_ids
from easylaunch.hub.vision_configs import processor_files
from easylaunch.hub.writing import check_target, replacing, write_json, write_weights
from easylaunch.models.settings import VisionLanguage, model_name
from easylaunch.parallel.joining import is_first_process
from easylaunch.parallel.membership import is_first_launched
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import find_checkpoint


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    adapter: bool = False,
    max_shard_size: str | int = "2GB",
    base: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """`run` is RUN, RUN@STEP or RUN@best. The options are those of `easylaunch export`. Gives the folder."""
    if is_url(os.fspath(out)):
        raise UsageError(f"{out}: an export goes to a mounted file system, or with --push to the hub. Give a path.")
    saved, target = find_checkpoint(os.fspath(run)), Path(os.path.abspath(os.path.expanduser(out)))
    if not (is_first_process() and is_first_launched()):
        Log().info("Process 0 of this job writes the export.")
        return target
    base = model_name(os.fspath(base)) if base else None
    source, shard_bytes = Run(saved, os.fspath(run), base), _bytes(max_shard_size)
    _check(source, target, dtype, adapter, base)
    check_target(target, overwrite)
    if public and not push:
        raise UsageError("--public is for an upload. Add --push REPO.")
    if push and adapter and source.base.folders():
        raise UsageError(f"The adapter's base, {source.base.name}, is not on the hub. Push the merged model instead.")
    if push:
        from easylaunch.hub import push as uploading

        push = uploading.check_repository(push, public, overwrite)
    if dtype == "auto":
        dtype = "float32" if source.lora.rank else source.config["model"].get("param_dtype", "float32")
    with Log("auto", False) as log:
        if saved.caveat:
            log.warning(saved.caveat)
        with replacing(target) as folder:
            library = _write(source, folder, dtype, adapter, shard_bytes, log)
            (folder / "README.md").write_text(model_card(source, library), "utf-8", "replace")
            files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        log.info(f"Exported step {saved.step} of {saved.folder}, in {dtype}.")
        if push:
            uploading.push(target, files, push, public)
            log.info(f"Uploaded to {push}.")
    return target


def _bytes(size: str | int) -> float:
    try:
        return size_in_bytes(size)
    except ValueError as error:
        raise UsageError(f"--max-shard-size {size} {error}.") from None


def _check(run: Run, target: Path, dtype: str, adapter: bool, base: str | None) -> None:
    folder = run.saved.folder
    if dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise UsageError(f"dtype {dtype!r} is unknown. Use float32, bfloat16 or float16.")
    if adapter and not run.lora.rank:
        raise UsageError(f"{folder} has no adapter: its lora.rank is 0. Leave out --adapter.")
    if adapter and run.config["model"]["type"] == "image":
        raise UsageError("PEFT has no class for this model of images. Leave out --adapter.")
    if (adapter or base) and not run.saved.facts().get("without_base"):
        flag = "--adapter" if adapter else "--base"
        raise UsageError(f"{folder} is no adapter on a model.pretrained, and holds all its weights. Leave out {flag}.")
    if str(target.resolve()) in [*run.folders()[1:], *run.record.get("base", {}).get("folders", ())]:
        raise UsageError(f"{target} is a model that {folder} started from. Give another folder.")


def _write(run: Run, folder: Path, dtype: str, adapter: bool, shard_bytes: float, log: Log) -> str | None:
    """Gives the library that loads the result."""
    from easylaunch.hub.names import Names

    tensors, tokenizer = run.tensors(), load_tokenizer(run.tokenizer)
    if run.is_built_in:
        tokenizer.add_special(run.shape.special_tokens)
    if run.is_built_in or "tokenizer" in run.config["data"]:
        _write_tokenizer(tokenizer, folder)
    if not run.is_built_in:
        write_weights(folder, "model", tensors, dtype, shard_bytes, log)
        return None
    family, config = write_config(run.shape)
    is_own = OWN in (family, config.get("text_config", {}).get("model_type"))
    if family == OWN_IMAGE:
        write_json(folder / "config.json", config | {"dtype": dtype})
        write_weights(folder, "model", tensors, dtype, shard_bytes, log)
        return None
    for name, content in processor_files(run.shape, family).items() if isinstance(run.shape, VisionLanguage) else ():
        write_json(folder / name, content)
    if isinstance(run.shape, VisionLanguage) and "bos_token" in str(tokenizer.chat_template):
        # A processor tokenizes the template's text as it would any other, and would add a second BOS.
        parts = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        (folder / "tokenizer.json").write_text(json.dumps(parts | {"post_processor": None}), "utf-8")
    if is_own:
        log.warning("No class of transformers has this shape's options together, so only easylaunch loads the export.")
    elif getattr(run.shape, "family", None) not in (None, family):
        log.warning(f"The family {run.shape.family} cannot hold this shape, so it is written as {family}.")
    generation = _generation(run, tokenizer)
    write_json(folder / "generation_config.json", generation)
    # In generation_config.json, a stop string would make every plain call of `generate` fail.
    if isinstance(ending := run.record.get("end_of_turn"), str):
        log.warning(f"A turn ends with {ending!r}, which is no token. Give that to generation as a stop string.")
    elif adapter and ending not in (None, *stop_ids(run.base.generation(), None)):
        log.warning("PEFT takes the base's stop tokens. Pass generate the generation_config.json of this folder.")
    if adapter:
        _write_adapter(run, tensors, Names(run.trained_shape, family), folder, dtype, log)
        return "peft"
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write_json(folder / "config.json", config | ids | {"dtype": dtype, "torch_dtype": dtype})
    write_weights(folder, "model", Names(run.shape, family).to_theirs(tensors), dtype, shard_bytes, log)
    return None if is_own else "transformers"


def _write_adapter(run: Run, merged: Any, names: Any, folder: Path, dtype: str, log: Log) -> None:
    from easylaunch.hub.checkpoint import stored_tensors
    from easylaunch.hub.peft import adapter

    base, grown = run.base, bool(run.config["model"].get("new_tokens"))
    tensors, config = adapter(stored_tensors(run), merged, run.lora, run.record.get("token_ids", ()), names, grown)
    config |= {"base_model_name_or_path": base.name, "revision": base.revision}
    if base.folders() and not os.path.isfile(os.path.join(base.name, "config.json")):
        log.warning(f"The base, {base.name}, is no folder that transformers loads. Export it too, and give PEFT that.")
    if grown:
        log.warning(f"Call resize_token_embeddings({run.shape.vocab_size}) on the base before PEFT loads this adapter.")
    write_json(folder / "adapter_config.json", config)
    write_weights(folder, "adapter_model", tensors, dtype, math.inf, log)


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """As tokenizer.json under the generic class, which gives the same ids in transformers 4 and 5."""
    tokenizer.for_transformers.save_pretrained(folder)
    written = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    config = {key: value for key, value in written.items() if key not in ("backend", "is_local", "local_files_only")}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", config)


def _generation(run: Run, tokenizer: Tokenizer) -> dict[str, Any]:
    config = {key: value for key, value in run.generation().items() if key[0] != "_" and key != "transformers_version"}
    named, stops = tokenizer.for_transformers, stop_ids(config, tokenizer.eos_id)
    ids = {"bos_token_id": named.bos_token_id, "pad_token_id": named.pad_token_id}
    ids |= {"eos_token_id": stops if len(stops) > 1 else next(iter(stops), None)}
    return config | {key: value for key, value in ids.items() if value is not None}
