"""`eval`: the metrics of a run's weights, or of a config's starting weights."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

from easylaunch.config.code import importable
from easylaunch.config.fields import Role
from easylaunch.config.identity import changes
from easylaunch.config.merge import Resolved
from easylaunch.config.values import Words
from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.loading import resolve, resolve_run
from easylaunch.parallel.agreement import check_config
from easylaunch.parallel.job import Job
from easylaunch.parallel.machine import idle_accelerator
from easylaunch.reporting.log import Log
from easylaunch.runs.checkpoints import Saved, find_checkpoint
from easylaunch.schema import Config


def evaluate(
    run: str | os.PathLike[str] | None = None, config: Config | dict[str, Any] | None = None
) -> dict[str, float]:
    """`run` is RUN, RUN@STEP or RUN@best, and `config` goes over its saved one. With no run: the starting weights."""
    return score(os.fspath(run) if run else None, overrides=config)


def score(
    run: str | None, names: Sequence[str] = (), flags: Sequence[tuple[str, Words]] = (), overrides: Any = None
) -> dict[str, float]:
    saved = find_checkpoint(run) if run else None
    resolved = resolve_run(saved.folder, names, flags, overrides) if saved else resolve(names, flags, overrides)
    config = resolved.config
    if hasattr(config.data, "check"):
        config.data.check(training=False)
    if not saved and config.train.fork_from:
        return _score(resolved, find_checkpoint(config.train.fork_from), own=False)
    return _score(resolved, saved, own=saved is not None)


def _score(resolved: Resolved[Config], saved: Saved | None, own: bool) -> dict[str, float]:
    """`own`: the checkpoint is that of the config's run, so its tokenizer and its hooks' weights count."""
    import jax

    from easylaunch.training import assembly, building
    from easylaunch.training.clock import Clock
    from easylaunch.training.restoring import restore_hooks
    from easylaunch.training.state import State
    from easylaunch.training.weights import left_to_base, load_weights

    config, record = resolved.config, (saved.folder.record() or {}) if saved and own else {}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(Log(config.log.progress, config.debug))
        job, clock = stack.enter_context(Job(config.distributed, log)), Clock()
        stack.enter_context(assembly.on_devices())
        stack.enter_context(importable(resolved))
        check_config(job.hosts, config, step=saved and saved.step)
        for notice in resolved.notices:
            log.info(notice)
        if idle := idle_accelerator(jax.default_backend()):
            log.warning(idle)
        context = Context(config, log, training=False, pin=record.get("base"), hosts=job.hosts)
        context.revisions |= record.get("revisions", {})
        if saved:
            _take_from(saved, context, own)
        assembly.check_batch(context)
        if not (sources := (data := assembly.create_data(context)).eval_sources):
            raise ConfigError("There is nothing to evaluate. Set data.eval_path or data.eval_fraction.")
        layout = building.create_layout(context)
        compiler, objective = building.create_compiler(context, clock), config.objective.create(context)
        assembly.check_hosts(context, data)
        weights = load_weights(context, saved)
        job.hosts.share("weights")  # The first collective does not wait long for a host whose disk is slow.

        def start() -> Any:
            if not own:
                return weights
            fork = find_checkpoint(record["forked_from"]) if "forked_from" in record else None
            return weights | load_weights(context, fork, weights.keys() - left_to_base(context, saved))

        stack.enter_context(job.watching(lambda: (clock.switches, log.advances)))
        if prepare := assembly.create_preparation(context, compiler, objective):
            folder, once = saved.folder if saved and own else None, functools.cache(start)
            sources = {name: prepare(rows, once, folder) for name, rows in sources.items()}
        hooks = restore_hooks(saved, layout, config.hooks) if saved and own else {}
        evaluator = assembly.create_evaluator(context, compiler, objective, sources)
        return evaluator(State(weights, {}, None, hooks=hooks).eval_weights, log) or {}


def _take_from(saved: Saved, context: Context, own: bool) -> None:
    for change in changes(saved.folder.saved_config(), context.config) if own else ():
        if change.role is Role.FIXED and change.key.startswith(("model.", "lora.")):
            context.log.warning(f"This is not quite the model that was trained: {change}")
    context.pin = context.pin or saved.pin_for(context.config.model)
    context.saved_tokenizer = saved.folder.tokenizer_for(context.config.data, always=own)
    if saved.caveat:
        context.log.warning(saved.caveat)
