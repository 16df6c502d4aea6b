"""Between a config.json, in the layout of transformers 4 or 5, and the decoder's settings."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from easylaunch.config.fields import given
from easylaunch.config.layers import Source, from_object
from easylaunch.config.merge import merge
from easylaunch.config.tree import derive
from easylaunch.errors import ConfigError
from easylaunch.hub.families import FAMILIES, OWN, SHAPE, Family
from easylaunch.models.settings import RopeScaling, Transformer

_SLIDING, _FULL = "sliding_attention", "full_attention"
_DROPOUT = re.compile(r".*(dropout|pdrop)")
_HARMLESS = re.compile(
    r"_.*|.*_token_id|summary_.*|unsloth_.*|.*_version|(torch_)?dtype|use_cache|cache_implementation|initializer_range"
    r"|pretraining_tp|is_llama_config|transformers\.js_config|task_specific_params|n_ctx|reorder_and_upcast_attn"
    r"|id2label|label2id|output_.*|return_dict|gradient_checkpointing|tokenizer_class|max_length|do_sample|temperature"
    r"|top_[kp]|use_flash_attn|attn_implementation|sliding_window_size|predict_special_tokens"
    r"|max_sequence_length"
)
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "original_max_position_embeddings"),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor", "original_max_position_embeddings"),
}
_ACTIVATIONS = {"swish": "silu", **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_python_tanh"], "gelu_pytorch_tanh")}
_PHI3_CODE = {"configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM", "Xenova/gpt-4o"}
"""Phi-3's files still name code of their own, which transformers has built in."""


def read_config(config: dict[str, Any], where: str, ignored: Collection[str] = ()) -> Transformer:
    """Every key is either honoured, known not to change the model, or refused."""
    rest = {key: value for key, value in config.items() if key not in ignored}
    kind, family = _family(rest, where)
    if config.get("quantization_config"):
        raise ConfigError(f"{where}: quantization_config says that the weights are quantized. Use the original model.")
    try:
        if kind == OWN:
            settings = {key: rest.pop(key) for key in SHAPE if key in rest}
        else:
            settings = _settings(rest, kind, family)
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"{where}: {error}. Mend the file, or use another model.") from None
    # An option that is switched off changes nothing, whatever it is.
    unknown = [key for key, value in rest.items() if value and not _HARMLESS.fullmatch(key) and not _DROPOUT.match(key)]
    if unknown := unknown + [key for key, value in family.only.items() if config.get(key, value) != value]:
        advice = "If it does not change the model, name it in model.ignore_options."
        raise ConfigError(
            *(f"{where}: {key} = {repr(config[key])[:60]} is not implemented for {kind}. {advice}" for key in unknown)
        )
    layer = from_object(settings | {"family": kind}, lambda key: Source(where))
    return merge(Transformer, [layer]).config


def dropout_rates(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in config.items() if value and _DROPOUT.match(key) and not _HARMLESS.fullmatch(key)
    }


def _family(rest: dict[str, Any], where: str) -> tuple[str, Family]:
    kind, classes, code = (rest.pop(key, None) for key in ("model_type", "architectures", "auto_map"))
    if code and not (kind == "phi3" and {str(one).split("--")[-1] for one in code.values()} & _PHI3_CODE):
        raise ConfigError(f"{where}: auto_map names remote code, which is never run. Use a model that needs none.")
    if not isinstance(kind, str) or kind not in FAMILIES:
        known = ", ".join(name for name in FAMILIES if name != OWN)
        raise ConfigError(f"{where}: model_type {kind!r} is not implemented. The families are {known}.")
    # As transformers does.
    family = FAMILIES[kind := "ministral" if kind == "mistral" and rest.get("layer_types") else kind]
    if classes and classes not in ([family.architecture], [family.architecture.replace("Ministral", "Mistral")]):
        raise ConfigError(f"{where}: the architecture {classes} is not implemented. Use a {family.architecture}.")
    return kind, family


