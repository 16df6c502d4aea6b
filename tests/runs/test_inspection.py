"""Looking inside a run: its metrics, its weights and its checkpoints."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import easylaunch
import tiny
from easylaunch.checkpoint.index import find_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


def test_metrics_are_a_table_and_weights_have_each_layers_name(whole):
    table = easylaunch.read_metrics("whole")
    assert table["train/loss"].to_dict() == tiny.curve("whole")
    weights = easylaunch.read_weights("whole@4")
    np.testing.assert_array_equal(weights[UP], tiny.stored("whole", 4)["model.layers.mlp.up_proj.weight"][1])
    assert sum(weight.size for weight in weights.values()) == tiny.record("whole")["parameters"]


def test_an_adapter_is_read_as_trained_or_merged(made):
    tiny.train(model={"pretrained": "base"}, lora={"rank": 2})
    assert {name.rpartition(".")[2] for name in easylaunch.read_weights("run")} == {"lora_A", "lora_B"}
    exported = load_file(easylaunch.export("run", "out") / "model.safetensors")
    tiny.assert_same_bits(dict(easylaunch.read_weights("run", merged=True)), exported)


def test_an_export_can_be_the_mean_of_steps_and_of_other_runs(whole, stopped, cli):
    status, _, said = cli("export", "whole", "out", "--average", 2, 4, "run")
    assert status == 0, said
    parts = [tiny.stored(*one)["lm_head.weight"] for one in (("whole", 2), ("whole", 4), ("run", 3))]
    np.testing.assert_allclose(load_file("out/model.safetensors")["lm_head.weight"], np.mean(parts, 0), atol=1e-7)
    assert "the mean of 3 checkpoints" in Path("out/README.md").read_text()
    easylaunch.export("whole", "out", overwrite=True)
    assert "the mean" not in Path("out/README.md").read_text()
    tiny.train("other", model={"rope_theta": 500}, train={"steps": 1})
    for steps, message in {"2 2": "each named once", "2 5": "no checkpoint '5'", "2 other": "model.rope_theta"}.items():
        status, _, said = cli("export", "whole", "bad", "--average", *steps.split())
        assert status == 2 and message in said and not Path("bad").exists()


def test_classifiers_with_their_labels_in_another_order_have_no_mean(cli):
    rows = tiny.jsonl("rows.jsonl", [{"text": "ab"[n % 2], "label": "xy"[n % 2]} for n in range(8)])
    for labels in ("xy", "yx"):
        model = {"labels": list(labels), "num_hidden_layers": 1, "attention": "vanilla"}
        data = {"type": "labelled", "path": rows}
        tiny.train(labels, model=model, data=data, lora={"rank": 2, "targets": [".*"]}, train={"steps": 1})
    status, _, said = cli("export", "xy", "bad", "--average", "xy", "yx")
    assert status == 2 and "model.labels" in said


def test_status_lists_the_checkpoints_of_one_run(cli):
    tiny.train(data={"eval_fraction": 0.1}, checkpoint={"every": 3, "weights_only": True})
    listed = json.loads(cli("status", "run", "--json")[1])["checkpoints"]
    assert [(one["step"], one["tokens"], one["eval_loss"], one["holds"]) for one in listed] == [
        (3, tiny.curve(key="train/tokens")[3], None, ["weights"]),
        (6, tiny.curve(key="train/tokens")[6], tiny.curve(key="eval/loss")[6], ["weights", "optimizer"]),
    ]
    assert cli("status", "run")[1].splitlines()[-1].startswith("6 ")


def test_a_hook_keeps_an_optimizers_state_across_a_resume():
    outer = optax.chain(optax.clip(1.0), optax.adam(0.1))

    def step(run):
        weights = run.state.weights
        state = run.hook_state.setdefault("outer", outer.init(weights))
        assert jax.tree.structure(state) == jax.tree.structure(outer.init(weights))
        updates, run.hook_state["outer"] = outer.update(weights, state)
        run.state = run.state.replace(weights=optax.apply_updates(weights, optax.tree.scale(0.01, updates)))

    hooks = {"outer": tiny.hook(on_step_end=step)}
    tiny.train(hooks=hooks, checkpoint={"every": 3})
    easylaunch.resume("run@3", hooks=hooks)
    for item in ("weights", "hooks"):
        tiny.assert_same_bits(tiny.stored("run", 6, item), tiny.stored("run", "6.rewound", item))


def test_named_sets_have_their_own_losses_and_stay_out_of_training_and_of_the_main_loss():
    Path("corpus").mkdir()
    Path("corpus/text.txt").write_text(Path("text.txt").read_text())
    sets = {
        "greek": tiny.jsonl("corpus/greek.jsonl", [{"text": "αβγ δ"}] * 5),
        "rows": tiny.jsonl("rows.jsonl", [{"text": "pi"}]),
    }
    metrics = tiny.train(data={"path": "corpus", "eval_fraction": 0.1}, eval={"sets": sets}).metrics
    assert tiny.train("plain", data={"eval_fraction": 0.1}).metrics["eval/loss"] == metrics["eval/loss"]
    alone = easylaunch.evaluate("plain", {"data": {"eval_path": sets["greek"]}})
    assert metrics["eval/loss/greek"] == alone["loss"]
    assert metrics["eval/bits_per_byte/greek"] == pytest.approx(alone["loss"] * 10 / 9 / math.log(2))  # With EOS.
    only_sets = easylaunch.evaluate("run", {"data": {"eval_fraction": None}})
    assert only_sets["loss"] == pytest.approx((50 * only_sets["loss/greek"] + 3 * only_sets["loss/rows"]) / 53)
    with pytest.raises(easylaunch.DataError, match=r"eval\.sets\.lost: .*there is no file"):
        tiny.train("bad", eval={"sets": {"lost": "lost.jsonl"}})


def test_bits_per_byte_counts_the_bytes_of_the_text_with_any_tokenizer(cli):
    assert cli("data", "tokenizer", "bpe", "--data.path", "text.txt", "--vocab-size", 270)[0] == 0
    texts = ["alpha beta  gamma\n", " δέλτα pi 😀"]
    data = {"tokenizer": "bpe", "eval_path": tiny.jsonl("rows.jsonl", [{"text": text} for text in texts])}
    metrics = easylaunch.evaluate(tiny.config(data=data))
    size = len("".join(texts).encode())
    assert metrics["tokens"] < size
    assert metrics["bits_per_byte"] == pytest.approx(metrics["loss"] * metrics["tokens"] / size / math.log(2))


def test_the_best_checkpoint_goes_by_any_metric():
    def score(run):
        run.metrics["eval/score"] = [0, 1, 5, 2, 9, 3, 4][run.step]

    sections = {"data": {"eval_fraction": 0.1}, "eval": {"every": 1}, "hooks": {"score": tiny.hook(on_eval=score)}}
    tiny.train(**sections, checkpoint={"keep": 1, "keep_best": 2, "best_metric": "eval/score", "best_mode": "max"})
    assert tiny.checkpoints() == [2, 4, 6]
    assert [find_checkpoint(f"run@{which}").step for which in ("best", "min:eval/score", "max:train/lr")] == [4, 6, 2]
    with pytest.raises(easylaunch.ConfigError, match="Set best_mode to min or max"):
        tiny.config(checkpoint={"best_metric": "eval/score"})
    with pytest.raises(easylaunch.TrainingError, match=r"'eval/acuracy' is not evaluated. Use one of eval/loss"):
        tiny.train("typo", **sections, checkpoint={"best_metric": "eval/acuracy", "best_mode": "max"})
