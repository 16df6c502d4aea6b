"""The same run, or another."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import easylaunch
import tiny

TRAIN = ["train", "--config", tiny.TINY]
RUN = [*TRAIN, "--run-dir", "run"]


def test_the_default_folder_follows_the_defining_settings_alone():
    def name(**sections):
        return easylaunch.load_config(**sections).run_dir

    assert name() == name(seed=0, log={"every": 3}, mesh={"tensor": 2}, model={"remat": "full", "head_dim": 64})
    assert (
        len(
            {name(), name(seed=1), name(optimizer={"lr": 1e-3}), name(train={"steps": 5}), name(data={"path": "a.txt"})}
        )
        == 5
    )
    # Fixed for good: a later release must find the same folder.
    assert Path(name(optimizer={"lr": 1e-3})).name == "run-b35a9f89"


def test_another_rate_in_the_same_folder_is_refused_and_the_offer_works(stopped, cli):
    before = tiny.snapshot("run")
    status, _, err = cli(*RUN, "--optimizer.lr", "0.02")
    assert status == 2 and "optimizer.lr: 0.01 → 0.02" in err and "--overwrite" in err and "--run-dir" in err
    assert tiny.snapshot("run") == before
    status, _, err = cli(*shlex.split(err.split("easylaunch ")[1].splitlines()[0]))
    assert (
        status == 0
        and "Changed optimizer.lr: 0.01 → 0.02" in err
        and "lr = 0.02" in Path("run/config.toml").read_text()
    )


def test_execution_settings_just_apply(stopped, cli):
    status, _, err = cli(*RUN, "--checkpoint.every", "1", "--train.micro_batch_size", "2")
    assert status == 0 and 'Changed train.micro_batch_size: "auto" → 2' in err and tiny.checkpoints() == [4, 5, 6]
    assert err.count("Changed") == 2


@pytest.mark.parametrize(
    "flag", ["--seed 1", "--model.hidden_size 32", "--train.batch_size 8", "--optimizer.type lion", "--data.seq_len 8"]
)
def test_resume_refuses_what_defines_the_run(flag, stopped, cli):
    status, _, err = cli("resume", "run", *flag.split())
    assert status == 2 and f"{flag.split()[0][2:]}: " in err
    assert ("train.branch_from" if flag.startswith(("--train", "--data")) else "train.fork_from") in err
    assert ("if their shapes stay" in err) == flag.startswith("--model")


@pytest.mark.slow
def test_a_longer_run_says_how_the_rate_moves(capsys):
    sections = {"optimizer": {"lr": 1e-3}, "scheduler": {"min_lr_factor": 0}, "train": {"steps": 100}}
    tiny.train(**sections, hooks={"stop": tiny.signal_at(50)})
    shutil.copytree("run", "copy")
    easylaunch.resume("copy", hooks="none")
    assert tiny.curve("copy", "train/lr")[51] == pytest.approx(5e-4) and "rate moves" not in capsys.readouterr().err
    assert easylaunch.resume("run", hooks="none", train={"steps": 200}).step == 200
    assert "The learning rate moves from 5e-4 to 8.54e-4." in capsys.readouterr().err


def test_a_finished_run_exits_at_once_and_more_steps_reopen_it(cli):
    first = tiny.train()
    before = tiny.snapshot("run")
    assert cli(*RUN)[0] == cli("resume", "run")[0] == 0 and tiny.snapshot("run") == before
    again = tiny.train()
    assert (again.status, again.metrics) == ("finished", first.metrics)
    tiny.assert_same_bits(again.state.weights, first.state.weights)
    status, _, err = cli("resume", "run", "--train.steps", "4")
    assert status == 2 and "less than the 6 steps" in err and tiny.snapshot("run") == before
    assert cli("resume", "--train.steps", "8", "run")[0] == 0 and list(tiny.curve()) == list(range(1, 9))
    os.remove("text.txt")
    assert cli("resume", "run")[0] == 0


def test_a_moved_file_resumes_and_an_edited_one_is_refused(stopped, whole, cli):
    shutil.copy("text.txt", "moved.txt")
    Path("text.txt").write_text(Path("text.txt").read_text().replace("pi", "mu"))
    status, _, err = cli(*RUN)
    assert status == 2 and "data.path: the content is not what run was trained on" in err
    assert cli(*RUN, "--data.path", "moved.txt")[0] == 0 and tiny.curve() == tiny.curve("whole")


def test_overwrite_replaces_the_run_only_once_the_new_one_is_sound(stopped, cli):
    Path("run/notes.txt").write_text("mine")
    before = tiny.snapshot("run")
    assert cli(*RUN, "--overwrite", "--train.freeze", "nothing")[0] == 2 and tiny.snapshot("run") == before
    assert cli(*RUN, "--overwrite", "--train.steps", "2")[0] == 0
    assert tiny.checkpoints() == [2] and list(tiny.curve()) == [1, 2] and Path("run/notes.txt").exists()


@pytest.mark.parametrize(
    ("stranger", "flags"),
    [("checkpoints/900/x", []), ("checkpoints/model.pt", ["--overwrite"]), ("config.toml", ["--overwrite"])],
)
def test_files_that_are_no_runs_are_left_alone(stranger, flags, cli):
    Path("run", stranger).parent.mkdir(parents=True)
    Path("run", stranger).write_text("mine")
    status, _, err = cli(*RUN, *flags)
    assert status == 2 and "but no run.json" in err and list(tiny.snapshot("run").values()) == [b"mine"]


@pytest.mark.parametrize(
    ("run_dir", "message"),
    [
        ("text.txt/run", "cannot be written"),
        ("text.txt", "cannot be written"),
        ("memory://b/run", "starts with gs:// or s3://"),
    ],
)
def test_a_folder_that_cannot_be_written(run_dir, message, cli):
    status, _, err = cli(*TRAIN, "--run-dir", run_dir)
    assert status == 2 and message in err


def test_odd_characters_in_a_folders_name_are_just_characters(cli):
    name = "a [b]* {c} $d 'é'::@1"
    assert (
        cli(*TRAIN, "--run-dir", name, "--checkpoint.every", 1, "--log.tensorboard", "--data.eval_fraction", 0.1)[0]
        == 0
    )
    assert cli("resume", name, "--train.steps", 7)[0] == cli("eval", f"{name}@6")[0] == cli("report", name)[0] == 0
    assert tiny.checkpoints(name) == [5, 6, 7]


def test_a_later_format_is_refused(stopped, cli):
    Path("run/run.json").write_text(json.dumps(tiny.record() | {"format_version": 99}))
    status, _, err = cli("resume", "run")
    assert status == 2 and "Upgrade easylaunch" in err


def test_the_saved_config_is_a_config_without_the_folder(stopped):
    text = Path("run/config.toml").read_text()
    assert "run_dir" not in text and "fsdp = -1" in text and 'dtype = "auto"' in text
    assert easylaunch.load_config("run/config.toml", run_dir="run") == tiny.config(run_dir="run")


RECIPE = f"""
import dataclasses, signal
extends = [{tiny.TINY!r}]