def _settings(rest: dict[str, Any], kind: str, family: Family) -> dict[str, Any]:
    """Takes the keys that it reads out of `rest`."""
    settings = {key: rest.pop(family.keys.get(key, key), absent) for key, absent in family.options.items()}
    if wrong := [key for key in SHAPE[:7] if type(settings.get(key) or 0) is not int]:
        raise ValueError(f"{family.keys.get(wrong[0], wrong[0])} = {settings[wrong[0]]!r} is not a whole number")
    # Gemma's files have a second, unused, name for the activation.
    for key in (*family.only, "hidden_act"):
        rest.pop(key, None)
    settings["hidden_act"] = _ACTIVATIONS.get(settings["hidden_act"], settings["hidden_act"])
    settings["intermediate_size"] = settings["intermediate_size"] or 4 * settings["hidden_size"]
    settings.setdefault("head_dim", None)
    settings["head_dim"] = settings["head_dim"] or settings["hidden_size"] // settings["num_attention_heads"]
    if "rope_theta" in settings:
        _read_rope(rest, settings, kind)
    if family.windows != "all":
        _read_windows(rest, settings, family)
    return settings | dict(family.design)


def _read_windows(rest: dict[str, Any], settings: dict[str, Any], family: Family) -> None:
    layers, listed = range(settings["num_hidden_layers"]), rest.pop("layer_types", None)
    slides = [True for _ in layers]
    if family.windows == "late":
        first = rest.pop("max_window_layers", 28)
        slides = [layer >= first for layer in layers]
        if not rest.pop("use_sliding_window", False):
            settings["sliding_window"] = None
    elif isinstance(family.windows, int):
        period = rest.pop("sliding_window_pattern", None) or family.windows
        slides = [(layer + 1) % period > 0 for layer in layers]
    kinds = listed or [_SLIDING if one and settings["sliding_window"] else _FULL for one in slides]
    if len(kinds) != len(layers):
        raise ValueError(f"layer_types has {len(kinds)} entries for {len(layers)} layers")
    period = next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size])
    if kinds[:period] == [_FULL]:
        settings["sliding_window"] = None
    else:
        settings["layer_types"] = kinds[:period]


def _read_rope(rest: dict[str, Any], settings: dict[str, Any], kind: str) -> None:
    rope = dict(rest.pop("rope_parameters", None) or {})
    if "rope_local_base_freq" in settings and {_SLIDING, _FULL} & rope.keys():
        local = dict(rope.get(_SLIDING) or {})
        settings["rope_local_base_freq"] = local.pop("rope_theta", settings["rope_local_base_freq"])
        if local not in ({}, {"rope_type": "default"}):
            raise ValueError(f"rope_parameters.{_SLIDING} {local} is not implemented")
        rope = dict(rope.get(_FULL) or {})
    rope = {key: value for key, value in (rope | (settings["rope_scaling"] or {})).items() if value is not None}
    settings["rope_theta"] = rope.pop("rope_theta", settings["rope_theta"])
    share = rope.pop("partial_rotary_factor", rest.pop("partial_rotary_factor", None))
    if "partial_rotary_factor" in settings:
        settings["partial_rotary_factor"] = share or settings["partial_rotary_factor"]
    elif share not in (None, 1):
        raise ValueError(f"partial_rotary_factor {share} is not implemented for {kind}")
    longest = settings["max_position_embeddings"]
    inner = rope.pop("original_max_position_embeddings", longest)
    original = rest.pop("original_max_position_embeddings", 4096 if kind == "phi3" else inner)
    rule = rope.pop("rope_type", rope.pop("type", "default"))
    rule = "longrope" if kind == "phi3" and rule in ("su", "yarn") else rule
    if rule not in ("default", *_ROPE_KEYS):
        raise ValueError(f"the RoPE type {rule!r} is not implemented; {', '.join(_ROPE_KEYS)} are")
    if rule in ("yarn", "longrope"):
        rope.setdefault("factor", longest / original)
    if rule == "yarn":
        growth, scales = (
            math.log(max(rope["factor"], 1)) / 10,
            [rope.pop(key, 0) for key in ("mscale", "mscale_all_dim")],
        )
        if all(scales):
            rope.setdefault("attention_factor", (1 + growth * scales[0]) / (1 + growth * scales[1]))
        rope.pop("finetuned", None)
    if unknown := rope.keys() - set(_ROPE_KEYS.get(rule, ())):
        raise ValueError(f"the RoPE option {min(unknown)} is not implemented for the type {rule}")
    if rule != "default" and "factor" not in rope:
        raise ValueError(f"the RoPE type {rule} needs a factor")
    rope |= {"original_max_position_embeddings": original} if rule != "linear" else {}
    settings["rope_scaling"] = None if rule == "default" else {"rope_type": rule, **rope}


