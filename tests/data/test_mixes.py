import collections
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import easylaunch
import tiny
from easylaunch import Context, Mix, TextSource
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.data.mixture.rows import Mixture
from easylaunch.data.rows import SequenceRows


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.sampled_from([0, 3 * 10**9]))
def test_any_stretch_has_each_sources_share_within_a_few_rows(weights, start):
    names = "abcde"[: len(weights)]
    mix = Mixture({name: SequenceRows([{"x": 0}]) for name in names}, dict(zip(names, weights, strict=True)), 0)
    batch = mix.take(start + np.arange(500))
    assert (sum(batch[f"from/{name}"] for name in names) == 1).all()
    for place, (name, weight) in enumerate(zip(names, weights, strict=True), 1):
        assert abs(batch[f"from/{name}"].sum() - 500 * weight / sum(weights)) <= place


def numbered(name, count, files=1):
    Path(name).mkdir()
    for file in range(files):
        tiny.jsonl(f"{name}/{file}.jsonl", [{"text": f"{name}{n}"} for n in range(file, count, files)])
    return {"path": name, "packing": False}


def test_streams_and_cached_sources_each_go_through_their_rows_and_resume():
    sources = {"a": numbered("a", 96, 16) | {"streaming": True, "shuffle_buffer": 16, "weight": 2}}
    sources |= {"b": numbered("b", 24) | {"streaming": True, "shuffle_buffer": 5}, "c": numbered("c", 12)}
    config = tiny.config(data={"type": "mix", "sources": sources}, train={"batch_size": 8})
    first, second = (Loader(config.data.create(Context(config, tiny.QUIET)).train, BatchSizes(8), 0) for _ in range(2))
    batches = [first.batch(8 * step)[0] for step in range(24)]
    rows = [bytes(ids[ids < 256].tolist()).rstrip(b"\0").decode() for batch in batches for ids in batch["targets"]]
    expected = {
        f"{name}{n}": times for name, size, times in (("a", 96, 1), ("b", 24, 2), ("c", 12, 4)) for n in range(size)
    }
    assert collections.Counter(rows) == expected
    assert first.epochs_at(192) == pytest.approx({"epoch/a": 1, "epoch/b": 2, "epoch/c": 4}, abs=0.05)
    second.seek(first.iterator_state())
    for step in range(23, 40):
        tiny.assert_same_bits(second.batch(8 * step)[0], first.batch(8 * step)[0])


MIX = """
extends = [{tiny}]
[data]
type = "mix"
seq_len = 32
eval_fraction = 0.2
[data.sources.prose]
path = "text.txt"
weight = 3
[data.sources.talk]
path = "chats.jsonl"
packing = false
"""


def test_a_mix_of_text_and_chats_reports_each_source(cli):
    tiny.jsonl("chats.jsonl", [{"prompt": f"{number}?", "completion": "yes"} for number in range(10)])
    Path("mix.toml").write_text(MIX.format(tiny=json.dumps(tiny.TINY)))
    assert cli("train", "--config", "mix.toml", "--run-dir", "run")[0] == 0
    last = easylaunch.resume("run", train={"steps": 8}).metrics
    # One row in four is a chat, with "yes" and its end.
    assert (last["train/tokens/talk"], last["train/epoch/talk"]) == (8 * 4, 1.0)
    assert last["train/tokens/prose"] == last["train/tokens"] - 32 > 700
    Path("held.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(True)[8:]))
    alone = easylaunch.evaluate("run", {"data": {"eval_path": "held.jsonl"}})
    assert (alone["loss"], alone["tokens"]) == (pytest.approx(last["eval/loss/talk"], abs=1e-5), 8)
    pooled = (8 * last["eval/loss/talk"] + (last["eval/tokens"] - 8) * last["eval/loss/prose"]) / last["eval/tokens"]
    assert last["eval/loss"] == pytest.approx(pooled)
    assert "from talk" in cli("data", "preview", "--config", "mix.toml", "--rows", 4)[1]
    assert "talk eval" in cli("data", "prepare", "--config", "mix.toml")[1]
    status, _, err = cli("resume", "run", "--data.sources.talk.weight", 2, "--train.steps", 9)
    assert status == 2 and "data.sources.talk.weight: 1.0 → 2.0" in err


@pytest.mark.parametrize("streaming", [False, True])
def test_an_empty_source_is_named(streaming):
    Path("empty.jsonl").touch()
    sources = {"fine": TextSource(path="text.txt"), "hollow": TextSource(path="empty.jsonl")}
    with pytest.raises(easylaunch.DataError, match="data.sources.hollow: .*empty.jsonl"):
        tiny.train(data=Mix(sources=sources, streaming=streaming))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "data.sources is empty"),
        ({"a": {"seq_len": 8}}, "unknown key data.sources.a.seq_len. Did you mean data.seq_len"),
        ({"a": {"weight": 0}}, "all have the weight 0"),
        ({"a": easylaunch.Text()}, "Give a source, such as a TextSource"),
        ({"a": {"type": "preference"}, "b": {}}, "mixes preference pairs with other rows"),
    ],
)
def test_mistakes_show_in_the_config(sources, message):
    with pytest.raises(easylaunch.ConfigError, match=message):
        tiny.config(data={"type": "mix", "sources": sources})


