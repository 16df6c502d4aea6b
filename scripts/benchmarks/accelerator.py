"""Checks and measures a new machine, unattended. Every part runs in processes of its own, so this imports no JAX."""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import kernels, training
from benchmarks.cases import CASES
from benchmarks.machine import machine
from benchmarks.processes import Failure, measured

Rows = dict[str, dict[str, Any]]
"""A table: the cells of each row, by column. A row that has failed has the column `failed`."""
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""For processes that share a GPU with another, or with torch."""
_CHECK = """
import json
from easylaunch.diagnosis.kernels import check_backends
rows = {name: {"failed" if state == "FAILED" else state: detail} for name, state, detail in check_backends()}
print(json.dumps({"rows": rows}))
"""


@dataclass(frozen=True)
class Bench:
    is_tiny: bool
    deadline: float

    def limit(self, seconds: float) -> float:
        """Each process has a limit of its own, so that one which hangs leaves time for the others."""
        return max(min(seconds, self.deadline - time.monotonic()), 0)

    @property
    def case(self) -> str:
        return "tiny" if self.is_tiny else "1b"

    @property
    def flags(self) -> list[str]:
        return ["--tiny"] if self.is_tiny else []

    def check(self) -> Rows:
        """Each attention back end's output and gradients, against vanilla."""
        return self._rows_from("-c", _CHECK)

    def resume(self) -> Rows:
        """A run that is killed and started again, against one that is not."""
        return self._rows_from("-m", "benchmarks.resuming", *self.flags)

    def kernels(self) -> Rows:
        """Causal attention, forward and backward, in ms."""
        rows: Rows = {}
        for side in ("jax", "torch") if machine()["torch"] else ("jax",):
            rows |= _attempt(side, partial(kernels.timings, side, self.flags, self.limit(120)))
        return rows

    def decoding(self) -> Rows:
        """One stream of 128 greedy tokens from the 1B shape, in bfloat16."""
        return self._rows_from("-m", "benchmarks.decoding", self.case)

    def training(self) -> Rows:
        """Llama 3.2 1B's shape on one GPU or TPU host, from an empty cache. MFU is always of the bfloat16 peak."""
        case, peer = CASES[self.case], [sys.executable, "-m", "benchmarks.peers.trainer", self.case]
        commands = {"easylaunch": training.our_command(case)}
        if machine()["platform"] == "cpu" or machine()["fp8"]:
            commands["easylaunch, FP8"] = [*commands["easylaunch"], "--model.matmul=fp8"]
        commands["easylaunch, packed text"] = training.our_command(case, text=True)
        if machine()["torch"]:
            commands["Trainer"] = peer
        if machine()["torch"] and machine()["platform"] == "gpu":
            commands["Trainer, compiled"] = [*peer, "--compile"]
            if machine()["fp8"] and importlib.util.find_spec("torchao"):
                commands["Trainer, compiled, FP8"] = [*peer, "--compile", "--fp8"]

        def row(name: str) -> Rows:
            with tempfile.TemporaryDirectory() as cache:
                found = training.run_trainer(commands[name], case, Path(cache), self.limit(200))
            columns = "tokens/s", "MFU, %", "peak device GiB", "first step, s"
            return {name: {column: found[column] for column in columns if column in found}}

        rows: Rows = {}
        for name in commands:
            rows |= _attempt(name, partial(row, name))
        if "MFU, %" in (ours := rows["easylaunch"]):
            for cells in rows.values():
                if "tokens/s" in cells:
                    cells["MFU, %"] = ours["MFU, %"] * cells["tokens/s"] / ours["tokens/s"]
        return rows

    def _rows_from(self, *arguments: str) -> Rows:
        lines = measured([sys.executable, *arguments], limit_s=self.limit(150), variables=_SHARING).lines
        return next(json.loads(line)["rows"] for _, line in lines if line.startswith('{"rows"'))


PARTS: dict[str, Callable[[Bench], Rows]] = {
    part.__name__: part for part in (Bench.check, Bench.resume, Bench.training, Bench.kernels, Bench.decoding)
}
_UNTIMED = "check", "resume"


def _attempt(name: str, measure: Callable[[], Rows]) -> Rows:
    try:
        return measure()
    except Failure as failure:
        print(f"{name} {failure.ending}:\n{failure.output[-3000:]}", file=sys.stderr)
        last_line = failure.output.strip().rpartition("\n")[2][:200]
        return {name: {"failed": f"it {failure.ending}: {last_line}"}}
    except Exception as error:  # Such as output that cannot be parsed.
        return {name: {"failed": repr(error)}}


def _table(rows: Rows) -> str:
    def text(cell: Any) -> str:
        return f"{cell:,.{0 if cell >= 1000 else 2 if cell < 10 else 1}f}" if isinstance(cell, float) else str(cell)

    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [["", *columns], *([name, *(text(cells.get(one, "-")) for one in columns)] for name, cells in rows.items())]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def main() -> int:
    about = "\n".join(f"  {name:<10}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench accelerator",
        description=f"Checks and measures this machine. It exits 1 if a part has failed.\n\n{about}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--output", type=Path, default="accelerator.json", help="by default, %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="what is not done by then fails; by default 9")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try the command out on a CPU")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]}. Use some of {', '.join(PARTS)}")
    if arguments.output.is_dir() or not arguments.output.parent.is_dir():
        parser.error(f"--output {arguments.output} cannot be written. Name a file in a folder that exists")
    bench = Bench(arguments.tiny, time.monotonic() + 60 * arguments.minutes)
    try:
        results: dict[str, Any] = {"machine": machine(), "parts": {}}
    except Failure as failure:
        parser.error(f"{sys.executable} cannot run easylaunch. Name another Python in PYTHON.\n{failure.output[-500:]}")
    if machine()["platform"] == "cpu" and not arguments.tiny:
        parser.error("JAX finds no accelerator. On a CPU, add --tiny")

    def run(name: str) -> dict[str, Any]:
        start = time.monotonic()
        rows = _attempt(name, partial(PARTS[name], bench))
        return {"rows": rows, "seconds": round(time.monotonic() - start)}

    names = arguments.parts or list(PARTS)
    # A TPU serves one process at a time.
    together = [name for name in names if name in _UNTIMED and machine()["platform"] != "tpu"]
    for group in [together, *([name] for name in names if name not in together)]:
        with ThreadPoolExecutor() as pool:
            for name, part in zip(group, pool.map(run, group), strict=True):
                results["parts"][name] = part
                arguments.output.write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n", "utf-8")
                print(f"\n{name}, {part['seconds']} s: {PARTS[name].__doc__}\n{_table(part['rows'])}", flush=True)
    return int(any("failed" in cells for part in results["parts"].values() for cells in part["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
