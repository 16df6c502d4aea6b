"""Infers settings from others: the type of the data, the objective, and a pretrained model's architecture."""

import copy
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from easylaunch.config.fields import fields_of, given
from easylaunch.config.functions import find_functions
from easylaunch.config.layers import Entry, Origin, from_object
from easylaunch.config.merge import Given, Resolved
from easylaunch.config.render import toml_value
from easylaunch.config.tree import with_value
from easylaunch.config.units import is_url
from easylaunch.config.values import coerce, joined_words, plain
from easylaunch.data.files.recognition import first_row, has_verdict, is_prompt, kind_of_row
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import ImagePairs, Locations
from easylaunch.errors import ConfigError
from easylaunch.models.settings import KINDS, ImageTransformer, ModelName, Network, Transformer
from easylaunch.models.settings.transformer import PARTS
from easylaunch.objectives.settings import Distill
from easylaunch.runs.folder import CONFIG
from easylaunch.runs.stored_code import StoredCode, code_references
from easylaunch.schema.config import DATA, OBJECTIVES, Config

if TYPE_CHECKING:
    from easylaunch.hub.parts import Parts


_OBJECTIVE_BY_KEY = {"rewards": "grpo", "teacher": "distill"}
_OBJECTIVE_BY_DATA = {
    "preference": "dpo",
    "unpaired": "kto",
    "labelled": "classify",
    "prompts": "grpo",
    "image_pairs": "flow",
}
_DATA_BY_OBJECTIVE = {"kto": "unpaired", "reward": "preference", "classify": "labelled", "grpo": "prompts"}


def entries(layers: list[Entry], *key: str) -> list[Entry]:
    for part in key:
        tables = (layer.table or {} for layer in layers)
        layers = [one for table in tables for name, one in table.items() if _same(str(name), part)]
    return layers


def _same(one: str, other: str) -> bool:
    return one.replace("-", "_") == other.replace("-", "_")


def last_given(layers: list[Entry], *key: str) -> Any:
    """What the highest layer that has the key wrote, unchecked. None if no layer has it."""
    for table in reversed(entries(layers, *key[:-1])):
        if key[-1] == "type" and table.instance is not None:
            return type(table.instance)
        if found := entries([table], key[-1]):
            return found[-1].bare()
    return None


def with_inferred_types(layers: list[Entry]) -> list[Entry]:
    """Adds layers with the inferred data, model and objective types. The merge needs them to know the keys."""
    inferred: dict[str, Any] = {}
    objective_type = last_given(layers, "objective", "type")
    if objective_type is None:
        objective_type = next(
            (name for key, name in _OBJECTIVE_BY_KEY.items() if last_given(layers, "objective", key)), None
        )
        if objective_type:
            inferred["objective"] = {"type": objective_type}
    layers = _with_mixes(layers, objective_type)
    data_type = last_given(layers, "data", "type")
    model_type = last_given(layers, "model", "type")
    if data_type is None:
        is_for_images = _is(model_type, "image", ImageTransformer)
        data_type = "image_pairs" if is_for_images else _kind_of_data(layers, objective_type, "data")
        if data_type:
            inferred["data"] = {"type": data_type}
    data_types = [data_type]
    if _is(data_type, "mix", Mix):
        data_types += [last_given(layers, "data", "sources", name, "type") for name in _source_names(layers)]
    if _is(data_type, "image_pairs", ImagePairs) and model_type is None:
        inferred["model"] = {"type": "image"}
    for name, objective in _OBJECTIVE_BY_DATA.items():
        if objective_type is None and any(_is(one, name, DATA.built_in[name]) for one in data_types):
            inferred["objective"] = {"type": objective}
    return [_from_data(inferred), *layers]


def _from_data(inferred: dict[str, Any]) -> Entry:
    return from_object(inferred, lambda key: Origin(note="the data"))


def _source_names(layers: list[Entry]) -> list[str]:
    return [str(name) for table in entries(layers, "data", "sources") for name in table.table or {}]