def test_a_host_reads_one_cursor_of_a_stream_that_has_few():
    sources = {"a": numbered("a", 64, 16) | {"cursors": 4}, "b": numbered("b", 64, 8) | {"cursors": 2}}
    config = tiny.config(data={"type": "mix", "sources": sources, "streaming": True})
    loader = Loader(config.data.create(Context(config, tiny.QUIET)).train, BatchSizes(4), 0)
    for step in range(80):
        loader.batch(4 * step, np.array([2, 3]))
    assert [key for key, at in loader.iterator_state().items() if at[0]] == ["a/2", "a/3", "b/1"]


def test_one_template_suits_all_the_sources_and_held_out_rows_stay_so():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    sources = {"a": {"path": tiny.jsonl("a.jsonl", [{"prompt": "1", "completion": "2"}] * 4)}}
    sources["b"] = {"path": tiny.jsonl("b.jsonl", [{"messages": turns}] * 4)}
    tiny.train(data={"type": "mix", "sources": sources, "eval_fraction": 0.25, "seq_len": 64}, train={"steps": 1})
    assert "role" in Path("run/tokenizer/chat_template.jinja").read_text()
    with pytest.raises(easylaunch.RunError, match="data.sources.a.eval_fraction"):
        easylaunch.resume("run", data={"sources": {"a": {"eval_path": "a.jsonl"}}}, train={"steps": 2})


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_can_be_shares_of_the_trained_tokens(streaming):
    tiny.jsonl("short.jsonl", [{"text": "x" * (1 + number % 3)} for number in range(90)])
    sources = {"long": {"path": "text.txt", "weight": 3}, "short": {"path": "short.jsonl", "packing": False}}
    config = tiny.config(data={"sources": sources, "weight_unit": "tokens", "streaming": streaming})
    batch = config.data.create(Context(config, tiny.QUIET)).train.take(np.arange(2000))
    assert batch["mask"][batch["from/long"]].sum() / batch["mask"].sum() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.stages 3.b=2 5.a=0", "stages = { 3 = { b = 2.0 }, 5 = { a = 0.0 } }"),
        ("--data.stages.3.b 2", "stages = { 3 = { b = 2.0 } }"),
        ("--data.stages 3.bb=2", "names 'bb', which is no source. Did you mean b?"),
        ("--data.stages b=2", "must give weights by step"),
        ("--data.stages 3.a=0 3.b=0", "all have the weight 0 after 3 steps"),
        ("--data.stages 6.a=2", "data.stages has no effect"),
    ],
)
def test_stages_as_flags(cli, flags, message):
    sources = ["--data.sources.a.path", "text.txt", "--data.sources.b.path", "text.txt"]
    assert message in "".join(cli("config", "--config", tiny.TINY, *sources, *flags.split())[1:])
