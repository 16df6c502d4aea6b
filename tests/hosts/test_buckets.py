"""Run folders, data and models in gcp-storage-emulator and moto."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import easylaunch
import tiny
from soaking.servers import servers

pytestmark = pytest.mark.slow
SCRIPTS = str(Path(__file__).parents[2] / "scripts")


@pytest.fixture(scope="module", autouse=True)
def buckets(network, tmp_path_factory):
    with servers(network.enter, tmp_path_factory.mktemp("servers") / "outage"):
        yield


@pytest.fixture
def inside(job):
    """Runs Python that can reach the buckets."""

    def run(code, scheme):
        start = f"import sys; sys.path.insert(0, {os.path.dirname(tiny.__file__)!r})\n"
        start += f"import easylaunch, fsspec, pytest, tiny\nBUCKET = '{scheme}://bucket'\n"
        start += f"files = fsspec.filesystem('{scheme}', use_listings_cache=False)\n"
        done = job(["-c", start + code]).start()
        assert done.wait() == [0], done.said[0]
        return done.said[0]

    return run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a run on a disk, which the first test to need it trains."""
    return tmp_path_factory.mktemp("unbroken") / "run"


KILLER = """
import dataclasses, os

@dataclasses.dataclass
class Killer:
    def create(self, context):
        return self

    def on_step_end(self, run):
        if str(run.step) == os.environ.get("KILL_AT") and run.context.hosts.index == 1:
            os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_train_kill_resume_and_export_on_two_processes(scheme, train, job, inside, workplace, unbroken):
    Path("killer.py").write_text(KILLER)
    run, flags = f"{scheme}://bucket/a run", ["--checkpoint.every", 2, "--checkpoint.keep", 2, "--log.tensorboard"]
    if not unbroken.exists():
        assert train(*flags, "--run-dir", unbroken).wait() == [0, 0]
    before = set(os.listdir())
    killed = train(*flags, "--run-dir", run, "--hooks.killer.type", "killer.py:Killer", KILL_AT="5")
    assert killed.wait() == [1, -9], killed.said
    Path("killer.py").unlink()
    done = job(*[["-m", "easylaunch", "resume", run]] * 2).start()
    assert done.wait() == [0, 0] and "Resuming from step" in done.said[0], done.said
    assert done.said[0].splitlines()[-1] == run
    assert set(os.listdir()) == before - {"killer.py"} and not list(
        Path(os.environ["EASYLAUNCH_CACHE"]).glob("scratch*")
    )
    inside(f"easylaunch.export({run!r}, 'out'); files.get({run!r}, 'copy', recursive=True)", scheme)
    assert tiny.curve("copy") == tiny.curve(unbroken) and tiny.checkpoints("copy") == [4, 6]
    assert {"train.log", "tensorboard", "processes", "sources"} <= set(os.listdir("copy"))
    tiny.assert_same_bits(tiny.stored("copy", 6, "optimizer"), tiny.stored(unbroken, 6, "optimizer"))
    head = load_file("out/model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(head, tiny.stored(unbroken, 6)["lm_head.weight"])


ONE_PROCESS = """
files.put("base", f"{BUCKET}/base", recursive=True)
files.put("docs.jsonl", f"{BUCKET}/docs/0.jsonl")
files.put("docs.jsonl", f"{BUCKET}/held-out/0.jsonl")
files.pipe(f"{BUCKET}/docs/README.md", b"Not data.")
sections = {"model": {"pretrained": f"{BUCKET}/base"}, "lora": {"rank": 2}, "checkpoint": {"every": 3}}
data = {"path": f"{BUCKET}/docs", "eval_path": f"{BUCKET}/held-out/*.jsonl", "streaming": STREAMING}
run = tiny.train(f"{BUCKET}/tuned", **sections, data=data)
assert run.run_dir == f"{BUCKET}/tuned"
local = {"path": "docs.jsonl", "eval_path": "docs.jsonl", "streaming": STREAMING}
same = tiny.train("tuned", **sections | {"model": {"pretrained": "base"}}, data=local)
assert run.metrics["eval/loss"] == same.metrics["eval/loss"]
again = tiny.config(model={"pretrained": f"{BUCKET}/tuned@6"}, data=local)
assert easylaunch.evaluate(None, again)["loss"] == pytest.approx(same.metrics["eval/loss"], abs=1e-5)

files.rm_file(f"{BUCKET}/tuned/checkpoints/6/weights/model.layers.mlp.up_proj.lora_A/c.0.0.0")
files.pipe(f"{BUCKET}/tuned/checkpoints/9/weights/left-by-a-kill", b"!")
assert easylaunch.resume(f"{BUCKET}/tuned", train={"steps": 7}).step == 7
left = {name.rstrip("/").split("/")[-1] for name in files.ls(f"{BUCKET}/tuned/checkpoints")}
assert left == {"3", "6", "6.damaged", "7"}

files.rm_file(f"{BUCKET}/tuned/checkpoints/7/commit_success.txt")
files.pipe(f"{BUCKET}/tuned/notes.txt", b"earlier")
note = tiny.hook(on_end=lambda run: (run.folder / "notes.txt").write_text((run.folder / "notes.txt").read_text() + "!"))
easylaunch.resume(f"{BUCKET}/tuned", train={"steps": 8}, hooks={"note": note})
assert files.exists(f"{BUCKET}/tuned/checkpoints/7.damaged") and files.cat(f"{BUCKET}/tuned/notes.txt") == b"earlier!"

rival = tiny.hook(on_step_end=lambda run: files.pipe(f"{BUCKET}/tuned/.lock", b"process 7 on rival"))
with pytest.raises(easylaunch.RunError, match="taken over by process 7 on rival"):
    easylaunch.resume(f"{BUCKET}/tuned", train={"steps": 9}, hooks={"rival": rival, "note": "none"})
assert not files.exists(f"{BUCKET}/tuned/checkpoints/9")
with pytest.raises(easylaunch.UsageError, match="no such file or bucket"):
    tiny.train(f"{BUCKET}-absent/run")
"""


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_data_and_models_come_from_buckets_and_damage_and_rivals_show(scheme, inside):
    easylaunch.export(tiny.train("first").run_dir, "base")
    tiny.jsonl("docs.jsonl", [{"text": line} for line in Path("text.txt").read_text().splitlines()])
    said = inside(ONE_PROCESS.replace("STREAMING", str(scheme == "gs")), scheme)
    assert "It is kept as checkpoints/6.damaged, and the run goes on from step 3" in said


@pytest.mark.exhaustive
def test_a_short_soak():
    command = [sys.executable, "-m", "soaking", "--faults", "3", "--storage", "disk"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": SCRIPTS})
    assert done.returncode == 0 and "bit for bit" in done.stdout, done.stdout + done.stderr