def meaning(shape: Transformer) -> dict[str, Any]:
    """The shape's settings, written so that two which compute the same are equal."""
    shape = derive(shape)
    found = {key: getattr(shape, key) for key in SHAPE}
    found |= {
        "layer_types": [_SLIDING if window else _FULL for window in shape.windows],
        "sliding_window": shape.sliding_window if any(shape.windows) else None,
        "query_pre_attn_scalar": shape.query_pre_attn_scalar or shape.head_dim,
        "rope_local_base_freq": shape.rope_local_base_freq if any(shape.windows) else None,
        "rope_scaling": _scaling(shape.rope_scaling),
    }
    if not shape.rope_scaling and found["rope_local_base_freq"] == shape.rope_theta:
        found["rope_local_base_freq"] = None
    return found


def _scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    values = {key: getattr(scaling, key) for key in _ROPE_KEYS[scaling.rope_type]}
    values |= {"attention_factor": scaling.magnitude} if "attention_factor" in values else {}
    return {
        "rope_type": scaling.rope_type,
        **{key: list(x) if isinstance(x, tuple) else x for key, x in values.items()},
    }


def write_config(shape: Transformer) -> tuple[str, dict[str, Any]]:
    """The first family whose config.json reads back as this shape, with that. Both transformers 4 and 5 read it."""
    for kind in dict.fromkeys([shape.family or "llama", *FAMILIES]):
        config = _config(shape, kind)
        try:
            fits = meaning(read_config(config, kind)) == meaning(shape)
        except ConfigError:
            continue
        # These classes refuse heads that do not share out the width, even with a head_dim.
        is_strict = kind in ("llama", "gemma2", "gemma3_text", "gpt2")
        if fits and not (is_strict and shape.hidden_size % shape.num_attention_heads):
            return kind, config
    raise AssertionError("easylaunch's own family holds every shape")


def _config(shape: Transformer, kind: str) -> dict[str, Any]:
    family, values = FAMILIES[kind], meaning(shape)
    config: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    if kind == OWN:
        return config | values
    values["rope_local_base_freq"] = values["rope_local_base_freq"] or shape.rope_theta
    if (scalar := values["query_pre_attn_scalar"]) == int(scalar):
        values["query_pre_attn_scalar"] = int(scalar)
    config |= {family.keys.get(key, key): values[key] for key in family.options}
    if family.windows != "all":
        config["layer_types"] = values["layer_types"]
    if family.windows == "late":
        config |= {"use_sliding_window": any(shape.windows), "max_window_layers": shape.windows.count(None)}
    elif family.windows != "all":  # These classes build a sliding mask even if no layer uses it.
        config["sliding_window"] = config["sliding_window"] or shape.max_position_embeddings
    if kind == "phi3" and (scaling := config["rope_scaling"]):
        original = config["original_max_position_embeddings"] = scaling.get("original_max_position_embeddings", 4096)
        # transformers 4 takes just three keys here, and works out the rest.
        short = {"type": scaling["rope_type"], **{key: scaling.get(key) for key in ("short_factor", "long_factor")}}
        assert shape.rope_scaling is not None and shape.max_position_embeddings is not None
        implied = replace(shape.rope_scaling, factor=shape.max_position_embeddings / original, attention_factor=None)
        config["rope_scaling"] = short if _scaling(implied) == scaling else scaling
    # Dropout is a setting of a run. Absent, GPT-2's would be 0.1.
    return config | (dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if kind == "gpt2" else {})


def shape_of(table: dict[str, Any], where: str) -> Transformer:
    """From the model's table in a run's config.toml."""
    settings = {key: value for key, value in table.items() if key in (*SHAPE, "family")}
    return merge(Transformer, [from_object(settings, lambda key: Source(where))]).config


def contradictions(mine: Transformer, theirs: Transformer) -> list[str]:
    """The shape keys that were set in `mine` and that change what `theirs` computes."""
    keys = [key for key in given(mine) if key in SHAPE]
    return [key for key in keys if meaning(replace(theirs, **{key: getattr(mine, key)}))[key] != meaning(theirs)[key]]
