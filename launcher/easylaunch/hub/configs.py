"""Converts between a config.json and a model's settings."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from easylaunch.config.fields import fields_of, given
from easylaunch.config.layers import Origin, from_object
from easylaunch.config.merge import merge
from easylaunch.config.tree import derive
from easylaunch.errors import ConfigError
from easylaunch.hub import classifiers, multimodal, vision_configs
from easylaunch.hub.decoder_configs import canonical_decoder, decoder_config, read_decoder
from easylaunch.models.families import FAMILIES, families_of
from easylaunch.models.family import OWN, Family
from easylaunch.models.settings import KINDS, Network, Transformer, VisionLanguage

_DROPOUT = re.compile(r".*(dropout|pdrop)")
_HARMLESS = re.compile(
    r"_.*|.*_token_id|summary_.*|unsloth_.*|.*_version|(torch_)?dtype|use_cache|cache_implementation|initializer_range"
    r"|pretraining_tp|is_llama_config|transformers\.js_config|task_specific_params|n_ctx|reorder_and_upcast_attn"
    r"|id2label|label2id|return_dict|gradient_checkpointing|tokenizer_class|max_length|do_sample|temperature"
    r"|output_(attentions|hidden_states|router_logits|scores|logits|past)"
    r"|top_[kp]|use_flash_attn|attn_implementation|sliding_window_size|predict_special_tokens"
    r"|max_sequence_length|(length|repetition)_penalty|num_(beams|beam_groups|return_sequences)|typical_p"
)
_BUILT_IN_CODE = {
    "phi3": {"configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM", "Xenova/gpt-4o"},
    "deepseek_v3": {"configuration_deepseek.DeepseekV3Config", "modeling_deepseek.DeepseekV3ForCausalLM"},
}
"""Remote code that these families' configs still name in `auto_map`, although transformers has them built in."""


def read_config(
    config: dict[str, Any],
    where: str,
    ignored: Collection[str] = (),
    preparation: Callable[[], Any] = dict,
    has_head: Callable[[], bool | None] = lambda: None,
) -> Network:
    """Converts a config.json to model settings. Every key is honoured, known not to change the model, or refused.

    `preparation` returns the preprocessor config, and is called only for a vision-language model. `has_head` says
    whether the weights include an output matrix, if that is known, and is called only if the config contradicts itself.
    """
    try:
        config, head = classifiers.split_config(config)
        family, settings = _read(config, where, ignored)
        settings |= head
        if family.text_families:
            settings["tie_word_embeddings"] = multimodal.is_tied(config, settings["tie_word_embeddings"], has_head)
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"{where}: {error}. Mend the file, or use another model.") from None
    if family.kind == "vision_language":
        beside = where.replace("config.json", "preprocessor_config.json")
        settings |= vision_configs.read_preprocessor_config(preparation(), settings["image_size"], beside)
    return _checked(KINDS[family.kind], settings, where)


def _checked(cls: type[Network], settings: dict[str, Any], where: str) -> Network:
    own = {key: value for key, value in settings.items() if key in fields_of(cls)}
    return merge(cls, [from_object(own, lambda key: Origin(where))]).config


def _read(config: dict[str, Any], where: str, ignored: Collection[str]) -> tuple[Family, dict[str, Any]]:
    rest = {key: value for key, value in config.items() if key not in ignored}
    name, family = _family(rest, where)
    rest.pop("quantization_config", None)
    if name == OWN:
        rest.pop("parts", None)
    if family.text_families:
        text_type, text = multimodal.text_config(rest, name, family)
        text = {key: value for key, value in text.items() if key not in ignored}
        place = f"{where}, text_config" if "text_config" in rest else where
        return family, _settings(text, place, ignored, text_type, family.text_families[text_type]) | {"family": name}
    return family, _settings(rest, where, ignored, name, family) | {"family": name}


