"""Decoders whose layers differ: delta nets among attention, as in Qwen3.5, and Gemma 4's shared keys and inputs."""

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.build.model import build_model
from easylaunch.data.text.tokenizer import Bytes
from easylaunch.hub.configs import contradictions, derive, write_config
from easylaunch.schema.loading import resolve
from easylaunch.schema.unused_keys import unused_keys
from reference import load_model, our_logits, our_model, their_logits

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
DESIGNS = {
    "qwen3_5_text": _SIZES
    | {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL], "linear_num_value_heads": 8, "linear_value_head_dim": 6}
    | {"qk_norm": True, "attn_output_gate": True, "norm_type": "rms_offset", "partial_rotary_factor": 0.5},
    "gemma4_text": _SIZES
    | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL], "sliding_window": 5, "global_head_dim": 12}
    | {"num_kv_shared_layers": 4, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 4}
    | {"sandwich_norm": True, "scale_embeddings": True, "qk_norm": True, "v_norm": True, "layer_scalar": True}
    | {"query_pre_attn_scalar": 1, "hidden_act": "gelu_pytorch_tanh"},
}
each_design = pytest.mark.parametrize("design", DESIGNS)


def model_of(design, **changes):
    return DESIGNS[design] | {"initializer_range": 0.3, "attention": "vanilla", "scan_layers": True} | changes


@each_design
def test_a_packed_row_gives_each_documents_own_logits(design):
    layout, weights = our_model(model=model_of(design))
    lengths = [37, 1, 2, 30]
    documents = np.random.default_rng(0).integers(256, size=(4, 70))
    alone = np.tile(np.arange(70), (4, 1)), np.ones((4, 70), int)
    packed = [np.concatenate([x[row, :n] for row, n in enumerate(lengths)]) for x in (documents, alone[0])]
    packed.append(np.repeat(np.arange(4), lengths))
    rows = (np.vstack(pair) for pair in zip((documents, *alone), packed, strict=True))
    logits = np.asarray(jax.jit(lambda weights, *rows: layout.model(weights)(*rows))(weights, *rows))
    expected = np.concatenate([logits[row, :n] for row, n in enumerate(lengths)])
    assert np.abs(logits[4] - expected).max() < 1e-4 and logits.std() > 0.5


@pytest.mark.slow
@each_design
def test_a_busy_batch_generates_what_the_whole_text_gives_and_so_does_a_mesh(design, devices):
    tiny.train(model=model_of(design), train={"steps": 1})
    prompts = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (1, 2, 140, 17, 3)]
    replies = list(easylaunch.load("run", context=160, batch_size=2).generate_many(prompts, max_tokens=12, logprobs=0))
    texts = [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
    logits = our_logits("run", np.array([np.pad(one, (0, 152 - len(one))) for one in texts]))
    for prompt, reply, row in zip(prompts, replies, jax.nn.log_softmax(logits[..., : Bytes.size]), strict=True):
        expected = np.asarray(row)[len(prompt) - 1 :][: len(reply.ids)]
        assert reply.ids == expected.argmax(-1).tolist()
        np.testing.assert_allclose(reply.logprobs, expected.max(-1), atol=1e-4)
    devices(2)
    assert easylaunch.load("run", context=32).generate(prompts[3], max_tokens=12).ids == replies[3].ids


@pytest.mark.slow
@each_design
def test_eight_devices_give_the_run_of_one_and_its_export_is_the_familys(design, devices):
    chance = np.random.default_rng(0)
    rows = ({"input_ids": chance.integers(256, size=chance.integers(2, 60)).tolist()} for _ in range(80))
    usual = {
        "data": {"path": tiny.jsonl("rows.jsonl", rows), "seq_len": 72},
        "optimizer": {"type": "sgd", "lr": 1e-3, "clip_norm": None},  # Faster, Gemma's design is chaotic at this size.
    }
    # Gemma's design amplifies rounding: with weights of 0.1, micro-batching on one device moves the gradient norm by
    # 3e-4 within four steps. So the weights are small, and the run is short.
    model = model_of(design, initializer_range=0.03, attention="blockwise", dropout=0.1)
    expected = jax.device_get(
        tiny.train("one", model=model, train={"batch_size": 8, "steps": 2}, **usual).state.weights
    )
    exported = load_model(easylaunch.export("one", "out"))
    assert exported.config.model_type == design
    assert np.abs(our_logits("one") - their_logits(exported)).max() < 1e-4
    devices(8)
    mesh, train = {"fsdp": 2, "sequence": 2, "tensor": 2}, {"batch_size": 8, "steps": 2, "micro_batch_size": 2}
    weights = tiny.train("eight", model=model | {"remat": "selective"}, mesh=mesh, train=train, **usual).state.weights
    for key in ("train/loss", "train/grad_norm"):
        assert tiny.curve("eight", key) == pytest.approx(tiny.curve("one", key), abs=1e-4)
    for weight, value in expected.items():
        np.testing.assert_allclose(weights[weight], value, atol=1e-6, rtol=0, err_msg=weight)


def test_a_delta_nets_decay_rates_stay_in_float32_and_its_gates_are_not_quantized():
    model = model_of("qwen3_5_text", param_dtype="bfloat16", quantization="nf4")
    context = easylaunch.Context(tiny.config(model=model, lora={"rank": 2}), tiny.QUIET)
    dtypes = {name.split("linear_attn.")[-1]: str(one.dtype) for name, one in build_model(context).shapes.items()}
    assert (dtypes["A_log"], dtypes["dt_bias"], dtypes["in_proj_a.weight"]) == ("float32", "float32", "bfloat16")
    assert "in_proj_qkv.weight_codes" in dtypes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.layer_types linear_attention --model.linear_num_value_heads 6", "4 must divide"),
        ("--model.num_kv_shared_layers 4", "leaves no earlier full_attention layer"),
        ("--model.num_global_key_value_heads 3", "3 must divide num_attention_heads"),
        ("--model.global_head_dim 7", "even number of rotary features"),
        ("--model.pre_norm false", "Set sandwich_norm"),
        ("--model.qk_norm_across_heads", "Set qk_norm"),
        ("--model.nope_layers 4", "the layers are 0 to 3"),
        ("--model.num_experts 4 --model.shared_expert_gate", "nothing to gate"),
        ("--model.kv_lora_rank 8 --model.attn_output_gate", "does not apply to latent attention"),
    ],
)
def test_what_does_not_go_together_is_refused(cli, flags, message):
    status, _, said = cli("config", *flags.split())
    assert status == 2 and message in said


def test_settings_with_no_effect_are_named_and_do_not_stop_an_export():
    model = {"sliding_window": 8, "global_head_dim": 32, "vocab_size": 264, "rope_scaling": {"beta_fast": 16}}
    resolved = resolve([tiny.TINY], overrides={"model": model})
    assert [one.split()[0] for one in unused_keys(resolved)] == [
        "model.rope_scaling.beta_fast",
        "model.global_head_dim",
    ]
    assert write_config(derive(resolved.config.model))[0] == "mistral"


def test_a_setting_that_changes_a_pretrained_router_under_another_key_is_a_contradiction():
    theirs = easylaunch.Transformer(num_experts=4, norm_topk_prob=False)
    assert contradictions(easylaunch.Transformer(top_k_first=True), theirs) == ["top_k_first"]
