"""Against transformers and PEFT, on torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.hub.names import Names, unstacked
from easylaunch.hub.tensors import Tensor
from easylaunch.objectives.next_token import next_token
from reference import FAMILIES, IDS, attention, fine_tune, load_model, our_logits, our_model, save_model, their_logits

pytestmark = pytest.mark.slow


def assert_close(ours, theirs):
    assert np.abs(ours - theirs).max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_and_so_does_an_export_after_training(family):
    import torch

    model = save_model(family, "base", max_shard_size="20KB")
    ids = np.random.default_rng(1).integers(270, size=(2, {"llama": 256, "qwen3_5": 150}.get(family, 45)))
    output = model(torch.tensor(ids), labels=torch.tensor(ids))
    output.loss.backward()
    kernel = attention("base", "blockwise" if family == "gemma2" else "vanilla")
    layout, weights = our_model(model={"pretrained": "base", "scan_layers": True, **kernel})

    def loss(weights):
        batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "mask": np.ones_like(ids[:, 1:])}
        total, count = next_token(layout.model(weights), batch)["objective"]
        return total / count, layout.model(weights)(ids)

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(weights)
    assert_close(logits, output.logits.detach().numpy())
    names = Names(layout.model(weights).model.config, family)
    gradients = names.to_theirs(unstacked({name: Tensor.of(np.asarray(x)) for name, x in gradients.items()}))
    reached = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    assert {name for name in gradients if not name.endswith(("e_score_correction_bias", "layer_scalar"))} == set(
        reached
    )
    for name, weight in reached.items():
        assert_close(gradients[name].whole(), weight.grad.numpy())

    fine_tune("base")
    exported, trained = load_model(easylaunch.export("run", "out", max_shard_size="30KB")), our_logits("run")
    assert type(exported) is type(model)
    assert np.abs(trained - their_logits(model)).max() > 0.3
    assert_close(trained, their_logits(exported))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_parity_fails_with_a_feature_switched_off(family, edit):
    model, file = save_model(family, "base"), Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    assert np.abs(our_logits(model={"pretrained": "base"}) - their_logits(model)).max() > 0.01


def test_longrope_goes_by_each_documents_own_length():
    model = save_model("phi3", "base")
    layout, weights = our_model(model={"pretrained": "base"})
    positions, segments = np.r_[:16, :17][None], np.repeat([1, 2], [16, 17])[None]
    packed = jax.jit(lambda weights: layout.model(weights)(IDS[:1], positions, segments))(weights)
    assert_close(packed[:, :16], their_logits(model, IDS[:1, :16]))
    assert_close(packed[:, 16:], their_logits(model, IDS[:1, 16:]))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_models_match(name):
    import transformers

    text = "The lighthouse keeper counted 214 steps each night, and never once got the same number twice."
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name)(text).input_ids])
    theirs = their_logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval(), ids)
    ours = our_logits(ids=ids, model={"pretrained": name, "scan_layers": True})
    # GPT-2's logits lie near -100, where one step of float32 is 8e-6.
    assert np.abs(ours - theirs).max() < 1e-5 * np.abs(theirs).max()


@pytest.mark.parametrize(
    ("family", "lora", "model"),
    [
        ("llama", {"tokens": ["<eos>", "a"], "also_train": [r"model\.norm"]}, {}),
        ("qwen3", {"targets": ["lm_head", r"layers\.[02]\..*v_proj"], "dropout": 0.1}, {}),
        ("mistral", {"tokens": ["a"]}, {}),
        ("gemma2", {"also_train": ["embed_tokens"]}, {}),
        ("phi3", {"targets": ["[qv]_proj", "up_proj", "o_proj"]}, {}),
        ("gpt2", {}, {}),
        ("mamba", {"targets": ["in_proj", "x_proj"]}, {}),
        ("rwkv", {"targets": ["key", "output", "lm_head"]}, {}),
        ("qwen2", {"tokens": ["a"]}, {"new_tokens": 3}),
        ("phi3", {"also_train": [r"layers\.0\..*q_proj"], "targets": ["q_proj", "o_proj"]}, {}),
        ("mistral", {"tokens": ["a"], "targets": ["lm_head", "v_proj"]}, {}),
        ("qwen3_moe", {"dropout": 0.1}, {}),
        ("mixtral", {"targets": [r"experts\.up_proj"]}, {}),
        ("gpt_oss", {}, {}),
        ("glm4_moe", {"targets": ["down_proj", "q_proj"], "also_train": [r"\.gate\."]}, {"selection_bias_rate": 0.1}),
        ("deepseek_v3", {}, {}),
        ("qwen3_5_moe", {"tokens": ["a"]}, {}),
        ("gemma4", {}, {"new_tokens": 3}),
        ("gemma4_text", {}, {}),
        ("mistral3", {}, {}),
    ],
)
@pytest.mark.sampled(3)
def test_a_trained_adapter_gives_our_logits_in_peft_and_merged(family, lora, model):
    import peft

    base = save_model(family, "base")
    before = their_logits(base)
    fine_tune("base", lora={"rank": 3, "alpha": 5, **lora}, model=model)
    ours = our_logits("run")
    assert np.abs(ours[..., :271] - before).max() > 0.1
    assert_close(ours, their_logits(load_model(easylaunch.export("run", "merged"))))
    if "new_tokens" in model:
        base.resize_token_embeddings(274, mean_resizing=False)
    shutil.rmtree("run/base-links")
    os.rename("base", "away")
    adapted = peft.PeftModel.from_pretrained(base, str(easylaunch.export("run", "adapter", adapter=True)))
    os.rename("away", "base")
    assert_close(ours, their_logits(adapted.eval()))
    assert_close(ours, our_logits(model={"pretrained": "adapter"}))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "rank_pattern": {"c_fc": 5}, "alpha_pattern": {"c_fc": 3}}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "trainable_token_indices": [int(IDS[0, 0])]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_that_peft_wrote_loads(family, options):
    import peft
    import torch

    save_model(family, "base")
    adapted = peft.get_peft_model(load_model("base"), peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    assert_close(our_logits(model={"pretrained": "adapter"}), their_logits(adapted))


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ({"num_key_value_heads": 1}, "llama"),
        ({"qk_norm": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, "qwen3"),
        ({"num_attention_heads": 3, "head_dim": 4}, "mistral"),
        ({"num_experts": 4}, "mixtral"),
        ({"num_experts": 4, "qk_norm": True, "dense_layers": [1], "top_k_first": True}, "qwen3_moe"),
        ({"num_experts": 4, "router_scores": "sigmoid", "selection_bias": True, "num_shared_experts": 1}, "glm4_moe"),
    ],
)
def test_a_model_from_scratch_exports_with_the_byte_tokenizer(shape, family):
    import transformers

    tiny.train(model={"initializer_range": 0.25, **shape})
    model = load_model(easylaunch.export("run", "out"))
    assert model.config.model_type == family
    assert_close(our_logits("run"), their_logits(model))
    tokenizer, text = transformers.AutoTokenizer.from_pretrained("out"), "é 🙂 a\x00\t b .\n\xad"
    assert tokenizer(text).input_ids == [257, *text.encode()]
    assert tokenizer.decode(list(text.encode())) == text
    assert model.generation_config.eos_token_id == 258


READ = """
import json, sys, transformers
found = {"version": transformers.__version__[0]}
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rope = getattr(config, "rope_parameters", None) or {"rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    rope = rope.get("full_attention", rope)
    chat = [{"role": "user", "content": "Héllo, 12 worlds"}]
    ids = tokenizer("Héllo, 12 worlds").input_ids
    found[folder] = [rope["rope_theta"], rope.get("rope_type", rope.get("type")), ids]
    found[folder].append(tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False))
