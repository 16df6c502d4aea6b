"""easylaunch against other trainers, on one model, in turn."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.cases import CASES, STEPS, WARM_UP, Case
from benchmarks.machine import machine
from benchmarks.processes import Failure, measured
from easylaunch.hardware.machine import attached

_HOOK = Path(__file__).with_name("first_step.py")
# MaxText and EasyDeL look for cloud services as they start, so they get no network.
_OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_trainer(command: list[str], case: Case, cache: Path, limit_s: float = 1800) -> dict[str, float]:
    """Each trainer prints a JSON line when step 1 is done and at every fifth. Their arrival is what is timed."""
    result = measured(command, cache, until=f'{{"step": {STEPS}', limit_s=limit_s)
    lines = [(seconds, json.loads(text)) for seconds, text in result.lines if text.startswith('{"step"')]
    at, metrics = {line["step"]: seconds for seconds, line in lines}, {line["step"]: line for _, line in lines}
    seconds, last = at[STEPS] - at[WARM_UP], metrics[STEPS]
    speed = (STEPS - WARM_UP) * case.batch_size * case.seq_len / seconds
    found = {"tokens/s": speed, "first step, s": at[1], "peak host MiB": result.peak_mib}
    if attached() and "memory/device_gib" in last:
        found["peak device GiB"] = last["memory/device_gib"]
    if "perf/mfu" in last:
        host = sum(last[key] - metrics[WARM_UP][key] for key in ("time/data_s", "time/hooks_s"))
        found["data, logging and hooks, %"] = 100 * host / seconds
        found["MFU, %"] = 100 * speed * last["perf/mfu"] / last["perf/tokens_per_s"]
        found["share of the product rate, %"] = found["MFU, %"] * machine()["stated over timed"]
    return found


def our_command(case: Case, text: bool = False) -> list[str]:
    """On random rows of one document each, as the peers have them; or on packed `text`."""
    settings = {
        **{f"model.{key}": value for key, value in (case.shape | case.design).items()},
        "model.type": case.kind,
        "model.remat": "none",  # As the peers have it, and as "auto" does on a CPU.
        **({"data.path": "pydoc://topics"} if text else {"data.type": "synthetic"}),
        "data.tokenizer": "bytes",
        "data.seq_len": case.seq_len,
        "train.batch_size": case.batch_size,
        "train.steps": STEPS + 1,
        "log.every": WARM_UP,
        "log.progress": "json",
        "hooks.first_step.type": f"{_HOOK}:FirstStep",
    }
    command = [sys.executable, "-m", "easylaunch", "train"]
    for key, value in settings.items():
        command += [f"--{key}", *value] if isinstance(value, list) else [f"--{key}={value}"]
    return command


def _commands(name: str, flags: list[str], peers: dict[str, str | None]) -> dict[str, list[str]]:
    commands = {"easylaunch": [*our_command(CASES[name]), *flags]}
    if machine()["torch"]:
        commands["Trainer"] = [sys.executable, "-m", "benchmarks.peers.trainer", name]
        if CASES[name].experts:  # Its third kind of expert code, batched_mm, copies the weights for every token.
            commands["eager experts"] = [*commands["Trainer"], "--eager-experts"]
        commands |= {"+ compile": [*commands["Trainer"], "--compile"]} if attached() == "gpu" else {}
    for peer, python in peers.items():
        commands |= {peer: [*_OFFLINE, python, "-m", f"benchmarks.peers.{peer}_trainer", name]} if python else {}
    return commands


def compare(name: str, rounds: int, flags: list[str], peers: dict[str, str | None]) -> None:
    case, commands = CASES[name], _commands(name, flags, peers)
    results: dict[str, list[dict[str, float]]] = {trainer: [] for trainer in commands}
    with tempfile.TemporaryDirectory() as cache:
        cold = measured(commands["easylaunch"], Path(cache), until='{"step": 1,').seconds
        for number in range(rounds):
            for trainer in list(commands)[:: -1 if number % 2 else 1]:
                try:
                    results[trainer].append(run_trainer(commands[trainer], case, Path(cache)))
                except Failure as error:
                    if trainer == "easylaunch":
                        raise
                    print(f"{trainer} is left out: {str(error)[-2000:]}")
                    del commands[trainer], results[trainer]
                    continue
                print(
                    f"round {number + 1}, {trainer}: {results[trainer][-1]['tokens/s']:.0f} tokens/s", file=sys.stderr
                )

    def row(label: str, cells: list[str]) -> None:
        print(f"{label:<30}" + "".join(f"{cell:>14}" for cell in cells))

    print(f"{name}: {case.batch_size} × {case.seq_len}, steps {WARM_UP + 1} to {STEPS}, medians of {rounds} rounds")
    row("", list(results))
    for key in results["easylaunch"][0]:
        row(key, [f"{median(run[key] for run in runs):,.1f}" if key in runs[0] else "-" for runs in results.values()])
    row("first step, empty cache, s", [f"{cold:.1f}"])
    ratios = [
        [ours["tokens/s"] / theirs["tokens/s"] for ours, theirs in zip(results["easylaunch"], runs, strict=True)]
        for runs in results.values()
    ]
    row("easylaunch's ratio", ["", *(f"{median(one):.2f}" for one in ratios[1:])])
    row("  lowest and highest", ["", *(f"{min(one):.2f}, {max(one):.2f}" for one in ratios[1:])])
