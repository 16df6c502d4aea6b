"""Against the whole text through the training model, and against values worked out on paper."""

import collections
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import easylaunch
import tiny
from easylaunch.data.text.tokenizer import Bytes
from easylaunch.generation.sampling import Pick, filtered
from easylaunch.generation.settings import sampling_for
from easylaunch.generation.text import Detokenizer, StreamDecoder
from reference import our_logits

PROMPTS = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (1, 2, 17, 129, 300, 40)]


def whole_logprobs(sequences, run=None, **sections):
    """Of the ids that the tokenizer has, after each token. The softmax is over the whole, padded vocabulary."""
    ids = np.array([np.pad(one, (0, max(map(len, sequences)) - len(one))) for one in sequences])
    return np.asarray(jax.nn.log_softmax(our_logits(run, ids, **sections))[..., : Bytes.size])


def assert_greedy(prompts, replies, run=None, **sections):
    expected = whole_logprobs([one + reply.ids for one, reply in zip(prompts, replies, strict=True)], run, **sections)
    for prompt, reply, logprobs in zip(prompts, replies, expected, strict=True):
        own = logprobs[len(prompt) - 1 :][: len(reply.ids)]
        assert reply.ids == own.argmax(-1).tolist()
        np.testing.assert_allclose(reply.logprobs, own.max(-1), atol=1e-4)


def test_a_reply_is_that_of_the_whole_text_alone_and_in_a_busy_batch(wild, models):
    replies = list(wild.generate_many(PROMPTS, max_tokens=90, logprobs=3))
    assert_greedy(PROMPTS, replies, model={"pretrained": str(models / "wild")})
    assert sum(len(reply.ids) for reply in replies) > 200
    assert [wild.generate(prompt, max_tokens=90).ids for prompt in PROMPTS] == [reply.ids for reply in replies]
    assert all(
        top[0][0] == one and len(top) == 3 for one, top in zip(replies[0].ids, replies[0].top_logprobs, strict=True)
    )


def test_longrope_turns_once_where_a_chunk_ends(models):
    path = Path(shutil.copytree(models / "wild", "copy"), "config.json")
    config = json.loads(path.read_text())
    factors = {"short_factor": [1.0] * (config["head_dim"] // 2), "long_factor": [3.0] * (config["head_dim"] // 2)}
    rope = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 128, **factors}
    path.write_text(json.dumps(config | {"rope_scaling": rope}))
    model, prompt = easylaunch.load("copy", context=256), PROMPTS[3][:128]
    across = model.generate(prompt, max_tokens=4, logprobs=0)
    past = model.generate(prompt + across.ids[:1], max_tokens=3, logprobs=0)
    assert_greedy([prompt + across.ids[:1]], [past], model={"pretrained": "copy"})
    assert across.logprobs[1:] == pytest.approx(past.logprobs, abs=1e-4)


def test_a_stop_may_name_a_special_token(wild):
    sampling = sampling_for({}, {"stop": "<bos>"})
    request = wild._generator.request(wild._generator.encode("a", ""), sampling, "")
    assert request.add_token(Pick(Bytes.bos_id, 0.0, [])).finish_reason == "stop"


def test_new_prompts_and_settings_compile_nothing(wild):
    wild._generator.warm_up(4)
    with jax.no_tracing():
        for count in (1, 2, 3, 6):
            prompts = [[7] * (length + count) for length in (1, 9, 30, 70, 128, 260)][:count]
            assert len([*wild.generate_many(prompts, max_tokens=3, top_k=count, logprobs=count)]) == count


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2}])
@pytest.mark.slow
def test_a_mesh_gives_the_same_tokens(wild, models, devices, mesh):
    expected = [reply.ids for reply in wild.generate_many(PROMPTS[1:3], max_tokens=12)]
    devices(4 if mesh else 2)
    model = easylaunch.load(models / "wild-run", batch_size=2, mesh=mesh | {"tensor": 2} if mesh else {})
    if mesh:  # The server compiles from shapes alone, whose shardings must be those of the real arrays.
        model._generator.warm_up(2)
    assert [reply.ids for reply in model.generate_many(PROMPTS[1:3], max_tokens=12)] == expected
    keys = model._generator.engine(2).runner._caches[0][0]
    assert keys.addressable_shards[0].data.shape[2] == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 3}, np.array([0, 4, 2, 3]) / 9),
        ({"top_p": 0.69}, np.array([0, 4, 0, 3]) / 7),
        ({"top_p": 0.71}, np.array([0, 4, 2, 3]) / 9),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, np.array([0, 4, 0, 3]) / 7),
        ({"min_p": 0.49, "top_k": 9}, np.array([0, 4, 2, 3]) / 9),
    ],
)
def test_filters_keep_what_they_should(options, expected):
    numbers = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | options
    odds = jax.jit(filtered)(np.log(np.float32([[1, 4, 2, 3]])), **{k: np.float32([[v]]) for k, v in numbers.items()})
    np.testing.assert_allclose(odds[0] / odds.sum(), expected, atol=1e-6)


