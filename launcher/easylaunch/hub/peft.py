"""LoRA adapters in PEFT's format. Their layers have the family's names, so some are fused."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from easylaunch.errors import ConfigError, UsageError
from easylaunch.hub.checkpoint import rows_of
from easylaunch.hub.experts import fused_name
from easylaunch.hub.multimodal import module_name
from easylaunch.hub.names import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, Names
from easylaunch.hub.quantizing import whole_name
from easylaunch.hub.tensors import Tensor, Tensors
from easylaunch.models.settings import Lora
from easylaunch.models.settings.score_head import SCORE

_ROOT = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"
_EXPERTS_A = re.compile(r"(.*\.experts)(\.base_layer)?\.lora_A\.weight")


def merged(base: Tensors, adapter: Tensors, config: dict[str, Any], names: Names, where: str) -> Tensors:
    """Merges a PEFT adapter into `base`. Both `base` and the result use the family's weight names.

    `names` describes the result, whose head may be untied even if the base's is tied.
    """
    adapter = {name.removeprefix(_ROOT): tensor for name, tensor in adapter.items()}
    adapter = {module_name(name, names.family): adapter[name] for name in _in_text_model(adapter, names, where)}
    for key in ("alpha_pattern", "trainable_token_indices"):
        if isinstance(config.get(key), dict):
            config = config | {key: {module_name(one, names.family): value for one, value in config[key].items()}}
    weights = base | _merged_experts(base, adapter, config, names, where)
    adapter = {name.replace(".base_layer.", "."): tensor for name, tensor in adapter.items()}
    embedding, head = names.theirs(EMBEDDING), names.theirs(HEAD)

    def layers(ending: str) -> list[str]:
        found = [name.removesuffix(f".{ending}") for name in adapter if name.endswith(f".{ending}")]
        if unknown := [layer for layer in found if f"{layer}.weight" not in {*weights, head}]:
            raise ConfigError(f"{where}: its base model has no layer {unknown[0]}. Check base_model_name_or_path.")
        return found

    stored = {name: name.replace(".token_adapter.", ".") for name in adapter if not name.endswith(_ROWS)}
    whole = {plain: adapter.pop(name) for name, plain in stored.items() if plain in {*weights, *names.parts, head}}
    weights.setdefault(head, weights[embedding])
    weights |= whole
    for layer in layers(_ROWS):
        name = f"{layer}.weight"
        ids = config.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            ids = _for_layer(ids, layer, [])
        tied = [head] if name == embedding and head not in base and head not in whole else []
        rows = adapter.pop(f"{layer}.{_ROWS}").whole()
        weights |= {one: weights[one].with_rows(ids, rows) for one in (name, *tied) if ids}
    for down, up in (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")):
        for layer in (layer for layer in layers(down) if f"{layer}.{up}" in adapter):
            a, b = (adapter.pop(f"{layer}.{factor}").whole().astype(np.float32) for factor in (down, up))
            b = b * _scale(config, layer, len(a))
            name = f"{layer}.weight"
            if "embedding" in down or (name != head and names.is_transposed(names.parts[name][0])):
                a, b = b.T, a.T
            if (len(b), a.shape[1]) != weights[name].shape:
                raise ConfigError(f"{where}: {layer} does not fit its base model. Check base_model_name_or_path.")
            weights[name] = weights[name].plus_product(b, a)
    if adapter:
        raise ConfigError(f"{where}: {min(adapter)} is unexpected in a LoRA adapter. Merge it with PEFT instead.")
    return {name: weights[name] for name in names.parts}


def _in_text_model(adapter: Tensors, names: Names, where: str) -> list[str]:
    """Leaves out a tower's adapters. Training on text alone leaves their B at zero, so they change nothing."""
    pattern = names.family.untrained
    others = {name for name in adapter if pattern and re.match(pattern, name)}
    for name in sorted(others):
        if ".lora_A." not in name and (".lora_B." not in name or adapter[name].whole().any()):
            raise ConfigError(f"{where}: {name} is outside the text model. Merge the adapter with PEFT instead.")
    return [name for name in adapter if name not in others]


def _scale(config: dict[str, Any], layer: str, rank: int) -> np.float32:
    alpha = _for_layer(config.get("alpha_pattern") or {}, layer, config.get("lora_alpha", 8))
    return np.float32(alpha / rank ** (0.5 if config.get("use_rslora") else 1))


