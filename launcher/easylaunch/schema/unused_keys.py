"""Keys that are set and have no effect. That is no error, since a lower layer may have set them for other runs."""

import os
from collections.abc import Collection, Iterator
from typing import Any

from easylaunch.config.merge import Resolved
from easylaunch.config.tree import dotted, settings
from easylaunch.data.files.formats import ID_ENDINGS, ending_of
from easylaunch.data.files.locations import is_hub_dataset
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import Files
from easylaunch.models.family import DELTA_NET_KEYS, EXPERT_KEYS, GLOBAL_KEYS, LATENT_KEYS
from easylaunch.models.settings import Network, Transformer
from easylaunch.models.settings.transformer import PARTS
from easylaunch.objectives.settings import DPO, GRPO, KTO, Distill
from easylaunch.optim.optimizers import SGD, Adafactor
from easylaunch.optim.schedulers import Constant
from easylaunch.schema.config import Config


def _of_files(data: Files, at: str) -> Iterator[tuple[bool, str, str]]:
    paths: list[Any] = [
        one for path in (data.path, data.eval_path) for one in (path if isinstance(path, tuple) else [path])
    ]
    on_hub = any(isinstance(path, str) and is_hub_dataset(path) for path in paths)
    yield not on_hub, f"{at}subset {at}revision", "the data is not a hub data set"
    is_one_file = all(os.path.isfile(path) and not path.endswith(".zip") for path in paths if isinstance(path, str))
    yield is_one_file and not any(isinstance(path, dict) for path in paths), f"{at}split", "the data has no splits"
    has_no_ids = is_one_file and not any(isinstance(path, str) and ending_of(path) in ID_ENDINGS for path in paths)
    yield has_no_ids, f"{at}ids_dtype {at}eos_id {at}bos_id", "the data is no .bin or .npy file"
    yield data.streaming, f"{at}cache_dir", "a stream has no cache"


def _in_model(*keys: str) -> str:
    return " ".join(f"model.{key}" for key in keys)


def _of_objective(config: Config) -> Iterator[tuple[bool, str, str]]:
    objective = config.objective
    yield isinstance(objective, DPO | KTO), "model.dropout lora.dropout", "the reference is scored without it too"
    yield isinstance(objective, GRPO), "model.dropout lora.dropout", "the replies are sampled without it"
    yield not getattr(objective, "scores_texts", False), "model.pad_token_id", "the model has no score head"
    if isinstance(objective, GRPO):
        is_unclipped = objective.num_iterations == 1
        yield is_unclipped, "objective.epsilon objective.epsilon_high", "with num_iterations 1, every ratio is 1"
        yield not objective.reward_models, "objective.reward_quantization", "no reward is a model"
    if isinstance(objective, Distill):
        sampling = "num_generations num_generations_eval top_k top_p min_p concurrent_replies log_replies_every"
        keys = " ".join(f"objective.{key}" for key in sampling.split())
        yield not config.replies_per_prompt, keys, "nothing is generated, since data.type is not prompts"
        yield objective.divergence != "jsd", "objective.beta", "objective.divergence is not jsd"


def _rules(config: Config) -> Iterator[tuple[bool, str, str]]:
    """Yields each rule: whether it applies, the space-separated keys that then have no effect, and the reason."""
    model, data, optimizer = config.model, config.data, config.optimizer
    sources = {f"data.sources.{name}.": one for name, one in data.members().items()} if isinstance(data, Mix) else {}
    for at, source in (sources or {"data.": data}).items():
        if isinstance(source, Files):
            yield from _of_files(source, at)
    if isinstance(data, Mix):
        stages = [step for step in data.weights_by_step() if step]
        is_late = bool(stages and config.train.steps and min(stages) >= config.train.steps)
        yield is_late, "data.stages", "the run ends before the first stage"
    yield not (config.evaluates or config.eval.has_own_data), "eval.every", "nothing is held out"
    yield not (config.evaluates or config.eval.prompts), "eval.max_batches", "nothing is held out"
    yield (
        not (config.eval.tasks or config.eval.metrics),
        "eval.concurrent_replies",
        "there are no eval.tasks or metrics",
    )
    yield from _of_objective(config)
    yield not config.lora.rank, "lora.alpha", "lora.rank is 0"
    is_pretrained = isinstance(model, Network) and bool(model.pretrained) and not getattr(model, "parts", None)
    yield is_pretrained, "model.initializer_range", "the weights are pretrained"
    if isinstance(model, Transformer):
        rotary = "model.rope_theta model.rope_scaling model.rope_local_base_freq model.partial_rotary_factor"
        rotary += " model.nope_layers"
        yield model.learned_positions, rotary, "the positions are learned"
        if scaling := model.rope_scaling:
            keys = (f"rope_scaling.{key}" for key in sorted(scaling.unused_keys))
            yield True, _in_model(*keys), f"model.rope_scaling.rope_type is {scaling.rope_type}"
        yield not any(model.windows), "model.sliding_window model.rope_local_base_freq", "no layer slides"
        for_experts = [*EXPERT_KEYS[1:], "selection_bias_rate", "router_aux_loss_coef", "router_z_loss_coef"]
        yield not model.num_experts, _in_model(*for_experts, "experts_kernel"), "model.num_experts is 0"
        yield not model.kv_lora_rank, _in_model(*LATENT_KEYS[1:]), "model.kv_lora_rank is not set"
        yield not model.linear_layers, _in_model(*DELTA_NET_KEYS), "model.layer_types has no linear_attention"
        yield "full_attention" not in model.types_by_layer, _in_model(*GLOBAL_KEYS), "no layer has full attention"
        yield not model.num_kv_shared_layers, "model.use_double_wide_mlp", "no layer reuses keys and values"
        has_none_shared = bool(model.num_experts) and not model.num_shared_experts
        yield has_none_shared, "model.shared_expert_intermediate_size", "model.num_shared_experts is 0"
        yield model.hidden_act != "clamped_swiglu", _in_model("swiglu_limit", "swiglu_alpha"), "nothing is clamped"
        yield from ((key not in model.parts, f"model.{key}_layers", f"model.{key} is not set") for key in PARTS)
    yield isinstance(optimizer, SGD | Adafactor) and not optimizer.b1, "optimizer.state_dtype", "there is no momentum"
    yield not getattr(optimizer, "weight_decay", True), "optimizer.no_decay", "nothing decays"
    is_flat = isinstance(config.scheduler, Constant) or getattr(config.scheduler, "decay_ratio", None) == 0
    yield is_flat, "scheduler.min_lr_factor scheduler.decay_steps", "the learning rate does not decay"
    keeps_one = config.checkpoint.keep == 1 and not (config.checkpoint.keep_best or config.checkpoint.keep_every)
    yield keeps_one, "checkpoint.weights_only", "only the newest is kept, and that stays whole"


def unused_keys(resolved: Resolved[Config], among: Collection[str] | None = None) -> list[str]:
    """A warning for each key that is set and has no effect. `among` limits the keys that count as set."""
    written = {key for key, history in resolved.history.items() if not history[-1].source.note}
    changed = {dotted(one.key) for one in settings(resolved.config) if one.key in written and not one.at_default}
    if among is not None:
        changed &= set(among)
    reasons = {key: reason for applies, keys, reason in _rules(resolved.config) if applies for key in keys.split()}
    return [
        f"{key} has no effect: {reason}."
        for key, reason in reasons.items()
        if any(f"{one}.".startswith(f"{key}.") for one in changed)
    ]