def test_draws_follow_the_probabilities_and_a_seed_repeats_them(wild):
    likeliest = wild.generate("a", max_tokens=1, logprobs=4).top_logprobs[0]
    expected = np.exp([value / 2 for _, value in likeliest])
    drawn = [wild.generate("a", max_tokens=1, temperature=2, top_k=4, seed=seed).ids[0] for seed in range(600)]
    counts = collections.Counter(drawn)
    assert counts.keys() == dict(likeliest).keys()
    np.testing.assert_allclose([counts[one] / 600 for one, _ in likeliest], expected / expected.sum(), atol=0.06)
    hot = {"max_tokens": 60, "temperature": 50}
    replies = [reply.ids for reply in wild.generate_many(PROMPTS, seed=-1, **hot)]
    assert wild.generate(PROMPTS[2], seed=-1, **hot).ids == replies[2] != wild.generate(PROMPTS[2], **hot).ids
    assert 250 < max(itertools.chain(*replies)) < Bytes.size


def test_penalties_are_those_of_the_formulas(wild, models):
    prompt = PROMPTS[5]
    reply = wild.generate(prompt, max_tokens=60, repetition_penalty=1.1, presence_penalty=-0.9, frequency_penalty=0.4)
    logits = our_logits(ids=np.array([prompt + reply.ids]), model={"pretrained": str(models / "wild")})[0]
    for count, token in enumerate(reply.ids):
        row = logits[len(prompt) + count - 1, : Bytes.size].copy()
        for one in {*prompt, *reply.ids[:count]}:
            row[one] = row[one] / 1.1 if row[one] > 0 else row[one] * 1.1
        for one, times in collections.Counter(reply.ids[:count]).items():
            row[one] += 0.9 - 0.4 * times
        assert row.argmax() == token
    assert len(set(reply.ids)) < len(reply.ids) and reply.ids != wild.generate(prompt, max_tokens=60).ids


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([b"a", b"b", "🎉".encode(), "é".encode(), b"\xf0\x9f"]), min_size=1, max_size=9),
    st.lists(st.text("ab🎉", min_size=1, max_size=3), max_size=2),
)
def test_a_transcript_is_the_text_up_to_its_first_stop(parts, stops):
    raw, transcript, shown = b"".join(parts), StreamDecoder(SPELLING, [97], stops), ""
    for count, byte in enumerate(raw, 1):
        shown += transcript.add(byte, count == len(raw))
        text = raw[:count].decode(errors="replace")
        assert transcript.stopped == any(stop in text for stop in stops)
        if transcript.stopped:
            break
    assert shown == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


SPELLING = Detokenizer(Bytes())


