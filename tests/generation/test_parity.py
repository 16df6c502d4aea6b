"""Against transformers' `generate`."""

import numpy as np
import pytest

import easylaunch
from easylaunch.data.text.tokenizer import Bytes, load_tokenizer
from easylaunch.generation.text import Detokenizer, StreamDecoder
from reference import FAMILIES, save_model

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def theirs(model, prompt, **options):
    import torch

    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(2)
def test_greedy_tokens_and_beams_match(family):
    model = save_model(family, "base")
    # Ids past the byte tokenizer's are never drawn.
    options = {"max_new_tokens": 40, "eos_token_id": [2, Bytes.eos_id], "suppress_tokens": [*range(Bytes.size, 271)]}
    ours, lengths = easylaunch.load("base", context=80), []
    prompts = [[*b"Some words"], [*b"Other words"]]
    if family in ("gpt2", "rwkv"):  # They end the others soon.
        prompts.append([*b"M"])
    for prompt in prompts:
        for beams, penalties in [(4, {"length_penalty": 0.0}), (4, {}), (1, {"repetition_penalty": 1.2})]:
            found = ours.generate(prompt, max_tokens=40, beams=beams, **penalties).ids
            assert found == theirs(model, prompt, num_beams=beams, **options, **penalties)
        lengths.append(len(found))
    assert max(lengths) > 32  # Past every window.


def test_a_real_model_matches(optimized):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    turns = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(SMOL), easylaunch.load(SMOL, context=256, batch_size=3)
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    for beams in (1, 3):
        reply = ours.generate(turns, max_tokens=24, beams=beams)
        expected = theirs(model, prompt, max_new_tokens=24, num_beams=beams)
        assert (reply.ids, reply.prompt_tokens) == (expected, len(prompt))
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_filters_match():
    import torch
    import transformers

    from easylaunch.generation.sampling import filtered

    logits = 3 * np.random.default_rng(0).normal(size=(5, 1000)).astype(np.float32)
    expected = torch.tensor(logits)
    for name, value in {"Temperature": 1.7, "TopK": 200, "TopP": 0.8, "MinP": 0.03}.items():
        expected = getattr(transformers, f"{name}LogitsWarper")(value)(None, expected)
    odds = filtered(logits, *np.full((5, 1, 4), [1.7, 200, 0.8, 0.03], np.float32).transpose(2, 0, 1))
    np.testing.assert_allclose(odds / odds.sum(-1, keepdims=True), expected.softmax(-1), atol=1e-6)


def sentencepiece_style():
    import tokenizers
    import transformers
    from tokenizers import decoders

    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "</s>"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("pieces")


@pytest.mark.parametrize("name", [SMOL, "pieces"])
def test_spaces_and_split_characters_survive_a_stream(name):
    sentencepiece_style()
    tokenizer, text = load_tokenizer(name), "a a 🎉🦩 a  é a"
    ids, spelling = tokenizer.encode([text])[0].tolist(), Detokenizer(tokenizer)
    transcript = StreamDecoder(spelling, ids[:1], ())
    assert "".join(transcript.add(one, is_last=False) for one in ids[1:]) == text[1:]
    assert b"".join(map(spelling.bytes_of, ids[1:])).decode() == text[1:]
    before, after = (tokenizer.encode([one])[0].tolist() for one in ("🎉🦩", "🦩🦩"))
    transcript, rest = StreamDecoder(spelling, before[-6:], ()), after[len(after) - len(after) // 2 :]
    assert "".join(transcript.add(one, is_last=False) for one in rest) == "🦩"
