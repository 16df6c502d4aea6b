"""The number of processes changes nothing."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import easylaunch
import tiny
from local_tasks import of_each_kind

pytestmark = pytest.mark.slow

EVERY_KIND = """
import gc, json, sys
import numpy as np
import easylaunch
from easylaunch.data.streaming import streams

sys.path.insert(0, sys.argv[1])
import tiny

def keep(run):
    assert gc.isenabled() == (run.context.hosts.count == 1)
    rows = {key: array for key, array in run.batch.items() if key != "reference"}  # That is computed, and rounded.
    np.savez(f"{run.folder}-{run.step}-{run.context.hosts.index}.npz", **rows)

read, cursors = streams._Reader._read, set()
streams._Reader._read = lambda self, start: cursors.add(self.index) or read(self, start)
for name, sections in json.loads(sys.argv[3]).items():
    cursors.clear()
    samples = {"look": {"type": "samples", "max_tokens": 8}} if name == "chat" else {}
    tiny.train(f"{name}-{sys.argv[2]}", **sections, hooks={"keep": tiny.hook(on_step_end=keep)} | samples)
assert gc.isenabled()
print("cursors", sorted(cursors))
"""


def write_data():
    chance = random.Random(0)

    def words(most):
        return "".join(chance.choices("abcdef ", k=chance.randint(2, most)))

    Path("shards").mkdir()
    for number in range(16):
        tiny.jsonl(f"shards/{number}.jsonl", [{"text": words(40)} for _ in range(5)])
    tiny.jsonl("chats.jsonl", [{"prompt": words(5), "completion": words(6)} for _ in range(60)])
    tiny.jsonl("pairs.jsonl", [{"prompt": words(5), "chosen": words(6), "rejected": words(6)} for _ in range(30)])
    tiny.jsonl("five.jsonl", [{"text": "row " + "x" * number} for number in range(5)])
    tiny.jsonl("one.jsonl", [{"prompt": "a", "completion": "b"}])


SOURCES = {"web": {"path": "shards", "streaming": True, "cursors": 2, "weight": 2}, "chat": {"path": "chats.jsonl"}}
KINDS = {
    "text": {"data": {"eval_path": "five.jsonl", "packing": False}, "mesh": {"data": -1}, "model": {"dropout": 0.1}},
    "chat": {"data": {"path": "chats.jsonl", "eval_path": "one.jsonl"}, "mesh": {"tensor": 2}},
    "preference": {
        "data": {"path": "pairs.jsonl", "eval_fraction": 0.1},
        "train": {"steps": 12, "memory_limit": "1GB"},
    },
    "mixed": {"data": {"type": "mix", "sources": SOURCES, "eval_fraction": 0.2}},
    "streamed": {"data": {"path": "shards", "streaming": True, "shuffle_buffer": 12}},
}


def test_one_two_and_four_processes_give_the_same_batches_and_losses(job):
    write_data()
    shared = {"train": {"steps": 12}, "optimizer": {"lr": 1e-3}, "model": {"attention": "vanilla"}}
    shared["model"] |= {"num_hidden_layers": 1, "scan_layers": False}
    names = {1: [*KINDS], 2: ["chat", "preference", "mixed"], 4: ["text", "chat", "streamed"]}
    for count, devices in ((1, 2), (2, 2), (4, 1)):
        kinds = json.dumps({name: shared | KINDS[name] for name in names[count]})
        done = job(*[["-c", EVERY_KIND, Path(tiny.__file__).parent, count, kinds]] * count, devices=devices).start()
        assert done.wait(900) == [0] * count, done.said
    assert [re.search(r"cursors (\[.*)", said)[1] for said in done.said] == ["[0]", "[1]", "[2]", "[3]"]
    for name, count in [(name, size) for size in (2, 4) for name in names[size]]:
        for key in ("train/loss", "eval/loss", "train/tokens", "eval/tokens", "eval/loss/chat"):
            assert tiny.curve(f"{name}-{count}", key) == pytest.approx(tiny.curve(f"{name}-1", key), abs=1e-4)
        assert len(tiny.curve(f"{name}-{count}")) == 12
        # Two neighbours along `tensor` have the same rows.
        readers = range(0, count, 2 if (name, count) == ("chat", 4) else 1)
        for step in range(1, 13):
            parts = [np.load(f"{name}-{count}-{step}-{index}.npz") for index in readers]
            for key, whole in np.load(f"{name}-1-{step}-0.npz").items():
                np.testing.assert_array_equal(np.concatenate([part[key] for part in parts]), whole)
    samples = {re.search("Sample at.*", Path(f"chat-{count}/train.log").read_text())[0] for count in (1, 2, 4)}
    assert len(samples) == 1
    assert tiny.curve("text-4", "eval/tokens") == {12: sum(5 + number for number in range(5))}


# A collective waits only so long for a host, so none may start until all have read their weights.
SLOW_DISK = """
import os, time
from easylaunch.build import weights
from easylaunch.training import trainer

