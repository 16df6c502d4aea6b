"""A user's own model families. A registration is plain data, so a run stores it and needs no code to export."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from easylaunch.errors import ConfigError
from easylaunch.models.families import FAMILIES, families_of
from easylaunch.models.family import DECODER_KEYS, OWN


def register_family(
    model_type: str,
    architecture: str,
    *,
    like: str = "llama",
    defaults: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    key_names: Mapping[str, str] | None = None,
    ignored_keys: Iterable[str] = (),
    module_names: Mapping[str, str] | None = None,
    renames: Mapping[str, str] | None = None,
    untrained: str | None = None,
) -> None:
    """Lets model.pretrained load the `model_type` of a config.json, as its differences from the family `like`.

    `defaults` has the settings that its config.json holds, with their values when it leaves them out, and `fixed` those
    that it never states. `key_names` says what config.json calls a setting, and `ignored_keys` lists keys that do not
    change the model. `module_names` maps parts of our weights' names to the family's, and `renames` does the same with
    regular expressions. Weights that start with the pattern `untrained` are not loaded, and are exported unchanged.
    """
    subject = f"register_family({model_type!r})"
    arguments = {
        "model_type": model_type, "architecture": architecture, "like": like, "defaults": dict(defaults or {}),
        "fixed": dict(fixed or {}), "key_names": dict(key_names or {}), "module_names": dict(module_names or {}),
        "ignored_keys": [ignored_keys] if isinstance(ignored_keys, str) else list(ignored_keys),
        "renames": dict(renames or {}), "untrained": untrained,
    }  # fmt: skip
    try:
        given = json.loads(json.dumps(arguments))
        for pattern in [*given["renames"], untrained or ""]:
            re.compile(pattern)
    except (TypeError, re.error) as error:
        raise ConfigError(f"{subject}: {error}. Give what JSON can hold, and regular expressions.") from None
    if model_type in FAMILIES and not FAMILIES[model_type].registration:
        raise ConfigError(f"{subject}: that family is built in. Remove the call.")
    built_in = [name for name in families_of("transformer") if name != OWN and not FAMILIES[name].registration]
    decoders = [name for name in built_in if not FAMILIES[name].text_families]
    if like not in decoders:
        raise ConfigError(f"{subject}: like={like!r} is no family of text models. Use one of {', '.join(decoders)}.")
    for key in [*given["defaults"], *given["fixed"], *given["key_names"]]:
        if key not in DECODER_KEYS:
            nearest = difflib.get_close_matches(key, DECODER_KEYS, 1, 0)[0]
            raise ConfigError(f"{subject}: {key} is no setting of the architecture. Did you mean {nearest}?")
    base = FAMILIES[like]
    read = {**base.config_defaults, **given["defaults"]}
    if unread := given["key_names"].keys() - read.keys():
        raise ConfigError(f"{subject}: {like} does not read {min(unread)} from config.json. Add it to defaults too.")
    FAMILIES[model_type] = replace(
        base,
        architecture=architecture,
        like=base.like or like,
        config_defaults=read,
        fixed_settings={key: x for key, x in base.fixed_settings.items() if key not in given["defaults"]}
        | given["fixed"],
        config_key_names={**base.config_key_names, **given["key_names"]},
        ignored_keys=(*base.ignored_keys, *given["ignored_keys"]),
        module_names={**base.module_names, **given["module_names"]},
        renames={**base.renames, **given["renames"]},
        untrained=untrained or base.untrained,
        registration=given,
    )


def registration_of(model: Any) -> dict[str, Any] | None:
    """What a run must store, if the model's settings name a registered family."""
    family = FAMILIES.get(getattr(model, "family", None) or "")
    return dict(family.registration) if family and family.registration else None


def restore_family(registration: dict[str, Any] | None) -> None:
    """Registers what a run has stored, unless the family is known by now."""
    if not registration:
        return
    if (known := FAMILIES.get(registration["model_type"])) is None:
        register_family(**registration)
    elif known.registration and (keys := [key for key in registration if known.registration[key] != registration[key]]):
        fault = f"The run's family {registration['model_type']} is now registered with other {keys[0]}"
        raise ConfigError(f"{fault}. Leave out that registration: the run has its own.")
