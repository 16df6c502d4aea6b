"""What an unknown key is answered with."""

import dataclasses
import re
from pathlib import Path

import pytest

import easylaunch
from easylaunch import ConfigError, load_config
from easylaunch.config.synonyms import SYNONYMS
from easylaunch.schema.config import DATA, MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULERS, TARGETS

OTHER_TRAINER = {
    "base_model: owner/name": "Use model.pretrained.",
    "datasets: [{path: owner/chats, type: alpaca}]": "Use data.path.",
    "gradient_accumulation_steps: 4": "Use train.batch_size. Set it to the per-device batch size ×",
    "optimizer: paged_adamw_8bit": "Use optimizer.type.",
    "weight_decay: 0.0": "Did you mean optimizer.weight_decay?",
    "warmup_ratio: 0.1": "Use scheduler.warmup_ratio.",
    "wandb_project:": "Use log.wandb.project.",
    "dataloader_num_workers: 2": "There is no such setting. Loading",
    "train_on_inputs: false": "It belongs to data.type chat.",
    "beta: 0.1": "It belongs to objective.type dpo, orpo, kto, grpo, distill.",
}


def problems(*names, **sections):
    with pytest.raises(ConfigError) as caught:
        load_config(*names, **sections)
    return caught.value.problems


def test_another_trainers_file_gets_one_line_for_each_key():
    Path("a.yml").write_text("\n".join(OTHER_TRAINER))
    by_line = {int(re.match(r"a.yml, line (\d+): ", problem)[1]): problem for problem in problems("a.yml")}
    assert len(by_line) == len(OTHER_TRAINER)
    for line, hint in enumerate(OTHER_TRAINER.values(), 1):
        assert hint in by_line[line]


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("--per-device-train-batch-size 2", "Use train.micro_batch_size."),
        ("--lora.r 8", "Use lora.rank."),
        ("--train_on_inputs --data.type chat", "Use data.train_on. False is assistant"),
        ("--optimizer.beta2 0.9 --optimizer.type sgd", "It belongs to optimizer.type adamw, muon, lion."),
        ("--optimizer.momentun 0.9", "It belongs to optimizer.type muon."),
        ("--optimizer.momentun 0.9 --optimizer.type muon", "Did you mean optimizer.momentum?"),
        ("--data.sources.web.path text.txt --data.sources.web.train_on all", "to data.sources.web.type chat."),
        ("--data.sources.web.path text.txt --sample_packing", "Use data.sources.web.packing."),
    ],
)
def test_flags_get_the_hint_that_suits_the_type(cli, words, hint):
    status, _, said = cli("config", *words.split())
    assert status == 2 and hint in said


def test_a_keyword_gets_the_conversion_too():
    with pytest.raises(TypeError, match="Did you mean batch_size. Set it to"):
        easylaunch.Train(gradient_accumulation_steps=4)


KINDS = {
    "model": MODELS,
    "optimizer": OPTIMIZERS,
    "scheduler": SCHEDULERS,
    "data": DATA,
    "objective": OBJECTIVES,
    "submit": TARGETS,
}


@dataclasses.dataclass
class Own:
    lr: float = 0.1

    def create(self, context): ...


def names_of(cls):
    return {field.name for field in dataclasses.fields(cls)}


def is_key(key, classes):
    section, *rest = key.split(".")
    if section in classes:
        return not rest or rest[0] in {"type", *names_of(classes[section])}
    if rest[:1] == ["wandb"]:
        return set(rest[1:]) <= names_of(easylaunch.Wandb)
    default = easylaunch.Config()
    return hasattr(default, section) and (not rest or hasattr(getattr(default, section), rest[0]))


def test_every_synonym_leads_to_a_key_of_some_built_in_type():
    choices = [{section: cls} for section, kinds in KINDS.items() for cls in kinds.built_in.values()]
    for key in {synonym.key for synonym in SYNONYMS.values()} - {None}:
        assert any(is_key(key, classes) for classes in choices), key


@pytest.mark.parametrize("index", range(max(len(kinds.built_in) for kinds in KINDS.values()) + 1))
def test_a_hint_names_only_keys_of_the_chosen_types(index):
    options = {section: [Own, *kinds.built_in.values()] for section, kinds in KINDS.items()}
    classes = {section: choices[index % len(choices)] for section, choices in options.items()}
    written = {name.replace("*", "x"): 1 for name in SYNONYMS if name not in KINDS}
    for section, choices in options.items():
        lacking = sorted({name for cls in choices for name in names_of(cls)} - names_of(classes[section]))
        written[section] = {"type": classes[section]} | {f"{name}x": 1 for name in lacking[index % 4 :: 4]}
    hints = [problem.split(". ", 1)[1] for problem in problems(**written) if "unknown key" in problem]
    named = {key for hint in hints for key in re.findall(r"\b[a-z]+(?:\.\w+)+", hint)} - {"file.py"}
    assert len(named) > 20 and [key for key in named if not is_key(key, classes)] == []
