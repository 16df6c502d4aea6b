"""Defaults by task, derived values in a run's config.toml, and the runs that began with other defaults.

formats/fine-tune-0.1.tar.xz was written by version 0.1, at /tmp/example: `base`, `chats.jsonl`, and `run`, a fine-tune
with no learning rate, weight decay, warm-up or seq_len set, stopped after 1 of 12 steps. expected.json has the metrics
that it went on to, and the names that 0.1 gave to the folders of some commands.
"""

import json
import os
import re
import shutil
import tarfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

import easylaunch
import tiny
from easylaunch import load_config
from easylaunch.cli.parser import parse
from easylaunch.config.identity import digest
from easylaunch.config.render import to_toml
from easylaunch.jobs import submitting
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.derived import with_stored_defaults
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import resolve_saved
from easylaunch.training.attempt import RunAttempt

TUNE = "--model.pretrained base --data.path chats.jsonl --train.steps 12 --train.batch_size 2 --log.every 1"
PAIRS = "--data.type preference"


@pytest.fixture
def expected():
    """The run is moved here, as if it had been made here."""
    with tarfile.open(Path(tiny.TINY).with_name("formats") / "fine-tune-0.1.tar.xz") as archive:
        archive.extractall(filter="data")
    for file in (Path("run/config.toml"), Path("run/run.json")):
        file.write_text(file.read_text().replace("/tmp/example", os.getcwd()))
    return json.loads(Path("expected.json").read_text())


def resolved(words):
    return parse("config", words.split()).layers.resolve()


def rates(config):
    return config.optimizer.lr, config.optimizer.weight_decay, config.scheduler.warmup_steps


def saved(words, name="saved.toml"):
    Path(name).write_text(to_toml(resolved(words), without=["run_dir"]))
    return name


def without_list(name):
    """As version 0.1 wrote it."""
    Path(name).write_text(re.sub(r"(?m)^# (Nobody|derived).*\n", "", Path(name).read_text()))
    return name


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("", (3e-4, 0.1, 0)),
        (PAIRS, (3e-4, 0.1, 0)),
        ("--model.pretrained base", (2e-5, 0, "auto")),
        ("--model.pretrained base --lora.rank 2", (2e-4, 0, "auto")),
        (f"--model.pretrained base {PAIRS}", (1e-6, 0, "auto")),
        (f"--model.pretrained base {PAIRS} --objective.type orpo --lora.rank 2", (1e-5, 0, "auto")),
        ("--model.pretrained base --optimizer.type muon", (2e-5, 0, "auto")),
        ("--model.pretrained base --optimizer.type adafactor", (2e-5, 0, "auto")),
        ("--model.pretrained base --optimizer.type lion", (4e-6, 0, "auto")),
        ("--model.pretrained base --optimizer.type sgd", (2e-3, 0, "auto")),
        ("--optimizer.type lion", (6e-5, 0.1, 0)),
        ("--optimizer.type sgd", (3e-2, 1e-3, 0)),
        ("--train.fork_from run", (3e-4, 0.1, 0)),
        ("--train.fork_from run --data.path chats.jsonl", (2e-5, 0, "auto")),
        ("--train.fork_from run --lora.rank 2", (2e-4, 0, "auto")),
        ("--model.pretrained base --optimizer.lr 3e-4 --scheduler.warmup_steps 0", (3e-4, 0, 0)),
    ],
)
def test_the_defaults_follow_the_task_and_the_optimizer(expected, words, values):
    assert rates(resolved(words).config) == values


def test_a_users_class_keeps_the_defaults_that_it_declares(expected):
    @dataclass(frozen=True, kw_only=True)
    class Own(easylaunch.AdamW):
        lr: float = 3e-4

    @dataclass(frozen=True, kw_only=True)
    class Steps(easylaunch.Scheduler):
        def factor(self, step, total_steps):
            return step / self.warmup_steps

    assert rates(load_config(model={"pretrained": "base"}, optimizer=Own(), scheduler=Steps())) == (3e-4, 0, 0)


def test_the_defaults_follow_a_config_that_is_changed_in_python(expected):
    config = easylaunch.replace(load_config(model={"pretrained": "base"}), lora=easylaunch.Lora(rank=2))
    assert resolve(overrides=config).config.optimizer.lr == 2e-4