def test_a_chat_is_encoded_as_in_training_and_ends_with_its_turn(chat, answers):
    for question, answer in answers.items():
        reply = chat.generate([{"role": "user", "content": question}])
        assert (reply.text, reply.finish_reason, reply.ids[-1]) == (answer, "stop", Bytes.eos_id)
        assert reply.prompt_tokens == 1 + len(f"User:\n{question}\nAssistant:\n")
    hi = [{"role": "user", "content": "hi"}]
    assert list(chat.stream(hi, stop=["ENX", "END"]))[5:] == [" ", "🎉", *" there, "]
    assert chat.generate(hi, max_tokens=5).finish_reason == "length"
    assert chat.generate(hi, beams=3).text == answers["hi"]
    assert chat.generate(hi, beams=2, stop="there", length_penalty=0).text == "Hello 🎉 "


def test_streams_may_overlap_or_be_dropped(models, answers):
    model, questions = easylaunch.load(models / "chat"), [[{"role": "user", "content": one}] for one in answers]
    streams = [model.stream(one) for one in questions]
    starts = [next(stream) for stream in streams]
    streams.pop().close()
    assert [reply.text for reply in model.generate_many(questions)] == [*answers.values()]
    assert [start + "".join(rest) for start, rest in zip(starts, streams, strict=False)] == [*answers.values()][:2]


def test_a_reply_ends_where_the_context_does_and_bad_input_is_explained(wild):
    reply = wild.generate([5] * 397)
    assert (len(reply.ids), reply.finish_reason) == (3, "length")
    for prompt, options, words in [
        ([5] * 400, {}, "400 tokens, which leaves no room"),
        ([5, 300], {}, "300 is no message, and no token id"),
        ([{"role": "humna", "content": ""}], {}, 'unknown role "humna"'),
        ("\ud800", {}, "not a whole character"),
        ("a", {"top_p": 2}, "top_p = 2 must be at most 1"),
        ("a", {"temprature": 1}, "Did you mean temperature"),
        ("a", {"beams": 2, "top_k": 3}, "draws nothing"),
    ]:
        with pytest.raises(easylaunch.UsageError, match=words):
            wild.generate(prompt, **options)


def test_defaults_come_from_the_generation_config(wild, models, capsys):
    theirs = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "max_new_tokens": 9, "no_repeat_ngram_size": 2}
    Path(shutil.copytree(models / "wild", "copy"), "generation_config.json").write_text(json.dumps(theirs))
    reply = easylaunch.load("copy").generate("a", seed=1)
    assert (
        reply
        == wild.generate("a", seed=1, temperature=0.7, top_p=0.9, max_tokens=9)
        != wild.generate("a", max_tokens=9)
    )
    assert "no_repeat_ngram_size is not implemented" in capsys.readouterr().err
    greedy = theirs | {"do_sample": False}
    assert [sampling_for(greedy, own).temperature for own in ({}, {"top_k": 3}, {"temperature": 2})] == [0, 0.7, 2]


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.slow
def test_a_lora_run_writes_with_its_adapter_and_so_does_its_hook(cli, models, quantization):
    model = {"pretrained": str(models / "wild"), "quantization": quantization, "attention": "vanilla"}
    hook = {"type": "samples", "prompts": ["none"], "max_tokens": 12, "every": 2}
    data, lora = {"path": "text.txt", "seq_len": 16}, {"rank": 2, "targets": ["_proj", "lm_head"]}
    sections = {"model": model, "data": data, "lora": lora, "optimizer": {"lr": 0.1}, "hooks": {"look": hook}}
    easylaunch.train(sections | {"run_dir": "run", "train": {"steps": 3, "batch_size": 2}})
    reply = easylaunch.load("run").generate("none", max_tokens=12, logprobs=0)
    assert_greedy([[Bytes.bos_id, *b"none"]], [reply], "run")
    samples = [
        line.partition("Sample at ")[2] for line in Path("run/train.log").read_text().split("\n") if "Sample" in line
    ]
    assert samples[1:] == [f"step 3: 'none' → {reply.text!r}"] and samples[0].startswith("step 2")
    if not quantization:  # It trained on plain text, though its base has a template.
        command = "generate", "run", "--prompt", "none", "--max-tokens", 12
        assert cli(*command)[1] == reply.text + "\n"
        assert cli(*command, "--system", "a", "--data.chat_template", "chatml")[0] == 0


