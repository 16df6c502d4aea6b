import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import easylaunch
import tiny
from easylaunch.data.chat.packing import pack
from easylaunch.data.text.tokenizer import load_tokenizer
from easylaunch.generation.prompts import PromptEncoder

CASES = Path(tiny.TINY).with_name("cases")
HEADED = (
    "{% for m in messages %}[{{ m.role }}]CONTENT{{ eos_token }} {% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
SIMPLE = HEADED.replace("CONTENT", "{{ m.content }}")
THINKING = HEADED.replace(
    "CONTENT",
    "{% set parts = m.content.split('</t>') %}{% if m.role == 'assistant' and loop.last %}"
    "<t>{{ parts[0].replace('<t>', '') if parts[1:] }}</t>{% endif %}{{ parts[-1] }}",
)
CALLING = HEADED.replace(
    "CONTENT", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
)


def talk(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def build(rows, **data):
    path = rows if isinstance(rows, str) else tiny.jsonl("rows.jsonl", rows)
    context = easylaunch.Context(easylaunch.load_config(data={"path": path, "packing": False} | data), tiny.QUIET)
    return context.config.data.create(context), context.tokenizer


def texts(rows, **data):
    """Each segment's ids, with which of them are trained."""
    built, _ = build(rows, **data)
    batch, found = built.train.take(range(len(built.train))), []
    for row, index in enumerate(range(len(built.train))):
        at = 0
        for example in built.train.order[built.train.row_starts[index] : built.train.row_starts[index + 1]]:
            for length in np.diff(built.train.spans[example])[:, 0] - 1:
                ids = [batch["inputs"][row, at], *batch["targets"][row, at : at + length]]
                found.append(list(zip(map(int, ids), [False, *batch["mask"][row, at : at + length]], strict=True)))
                at += length
    return found


def shown(rows, **data):
    """Each segment as text, with braces around what is trained."""
    tokenizer = build(rows, **data)[1]
    marked = (
        "".join(("{%s}" if trained else "%s") % tokenizer.decode([one]) for one, trained in text)
        for text in texts(rows, **data)
    )
    return [text.replace("}{", "") for text in marked]


@pytest.fixture
def fusing(tmp_path):
    """A tokenizer that adds BOS, pads with EOS, has a real id 0, and joins a space to a following # alone."""
    import tokenizers

    letters = [chr(one) for one in range(33, 127)] + [" ", " #", "\n"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(letters)}, [(" ", "#")]))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<end>"])
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(letters))])
    (folder := tmp_path / "tokenizer").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return str(folder)


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (SIMPLE, ["OK", "OK", "OK", "OK"], "[user]OK<eos> [assistant]{OK<eos>} [user]OK<eos> [assistant]{OK<eos>}"),
        (SIMPLE, ["q", ""], "[user]q<eos> [assistant]{<eos>}"),
        (SIMPLE.replace("content", "content | trim"), [" q", " a\n"], "[user]q<eos> [assistant]{a<eos>}"),
        (
            THINKING,
            ["q", "<t>a</t>a", "q", "<t>b</t>c"],
            "[user]q<eos> [assistant]{a<eos>} [user]q<eos> [assistant]{<t>b</t>c<eos>}",
        ),
        (THINKING, ["q", "a"], "[user]q<eos> [assistant]<t></t>{a<eos>}"),
        (
            "{% for m in messages %}{{ m.content }}{{ eos_token if loop.last else '<pad>' }}{% endfor %}",
            ["q", "a", "r", "b"],
            "q<pad>{a<pad>}r<pad>{b<eos>}",
        ),
        (
            "{% for m in messages %}<pad>{{ m.content }} {% endfor %}",
            ["q", "a", "r", "b"],
            "<pad>q <pad>{a <pad>}r <pad>{b<eos>}",
        ),
        (
            "{% for m in messages %}> {% generation %}{{ m.content }} END {% endgeneration %}{% endfor %}",
            ["q", "a"],
            "> q END > {a END}",
        ),
        (
            "s<pad>{% for m in messages %}<bos>{{ m.content }}{{ '<eos>' if loop.last else '<pad>' }}{% endfor %}",
            ["q", "a", "r", "b"],
            "s<pad><bos>q<pad><bos>{a<pad>}<bos>r<pad><bos>{b<eos>}",
        ),
        ("{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}", ["q", "a"], "2024q{a<eos>}"),
        ("plain", ["q", "a", "unanswered"], "<bos>User:\nq\nAssistant:\n{a<eos>}"),
    ],
)
def test_each_assistant_turns_text_and_its_end_are_trained(template, turns, expected):
    assert shown([{"messages": talk(*turns)}], chat_template=template) == [expected]