@pytest.mark.parametrize(("total", "warmup"), [(4, 0), (50, 5), (5000, 100)])
def test_auto_warms_up_for_a_tenth_of_the_run_and_at_most_100_steps(total, warmup):
    factors = [easylaunch.Constant(warmup_steps="auto").factor(step, total) for step in range(warmup + 2)]
    assert factors == [*((step + 1) / (warmup + 1) for step in range(warmup)), 1, 1]


def test_explain_says_why(expected, cli):
    out = cli("config", *TUNE.split(), "--lora.rank", 2, "--optimizer.weight_decay", 0.5, "--explain")[1]
    assert re.search(r"(?m)^lr = 0.0002 +# default for a fine-tune with LoRA$", out)
    assert "# flag --optimizer.weight_decay; overrides 0.0 (default for a fine-tune with LoRA)\n" in out
    out = cli("config", *TUNE.split(), "--run-dir", "run", "--explain")[1]
    assert re.search(r"(?m)^lr = 0.0003 +# the default that run began with; overrides 2e-05 ", out)


def test_a_default_folder_keeps_its_name_and_other_learning_rates_get_others(expected):
    for words, name in expected["names"].items():
        assert Path(resolved(words).config.run_dir).name == name
    others = ["", "--optimizer.lr 3e-4", "--optimizer.weight_decay 0.1", "--scheduler.warmup_steps 0"]
    others += ["--data.seq_len 512"]
    assert len({resolved(f"{TUNE} {words}").config.run_dir for words in others}) == len(others)


def former_folder(words):
    """Version 0.1 hashed the settings that are off the dataclasses' defaults."""
    old = "--optimizer.lr 3e-4 --optimizer.weight_decay 0.1 --scheduler.warmup_steps 0 --data.seq_len 512"
    return os.path.abspath(f"runs/run-{digest(resolved(f'{words} {old}').config)}")


@pytest.mark.slow
def test_a_fine_tune_of_version_0_1_resumes_under_its_command_at_its_learning_rate(expected, cli):
    shutil.copytree("run", folder := former_folder(TUNE))
    stop = {"stop": tiny.signal_at(4)}
    for words in ("--optimizer.lr 3e-4", "--data.seq_len 512 --optimizer.weight_decay 0.1"):
        assert resolved(f"{TUNE} {words}").config.run_dir == folder
    assert easylaunch.resume(folder, hooks=stop).status == "stopped"
    status, out, said = cli("train", *TUNE.split())
    assert (status, out.strip()) == (0, folder) and "optimizer.lr stays 0.0003" in said
    assert list(tiny.curve(folder, "train/lr").values()) == pytest.approx(expected["train/lr"])
    assert list(tiny.curve(folder).values()) == pytest.approx(expected["train/loss"], abs=1e-4)


def test_a_job_of_the_old_command_goes_on_at_the_old_learning_rate_and_overwrite_takes_the_new(expected):
    submitted = resolved(f"{TUNE} --run-dir run")
    job = submitting.checked(submitted)
    assert not submitting.is_finished(submitted, job, overwrite=False)
    job.save()
    for overwrite, values in [(False, (3e-4, 0.1, 0, 512)), (True, (2e-5, 0, "auto", "auto"))]:
        task = resolve_saved(job.folder, [], [], [], None)
        config = RunAttempt.open(RunFolder("run"), task, overwrite=overwrite, resuming=False).resolved.config
        assert (*rates(config), config.data.seq_len) == values


def test_a_learning_rate_that_was_set_is_not_taken_for_a_default(expected, cli):
    saved(f"{TUNE} --optimizer.lr 3e-4", "run/config.toml")
    status, _, said = cli("train", *TUNE.split(), "--run-dir", "run")
    assert status == 2 and "optimizer.lr: 0.0003 → 2e-05" in said


def test_a_command_finds_the_run_with_which_it_replaced_one_of_version_0_1(expected):
    shutil.copytree("run", folder := former_folder(TUNE))
    saved(words := f"{TUNE} --optimizer.lr 3e-4", f"{folder}/config.toml")
    assert resolved(words).config.run_dir == folder
    saved(TUNE, f"{folder}/config.toml")
    assert resolved(words).config.run_dir != folder


