"""Exports in llama.cpp, as `ensure_llama_cpp` in scripts/environment installs it, against transformers."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.data.text.bpe import train_tokenizer
from easylaunch.data.text.tokenizer import Bytes, load_tokenizer
from easylaunch.hub.llama_cpp import write_sentencepiece

LLAMA_CPP = Path(sys.prefix, "llama.cpp")
CONVERTER = LLAMA_CPP / "converter"
TEXT = " Héllo,  wörld! It's 12345\t日本語 🙂\r\n\n<0x41> <260> <unk> e\u0301 \\n Ġ "
STORY = "le café naïf, 日本 🙂\n"
NEW_TOKENS = 16
READ = """
import json, sys, transformers
print(json.dumps([transformers.__version__, transformers.AutoTokenizer.from_pretrained("out")(sys.argv[1]).input_ids]))
"""


def run(*command, **variables):
    environment = os.environ | variables
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


def convert(*options, script=CONVERTER / "convert_hf_to_gguf.py"):
    path = os.pathsep.join(map(str, (CONVERTER, LLAMA_CPP / "packages")))
    run(sys.executable, script, "out", "--outtype", "f32", "--outfile", "out.gguf", *options, PYTHONPATH=path)


def llama(program, *options):
    return run(LLAMA_CPP / "programs/bin" / program, "--model", "out.gguf", "--no-escape", *options)


def tokenize(text):
    return json.loads(llama("llama-tokenize", "--ids", "--log-disable", "--prompt", text))


def complete(prompt, *options):
    """The ids of the prompt and of the greedy reply but for its last token."""
    greedy = "--temp", "0", "--n-predict", str(NEW_TOKENS), "--ctx-size", "256", "--threads", "1", "--no-warmup"
    float32 = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    saved = "--prompt-cache", "session.bin", "--prompt-cache-all"
    llama("llama-completion", "--prompt", prompt, *greedy, *float32, *saved, *options)
    # The program prints no ids, but its session file has them: after a magic number, a version and their count.
    count = np.fromfile("session.bin", np.uint32, 3)[2]
    return np.fromfile("session.bin", np.int32, count, offset=12).tolist()


def completed_text(prompt):
    """llama-completion prints from a thread that it does not wait for, so on a busy machine it can lose its text."""
    command = LLAMA_CPP / "programs/bin/llama-simple", "-m", "out.gguf", "-n", str(NEW_TOKENS), prompt
    return run(*command, OMP_WAIT_POLICY="passive")  # It starts four threads, however few cores there are.


def exported_tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained("out")


def greedy_in_transformers(prompt_ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    return model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist()


def ids_in_transformers_4(text):
    path = str(Path(sys.prefix, "transformers4"))
    version, ids = json.loads(run(sys.executable, "-c", READ, text, PYTHONPATH=path, USE_TORCH="0", USE_FLAX="0"))
    assert version.startswith("4.")
    return ids


def test_bytes_get_a_sentencepiece_model_with_the_same_ids_and_load_as_before():
    from transformers.convert_slow_tokenizer import import_protobuf

    tokenizer, folder = Bytes(), Path("out").absolute()
    tokenizer.add_special(["<tool>"])
    tokenizer.for_transformers.save_pretrained(folder)
    digest = load_tokenizer(str(folder)).digest
    write_sentencepiece(folder, 300)
    model = import_protobuf().ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    pieces = [(one.piece, one.Type.Name(one.type)) for one in model.pieces]
    assert [pieces[one] for one in b"\n A\xff"] == [
        ("<0x0A>", "BYTE"), ("▁", "NORMAL"), ("<0x41>", "BYTE"), ("<0xFF>", "BYTE")
    ]  # fmt: skip
    assert pieces[256:260] == [(name, "CONTROL") for name in ("<pad>", "<bos>", "<eos>", "<tool>")]
    assert {piece_type for _, piece_type in pieces[260:300]} == {"UNUSED"}
    assert len(dict(pieces)) == len(pieces)
    assert json.loads((folder / "tokenizer_config.json").read_text())["add_prefix_space"] is False
    assert load_tokenizer(str(folder)).digest == digest
    assert exported_tokenizer()(TEXT + "▁").input_ids == [257, *(TEXT + "▁").encode()]


@pytest.mark.parametrize("vocab_size", [259, 270], ids=["no merges", "merges"])
def test_a_trained_tokenizer_is_not_taken_for_bytes(vocab_size):
    train_tokenizer([STORY], vocab_size, "out")
    before = tiny.snapshot("out")
    write_sentencepiece(Path("out"), vocab_size)
    assert tiny.snapshot("out") == before


@pytest.mark.slow
def test_a_model_on_bytes_gives_the_same_tokens_in_llama_cpp_and_its_ids_in_transformers_4():
    Path("story.txt").write_text(STORY * 100, "utf-8")
    tiny.train(data={"path": "story.txt", "seq_len": 32}, train={"steps": 80})
    easylaunch.export("run", "out")
    with ThreadPoolExecutor(1) as pool:
        converted = pool.submit(convert)
        expected = greedy_in_transformers([257, *"le café".encode()])
    converted.result()
    text = TEXT + "".join(map(chr, range(1, 256)))
    assert tokenize(text) == exported_tokenizer()(text).input_ids == [257, *text.encode()]
    assert tokenize("a<eos>b c") == exported_tokenizer()("a<eos>b c").input_ids == [257, 97, 258, 98, 32, 99]
    assert tokenize("▁") == [257, 32]  # The one difference, which the docs name.
    assert complete("le café", "--no-conversation") == expected[:-1]
    assert "le café naïf, 日本" in completed_text("le café")
    assert ids_in_transformers_4(text + "▁") == [257, *(text + "▁").encode()]


@pytest.mark.slow
def test_a_trained_tokenizer_converts_with_the_script_in_the_docs():
    train_tokenizer([STORY, TEXT], 300, "out")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 300}
    Path("out/config.json").write_text(json.dumps(config))
    page = (Path(tiny.TINY).parents[1] / "docs/deploying.md").read_text("utf-8")
    Path("convert_bpe.py").write_text(re.search(r"(?s)```python\n(import convert_hf_to_gguf.*?)```", page)[1])
    convert("--vocab-only", script="convert_bpe.py")
    assert tokenize(TEXT + STORY) == exported_tokenizer()(TEXT + STORY).input_ids


@pytest.mark.slow
def test_a_merged_adapter_gives_the_same_reply_through_its_chat_template():
    config = easylaunch.load_config(
        run_dir="run",
        model={"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        lora={"rank": 4, "targets": ["v_proj"]},
        data={"path": tiny.jsonl("chats.jsonl", [{"prompt": "Hi", "completion": "Salut !"}]), "seq_len": 48},
        optimizer={"lr": 1e-2},
        train={"steps": 1, "batch_size": 1},
    )
    easylaunch.train(config)
    easylaunch.export("run", "out")
    tokenizer, question = exported_tokenizer(), "What is a café? Describe one."
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    with ThreadPoolExecutor(1) as pool:
        converted = pool.submit(convert)
        expected = greedy_in_transformers(prompt["input_ids"])
    converted.result()
    # TEXT has no run of white space before a digit, where the two differ for this model: see docs/deploying.md.
    assert tokenize(TEXT) == tokenizer(TEXT).input_ids
    assert len(expected) > len(prompt["input_ids"]) + 8
    assert complete(question, "--jinja", "--conversation", "--single-turn") == expected[:-1]
    # pytest keeps the folders of its last three sessions, and these files take a gigabyte.
    shutil.rmtree("out")
    os.remove("out.gguf")
