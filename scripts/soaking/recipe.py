"""A tiny run with all the kinds of state: a stream, cached rows, dropout, a hook's arrays and evaluations."""

import time
from dataclasses import dataclass
from typing import Any

from easylaunch import EMA, Mix, TextSource, Transformer


@dataclass
class Pace:
    """Makes a step last long enough for a fault to land in it."""

    seconds: float = 0.03

    def create(self, context: Any) -> Any:
        return self

    def on_step_end(self, run: Any) -> None:
        time.sleep(self.seconds)


def get_config() -> dict[str, Any]:
    stream = TextSource(path="shards", streaming=True, shuffle_buffer=40, weight=2)
    return {
        "model": Transformer(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, dropout=0.1),
        "data": Mix(sources={"stream": stream, "cached": TextSource(path="shards", eval_fraction=0.02)}, seq_len=16),
        "train": {"batch_size": 4},
        "eval": {"every": 7, "max_batches": 2},
        "checkpoint": {"every": 4, "keep": 2, "retries": 2},
        "log": {"every": 1, "tensorboard": False},
        "hooks": {"ema": EMA(), "pace": Pace()},
        "distributed": {"heartbeat_timeout": 8, "start_timeout": 60},
    }
