import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.training.run import EVENTS, RUN_AHEAD

NORM = "model.norm.weight"


def test_a_hook_sees_every_event_in_order():
    seen = []
    every = tiny.hook(**{event: lambda run, event=event: seen.append(f"{event[3:]} {run.step}") for event in EVENTS})
    tiny.train(train={"steps": 2}, data={"eval_fraction": 0.1}, hooks={"every": every})
    assert seen == ["start 0", "step_start 0", "step_end 1", "step_start 1", "step_end 2", "eval 2", "end 2"]


def test_the_loop_runs_a_few_steps_ahead_and_no_more_even_with_a_hooks_array_to_log():
    ahead = []

    def measure(run):
        ahead.append(len(run.in_flight))
        run.metrics["norm"] = run.state.weights[NORM].sum()

    result = tiny.train(train={"steps": 8}, log={"every": 5}, hooks={"measure": tiny.hook(on_step_end=measure)})
    assert ahead == [0, 1, RUN_AHEAD, RUN_AHEAD, 0, 1, RUN_AHEAD, 0]
    assert (
        list(tiny.curve(key="norm")) == list(range(1, 9)) and result.metrics["norm"] == result.state.weights[NORM].sum()
    )


def test_a_hook_changes_the_batch_and_replaces_the_state():
    def halve(run):
        run.batch["mask"][:, 8:] = False

    def reset(run):
        run.state = run.state.replace(weights={**run.state.weights, NORM: np.full(16, 2.0)})

    result = tiny.train(hooks={"edit": tiny.hook(on_step_start=halve, on_step_end=reset)})
    assert result.metrics["train/tokens"] == 6 * 4 * 8 and set(tiny.stored("run", 6)[NORM]) == {2}


def test_a_hooks_state_comes_back_as_it_was_and_may_hold_the_weights():
    kept = {
        "n": 2**70,
        "text": "é",
        3: [1.5, None, (True, float("inf"))],
        "host": np.arange(3) * 2**40,
        "one": np.float64(0.1),
    }
    seen = {}

    def keep(run):
        if run.step == 1:
            run.hook_state.update(kept, weights=run.state.weights, key=jax.random.key(4), empty=np.zeros((0, 2)))
            seen["first"] = np.array(run.state.weights[NORM])

    tiny.train(hooks={"keep": tiny.hook(on_step_end=keep), "stop": tiny.signal_at(4)})
    state = tiny.train(hooks={"keep": tiny.hook(on_step_end=keep)}).state.hooks["keep"]
    assert repr({key: state[key] for key in kept}) == repr(kept) and state["empty"].shape == (0, 2)
    assert state["key"] == jax.random.key(4) and np.array_equal(state["weights"][NORM], seen["first"])


def test_a_state_that_cannot_be_saved_shows_after_one_step():
    with pytest.raises(easylaunch.TrainingError, match="hooks.bad.seen is a set"):
        tiny.train(
            train={"steps": 10**6}, hooks={"bad": tiny.hook(on_start=lambda run: run.hook_state.update(seen=set()))}
        )


def test_a_misspelt_event_is_an_error():
    with pytest.raises(easylaunch.ConfigError, match="hooks.typo has no event on_step_ned"):
        tiny.train(hooks={"typo": tiny.hook(on_step_ned=print)})


def test_early_stopping_counts_across_a_resume_and_finishes_the_run():
    losses = dict(enumerate([5, 4, 4.5, 3.95, 4.2, 1, 1], 1))
    hooks = {"script": tiny.hook(on_eval=lambda run: run.metrics.update({"eval/loss": losses[run.step]}))}
    hooks["early"] = easylaunch.EarlyStopping(patience=3, min_delta=0.1)
    sections = {"data": {"eval_fraction": 0.1}, "eval": {"every": 1}, "train": {"steps": 7}, "log": {"every": 10}}
    tiny.train(**sections, hooks={**hooks, "stop": tiny.signal_at(4)})
    result = tiny.train(**sections, hooks=hooks)
    assert (result.status, result.step, tiny.checkpoints()[-1], list(tiny.curve())) == ("finished", 5, 5, [5])
    # As if killed between the last checkpoint and the record of the end.
    with open("run/run.json", "r+") as file:
        file.write(json.dumps(tiny.record() | {"status": "running"}).ljust(4000))
    assert tiny.train(**sections, hooks=hooks).step == 5


def test_the_moving_average_is_the_weighted_mean_and_is_what_is_evaluated(cli):
    tiny.train("plain", data={"eval_fraction": 0.1}, checkpoint={"every": 1, "keep": None})
    sections = {"data": {"eval_fraction": 0.1}}
    tiny.train(**sections, hooks={"ema": {"type": "ema", "decay": 0.5}, "stop": tiny.signal_at(3)})
    result = tiny.train(**sections, hooks={"ema": {"type": "ema", "decay": 0.5}})
    expected = np.average([tiny.stored("plain", step)[NORM] for step in range(1, 7)], 0, 0.5 ** np.arange(5, -1, -1))
    np.testing.assert_allclose(result.state.eval_weights[NORM], expected, atol=1e-6)
    assert tiny.curve() == tiny.curve("plain")
    averaged, raw = (json.loads(cli("eval", "run", *flags)[1])["loss"] for flags in ([], ["--hooks.ema", "none"]))
    assert averaged == result.metrics["eval/loss"] != raw == tiny.curve("plain", "eval/loss")[6]


def test_metrics_stay_strict_json_and_one_that_is_no_number_warns_once(capsys):
    odd = tiny.hook(on_step_end=lambda run: run.metrics.update(nan=jnp.nan, table=np.ones(2), text="a\nb"))
    tiny.train(hooks={"odd": odd}, log={"tensorboard": True})
    assert [(line["nan"], line["text"]) for line in tiny.lines()] == [(None, "a\nb")] * 6
    assert capsys.readouterr().err.count("warning:") == 1


@pytest.mark.parametrize(
    "events",
    [
        {"on_end": lambda run: 1 / 0},
        {"on_eval": lambda run: 1 / 0},
        {"on_eval": lambda run: run.hook_state.update(seen=set())},
    ],
)
@pytest.mark.slow
def test_an_error_after_the_last_step_loses_no_step(events):
    with pytest.raises((ZeroDivisionError, easylaunch.TrainingError)):
        tiny.train(data={"eval_fraction": 0.1}, hooks={"broken": tiny.hook(**events)})
    assert tiny.checkpoints() == [6] and tiny.record()["status"] == "failed"
    assert tiny.train(data={"eval_fraction": 0.1}).status == "finished"
    assert list(tiny.curve()) == list(range(1, 7)) and list(tiny.curve(key="eval/loss")) == [6]
