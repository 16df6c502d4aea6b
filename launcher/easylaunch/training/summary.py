"""The summary and the notices that are logged when a run starts."""

from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.config.identity import Change
from easylaunch.config.tree import dotted, settings
from easylaunch.context import Context
from easylaunch.data.batches import Loader
from easylaunch.data.rows import Data
from easylaunch.errors import RunError
from easylaunch.models.settings import Transformer
from easylaunch.optim.updater import Updater
from easylaunch.parallel.settings import in_use
from easylaunch.reporting import figures
from easylaunch.reporting.figures import count
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.run import Run
from easylaunch.training.seeking import Start


def summary(context: Context, data: Data, loader: Loader, start: Start, updater: Updater, folder: str) -> str:
    row_length = context.row_length
    config, mesh, layout = context.config, context.mesh, context.layout
    type_names = {dotted(one.key[:-1]): one.value.rsplit(":", 1)[-1] for one in settings(config) if one.picks_class}
    parts = [f"{key.removeprefix('model.')} {name}" for key, name in type_names.items() if key.startswith("model.")]
    choices = [
        f"{key} {value}"
        for key, value in context.record.choices.items()
        if key not in ("micro_batch_size", *context.record.reasons)
    ]
    active = f" ({layout.active_size:,} active for each token)" if layout.active_size < layout.size else ""
    trainable = f", of which {updater.size:,} train" if updater.size < layout.size else ""
    last_cursor = min(start.cursor + loader.sizes.consumed(start.step, context.total_steps), loader.limit)
    data_notes = [] if loader.is_iterable else [f"{len(data.train):,} rows"]
    for name, value in data.notes.items():
        data_notes.append(f"{value:,} {name}" if isinstance(value, int) else f"{name} {value}")
    batch = f"{config.train.batch_size} rows" + (f" × {row_length} tokens" if row_length else "")
    if replies := config.replies_per_prompt:
        batch = f"{config.train.batch_size} prompts × {replies} replies, in rows of {row_length} tokens"
        row_length = None
    batch += "".join(f", {size} up to step {step:,}" for step, size in sorted(config.train.batch_ramp.items()))
    tokens = f", up to {count(start.tokens_at(context.total_steps, loader, row_length))} tokens" if row_length else ""
    axes = " × ".join(f"{axis} {size}" for axis, size in in_use(mesh.shape).items())
    epochs = "" if loader.is_iterable else f", {loader.epochs_at(int(last_cursor))['epoch']:.3g} epochs"
    processes = f", in {context.hosts.count} processes" if context.hosts.count > 1 else ""
    lines = {
        "run": folder,
        "model": ", ".join([type_names["model"], *parts, *choices]),
        **{key: f"{context.record.choices[key]}: {reason}" for key, reason in context.record.reasons.items()},
        "parameters": f"{layout.size:,}{active}{trainable}",
        "mesh": f"{axes} on {mesh.size} × {mesh.devices.flat[0].device_kind}{processes}",
        "data": ", ".join(data_notes),
        "batch": f"{batch}; a device computes {context.record.choices['micro_batch_size']} at once",
        "length": f"{context.total_steps:,} steps{tokens}{epochs}",
        "optimizer": f"{type_names['optimizer']}, peak lr {context.lr:g}, {type_names['scheduler']} schedule",
    }
    return "\n".join(f"{name:<10} {text}" for name, text in lines.items())


def _warn_of_routing(context: Context) -> None:
    """Warns of settings of experts that are valid, but hardly what the user means."""
    model = context.config.model
    if not isinstance(model, Transformer) or not model.num_experts:
        return
    if not any(".experts." in name for name in context.layout.shapes):
        context.log.warning("model.num_experts has no effect: model.mlp or model.dense_layers covers every layer.")
    is_normalized = model.norm_topk_prob or (model.top_k_first and model.router_scores == "softmax")
    if model.num_experts_per_tok == 1 and is_normalized and not model.pretrained:
        fault = "A token's only expert always gets the same gate, so the router cannot learn which expert is best"
        context.log.warning(f"{fault}. Set model.norm_topk_prob and model.top_k_first to false.")


def _announce_branch(trunk: CheckpointRef, changes: list[Change], run: Run) -> None:
    log, schedule = run.context.log, run.context.schedule
    if trunk.caveat:
        log.warning(trunk.caveat)
    log.info(f"Branching from step {trunk.step} of {trunk.folder}{'' if changes else ', with no change'}.")
    for change in changes:
        log.info(f"Changed {change}")
    old_lr, new_lr = figures.learning_rate(trunk.metadata()["next_rate"]), figures.learning_rate(schedule(run.step))
    if old_lr != new_lr:
        log.warning(f"The learning rate jumps from {old_lr} to {new_lr} at the branch.")


def announce_start(attempt: RunAttempt, run: Run) -> None:
    """Logs what has changed since the last start."""
    log, schedule, previous = run.context.log, run.context.schedule, attempt.previous
    _warn_of_routing(run.context)
    for change in attempt.changes:
        log.info(f"Changed {change}")
    for change_of_source in attempt.sources.changes(previous.sources if previous else {}):
        log.warning(change_of_source)
    for step, batches in sorted(run.context.config.train.batch_sizes.skips.items()):
        if step >= run.step:
            log.info(f"After step {step}, {batches:,} batches are passed over.")
    if attempt.trunk:
        _announce_branch(attempt.trunk, attempt.changes_from_trunk, run)
    if (checkpoint := attempt.checkpoint()) is None or previous is None:
        return
    if (before := previous.devices.get("count")) not in (None, run.context.mesh.size):
        log.info(f"The run moves from {before} to {run.context.mesh.size} devices, which changes only the rounding.")
    metadata = checkpoint.metadata()
    old_lr, new_lr = figures.learning_rate(metadata["next_rate"]), figures.learning_rate(schedule(run.step))
    if attempt.lost_config:
        if old_lr != new_lr:
            fault = f"{attempt.folder} has lost its config.toml, and was at a learning rate of {old_lr}, not {new_lr}"
            raise RunError(f"{fault}. Give the settings that it was trained with.")
        log.warning(f"{attempt.folder} has lost its config.toml. These settings are taken to be the run's.")
    if attempt.overwrite:
        log.info("The folder's unfinished run has these very settings, code and data, so --overwrite resumes it.")
    lr_change = f" The learning rate moves from {old_lr} to {new_lr}." if old_lr != new_lr else ""
    log.info(f"Resuming from step {run.step}.{lr_change}")
