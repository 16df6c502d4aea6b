"""Every field of a row is used, named as unused, or refused; and a stored run keeps to its rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import easylaunch
import tiny
from easylaunch import KTO, ConfigError, Context, DataError, load_config
from easylaunch.config.values import FlagValues
from easylaunch.context import Inherited
from easylaunch.data.chat.templates import with_defaults
from easylaunch.data.preview import preview
from easylaunch.data.text.tokenizer import Bytes
from easylaunch.errors import RunError
from easylaunch.generation.loading import load_generator
from easylaunch.generation.model_ref import find
from easylaunch.generation.prompt_rows import prompts_of
from easylaunch.generation.prompts import PromptDefaults, PromptEncoder
from easylaunch.runs.record import RunRecord

CASES = Path(tiny.TINY).with_name("cases") / "misread"
MARKERS = ["<|user|>", "<|assistant|>", "<|im_start|>", "<|im_end|>"]
ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT, PAIR = {"messages": [ASK, SAY]}, {"prompt": "Q", "chosen": "A", "rejected": "B"}
FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
CALL = f"<|tool_call>{json.dumps(FUNCTION)}<tool_call|>"
OLD_RUN = RunRecord(step=1)


@pytest.fixture(params=[False, True], ids=["cached", "streamed"])
def read(request):
    """Gives the distinct segments of the training rows, sorted, with ⟦⟧ around what is trained."""

    def segments(rows, stored=None, **data):
        if isinstance(rows, str) and (CASES / rows).exists():
            template = (CASES / rows).with_suffix(".jinja")
            data = ({"chat_template": str(template)} if template.exists() else {}) | data
            rows = str(CASES / rows)
        data = {"path": rows if isinstance(rows, str) else tiny.jsonl("rows.jsonl", rows), "packing": False} | data
        # Rows with labels would otherwise be read for KTO.
        is_unpaired = isinstance(load_config(data=data).objective, KTO)
        objective = {"objective": {"type": "lm"}} if is_unpaired else {}
        config = load_config(data=data | {"streaming": request.param}, **objective)
        if hasattr(config.data, "chat_template") and "chat_template" not in data:
            config = load_config(data=data | {"streaming": request.param, "chat_template": "raw"}, **objective)
        segments.context = context = Context(config, tiny.QUIET, inherited=Inherited(stored))
        context.tokenizer.add_special(MARKERS)
        built = config.data.create(context)
        lines = preview(built.train, 8, None, context.tokenizer, False).splitlines()
        built.close()
        return sorted({line.split(": ", 1)[1] for line in lines if line.startswith(("  segment", "  pair"))})

    return segments


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unpaired.jsonl", ["<bos>2+2?⟦4<eos>⟧"]),
        ("masked-ids.jsonl", ["ask:⟦OK⟧"]),
        ("skipped-turn.jsonl", ["<bos>Go.WRONG<eos>Again?⟦RIGHT<eos>⟧"]),
        (
            "prompt-parts.jsonl",
            [
                r'<bos>Add these.\n\n{"a": 17, "b": 25}⟦42<eos>⟧',
                "<bos>Passage: Ines rang at noon. Who rang?⟦Ines<eos>⟧",
            ],
        ),
        ("options.jsonl", ["Effort: high. user: Q<eos>assistant: ⟦A<eos>⟧"]),
        ("pandas-pairs.csv", ["<bos>Q⟦Bad<eos>⟧", "<bos>Q⟦Good<eos>⟧"]),
        ("value-parts.jsonl", ["<bos>Q⟦A<eos>⟧"]),
        (
            "tool-result.jsonl",
            [
                f"<|turn>user:Tide?<turn|><|turn>assistant:⟦{CALL}<turn|>⟧",
                f"<|turn>user:Tide?<turn|><|turn>assistant:⟦{CALL}⟧<|tool_response>RESULT<tool_response|>⟦Low.<turn|>⟧",
            ],
        ),
        ("no-end-of-turn.jsonl", ["<|user|>Q1<|assistant|>⟦A1<|user|>⟧Q2<|assistant|>⟦A2<eos>⟧"]),
        ("string-arguments.jsonl", ['user: Tide?<eos>assistant: ⟦tide {"port": "Brest"}<eos>⟧']),
    ],
)
def test_each_case_trains_what_it_means_and_stops_a_run_that_trained_other_tokens(read, name, expected):
    assert read(name) == expected
    assert read(name, read.context.record) == expected
    with pytest.raises(RunError, match=f"{name}, line .*Version 0.1.*--train.fork_from"):
        read(name, OLD_RUN)


def test_sharegpt_tools_get_the_shape_that_clients_send(read):
    with pytest.raises(DataError, match="leaves out the list of tools.*--data.ignore_fields tools"):
        read("sharegpt-tools.jsonl")
    [text] = read("sharegpt-tools.jsonl", ignore_fields="tools")
    assert json.loads(text.split("⟦")[1].removesuffix("<eos>⟧")) == {
        "type": "function", "function": FUNCTION, "id": "call00001"
    }  # fmt: skip
    assert '[{"type": "function", "function": {"name": "tide"' in read("sharegpt-tools.jsonl", chat_template="plain")[0]


def test_results_get_the_ids_of_their_calls(read):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{{ m.tool_calls | map(attribute='id') | join }}<eos>{% endfor %}"  # noqa: E501
    calls = [{"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}})} for name in "fg"]
    results = [{"role": "tool_response", "name": name, "content": name} for name in "gf"]
    assert read([{"messages": [ASK, *calls, *results, SAY]}], chat_template=template) == [
        "Q<eos>⟦call00001call00002<eos>⟧gcall00002<eos>fcall00001<eos>⟦A<eos>⟧"
    ]


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"training": False}, {"loss": False}, {"loss_scale": 0.0}, {"masked": True}]
)
def test_a_turn_is_left_out_by_any_trainers_flag(read, flag):
    assert read([{"messages": [ASK, SAY | flag, ASK, SAY]}]) == ["<bos>QA<eos>Q⟦A<eos>⟧"]


def test_labels_and_masks_are_read_from_tables(read):
    rows = [{"prompt": "Q", "completion": answer, "kto_tag": answer == "A"} for answer in "AB"]
    Path("rows.csv").write_text("prompt,completion,Label\nQ,A,True\nQ,B,False\n")
    assert read(parquet(rows)) == read("rows.csv") == ["<bos>Q⟦A<eos>⟧"]
    ids = {"input_ids": [65, 66, 67, 68], "assistant_masks": [False, True, True, True], "loss_mask": [1, 1, 0, 1]}
    assert read(parquet([ids])) == ["A⟦B⟧C⟦D⟧"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen_messages": [ASK, SAY], "rejected_messages": [ASK, SAY | {"content": "B"}]},
        CHAT | {"rejected_response": "B"},
        {key: str([one | {"content": PAIR[key]}]) for key, one in zip(PAIR, (ASK, SAY, SAY), strict=True)},
    ],
)
def test_other_forms_of_a_pair_are_read(read, row):
    kind = {"type": "preference"} if "messages" in row else {}
    assert read([row], **kind) == read(parquet([row]), **kind) == ["<bos>Q⟦A<eos>⟧", "<bos>Q⟦B<eos>⟧"]


def test_messages_as_numpy_prints_them_are_read(read):
    Path("rows.csv").write_text(f'messages\n"{np.array([ASK, SAY | {"content": "} {nan"}])}"\n')
    assert read("rows.csv") == ["<bos>Q⟦} {nan<eos>⟧"]


@pytest.mark.parametrize(
    ("row", "field", "data"),
    [
        (CHAT | PAIR, "rejected", {"type": "chat"}),
        (CHAT | {"rejected_response": "B"}, "rejected_response", {}),
        (CHAT | {"label": 0}, "label", {}),
        (CHAT | {"weight": 0.5}, "weight", {}),
        (CHAT | {"history": [["x", "y"]]}, "history", {}),
        ({"prompt": [ASK], "instruction": "Add.", "completion": "A"}, "instruction", {}),
        (CHAT | {"videos": ["a.mp4"]}, "videos", {}),
        (CHAT | {"image": "a.png"}, "image", {}),
        (CHAT | {"tools": [{"name": "f"}]}, "tools", {}),
        ({"messages": [ASK, SAY | {"loss_scale": 2}]}, "loss_scale", {}),
        ({"messages": [ASK, SAY | {"train_detail": [{"begin_offset": 0}]}]}, "train_detail", {}),
        ({"messages": [ASK | {"train": True}, SAY]}, "train", {}),
        (PAIR | {"margin": 2}, "margin", {}),
        ({"text": "QA", "segments": [{"label": False, "text": "Q"}]}, "segments", {}),
        ({"input_ids": [65, 66], "loss_mask": [1, 0.5]}, "loss_mask", {}),
        ({"input_ids": [65, 66, 67, 68], "position_ids": [0, 1, 0, 1]}, "position_ids", {}),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_it_is_ignored_or_the_run_began_with_it(read, row, field, data):
    kept = read([row], OLD_RUN, **data)
    with pytest.raises(DataError, match=f"rows.jsonl, line 1: .*--data.ignore_fields {field}"):
        read([row], **data)
    assert read([row], ignore_fields=field, **data) == kept != []


def test_a_template_that_drops_a_message_is_refused(read):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<eos>{% endfor %}"
    with pytest.raises(DataError, match="leaves out a system message. Set data.chat_template"):
        read([CHAT | {"system": "Q"}], chat_template=template)


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"text": "a", "label": False, "url": "b"}, "'label', 'url'"),
        ({"input_ids": [65, 66], "text": "AB"}, "'text'"),
        (CHAT | {"label": "maths", "prompt": "Q", "context": "lost"}, "'context', 'label'"),
        ({"messages": [ASK | {"name": "Ines"}, SAY | {"mood": 1}]}, "'messages.mood', 'messages.name'"),
        (PAIR | {"score": 1, "chat_template_kwargs": {"effort": 1}}, "'chat_template_kwargs.effort', 'score'"),
    ],
)
def test_unused_fields_are_named_once_each_time(read, row, names, capsys):
    for path in ([row] * 3, [row] * 3, parquet([row])):
        read(path)
        said = capsys.readouterr().err
        assert said.count("unused fields") == 1 and f"unused fields: {names}." in said


def test_a_file_full_of_special_tokens_asks_what_they_are(read):
    text = r"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"
    quoted = ["<bos>⟦" + text.replace("<|", r"\<|") + "<eos>⟧"]
    assert read("preformatted.jsonl", special_tokens="parse") == [f"<bos>⟦{text}<eos>⟧"]
    assert read("preformatted.jsonl", special_tokens="text") == read("preformatted.jsonl", OLD_RUN) == quoted
    Path("stories.txt").write_text("<bos>One<eos>Two<eos>Three<eos>")
    chats = [{"prompt": "<bos>Q<pad>", "completion": "A<eos>"}] * 2
    for rows in ("preformatted.jsonl", "stories.txt", chats):
        with pytest.raises(ConfigError, match="is full of text .* data.special_tokens"):
            read(rows)
    assert read("stories.txt", special_tokens="parse") == ["<bos>⟦One<eos>Two<eos>Three<eos>⟧"]
    assert read(chats, special_tokens="parse") == ["<bos>Q<pad>⟦A<eos>⟧"]


def test_rare_special_tokens_stay_text_with_a_count(read, capsys):
    read([{"text": "a<eos>"}] * 3 + [{"text": "a"}] * 40)
    assert " 3 " in next(line for line in capsys.readouterr().err.splitlines() if "kept as text" in line)


def test_a_long_text_is_never_cut_inside_a_special_token(read):
    Path("long.txt").write_text("语言<|im_end|>" * 6000 + "语")
    [text, *_] = read("long.txt", special_tokens="parse", seq_len=60_000, packing=True)
    assert text.count("语言<|im_end|>") >= 6000 and "\\" not in text


def test_template_kwargs_come_from_the_setting_and_the_row_and_are_kept_for_generation(read):
    options = {"chat_template": str(CASES / "options.jinja"), "chat_template_kwargs": {"effort": "low"}}
    assert read([CHAT], **options)[0].startswith("Effort: low.")
    assert read.context.record.chat_template_kwargs == {"effort": "low"}
    assert read("options.jsonl", **options)[0].startswith("Effort: high.")
    assert read.context.record.chat_template_kwargs == {"effort": "high"}
    with pytest.raises(DataError, match="cannot set 'chat_template'"):
        read([CHAT | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])


def test_a_mix_hands_its_settings_to_its_sources(cli):
    path = tiny.jsonl("rows.jsonl", [{"prompt": "<pad>", "completion": "A", "label": 0}] * 3)
    template = "{{ 'off' if think is false }}{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    flags = {"sources.a.path": path, "chat_template": template, "chat_template_kwargs.think": "false"}
    flags |= {"special_tokens": "parse", "ignore_fields": "label"}
    status, out, _ = cli("data", "preview", *(word for key in flags for word in (f"--data.{key}", flags[key])))
    assert status == 0 and ": off<pad><eos>⟦A<eos>⟧" in out


def test_prompt_rows_are_rendered_as_in_training():
    tokenizer = Bytes("{{ effort }} {{ tools | tojson }} {% for m in messages %}{{ m.content }}<eos>{% endfor %}")
    encode = PromptEncoder(tokenizer)
    encode.defaults = PromptDefaults.of(RunRecord(chat_template_kwargs={"effort": "high"}))
    rows = {
        "a": {"prompt": "Q", "system": "S", "tools": [{"name": "f"}], "id": 1},
        "b": {"messages": [ASK], "chat_template_kwargs": {"effort": "low"}},
    }
    prompts, unused = prompts_of(rows, [])
    assert [tokenizer.decode(encode(prompt, "").ids) for prompt in prompts.values()] == [
        'high [{"type": "function", "function": {"name": "f"}}] S<eos>Q<eos>',
        "low null Q<eos>",
    ]
    assert unused == {"id"}


@pytest.mark.slow
def test_a_runs_template_kwargs_are_the_default_of_generate_serve_and_export():
    from easylaunch.serving.exchange import requests_for
    from easylaunch.serving.protocol import Chat, Refusal

    data = {"path": str(CASES / "options.jsonl"), "chat_template": str(CASES / "options.jinja"), "seq_len": 64}
    tiny.train(data=data, train={"steps": 1}, model={"attention": "vanilla"})

    def served(writer, **fields):
        [request] = requests_for(Chat(model="run", messages=[ASK], **fields), writer)
        return writer.tokenizer.decode(request.ids).split(".")[0]

    writer = load_generator(find("run", None), tiny.QUIET)
    assert (served(writer), served(writer, chat_template_kwargs={"effort": "low"})) == ("Effort: high", "Effort: low")
    with pytest.raises(Refusal, match="cannot set 'chat_template'"):
        served(writer, chat_template_kwargs={"chat_template": "{{ 1 }}"})
    flags = [("--data.chat_template_kwargs", FlagValues(["effort=max"]))]
    assert served(load_generator(find("run", None, flags=flags), tiny.QUIET)) == "Effort: max"
    exported = Path(easylaunch.export("run", "out"), "chat_template.jinja").read_text()
    render = Bytes(exported).for_transformers.apply_chat_template
    assert [render([ASK], tokenize=False, **kwargs)[:12] for kwargs in ({}, {"effort": "low"})] == [
        "Effort: high",
        "Effort: low.",
    ]


def test_defaults_in_a_template_add_no_text():
    render = Bytes(with_defaults("\n{{ a }}{{ b }}", {"a": False, "b": "it's"})).for_transformers.apply_chat_template
    assert render([ASK], tokenize=False) == "\nFalseit's"
