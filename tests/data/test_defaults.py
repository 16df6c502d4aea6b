"""With no setting to say so, no example is cut, no tool call is lost and no damaged cache is read."""

import json
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch import ConfigError, Context, DataError, load_config
from easylaunch.build.planned_length import with_planned_length
from easylaunch.context import Inherited
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader, repeat_warnings
from easylaunch.data.iterable import blank
from easylaunch.data.rows import as_data
from easylaunch.data.text.vocabulary import check_tokenizer_early
from easylaunch.generation.model_ref import find
from easylaunch.runs.record import RunRecord
from easylaunch.schema.loading import resolve

MODEL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "attention": "vanilla"}
NO_CALLS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
FIRST_CALL = NO_CALLS.replace("{{ eos", "{{ m.tool_calls[0].function.name if m.tool_calls }}{{ eos")
BOTH_WAYS = pytest.mark.parametrize("streaming", [False, True])


def chats(*lengths, name="chats.jsonl"):
    """Of so many inputs each: BOS, one byte of prompt and the answer."""
    return tiny.jsonl(name, [{"prompt": "q", "completion": "a" * (length - 2)} for length in lengths])


def created(stored=None, model=None, **data):
    context = Context(load_config(model=model or {}, data=data), tiny.QUIET, inherited=Inherited(stored))
    return as_data(context.config.data.create(context)), context


def trained_tokens(rows):
    return int(rows.take(np.arange(len(rows)))["mask"].sum())


@pytest.mark.parametrize(
    ("longest", "model", "length"),
    [
        (100, {}, 512),
        (1024, {}, 1024),
        (1025, {}, 1152),
        (9000, {}, 8192),
        (9000, {"max_position_embeddings": 32768}, 9088),
        (1025, {"max_position_embeddings": 1000}, 1000),
        (300, {"max_position_embeddings": 256, "learned_positions": True}, 256),
    ],
)
def test_the_length_fits_the_longest_example_up_to_the_context(longest, model, length, capsys):
    data, context = created(path=chats(10, longest), model=model)
    assert context.record.choices["seq_len"] == length
    assert trained_tokens(data.train) == 9 + min(longest, length) - 1
    warning = f"warning: 1 of 2 train rows are truncated to data.seq_len {length}"
    assert (warning in capsys.readouterr().err) == (longest > length)


def test_pairs_fit_and_a_limit_on_the_prompt_shortens_the_rows():
    path = tiny.jsonl("pairs.jsonl", [{"prompt": "q" * 2000, "chosen": "a" * 600, "rejected": "b"}])
    assert trained_tokens(created(path=path)[0].train) == 601 + 2
    assert created(path=path, max_prompt_length=100)[1].record.choices["seq_len"] == 768


def test_evaluation_data_fits_too_and_leaves_the_training_rows_alone():
    data, context = created(path=chats(10, 20), eval_path=chats(2000, name="held.jsonl"))
    assert (context.record.choices["seq_len"], trained_tokens(data.eval)) == (512, 1999)


def test_a_stream_fits_its_first_rows_with_room_to_spare_and_counts_what_it_cuts(capsys):
    assert blank(created(path=chats(10, 700), streaming=True)[0].train)["inputs"].shape[1] == 768
    data, context = created(path=chats(600, *[10] * 1100, 1280, 1281, 1290), streaming=True)
    data.train.take(np.arange(1))
    data.close()
    assert context.record.choices["seq_len"] == 1280
    assert "warning: 2 of the rows read so far are truncated to data.seq_len 1280" in capsys.readouterr().err


@BOTH_WAYS
def test_a_mix_fits_its_longest_source_and_its_text_fills_those_rows(streaming):
    sources = {"a": {"path": chats(10)}, "b": {"path": chats(700, name="b.jsonl")}, "c": {"path": "text.txt"}}
    data, context = created(sources=sources, streaming=streaming)
    assert context.record.choices["seq_len"] == blank(data.train.sources["c"])["inputs"].shape[1] == 768
    assert with_planned_length(context.config).data.seq_len == 768


def test_a_plan_reads_only_local_data_for_the_length(cli):
    assert "8 rows × 768 tokens" in cli("plan", "--data.path", chats(700), "--target", "h100:1")[1]
    assert with_planned_length(load_config(data={"type": "chat", "path": "owner/name"})).data.seq_len == 2048


def test_the_fitted_length_is_kept_for_a_resume_for_generation_and_for_export(cli):
    sections = {"model": MODEL, "data": {"path": chats(10, 600), "eval_path": "chats.jsonl"}, "run_dir": "run"}
    sections |= {"train": {"steps": 2, "batch_size": 1}, "log": {"tensorboard": False}}
    assert easylaunch.train(sections | {"hooks": {"stop": tiny.signal_at(1)}}).status == "stopped"
    result = easylaunch.train(sections)
    assert (result.status, tiny.record()["choices"]["seq_len"]) == ("finished", 640)
    assert created(RunRecord(**tiny.record()), path=chats(10, name="short.jsonl"))[1].record.choices["seq_len"] == 640
    exported = json.loads(Path(easylaunch.export("run", "out"), "config.json").read_text())
    assert exported["max_position_embeddings"] == 640
    assert find("run", None).context == 640
    assert easylaunch.evaluate("run")["loss"] == pytest.approx(result.metrics["eval/loss"])


