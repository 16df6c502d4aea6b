"""`scripts/bench accelerator`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import accelerator
from benchmarks.planning import offline
from benchmarks.processes import measured

BENCH = Path(__file__).parents[1] / "scripts" / "bench"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_part_runs_with_no_network():
    command = [*offline(), BENCH, "accelerator", "--tiny"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHON": sys.executable})
    assert done.returncode == 0, done.stdout + done.stderr
    parts = {name: part["rows"] for name, part in json.loads(Path("accelerator.json").read_text())["parts"].items()}
    assert list(parts) == ["check", "resume", "training", "kernels", "decoding"]
    assert "ok" in parts["check"]["blockwise"] and {"blockwise", "PyTorch"} == set(parts["kernels"])
    assert 20 < parts["resume"]["killed at step 25"]["first step logged"] <= 60
    rates = parts["decoding"] | parts["training"]
    assert {"easylaunch, FP8", "Trainer", "transformers"} < set(rates)
    assert all(cells["tokens/s"] > 0 and name in done.stdout for name, cells in rates.items())


def test_a_part_that_fails_or_hangs_does_not_stop_the_others(monkeypatch, capsys):
    parts = {
        "check": lambda _: measured([sys.executable, "-c", "raise SystemExit('no kernel image')"]),
        "kernels": lambda _: measured(["sleep", "600"], limit_s=0.1),
        "training": lambda _: {"easylaunch": {"tokens/s": 1234.5}},
    }
    monkeypatch.setattr(accelerator, "PARTS", parts)
    monkeypatch.setattr(accelerator, "machine", lambda: {"platform": "gpu"})
    monkeypatch.setattr(sys, "argv", ["bench", "--output", "found.json"])
    assert accelerator.main() == 1
    found = {name: part["rows"] for name, part in json.loads(Path("found.json").read_text())["parts"].items()}
    assert found["check"]["check"]["failed"] == "it exited with 1: no kernel image"
    assert "ran out of time" in found["kernels"]["kernels"]["failed"]
    assert found["training"] == {"easylaunch": {"tokens/s": 1234.5}} and "1,234" in capsys.readouterr().out
