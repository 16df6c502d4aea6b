"""What every type of model keeps to."""

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from pictures import MODELS, sections


def train(kind, run_dir, **changes):
    return easylaunch.train(sections(kind, **changes) | {"run_dir": run_dir})


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sampled(2)
def test_it_resumes_bit_for_bit_agrees_on_8_devices_and_starts_from_its_export(kind, devices):
    sgd = {"type": "sgd", "lr": 0.2, "b1": 0.5}
    whole = train(kind, "whole", optimizer=sgd)
    assert train(kind, "cut", optimizer=sgd, hooks={"stop": tiny.signal_at(2)}).status == "stopped"
    tiny.assert_same_bits(easylaunch.resume("cut", hooks=None).state.weights, whole.state.weights)

    again = sections(kind) | {"model": {"pretrained": str(easylaunch.export("whole", "out"))}}
    assert easylaunch.evaluate(config=again)["loss"] == pytest.approx(whole.metrics["eval/loss"], abs=1e-5)

    devices(8)
    spread = train(
        kind,
        "spread",
        optimizer=sgd,
        mesh={"data": 2, "tensor": 2},
        train={"micro_batch_size": 1},
        model={"remat": "selective"},
    )
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        assert tiny.curve("spread", key) == pytest.approx(tiny.curve("whole", key), abs=1e-5)
    for name, weight in jax.device_get(whole.state.weights).items():
        np.testing.assert_allclose(spread.state.weights[name], weight, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.type mamba --mesh.sequence 2", "mesh.sequence cannot split mamba's tokens"),
        ("--model.type rwkv --model.attention flash", "unknown key model.attention"),
        ("--model.type image --data.type text", "model.type image needs data.type image_pairs"),
        ("--objective.type flow", "objective.type flow needs model.type image and data.type image_pairs"),
        ("--model.type vision_language --model.image_size 48", "a multiple of patch_size × scale_factor"),
    ],
)
def test_what_does_not_go_together_is_refused(cli, flags, message):
    status, _, said = cli("config", *flags.split())
    assert status == 2 and message in said


def test_a_pretrained_model_sets_the_type_unless_that_is_given_beside_it(cli, workplace):
    (workplace / "base").mkdir()
    (workplace / "base/model.safetensors").touch()
    # The keys that the published Mamba models have kept from their own code.
    (workplace / "base/config.json").write_text(
        '{"model_type": "mamba", "hidden_size": 32, "d_model": 32, "d_inner": 64, "n_layer": 32, "rms_norm": true,'
        '"fused_add_norm": true, "pad_vocab_size_multiple": 8, "ssm_cfg": {}, "time_step_rank": "auto", "expand": 3}'
    )
    (workplace / "lower.toml").write_text('[model]\ntype = "transformer"\nattention = "vanilla"\nremat = "full"')
    for names in ([], ["lower.toml"]):
        model = easylaunch.load_config(*names, model={"pretrained": "base", "state_size": 16}).model
        assert (type(model), model.intermediate_size, model.time_step_rank) == (easylaunch.Mamba, 96, 2)
    assert model.remat == "full"
    assert "model.type is rwkv, but" in cli("config", "--model.pretrained", "base", "--model.type", "rwkv")[2]
    assert "contradicts" in cli("config", "--model.pretrained", "base", "--model.state_size", 3)[2]
