import json
import os
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import easylaunch
import tiny
from easylaunch.hub.configs import canonical_architecture, read_config, write_config
from easylaunch.hub.files import ModelFiles
from easylaunch.hub.pretrained import open_pretrained
from easylaunch.reporting.log import Log
from reference import our_model

pytestmark = pytest.mark.usefixtures("made")
BASE = {"pretrained": "base"}


def edit(**changes):
    file = Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, "model_type 'jamba' is not implemented"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "remote code"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic' is not implemented"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "alpha": 1}}, "alpha"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not implemented for llama"),
        ({"quantization_config": {"bits": 4}}, "weights are quantized"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    edit(**changes)
    with pytest.raises(easylaunch.ConfigError, match=f"base/config.json: .*{message}"):
        tiny.config(model=BASE)


def test_an_unknown_option_can_be_waved_through():
    edit(made_by="me", switched_off=False)
    assert tiny.config(model=BASE | {"ignore_options": "made_by"}).model.family == "llama"


def test_both_layouts_of_a_config_mean_the_same():
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    old = read_config({"model_type": "llama", "rope_theta": 5e5, "rope_scaling": rope}, "old")
    new = read_config({"model_type": "llama", "rope_parameters": rope | {"rope_theta": 5e5}}, "new")
    assert old == new
    assert (old.rope_theta, old.rope_scaling.original_max_position_embeddings) == (5e5, 64)
    listed = {"model_type": "mistral", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    assert read_config(listed | {"architectures": ["MistralForCausalLM"]}, "listed").windows == (None, 4096)
    gemma = read_config({"model_type": "gemma3_text", "sliding_window_pattern": 6, "sliding_window": 512}, "gemma")
    assert gemma.windows == ((512,) * 5 + (None,)) * 4 + (512, 512)


def test_a_shape_that_no_family_has_is_written_as_our_own():
    shape = tiny.config(model={"attn_logit_softcapping": 5, "max_position_embeddings": 16}).model
    family, config = write_config(shape)
    assert family == "easylaunch"
    assert canonical_architecture(read_config(json.loads(json.dumps(config)), "own")) == canonical_architecture(shape)


def test_a_shape_key_may_repeat_the_model_but_not_contradict_it():
    assert tiny.config(model=BASE).data.tokenizer == os.path.abspath("base")
    with pytest.raises(
        easylaunch.ConfigError, match="model.rope_theta = 5.0 contradicts model.pretrained, which has 10000"
    ):
        tiny.config(model=BASE | {"rope_theta": 5})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda weights: weights.update({"score.weight": np.ones(2)}), "score.weight is unexpected"),
        (lambda weights: weights.update({"model.norm.weight": np.ones(2)}), r"is \(2,\), not \(16,\)"),
        (lambda weights: weights.update({"model.norm.weight": np.ones(16, np.int8)}), "quantized"),
        (lambda weights: edit(tie_word_embeddings=True), "lm_head.weight differs from the embedding"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    weights = load_file("base/model.safetensors")
    change(weights)
    save_file(weights, "base/model.safetensors")
    with pytest.raises(easylaunch.ConfigError, match=message):
        our_model(model=BASE)


def test_pickled_and_damaged_weights_are_refused(cli):
    os.truncate("base/model.safetensors", 3000)
    status, _, error = cli("train", "--config", tiny.TINY, "--model.pretrained", "base")
    assert (status, "model.safetensors is damaged" in error, os.path.exists("runs")) == (2, True, False)
    os.rename("base/model.safetensors", "base/pytorch_model.bin")
    with pytest.raises(easylaunch.ConfigError, match="Pickled weights"):
        tiny.train(model={"pretrained": "base"})


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(easylaunch.ConfigError, match="owner/model is gated.*hf auth login"):
        tiny.config(model={"pretrained": "owner/model"})


def test_an_outage_of_the_hub_is_not_taken_for_a_missing_file(monkeypatch):
    import huggingface_hub

    def fail(*_, **__):
        cause = OSError()
        cause.response = types.SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    status = 404
    assert ModelFiles("owner/model", None).table("generation_config.json") is None
    for status in (429, 503, None):  # noqa: B007
        with pytest.raises(easylaunch.StorageError, match="generation_config.json is out of reach"):
            ModelFiles("owner/model", None).table("generation_config.json")


def cached_offline(monkeypatch, without):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    cached, commit = Path("hub/models--owner--model"), "a" * 40
    shutil.copytree("base", cached / "snapshots" / commit, ignore=shutil.ignore_patterns(without))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    return cached, commit


@pytest.mark.parametrize(("without", "what"), [("*.safetensors", "weights"), ("config.json", "config.json")])
def test_offline_files_that_were_never_fetched_are_not_blamed_on_the_model(monkeypatch, without, what):
    cached_offline(monkeypatch, without)
    with pytest.raises(easylaunch.ConfigError, match=f"cache holds no {what} of owner/model.*without HF_HUB_OFFLINE"):
        open_pretrained("owner/model").tensors()


def test_offline_a_tokenizer_that_was_never_fetched_is_not_replaced_by_bytes(monkeypatch):
    cached, commit = cached_offline(monkeypatch, "tokenizer*")
    model = {"pretrained": "owner/model"}
    with pytest.raises(easylaunch.DataError, match="owner/model does not load.*without HF_HUB_OFFLINE"):
        easylaunch.Context(tiny.config(model=model), Log("none")).tokenizer  # noqa: B018
    assert tiny.config(model=model, data={"tokenizer": "bytes"}).data.tokenizer == "bytes"
    # The hub's client records a file that the hub has denied having.
    (cached / ".no_exist" / commit).mkdir(parents=True)
    (cached / ".no_exist" / commit / "tokenizer_config.json").touch()
    assert tiny.config(model=model).data.tokenizer == "bytes"


def test_shards_hold_the_files_values_on_any_mesh(devices):
    devices(8)
    easylaunch.export("first", "sharded", max_shard_size="4KB", dtype="bfloat16")
    layout, weights = our_model(model={"pretrained": "sharded"}, mesh={"data": 2, "tensor": 2})
    assert weights["lm_head.weight"].addressable_shards[0].data.shape == (132, 8)
    assert {weight.dtype.name for weight in weights.values()} == {"float32"}
    expected = {name: x.astype("bfloat16").astype("float32") for name, x in load_file("base/model.safetensors").items()}
    tiny.assert_same_bits(layout.unstack({name: np.asarray(x) for name, x in weights.items()}), expected)


def test_a_full_run_goes_on_and_exports_without_its_base_but_not_from_another(capsys):
    edit(attention_dropout=0.1)
    tiny.train(model=BASE, train={"steps": 2})
    assert "dropout (attention_dropout 0.1) is not used" in capsys.readouterr().err
    shutil.rmtree("base")
    assert easylaunch.resume("run", train={"steps": 3}).step == 3
    easylaunch.export("run", "other")
    with pytest.raises(easylaunch.RunError, match="not those that the run started from"):
        easylaunch.resume("run", model={"pretrained": "other"}, train={"steps": 4})


@pytest.mark.slow
def test_norm_weights_of_a_bfloat16_checkpoint_move_at_a_small_rate():
    easylaunch.export("first", "narrow", dtype="bfloat16")
    state = tiny.train(model={"pretrained": "narrow"}, optimizer={"lr": 1e-5}, train={"steps": 100}).state
    before = load_file("narrow/model.safetensors")["model.norm.weight"].astype("float32")
    assert (np.asarray(state.weights["model.norm.weight"]) != before).all()
