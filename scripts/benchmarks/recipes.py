"""Trains the recipes for post-training on their own models, and shows what each has learned."""

import tempfile
import time

import easylaunch

METRICS = {
    "grpo": "reward/pattern",
    "kto": "loss",
    "reward": "loss",
    "classify": "loss",
    "distill": "loss",
}
_STEPS = 2


def measure() -> None:
    print(f"recipes: the mean of the first and of the last {_STEPS} steps, and the held-out value at the end")
    for name, metric in METRICS.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            result = easylaunch.train(easylaunch.load_config(name, run_dir=folder, log={"progress": "none"}))
            seconds = time.perf_counter() - start
            curve = easylaunch.read_metrics(folder)[f"train/{metric}"].dropna()
        change = f"{curve[:_STEPS].mean():.3f} to {curve[-_STEPS:].mean():.3f}"
        print(f"  {name:<10}{seconds:4.0f} s, {metric} {change}, held out {result.metrics[f'eval/{metric}']:.3f}")
