"""Checkpoints that were quantized by other tools: FP8 loads, and the others get advice."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import easylaunch
import tiny
from easylaunch.hub.pretrained import open_pretrained

WEIGHT = "model.layers.0.mlp.up_proj"


def _compressed(**weights):
    scheme = {"type": "float", "num_bits": 8, "symmetric": True} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


def quantized_as(folder, quantization, /, **others):
    file = Path(folder, "config.json")
    file.parent.mkdir(exist_ok=True)
    config = json.loads(file.read_text()) if file.exists() else {"model_type": "llama"}
    file.write_text(json.dumps(config | {"quantization_config": quantization} | others))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The config and the weights of a model whose matrix WEIGHT is 32 × 16."""
    from easylaunch.hub.configs import write_config
    from easylaunch.hub.names import Names

    model = tiny.config(model={"vocab_size": 264, "max_position_embeddings": 64, "dtype": "float32"}).model
    return write_config(model)[1], {name: np.ones(shape, "f") for name, shape in Names(model, "llama").shapes.items()}


@pytest.mark.parametrize(
    ("quantization", "name", "shape", "block", "beside"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", (), (32, 16), "activation_scale"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", (1,), (32, 16), "input_scale"),
        ({"quant_method": "fp8", "weight_block_size": [12, 12]}, "weight_scale_inv", (3, 2), (12, 12), None),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (32, 1), (1, 16), None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (), (32, 16), "input_scale"),
        (_compressed(strategy="channel"), "weight_scale", (32, 1), (1, 16), None),
        (_compressed(strategy="block", block_structure=[16, 8]), "weight_scale", (2, 2), (16, 8), None),
    ],
)
def test_fp8_is_dequantized_however_it_is_scaled(exported, quantization, name, shape, block, beside):
    chance = np.random.default_rng(0)
    codes = chance.normal(size=(32, 16)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.asarray(chance.uniform(0.5, 2, shape), ml_dtypes.bfloat16)
    tensors = exported[1] | {f"{WEIGHT}.weight": codes, f"{WEIGHT}.{name}": scales}
    if beside:
        tensors[f"{WEIGHT}.{beside}"] = np.ones((), "f")
    quantized_as("base", quantization, **exported[0])
    safetensors.numpy.save_file(tensors, "base/model.safetensors")
    expected = codes.astype("f") * np.kron(np.atleast_2d(scales.astype("f")), np.ones(block, "f"))[:32, :16]
    tensor = open_pretrained(os.path.abspath("base")).tensors()[f"{WEIGHT}.weight"]
    np.testing.assert_array_equal(tensor.whole(), expected)
    np.testing.assert_array_equal(tensor.read((slice(11, 30), slice(7, 13))), expected[11:30, 7:13])


@pytest.mark.parametrize(
    ("folder", "quantization", "card", "others", "original"),
    [
        ("Qwen3-8B-AWQ", {"quant_method": "awq"}, None, {}, "Qwen3-8B"),
        ("Qwen3-8B-GPTQ-Int4", {"quant_method": "gptq"}, "---\nbase_model: [\n---", {}, "Qwen3-8B"),
        ("a-unsloth-bnb-4bit", {"quant_method": "bitsandbytes"}, "---\nbase_model:\n- Qwen/a\n---", {}, "Qwen/a"),
        ("small", {"quant_method": "gptq"}, "No header", {"_name_or_path": "owner/large"}, "owner/large"),
        ("b-quantized.w4a16", _compressed(type="int", num_bits=4), None, {"_name_or_path": "/home/me/b"}, "b"),
        ("c-4bit", None, None, {"quantization": {"bits": 4}}, "c"),
    ],
)
def test_other_methods_are_refused_with_the_original_and_our_own_way(folder, quantization, card, others, original):
    quantized_as(folder, quantization, **others)
    if card:
        Path(folder, "README.md").write_text(card)
    with pytest.raises(easylaunch.ConfigError) as raised:
        easylaunch.load_config(model={"pretrained": f"./{folder}"})
    assert f"which seems to be {original}. " in str(raised.value) and "--model.quantization nf4" in str(raised.value)