def _with_mixes(layers: list[Entry], objective_type: Any) -> list[Entry]:
    """Infers data.type mix from a layer with data.sources, over any built-in type beneath, and each source's type.

    The inferred types go just beneath that layer. If they were lower, a change of data.type in between would drop them.
    """
    found: list[Entry] = []
    is_in_mix = False
    for index, layer in enumerate(layers):
        own = last_given([layer], "data", "type")
        so_far = last_given(layers[: index + 1], "data", "type")
        if own is not None and not _is(own, "mix", Mix):
            is_in_mix = False
        is_mix = _is(so_far, "mix", Mix)
        becomes_mix = own is None and (so_far is None or any(_is(so_far, *one) for one in DATA.built_in.items()))
        if not is_in_mix and _source_names([layer]) and (is_mix or becomes_mix):
            is_in_mix = True
            rest = layers[index:]
            untyped = [name for name in _source_names(rest) if not last_given(rest, "data", "sources", name, "type")]
            kinds = {name: _kind_of_data(rest, objective_type, "data", "sources", name) for name in untyped}
            sources = {name: {"type": kind or "text"} for name, kind in kinds.items()}
            kind = {} if is_mix and own is None else {"type": "mix"}
            found.append(_from_data({"data": kind | {"sources": sources}}))
        found.append(layer)
    return found


def _is(kind: Any, name: str, cls: type) -> bool:
    kind = joined_words(kind)
    return issubclass(kind, cls) if isinstance(kind, type) else str(kind).lower().replace("-", "_") == name


def _kind_of_data(layers: list[Entry], objective_type: Any, *section: str) -> str | None:
    for name, kind in _DATA_BY_OBJECTIVE.items():
        if _is(objective_type, name, OBJECTIVES.built_in[name]):
            return kind
    try:
        named = coerce(last_given(layers, *section, "columns") or {}, dict[str, str])
        paths = [coerce(last_given(layers, *section, key), Locations) for key in ("path", "eval_path")]
        split = coerce(last_given(layers, *section, "split") or "train", str)
        transforms = entries(layers, *section, "transform")[-1:]
        transform = next((find_functions(one.bare(), Any, one.source) for one in transforms), None)
    except ValueError:  # The columns are not a table, as for text data, or the merge will report a fault.
        return None
    if named.keys() & {"text", "input_ids"}:
        return "labelled" if "label" in named else None
    row = None
    for path, wanted in zip(paths, (split, None), strict=True):
        if isinstance(path, str | tuple) and path:
            row = first_row(path if isinstance(path, str) else path[0], named, wanted, transform)
            break
    if _is(objective_type, "distill", Distill) and is_prompt(row, named):
        return "prompts"
    found = kind_of_row(row, named)
    return "unpaired" if found == "chat" and objective_type is None and has_verdict(row, named) else found


class OtherType(ConfigError):
    """The pretrained model is of another type than the config's, or has parts that the config has not been given."""


def with_pretrained_types(layers: list[Entry], error: ConfigError, trust_code: bool) -> tuple[list[Entry], Entry]:
    """Inserts the pretrained model's type just beneath the layer that names it. Raises `error` if that is no fix.

    Returns the layers, and a layer with the model's own parts, which goes beneath them all.
    """
    from easylaunch.hub.pretrained import open_pretrained

    written = {str(name).replace("-", "_") for table in entries(layers, "model") for name in table.table or {}}
    others = {name for kind in KINDS.values() for name in fields_of(kind)} - fields_of(Transformer).keys()
    at = max((n for n, one in enumerate(layers) if last_given([one], "model", "pretrained") is not None), default=None)
    if at is None or not (written & {*others, *PARTS} or isinstance(error, OtherType)):
        raise error
    keys = {"pretrained": ModelName, "revision": str | None, "ignore_options": tuple[str, ...] | None}
    try:
        name, revision, ignored = (coerce(last_given(layers, "model", key), hint) for key, hint in keys.items())
    except ValueError:
        raise error from None
    base = open_pretrained(name, revision, ignored or ())
    parts = _parts_layer(base.parts(), layers, trust_code) if base.has_parts else from_object({})
    if last_given(layers[at:], "model", "type"):
        if not base.has_parts:
            raise error
        return layers, parts
    type_layer = from_object({"model": {"type": base.model_config.kind}}, lambda _: Origin(note=name))
    return [*layers[:at], type_layer, *layers[at:]], parts


