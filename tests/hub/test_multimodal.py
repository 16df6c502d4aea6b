"""The text model inside a multimodal checkpoint, and what an export gives back of the rest. Against transformers."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import easylaunch
import easylaunch.nn
import tiny
from easylaunch.build.model import build_model
from easylaunch.data.text.tokenizer import Bytes, load_tokenizer
from easylaunch.hub.configs import canonical_architecture, read_config, write_config
from easylaunch.hub.pretrained import open_pretrained
from reference import MULTIMODAL, fine_tune, load_model, our_logits, our_model, save_model, their_logits

pytestmark = pytest.mark.slow
UNTRAINED = r"vis|projector|^mtp|layers\.5\.self_attn\.k_proj"


def stored(folder):
    """Each tensor's dtype, shape and bytes."""
    return {
        name: (one["dtype"], one["shape"], bytes(one["data"]))
        for file in Path(folder).glob("model*.safetensors")
        for name, one in safetensors.deserialize(file.read_bytes())
    }


def untrained_in(folder):
    return {name: one for name, one in stored(folder).items() if re.search(UNTRAINED, name)}


def as_published(family, folder="base"):
    """In bfloat16, with the weights that the real files have and transformers does not."""
    import safetensors.torch
    import torch

    save_model(family, folder).to(torch.bfloat16).save_pretrained(folder)
    extra = {"qwen3_5": "mtp.fc.weight", "gemma4": "model.language_model.layers.5.self_attn.k_proj.weight"}[family]
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors") | {extra: torch.randn(12, 36).bfloat16()}
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def weights_of(folder):
    return {name: tensor.whole() for name, tensor in open_pretrained(os.path.abspath(folder)).tensors().items()}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_loads_from_either_layout_of_the_files(family):
    model = save_model(family, "base")
    model.save_pretrained("modules", save_original_format=False)
    np.testing.assert_equal(weights_of("modules"), weights_of("base"))
    text = {id(one): one.numel() for one in [*model.model.language_model.parameters(), model.lm_head.weight]}
    config = easylaunch.load_config(model={"pretrained": "base"}, data={"seq_len": 8})
    assert build_model(easylaunch.Context(config, tiny.QUIET)).size == sum(text.values()) < model.num_parameters()


def test_a_full_fine_tune_and_what_starts_from_it_give_the_rest_back_without_the_base():
    as_published("qwen3_5")
    Path("base/video_preprocessor_config.json").write_text('{"fps": 2}')
    expected, names = untrained_in("base"), stored("base").keys()
    assert "mtp.fc.weight" in expected and len(expected) > 10
    fine_tune("base")
    easylaunch.train(easylaunch.load_config("run/config.toml", run_dir="fork", train={"fork_from": "run", "steps": 1}))
    shutil.rmtree("base")
    fine_tune("run", "adapter", lora={"rank": 2})
    for run in ("run", "fork", "adapter"):
        out = easylaunch.export(run, f"{run}-out", max_shard_size="40KB", dtype="float16" if run == "fork" else "auto")
        assert untrained_in(out) == expected and stored(out).keys() == names
        assert (out / "video_preprocessor_config.json").read_text() == '{"fps": 2}'
        shutil.rmtree(run)
    assert type(load_model("adapter-out")).__name__ == "Qwen3_5ForConditionalGeneration"


def test_qlora_with_dpo_and_new_tokens_exports_what_it_trained():
    as_published("gemma4")
    pairs = str(Path(tiny.TINY).with_name("cases") / "pairs.jsonl")
    data = {"path": pairs, "seq_len": 96, "chat_template": "plain"}
    state = fine_tune("base", data=data, lora={"rank": 2}, model={"quantization": "int8", "new_tokens": 2}).state
    assert not any("vision" in name for name in state.weights | state.frozen)
    out = easylaunch.export("run", "out")
    assert untrained_in(out) == untrained_in("base")
    model = load_model(out)
    assert len(model.model.language_model.embed_tokens_per_layer.weight) == 273
    assert np.abs(our_logits("run") - their_logits(model)).max() < 1e-4


def test_the_export_loads_with_its_processor_and_still_reads_images():
    import transformers

    save_model("gemma3", "base")
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Bytes().for_transformers.backend_tokenizer, eos_token="<eos>", extra_special_tokens=tokens
    )
    edit_config("base", image_token_index=tokenizer.image_token_id)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained("base")
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    assert load_tokenizer(os.path.abspath("base")).chat_template == "{{ messages[0].content }}"
    fine_tune("base")
    processor = transformers.AutoProcessor.from_pretrained(easylaunch.export("run", "out"))
    inputs = processor(Image.new("RGB", (9, 9), "red"), "<start_of_image>What is it?", return_tensors="pt")
    assert type(processor).__name__ == "Gemma3Processor" and (inputs.input_ids == tokenizer.image_token_id).sum() == 4
    assert load_model("out")(**inputs).logits.isfinite().all()


def test_images_are_refused_with_the_reason():
    save_model("qwen3_vl", "base")
    Image.new("RGB", (8, 8)).save("a.png")
    turns = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}, {"role": "assistant", "content": "A"}]
    reason = "loads only the text model of qwen3_vl, and not its vision tower"
    with pytest.raises(easylaunch.DataError, match=reason):
        fine_tune("base", data={"path": tiny.jsonl("rows.jsonl", [{"messages": turns}] * 4), "chat_template": "plain"})
    with pytest.raises(easylaunch.UsageError, match=reason):
        easylaunch.load("base", data={"chat_template": "plain"}).generate(turns[:1])