print(json.dumps(found))
"""


def test_transformers_4_and_5_read_the_same_rope_and_token_ids():
    import transformers

    name, chats = "HuggingFaceTB/SmolLM2-135M", str(Path(tiny.TINY).with_name("cases") / "chat.jsonl")
    data = {"type": "chat", "path": chats, "tokenizer": name, "chat_template": "chatml", "seq_len": 64}
    tiny.train(model={"rope_theta": 5e5, "rope_scaling": {"factor": 4}}, data=data, train={"steps": 1})
    easylaunch.export("run", "llama")
    for family in ("phi3", "gemma3_text", "qwen2"):
        save_model(family, f"{family}-base")
        easylaunch.export(fine_tune(f"{family}-base", f"{family}-run").run_dir, family)
    found = []
    for path in (str(Path(sys.prefix, "transformers4")), ""):
        command = [sys.executable, "-c", READ, "llama", "phi3", "gemma3_text", "qwen2"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
        assert done.returncode == 0, done.stderr
        found.append(json.loads(done.stdout))
    assert [one.pop("version") for one in found] == ["4", "5"]
    assert found[0] == found[1]
    ids = transformers.AutoTokenizer.from_pretrained(name)("Héllo, 12 worlds").input_ids
    assert found[0]["llama"] == [5e5, "llama3", ids, "<|im_start|>user\nHéllo, 12 worlds<|im_end|>\n"]
    assert found[0]["qwen2"][:3] == [100, "yarn", [257, *"Héllo, 12 worlds".encode()]]
    # The base model stops at id 0 alone. The template's turns end with id 2.
    assert sorted(json.loads(Path("llama/generation_config.json").read_text())["eos_token_id"]) == [0, 2]