def _parts_layer(parts: "Parts", layers: list[Entry], trust_code: bool) -> Entry:
    """The settings of a pretrained model's own parts. Their stored code must be trusted, unless `layers` replace it."""
    model = copy.deepcopy(parts.settings)
    advice = []
    for key in model.keys() & PARTS:
        stored, own = str(model[key].get("type")), last_given(layers, "model", key, "type")
        if own is None and not any(entry.table is None for entry in entries(layers, "model", key)):
            advice.append(
                f"--model.{key}.type {shlex.quote(str(parts.folder / stored) if '.py:' in stored else stored)}"
            )
        elif _class_name(own) == _class_name(stored):
            del model[key]["type"]
        else:
            del model[key]
    layer = from_object({"model": model}, lambda _: Origin(str(parts.folder / CONFIG)))
    code = StoredCode(parts.folder, code_references(layer))
    code.require_trust(trust_code, f"If you have read it and trust it, name it yourself: {' '.join(advice)}")
    return layer


def _class_name(kind: Any) -> str:
    kind = joined_words(kind)
    return kind.__qualname__ if isinstance(kind, type) else str(kind).rsplit(":", 1)[-1]


def add_pretrained(resolved: Resolved[Config], has_parts_layer: bool) -> None:
    """Fills in a pretrained model's architecture and tokenizer. These count as not set, so they follow the model."""
    model = resolved.config.model
    if not isinstance(model, Network) or not model.pretrained:
        return
    from easylaunch.hub.configs import contradictions
    from easylaunch.hub.pretrained import open_pretrained

    if model.revision and (model.pretrained.startswith("/") or is_url(model.pretrained)):
        raise ConfigError("model.revision is for a model on the hub. Remove it; a run's step is named as RUN@STEP.")
    base = open_pretrained(model.pretrained, model.revision, model.ignore_options)
    vocab_size = (base.model_config.vocab_size or 0) + getattr(model, "new_tokens", 0)
    base_config = with_value(base.model_config, ("vocab_size",), vocab_size)
    if base_config.kind != model.kind:
        fault = f"model.type is {model.kind}, but model.pretrained is a {base_config.kind}"
        raise OtherType(f"{fault}. Set that, or no type.")
    if base.has_parts and not has_parts_layer:
        raise OtherType("model.pretrained has parts of its own.")
    source = Origin(note=base.name)
    wrong = contradictions(model, base_config)
    if getattr(model, "family", None) not in (None, getattr(base_config, "family", None)):
        wrong.append("family")
    if wrong:
        raise ConfigError(*(_contradiction(resolved, key, base_config) for key in wrong))
    keys = [*base_config.architecture_keys, *(key for key in base_config.inherited_keys if key not in given(model))]
    values = {("model", key): getattr(base_config, key) for key in keys}
    if "tokenizer" in fields_of(type(resolved.config.data)) and "tokenizer" not in given(resolved.config.data):
        values["data", "tokenizer"] = base.tokenizer or "bytes"
        if not base.tokenizer:
            resolved.notices.append(f"{source} has no tokenizer, so text is read as bytes. Set data.tokenizer.")
    for key, value in values.items():
        resolved.config = with_value(resolved.config, key, value)
        if value is not None:
            resolved.history.setdefault(key, []).insert(0, Given(value, source))


def add_teachers_tokenizer(resolved: Resolved[Config]) -> None:
    """A student that starts from scratch gets its teacher's tokenizer, unless it has one set."""
    config = resolved.config
    if not isinstance(config.objective, Distill) or not config.objective.teacher:
        return
    from easylaunch.hub.pretrained import named_by, open_pretrained

    with named_by("objective.teacher"):
        teacher = open_pretrained(config.objective.teacher, config.objective.teacher_revision)
    is_unset = "tokenizer" in fields_of(type(config.data)) and "tokenizer" not in given(config.data)
    if is_unset and teacher.tokenizer and not (getattr(config.model, "pretrained", None) or config.train.fork_from):
        resolved.config = with_value(config, ("data", "tokenizer"), teacher.tokenizer)
        resolved.history.setdefault(("data", "tokenizer"), []).insert(
            0, Given(teacher.tokenizer, Origin(note=teacher.name))
        )


def _contradiction(resolved: Resolved[Config], key: str, base_config: Network) -> str:
    model, history = resolved.config.model, resolved.history
    source = next(found[-1].source for name, found in history.items() if name[:2] == ("model", key))
    mine, theirs = (toml_value(plain(asdict(one)[key])) for one in (model, base_config))
    advice = "Remove the key" + (", or use model.new_tokens" if key == "vocab_size" else "")
    return f"{source}: model.{key} = {mine} contradicts model.pretrained, which has {theirs}. {advice}."