def _settings(
    config: dict[str, Any], where: str, ignored: Collection[str], name: str, family: Family
) -> dict[str, Any]:
    rest = dict(config)
    if family.kind == "transformer":
        settings = read_decoder(rest, name, family)
    else:
        settings = {
            key: rest.pop(family.config_key_names.get(key, key), default)
            for key, default in family.config_defaults.items()
        }
    if name == "mamba":
        expand = rest.pop("expand", 2)
        rank = settings["time_step_rank"]
        settings["intermediate_size"] = settings["intermediate_size"] or int(expand * settings["hidden_size"])
        settings["time_step_rank"] = None if rank == "auto" else rank
    if family.kind == "vision_language":
        text = {"model_type": "llama", **rest.pop("text_config")}
        vision = dict(rest.pop("vision_config"))
        inner, decoder = _read(text, f"{where}, text_config", [*ignored, *vision_configs.DECODER_HARMLESS])
        if inner.kind != "transformer" or not _is_plain(inner):
            raise ValueError(f"a {inner.architecture} is not implemented as its text_config")
        settings = decoder | vision_configs.read_encoder(vision) | settings
        _refuse(vision, [*ignored, *vision_configs.ENCODER_HARMLESS], f"{where}, vision_config", name)
    usual = [key for key, value in family.required_values.items() if config.get(key) in (None, value)]
    _refuse(rest, [*ignored, *family.ignored_keys, *usual], where, name)
    if unusual := sorted(family.required_values.keys() - {*usual, *ignored}):
        raise ConfigError(*(_unknown(where, key, config[key], name) for key in unusual))
    return settings


def _is_plain(family: Family) -> bool:
    """Whether the family's weights have our names, as the decoder of a vision-language model needs."""
    return not (family.module_names or family.experts or family.has_untrained_parts)


def _refuse(rest: dict[str, Any], harmless: Collection[str], where: str, name: str) -> None:
    """Raises for unread config keys that might change the model. A key with a false or empty value is allowed."""
    left = [key for key, value in rest.items() if value and key not in harmless]
    if unknown := [key for key in left if not _HARMLESS.fullmatch(key) and not _DROPOUT.match(key)]:
        raise ConfigError(*(_unknown(where, key, rest[key], name) for key in unknown))


def _unknown(where: str, key: str, value: Any, name: str) -> str:
    advice = "If it does not change the model, name it in model.ignore_options."
    return f"{where}: {key} = {repr(value)[:60]} is not implemented for {name}. {advice}"


def dropout_rates(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in config.items() if value and _DROPOUT.match(key) and not _HARMLESS.fullmatch(key)
    }


def _family(rest: dict[str, Any], where: str) -> tuple[str, Family]:
    model_type, classes, code = (rest.pop(key, None) for key in ("model_type", "architectures", "auto_map"))
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(f"{where}: {_unknown_family(model_type, classes)}")
    is_built_in = {str(one).split("--")[-1] for one in (code or {}).values()} & _BUILT_IN_CODE.get(model_type, set())
    if code and not is_built_in and not FAMILIES[model_type].registration:  # That says what the code does.
        raise ConfigError(f"{where}: auto_map names remote code, which is never run. Use a model that needs none.")
    if model_type == "mistral" and rest.get("layer_types"):  # As transformers does.
        model_type = "ministral"
    family = FAMILIES[model_type]
    if classes and classes not in ([family.architecture], [family.architecture.replace("Ministral", "Mistral")]):
        raise ConfigError(f"{where}: the architecture {classes} is not implemented. Use a {family.architecture}.")
    return model_type, family


def _unknown_family(model_type: Any, classes: Any) -> str:
    known = ", ".join(name for name in FAMILIES if not name.startswith(OWN) and not name.endswith("_text"))
    architecture = classes[0] if isinstance(classes, list) and classes else "ItsClassForCausalLM"
    return (
        f"model_type {model_type!r} is not implemented. The families are {known}. If it is a decoder like one of them, "
        f"give as --config a recipe that sets `config = {{}}` and calls easylaunch.register_family({model_type!r}, "
        f"{architecture!r}, like='llama'). docs/extending.md says how to describe its differences."
    )


