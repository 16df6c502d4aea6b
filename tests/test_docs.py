"""The manual's commands, settings and links. Most commands need hours or hardware, so they are parsed and resolved."""

import ast
import contextlib
import json
import os
import re
import shlex
import time
import tomllib
from pathlib import Path

import pytest

import easylaunch
import tiny
from easylaunch.cli.commands import COMMANDS
from easylaunch.cli.parser import parse
from easylaunch.config.render import to_toml
from easylaunch.config.units import seconds, token_count
from easylaunch.schema.loading import resolve
from easylaunch.schema.unused_keys import unused_keys

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


def commands():
    lines = (line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines())
    found = {re.sub(r"\s+(#|>|\.\.\.).*", "", line) for line in lines if line.startswith("easylaunch ")}
    return sorted(line for line in found if "study.toml" not in line and "runs/trunk" not in line)  # Those are run.


def leaves(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def is_same(written, printed):
    """Allows for the ways in which a value is normalized: as a number, a duration, an absolute path or a list."""
    if isinstance(written, list) or isinstance(printed, list):
        ours, theirs = (one if isinstance(one, list) else [one] for one in (written, printed))
        return printed is True if not ours else len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    for normalized in (float, seconds, token_count, os.path.abspath):
        with contextlib.suppress(ValueError, TypeError):
            if normalized(written) == normalized(printed):
                return True
    return str(written).lower() == str(printed).lower()


def assert_applied(resolved, written):
    """Each written value is in the printed config, and none is without effect."""
    printed = dict(leaves(tomllib.loads(to_toml(resolved))))
    assert [
        (key, value, printed.get(key)) for key, value in written.items() if not is_same(value, printed.get(key))
    ] == []
    assert list(unused_keys(resolved)) == []


@pytest.mark.slow
@pytest.mark.parametrize("line", commands())
def test_a_command_is_understood(line):
    """Slow, since some fetch their model's config."""
    Path("recipe.py").write_text("config = {}")
    Path("plan.toml").touch()
    Path("checks.py").write_text("def is_json(completions): ...")
    if "branch_from" in line:
        tiny.train("runs/big", train={"steps": 1})
    Path("shakespeare.py").write_bytes((ROOT / "recipes/shakespeare.py").read_bytes())
    Path("sft").mkdir()
    Path("sft/model.safetensors").touch()
    Path("sft/config.json").write_text(json.dumps({"model_type": "llama"}))
    words = shlex.split(line)[1:]
    name = next(name for name in COMMANDS if words[: len(name.split())] == name.split())
    command = parse(name, words[len(name.split()) :])
    assert type(command) is COMMANDS[name]
    if layers := getattr(command, "layers", None):
        resolved = resolve(layers.files, layers.flags)
        written = {flag[2:].replace("-", "_"): list(values) for flag, values in layers.flags}
        for step, size in (pair.split("=") for pair in written.pop("train.batch_ramp", ())):
            written[f"train.batch_ramp.{step}"] = size
        assert_applied(resolved, written)


@pytest.mark.parametrize("block", blocks("toml"), ids=range(len(blocks("toml"))))
def test_a_toml_example_loads(block):
    Path("example.toml").write_text(block)
    Path("base.toml").touch()
    written = tomllib.loads(block)
    written.pop("extends", None)
    assert written
    assert_applied(resolve(["example.toml"]), dict(leaves(written)))


def test_python_examples_name_what_exists():
    for node in (node for block in blocks("python") for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.ImportFrom) and node.module == "easylaunch":
            assert {one.name for one in node.names} <= set(easylaunch.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("el", "easylaunch"):
            assert node.attr in easylaunch.__all__


@pytest.mark.slow
def test_the_first_steps_run_as_written(cli):
    """Only shorter."""
    first = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())[1]
    lines = [shlex.split(line, comments=True)[1:] for line in first.splitlines() if line.startswith("easylaunch ")]
    assert [words[0] for words in lines] == ["train", "generate", "report", "export"]
    for words in lines:
        shorter = ["--train.steps", 2, "--eval.max_batches", 1] if words[0] == "train" else []
        assert cli(*words, *shorter)[0] == 0
    assert tiny.record("first")["step"] == 2 and Path("report.html").exists() and Path("my-model/config.json").exists()


@pytest.mark.slow
def test_the_study_runs_as_written(cli, capsys):
    """Only with a smaller model."""
    page = (ROOT / "docs/study.md").read_text()
    smaller = "\n[model]\nhidden_size = 16\nintermediate_size = 32\nnum_hidden_layers = 2\nnum_attention_heads = 2\n"
    smaller += "num_key_value_heads = 2\n"
    Path("study.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1].replace("= 128", "= 64") + smaller)
    for line in re.findall(r"(?m)^easylaunch (.*)", page):
        status, out, err = cli(*shlex.split(line))
        assert status == 0, err
        if line.startswith("status"):
            assert re.findall(r"(?m)^(\d+) .*weights, optimizer", out) == ["100", "200", "300"]
        if line.startswith("submit"):
            deadline = time.monotonic() + 300
            while {one["status"] for one in json.loads(cli("status", "runs/rates", "--json")[1])} != {"finished"}:
                assert time.monotonic() < deadline
                time.sleep(1)
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})
    assert "train/loss" in capsys.readouterr().out and ">●</span>&nbsp;trunk<" in Path("report.html").read_text()
    assert [tiny.record(f"runs/cool-{step}")["step"] for step in (100, 200, 300)] == [125, 250, 375]
    assert tiny.curve("runs/cool-300", "train/lr")[375] == pytest.approx(3e-3 / 75)
    chats = [tiny.curve(f"runs/{name}", "train/tokens/chats")[300] for name in ("trunk", "more-chats")]
    assert chats[1] > 1.5 * chats[0] and Path("averaged/model.safetensors").exists()
    assert 'skip_batches = ["201-220"]' in Path("runs/trunk/config.toml").read_text()


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", one).lower().replace(" ", "-")
            for one in re.findall("(?m)^#+ (.*)", page.read_text())
        }

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, file, anchor)
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()
    ] == []
