"""The router and the experts, against a token-by-token computation in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import easylaunch
import tiny
from easylaunch import nn
from easylaunch.build.model import build_model
from easylaunch.models import experts_choice, reports
from easylaunch.models.quantization import FORMATS
from easylaunch.models.stack_names import layers_in, ranges_name
from easylaunch.objectives.terms import _valid_tokens
from easylaunch_kernels import grouped
from reference import our_model

X = np.random.default_rng(0).normal(size=(2, 9, 16)).astype("f")
ALL_VALID = nn.Tokens(np.ones((2, 9), bool))


def layer_of(**settings):
    config = tiny.config(model={"num_experts": 6, "initializer_range": 0.4, **settings}).model
    return config, nn.MixtureOfExperts(config, "plain", nnx.Rngs(0))


@jax.jit
def run(layer, x, valid=ALL_VALID.valid, segments=None):
    with reports.collecting() as reported:
        return layer(x, nn.Tokens(valid, segments=segments)), reported


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def one_token(config, layer, x):
    def score(logits):
        return np.exp(logits) / np.exp(logits).sum() if config.router_scores == "softmax" else sigmoid(logits)

    def mlp(module, *index):
        gate, up, down = (
            np.asarray(one.weight[...])[index] for one in (module.gate_proj, module.up_proj, module.down_proj)
        )
        return down @ (gate @ x * sigmoid(gate @ x) * (up @ x))

    logits = np.asarray(layer.gate.weight[...]) @ x
    ranking = logits if config.top_k_first else score(logits)
    ranking = ranking + (np.asarray(layer.gate.e_score_correction_bias[...]) if config.selection_bias else 0)
    groups = sorted(np.split(np.arange(6), config.n_group), key=lambda group: -np.sort(ranking[group])[-2:].sum())
    chosen = sorted(np.concatenate(groups[: config.topk_group]), key=lambda one: -ranking[one])
    chosen = chosen[: config.num_experts_per_tok]
    gates = score(logits[chosen]) if config.top_k_first else score(logits)[chosen]
    gates = config.routed_scaling_factor * gates / (gates.sum() if config.norm_topk_prob else 1)
    routed = sum(gate * mlp(layer.experts, one) for gate, one in zip(gates, chosen, strict=True))
    return routed + (mlp(layer.shared_experts) if config.num_shared_experts else 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_experts_per_tok": 1},
        {"top_k_first": True, "selection_bias": True, "norm_topk_prob": False, "num_experts_per_tok": 3},
        {"router_scores": "sigmoid", "selection_bias": True, "n_group": 2, "topk_group": 1}
        | {"routed_scaling_factor": 2.5, "num_shared_experts": 2},
    ],
    ids=str,
)
def test_each_token_gets_its_chosen_experts(settings):
    config, layer = layer_of(**settings)
    if config.selection_bias:
        layer.gate.e_score_correction_bias[...] = jnp.linspace(-0.5, 0.5, 6)
    expected = [[one_token(config, layer, x) for x in row] for row in X]
    np.testing.assert_allclose(run(layer, X)[0], expected, atol=2e-5)


def test_padding_and_packing_change_no_loss_and_no_load():
    _, layer = layer_of()
    packed = run(layer, X[:1], np.arange(9)[None] < 8, np.repeat([1, 2, 0], [5, 3, 1])[None])[1]
    apart = X.copy()
    apart[1, :3] = X[0, 5:8]
    padded = run(layer, apart, np.arange(9) < np.array([[5], [3]]))[1]
    assert len(packed) == 3 and all(count == 8 for _, count in packed.values())
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-5), packed, padded)


def test_padding_is_what_follows_a_documents_last_trained_token():
    mask, segments = np.array([[0, 1, 0, 0, 0, 1, 0, 0]], bool), np.array([[1, 1, 1, 2, 2, 2, 0, 0]])
    assert _valid_tokens({"inputs": 0, "mask": mask, "segments": segments}).tolist() == [[1, 1, 0, 1, 1, 1, 0, 0]]
    assert _valid_tokens({"inputs": 0, "mask": mask}).tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]


@pytest.mark.slow
def test_the_balance_loss_is_that_of_transformers_for_each_document():
    import torch
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    _, layer = layer_of(num_hidden_layers=1, router_aux_loss_coef=0.5, router_z_loss_coef=0.25)
    logits = torch.tensor(X @ np.asarray(layer.gate.weight[...]).T)
    found = reports.metrics(run(layer, X)[1])
    balance = np.mean([load_balancing_loss_func((row,), 6, 2) for row in logits])
    assert found["router_aux_loss"] == pytest.approx(0.5 * balance, rel=1e-5)
    assert found["router_z_loss"] == pytest.approx(0.25 * float(logits.logsumexp(-1).square().mean()), rel=1e-5)


def test_the_loads_metrics():
    load = {
        reports.Key("expert_load", "expert_load", (3, 5)): (np.array([[2, 2, 2, 2], [4, 4, 0, 0]]), np.array([4, 4]))
    }
    found = reports.metrics(load)
    assert (found["idle_experts"], found["expert_load_max"], found["expert_load_spread"]) == (2, 2, 0.5)
    assert (found["idle_experts/layer_3"], found["expert_load_spread/layer_5"]) == (0, 1)


def test_decoding_a_quantized_layer_converts_only_the_chosen_experts():
    _, layer = layer_of(moe_intermediate_size=8)
    for linear in (layer.experts.gate_proj, layer.experts.up_proj, layer.experts.down_proj):
        linear.quantize(FORMATS["nf4"])
    one = run.trace(layer, X[:1, :1], np.ones((1, 1), bool))
    assert "f32[2,8,16]" in str(one.jaxpr) and "f32[6,8,16]" not in str(one.jaxpr)
    np.testing.assert_allclose(run(layer, X[:1, :1], np.ones((1, 1), bool))[0], run(layer, X)[0][:1, :1], atol=1e-5)


@pytest.mark.slow
def test_a_run_moves_the_selection_bias_by_the_whole_batchs_load_and_muon_sees_each_expert():
    model = {"num_experts": 4, "selection_bias": True, "num_hidden_layers": 2, "mlp_bias": True}
    seen = []

    def look(run):
        seen.append(jax.device_get(run.state.weights | run.state.frozen))
        if run.step:
            seen.extend(total for key, (total, _) in run.outcome.reports.items() if key.name == "expert_load")

    sections = {"optimizer": {"type": "muon", "weight_decay": 0}, "scheduler": {"type": "constant", "warmup_steps": 0}}
    train = {"steps": 1, "micro_batch_size": 2, "freeze": [r"layers\.0\.mlp\.gate\."]}
    tiny.train(model=model, train=train, hooks={"look": tiny.hook(on_start=look, on_end=look)}, **sections)
    before, after, load = seen
    assert load.sum(1).tolist() == [2 * tiny.curve(key="train/tokens")[1]] * 2
    bias = after["model.layers.mlp.gate.e_score_correction_bias"]
    np.testing.assert_allclose(bias, [np.zeros(4), 1e-3 * np.sign(load[1].mean() - load[1])])
    assert bias.any()
    name = "model.layers.mlp.experts.up_proj.weight"
    # An orthogonalized update has a largest singular value near 1, before its scaling by 0.2 * sqrt(16).
    largest = np.linalg.svd(after[name] - before[name], compute_uv=False)[..., 0] / (1e-2 * 0.2 * 4)
    assert largest.shape == (2, 4) and np.abs(largest - 1).max() < 0.3


def test_mfu_counts_the_active_weights():
    shape = {"intermediate_size": 24, "attention": "vanilla"}
    flops = []
    for model in ({}, {"num_experts": 16, "num_shared_experts": 1}):
        context = easylaunch.Context(tiny.config(model=shape | model), tiny.QUIET)
        layout = build_model(context)
        flops.append((layout.model(layout.shapes).flops_per_token(16), layout.active_size))
    routers = 2 * 16 * 16
    assert flops[1] == (flops[0][0] + 6 * routers, flops[0][1] + routers)


def test_defaults_balance_a_new_model():
    model = tiny.config(model={"num_experts": 4}).model
    assert (model.router_aux_loss_coef, model.router_z_loss_coef, model.moe_intermediate_size) == (0.01, 0.001, 16)
    assert (
        model.norm_topk_prob
        and not tiny.config(model={"num_experts": 4, "num_experts_per_tok": 1}).model.norm_topk_prob
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.num_experts 1", "num_experts_per_tok 2 is more than num_experts 1"),
        ("--model.num_experts 6 --model.n_group 4", "n_group 4 does not divide num_experts 6"),
        ("--model.num_experts 4 --model.n_group 4 --model.topk_group 1", "topk_group 1 leaves 1 experts"),
        ("--model.num_experts 4 --model.dense_layers 2", "dense_layers names layer 2, but the layers are 0 to 1"),
        ("--model.num_experts 4 --model.selection_bias_rate 0.1", "has no bias to move"),
        ("--model.num_experts 6 --mesh.expert 4", "mesh.expert 4 does not divide model.num_experts 6"),
        ("--mesh.expert 2", "mesh.expert needs a model with experts"),
        ("--model.kv_lora_rank 4 --model.qk_rope_head_dim 8", "below head_dim 8"),
        ("--model.num_experts 4 --model.experts_kernel pallas", "pallas needs an NVIDIA GPU"),
        ("--model.attention_sinks --model.attention sdpa", "'sdpa' lacks sinks"),
    ],
)
def test_mistakes_are_refused(flags, message, cli):
    status, _, err = cli("train", "--config", tiny.TINY, *flags.split())
    assert status == 2 and message in err


def test_an_accelerators_kernel_that_fails_its_check_is_passed_over_or_refused(monkeypatch, capsys):
    monkeypatch.setattr(experts_choice, "is_on_accelerator", lambda context: True)
    monkeypatch.setattr(grouped, "objection", lambda name, device: "needs a TPU" if name == "native" else None)

    def choice(**model):
        config = tiny.config(model={"num_experts": 4, "dtype": "float32", **model})
        return nn.experts_kernel(easylaunch.Context(config, tiny.QUIET), config.model)

    assert choice() == "plain"  # Pallas does not run on a CPU.
    assert "The experts' kernel pallas does not run" in capsys.readouterr().err
    with pytest.raises(easylaunch.ConfigError, match=r"model\.experts_kernel pallas does not run"):
        choice(experts_kernel="pallas")


@given(st.sets(st.integers(0, 99), min_size=1).map(sorted))
def test_a_stacks_name_gives_back_its_layers(layers):
    assert layers_in(f"model.layers.{ranges_name(layers)}", len(layers)) == layers


@pytest.mark.slow
def test_layers_of_several_kinds_run_in_order_scanned_or_not():
    model = {"num_experts": 3, "num_hidden_layers": 7, "dense_layers": [0, 3, 6], "initializer_range": 0.3}
    layout, weights = our_model(model={"hidden_size": 16, "scan_layers": True, "attention": "vanilla", **model})
    ids = np.arange(12)[None]

    def in_turn(weights):
        decoder = layout.model(weights).model
        x, tokens = (
            decoder.embed_tokens(ids),
            nn.Tokens(ids >= 0, ids, None, decoder._rotation(decoder.layer_types[0], ids, None)),
        )
        for stack, place in [
            ("0-6by3", 0),
            ("1-2_4-5", 0),
            ("1-2_4-5", 1),
            ("0-6by3", 1),
            ("1-2_4-5", 2),
            ("1-2_4-5", 3),
            ("0-6by3", 2),
        ]:
            x = jax.tree.map(lambda leaf, place=place: leaf[place], decoder.layers[stack])(x, tokens)
        return decoder.norm(x).std(1).sum()

    ours = jax.jit(jax.grad(lambda weights: layout.model(weights).hidden_states(ids).std(1).sum()))(weights)
    assert optax.tree.norm(optax.tree.sub(ours, jax.jit(jax.grad(in_turn))(weights))) < 1e-5 * optax.tree.norm(ours)
