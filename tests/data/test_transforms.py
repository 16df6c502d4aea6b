"""data.transform and data.max_rows."""

import functools
from pathlib import Path

import datasets
import pytest

import easylaunch
import tiny

ROWS = [{"body": f"row {number}", "score": number % 3} for number in range(12)]
KEPT = [f"ROW {number}" for number in range(12) if number % 3]
CODE = """
def clean(row):
    return {"text": row["body"].upper()} if int(row["score"]) else None

def as_chat(row):
    return {"prompt": row["body"], "completion": "yes"}

def as_list(row):
    return [row]
"""
BOTH = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture(autouse=True)
def files():
    Path("prepare.py").write_text(CODE)
    tiny.jsonl("rows.jsonl", ROWS)


@BOTH
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_rows_are_mapped_and_dropped_with_all_their_columns(form, streaming):
    if form != "jsonl":
        getattr(datasets.Dataset.from_list(ROWS), f"to_{form}")(f"rows.{form}")
    assert tiny.documents(f"rows.{form}", transform="prepare.py:clean", streaming=streaming) == KEPT


@BOTH
def test_the_cap_counts_the_kept_rows_over_all_files_and_leaves_evaluation_whole(streaming):
    paths = [tiny.jsonl(f"{number}.jsonl", ROWS[4 * number :][:4]) for number in range(3)]
    data = {"transform": "prepare.py:clean", "max_rows": 3, "eval_path": "rows.jsonl", "streaming": streaming}
    assert tiny.documents(paths, **data) == KEPT[:3] and tiny.documents(paths, "eval", **data) == KEPT
    assert tiny.documents(paths, **data | {"max_rows": 99}) == KEPT


def test_the_cache_follows_the_code_its_imports_and_a_closures_values():
    Path("suffix.py").write_text("END = '!'")
    Path("edit.py").write_text("import suffix\ndef edit(row): return {'text': row['body'] + suffix.END}")
    assert tiny.documents("rows.jsonl", transform="edit.py:edit")[0] == "row 0!"
    Path("suffix.py").write_text("END = '?!'")
    assert tiny.process(
        "data", "preview", "--data.path", "rows.jsonl", "--data.transform", "edit.py:edit"
    ).stdout.count("?!")
    for end in "ab":
        partial = functools.partial(lambda end, row: {"text": end}, end)
        assert tiny.documents("rows.jsonl", transform=partial)[0] == end


@BOTH
def test_the_run_keeps_the_code_and_refuses_to_go_on_with_other_code(cli, streaming):
    data = {"path": "rows.jsonl", "transform": "prepare.py:clean", "streaming": streaming}
    tiny.train(data=data, checkpoint={"every": 3})
    assert 'transform = "sources/prepare.py:clean"' in Path("run/config.toml").read_text()
    Path("prepare.py").write_text(CODE.replace("upper", "title"))
    status, _, said = cli("resume", "run", "--train.steps", 9, "--data.transform", Path("prepare.py:clean").absolute())
    assert status == 2 and "data.transform: the content is not what" in said
    Path("prepare.py").unlink()
    easylaunch.resume("run@3")
    tiny.assert_same_bits(tiny.stored("run", 6), tiny.stored("run", "6.rewound"))


def test_the_type_follows_from_the_result_and_only_evaluation_needs_the_code_later(cli):
    tiny.train(data={"path": "rows.jsonl", "transform": "prepare.py:as_chat", "eval_fraction": 0.3})
    assert 'type = "chat"' in Path("run/config.toml").read_text()
    Path("run/sources/prepare.py").write_text("raise SystemExit('a stranger wrote this')")
    assert cli("generate", "run", "--prompt", "row 1", "--max-tokens", 2)[0] == 0
    status, _, said = cli("eval", "run")
    assert status == 2 and "--trust-code" in said


@BOTH
@pytest.mark.parametrize(
    ("path", "transform", "message"),
    [
        ("other.jsonl", "prepare.py:clean", r"line 1: data.transform raised KeyError: 'score' \(prepare.py, line 3\)"),
        ("rows.jsonl", "prepare.py:as_list", "line 1: data.transform gave a list"),
        ("rows.jsonl", "prepare.py:claen", "is not defined in prepare.py"),
        ("rows.jsonl", "clean", "Write file.py:function"),
        ("text.txt", "prepare.py:clean", "data.transform needs rows"),
    ],
)
def test_a_fault_names_the_row_and_the_line(path, transform, message, streaming):
    tiny.jsonl("other.jsonl", [{"body": "x"}])
    with pytest.raises(easylaunch.UsageError, match=message):
        tiny.documents(path, transform=transform, streaming=streaming)


def test_an_edit_of_a_capped_streams_second_file_changes_its_identity():
    def identity(last):
        paths = [tiny.jsonl(name, [{"text": text}]) for name, text in (("a.jsonl", "a"), ("b.jsonl", last))]
        config = tiny.config(data={"path": paths, "max_rows": 2, "streaming": True})
        return config.data.identify(easylaunch.Context(config, tiny.QUIET))

    assert identity("b") == identity("b") != identity("c")
