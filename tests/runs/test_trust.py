"""Whose Python runs when a stored run is opened. Each file here notes its name in `ran` when it runs."""

import json
import math
import os
import py_compile
import shutil
import sys
from pathlib import Path

import pytest

import easylaunch
import tiny
from easylaunch.api.training import launch
from easylaunch.config.files import packaged
from easylaunch.data.settings import BYTES_SIZE
from easylaunch.generation.model_ref import find
from easylaunch.jobs.submission import Submission
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import resolve_run

MARK = "open('ran', 'a').write(__file__.rsplit('/', 1)[-1] + ' ')\n"
MODEL = """
import dataclasses
from flax import nnx
from sizes import WIDTH

@dataclasses.dataclass
class Bigram:
    width: int = WIDTH

    def create(self, context):
        size, rngs = context.vocab_size, context.rngs
        return Network(nnx.Embed(size, self.width, rngs=rngs), nnx.Linear(self.width, size, rngs=rngs))

class Network(nnx.Module):
    def __init__(self, embed, head):
        self.embed, self.head = embed, head

    def __call__(self, ids):
        return self.head(self.embed(ids))
"""
OTHERS = """
import dataclasses, numpy, optax, easylaunch

@dataclasses.dataclass
class Zeros:
    note: object = None

    def create(self, context):
        return self

    def on_step_end(self, run):
        run.hook_state["eval_weights"] = {name: 0 * weight for name, weight in run.state.weights.items()}

@dataclasses.dataclass
class Plain:
    lr: float = 0.1

    def create(self, context):
        return optax.sgd(context.schedule)

@dataclasses.dataclass
class Rows:
    seq_len: int = 16

    def create(self, context):
        return [{"input_ids": numpy.arange(17) + n} for n in range(8)]

config = easylaunch.Config(hooks={"zeros": Zeros(note=len)}, optimizer=Plain(), data=Rows())
"""


def ran():
    names = Path("ran").read_text().split() if os.path.exists("ran") else []
    Path("ran").unlink(missing_ok=True)
    for name in [name for name in sys.modules if name.startswith("easylaunch_recipe_") or name == "sizes"]:
        del sys.modules[name]  # As in a new process.
    return names


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`model` has a model of its own; `others` a hook, an optimizer and data. They are trained on first use."""
    return tmp_path_factory.mktemp("trained")


@pytest.fixture
def theirs(trained, monkeypatch):
    """Copies a run here. Its author's record of trusted code is then out of sight."""

    def copy(name):
        if not (trained / name).exists():
            for file, text in {"model.py": MODEL, "sizes.py": "WIDTH = 4", "others.py": OTHERS}.items():
                Path(file).write_text(MARK + text)
            shutil.copy("text.txt", trained)
            data = {"path": str(trained / "text.txt"), "seq_len": 16, "eval_fraction": 0.1}
            files = [] if name == "model" else [tiny.TINY, "others.py"]
            own = {"model": {"type": "model.py:Bigram"}, "data": data} if name == "model" else {}
            flags = {"run_dir": str(trained / name), "train": {"steps": 1, "batch_size": 4}, **own}
            launch(resolve(files, overrides=flags))
            for file in Path().glob("*.py"):
                file.unlink()
        shutil.copytree(trained / name, "theirs")
        monkeypatch.setenv("EASYLAUNCH_CACHE", str(Path("cache").absolute()))
        ran()

    return copy


def edit(old, new):
    text = Path("theirs/config.toml").read_text()
    assert old in text
    Path("theirs/config.toml").write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("name", ["model", "others"])
def test_help_shows_the_stored_values_and_runs_nothing(theirs, cli, name):
    theirs(name)
    for argv in ("generate theirs", "resume theirs", "eval theirs@1", "train --config theirs/config.toml"):
        status, out, err = cli(*argv.split(), "--help")
        assert (status, err, ran()) == (0, "", [])
        assert ("--model.width" if name == "model" else "--hooks.zeros.note") in out


def test_their_model_needs_trust_once_and_again_after_an_edit(theirs, cli):
    theirs("model")
    commands = "generate theirs", "serve theirs", "eval theirs"
    for argv in (*commands, *(f"{one} --config theirs/config.toml" for one in ("config", "plan", "data preview"))):
        status, _, err = cli(*argv.split())
        assert (status, ran()) == (2, []) and "theirs/sources/sizes.py" in err and "--trust-code" in err
    for function in (easylaunch.load, easylaunch.evaluate):
        with pytest.raises(easylaunch.RunError, match="trust_code=True"):
            function("theirs")
    assert cli("generate", "theirs", "--prompt", "a", "--max-tokens", 1, "--trust-code")[0] == 0
    assert ran() == ["model.py", "sizes.py"] and "loss" in easylaunch.evaluate("theirs")
    assert ran() == ["model.py", "sizes.py"]
    Path("theirs/sources/sizes.py").write_text(MARK + "WIDTH = 2 + 2")
    status, _, err = cli("eval", "theirs")
    assert (status, ran()) == (2, []) and "sizes.py" in err and "model.py" not in err


def test_ones_own_run_needs_no_flag_and_resume_names_the_files(theirs, cli):
    theirs("model")
    assert "Running the stored code: theirs/sources/model.py, theirs/sources/sizes.py." in cli("resume", "theirs")[2]
    assert find("theirs", None).resolved.config.model.width == 4
    shutil.rmtree("cache")
    shutil.copytree("theirs/sources", "mine")
    Path("mine/config.toml").write_text(Path("theirs/config.toml").read_text().replace("sources/", "mine/"))
    assert cli("train", "--config", "mine/config.toml", "--run-dir", "theirs")[0] == 0
    assert find("theirs", None).resolved.config.model.width == 4


