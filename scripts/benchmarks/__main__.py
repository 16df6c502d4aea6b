"""On Linux a process's peak memory starts at its parent's. So this one imports no JAX, and runs no benchmark itself."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable

from benchmarks import (
    data,
    decoding,
    grpo,
    ids,
    importing,
    kernels,
    lora,
    pictures,
    planning,
    quantization,
    recipes,
    saving,
    serving,
    startup,
    streams,
    tasks,
    training,
)
from benchmarks.cases import CASES
from benchmarks.machine import machine
from easylaunch.hardware.machine import attached

arguments: argparse.Namespace
flags: list[str]
others: dict[str, Callable[[], None]] = {
    "shapes": pictures.shapes,
    "edits": pictures.edits,
    "kernels": kernels.measure,
    "data": data.measure,
    "ids": ids.measure,
    "streams": streams.measure,
    "saving": saving.measure,
    "startup": startup.measure,
    "lora": lambda: lora.compare(arguments.rounds, flags, all_peers=False),
    "lora-peers": lambda: lora.compare(arguments.rounds, flags, all_peers=True),
    "grpo": lambda: grpo.compare(arguments.rounds, flags),
    "recipes": recipes.measure,
    "tasks": lambda: tasks.compare(arguments.rounds),
    "import": importing.measure,
    "plan": lambda: planning.measure(tpus=False),
    "plan-tpu": lambda: planning.measure(tpus=True),
    "decoding": lambda: decoding.measure(arguments.rounds),
    "serving": lambda: serving.measure(arguments.rounds),
    "quantization": lambda: quantization.measure(arguments.text),
}
parser = argparse.ArgumentParser("scripts/bench", description="Measures speed and memory. Run it on an idle machine.")
parser.add_argument("which", nargs="*", help=f"any of {', '.join([*CASES, *others])}; or accelerator, alone")
parser.add_argument("--rounds", type=int, default=3, help="runs of each side, interleaved")
parser.add_argument("--maxtext", metavar="PYTHON", help="also run MaxText, from its own environment")
parser.add_argument("--easydel", metavar="PYTHON", help="also run EasyDeL, from its own environment")
parser.add_argument("--text", metavar="FILE", help="quantization scores its end; by default, Python's documentation")
arguments, flags = parser.parse_known_args()
if unknown := set(arguments.which) - {*CASES, *others}:
    parser.error(f"unknown benchmark {unknown.pop()}")


def measure(name: str) -> None:
    if name in others:
        others[name]()
    else:
        training.compare(name, arguments.rounds, flags, {"maxtext": arguments.maxtext, "easydel": arguments.easydel})
    print()


machine()
for name in arguments.which or (["1b", "kernels"] if attached() else ["standard", "long", "kernels"]):
    process = multiprocessing.get_context("fork").Process(target=measure, args=[name])
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"The benchmark {name} failed.")
