"""How opening a corpus of ids grows with its size, and how fast it is read."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.processes import measured
from easylaunch import Context, load_config
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.reporting.log import Log

_VOCABULARY, _EOS = 50304, 50256
_WRITTEN_BYTES = 200_000_000


def _corpus(path: Path, size: int, written: int) -> str:
    """Random documents of 1,000 ids on average. Past `written` bytes the file is a hole, which reads as zeros."""
    ids = np.random.default_rng(0).integers(0, _EOS, written // 2, np.uint16)
    ids[ids < _EOS // 1000] = _EOS
    with path.open("wb") as file:
        ids.tofile(file)
        file.truncate(size)
    return str(path)


def _loader(path: str, batch_size: int, seq_len: int, streaming: bool = False) -> Loader:
    data = {"path": path, "seq_len": seq_len, "eos_id": _EOS, "streaming": streaming}
    config = load_config(data=data, model={"vocab_size": _VOCABULARY}, train={"steps": 1})
    context = Context(config, Log("none"))
    config.data.identify(context)
    return Loader(config.data.create(context).train, BatchSizes(batch_size), 0)


def _speed(loader: Loader, seq_len: int) -> float:
    cursor, speeds = 0, []
    for _ in range(5):
        start, first = time.perf_counter(), cursor
        while (cursor - first) * seq_len < 30_000_000:
            _, cursor = loader.batch(cursor)
        speeds.append((cursor - first) * seq_len / (time.perf_counter() - start))
    return median(speeds)


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        paths = {size: _corpus(Path(name, f"{size}.bin"), size * 10**9, 1 << 20) for size in (1, 10)}
        opened: dict[int, list[tuple[float, float]]] = {size: [] for size in paths}
        for _ in range(5):
            for size, path in paths.items():
                result = measured([sys.executable, "-m", __name__, path])
                opened[size].append((json.loads(result.lines[-1][1]), result.peak_mib))
        for size, results in opened.items():
            seconds, peak = (median(values) for values in zip(*results, strict=True))
            print(f"{size:>2} GB, to the first batch: {seconds:.3f} s, peak {peak:.0f} MiB")
        path = _corpus(Path(name, "real.bin"), _WRITTEN_BYTES, _WRITTEN_BYTES)
        for batch_size, seq_len, streaming in ((8, 256, False), (32, 2048, False), (32, 2048, True)):
            speed = _speed(loader := _loader(path, batch_size, seq_len, streaming), seq_len)
            if streaming:
                loader.rows.close()
            way = "streamed" if streaming else "mapped"
            print(f"loader, {batch_size} × {seq_len}, {way}: {speed / 1e6:.0f} million tokens/s")


if __name__ == "__main__":
    began = time.perf_counter()
    _loader(sys.argv[1], 32, 2048).batch(0)
    print(time.perf_counter() - began)