def get_config():
    @dataclasses.dataclass
    class Mark:
        def create(self, context):
            return self

        def on_step_start(self, run):
            run.metrics["version"] = 1
            signal.raise_signal(signal.SIGTERM)

    return {{"run_dir": "run", "hooks": {{"mark": Mark()}}}}
"""


@pytest.mark.slow
def test_a_change_to_the_recipe_is_reported_and_the_old_source_is_kept(cli):
    Path("recipe.py").write_text(RECIPE)
    assert cli("train", "--config", "recipe.py")[0] == 75
    Path("recipe.py").write_text(RECIPE.replace("= 1", "= 2"))
    assert "recipe.py has changed, but the run uses its own copy" in cli("resume", "run")[2]
    assert "recipe.py has changed since the run last started" in cli("train", "--config", "recipe.py")[2]
    assert "has changed" not in cli("resume", "run")[2]
    assert tiny.curve(key="version") == {1: 1, 2: 1, 3: 2, 4: 2}
    assert Path("run/sources/recipe.py.until-2").read_text() == RECIPE


def test_an_overwritten_run_comes_back_if_the_new_one_fails_before_its_first_step(stopped):
    before, broken = tiny.snapshot("run"), tiny.hook(on_step_start=lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        easylaunch.train(tiny.config(run_dir="run", hooks={"broken": broken}), overwrite=True)
    assert tiny.snapshot("run") == before


def test_a_run_whose_checkpoints_are_gone_keeps_its_history(stopped, cli):
    shutil.rmtree("run/checkpoints")
    status, _, err = cli(*RUN)
    assert status == 2 and "checkpoints are gone" in err and list(tiny.curve()) == [1, 2, 3]


def test_a_finished_run_says_which_changes_do_nothing(cli):
    tiny.train(hooks={"ema": {"type": "ema"}})
    assert 'do nothing: hooks.ema.type: "ema" → "none"' in cli(*RUN)[2]
    assert "--optimizer.lr 0.1 --train.steps MORE" in cli(*RUN, "--optimizer.lr", 0.1)[2]
    assert "--train.branch_from" in cli("submit", "run@6")[2]


def test_a_run_that_a_hook_ended_goes_on_without_that_hook():
    assert tiny.train(hooks={"end": tiny.hook(on_step_end=lambda run: run.step == 2 and run.stop())}).step == 2
    assert tiny.train(hooks={"stop": tiny.hook(on_start=lambda run: signal.raise_signal(15))}).status == "stopped"
    assert tiny.train().step == 6