load, create = weights.load_weights, trainer.build_evaluator

def slowly(context, *arguments):
    time.sleep(context.hosts.index)
    loaded = load(context, *arguments)
    open(f"loaded-{context.hosts.index}", "w").close()
    return loaded

def checked(*arguments):
    assert os.path.exists("loaded-0") and os.path.exists("loaded-1")
    return create(*arguments)

weights.load_weights, trainer.build_evaluator, config = slowly, checked, {}
"""


def test_a_run_stopped_on_two_processes_is_finished_on_three_devices_of_one(train, job, devices):
    write_data()
    sections = {"data": {"path": "shards", "streaming": True, "shuffle_buffer": 12}, "optimizer": {"lr": 1e-3}}
    tiny.train("whole", **sections, train={"steps": 100, "batch_size": 12})
    flags = "--data.path shards --data.streaming --data.shuffle_buffer 12 --optimizer.lr 1e-3 --train.steps 100"
    first = train(*flags.split(), "--train.batch_size", 12, "--log.all_hosts", "--log.tensorboard", devices=2)
    first.until(lambda: "step   3/" in first.said[0])
    first.processes[1].terminate()
    assert first.wait() == [75, 75], first.said
    (step,) = tiny.checkpoints()
    assert (
        3 < step < 100
        and tiny.record()["status"] == "stopped"
        and "distributed" not in Path("run/config.toml").read_text()
    )
    own = [json.loads(line) for line in Path("run/processes/1.jsonl").read_text().splitlines()]
    assert [line["step"] for line in own] == list(range(1, step + 1))
    assert "perf/step_s" in own[0] and "train/loss" not in own[0] and any(Path("run/tensorboard/process-1").iterdir())
    assert f"Stopped by SIGTERM at step {step}" in Path("run/processes/1.log").read_text()
    assert "step" not in first.said[1]
    devices(3)
    assert easylaunch.resume("run").status == "finished"
    assert tiny.curve() == pytest.approx(tiny.curve("whole"), abs=1e-4)
    assert tiny.curve(key="train/tokens") == tiny.curve("whole", "train/tokens")

    Path("slow_disk.py").write_text(SLOW_DISK)
    words = ["-m", "easylaunch", "eval", "run", "--data.eval_path", "five.jsonl", "--config", "slow_disk.py"]
    assert (scored := job(words, words).start()).wait() == [0, 0], scored.said
    alone = easylaunch.evaluate("run", {"data": {"eval_path": "five.jsonl"}})
    assert json.loads(scored.said[0].splitlines()[-1]) == pytest.approx(alone, rel=1e-5)
    assert job(*[["-m", "easylaunch", "export", "run", "out"]] * 2).start().wait() == [0, 0]
    head = load_file("out/model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(head, tiny.stored("run", 100)["lm_head.weight"])


RAMP_AND_STAGES = """
import os, sys
import numpy as np

sys.path.insert(0, sys.argv[1])
import tiny

def keep(run):
    np.save(f"{run.folder}-{run.step}-{run.context.hosts.index}-of-{run.context.hosts.count}.npy", run.batch["targets"])
    if run.step == int(sys.argv[3]):
        run.context.hosts.all_gather_object("written")
        os.kill(os.getpid(), 9)

