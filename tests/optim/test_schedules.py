import math
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch import WSD, Constant, Cosine, Linear, Sqrt


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (Linear(warmup_steps=3, min_lr_factor=0), [1 / 4, 2 / 4, 3 / 4, *(n / 7 for n in range(7, 0, -1))]),
        (Cosine(warmup_steps=10), [n / 11 for n in range(1, 11)]),
        (Cosine(warmup_steps=20), [n / 21 for n in range(1, 11)]),
        (Cosine(decay_ratio=0), [1] * 10),
        (Cosine(), [0.55 + 0.45 * math.cos(math.pi * n / 10) for n in range(10)]),
        (Sqrt(decay_ratio=0.4, min_lr_factor=0), [1] * 7 + [0.75**0.5, 0.5**0.5, 0.5]),
        (Constant(warmup_steps=1), [0.5] + [1] * 9),
        (Cosine(min_lr_factor=0), [1]),
        (WSD(warmup_ratio=0.1), [0.5] + [1] * 8 + [0.5]),
        (WSD(decay_steps=4, decay_shape="1-sqrt"), [1] * 7 + [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
    ],
)
def test_the_rates_worked_out_on_paper_are_logged_and_applied(scheduler, expected, capsys):
    norms = []
    watch = tiny.hook(
        on_start=lambda run: norms.append(np.array(run.state.weights["model.norm.weight"])),
        on_step_end=lambda run: norms.append(np.array(run.state.weights["model.norm.weight"])),
    )
    # Lion moves each weight by exactly the rate.
    tiny.train(optimizer={"type": "lion"}, scheduler=scheduler, train={"steps": len(expected)}, hooks={"watch": watch})
    np.testing.assert_allclose(list(tiny.curve(key="train/lr").values()), 1e-2 * np.array(expected), rtol=1e-9)
    np.testing.assert_allclose(np.abs(np.diff(norms, axis=0)).max(1), 1e-2 * np.array(expected), atol=1e-6)
    assert ("longer than the run" in capsys.readouterr().err) == (scheduler.warmup_steps == 20)


@pytest.mark.parametrize(
    ("key", "value", "other"), [("warmup_ratio", 0.5, "warmup_steps"), ("decay_steps", 3, "decay_ratio")]
)
def test_a_phase_is_given_in_steps_or_as_a_ratio_and_the_higher_layer_wins(cli, key, value, other):
    Path("lower.toml").write_text(f"[scheduler]\n{other} = 1")
    printed = cli("config", "--config", tiny.TINY, "--config", "lower.toml", f"--scheduler.{key}", value)[1]
    assert f"\n{key} = {value}\n" in printed and f"\n# {other} = " in printed
    Path("printed.toml").write_text(printed)
    assert getattr(easylaunch.load_config("printed.toml").scheduler, key) == value
    assert getattr(easylaunch.load_config("printed.toml", scheduler={other: 1}).scheduler, key) is None
    with pytest.raises(easylaunch.ConfigError, match="cannot be set together"):
        tiny.config(scheduler={key: value, other: 1})
