"""How tokenizing grows with the corpus, and how fast the cached loader is."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from benchmarks.processes import measured
from easylaunch import Context, load_config
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.reporting.log import Log

_COMMAND = [sys.executable, "-m", "easylaunch", "data"]


def corpus(path: Path, megabytes: float) -> str:
    """Documents of a few paragraphs of Python's documentation."""
    paragraphs, chance = "\n\n".join(topics.values()).split("\n\n"), random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": "\n\n".join(chance.choices(paragraphs, k=chance.randint(1, 12)))}) + "\n")
    return str(path)


def _loader_speed(path: str, cache: Path, batch_size: int, seq_len: int) -> float:
    config = load_config(data={"path": path, "seq_len": seq_len, "cache_dir": str(cache)})
    loader = Loader(config.data.create(Context(config, Log("none"))).train, BatchSizes(batch_size), 0)
    cursor, speeds = 0, []
    batches = 10_000_000 // (batch_size * seq_len)
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(batches):
            _, cursor = loader.batch(cursor)
        speeds.append(batches * batch_size * seq_len / (time.perf_counter() - start))
    return median(speeds)


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {size: corpus(folder / f"{size}.jsonl", size) for size in (0.001, 30, 100, 300, 1000)}
        measured([*_COMMAND, "tokenizer", str(folder / "bpe"), "--data.path", files[30]])
        for label, tokenizer, small in (("bytes", "bytes", 100), ("BPE", str(folder / "bpe"), 30)):
            prepare = [*_COMMAND, "prepare", "--data.tokenizer", tokenizer, "--data.path"]
            empty, one, ten = (measured([*prepare, files[size]]) for size in (0.001, small, 10 * small))
            print(f"data prepare, {label}: start-up {empty.seconds:.1f} s")
            for size, result in ((small, one), (10 * small, ten)):
                print(f"  {size:>5} MB: {result.seconds:6.1f} s, peak {result.peak_mib:.0f} MiB")
            growth = (ten.seconds - empty.seconds) / (one.seconds - empty.seconds)
            print(f"  {growth:.1f} × the time after start-up, {ten.peak_mib / one.peak_mib:.2f} × the memory")
        for batch_size, seq_len in ((8, 256), (32, 2048)):
            speed = _loader_speed(files[100], folder / "cache", batch_size, seq_len)
            print(f"loader, {batch_size} × {seq_len}, packed and shuffled: {speed / 1e6:.0f} million tokens/s")
