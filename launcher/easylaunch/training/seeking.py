"""Finds where in the data a run starts, and how many steps it has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from easylaunch.checkpoint.index import CheckpointRef
from easylaunch.context import Context
from easylaunch.data.batches import Loader
from easylaunch.data.position import DataPosition, SourcePosition, iterator_state_of
from easylaunch.errors import ConfigError, RunError
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.continuity import found_changes, is_defining


@dataclass(frozen=True)
class Start:
    """How far the run has come when this process starts it."""

    step: int = 0
    cursor: int = 0
    tokens: int = 0
    """The tokens that count towards train.tokens: each row at its full length."""

    def tokens_at(self, step: int, loader: Loader, row_length: int | None) -> int:
        return self.tokens + loader.sizes.rows(self.step, step) * (row_length or 0)


def seek(loader: Loader, context: Context, attempt: RunAttempt, metadata: Mapping[str, Any]) -> Start:
    """Moves the loader to where the run goes on. `metadata` is that of the checkpoint that it resumes from."""
    checkpoint = attempt.resumed_from()
    if checkpoint is None:
        if fork := attempt.fork:
            _follow_parent(loader, context, attempt, fork)
        return Start()
    cursor = metadata["cursor"]
    stored = _position(loader, attempt, checkpoint, metadata)
    if stored is None:
        fault = f"{checkpoint} is from version 0.1, which did not record where each source stood"
        raise RunError(f"{fault}. Branch with the same data, and change the data in a branch of that.")
    if checkpoint == attempt.checkpoint():
        loader.restore_position(cursor, {one.name: one for one in stored.sources}, stored.stage, stored.dropped)
    else:
        _follow_trunk(loader, context, stored, cursor)
    return Start(checkpoint.step, cursor, metadata.get("budget_tokens", cursor * (context.row_length or 0)))


def _position(
    loader: Loader, attempt: RunAttempt, checkpoint: CheckpointRef, metadata: Mapping[str, Any]
) -> DataPosition | None:
    """A checkpoint's position. That of version 0.1 follows from the cursor, which needs the same data to tell."""
    iterator_state = metadata.get("bookmarks", {})
    if "position" in metadata:
        return DataPosition.from_json(metadata["position"], iterator_state)
    if checkpoint != attempt.checkpoint():
        folder = checkpoint.folder
        changes = filter(is_defining, found_changes(folder, attempt.resolved.config))
        is_same_content = folder.record().content.items() <= attempt.content.items()
        # The number of a stream's readers may follow from the batch size.
        keys = ("data.", "seed", "train.batch_size") if loader.is_streamed else ("data.", "seed")
        if not is_same_content or any(change.key.startswith(keys) for change in changes):
            return None
    position = loader.position(metadata["cursor"])
    sources = [replace(one, iterator_state=iterator_state_of(one.name, iterator_state)) for one in position.sources]
    return replace(position, sources=sources)


def _key(source: SourcePosition) -> str:
    return f"data.sources.{source.name}" if source.name else "The data"


def _follow_trunk(loader: Loader, context: Context, stored: DataPosition, cursor: int) -> None:
    fresh = loader.position(0).sources
    found, left = stored.matched(fresh)
    is_same_mix = found == {one.name: one for one in stored.sources} and len(found) == len(fresh)
    is_same_mix &= all(one.buffering == found[one.name].buffering for one in fresh if one.name in found)
    for source in fresh:
        if source.name in found:
            found[source.name] = _continued(context, source, found[source.name])
        elif any(one.name == source.name for one in left):
            context.log.warning(f"{_key(source)} has other rows than in the trunk, so it starts at its beginning.")
        else:
            context.log.info(f"{_key(source)} is new, and starts at its beginning.")
    loader.restore_position(cursor, found, stored.stage if is_same_mix else None, left)


def _follow_parent(loader: Loader, context: Context, attempt: RunAttempt, fork: CheckpointRef) -> None:
    """Continues each source that the fork's parent has read, so that the rows that it has not seen come first."""
    if (stored := _position(loader, attempt, fork, fork.metadata())) is None:
        return
    fresh = loader.position(0).sources
    found, left = stored.matched(fresh)
    for source in (one for one in fresh if one.name in found):
        place = found[source.name].place
        if (loader.epochs or 0) >= 1:  # A whole epoch has each row once.
            place += -place % len(loader.rows)
        found[source.name] = replace(found[source.name], place=place, origin=place)
        context.log.info(
            f"{_key(source)} goes on in the order of {fork.folder}, whatever the seed. The step and the schedule start "
            "again: train.branch_from would keep them too."
        )
        found[source.name] = _continued(context, source, found[source.name])
    loader.restore_position(0, found, None, left)


def _continued(context: Context, fresh: SourcePosition, stored: SourcePosition) -> SourcePosition:
    """The position to go on from, if a stream's settings have changed."""
    if fresh.readers != stored.readers:
        context.log.info(f"{_key(fresh)} keeps its {stored.readers} cursors, since each has its place in the files.")
    if fresh.buffering == stored.buffering:
        return stored
    context.log.warning(f"{_key(fresh)} is cut into other rows now, so its last shuffle buffer is read again.")
    rows_before = stored.place // stored.readers
    return replace(stored, iterator_state={key: [rows_before, *at[1:]] for key, at in stored.iterator_state.items()})


def total_steps(loader: Loader, context: Context, attempt: RunAttempt, start: Start) -> int:
    train = context.config.train
    if train.steps:
        length, total = f"train.steps {train.steps}", train.steps
        is_past = total < start.step
    elif train.tokens:
        if not (row_length := context.row_length):
            raise ConfigError("train.tokens needs rows of tokens. Set train.steps or train.epochs.")
        rows_left = (int(train.tokens) - start.tokens) / row_length
        length, total = f"train.tokens {train.tokens:,}", loader.sizes.step_with_rows(rows_left, start.step)
        is_past = rows_left <= -max(loader.sizes.distinct)
    else:
        rows_left = loader.limit - start.cursor
        length, total = f"train.epochs {train.epochs}", loader.sizes.step_that_exhausts(rows_left, start.step)
        is_past = rows_left < 0
    if attempt.trunk and total <= start.step:
        raise ConfigError(f"{length} leaves nothing to train after step {start.step} of the trunk. Give more.")
    if is_past:
        advice = "Give more, or use train.branch_from with an earlier step."
        raise ConfigError(f"{length} is less than the {start.step} steps that are done. {advice}")
    return total