def test_a_template_that_hides_a_turn_is_an_error_with_the_row():
    template = "{% for m in messages[-2:] %}{{ m.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(easylaunch.DataError, match="rows.jsonl, line 2: message 2 cannot be told apart"):
        build([{"messages": talk("q", "a")}, {"messages": talk("q", "a", "r", "b")}], chat_template=template)


def test_a_switch_trains_everything_and_a_weight_of_zero_nothing():
    assert shown([{"messages": talk("q", "a")}], chat_template="raw", train_on="all") == ["<bos>{qa<eos>}"]
    messages = talk("q", "a", "r", "b")
    messages[1]["weight"] = 0
    assert shown([{"messages": messages}], chat_template="raw") == ["<bos>qa<eos>r{b<eos>}"]
    row = {"prompt": talk("q", "a", "r"), "completion": talk("", "b")[1:]}
    assert shown([row], chat_template="raw") == ["<bos>qa<eos>r{b<eos>}"]


def test_there_is_one_bos_and_eos_and_id_zero_are_trained(fusing):
    (text,) = texts([{"messages": talk("a", "!")}], tokenizer=fusing, chat_template="raw")
    assert text == [(97, False), (64, False), (0, True), (98, True)]


def test_a_prompt_for_generation_has_one_bos_too(fusing):
    tokenizer = load_tokenizer(fusing)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    assert [PromptEncoder(tokenizer)(one, "").ids for one in ("a", talk("a"))] == [[97, 64], [97, 64, 98]]
    tokenizer.bos_id = None
    assert PromptEncoder(tokenizer)("a", "").ids == [64]


def test_a_special_token_that_the_text_spells_stays_text(capsys):
    (text,) = texts([{"messages": talk("<bos>", "a<eos>b")}], chat_template="raw")
    assert text == [(257, False), *((one, False) for one in b"<bos>"), *((one, True) for one in (*b"a<eos>b", 258))]
    assert "1 of the rows spell out a special token" in capsys.readouterr().err


def test_so_does_an_end_of_turn_that_the_tokenizer_does_not_call_special(fusing):
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    (text,) = texts([{"messages": talk("a", "<end>")}], tokenizer=fusing, chat_template=template)
    assert [one for one, trained in text if trained] == [*(ord(letter) - 33 for letter in "<end>"), 99]


@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.sampled_from(["<eos>", "<", "[assistant]", " ", "\n", "é", "{{ 1 }}", "OK"]), max_size=4).map(
            "".join
        ),
        min_size=4,
        max_size=4,
    )
)
def test_any_answers_are_trained_exactly(turns):
    (text,) = texts([{"messages": talk(*turns)}], chat_template=SIMPLE, special_tokens="text")
    assert [one for one, trained in text if trained] == [*turns[1].encode(), 258, *turns[3].encode(), 258]


@pytest.mark.parametrize("kind", ["chat", "single", "pairs"])
def test_every_form_of_a_case_is_recognized_and_gives_the_same_tokens(kind):
    import pyarrow.json
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.json.read_json(CASES / f"{kind}.jsonl"), "rows.parquet")
    first, *others = (texts(str(file), chat_template="chatml") for file in [*CASES.glob(f"{kind}.*"), "rows.parquet"])
    assert len(first) > 3
    assert others == [first] * len(others)


def test_sharegpt_roles_may_be_mixed_and_a_misspelt_one_names_its_line():
    roles, said = ["system", "human", "user", "gpt"], ["s", "q", "r", "a"]
    rows = [{"conversations": [{"from": role, "value": text} for role, text in zip(roles, said, strict=True)]}]
    assert shown(rows, chat_template=SIMPLE) == ["[system]s<eos> [user]q<eos> [user]r<eos> [assistant]{a<eos>}"]
    with pytest.raises(easylaunch.DataError, match='rows.jsonl, line 2: unknown role "humna"'):
        build([*rows, {"conversations": [{"from": "humna", "value": "q"}]}])