def _merged_experts(base: Tensors, adapter: Tensors, config: dict[str, Any], names: Names, where: str) -> Tensors:
    """The experts' stacks with their adapters merged in. Those are removed from `adapter`.

    PEFT wraps the experts' module once for each stack that it adapts, so only the shapes say which is which. A is
    [experts × rank, inputs], and B is [outputs, rank × experts].
    """
    found = {}
    is_transposed = names.family.experts == "interleaved"
    for match in filter(None, map(_EXPERTS_A.fullmatch, list(adapter))):
        up = match[0].replace("lora_A", "lora_B")
        if up not in adapter:
            continue
        a, b = (adapter.pop(factor).whole().astype(np.float32) for factor in (match[0], up))
        shape = (a.shape[1], len(b)) if is_transposed else (len(b), a.shape[1])
        stacks = (f"{match[1]}.{stack}" for stack in ("gate_up_proj", "down_proj"))
        name = next((name for name in stacks if name in base and base[name].shape[1:] == shape), None)
        if name is None or len(a) % base[name].shape[0]:
            raise ConfigError(f"{where}: {match[0]} does not fit its base model. Check base_model_name_or_path.")
        count = base[name].shape[0]
        a, b = a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).transpose(2, 0, 1)
        b = b * _scale(config, name, a.shape[1])
        found[name] = base[name].plus_product(a.mT, b.mT) if is_transposed else base[name].plus_product(b, a)
    return found


def _expert_adapters(
    trained: Tensors, result: Tensors, lora: Lora, names: Names, whole: Collection[str]
) -> tuple[Tensors, dict[str, int]]:
    """The adapters of the experts' stacks in PEFT's layout, and the rank of each stack."""
    tensors: Tensors = {}
    ranks = {}
    stacks = [name for name, parts in names.parts.items() if fused_name(parts[0]) and not name.endswith("_bias")]
    for name in sorted(stacks):  # PEFT's outer wrapper is for down_proj, which sorts first.
        module, parts = name.rpartition(".")[0], names.parts[name]
        if module in whole or not (factors := _fused_factors(trained, parts, lora, result)):
            continue
        a, b = factors
        if names.family.experts == "interleaved":
            b = np.stack(np.split(b, len(parts), 1), 2).reshape(b.shape)
        wrapper = f"{module}.base_layer" if f"{module}.lora_A.weight" in tensors else module
        tensors[f"{wrapper}.lora_A.weight"] = Tensor.of(a.reshape(-1, a.shape[2]))
        tensors[f"{wrapper}.lora_B.weight"] = Tensor.of(b.transpose(1, 2, 0).reshape(b.shape[1], -1))
        ranks[name] = a.shape[1]
    return tensors, ranks


def _for_layer(by_pattern: dict[str, Any], layer: str, default: Any) -> Any:
    return next(
        (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)), default
    )


def _layers(names: Names) -> dict[str, list[str]]:
    """Our weights in each of the family's layers. A tied head counts as a layer too."""
    layers = {name.removesuffix(".weight"): parts for name, parts in names.parts.items() if name.endswith(".weight")}
    layers.setdefault(names.theirs(HEAD).removesuffix(".weight"), [HEAD])
    return layers


def _whole_layers(trained: Collection[str], names: Names, has_token_rows: bool, grown: bool) -> set[str]:
    """The layers that PEFT must store in full, given the names of the weights in the checkpoint."""
    embedding, head = (names.theirs(one).removesuffix(".weight") for one in (EMBEDDING, HEAD))
    stored = set(map(whole_name, trained))  # A fork may have quantized a weight that its parent trained.
    whole = {name.rpartition(".")[0] for name, parts in names.parts.items() if stored.intersection(parts)}
    # PEFT stores token rows or LoRA factors for a layer, never both. Saving one tied weight in full unties them.
    has_both = has_token_rows and "lm_head.lora_A" in trained
    if grown or has_both or (HEAD not in names.shapes and embedding in whole):
        whole |= {embedding, head}
    if SCORE in names.shapes:
        whole.discard(head)
    if grown and PER_LAYER_EMBEDDING in names.shapes:
        whole.add(names.theirs(PER_LAYER_EMBEDDING).removesuffix(".weight"))
    # PEFT stores a module with all that is inside it, as a delta net's projections are beside its decay rates.
    modules = {name.rpartition(".")[0] for name in names.parts}
    return whole | {module for module in modules if _is_inside(module, whole)}


def _is_inside(module: str, others: Collection[str]) -> bool:
    return module.startswith(tuple(f"{other}." for other in others))


def base_weights_in_adapter(trained: Collection[str], names: Names, has_token_rows: bool, grown: bool) -> set[str]:
    """The base model's weights that the PEFT adapter holds in full, since they are part of a layer that it stores."""
    whole = _whole_layers(trained, names, has_token_rows, grown)
    others = (part for layer, parts in _layers(names).items() if layer not in whole for part in parts)
    if not any(part.removesuffix("weight") + "lora_A" in trained for part in others):  # `adapter` refuses it.
        return set()
    parts = {part for name, parts in names.parts.items() if name.rpartition(".")[0] in whole for part in parts}
    if HEAD not in names.shapes and names.theirs(HEAD).removesuffix(".weight") in whole:
        parts.add(EMBEDDING)
    return parts - set(map(whole_name, trained))