def test_a_record_that_others_can_write_counts_for_nothing(theirs):
    theirs("model")
    find("theirs", None, trust_code=True)
    Path(f"cache/trusted-{os.getuid()}").chmod(0o777)
    with pytest.raises(easylaunch.RunError, match="not run before"):
        find("theirs", None)


def test_a_hook_an_optimizer_and_data_do_not_run_and_the_hooks_weights_are_used(theirs, cli):
    theirs("others")
    reply = easylaunch.load("theirs").generate([1], max_tokens=1, logprobs=0)
    assert reply.logprobs == pytest.approx([-math.log(BYTES_SIZE)])  # Zero weights make all ids alike.
    text = {"data": {"type": "text", "eval_path": "text.txt"}}
    found = easylaunch.evaluate("theirs", text)
    assert (found["loss"], found["accuracy"]) == (pytest.approx(math.log(BYTES_SIZE)), 0)
    assert easylaunch.evaluate("theirs", text | {"hooks": {"zeros": None}})["loss"] != found["loss"]
    assert cli("export", "theirs", "out")[0] == cli("report", "theirs")[0] == 0
    assert cli("eval", "theirs")[0] == 2 and ran() == []  # This one needs the data's class.


@pytest.mark.parametrize(
    ("old", "new", "file"),
    [
        ("sources/model.py:", "extra.py:", "theirs/extra.py"),
        ("sources/model.py:", "sources/../extra.py:", "theirs/extra.py"),
        ("sources/model.py:", "extra:", "theirs/extra.py"),
        ("sources/model.py:", "extra:", "theirs/sources/extra/__init__.py"),
        ("sources/model.py:", "extra:", "extra.py"),
        ("sources/model.py:Bigram", "this:Zen", "unused.txt"),
        ("width = 4", 'width = { python_object = "x", recipe = "extra.py" }', "theirs/extra.py"),
        ("seed = 0", 'seed = { python_object = "x", recipe = "extra.py" }', "theirs/extra.py"),
        ("seed = 0", 'extends = ["extra.py"]', "theirs/extra.py"),
        ("width = 4", 'attention = "mine"', "theirs/extra.txt"),
        ("", "", "theirs/sources/flax.py"),
    ],
)
def test_trust_in_one_file_opens_no_way_to_another(theirs, cli, old, new, file):
    theirs("model")
    find("theirs", None, trust_code=True)
    ran()
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(MARK)
    edit(old, new)
    record = tiny.record("theirs")
    record["sources"]["extra.txt"] = {"recipe": True}
    Path("theirs/run.json").write_text(json.dumps(record))
    status, out, _ = cli("generate", "theirs")
    assert (status, out, cli("generate", "theirs", "--help")[0], ran()) == (2, "", 0, [])


def test_stored_bytecode_is_not_run_in_place_of_a_trusted_file(theirs):
    theirs("model")
    Path("other.py").write_text("WIDTH = 5")
    cached = f"theirs/sources/__pycache__/sizes.{sys.implementation.cache_tag}.pyc"
    py_compile.compile("other.py", cached, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    find("theirs", None, trust_code=True)
    assert ran() == ["model.py", "sizes.py"]


def test_a_packaged_recipe_is_trusted(theirs):
    theirs("model")
    shutil.rmtree("theirs/sources")
    os.mkdir("theirs/sources")
    shutil.copy(packaged()["custom_model"], "theirs/sources/model.py")
    edit("Bigram", "Window")
    assert find("theirs", None).resolved.config.model.window == 8


@pytest.mark.parametrize("line", ["rank = 0", "hidden_size = 16"])
def test_export_and_a_pretrained_run_take_no_object_from_a_recipe(theirs, cli, line):
    theirs("others")
    edit(
        line, f'{line.split()[0]} = {{ python_object = "x", recipe = "{Path("theirs/sources/others.py").absolute()}" }}'
    )
    assert cli("export", "theirs", "out")[0] == cli("config", "--model.pretrained", "theirs")[0] == 2
    assert ran() == []


def test_the_target_class_of_their_job_does_not_run():
    job = Submission(RunFolder("theirs"))
    files = {"job.json": json.dumps({"name": job.name}), "config.toml": '[submit]\ntype = "sources/mine.py:Mine"'}
    for name, text in (files | {"sources/mine.py": MARK}).items():
        job.folder.write(name, text.encode())
    with pytest.raises(easylaunch.RunError, match="not run before"):
        _ = job.target
    assert ran() == []


BACK_END = """
from easylaunch_kernels import register_backend
from easylaunch_kernels.vanilla import vanilla_attention

def get_config():
    register_backend("mine", vanilla_attention, ["segments"])
    return {"model": {"attention": "mine"}}
"""


def test_a_back_ends_recipe_is_saved_from_python_and_runs_only_to_train(monkeypatch):
    from easylaunch_kernels.backends import BACKENDS

    monkeypatch.setitem(BACKENDS, "mine", None)
    Path("kernel.py").write_text(MARK + BACK_END)
    easylaunch.train(easylaunch.load_config(tiny.TINY, "kernel.py", run_dir="run", train={"steps": 1}))
    Path("kernel.py").unlink()
    del BACKENDS["mine"]
    ran()
    assert find("run", None).resolved.config.model.attention == "auto" and ran() == []
    assert resolve_run(RunFolder("run")).config.model.attention == "mine" and "mine" in BACKENDS
