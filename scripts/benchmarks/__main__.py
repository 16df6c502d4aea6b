import argparse

from benchmarks import data, importing, kernels, lora, planning, saving, startup, streams, training
from benchmarks.cases import CASES
from benchmarks.machine import machine
from easylaunch.diagnosis.machine import attached

parser = argparse.ArgumentParser("scripts/bench", description="Measures speed and memory. Run it on an idle machine.")
parser.add_argument(
    "which",
    nargs="*",
    help=f"any of {', '.join(CASES)}, kernels, data, streams, saving, startup, lora, lora-peers, import, plan",
)
parser.add_argument("--rounds", type=int, default=3, help="runs of each trainer, interleaved")
parser.add_argument("--maxtext", metavar="PYTHON", help="also run MaxText, from its own environment")
parser.add_argument("--easydel", metavar="PYTHON", help="also run EasyDeL, from its own environment")
arguments, flags = parser.parse_known_args()
others = {"kernels": kernels, "data": data, "startup": startup, "import": importing}
others |= {"saving": saving, "streams": streams, "plan": planning}
if unknown := set(arguments.which) - {*CASES, *others, "lora", "lora-peers"}:
    parser.error(f"unknown benchmark {unknown.pop()}")
machine()
for name in arguments.which or (["1b", "kernels"] if attached() else ["standard", "long", "kernels"]):
    if name in others:
        others[name].measure()
    elif name.startswith("lora"):
        lora.compare(arguments.rounds, flags, all_peers=name == "lora-peers")
    else:
        training.compare(name, arguments.rounds, flags, {"maxtext": arguments.maxtext, "easydel": arguments.easydel})
    print(flush=True)
