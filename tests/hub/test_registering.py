"""A family that a recipe registers."""

import json
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.models.families import FAMILIES
from reference import CONFIGS, load_model, our_logits, save_model, their_logits

RECIPE = """
import easylaunch

easylaunch.register_family(
    "gemma",
    "GemmaForCausalLM",
    like="llama",
    defaults={"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
    fixed={"norm_type": "rms_offset", "scale_embeddings": True},
)
config = {}
"""


@pytest.fixture(autouse=True)
def _forget_registrations():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.mark.slow
def test_it_trains_and_its_run_resumes_and_exports_without_the_recipe(cli, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gemma", {"head_dim": 10})
    model = save_model("gemma", "base")
    flags = "--model.pretrained base --data.path text.txt --data.seq_len 16 --train.steps 1 --optimizer.lr 0.03"
    assert "easylaunch.register_family('gemma', 'GemmaForCausalLM'" in cli("train", *flags.split())[2]
    Path("gemma.py").write_text(RECIPE)
    assert cli("train", "--config", "gemma.py", "--run-dir", "run", *flags.split())[0] == 0
    assert np.abs(our_logits(model={"pretrained": "base"}) - their_logits(model)).max() < 1e-4
    Path("gemma.py").unlink()
    Path("base").rename("away")
    for command in ("resume run --train.steps 3", "generate run --prompt a --max-tokens 2", "export run out"):
        del FAMILIES["gemma"]
        status, _, said = cli(*command.split())
        assert status == 0, said
    Path("away").rename("base")
    del FAMILIES["gemma"]
    assert cli("train", "--config", "run/config.toml", "--run-dir", "fork", "--train.fork_from", "run")[0] == 0
    easylaunch.register_family("gemma", "GemmaForCausalLM", module_names={"mlp": "ffn"})
    assert "is now registered with other" in cli("export", "run", "other")[2]
    del FAMILIES["gemma"]
    assert np.abs(our_logits("run") - their_logits(load_model("out"))).max() < 1e-4


def test_its_names_and_its_own_keys_and_code_come_back_in_an_export():
    import safetensors.numpy

    tiny.train("first", train={"steps": 1})
    base = easylaunch.export("first", "base")
    config = json.loads((base / "config.json").read_text())
    config["d_model"] = config.pop("hidden_size")
    config |= {
        "model_type": "mine",
        "architectures": ["Mine"],
        "kernel": "fast",
        "auto_map": {"AutoModel": "mine.Mine"},
    }
    (base / "config.json").write_text(json.dumps(config))
    (base / "mine.py").write_text("raise SystemExit")
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    weights = {name.replace(".mlp.", ".ffn."): one for name, one in weights.items()} | {"probe.w": np.arange(3.0)}
    safetensors.numpy.save_file(weights, base / "model.safetensors")
    options = {"key_names": {"hidden_size": "d_model"}, "module_names": {"mlp": "ffn"}, "untrained": r"probe\."}
    easylaunch.register_family("mine", "Mine", ignored_keys=["kernel"], **options)
    tiny.train(model={"pretrained": "base"}, optimizer={"lr": 0}, train={"steps": 1})
    out = easylaunch.export("run", "out")
    tiny.assert_same_bits(safetensors.numpy.load_file(out / "model.safetensors"), weights)
    assert json.loads((out / "config.json").read_text()) == config and (out / "mine.py").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "is built in"),
        ("mine", {"like": "mamba"}, "no family of text models"),
        ("mine", {"fixed": {"qk_nrom": True}}, "Did you mean qk_norm"),
        ("mine", {"key_names": {"qk_norm": "use_qk_norm"}}, "Add it to defaults"),
        ("mine", {"renames": {"(": ""}}, "regular expressions"),
        ("mine", {"fixed": {"qk_norm": object()}}, "what JSON can hold"),
    ],
)
def test_a_faulty_registration_is_refused(name, options, message):
    with pytest.raises(easylaunch.ConfigError, match=message):
        easylaunch.register_family(name, "Mine", **options)


def test_a_family_is_like_a_built_in_one():
    easylaunch.register_family("mine", "Mine")
    with pytest.raises(easylaunch.ConfigError, match="no family of text models"):
        easylaunch.register_family("second", "Second", like="mine")