def test_other_columns_can_be_named_and_an_input_joins_its_instruction():
    Path("rows.csv").write_text("Ticket,Reply,output\nq,a,wrong\n")
    columns = {"prompt": "ticket", "completion": "reply"}
    assert shown("rows.csv", columns=columns, chat_template="raw") == ["<bos>q{a<eos>}"]
    assert shown([{"instruction": "i", "input": "x", "output": 7}], chat_template="raw") == ["<bos>i\n\nx{7<eos>}"]


def test_tool_calls_keep_their_own_keys_in_every_form():
    import pyarrow
    import pyarrow.parquet

    def row(arguments):
        call = {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        return {"messages": [*talk("q"), call, {"role": "tool", "content": "r"}, *talk("", "a")[1:]]}

    arguments = [{"city": "Oslo"}, {"n": 3}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, arguments))), "rows.parquet")
    for rows in (list(map(row, arguments)), [row(json.dumps(one)) for one in arguments], "rows.parquet"):
        trained = [[one for one, trained in text if trained] for text in texts(rows, chat_template=CALLING)]
        assert trained == [[*json.dumps(one).encode(), 258, *b"a", 258] for one in arguments]


def test_a_prompt_that_fills_the_row_is_dropped_and_counted_or_cut_from_its_start(cli):
    long, short = {"messages": talk("p" * 200, "12345")}, {"messages": talk("q", "a" * 100)}
    data, _ = build([long, short], seq_len=64, chat_template="raw")
    assert data.notes == {"train examples": 1, "train truncated": 1, "train dropped": 1}
    assert shown([short], seq_len=8, chat_template="raw") == ["<bos>q{aaaaaaa}"]
    assert shown([long], seq_len=8, chat_template="raw", truncation="keep_end") == ["<bos>pp{12345<eos>}"]
    status, _, error = cli("train", "--data.path", tiny.jsonl("long.jsonl", [long]), "--data.seq_len", 64)
    assert (status, "1 of 1 train rows are dropped" in error) == (2, True)


def test_a_token_that_fuses_with_one_answer_is_scored_in_both(fusing):
    expected = ["<s>Rank:{ #1</s>}", "<s>Rank:{ first</s>}"]
    assert shown([{"prompt": "Rank: ", "chosen": "#1", "rejected": "first"}], tokenizer=fusing) == expected
    assert shown([{"chosen": "Rank: #1", "rejected": "Rank: first"}], tokenizer=fusing) == expected


def test_both_answers_of_a_pair_keep_tokens_after_the_same_prompt():
    rows = [{"prompt": "012345678", "chosen": "ab", "rejected": "r" * 200}]
    assert shown(rows, seq_len=14) == ["<bos>012345678{ab<eos>}", "<bos>012345678{rrrrr}"]
    assert shown(rows, seq_len=7, truncation="keep_end") == ["<bos>678{ab<eos>}", "<bos>678{rrrr}"]
    assert shown(rows, max_prompt_length=3, max_completion_length=2) == ["<bos>78{ab}", "<bos>78{rr}"]


@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_no_held_out_row_is_trained(kind):
    keys = ["completion"] if kind == "chat" else ["chosen", "rejected"]
    rows = [{"prompt": chr(65 + number), **{key: key for key in keys}} for number in range(20)]
    data, _ = build(rows, eval_fraction=0.2)
    prompts = [part.take(range(len(part)))["inputs"][:, 1].tolist() for part in (data.train, data.eval)]
    assert prompts == [list(range(65, 81)), list(range(81, 85))]


def test_another_template_rebuilds_the_cache():
    rows = [{"messages": talk("q", "a")}]
    for ending in ("A", "B"):
        Path("t.jinja").write_text(SIMPLE.replace("]", f"]{ending}", 1))
        assert shown(rows, chat_template="t.jinja") == [f"[user]{ending}q<eos> [assistant]{ending}{{a<eos>}}"]


def test_packing_splits_nothing_and_wastes_little():
    sizes = np.random.default_rng(0).lognormal(5, 0.8, 5000).clip(1, 1024).astype(int)
    filled = np.bincount(pack(sizes, 1024), sizes)
    assert filled.max() <= 1024
    assert filled.mean() > 0.99 * 1024
    rows = [{"messages": talk("q", "a" * size)} for size in (20, 5, 20, 9, 3)]
    assert len(build(rows, packing=True, seq_len=36, chat_template="raw")[0].train) == 2
    assert sorted(shown(rows, packing=True, seq_len=36, chat_template="raw")) == sorted(
        shown(rows, chat_template="raw")
    )


