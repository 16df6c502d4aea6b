"""A model with experts trains the same on any mesh, however the batch is split and however uneven the routing."""

import functools

import jax
import numpy as np
import pytest

import easylaunch
import tiny

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KEYS = (
    "train/loss", "train/grad_norm", "train/router_aux_loss", "train/router_z_loss/layer_1", "train/idle_experts",
    "train/expert_load_spread", "eval/loss", "eval/router_aux_loss",
)  # fmt: skip
BIAS = "model.layers.1-2.mlp.gate.e_score_correction_bias"
VARIANTS = {
    "plain": {},
    "crowded": {"model": {"num_experts_per_tok": 1}},
    "qlora": {
        "model": {"quantization": "int8", "attention_sinks": True, "num_experts": 6, "selection_bias_rate": 0.003},
        "lora": {"rank": 2},
    },
    "latent": {
        "model": {"kv_lora_rank": 8, "q_lora_rank": 6, "v_head_dim": 6},
        "optimizer": {"type": "muon", "lr": 1e-3},
    },
}
_references = {}


def rows():
    chance = np.random.default_rng(0)
    return ({"input_ids": chance.integers(264, size=chance.integers(2, 40)).tolist()} for _ in range(100))


def crowd(run):
    """Makes every token choose expert 5."""
    if run.step == 0:
        run.state = run.state.replace(frozen={BIAS: run.state.frozen[BIAS].at[:, 5].set(9.0)})


def sections(variant="plain", mesh=None, micro="auto", **model):
    experts = {"num_experts": 8, "num_hidden_layers": 3, "dense_layers": [0], "num_shared_experts": 1, "mlp_bias": True}
    balancing = {"selection_bias": True, "selection_bias_rate": 0.01, "router_aux_loss_coef": 0.1}
    usual = {
        "model": {"moe_intermediate_size": 8, "dropout": 0.1, **experts, **balancing, **model},
        "data": {"path": tiny.jsonl("rows.jsonl", rows()), "eval_fraction": 0.2, "seq_len": 32},
        "optimizer": {"type": "sgd", "lr": 0.5, "clip_norm": None},
        "train": {"steps": 12, "batch_size": 16, "micro_batch_size": micro},
        "mesh": mesh or {},
        "hooks": {"crowd": tiny.hook(on_start=crowd)} if variant == "crowded" else {},
        "lora": {},
    }
    return {name: table | VARIANTS[variant].get(name, {}) for name, table in usual.items()}


def outcome(name, **settings):
    state = tiny.train(name, **sections(**settings)).state
    return {key: list(tiny.curve(name, key).values()) for key in KEYS}, jax.device_get(state.weights | state.frozen)


def reference(variant):
    if variant not in _references:
        _references[variant] = outcome("reference", variant=variant)
    return _references[variant]


@pytest.mark.parametrize(
    "settings",
    [
        slow({"mesh": {"expert": 4, "fsdp": 2}, "micro": 1}),
        slow({"variant": "crowded", "mesh": {"expert": 4, "tensor": 2}, "micro": 2, "remat": "selective"}),
        slow({"variant": "qlora", "mesh": {"fsdp": 2, "expert": 2, "tensor": 2}, "micro": 2}),  # It cuts each expert.
        slow({"variant": "latent", "mesh": {"data": 2, "expert": 2, "sequence": 2}, "remat": "full"}),
    ],
    ids=str,
)
@pytest.mark.sampled(4)
def test_eight_devices_give_the_run_of_one(settings, devices):
    variant = settings.get("variant", "plain")
    expected_metrics, expected_weights = reference(variant)
    devices(8)
    metrics, weights = outcome("run", **settings)
    assert len(metrics["train/loss"]) == 12 and weights[BIAS].any()
    assert variant != "crowded" or set(metrics["train/idle_experts"]) == {14}
    for key, expected in expected_metrics.items():
        np.testing.assert_allclose(metrics[key], expected, atol=1e-4, rtol=0, err_msg=key)
    for name, expected in expected_weights.items() if variant != "latent" else ():
        np.testing.assert_allclose(weights[name], expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_the_expert_axis_and_so_may_generation(devices):
    expected = reference("plain")[0]["train/loss"]
    devices(8)
    settings = sections(mesh={"expert": 4, "fsdp": 2}, micro=1)
    tiny.train("whole", **settings)
    for name in ("same", "other"):
        assert tiny.train(name, **settings | {"hooks": {"stop": tiny.signal_at(5)}}).status == "stopped"
        tiny.drop_saved_hooks(name)
    easylaunch.resume("same")
    tiny.assert_same_bits(tiny.stored("same", 12), tiny.stored("whole", 12))
    assert tiny.curve("same") == tiny.curve("whole")
    easylaunch.resume("other", mesh={"expert": 8, "fsdp": 1})
    np.testing.assert_allclose(list(tiny.curve("other").values()), expected, atol=1e-4, rtol=0)
    options = {"max_tokens": 6, "temperature": 0}
    spread = easylaunch.load("whole", mesh={"expert": 4, "tensor": 2}).generate("al", **options)
    devices(1)
    assert spread == easylaunch.load("whole").generate("al", **options)