@pytest.mark.parametrize("written", [str, without_list])
@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("--model.hidden_size 64", "--model.hidden_size 256"),
        ("--model.hidden_size 64 --model.head_dim 8", "--model.hidden_size 256 --model.num_attention_heads 8"),
        ("--model.type mamba", "--model.hidden_size 64"),
        ("--model.type rwkv", "--model.hidden_size 64"),
        ("--model.type vision_language", "--model.image_size 64 --model.vision_hidden_size 64"),
        ("--lora.rank 2", "--lora.rank 8"),
        ("--seed 1", "--data.tokenizer base"),
        ("--seed 1", "--optimizer.type lion"),
        ("--seed 1", "--data.type chat --train.fork_from run"),
        ("--model.pretrained base", "--model.pretrained other"),
    ],
)
def test_derived_values_follow_their_inputs(expected, written, first, change):
    shutil.copytree("base", "other")
    Path("other/config.json").write_text(json.dumps(json.loads(Path("base/config.json").read_text()) | {"head_dim": 4}))
    name = written(saved(first))
    assert resolved(f"--config {name} --run-dir a").config == resolved(f"{first} --run-dir a").config
    ours, theirs = (resolved(f"{words} {change} --run-dir a").config for words in (f"--config {name}", first))
    assert (ours.model, ours.lora, ours.data, rates(ours)) == (theirs.model, theirs.lora, theirs.data, rates(theirs))


def test_a_value_that_was_set_or_is_edited_stays_and_a_lower_layer_stays_hidden():
    name = Path(saved("--model.hidden_size 64 --model.head_dim 16"))
    name.write_text(name.read_text().replace("\nlr = 0.0003", "\nlr = 0.5").replace("size = 64", "size = 96"))
    config = resolved(f"--config tiny --config {name}").config
    assert (config.model.head_dim, config.model.intermediate_size, config.optimizer.lr) == (16, 256, 0.5)
    assert "derived" not in tomllib.loads(name.read_text())


def test_a_config_of_version_0_1_keeps_its_defaults_until_the_task_or_the_data_changes(expected):
    same = resolved("--config run/config.toml --seed 1 --data.path chats.jsonl").config
    assert (*rates(same), same.data.seq_len) == (3e-4, 0.1, 0, 512)
    shutil.copy("chats.jsonl", "more.jsonl")
    other = resolved("--config run/config.toml --lora.rank 2 --data.path more.jsonl").config
    assert (*rates(other), other.data.seq_len) == (2e-4, 0, "auto", "auto")


def test_a_run_that_version_0_1_made_with_stale_derived_values_is_found_and_keeps_them(expected):
    words = f"--config {without_list(saved('--model.hidden_size 64'))} --model.hidden_size 256"
    stale = "--model.hidden_size 256 --model.head_dim 16 --model.intermediate_size 192"
    os.makedirs(folder := os.path.abspath(f"runs/saved-{digest(resolved(stale).config)}"))
    without_list(saved(stale, f"{folder}/config.toml"))
    found = with_stored_defaults(resolved(words), RunFolder(folder))
    assert (found.config.run_dir, found.config.model) == (folder, resolved(stale).config.model)


@pytest.mark.parametrize("kind", ["", 'type = "mix"'])
def test_a_mix_goes_over_a_recipe_of_chats_and_under_one(expected, kind):
    Path("mix.toml").write_text(f"[data]\n{kind}\nsources.a.path = 'chats.jsonl'\nsources.b.path = 'text.txt'")
    data = resolved("--config lora --config mix.toml --model.pretrained base").config.data
    assert [type(one) for one in data.sources.values()] == [easylaunch.ChatSource, easylaunch.TextSource]
    assert (data.eval_fraction, data.seq_len) == (0.2, "auto")
    under = resolved("--config mix.toml --config lora --model.pretrained base")
    assert type(under.config.data) is easylaunch.Chat and "data.sources" in under.notices[0]
    assert resolved("--config quickstart --config mix.toml").config.data.seq_len == 128


def test_a_fork_that_leaves_out_a_setting_of_its_weights_is_refused(cli):
    tiny.train(model={"rope_theta": 500}, train={"steps": 1})
    words = ["train", "--config", tiny.TINY, "--train.steps", 1, "--train.fork_from", "run", "--run-dir", "fork"]
    status, _, said = cli(*words, "--train.steps", 20_000)
    assert status == 2 and "model.rope_theta: 500.0 → 10000.0" in said
    assert re.search(r"warning: The run makes \d{3} epochs over its data", said)
    assert cli(*words, "--model.rope_theta", 10000)[0] == 0
