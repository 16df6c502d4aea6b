import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

import easylaunch
import tiny
from easylaunch import Config, load_config
from easylaunch.config.files import packaged
from easylaunch.config.reference import markdown

PAGE = Path(__file__).parents[2] / "docs" / "config.md"


def test_the_reference_page_is_current():
    assert PAGE.read_text().endswith(markdown(Config) + "\n"), "run scripts/reference"


def test_every_key_is_explained():
    assert [row for row in markdown(Config).splitlines() if row.endswith("|  |")] == []


def test_the_schema_takes_good_files_and_refuses_bad_ones(cli):
    validator = jsonschema.Draft7Validator(json.loads(cli("config", "--schema")[1]))
    validator.check_schema(validator.schema)
    printed = cli(
        "config",
        "--config",
        "quickstart",
        "--hooks.ema.type",
        "ema",
        "--log.wandb.tags",
        "a",
        "--mesh.rules",
        "a=fsdp,none",
    )[1]
    for text in [printed, *(path.read_text() for path in packaged().values() if path.suffix == ".toml")]:
        validator.validate(tomllib.loads(text))
    for bad in (
        {"sede": 1},
        {"optimizer": {"type": "lion", "eps": 1}},
        {"train": {"steps": 0}},
        {"model": {"remat": "all"}},
    ):
        assert not validator.is_valid(bad)


TUNING = ["sft", "lora", "dpo", "orpo", "kto", "reward", "classify", "distill", "grpo"]
"""These fetch their model's config."""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in TUNING else []) for name in packaged()]
)
def test_every_packaged_file_loads_and_can_be_copied(name, cli):
    assert name in cli("init")[1]
    copy = cli("init", name)[1].strip()
    assert cli("config", "--config", copy)[0] == 0 and Path(copy).read_bytes() == packaged()[name].read_bytes()
    Path(copy).write_text("edited")
    assert cli("init", name)[0] == 2 and Path(copy).read_text() == "edited"


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNING[:-1])
def test_every_fine_tuning_recipe_learns_its_examples(name, cli):
    """From a tiny model, since the recipe's own takes minutes."""
    easylaunch.export(tiny.train("first").run_dir, "base")
    flags = "--model.pretrained base --optimizer.lr 1e-2 --train.steps 24 --model.attention vanilla --run-dir run"
    if name == "distill":  # An adapter alone cannot move an untrained model's head toward the teacher's.
        flags += f" --lora.rank 0 --objective.teacher {tiny.train('teacher', train={'steps': 30}).run_dir}"
    assert cli("train", "--config", name, *flags.split())[0] == 0
    losses = list(tiny.curve().values())
    assert sum(losses[-6:]) / 6 < losses[0] - 0.05


@pytest.mark.slow
def test_the_grpo_recipe_rewards_replies_to_its_prompts(cli, made):
    """From a tiny model. `scripts/bench recipes` shows that the recipe's own learns the format."""
    flags = "--model.pretrained base --model.attention vanilla --train.steps 2 --data.eval_fraction none --run-dir run"
    assert cli("train", "--config", "grpo", *flags.split(), "--data.max_completion_length", 4)[0] == 0
    assert tiny.curve(key="train/reward/pattern") == {1: 0, 2: 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, path in packaged().items() if path.suffix == ".py" and name not in TUNING]
)
@pytest.mark.sampled(2)
def test_every_packaged_recipe_learns(name, cli):
    flags = "--train.steps 20 --train.batch_size 4 --log.every 5 --run-dir run --eval.max_batches 1"
    own = [] if name in ("shapes", "edits") else ["--data.path", "text.txt"]
    assert cli("train", "--config", name, *own, *flags.split())[0] == 0
    assert tiny.curve()[20] < tiny.curve()[5] - (0.2 if name == "edits" else 1)


def test_the_shakespeare_recipe_keeps_to_its_budget():
    config = load_config("shakespeare")
    model, width = config.model, config.model.hidden_size
    layer = 4 * width * width + 3 * width * model.intermediate_size + 2 * width + 2 * model.head_dim
    assert model.tie_word_embeddings and model.num_hidden_layers * layer + 265 * width <= 810_000
    assert config.train.steps * config.train.batch_size * config.data.seq_len <= 1_536_000