def calling(count):
    calls = [{"function": {"name": f"f{number}", "arguments": {}}} for number in range(count)]
    return [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": calls}]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("row", "template"),
    [
        ({"messages": calling(1)}, NO_CALLS),
        ({"messages": calling(2)}, FIRST_CALL),
        ({"chosen": calling(1), "rejected": calling(2)}, NO_CALLS),
    ],
)
def test_a_template_that_drops_a_tool_call_is_refused(row, template, streaming, cli):
    words = ["data", "preview", "--data.path", tiny.jsonl("a.jsonl", [row]), f"--data.streaming={streaming}"]
    status, _, said = cli(*words, "--data.chat_template", template)
    assert status == 2 and "a.jsonl, line 1" in said and "chatml or plain" in said
    for name in ("chatml", "plain"):
        assert '"name": "f0"' in cli(*words, "--data.chat_template", name)[1]


def test_a_run_that_began_without_its_tool_calls_goes_on_and_its_cache_lets_no_other_begin(capsys):
    data = {"path": tiny.jsonl("a.jsonl", [{"messages": calling(1)}] * 3), "chat_template": NO_CALLS}
    record = created(RunRecord(step=1), **data)[1].record
    assert "the chat template leaves out a tool call. This run began so" in capsys.readouterr().err
    assert created(RunRecord(step=2).updated_with(record), **data)[1].record.row_rules == 1
    for stored in (None, RunRecord(step=1, row_rules=2)):
        with pytest.raises(DataError, match="line 1: the chat template leaves out a tool call"):
            created(stored, **data)


@BOTH_WAYS
def test_text_is_not_read_as_bytes_for_a_large_vocabulary_unless_that_is_meant(streaming):
    large, ids = {"vocab_size": 151_936}, tiny.jsonl("ids.jsonl", [{"input_ids": [150_000, 5, 6]}])
    for data in ({"path": "text.txt"}, {"path": chats(10)}, {"sources": {"a": {"path": "text.txt"}}}):
        with pytest.raises(ConfigError, match="151,936, but data.tokenizer is not set"):
            created(model=large, streaming=streaming, **data)
        assert created(model=large, streaming=streaming, tokenizer="bytes", **data)[1].vocab_size == 151_936
        assert created(RunRecord(step=1), large, streaming=streaming, **data)[1].vocab_size == 151_936
    assert created(model=large, streaming=streaming, path=ids)[1].vocab_size == 151_936
    assert len(created(model=large, type="synthetic", rows=4)[0].train) == 4


def test_a_missing_tokenizer_is_refused_before_a_job_is_queued_and_in_the_job(cli):
    words = ["--model.vocab_size", 151_936, "--data.path", "text.txt"]
    status, _, said = cli("submit", *words, "--run-dir", "run")
    assert status == 2 and "data.tokenizer is not set" in said and not Path("run").exists()
    Path("frozen.toml").write_text(cli("config", *words)[1])
    config = resolve(["frozen.toml"], saved=True).config
    with pytest.raises(ConfigError, match="data.tokenizer is not set"):
        check_tokenizer_early(config.data, config.model)
    ids = tiny.jsonl("ids.jsonl", [{"tokens": [150_000, 5]}])
    config = load_config("frozen.toml", data={"path": ids, "columns": "tokens"})
    check_tokenizer_early(config.data, config.model)


def test_token_ids_need_no_tokenizer_in_a_split_of_another_name():
    Path("ids").mkdir()
    tiny.jsonl("ids/train.jsonl", [{"text": "words"}])
    tiny.jsonl("ids/test.jsonl", [{"input_ids": [150_000, 5, 6]}])
    config = load_config(model={"vocab_size": 151_936}, data={"path": "ids", "split": "test"})
    check_tokenizer_early(config.data, config.model)
    with pytest.raises(ConfigError, match="data.tokenizer is not set"):
        check_tokenizer_early(easylaunch.replace(config.data, split="train"), config.model)


def test_hundreds_of_epochs_get_a_warning(capsys):
    rows = created(path=chats(10, 10), packing=False)[0].train
    assert list(repeat_warnings(Loader(rows, BatchSizes(2), 0), 99)) == []
    assert "300 epochs over its data" in next(repeat_warnings(Loader(rows, BatchSizes(2), 0), 300))
    sources = {"few": {"path": chats(10)}, "many": {"path": "text.txt"}}
    [warning] = repeat_warnings(Loader(created(sources=sources, seq_len=16)[0].train, BatchSizes(2), 0), 200)
    assert "200 epochs over data.sources.few" in warning
    stream = created(path=chats(10), streaming=True)[0].train
    stream.take(np.arange(120))
    stream.close()
    assert capsys.readouterr().err.count("The stream has made 100 epochs") == 1


def zeros(content):
    return bytes(len(content))


def hole(content):
    return content[:4096] + bytes(4096) + content[8192:]


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokens.bin", zeros),
        ("tokens.bin", hole),
        ("tokens.bin", lambda content: content[:-8]),
        ("starts.bin", zeros),
        ("about.json", zeros),
        ("about.json", lambda content: b"{}"),
    ],
)
def test_a_damaged_cache_is_built_again(name, damage, has_checksums):
    def tokens():
        return created(path="text.txt", cache_dir="cache")[0].train.tokens.tolist()

    expected = [257 + 2**31, *Path("text.txt").read_bytes(), 258]
    assert tokens() == expected
    [file] = Path("cache").rglob(name)
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    if not has_checksums:
        file.with_name("checksums.json").unlink()
    assert tokens() == expected and file.read_bytes() == whole


def test_a_sound_cache_without_checksums_is_kept():
    created(path="text.txt", cache_dir="cache")
    [file] = Path("cache").rglob("tokens.bin")
    file.with_name("checksums.json").unlink()
    written = file.stat().st_mtime_ns
    created(path="text.txt", cache_dir="cache")
    assert file.stat().st_mtime_ns == written and file.with_name("checksums.json").exists()