def adapter(
    trained: Tensors, result: Tensors, lora: Lora, token_ids: Sequence[int], names: Names, grown: bool
) -> tuple[Tensors, dict[str, Any]]:
    """Returns a PEFT adapter's tensors and config.

    `trained` is the checkpoint and `result` the merged model, both under our weight names.
    """
    layers = _layers(names)
    whole = _whole_layers(trained, names, bool(token_ids), grown)
    embedding, head = (names.theirs(one).removesuffix(".weight") for one in (EMBEDDING, HEAD))
    fused = names.to_theirs(result) | {f"{head}.weight": result.get(HEAD, result[EMBEDDING])}
    tensors = {name: tensor for name, tensor in fused.items() if name.rpartition(".")[0] in whole}
    ranks = {}
    for layer, parts in layers.items():
        if layer not in whole and (factors := _fused_factors(trained, parts, lora, result)):
            tensors |= {
                f"{layer}.lora_A.weight": Tensor.of(factors[0]),
                f"{layer}.lora_B.weight": Tensor.of(factors[1]),
            }
            ranks[layer] = len(factors[0])
    expert_tensors, expert_ranks = _expert_adapters(trained, result, lora, names, whole)
    tensors |= expert_tensors
    if not ranks and not expert_ranks:
        raise UsageError("Every adapted layer also trained whole, which PEFT cannot hold. Leave out --adapter.")
    if unadaptable := sorted({layer.split(".")[-1] for layer in ranks} & {*names.family.unadaptable}):
        advice = "Leave out --adapter, or train with lora.targets that leave those out."
        raise UsageError(f"PEFT cannot adapt {' or '.join(unadaptable)} in a {names.family.architecture}. {advice}")
    matrices = [embedding, head] if HEAD in names.shapes else [embedding]
    with_rows = [layer for layer in matrices if token_ids and layer not in whole]
    for layer in with_rows:
        tensors[f"{layer}.{_ROWS}"] = Tensor.of(rows_of(fused[f"{layer}.weight"], token_ids))
    short = {layer: layer.split(".")[-1] for layer in layers}
    short_ranks = {short[layer]: rank for layer, rank in ranks.items()}
    # If all layers with the same short name have the same rank, list them by short name. With experts or towers, PEFT
    # would take a short name for theirs too.
    is_alone = not names.has_experts and not names.family.text_families
    if is_alone and all(ranks.get(layer) == short_ranks.get(short[layer]) for layer in layers):
        ranks = short_ranks
    wider = {layer: rank for layer, rank in (ranks | expert_ranks).items() if rank != lora.rank}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if SCORE in names.shapes else "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": _int_if_whole(lora.scale * lora.rank),
        "lora_dropout": 0.0 if expert_ranks else lora.dropout,  # PEFT refuses any with experts.
        "target_modules": sorted(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {layer: _int_if_whole(lora.scale * rank) for layer, rank in wider.items()},
        "fan_in_fan_out": names.family.transposed,
        "modules_to_save": sorted(module for module in whole if not _is_inside(module, whole)) or None,
    }
    if expert_ranks:
        config["target_parameters"] = sorted(expert_ranks)
    if with_rows:
        config["trainable_token_indices"] = {short[one] if is_alone else one: list(token_ids) for one in with_rows}
    return {_ROOT + name: tensor for name, tensor in tensors.items()}, config


def _int_if_whole(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-9 else value


def _fused_factors(
    trained: Tensors, parts: list[str], lora: Lora, result: Tensors
) -> tuple[np.ndarray, np.ndarray] | None:
    """Combines the adapters on a fused layer's parts into one (A, B) of their summed rank, with B block-diagonal."""
    layers = [part.removesuffix("weight") for part in parts]
    adapted = [layer for layer in layers if f"{layer}lora_A" in trained]
    # An adapter that is frozen still counts if a run before this one trained it.
    adapted = [layer for layer in adapted if lora.adapts(f"{layer}weight") or trained[f"{layer}lora_B"].whole().any()]
    if not adapted:
        return None

    def block(layer: str, owner: str) -> np.ndarray:
        if layer == owner:
            return trained[f"{layer}lora_B"].whole()
        return np.zeros((*result[f"{layer}weight"].shape[:-1], lora.rank), np.float32)

    down = np.concatenate([trained[f"{layer}lora_A"].whole() for layer in adapted], -2)
    return down, np.block([[block(layer, owner) for owner in adapted] for layer in layers])