@pytest.mark.slow
def test_a_run_saved_on_eight_devices_writes_the_same_on_one(devices):
    devices(8)
    hooks, model = {"look": {"type": "samples", "prompts": ["al"], "max_tokens": 9}}, {"attention": "vanilla"}
    tiny.train(model=model, mesh={"tensor": 2}, train={"steps": 2, "batch_size": 4}, hooks=hooks)
    devices(1)
    reply = easylaunch.load("run").generate("al", max_tokens=9, logprobs=0)
    assert_greedy([[Bytes.bos_id, *b"al"]], [reply], "run", mesh={"tensor": 1})
    assert f"'al' → {reply.text!r}" in Path("run/train.log").read_text()


def test_a_model_with_no_cache_is_recomputed():
    sections = {"data": {"path": "text.txt", "seq_len": 64}, "train": {"steps": 30}, "optimizer": {"type": "adamw"}}
    easylaunch.train(easylaunch.load_config("custom_model", run_dir="run", **sections))
    model, prompts = easylaunch.load("run"), [[*b"alpha be"], [*b"g"], [*b"delta " * 5]]
    assert_greedy(prompts, list(model.generate_many(prompts, max_tokens=20, logprobs=0)), "run")
    assert len(model.generate("a", beams=2, max_tokens=4).ids) == 4
    assert "Sample at step 30" in Path("run/train.log").read_text()


def test_logits_that_are_not_finite_are_an_error_and_spoil_no_later_reply(models):
    from safetensors.numpy import load_file, save_file

    weights = load_file(Path(shutil.copytree(models / "wild", "copy"), "model.safetensors"))
    weights["model.embed_tokens.weight"][Bytes.bos_id] = np.inf
    save_file(weights, "copy/model.safetensors")
    model = easylaunch.load("copy")
    expected = model.generate([1, 2], max_tokens=4)
    with pytest.raises(easylaunch.Error, match="not finite"):
        model.generate("a long prompt")
    assert model.generate([1, 2], max_tokens=4) == expected


def test_the_command_streams_reads_a_file_and_chats(cli, models, answers, monkeypatch):
    assert cli("generate", models / "chat", "--prompt", "none")[:2] == (0, answers["none"] + "\n")
    raw = ["--raw", "--prompt", "User:\nhi\nAssistant:\n", "--stop", "none", "--stop", ","]
    assert cli("generate", f"{models}/chat@150", *raw)[1] == "Hello 🎉 there\n"
    rows = [{"prompt": "hi", "id": 7}, {"messages": [{"role": "user", "content": "<eos>"}]}]
    printed = cli("generate", models / "chat", "--prompts", tiny.jsonl("in.jsonl", rows), "--batch-size", 2)[1]
    first, second = map(json.loads, printed.splitlines())
    assert (first["id"], first["completion"], second["completion"]) == (7, answers["hi"], answers["<eos>"])
    Path("typed").write_text("hi\n\n/reset\nnone\nonce more, please\n")
    with open("typed") as typed:
        monkeypatch.setattr("sys.stdin", typed)
        status, out, err = cli("generate", models / "chat")
    assert out == f"{answers['hi']}\n{answers['none']}\n"
    assert status == 2 and "no room in a context of 64" in err  # The last turn came with the one before it.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--optimizer.lr 1", "optimizer.lr has no effect on generation"),
        ("--top-p 3", "--top-p 3 must be at most 1"),
        ("--prompts in.jsonl", 'in.jsonl, line 2: a row needs either "prompt" or "messages"'),
        ("--model.quantization int3", "int3"),
        ("--data.tokenizer bytes", "has its own"),
    ],
)
def test_the_command_explains_mistakes(cli, models, words, message):
    tiny.jsonl("in.jsonl", [{"prompt": "a"}, {"text": "b"}])
    status, out, err = cli("generate", models / "chat", *words.split())
    assert (status, out) == (2, "") and message in err
