"""The result does not depend on how it is computed."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import easylaunch
import tiny
from easylaunch.build.clock import Clock
from easylaunch.models.layers import _look_up
from easylaunch.parallel.microbatches import batch_sharding
from easylaunch.parallel.rules import partition
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.loading import resolve
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.loop import step_arguments
from easylaunch.training.signals import Signals
from easylaunch.training.trainer import Trainer

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
_references = {}


def uneven_rows():
    chance = np.random.default_rng(0)
    for _ in range(100):
        ids = chance.integers(264, size=chance.integers(2, 40))
        yield {
            "input_ids": ids.tolist(),
            "labels": np.where(chance.random(len(ids)) < chance.random(), ids, -100).tolist(),
        }


def sections(optimizer="sgd", mesh=None, micro="auto", **model):
    return {
        "model": {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "dropout": 0.1, **model},
        "data": {"path": tiny.jsonl("rows.jsonl", uneven_rows()), "eval_fraction": 0.2},
        "optimizer": {"type": optimizer, "lr": 0.5 if optimizer == "sgd" else 1e-3, "clip_norm": None},
        "train": {"steps": 12, "batch_size": 16, "micro_batch_size": micro},
        "mesh": mesh or {},
    }


def outcome(name, **settings):
    weights = jax.device_get(tiny.train(name, **sections(**settings)).state.weights)
    keys = ("train/loss", "train/grad_norm", "train/tokens", "eval/loss", "eval/tokens")
    return {key: list(tiny.curve(name, key).values()) for key in keys}, weights


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, {"micro": 4, "remat": "selective", "scan_layers": False}),
        (8, {}),
        (8, {"mesh": {"data": 2, "tensor": 2}, "micro": 2, "remat": "full"}),
        slow(8, {"mesh": {"sequence": 4}}),
        slow(8, {"attention": "vanilla", "remat": "full"}),
        slow(8, {"attention": "sdpa", "mesh": {"tensor": 2}}),
        slow(8, {"attention": "ring", "mesh": {"sequence": 8}, "remat": "selective"}),
        slow(8, {"attention": "ring", "mesh": {"data": 2, "sequence": 2, "tensor": 2}, "micro": 4}),
        slow(6, {"attention": "ring", "mesh": {"sequence": 3}}),
        slow(8, {"attention": "blockwise", "mesh": {"sequence": 2, "tensor": 2}}),
        slow(8, {"mesh": {"data": -1}, "micro": 1, "scan_layers": False}),
        slow(8, {"micro": 1, "remat": "selective"}),
        slow(8, {"mesh": {"tensor": 4}, "micro": 2, "scan_layers": False}),
        slow(8, {"mesh": {"data": 2, "rules": {"proj": ["data+fsdp"]}}, "micro": 1}),
        slow(8, {"optimizer": "adamw", "mesh": {"tensor": 2}, "micro": 2}),
        slow(8, {"optimizer": "muon", "mesh": {"data": 2, "tensor": 2}}),
        slow(8, {"optimizer": "adafactor"}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_any_mesh_and_any_split_give_the_run_of_one_device(count, settings, devices):
    optimizer = settings.get("optimizer", "sgd")
    if optimizer not in _references:
        _references[optimizer] = outcome("reference", optimizer=optimizer)
    devices(count)
    (metrics, weights), (expected_metrics, expected_weights) = outcome("run", **settings), _references[optimizer]
    assert len(metrics["train/loss"]) == 12 and tiny.record()["devices"]["count"] == count
    for key, expected in expected_metrics.items():
        np.testing.assert_allclose(metrics[key], expected, atol=1e-4, rtol=0, err_msg=key)
    for name, expected in expected_weights.items() if optimizer == "sgd" else ():
        np.testing.assert_allclose(weights[name], expected, atol=1e-4, rtol=0, err_msg=name)


class Scale(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(()))


def test_one_token_of_loss_4_and_nine_of_loss_1_give_1_3():
    rows = [
        {"losses": np.float32([4] + [0] * 8), "mask": np.arange(9) < 1},
        {"losses": np.ones(9, "f"), "mask": np.ones(9, bool)},
    ]

    def objective(model, batch):
        return {"loss": (jnp.sum(model.scale[...] * batch["losses"]), batch["mask"].sum())}

    parts = {"model": Scale(), "data": rows, "objective": objective}
    own = {name: tiny.Component(lambda _, name=name: Scale() if name == "model" else parts[name]) for name in parts}
    result = tiny.train(**own, train={"steps": 1, "batch_size": 2, "micro_batch_size": 1})
    assert result.metrics["train/loss"] == pytest.approx(1.3) and result.metrics["train/grad_norm"] == pytest.approx(
        1.3
    )


def parts_of(**sections):
    context = easylaunch.Context(tiny.config(**sections), Log("none"))
    with contextlib.ExitStack() as stack:
        attempt = RunAttempt.open(
            RunFolder("parts"), resolve(overrides=context.config), overwrite=False, resuming=False
        )
        return context, Trainer(context, attempt, Signals(None, 0), Clock(), stack)


@pytest.mark.slow
def test_gradients_cross_the_data_axis_once_however_many_micro_batches(devices):
    devices(8)
    context, parts = parts_of(mesh={"data": 8}, train={"batch_size": 32, "micro_batch_size": 1})
    batch = jax.device_put(parts.loader.batch(0)[0], batch_sharding(context.mesh))
    text = parts.step.trace(batch, *step_arguments(parts.current_run.state, {}, 0, 0)).compile().as_text()
    loops, entry = text.split("\nENTRY ")
    assert " all-reduce(" in entry and " all-reduce(" not in loops


def test_weights_start_sharded_with_values_that_no_mesh_changes(devices):
    expected = jax.device_get(parts_of()[0].layout.initialize(3))
    devices(8)
    context, parts = parts_of(mesh={"tensor": 2, "rules": {"up_proj": ["none", "fsdp"]}})
    state = parts.current_run.state
    for tree in (state.weights, state.optimizer.mu):
        shards = {name.split(".")[-2]: weight.addressable_shards[0].data.shape for name, weight in tree.items()}
        assert (shards["gate_proj"], shards["down_proj"], shards["up_proj"]) == ((2, 4, 16), (2, 4, 16), (2, 32, 4))
    tiny.assert_same_bits(context.layout.initialize(3), expected)


@pytest.mark.parametrize("vocabulary", [3, 40])
def test_both_ways_to_look_up_spread_tokens_give_the_plain_rows_and_gradient(devices, vocabulary):
    devices(8)
    chance = np.random.default_rng(0)
    table, ids = chance.normal(size=(vocabulary, 8)).astype("float32"), chance.integers(vocabulary, size=(4, 6 * 2))
    cotangent, expected = chance.normal(size=(*ids.shape, 8)).astype("float32"), np.zeros_like(table)
    np.add.at(expected, ids, cotangent)
    with jax.set_mesh(easylaunch.Context(tiny.config(mesh={"sequence": 2, "tensor": 2}), Log("none")).mesh):
        rows, backward = jax.vjp(jax.jit(lambda table: _look_up(table, jnp.asarray(ids))), table)
        assert np.array_equal(rows, table[ids]) and np.allclose(backward(cotangent)[0], expected, atol=1e-5)


def test_a_joined_axis_that_does_not_divide_takes_a_free_dimension():
    sizes, notices = {"tensor": 2, "fsdp": 4}, []
    assert partition((("tensor", "fsdp"), ()), (6, 8), sizes, "w", notices) == [("tensor",), ("fsdp",)] and not notices
    assert partition((("fsdp",), ()), (6, 8), sizes, "w", notices) == [None, None] and len(notices) == 1


def test_a_dimension_that_does_not_divide_is_replicated_with_a_notice(devices, capsys):
    devices(8)
    context, _ = parts_of(model={"vocab_size": 265}, mesh={"tensor": 2})
    assert context.layout.shapes["lm_head.weight"].sharding.shard_shape((265, 16)) == (265, 4)
    assert "lm_head.weight: 265 does not divide over mesh.tensor 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_saved_on_8_devices_goes_on_with_1(devices):
    tiny.train("whole", train={"batch_size": 8})
    devices(8)
    tiny.train(train={"batch_size": 8}, hooks={"stop": tiny.signal_at(3), "ema": easylaunch.EMA()})
    devices(1)
    seen = {}
    tiny.train(
        train={"batch_size": 8},
        hooks={
            "ema": easylaunch.EMA(),
            "look": tiny.hook(on_start=lambda run: seen.update(jax.device_get(run.state.weights))),
        },
    )
    tiny.assert_same_bits(seen, tiny.stored("run", 3))
    assert tiny.curve() == pytest.approx(tiny.curve("whole"), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train.batch_size 12", "train.batch_size 12 does not divide over 8 devices. Use 8 or 16."),
        ("--train.batch_size 32 --train.micro_batch_size 3", "does not divide a device's 4 rows. Use one of 1, 2, 4."),
        ("--mesh.tensor 3", "does not fit 8 devices"),
        (r"--train.batch_size 8 --mesh.rules layers\.0.*proj=fsdp", "matches only some layers"),
    ],
)
def test_what_does_not_divide_is_refused_and_leaves_nothing(flags, message, devices, cli, workplace):
    devices(8)
    status, _, err = cli("train", "--config", tiny.TINY, *flags.split())
    assert status == 2 and re.search(re.escape(message), err)
    assert not (workplace / "runs").exists()
