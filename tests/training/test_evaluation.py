import json
import signal

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.data.batches import _sampled
from easylaunch.training import evaluation

ROWS = [{"input_ids": np.random.default_rng(row).integers(264, size=3 + row % 12).tolist()} for row in range(21)]


@pytest.mark.parametrize("packing", [False, True])
def test_each_token_counts_once_the_last_short_batch_included(packing):
    path, losses = tiny.jsonl("rows.jsonl", ROWS), []

    def one_by_one(run):
        padded = np.array([row["input_ids"] + [0] * (14 - len(row["input_ids"])) for row in ROWS])
        for row, log_probs in zip(ROWS, np.asarray(jax.nn.log_softmax(run.model()(padded))), strict=True):
            losses.extend(-log_probs[at, target] for at, target in enumerate(row["input_ids"][1:]))

    # Packed, a document that two rows share loses context. One row that holds them all keeps each whole.
    data = {"eval_path": path, "packing": packing, "seq_len": 256 if packing else 16}
    metrics = tiny.train(data=data, hooks={"plain": tiny.hook(on_end=one_by_one)}).metrics
    assert metrics["eval/tokens"] == len(losses) and metrics["eval/loss"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_max_batches_takes_the_same_batches_each_time():
    data = {"eval_path": tiny.jsonl("rows.jsonl", ROWS[:20]), "packing": False}
    tiny.train(data=data, optimizer={"lr": 0}, eval={"every": 2, "max_batches": 2}, model={"dropout": 0.1})
    assert list(losses := tiny.curve(key="eval/loss")) == [2, 4, 6] and len(set(losses.values())) == 1
    sample = _sampled(np.arange(8), 8, 20)
    assert len(set(sample)) == 8 and max(sample) >= 17
    assert tiny.curve(key="eval/tokens")[2] == sum(len(ROWS[row]["input_ids"]) - 1 for row in sample)


def test_the_eval_command_gives_the_runs_own_figures_for_any_checkpoint(cli):
    worsen = tiny.hook(
        on_step_end=lambda run: run.step == 5 and run.state.weights.update({"model.norm.weight": np.full(16, -9.0)})
    )
    tiny.train(data={"eval_fraction": 0.1}, eval={"every": 2}, checkpoint={"every": 2}, hooks={"worsen": worsen})
    tiny.train(data={"eval_fraction": 0.1})
    losses = tiny.curve(key="eval/loss")
    for reference, step in (("run", 6), ("run@2", 2), ("run@best", 4)):
        status, out, _ = cli("eval", reference, "--hooks", "none")
        assert status == 0 and json.loads(out)["loss"] == losses[step]
    status, _, err = cli("eval", "run@3")
    assert status == 2 and "one of 2, 4, 6" in err


def test_eval_without_a_run_needs_only_the_evaluation_data(cli, workplace):
    status, out, _ = cli("eval", "--config", tiny.TINY, "--data.path", "none", "--data.eval_path", "text.txt")
    metrics = json.loads(out)
    assert status == 0 and metrics["tokens"] == (workplace / "text.txt").stat().st_size + 1
    assert metrics["loss"] == pytest.approx(np.log(264), abs=0.05) and not (workplace / "runs").exists()


@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.slow
def test_an_evaluation_that_a_signal_cuts_short_is_made_on_resume(step, monkeypatch):
    watch = easylaunch.EarlyStopping(metric="train/loss", patience=9)
    sections = {"data": {"eval_fraction": 0.1}, "eval": {"every": 2}, "hooks": {"watch": watch}}
    tiny.train("whole", **sections)
    batches, calls = evaluation.evaluation_batches, []

    def interrupted(rows, size, most, own=None):
        calls.extend([most] if most is None and own is not None else [])  # Without `own`, it only counts bytes.
        for batch in batches(rows, size, most, own):
            yield batch
            if len(calls) == step // 2:
                signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "evaluation_batches", interrupted)
        result = tiny.train(**sections)
    assert (result.status, tiny.checkpoints()) == ("stopped", [step]) and step not in tiny.curve(key="eval/loss")
    assert easylaunch.resume("run").status == "finished"
    assert tiny.curve(key="eval/loss") == tiny.curve("whole", "eval/loss") and tiny.curve() == tiny.curve("whole")


def test_best_warns_when_the_best_step_was_not_kept(cli):
    score = tiny.hook(on_eval=lambda run: run.metrics.update({"eval/loss": run.step}))
    tiny.train(data={"eval_fraction": 0.1}, eval={"every": 2}, hooks={"score": score})
    tiny.drop_saved_hooks()
    assert "Step 2 had the lowest eval/loss, but was not kept" in cli("eval", "run@best")[2]
