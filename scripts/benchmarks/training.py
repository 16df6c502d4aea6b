"""easylaunch against transformers' Trainer, on one model, in turn."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.processes import measured

SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
WARM_UP, STEPS = 5, 25
_HOOK = Path(__file__).with_name("first_step.py")


def _run(command: list[str], tokens_per_step: int, cache: Path | None = None) -> dict[str, float]:
    """Both trainers print a JSON line when step 1 is done and at every fifth. Their arrival is what is timed."""
    result = measured(command, cache)
    lines = [(seconds, json.loads(text)) for seconds, text in result.lines if text.startswith('{"step"')]
    at, metrics = {line["step"]: seconds for seconds, line in lines}, {line["step"]: line for _, line in lines}
    seconds = at[STEPS] - at[WARM_UP]
    found = {
        "tokens/s": (STEPS - WARM_UP) * tokens_per_step / seconds,
        "first step, s": at[1],
        "peak MiB": result.peak_mib,
    }
    if "time/data_s" in metrics[STEPS]:
        host = sum(metrics[STEPS][key] - metrics[WARM_UP][key] for key in ("time/data_s", "time/hooks_s"))
        found["data, logging and hooks, %"] = 100 * host / seconds
    return found


def compare(rounds: int, batch_size: int, seq_len: int, flags: list[str]) -> None:
    settings = {
        **{f"model.{key}": value for key, value in SHAPE.items()},
        "data.type": "synthetic",
        "data.seq_len": seq_len,
        "train.batch_size": batch_size,
        "train.steps": STEPS,
        "log.every": WARM_UP,
        "log.progress": "json",
        "hooks.first_step.type": f"{_HOOK}:FirstStep",
    }
    ours = [
        sys.executable,
        "-m",
        "easylaunch",
        "train",
        *(f"--{key}={value}" for key, value in settings.items()),
        *flags,
    ]
    theirs = [sys.executable, "-m", "benchmarks.trainer", str(batch_size), str(seq_len)]
    results: dict[str, list[dict[str, float]]] = {"easylaunch": [], "Trainer": []}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(rounds):
            for name, command in list(zip(results, (ours, theirs), strict=True))[:: -1 if number % 2 else 1]:
                results[name].append(_run(command, batch_size * seq_len, Path(caches, str(number))))
                print(f"round {number + 1}, {name}: {results[name][-1]['tokens/s']:.0f} tokens/s", file=sys.stderr)
        cached = _run(ours, batch_size * seq_len, Path(caches, "0"))
    print(f"{batch_size} × {seq_len}, steps {WARM_UP + 1} to {STEPS}, medians of {rounds} interleaved runs")
    print(f"{'':<30}{'easylaunch':>12}{'Trainer':>12}")
    for key in results["easylaunch"][0]:
        cells = (f"{median(run[key] for run in runs):,.1f}" if key in runs[0] else "-" for runs in results.values())
        print(f"{key:<30}" + "".join(f"{cell:>12}" for cell in cells))
    print(f"{'first step, compiled before, s':<30}{cached['first step, s']:>12.1f}")
    ratios = [one["tokens/s"] / other["tokens/s"] for one, other in zip(*results.values(), strict=True)]
    print(f"{'ratio':<30}{median(ratios):>12.2f}   (from {min(ratios):.2f} to {max(ratios):.2f})")
