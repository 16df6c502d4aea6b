"""What it costs to resume a stream early and late, and how its memory grows with its length. One file holds it all."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.data import corpus
from benchmarks.processes import measured
from easylaunch import Context, load_config
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.reporting.log import Log

_ROWS, _LENGTH = 8, 2048


def _loader(path: str) -> Loader:
    config = load_config(data={"path": path, "seq_len": _LENGTH, "streaming": True, "shuffle_buffer": 10_000})
    return Loader(config.data.create(Context(config, Log("none"))).train, BatchSizes(_ROWS), 0)


def _read(path: str, steps: int) -> None:
    loader, start = _loader(path), time.perf_counter()
    for step in range(steps + 1):
        loader.batch(step * _ROWS)
    print(json.dumps([steps * _ROWS * _LENGTH / (time.perf_counter() - start), loader.iterator_state()]))
    loader.rows.close()


def _resume(path: str, step: int, bookmarks: dict[str, list[float]]) -> float:
    start = time.perf_counter()
    (loader := _loader(path)).seek(bookmarks)
    loader.batch(step * _ROWS)
    seconds = time.perf_counter() - start
    loader.rows.close()
    loader.rows.workers.shutdown()
    return seconds


def measure() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (corpus(Path(folder, f"{size}.jsonl"), size) for size in (100, 1000))
        bookmarks = {}
        for path, steps in ((large, 100), (large, 10_000), (small, 5000), (large, 50_000)):
            result = measured([sys.executable, "-m", "benchmarks.streams", path, str(steps)])
            speed, bookmarks[steps] = json.loads(result.lines[-1][1])
            size = f"{Path(path).stem} MB, {steps:,} steps"
            print(f"stream of {size}: peak {result.peak_mib:.0f} MiB, {speed / 1e6:.1f} million tokens/s")
        rounds = [[_resume(large, step, bookmarks[step]) for step in (100, 10_000)] for _ in range(5)]
        early, late = map(median, zip(*rounds, strict=True))
        print(f"first batch after a resume: {early:.2f} s at step 100, {late:.2f} s at step 10,000")


if __name__ == "__main__":
    _read(sys.argv[1], int(sys.argv[2]))
