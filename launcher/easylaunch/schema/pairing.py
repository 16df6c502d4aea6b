"""Checks that the objective suits the data and the model."""

from collections.abc import Iterator
from typing import Any

from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import Files, Labelled, Preference, Prompts, Synthetic, Unpaired
from easylaunch.objectives.settings import DPO, GRPO, KTO, ORPO, Classify, Distill, NextToken, OnPolicy, Reward

_NEEDED_DATA: list[tuple[Any, type, str]] = [
    (DPO | ORPO | Reward, Preference, "pairs of a chosen and a rejected answer. Set data.type to preference"),
    (KTO, Unpaired, "answers that are labelled true or false. Set data.type to unpaired"),
    (Classify, Labelled, "texts with a label. Set data.type to labelled"),
    (GRPO, Prompts, "prompts. Set data.type to prompts"),
]
_NOT_FOR_NEXT_TOKENS = {
    Preference: "would train on the rejected answers too. Use dpo, orpo or reward",
    Unpaired: "would train on the bad answers too. Use kto, or set data.type to chat, which drops them",
    Labelled: "does not read the labels. Use classify",
}


def data_problems(objective: Any, data: Any, sources: list[Any]) -> Iterator[str]:
    def has(kind: type) -> bool:
        return any(isinstance(source, kind) for source in sources)

    for objectives, kind, needed in _NEEDED_DATA:
        if isinstance(objective, objectives) and not has(kind) and isinstance(data, Files | Mix | Synthetic):
            yield f"objective.type needs {needed}."
    if isinstance(objective, NextToken | Distill):
        name = "lm" if isinstance(objective, NextToken) else "distill"
        yield from (f"objective.type {name} {fault}." for kind, fault in _NOT_FOR_NEXT_TOKENS.items() if has(kind))
    if isinstance(objective, Distill) and objective.lm_weight and has(Prompts):
        yield "objective.lm_weight needs the data's own text, and prompts have none. Set it to 0."
    for source in sources:
        if isinstance(source, Prompts) and source.seq_len != "auto" and source.seq_len <= source.room_for_reply:
            fault = f"data.max_completion_length {source.max_completion_length} leaves a prompt no room"
            yield f"{fault} in data.seq_len {source.seq_len}. Change one."


def objective_problems(objective: Any, model: Any, data: Any, sources: list[Any]) -> Iterator[str]:
    has_prompts = any(isinstance(source, Prompts) for source in sources)
    if has_prompts and not isinstance(objective, OnPolicy):
        yield "data.type prompts has no answers to train on. Set objective.type to grpo or distill."
    if isinstance(objective, GRPO) and not has_prompts:
        yield "objective.type grpo needs prompts from files or a data set. Set data.type to prompts."
    if isinstance(objective, GRPO) and not objective.rewards:
        yield "objective.rewards is empty. Give file.py:function, or a built-in reward such as exact_match."
    if isinstance(objective, Distill) and not objective.teacher:
        yield "objective.teacher is not set. Give a hub model, a folder or a run."
    if not hasattr(model, "labels"):
        return
    labels = model.labels or ()
    if labels and isinstance(objective, NextToken | DPO | ORPO | KTO | OnPolicy):
        yield "model.labels gives the model a score head, which predicts no tokens. Use objective reward or classify."
    if isinstance(objective, Reward) and len(labels) != 1:
        yield f"objective.type reward needs one score, but the model has {len(labels)}. Set model.labels to reward."
    if isinstance(objective, Classify) and len(labels) == 1:
        yield "objective.type classify needs two labels or more, but the model has one. List them in model.labels."
    if isinstance(objective, Classify) and not labels and (isinstance(data, Mix) or getattr(data, "streaming", False)):
        yield "The labels of a stream or a mix are not known before it is read. List them in model.labels."
