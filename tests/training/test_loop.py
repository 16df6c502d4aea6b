import collections
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easylaunch
import tiny
from easylaunch.build.compiling import on_devices, persistent_cache
from easylaunch.objectives.next_token import next_token


def test_a_run_learns_and_leaves_its_folder(cli):
    status, out, err = cli(
        "train", "--config", tiny.TINY, "--train.steps", "60", "--log.every", "25", "--data.eval_fraction", "0.1"
    )
    run = Path(out.strip())
    assert status == 0 and run.parent == Path("runs").absolute() and run.name.startswith("tiny-")
    assert sorted(path.name for path in run.iterdir()) == [
        "checkpoints",
        "config.toml",
        "metrics.jsonl",
        "run.json",
        "train.log",
    ]
    last, record = tiny.lines(run)[-1], tiny.record(run)
    assert list(tiny.curve(run)) == [25, 50, 60] and last["eval/loss"] < 2 < math.log(264)
    assert last["train/tokens"] > 59 * 64 and last["train/perplexity"] == pytest.approx(math.exp(last["train/loss"]))
    assert {"perf/tokens_per_s", "perf/mfu", "memory/host_gib", "memory/device_gib", "time/compile_s"} <= last.keys()
    parameters = 2 * 264 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 32 + 2 * 16) + 16
    assert (record["format_version"], record["status"], record["step"], record["parameters"]) == (
        1,
        "finished",
        60,
        parameters,
    )
    assert record["choices"]["dtype"] == "float32" and record["versions"]["jax"] == jax.__version__
    assert f"parameters {parameters:,}" in err and "step 50/60  loss" in err
    assert "step 50/60  loss" in (run / "train.log").read_text()


def test_a_line_holds_the_mean_loss_since_the_line_before():
    tiny.train("each")
    tiny.train(log={"every": 4})
    each = list(tiny.curve("each").values())
    assert tiny.curve() == pytest.approx({4: np.mean(each[:4]), 6: np.mean(each[4:])}, rel=1e-12)


def test_the_step_is_traced_once():
    traces = []

    def objective(model, batch):
        traces.append(1)
        return next_token(model, batch)

    tiny.train(objective=tiny.Component(lambda _: objective), train={"epochs": 1.1})
    assert len(traces) == 1


@pytest.mark.parametrize(("rows", "batch_size", "epochs", "steps"), [(9, 4, 3, 7), (3, 8, 1, 1)])
def test_each_row_is_trained_once_an_epoch_and_only_the_last_batch_is_padded(rows, batch_size, epochs, steps):
    seen, path = collections.Counter(), tiny.jsonl("rows.jsonl", [{"input_ids": [row, 9, 9]} for row in range(rows)])
    count = tiny.hook(on_step_end=lambda run: seen.update(run.batch["inputs"][run.batch["mask"].any(1), 0].tolist()))
    result = tiny.train(
        data={"path": path, "packing": False},
        train={"epochs": epochs, "batch_size": batch_size},
        hooks={"count": count},
    )
    assert seen == dict.fromkeys(range(rows), epochs)
    assert (result.step, result.metrics["train/tokens"], result.metrics["train/epoch"]) == (
        steps,
        2 * rows * epochs,
        epochs,
    )


def test_a_count_of_tokens_stays_exact_past_2_to_the_31():
    def objective(model, batch):
        return next_token(model, batch) | {"tokens": jnp.int32(2**30 + 1)}

    assert tiny.train(objective=tiny.Component(lambda _: objective)).metrics["train/tokens"] == 6 * (2**30 + 1)


def poisoned(steps):
    def objective(model, batch):
        total, count = next_token(model, batch)["objective"]
        return {"loss": (total * batch["poison"][0], count)}

    def poison(run):
        run.batch["poison"] = np.full(4, np.nan if run.step + 1 in steps else 1, "f")

    return {"objective": tiny.Component(lambda _: objective), "hooks": {"poison": tiny.hook(on_step_start=poison)}}


def test_nan_from_step_3_on_ends_the_run_and_keeps_the_good_checkpoint():
    with pytest.raises(easylaunch.TrainingError, match="from step 3 on") as caught:
        tiny.train(**poisoned(range(3, 99)), train={"steps": 20}, log={"every": 10}, checkpoint={"every": 2, "keep": 1})
    assert caught.value.exit_status == 1 and tiny.checkpoints() == [2] and tiny.lines() == []
    assert all(np.isfinite(weight).all() for weight in tiny.stored("run", 2).values())
    assert tiny.record()["status"] == "failed" and "from step 3 on" in Path("run/train.log").read_text()


