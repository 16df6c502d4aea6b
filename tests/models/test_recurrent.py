import math

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from pictures import MODELS, rows_for, sections
from reference import IDS, our_model

pytestmark = pytest.mark.parametrize("kind", ["mamba", "rwkv"])


def wild(kind):
    return {"type": kind, **MODELS[kind], "initializer_range": 0.5}


def test_packed_documents_equal_those_alone(kind):
    layout, weights = our_model(model=wild(kind))
    logits = jax.jit(lambda ids, segments: layout.model(weights)(ids, segments=segments))
    segments = np.tile(np.repeat([1, 2, 3, 4], [9, 1, 2, 21]), (2, 1))
    packed = logits(IDS, segments)
    for start, end in [(9, 10), (10, 12), (12, 33)]:
        alone = logits(np.roll(IDS, -start, 1), 0 * segments)
        np.testing.assert_allclose(packed[:, start:end], alone[:, : end - start], atol=1e-5)
    assert np.abs(packed - logits(IDS, 0 * segments)).max() > 0.1


@pytest.mark.slow
def test_a_short_prompt_beside_a_long_one_gets_the_reply_that_the_whole_model_gives(kind):
    easylaunch.train(
        sections(kind, model=wild(kind), train={"steps": 1}, data={"eval_fraction": None}) | {"run_dir": "run"}
    )
    model, prompts = easylaunch.load("run", batch_size=3), [[7], [*range(150)], [5, 6], [9] * 19]
    replies = list(model.generate_many(prompts, max_tokens=6, logprobs=0))
    layout, weights = our_model("run")
    ids = np.array([[*prompt, *reply.ids, *[0] * 160][:160] for prompt, reply in zip(prompts, replies, strict=True)])
    logprobs = jax.jit(lambda: jax.nn.log_softmax(layout.model(weights)(ids)))()
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        own = np.asarray(logprobs[row, len(prompt) - 1 :][: len(reply.ids)])
        assert own.argmax(1).tolist() == reply.ids
        np.testing.assert_allclose(own.max(1), reply.logprobs, atol=1e-4)


def test_rates_and_shares_neither_decay_nor_count_as_matrices(kind):
    names = {"mamba": "model.layers.0.mixer.A_log", "rwkv": "model.layers.0.attention.time_mix_key"}
    assert not easylaunch.AdamW().decays_weight(names[kind], 3)
    assert easylaunch.AdamW().decays_weight("model.layers.0.mixer.in_proj.weight", 2)


@pytest.mark.slow
def test_dpo_on_a_quantized_base_in_bfloat16_starts_at_ln_2_and_learns(kind, cli):
    easylaunch.train(
        sections(kind, model=wild(kind), train={"steps": 1}, data={"eval_fraction": None}) | {"run_dir": "base"}
    )
    data = {"path": tiny.jsonl("pairs.jsonl", rows_for(kind, pairs=True)), "packing": True, "eval_fraction": None}
    own = sections(kind, data=data, lora={"rank": 2}, train={"steps": 12})
    model = {"pretrained": "base", "quantization": "int8", "dtype": "bfloat16", "scan_layers": True}
    easylaunch.train(own | {"run_dir": "run", "model": model})
    assert tiny.curve()[1] == pytest.approx(math.log(2), abs=0.02) and tiny.curve()[12] < 0.5
    assert cli("export", "run", "out")[0] == 0
    assert ("PEFT cannot adapt dt_proj or out_proj" in cli("export", "run", "adapter", "--adapter")[2]) == (
        kind == "mamba"
    )
