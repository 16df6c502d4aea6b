"""The files in tests/cases, against values that transformers gave on torch for SmolLM2-135M-Instruct."""

import functools
import json
from pathlib import Path

import pytest

import easylaunch
import tiny
from easylaunch.data.text.tokenizer import load_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]

CASES = Path(tiny.TINY).with_name("cases")
EXPECTED = json.loads((CASES / "expected.json").read_text())
MODEL = {"pretrained": EXPECTED["model"], "scan_layers": True}
WAYS = [(True, "auto"), (False, 1)]
"""Packing, and the micro-batch size."""


def rows_of(file, packing):
    context = easylaunch.Context(
        easylaunch.load_config(model=MODEL, data={"path": str(file), "packing": packing, "seq_len": 128}), tiny.QUIET
    )
    rows = context.config.data.create(context).train
    return {name: array.tolist() for name, array in rows.take(range(len(rows))).items()}


@pytest.mark.parametrize("kind", ["chat", "single", "pairs"])
def test_each_form_of_a_case_gives_the_same_rows(kind, monkeypatch):
    monkeypatch.setattr("easylaunch.data.text.tokenizer.load_tokenizer", functools.cache(load_tokenizer))
    files = sorted(CASES.glob(f"{kind}.*"))
    assert len(files) > 1
    for packing in (True, False):
        first, *others = (rows_of(file, packing) for file in files)
        assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("kind", "packing", "micro"), [("chat", *WAYS[1]), ("single", *WAYS[0]), ("pairs", *WAYS[0]), ("pairs", *WAYS[1])]
)
def test_evaluation_gives_the_expected_values(kind, packing, micro):
    data = {"eval_path": str(CASES / f"{kind}.jsonl"), "packing": packing, "seq_len": 128}
    config = {"model": MODEL, "data": data, "train": {"batch_size": 2, "micro_batch_size": micro}}
    found = easylaunch.evaluate(config=config | ({"objective": {"type": "orpo"}} if kind == "pairs" else {}))
    expected = {key.removeprefix("orpo_"): value for key, value in EXPECTED[kind].items() if key != "adamw_losses"}
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("packing", "micro"), WAYS)
@pytest.mark.sampled(2)
def test_four_updates_give_the_expected_losses(packing, micro, monkeypatch):
    monkeypatch.setattr("easylaunch.checkpoint.save.Saver.save", lambda *_: None)  # It would write 1.5 GB.
    easylaunch.train(
        {
            "run_dir": "run",
            "model": MODEL,
            "data": {"path": str(CASES / "chat.jsonl"), "packing": packing},
            "optimizer": {"lr": 2e-5, "weight_decay": 0},
            "scheduler": {"type": "constant"},
            "train": {"steps": 4, "batch_size": 1 if packing else 5, "micro_batch_size": micro},
            "log": {"every": 1},
        }
    )
    assert list(tiny.curve().values()) == pytest.approx(EXPECTED["chat"]["adamw_losses"], abs=2e-3)


@pytest.mark.parametrize(("name", "ids"), [("HuggingFaceTB/SmolLM2-135M", [1, 2]), (EXPECTED["model"], [])])
def test_lora_finds_the_chat_tokens_that_the_base_never_learned(name, ids):
    from easylaunch.build import base_model
    from easylaunch.build.data import build_data

    data = {"path": str(CASES / "chat.jsonl"), "chat_template": "chatml"}
    context = easylaunch.Context(
        easylaunch.load_config(model={"pretrained": name}, data=data, lora={"rank": 1}), tiny.QUIET
    )
    build_data(context)
    assert sorted(base_model.untrained_token_ids(context)) == ids
