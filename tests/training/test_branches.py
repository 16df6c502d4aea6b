"""Branches, forks and rewinds: what they keep, and which rows they train on."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import easylaunch
import tiny
from easylaunch.reporting.comparison import load_runs
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.loading import resolve
from easylaunch.training.branching import with_skipped_range

CACHED = {"path": "a.jsonl", "packing": False}
STREAMED = {"path": "s", "packing": False, "streaming": True, "shuffle_buffer": 12, "cursors": 2}
OTHER = {"path": "b.jsonl", "packing": False}
MIXED = {"sources": {"a": CACHED, "s": STREAMED}}
KINDS = pytest.mark.parametrize("data", [CACHED, STREAMED, MIXED], ids=["cached", "streamed", "mixed"])


@pytest.fixture(autouse=True)
def numbered_rows():
    """Each row is one short document that no other row has."""
    for name in "ab":
        tiny.jsonl(f"{name}.jsonl", [{"text": f"{name}{number}"} for number in range(100)])
    Path("s").mkdir()
    for shard in range(4):
        tiny.jsonl(f"s/{shard}.jsonl", [{"text": f"s{shard}-{number}"} for number in range(25)])


SEEN = []


def watch(run):
    SEEN.append([bytes(ids[ids < 256].tolist()).rstrip(b"\0").decode() for ids in run.batch["targets"]])


def batches(start, *arguments, **sections):
    """The rows of each step that `start` trains."""
    SEEN.clear()
    start(*arguments, **sections, hooks={"watch": tiny.hook(on_step_end=watch)})
    return list(SEEN)


def trunk(name="trunk", **sections):
    return batches(tiny.train, name, checkpoint={"every": 1, "keep": None}, **sections)


def train_branch(name, start="trunk@3", train=(), **sections):
    return easylaunch.train({"run_dir": name, "train": {"branch_from": start, **dict(train)}, **sections})


def branch(*arguments, **sections):
    return batches(train_branch, *arguments, **sections)


def rows(*runs):
    return [row for steps in runs for batch in steps for row in batch]


def assert_same_state(one, other, step=6):
    for item in ("weights", "optimizer"):
        tiny.assert_same_bits(tiny.stored(one, step, item), tiny.stored(other, step, item))


@KINDS
def test_a_branch_with_no_change_repeats_its_trunk_bit_for_bit(data, cli):
    tiny.train("trunk", data=data, checkpoint={"every": 3}, hooks={"average": {"type": "ema", "decay": 0.5}})
    status, _, said = cli("train", "--train.branch_from", "trunk@3", "--run-dir", "branch")
    assert status == 0 and "Branching from step 3 of trunk, with no change." in said and "warning" not in said
    assert_same_state("branch", "trunk")
    tiny.assert_same_bits(tiny.stored("branch", 6, "hooks"), tiny.stored("trunk", 6, "hooks"))
    for key in ("train/loss", "train/tokens"):
        assert tiny.curve("branch", key) == {step: tiny.curve("trunk", key)[step] for step in (4, 5, 6)}


@pytest.mark.parametrize("length", [{"steps": 6}, {"tokens": 6 * 4 * 16}])
def test_a_cool_down_equals_a_run_planned_that_way_and_resumes_without_its_trunk(length, capsys):
    cool_down = {"type": "wsd", "decay_steps": 3}
    tiny.train("planned", scheduler=cool_down | {"warmup_steps": 1}, train=length)
    tiny.train("trunk", scheduler={"type": "constant", "warmup_steps": 1}, train={"steps": 4}, checkpoint={"every": 3})
    assert train_branch("cooled", train=length, scheduler=cool_down, hooks={"stop": tiny.signal_at(4)}).step == 4
    assert 'Changed scheduler.type: "constant" → "wsd"' in capsys.readouterr().err
    assert [(run.name, run.points("train/loss")[0]) for run in load_runs(["cooled"], print)] == [
        ("cooled", [3, 4]),
        ("trunk", [1, 2, 3, 4]),
    ]
    shutil.rmtree("trunk")
    tiny.drop_saved_hooks("cooled")
    easylaunch.resume("cooled")
    assert_same_state("cooled", "planned")


def test_a_branch_that_is_stopped_before_it_saves_starts_again_from_the_same_step(stopped):
    def fail(run):
        raise RuntimeError

    with pytest.raises(RuntimeError):
        train_branch("branch", "run", hooks={"fail": tiny.hook(on_step_end=fail)})
    easylaunch.resume("run")
    easylaunch.resume("branch", hooks={"fail": None})
    assert list(tiny.curve("branch")) == [4, 5, 6]
    assert_same_state("branch", "run")


@KINDS
def test_another_batch_size_goes_on_with_the_next_rows(data):
    whole = trunk(data=data)
    halved = branch("halved", train={"batch_size": 2, "steps": 9})
    assert list(map(len, halved)) == [2] * 6 and sorted(rows(halved)) == sorted(rows(whole[3:]))


@pytest.mark.slow
def test_sources_come_and_go_and_none_repeats_a_row(capsys):
    first = trunk(data=STREAMED)[:3]
    second = branch("second", data={"sources": {"web": STREAMED, "b": OTHER | {"weight": 3}}})
    assert Counter(row[0] for row in rows(second)) == {"s": 3, "b": 9}
    assert "data.sources.b is new, and starts at its beginning." in capsys.readouterr().err
    third = branch("third", "second", train={"steps": 9}, data={"type": "text", **OTHER})
    fourth = branch("fourth", "third", train={"steps": 15}, data={"sources": {"s": STREAMED, "other": OTHER}})
    assert {row[0] for row in rows(third)} == {"b"} and {row[0] for row in rows(fourth)} == {"s", "b"}
    assert set(Counter(rows(first, second, third, fourth)).values()) == {1}


def test_a_change_of_weights_in_a_branch_equals_a_stage():
    planned = trunk("planned", data=MIXED | {"stages": {3: {"a": 5}}})
    assert trunk(data=MIXED)[:3] == planned[:3]
    assert branch("branch", data={"sources": {"a": {"weight": 5}}}) == planned[3:]
    assert_same_state("branch", "planned")


@KINDS
def test_a_fork_trains_on_rows_that_its_parent_has_not_seen(data):
    parent = trunk(data=data, seed=1)
    fork = batches(tiny.train, "fork", data=data, train={"fork_from": "trunk"})
    assert len(set(rows(parent, fork))) == 48


def test_a_fork_of_one_epoch_has_each_row_once():
    trunk(data=CACHED)
    fork = batches(tiny.train, "fork", data=CACHED, train={"fork_from": "trunk", "epochs": 1})
    assert len(set(rows(fork))) == len(rows(fork)) == 100 and tiny.curve("fork", "train/epoch")[25] == 1


@KINDS
def test_skipped_batches_are_passed_over_by_a_branch_and_by_a_rewind(data):
    whole = trunk(data=data)
    assert branch("branch", "trunk@2", train={"skip_batches": 2, "steps": 4}) == whole[4:]
    assert batches(easylaunch.resume, "trunk@2", train={"skip_batches": 2})[:2] == whole[4:]
    assert batches(easylaunch.resume, "trunk@2", train={"skip_batches": 2}) == []  # It is finished.
    assert 'skip_batches = ["3-4"]' in Path("trunk/config.toml").read_text()


def test_a_checkpoint_with_no_record_of_its_sources_branches_only_with_the_same_data():
    whole = trunk(data=MIXED)
    file = Path("trunk/checkpoints/3/facts/metadata")
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"position", "budget_tokens"}}))
    assert branch("same") == whole[3:]
    with pytest.raises(easylaunch.RunError, match="did not record where each source stood"):
        branch("other", data={"sources": {"a": {"weight": 2}}})


def test_a_branch_of_preference_tuning_with_lora_keeps_its_base_and_its_reference(made):
    tiny.jsonl("pairs.jsonl", [{"prompt": f"p{n}", "chosen": "yes", "rejected": "no"} for n in range(12)])
    sections = {"model": {"pretrained": "base"}, "data": {"path": "pairs.jsonl"}, "lora": {"rank": 2}}
    tiny.train("trunk", **sections, checkpoint={"every": 3})
    train_branch("branch")
    assert_same_state("branch", "trunk")
    for name in ("trunk", "base"):
        shutil.rmtree(name)
    assert easylaunch.resume("branch", train={"steps": 7}).step == 7
    easylaunch.export("branch", "adapter", adapter=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --train.branch_from whole@2 --seed 1", "cannot change these settings:\n  seed: 0 → 1\nTo start a new"),
        ("train --train.branch_from whole@2 --optimizer.type lion", "use --train.fork_from whole@2"),
        ("train --train.branch_from whole", "train.steps 6 leaves nothing to train after step 6"),
        ("train --train.branch_from whole@3", "no checkpoint '3'. Use best, or one of 2, 4, 6"),
        ("train --train.branch_from whole@4 --train.skip_batches 3-5", "begins in the 4 steps that are done"),
        ("train --train.branch_from whole@2 --train.fork_from whole", "cannot be set together"),
        ("train --train.branch_from nowhere", "nowhere is not a run"),
        ("resume whole --train.skip_batches 2", "no step to count from"),
        ("resume whole --train.skip_batches 2-3 --train.steps 9", "begins in the 6 steps that are done"),
        ("resume whole --train.skip_batches 9-7", "is not a count or a range"),
        ("resume whole --train.batch_size 8", "train with --train.branch_from whole"),
        ("resume whole --seed 8", "train with --train.fork_from whole"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(whole, cli, words, message):
    before = tiny.snapshot("whole/checkpoints")
    status, _, said = cli(*words.split())
    assert status == 2 and message in said and tiny.snapshot("whole/checkpoints") == before


def test_a_strangers_trunk_runs_no_code_unless_its_config_is_named(cli):
    Path("own.py").write_text("from pathlib import Path\nPath('ran').touch()\ndef keep(row): return row\n")
    tiny.train("trunk", data=CACHED | {"transform": "own.py:keep"}, checkpoint={"every": 3})
    Path("ran").unlink()
    with open("trunk/sources/own.py", "a") as file:
        file.write("# As a stranger has it.\n")
    status, _, said = cli("train", "--train.branch_from", "trunk@3")
    assert status == 2 and "add --config trunk/config.toml" in said and not Path("ran").exists()
    assert cli("train", "--config", "trunk/config.toml", "--train.branch_from", "trunk@3", "--run-dir", "b")[0] == 0
    assert_same_state("b", "trunk")


@pytest.mark.parametrize("data", [CACHED, MIXED | {"stages": {2: {"a": 0}, 5: {"a": 3}}}], ids=["cached", "staged"])
@pytest.mark.slow
def test_a_ramp_and_a_budget_train_each_row_once_and_resume_exactly(data):
    sections = {
        "data": data,
        "train": {"tokens": "0.4k", "batch_size": 6, "batch_ramp": {2: 1, 4: 3}, "micro_batch_size": 2},
    }
    whole = trunk(**sections)
    assert list(map(len, whole)) == [1, 1, 3, 3, 6, 6, 6] and len(set(rows(whole))) == 26  # 25 rows have 400 tokens.
    if "stages" in data:
        assert {row[0] for row in rows(whole[2:5])} == {"s"} and Counter(row[0] for row in rows(whole[5:]))["a"] == 9
    for step in (1, 3, 5):
        assert batches(easylaunch.resume, f"trunk@{step}") == whole[step:]
    tiny.assert_same_bits(tiny.stored("trunk", 7), tiny.stored("trunk", "7.rewound"))
    assert batches(easylaunch.resume, "trunk", train={"tokens": 26 * 16 + 1}) and tiny.record("trunk")["step"] == 8


def test_a_count_of_skipped_batches_means_the_same_steps_when_the_command_is_repeated(whole):
    def skipped(rewind_to=None, overwrite=False, **train):
        resolved = resolve([tiny.TINY], overrides={"train": {"skip_batches": 2, **train}})
        return with_skipped_range(resolved, RunFolder("whole"), rewind_to, overwrite).config.train.skip_batches

    shutil.copytree("whole", "trunk")
    RunFolder("whole").update(rewound_to="best", rewound_step=1, trunk="trunk@4")
    assert skipped("3") == ("4-5",) and skipped("best") == ("2-3",)  # Neither step has a checkpoint now.
    assert skipped(branch_from="trunk") == ("5-6",) and skipped(branch_from="trunk@2") == ("3-4",)
    assert skipped(branch_from="trunk", overwrite=True) == ("7-8",)
