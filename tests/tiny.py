"""A tiny run, and ways to look at it."""

import contextlib
import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import easylaunch
from easylaunch.cli.process import GC_THRESHOLD
from easylaunch.data.streaming.shards import Position
from easylaunch.reporting.log import Log

TINY = str(Path(__file__).with_name("tiny.toml"))
COMMAND = [sys.executable, "-m", "easylaunch"]
QUIET = Log("none")
gc.set_threshold(GC_THRESHOLD)  # For the tests, and for their scripts, which import this.


def config(**sections):
    return easylaunch.load_config(TINY, **sections)


def train(run_dir="run", **sections):
    return easylaunch.train(config(run_dir=run_dir, **sections))


def process(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


@contextlib.contextmanager
def serving(*words, key):
    """Yields a server's process, once it listens. Its `url` is the API's."""
    command, environment = [*COMMAND, "serve", *map(str, words), "--port", "0"], {"EASYLAUNCH_API_KEY": key}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as started:
        try:
            started.url = started.stdout.readline().strip()
            assert started.url, started.stderr.read()
            yield started
        finally:
            started.kill()


def unboxed(help_text):
    """On one line, without the frames that tyro draws."""
    return " ".join(re.sub("[╭─╮│╰╯]|---+", " ", help_text).split())


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def lines(run_dir="run"):
    text = Path(run_dir, "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=_refuse) for line in text.splitlines()]


def curve(run_dir="run", key="train/loss"):
    """By step. No step may have the key twice."""
    points = [(line["step"], line[key]) for line in lines(run_dir) if key in line]
    assert len(dict(points)) == len(points)
    return dict(points)


def record(run_dir="run"):
    return json.loads(Path(run_dir, "run.json").read_text())


def checkpoints(run_dir="run"):
    return sorted(int(path.name) for path in Path(run_dir, "checkpoints").glob("*") if path.name.isdigit())


def stored(run_dir, step, item="weights"):
    """A checkpoint's arrays, read by Orbax alone."""
    import orbax.checkpoint as ocp

    path, reader = Path(run_dir, "checkpoints", str(step), item).absolute(), ocp.PyTreeCheckpointer()
    names = reader.metadata(path).item_metadata.tree
    return reader.restore(path, restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names})


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if np.asarray(ours[name]).tobytes() != np.asarray(theirs[name]).tobytes()] == []


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@dataclass
class Component:
    """Any component, from a function of the context."""

    make: Any = None

    def create(self, context):
        return self.make(context)


def hook(**events):
    return Component(lambda context: type("Hook", (), {name: staticmethod(call) for name, call in events.items()})())


def signal_at(step, number=15):
    """A hook that sends this process a signal just before it makes step `step`."""
    import signal

    return hook(on_step_start=lambda run: run.step + 1 == step and signal.raise_signal(number))


def drop_saved_hooks(run_dir="run"):
    """As if the run had never had the hooks that a test stopped it with."""
    for file in Path(run_dir).rglob("config.toml"):
        text = file.read_text()
        file.write_text(text[: text.index("[hooks")] + text[text.index("[submit]") :])
    Path(run_dir, "run.json").write_text(json.dumps(record(run_dir) | {"unsaved_code": None}))


def documents(path, part="train", **data):
    """The text of each row of one epoch, or of the evaluation. No document may be longer than a row."""
    settings = config(data={"path": path, "packing": False, "seq_len": 64, **data})
    made = settings.data.create(easylaunch.Context(settings, Log("none")))
    rows = made.eval if part == "eval" else made.train
    if hasattr(rows, "source"):
        buffer = [
            (shard, item)
            for n, shard in enumerate(rows.source.shards)
            for _, item in rows.source.records(n, Position())
        ]
        rows = rows.source.rows_of(buffer)
    batch = rows.take(np.arange(len(rows)))
    made.close()
    return [
        bytes(ids[mask & (ids < 256)].tolist()).decode()
        for ids, mask in zip(batch["targets"], batch["mask"], strict=True)
    ]