def canonical_architecture(model_config: Network) -> dict[str, Any]:
    """The architecture settings in canonical form, so that two models which compute the same compare equal."""
    model_config = derive(model_config)
    found = {key: getattr(model_config, key) for key in model_config.architecture_keys}
    if isinstance(model_config, Transformer):
        found |= canonical_decoder(model_config)
    return found


def family_of(model_config: Network) -> str:
    return getattr(model_config, "family", None) or families_of(model_config.kind)[0]


def write_config(model_config: Network, has_parts: bool = False) -> tuple[str, dict[str, Any]]:
    """Returns the family that fits the model, and a config.json that both transformers 4 and 5 can read.

    For the text model of a multimodal family, that is a family of text alone.
    """
    if isinstance(model_config, Transformer) and has_parts:
        return _first_that_fits(model_config, [OWN])
    if isinstance(model_config, Transformer) and not isinstance(model_config, VisionLanguage):
        built_in = [name for name in families_of("transformer") if not FAMILIES[name].registration]
        return _first_that_fits(model_config, [family_of(model_config), *built_in])
    name = family_of(model_config)
    values = canonical_architecture(model_config)
    config = _named(name) | {
        FAMILIES[name].config_key_names.get(key, key): values[key] for key in FAMILIES[name].config_defaults
    }
    if isinstance(model_config, VisionLanguage):
        plain = [one for one in families_of("transformer") if _is_plain(FAMILIES[one])]
        text = _first_that_fits(model_config, plain)[1] | {"pad_token_id": None}
        config |= {"text_config": text, "vision_config": vision_configs.encoder_config(model_config)}
    if name == "mamba":
        config["expand"] = max(values["intermediate_size"] // model_config.hidden_size, 1)
    if name == "rwkv":
        # Otherwise transformers halves RWKV's residual stream every few layers, which its norms do not quite undo.
        config["rescale_every"] = 0
    return name, config


def weights_family(model_config: Network) -> str:
    """The family that names the weights of a pretrained model, or of a run that started from one."""
    name = family_of(model_config)
    return name if FAMILIES[name].has_untrained_parts else write_config(model_config)[0]


def _named(name: str) -> dict[str, Any]:
    return {"model_type": name, "architectures": [FAMILIES[name].architecture]}


def _first_that_fits(model_config: Transformer, names: list[str]) -> tuple[str, dict[str, Any]]:
    """The first family whose config.json reads back as this decoder."""
    model_config = derive(model_config)
    for name in names:
        family = FAMILIES[name]
        if family.text_families or ("num_experts" in family.config_defaults and not model_config.num_experts):
            continue
        config = _named(name) | decoder_config(model_config, name)
        # These transformers classes need the head count to divide hidden_size, even if head_dim is set.
        needs_even_heads = name in ("llama", "gemma2", "gemma3_text", "gpt2")
        if needs_even_heads and model_config.hidden_size % model_config.num_attention_heads:
            continue
        # transformers' Phi-3 takes no other scaling, and its hybrids need a layer of attention.
        scaling = model_config.rope_scaling
        if name == "phi3" and scaling and scaling.rope_type != "longrope":
            continue
        if name != OWN and len(model_config.linear_layers) == model_config.num_hidden_layers:
            continue
        with contextlib.suppress(ConfigError):
            if canonical_architecture(read_config(config, name)) == canonical_decoder(model_config):
                return name, config
    raise AssertionError("easylaunch's own family holds every shape")


def model_config_of(table: dict[str, Any], where: str) -> Network:
    """Reads the architecture settings from the model table of a run's config.toml."""
    cls = KINDS[table["type"]]
    keys = (*cls.architecture_keys, *cls.inherited_keys)
    return _checked(cls, {key: value for key, value in table.items() if key in keys}, where)


def contradictions(mine: Network, theirs: Network) -> list[str]:
    """The architecture keys that were set in `mine` and that would change what `theirs` computes."""
    keys = [key for key in given(mine) if key in theirs.architecture_keys]
    as_it_is = canonical_architecture(theirs)
    return [key for key in keys if canonical_architecture(replace(theirs, **{key: getattr(mine, key)})) != as_it_is]
