"""`eval`: the metrics of a run's weights, or of a config's starting weights."""

import contextlib
import functools
import os
import shlex
from collections.abc import Sequence
from typing import Any

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint, forked_checkpoint, run_folder_of, saved_steps
from easylaunch.config.code import importable
from easylaunch.config.fields import Role
from easylaunch.config.identity import Change, changes
from easylaunch.config.merge import Resolved
from easylaunch.config.units import could_be_hub_id
from easylaunch.config.values import FlagValues
from easylaunch.context import Context
from easylaunch.distributed.agreement import check_config
from easylaunch.distributed.job import Job
from easylaunch.errors import ConfigError, UsageError
from easylaunch.hardware.machine import unused_accelerator_warning
from easylaunch.reporting.log import Log
from easylaunch.runs.folder import RunFolder
from easylaunch.schema.config import Config
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import require_trusted_configs, resolve_trained

_NEEDED = "model", "objective", "data", "eval"
"""The config sections whose code runs during an evaluation."""


def evaluate(
    run: str | os.PathLike[str] | Config | dict[str, Any] | None = None,
    config: Config | dict[str, Any] | None = None,
    *,
    trust_code: bool = False,
) -> dict[str, float]:
    """Evaluates a run's checkpoint, or a config's starting weights if no run is given. Returns the metrics.

    `run` is RUN, RUN@STEP or RUN@best, and `config` overrides the run's saved config. It may also be a model's folder
    or a hub id. `trust_code` allows the run's own Python code to run even if this user has not run it before.
    """
    if isinstance(run, Config | dict) and config is None:
        run, config = None, run
    if not isinstance(run, str | os.PathLike | None):
        raise UsageError(f"evaluate takes a run's folder, a config, or both in that order, not {type(run).__name__}.")
    return score(os.fspath(run) if run else None, overrides=config, trust_code=trust_code)


def score(
    run: str | None,
    names: Sequence[str] = (),
    flags: Sequence[tuple[str, FlagValues]] = (),
    overrides: Any = None,
    trust_code: bool = False,
) -> dict[str, float]:
    require_trusted_configs(names, trust_code)
    checkpoint = find_checkpoint(run) if run and not _names_model(run) else None
    if checkpoint:
        resolved = resolve_trained(checkpoint.folder, _NEEDED, names, flags, overrides, trust_code=trust_code)
    elif run:
        resolved = resolve(names, [*flags, ("model.pretrained", FlagValues([run]))], overrides)
    else:
        resolved = resolve(names, flags, overrides)
        folder = RunFolder(getattr(overrides, "run_dir", None) or resolved.config.run_dir or "")
        if not folder.is_remote and saved_steps(folder):
            advice = f"For the trained ones, name the run: {shlex.quote(str(folder))}"
            resolved.notices.append(f"This evaluates the starting weights. {advice}")
    config = resolved.config
    if problems := list(config.objective_problems()):
        raise ConfigError(*problems)
    config.eval.check_tasks()
    config.check_data(training=False)
    if not checkpoint and (start := config.train.branch_from or config.train.fork_from):
        return _score(resolved, find_checkpoint(start), is_own=bool(config.train.branch_from))
    return _score(resolved, checkpoint, is_own=checkpoint is not None)


def _names_model(name: str) -> bool:
    """Whether `name` is a model's folder or could be a hub id, as opposed to a run."""
    has_config = any(os.path.isfile(os.path.join(name, file)) for file in ("config.json", "adapter_config.json"))
    return not run_folder_of(name) and (has_config or ("/" in name and could_be_hub_id(name)))


def _score(resolved: Resolved[Config], checkpoint: CheckpointRef | None, is_own: bool) -> dict[str, float]:
    """Builds the model and evaluates it.

    `is_own` means that `checkpoint` belongs to the config's run, not to a run that it forks from. The run's saved
    tokenizer and its hooks' weights (such as an EMA) are then used.
    """
    import jax

    from easylaunch.build.clock import Clock
    from easylaunch.build.compiling import on_devices
    from easylaunch.build.data import build_data, check_batch_size, check_hosts_agree
    from easylaunch.build.model import build_compiler, build_model
    from easylaunch.build.state import State
    from easylaunch.build.weights import base_only_weights, load_weights, use_checkpoint
    from easylaunch.checkpoint.restore import restore_hooks
    from easylaunch.training.evaluation import build_evaluator
    from easylaunch.training.preparation import build_preparation
    from easylaunch.training.rollouts import build_rollouts

    config = resolved.config
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(Log(config.log.progress, config.debug))
        job = stack.enter_context(Job(config.distributed, log))
        clock = Clock()
        stack.enter_context(on_devices())
        stack.enter_context(importable(resolved))
        check_config(job.hosts, config, step=checkpoint and checkpoint.step)
        for notice in resolved.notices:
            log.info(notice)
        if warning := unused_accelerator_warning(jax.default_backend()):
            log.warning(warning)
        context = Context(config, log, training=False, hosts=job.hosts)
        step = checkpoint.step if checkpoint else 0
        planned_steps = checkpoint.folder.record().total_steps if checkpoint and is_own else None
        context.total_steps = planned_steps or max(step, 1)  # A reward function may divide by it.
        if checkpoint:
            use_checkpoint(context, checkpoint, is_own)
            _warn_of_differences(checkpoint, context, is_own)
        check_batch_size(context)
        data = build_data(context)
        if not data.eval_sources and not config.eval.has_own_data:
            raise ConfigError("There is nothing to evaluate. Set data.eval_path, data.eval_fraction or eval.tasks.")
        layout = context.layout = build_model(context)
        compiler = build_compiler(context, clock)
        objective = config.objective.create(context) if data.eval_sources else None
        check_hosts_agree(context, data)
        weights = load_weights(context, checkpoint)
        # A barrier: the first collective would time out waiting for a host with a slow disk.
        job.hosts.all_gather_object("weights")

        def starting_weights() -> Any:
            if not is_own:
                return weights
            fork = forked_checkpoint(checkpoint.folder) if checkpoint else None
            return weights | load_weights(context, fork, weights.keys() - base_only_weights(context, checkpoint))

        stack.enter_context(job.watching(lambda: (clock.switches, log.advances)))
        rollouts = build_rollouts(context, compiler, objective) if data.eval_sources else None
        evaluator = build_evaluator(context, compiler, objective, data, rollouts)
        assert evaluator is not None
        if prepare := build_preparation(context, compiler, objective):
            # The run's cached `prepare` results are valid only for the same model: not a quantized one, say.
            folder = checkpoint.folder if checkpoint and is_own and not _model_changes(checkpoint, config) else None
            evaluator.prepare(prepare, functools.cache(starting_weights), folder)
        hooks = restore_hooks(checkpoint, layout, config.hooks) if checkpoint and is_own else {}
        return evaluator(State(weights, {}, None, hooks=hooks).eval_weights, log, step) or {}


def _model_changes(checkpoint: CheckpointRef, config: Config) -> list[Change]:
    found = changes(checkpoint.folder.saved_config(), config)
    return [change for change in found if change.role is Role.FIXED and change.key.startswith(("model.", "lora."))]


def _warn_of_differences(checkpoint: CheckpointRef, context: Context, is_own: bool) -> None:
    if is_own:
        for change in _model_changes(checkpoint, context.config):
            context.log.warning(f"This is not quite the model that was trained: {change}")
    if checkpoint.caveat:
        context.log.warning(checkpoint.caveat)