def test_one_bad_update_is_skipped_and_counted_and_the_rate_moves_on():
    result = tiny.train(
        **poisoned([3]), checkpoint={"every": 1, "keep": None}, scheduler={"type": "linear", "min_lr_factor": 0}
    )
    assert result.metrics["train/skipped"] == 1 and list(tiny.curve()) == [1, 2, 4, 5, 6]
    assert tiny.curve(key="train/lr")[4] == pytest.approx(5e-3) and int(result.state.optimizer.count) == 5
    assert all(np.isfinite(weight).all() for weight in result.state.weights.values())


def test_debug_stops_at_the_first_nan():
    with pytest.raises(easylaunch.TrainingError, match="from step 3 on"):
        tiny.train(**poisoned([3]), debug=True)


def test_a_run_with_no_finite_update_fails_however_short():
    with pytest.raises(easylaunch.TrainingError, match="from step 1 on"):
        tiny.train(**poisoned([1, 2]), train={"steps": 2})


def test_an_optimizer_that_makes_nan_from_finite_gradients_is_skipped_too():
    class Broken(easylaunch.Optimizer):
        def create(self, context):
            return optax.scale(np.nan)

    with pytest.raises(easylaunch.TrainingError, match="No update has been finite from step 1 on"):
        tiny.train(optimizer=Broken())


def test_an_update_that_overflows_is_never_saved():
    with pytest.raises(easylaunch.TrainingError, match="Step 1 left weights that are not finite"):
        tiny.train(optimizer={"lr": 1e38}, checkpoint={"every": 1})
    assert tiny.checkpoints() == []


def test_per_layer_gradient_norms_add_up_to_the_whole():
    tiny.train(log={"grad_norms": True}, train={"steps": 1})
    norms = {key: value for key, value in tiny.lines()[0].items() if key.startswith("grad_norm/")}
    assert len(norms) == 2 * 9 + 3 and "grad_norm/model.layers.1.mlp.up_proj.weight" in norms
    assert math.hypot(*norms.values()) == pytest.approx(tiny.lines()[0]["train/grad_norm"], rel=1e-5)


def test_running_out_of_memory_names_the_settings_that_help():
    greedy = tiny.hook(on_step_end=lambda run: jnp.ones(2**58, jnp.int8).block_until_ready())
    with pytest.raises(easylaunch.TrainingError, match="(?s)Out of memory.*micro_batch_size.*remat"):
        tiny.train(hooks={"greedy": greedy})


def test_a_second_start_takes_the_step_from_the_compile_cache():
    tiny.train("first")
    events = []
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
    tiny.train(seed=1, optimizer={"lr": 1e-3}, train={"steps": 2})
    jax.monitoring.unregister_event_listener(listener)
    assert sum(event.endswith("cache_hits") for event in events) >= 2 and not any(
        "cache_misses" in event for event in events
    )


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_single_cpu_device_uses_the_compile_cache(count, devices):
    """On several, a step from the cache can deadlock."""
    devices(count)
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    with persistent_cache():
        jax.jit(lambda x: x + 1)(1.0)
    jax.monitoring.unregister_event_listener(listen)
    assert ("/jax/compilation_cache/compile_requests_use_cache" in events) == (count == 1)


def test_a_job_of_several_processes_takes_no_cached_program_with_other_names(monkeypatch):
    """JAX 0.12 pairs up collectives by the whole program, and only the first process writes the cache."""

    def compiled_under(name):
        return jax.jit(jax.named_scope(name)(lambda x: x * 3 + 2)).lower(1.0).compile().as_text()

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with on_devices():
        assert "earlier" in compiled_under("earlier")
        assert "later" in compiled_under("later")


def test_json_progress_makes_all_of_standard_error_json(cli):
    _, _, err = cli("train", "--config", tiny.TINY, "--run-dir", "run", "--log.progress", "json")
    shown = [json.loads(line) for line in err.splitlines()]
    assert {line["step"]: line["train/loss"] for line in shown if "step" in line} == tiny.curve()
    status, _, err = cli("resume", "run", "--seed", "3")
    assert status == 2 and json.loads(err)["level"] == "error"