def test_preview_marks_the_trained_tokens_and_prepare_counts_them(cli):
    flags = ["--data.path", tiny.jsonl("p.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "bc"}])]
    assert "pair 1, chosen: <bos>q⟦a<eos>⟧\n  pair 1, rejected: <bos>q⟦bc<eos>⟧\n" in cli("data", "preview", *flags)[1]
    assert "7, of which 5 are trained" in cli("data", "prepare", *flags)[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hello"}, "the messages are 'hello', not a list"),
        ({"messages": [{"content": "a"}]}, "has no role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no content"),
        ({"messages": talk([{"type": "input_audio"}], "a")}, "the content part .* is not text"),
        ({"messages": talk("\ud83d", "a")}, "not a whole character"),
        ({"prompt": "q", "completion": None}, r"the row has prompt, completion \(null\)"),
        ({"prompt": "q", "answer": ["Paris", "paris"]}, "is not one text"),
        ({"prompt": "q", "response": "a", "answer": "b"}, "two columns could be the completion"),
        ({"prompt": "q", "completion": float("nan")}, r"completion \(null\)"),
        (7, "the row is 7"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(row, message):
    with pytest.raises(easylaunch.DataError, match=f"rows.jsonl, line 2: .*{message}"):
        build([{"messages": talk("q", "a")}, row])


ASK, SAY = talk("q"), talk("", "a")[1:]
LISTED = json.dumps(talk("x", "y"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "i", "question": "q", "answer": "a"}, "i\n\nq{a"),
        ({"instruction": "i", "input": "", "context": "c", "output": "a", "text": "all of it"}, "i\n\nc{a"),
        ({"instruction": "i", "input": float("nan"), "prompt": "Task: i", "output": "a"}, "Task: i{a"),
        ({"instruction": "i", "history": [["q", "r"]], "system": "s", "output": "a"}, "sqr<eos>i{a"),
        ({"messages": talk("q", "r", "s"), "response": "a"}, "qr<eos>s{a"),
        ({"prompt": "q", "completion": ASK + SAY}, "q{a"),
        ({"prompt": "q", "completion": LISTED}, "q{" + LISTED),
        ({"messages": ASK, "chosen": "a", "rejected": "b"}, "q{a"),
        ({"input": {"messages": ASK}, "preferred_output": SAY, "non_preferred_output": "b"}, "q{a"),
        ({"prompt": "q", "chosen": SAY + ASK + SAY, "rejected": SAY + talk("q", "b")}, "a<eos>q{a"),
        ({"prompt": [{"role": "system", "content": "s"}], "chosen": ASK + SAY, "rejected": talk("q", "b")}, "sq{a"),
    ],
)
def test_no_part_of_a_row_is_lost_or_doubled(row, expected):
    assert shown([row], chat_template="raw")[0] == f"<bos>{expected}<eos>}}"


def test_a_prompt_or_a_named_column_that_is_missing_is_an_error():
    with pytest.raises(easylaunch.DataError, match="line 1: no prompt"):
        build([{"prompt": None, "chosen": "I do", "rejected": "I don't"}])
    with pytest.raises(easylaunch.DataError, match="has a column 'cxt'"):
        build([{"instruction": "i", "ctx": "c", "output": "a"}], columns={"input": "cxt"})
    assert shown([{"ticket": "q", "response": "a"}], columns={"prompt": "ticket"}) == ["<bos>q{a<eos>}"]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"query": "q", "chosen": "It is 4", "rejected": "It is 5"}, "no prompt column"),
        ({"messages": talk("q", "")}, "an empty answer"),
        ({"messages": [*ASK, SAY[0] | {"reasoning": "why"}]}, "reasoning in the last answer"),
    ],
)
def test_what_is_not_trained_as_written_gets_a_warning(row, warning, capsys):
    build([row], chat_template=SIMPLE)
    assert warning in capsys.readouterr().err


def test_a_pair_whose_answers_are_the_same_or_become_so_is_dropped(capsys):
    answers = [("a", "a"), ("I agree", "I refuse"), ("a", "b")]
    data, _ = build([{"prompt": "q", "chosen": a, "rejected": b} for a, b in answers], max_completion_length=2)
    assert data.notes == {"train examples": 1, "train dropped": 1}
    assert "1 of the rows have the same chosen and rejected" in capsys.readouterr().err
