"""How soon the command answers when it has nothing to train."""

import sys
from statistics import median

from benchmarks.processes import measured

_CASES = {
    "--help": 0,
    "train --help": 0,
    "train --config shakespeare --help": 0,
    "train --config quickstart --optimizer.learnig_rate 1e-3": 2,
    "train --data.path missing.txt": 2,
}


def measure() -> None:
    for case, status in _CASES.items():
        times = [measured([sys.executable, "-m", "easylaunch", *case.split()], status=status).seconds for _ in range(9)]
        print(f"{median(times):5.2f} s  easylaunch {case}")
