"""Against transformers' Idefics3, which is SmolVLM's class."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image, ImageDraw

import easylaunch
import tiny
from easylaunch.data.text.tokenizer import load_tokenizer
from easylaunch.generation.prompts import PromptEncoder
from pictures import data_url, noise, rows_for, sections, turns
from reference import our_model

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def load(folder):
    import transformers

    model, about = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(about.values()), about
    return model.eval()


def processor_of(name, **options):
    """With the image processor that needs no torchvision."""
    import transformers

    images = transformers.Idefics3ImageProcessorPil.from_pretrained(name, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    length = transformers.Idefics3Processor.get_processor_dict(name)[0]["image_seq_len"]
    return transformers.Idefics3Processor(images, tokenizer, length, tokenizer.chat_template)


def processed(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def logits_of(model, **inputs):
    import torch

    with torch.no_grad():
        return model(**{name: torch.as_tensor(one) for name, one in inputs.items()}).logits.numpy()


def test_logits_match_on_a_random_model_with_none_one_and_two_images_in_a_row():
    import torch
    import transformers

    sizes = {"intermediate_size": 26, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"hidden_size": 21, "image_size": 18, "patch_size": 3, "layer_norm_eps": 1e-2},
        text_config=sizes | {"hidden_size": 24, "vocab_size": 271, "num_key_value_heads": 1, "pad_token_id": None},
        scale_factor=3,
        image_token_id=270,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(0.25 * torch.randn_like(weight) + (weight if weight.ndim == 1 else 0))
    model.save_pretrained("base")
    chance = np.random.default_rng(0)
    ids, pixels = chance.integers(256, size=(3, 23)), chance.integers(256, size=(3, 2, 18, 18, 3), dtype=np.uint8)
    ids[1, 2:6] = ids[2, 1:5] = ids[2, 9:13] = 270
    values = (pixels / 127.5 - 1) * np.tri(3, 2, -1)[..., None, None, None]  # There, zeros are no image.
    theirs = logits_of(model, input_ids=ids, pixel_values=np.moveaxis(values, -1, 2).astype(np.float32))
    layout, weights = our_model(model={"pretrained": "base", "scan_layers": True})
    ours = jax.jit(lambda pixels: layout.model(weights)(ids, pixels=pixels))
    assert np.abs(ours(pixels) - theirs).max() < 1e-4 < 0.1 < np.abs(ours(pixels[::-1]) - theirs).max()


@pytest.mark.parametrize("splits", [True, False])
def test_ids_and_pixels_equal_the_processors(splits):
    shape = easylaunch.load_config(model={"pretrained": SMOL, "image_splitting": splits}).model
    encode, processor = PromptEncoder(load_tokenizer(SMOL), shape), processor_of(SMOL, do_image_splitting=splits)
    between = [{"type": "text", "text": "This: "}, {"type": "image", "image": noise(1, 3, 500).convert("L")}]
    later = [
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": between},
    ]
    for messages in (turns(noise(0, 640, 333)) + later, turns(noise(2, 50, 50), noise(3, 701, 2300))):
        ours, theirs = encode(messages, ""), processed(processor, messages)
        assert ours.ids == theirs["input_ids"][0].tolist()
        np.testing.assert_allclose(np.moveaxis(ours.pixels() / 127.5 - 1, -1, 1), theirs["pixel_values"][0], atol=1e-6)


def test_the_real_model_writes_the_same_caption(optimized):
    image = Image.new("RGB", (400, 160), "white")
    ImageDraw.Draw(image).ellipse((30, 20, 150, 140), "red")
    ImageDraw.Draw(image).text((190, 50), "STOP", "black", font_size=60)
    messages = turns(image, question="Describe the image.")
    inputs = processed(processor_of(SMOL, size={"longest_edge": 1024}), messages)
    expected = load(SMOL).generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :].tolist()
    reply = easylaunch.load(SMOL, context=512, model={"longest_edge": 1024}).generate(messages, max_tokens=20)
    assert reply.ids == expected and "red" in reply.text


def test_a_model_from_scratch_and_its_adapter_work_in_transformers_and_on_the_command_line(cli):
    import peft

    model = {"longest_edge": 16, "initializer_range": 0.3}
    own = sections("vision_language", model=model, data={"seq_len": 256, "eval_fraction": None}, train={"steps": 1})
    easylaunch.export(easylaunch.train(own | {"run_dir": "first"}).run_dir, "base")
    own["data"]["path"] = tiny.jsonl("pairs.jsonl", rows_for("vision_language", pairs=True)[:6])
    own |= {
        "model": {"pretrained": "base", "attention": "vanilla", "longest_edge": 14},
        "lora": {"rank": 2},
        "optimizer": {"lr": 0.05},
    }
    own["train"] |= {"freeze": [r"vision_model.*mlp"]}
    state = easylaunch.train(own | {"run_dir": "run"}).state
    assert tiny.curve()[1] == pytest.approx(np.log(2), abs=1e-4)
    assert {name.split(".")[2] for name in state.weights if "vision" in name} == {"self_attn"}

    messages = turns(noise(0), noise(1, 20, 5))
    inputs = processed(processor_of(easylaunch.export("run", "out")), messages)
    merged, base = load("out"), load("base")
    before, after = (logits_of(one, **inputs) for one in (base, merged))
    adapted = peft.PeftModel.from_pretrained(base, easylaunch.export("run", "adapter", adapter=True))
    assert np.abs(logits_of(adapted, **inputs) - after).max() < 1e-4 < 0.1 < np.abs(before - after).max()

    assert easylaunch.load_config(model={"pretrained": "adapter"}).model.longest_edge == 14
    processor = processor_of("out")  # Also in the two steps that most examples take.
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert processor(text=text, images=[noise(0), noise(1, 20, 5)])["input_ids"] == inputs["input_ids"].tolist()

    noise(1, 20, 5).save("wide.png")
    expected = merged.generate(**inputs, max_new_tokens=8, num_beams=2)[0, inputs["input_ids"].shape[1] :].tolist()
    Path("sub").mkdir()
    tiny.jsonl("sub/asked.jsonl", [{"prompt": "What?", "images": [data_url(noise(0)), "../wide.png"]}])
    flags = ["--max-tokens", 8, "--beams", 2, "--context", 300]
    row = json.loads(cli("generate", "run", "--prompts", "sub/asked.jsonl", *flags)[1])
    assert row["ids"] == expected and row["prompt_tokens"] > 128  # So it was read in two chunks.
    said = cli("generate", "out", "--prompt", "What?", "--image", "0.png", "--image", "wide.png", *flags)[1]
    assert said == row["completion"] + "\n"