def test_where_the_config_contradicts_itself_the_files_say_whether_the_head_is_tied():
    model = save_model("mistral3", "base")
    edit_config("base", tie_word_embeddings=True)  # As transformers 5 saves a model that did not say.
    assert np.abs(our_logits(model={"pretrained": "base"}) - their_logits(model)).max() < 1e-4


def test_an_adapter_from_peft_loads_unless_it_has_changed_a_tower():
    import peft
    import torch

    save_model("gemma3", "base")
    first = "layers.0.self_attn.q_proj"
    adapted = peft.get_peft_model(
        load_model("base"),
        peft.LoraConfig(r=2, target_modules=["q_proj"], alpha_pattern={f"model.language_model.{first}": 1}),
    ).eval()
    factors = {name: weight for name, weight in adapted.named_parameters() if "lora_B" in name}
    for part in ("language_model", "vision_tower"):
        for name in filter(lambda name: part in name, factors):
            torch.nn.init.normal_(factors[name])
        adapted.save_pretrained(part)
    settings = Path("language_model/adapter_config.json")  # With the layer's name as transformers 4 has it.
    settings.write_text(settings.read_text().replace("model.language_model.", "language_model.model."))
    assert np.abs(our_logits(model={"pretrained": "./language_model"}) - their_logits(adapted)).max() < 1e-4
    with pytest.raises(easylaunch.ConfigError, match=r"vision_tower.*is outside the text model"):
        our_model(model={"pretrained": "./vision_tower"})


@pytest.mark.parametrize(
    ("name", "family", "changes", "parameters"),
    [
        ("qwen3.5-9b", "qwen3_5_text", {}, 8_953_803_264),
        (
            "gemma-4-e4b",
            "gemma4_text",
            {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
            | {"num_key_value_heads": 2, "num_kv_shared_layers": 18},
            7_463_013_376,
        ),
    ],
)
def test_the_packaged_shapes_are_those_of_transformers(name, family, changes, parameters):
    import torch
    import transformers

    config = easylaunch.load_config(name, model={"max_position_embeddings": 4096})
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **changes))
    assert build_model(easylaunch.Context(config, tiny.QUIET)).size == theirs.num_parameters() == parameters
    written, content = write_config(config.model)
    assert written == family
    assert canonical_architecture(read_config(content, "")) == canonical_architecture(config.model)


@pytest.mark.parametrize(("family", "pattern"), [("qwen3_5", "A_log"), ("gemma4_text", r"mlp\.gate\.")])
def test_peft_gets_the_whole_of_a_module_whose_own_weights_trained(family, pattern):
    import peft

    save_model(family, "base")
    fine_tune("base", lora={"rank": 2, "also_train": [pattern]})
    adapted = peft.PeftModel.from_pretrained(load_model("base"), easylaunch.export("run", "out", adapter=True)).eval()
    assert np.abs(our_logits("run") - their_logits(adapted)).max() < 1e-4
    assert np.abs(our_logits("run") - our_logits(model={"pretrained": "./out"})).max() < 1e-4


def test_a_subclass_of_the_delta_net_gets_the_pretrained_weights():
    model = save_model("qwen3_5", "base")
    mixer = tiny.Component(
        lambda context: type("Mine", (easylaunch.nn.GatedDeltaNet,), {})(context.config.model, context.rngs)
    )
    found = our_logits(model={"pretrained": "base", "mixer": mixer, "mixer_layers": [0]})
    assert np.abs(found - their_logits(model)).max() < 1e-4


def test_mistral3_with_no_head_and_no_word_on_tying_is_tied():
    save_model("mistral3", "base")
    config = json.loads(Path("base/config.json").read_text())
    for table in (config, config["text_config"]):
        del table["tie_word_embeddings"]
    Path("base/config.json").write_text(json.dumps(config))
    tensors = safetensors.numpy.load_file("base/model.safetensors")
    kept = {name: one for name, one in tensors.items() if "lm_head" not in name}
    safetensors.numpy.save_file(kept, "base/model.safetensors", {"format": "pt"})
    assert np.abs(our_logits(model={"pretrained": "base"}) - their_logits(load_model("base"))).max() < 1e-4


def test_an_export_with_another_tokenizer_has_its_ids_and_gives_fp8_towers_in_bfloat16():
    import ml_dtypes

    save_model("qwen3_vl", "base")
    tensors = safetensors.numpy.load_file("base/model.safetensors")
    name = next(name for name in tensors if name.endswith("attn.qkv.weight"))
    tensors |= {name: tensors[name].astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": np.ones((), "f")}
    safetensors.numpy.save_file(tensors, "base/model.safetensors", {"format": "pt"})
    edit_config("base", quantization_config={"quant_method": "fp8", "weight_block_size": None})
    fine_tune("base", data={"tokenizer": "bytes"})
    out = easylaunch.export("run", "out")
    assert json.loads((out / "config.json").read_text())["text_config"]["eos_token_id"] == 258
    assert stored(out)[name][0] == "BF16"


@pytest.mark.parametrize(
    "options",
    [
        {"partial_rotary_factor": 0.5, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"layer_types": ["linear_attention"]},
    ],
)
def test_a_design_is_not_exported_as_a_class_that_cannot_run_it(options):
    name = "qwen3.5-9b" if "layer_types" in options else "tiny"
    config = easylaunch.load_config(name, model=options | {"max_position_embeddings": 64})
    assert write_config(config.model)[0] not in ("phi3", "qwen3_5_text")
