"""Which sinks a process writes to."""

import tomllib
from typing import Any

from easylaunch.context import Context
from easylaunch.reporting.progress import Progress
from easylaunch.reporting.sinks import Sinks
from easylaunch.runs.folder import METRICS, PROCESSES, TENSORBOARD
from easylaunch.runs.metrics import MetricsFile
from easylaunch.training.visit import Visit

_OF_A_HOST = ("perf/", "memory/", "time/")


def open_sinks(visit: Visit, context: Context, step: int) -> Sinks:
    settings, folder, hosts, sinks = context.config.log, visit.folder, context.hosts, Sinks(context.log)

    def tensorboard(name: str, config: str | None) -> Any:
        from easylaunch.reporting.tensorboard import TensorBoard

        return TensorBoard(folder.local(name), step, config)

    def wandb() -> Any:
        from easylaunch.reporting.wandb import WeightsAndBiases

        assert settings.wandb is not None
        return WeightsAndBiases(
            settings.wandb, (folder.record() or {})["id"], folder.path, tomllib.loads(visit.config_text())
        )

    if hosts.is_first:
        metrics = MetricsFile(folder, step)  # The run does not start without this one.
        sinks.add(METRICS, lambda: metrics)
        if settings.tensorboard:
            sinks.add("TensorBoard", lambda: tensorboard(TENSORBOARD, visit.config_text()))
        if settings.wandb:
            sinks.add("Weights & Biases", wandb)
    if settings.all_hosts:
        own, board = f"{PROCESSES}/{hosts.index}.jsonl", f"{TENSORBOARD}/process-{hosts.index}"
        sinks.add(own, lambda: MetricsFile(folder, step, own), _OF_A_HOST)
        if settings.tensorboard:
            sinks.add(board, lambda: tensorboard(board, None), _OF_A_HOST)
    sinks.add("The progress display", lambda: Progress(context.log, step, context.total_steps))
    return sinks