sources = {"a": {"path": "a", "streaming": True, "cursors": 4, "shuffle_buffer": 16}, "b": {"path": "b.jsonl"}}
data = {"sources": {name: one | {"packing": False} for name, one in sources.items()}}
data["stages"] = {5: {"b": 3}, 8: {"a": 0}}
train = {"tokens": 1000, "batch_size": 8, "batch_ramp": {3: 2, 6: 6}}
checkpoint = {"every": 2, "asynchronous": False}
tiny.train(sys.argv[2], data=data, train=train, checkpoint=checkpoint, hooks={"keep": tiny.hook(on_step_end=keep)})
"""


def test_a_ramp_and_stages_give_the_same_batches_on_one_process_and_on_two_across_a_kill(job):
    Path("a").mkdir()
    for number in range(4):
        tiny.jsonl(f"a/{number}.jsonl", [{"text": f"a{number} {row}"} for row in range(30)])
    tiny.jsonl("b.jsonl", [{"text": f"b {row}"} for row in range(60)])
    for name, count, killed_at in (("whole", 1, 0), ("broken", 2, 5), ("broken", 2, 0)):
        words = ["-c", RAMP_AND_STAGES, Path(tiny.__file__).parent, name, killed_at]
        done = job(*[words] * count).start()
        assert (done.wait() == [0] * count) == (not killed_at), done.said
    whole = [np.load(f"whole-{step}-0-of-1.npy") for step in range(1, 12)]
    assert list(map(len, whole)) == [2] * 3 + [6] * 3 + [8] * 5 and tiny.record("broken")["step"] == 11
    assert len(np.unique(np.concatenate(whole), axis=0)) == 64
    for step, batch in enumerate(whole, 1):
        np.testing.assert_array_equal(np.concatenate([np.load(f"broken-{step}-{n}-of-2.npy") for n in (0, 1)]), batch)
    assert tiny.curve("broken") == pytest.approx(tiny.curve("whole"), abs=1e-4)


REWARD = """
import json, os, signal, sys

def seen(completion_ids, number, trainer_state):
    with open(os.environ["SEEN"], "a") as file:
        file.writelines(json.dumps([trainer_state.global_step, *one]) + "\\n" for one in zip(number, completion_ids))
    if trainer_state.global_step == 2 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(ids) % 7 for ids in completion_ids]
"""


def test_one_process_and_two_draw_the_same_replies_and_a_kill_changes_no_bit(job):
    Path("reward.py").write_text(REWARD)
    tiny.jsonl("prompts.jsonl", [{"prompt": "a" * (1 + n % 4), "number": n} for n in range(20)])
    flags = (
        "--data.path prompts.jsonl --data.max_completion_length 4 --objective.rewards reward.py:seen --train.steps 4"
    )
    flags += " --objective.num_generations 2 --model.attention vanilla --model.num_hidden_layers 1"
    flags += " --checkpoint.every 1 --checkpoint.no-asynchronous --data.eval_fraction 0.1"

    def train(name, processes):
        words = ["-m", "easylaunch", "train", "--config", tiny.TINY, "--run-dir", name, *flags.split()]
        started = job(*[words] * processes, devices=2 // processes, SEEN=f"{name}.seen").start()
        return started.wait(), sorted(set(Path(f"{name}.seen").read_text().splitlines()))

    (_, alone), (statuses, together) = train("one", 1), train("two", 2)
    assert statuses == [0, 0] and alone == together and len(alone) == (4 * 4 + 2) * 2
    Path("kill").touch()
    assert train("killed", 1)[0] == [-9] and train("killed", 1) == ([0], alone)
    tiny.assert_same_bits(tiny.stored("killed", 4), tiny.stored("one", 4))


def test_two_processes_give_the_scores_of_one(train):
    tasks = of_each_kind(".", lambda prompt: "?")
    Path("judge.py").write_text("def total(completion_ids):\n    return [sum(ids) for ids in completion_ids]")
    prompts = tiny.jsonl("prompts.jsonl", [{"prompt": "a" * length} for length in range(1, 4)])
    settings = {"tasks": tasks, "max_length": 64, "metrics": ["judge.py:total"], "max_tokens": 4}
    Path("scores.json").write_text(json.dumps({"eval": settings | {"prompts": prompts}}))
    assert train("--config", "scores.json", "--train.steps", "2").wait() == [0, 0]
    (logged,) = [line for line in tiny.lines() if "eval/words/acc" in line]
    alone = {f"eval/{key}": value for key, value in easylaunch.evaluate("run").items()}
    assert {"eval/reply/exact_match", "eval/prose/bits_per_byte", "eval/replies/total"} <= alone.keys()
    assert {key: logged[key] for key in alone} == pytest.approx(alone, rel=1e-4)
