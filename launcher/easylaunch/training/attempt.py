"""One attempt at a run: inspects the run folder, and decides whether to resume, rewind, branch, fork or start anew."""

import hashlib
import shlex
from dataclasses import dataclass, field
from functools import cached_property, partial

from easylaunch.checkpoint import index
from easylaunch.checkpoint.holds import refuse_if_held
from easylaunch.config.bytecode import unsaved_code_digest
from easylaunch.config.identity import Change
from easylaunch.config.merge import Resolved
from easylaunch.config.render import to_toml
from easylaunch.context import Context
from easylaunch.data.text.vocabulary import check_tokenizer_early
from easylaunch.errors import RunError
from easylaunch.hub.pretrained import digest_of, reference_to
from easylaunch.runs.folder import (
    DamagedConfig,
    RunFolder,
)
from easylaunch.runs.record import RunRecord
from easylaunch.runs.sources import Sources
from easylaunch.schema.config import Config
from easylaunch.schema.derived import with_declared_defaults, with_stored_defaults
from easylaunch.training.branching import check_skips_lie_ahead, check_tokenizer, checked_changes, with_skipped_range
from easylaunch.training.continuity import (
    check_changes,
    check_content,
    found_changes,
    has_trained,
    is_defining,
    stored_record,
)

_PER_PROCESS = ("submit.", "train.time_limit")
"""Keys that set where and for how long a process runs. They do not affect the run itself."""


@dataclass
class RunAttempt:
    folder: RunFolder
    resolved: Resolved[Config]
    """The config to use. When a stored run is resumed, it has the defaults that the run began with."""
    as_given: Resolved[Config]
    sources: Sources
    stored: RunRecord | None
    """The run.json that was found in the folder, if any."""
    overwrite: bool
    previous: RunRecord | None = None
    """The record of the run being resumed. None for a new run."""
    changes: list[Change] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """The steps of the checkpoints that the run could resume from."""
    may_start_fresh: bool = False
    """Whether different data replaces the stored run, instead of raising an error."""
    lost_config: bool = False
    """Whether the run is being resumed with no saved config to compare with."""
    rewound_to: str | None = None
    """What follows the @ of `resume RUN@STEP`."""
    later_steps: list[int] = field(default_factory=list)
    """The steps of the checkpoints that a rewind sets aside."""
    damaged: list[index.Damaged] = field(default_factory=list)
    content: dict[str, str] = field(default_factory=dict)
    """Hashes of the training data, the tokenizer and the template, by key."""

    @classmethod
    def open(
        cls,
        folder: RunFolder,
        resolved: Resolved[Config],
        *,
        overwrite: bool,
        resuming: bool,
        verb: str = "resume",
        rewind_to: str | None = None,
    ) -> "RunAttempt":
        """Inspects the folder, and decides whether to resume its run, start a new one or raise an error.

        `verb` is the command that the error suggests for continuing with changed settings.
        """
        record = stored_record(folder)
        has_skip_count = any(isinstance(one, int) for one in resolved.config.train.skip_batches)
        resolved = with_skipped_range(resolved, folder, rewind_to, overwrite)
        attempt = cls(folder, resolved, resolved, Sources(resolved, folder), record, overwrite)
        if record is None:
            attempt.start_fresh()
            return attempt
        attempt.previous = record
        attempt.steps = index.saved_steps(folder)
        try:
            attempt.lost_config = not folder.has_config()
        except DamagedConfig:
            attempt.lost_config = True
        if attempt.lost_config:  # Checkpoints written after version 0.1 would have held a copy of the config.
            attempt.resolved = with_declared_defaults(resolved)
        else:
            attempt.resolved = with_stored_defaults(resolved, folder)
            attempt.changes = found_changes(folder, attempt.resolved.config)
        attempt.may_start_fresh = overwrite or not (resuming or has_trained(folder, record))
        if overwrite:
            starts_again = not attempt._repeats_stored_run()
        else:
            may_differ = attempt.lost_config or any(map(is_defining, attempt.changes))
            starts_again = attempt.may_start_fresh and may_differ
        if starts_again:
            attempt.start_fresh()
        check_changes(folder, attempt.changes, resuming, verb)
        if rewind_to is not None:
            attempt._rewind(rewind_to, has_skip_count)
        check_skips_lie_ahead(attempt.changes, max(attempt.steps, default=0))
        return attempt

    def _repeats_stored_run(self) -> bool:
        """Whether starting again would only compute the unfinished run's checkpoint a second time."""
        record = self.stored or RunRecord()
        if not self.steps or self.lost_config or record.status == "finished" or record.revised:
            return False
        return self._is_same_command()

    def _is_same_command(self) -> bool:
        return not self._has_new_code() and all(change.key.startswith(_PER_PROCESS) for change in self.changes)

    def _has_new_code(self) -> bool:
        record = self.stored or RunRecord()
        recorded = {name: entry["sha256"] for name, entry in record.sources.items()}
        if self.unsaved_code != record.unsaved_code:
            return True
        contents = self.sources.contents.items()
        return any(recorded.get(name) != hashlib.sha256(content).hexdigest() for name, content in contents)

    @cached_property
    def unsaved_code(self) -> str | None:
        return unsaved_code_digest(self.as_given.config)

    def revises(self) -> bool:
        """Whether the steps from here on may differ from those that the stored settings and code would give."""
        return any(map(is_defining, self.changes)) or self.changed("hooks.") or self._has_new_code()

    def start_fresh(self) -> None:
        """Makes this a new run, in place of any stored one."""
        if not self.as_given.config.train.branch_from:
            check_tokenizer_early(self.as_given.config.data, self.as_given.config.model)
        self.resolved = self.as_given
        self._forget_stored_run()

    def _forget_stored_run(self) -> None:
        self.previous = None
        self.changes = []
        self.steps = []
        self.damaged = []
        self.may_start_fresh = self.lost_config = False
        for name in ("fork", "trunk", "changes_from_trunk"):  # Clears the cached properties.
            vars(self).pop(name, None)

    def has_same_inputs(self, context: Context) -> bool:
        """Whether the data, and for an overwrite the starting weights, are the same as the stored run's.

        `context` must not be pinned to the stored run's tokenizer or base model.
        """
        record = self.stored or RunRecord()
        train = self.resolved.config.train
        is_same = self._content(context) == record.content
        if self.overwrite:
            base = context.local_main_first(lambda: context.pretrained and context.pretrained.digest)
            is_same &= base == (record.base or {}).get("digest")
            for reference, recorded in ((train.fork_from, record.forked_from), (train.branch_from, record.trunk)):
                is_same &= not reference or index.find_checkpoint(reference).reference == recorded
        return all(context.hosts.all_gather_object("inputs", is_same))

    def _rewind(self, which: str, has_skip_count: bool) -> None:
        """Rewinds the run to a step, or to "best". Repeating the same command resumes, and does not rewind again."""
        assert self.previous is not None
        self.rewound_to = which
        if self.previous.rewound_to == which and self._is_same_command():
            self.resolved.notices.append(f"The run was rewound to @{which} with these settings before. It goes on.")
        else:
            step = index.find_checkpoint(f"{self.folder.location}@{which}").step
            if has_skip_count and self.previous.rewound_to == which and self.previous.rewound_step not in (None, step):
                fault = f"@{which} was step {self.previous.rewound_step} at the last rewind, and is now step {step}"
                raise RunError(f"{fault}. Name the step that train.skip_batches counts from.")
            self.later_steps = [later for later in self.steps if later > step]
            self.steps = [earlier for earlier in self.steps if earlier <= step]
            for later in self.later_steps:
                refuse_if_held(self.folder, f"{index.CheckpointRef(self.folder, later).name}/")

    @property
    def waits_for_first_step(self) -> bool:
        """Whether a new run is replacing a trained one. If so, nothing is written until it has completed a step."""
        return not self.previous and self.stored is not None and has_trained(self.folder, self.stored)

    @property
    def is_finished(self) -> bool:
        previous = self.previous or RunRecord()
        reopened = self.changed("train.steps", "train.epochs", "train.tokens")
        reopened |= self.changed("hooks.") and previous.step < (previous.total_steps or 0)
        return previous.status == "finished" and not (reopened or self.later_steps or self.lost_config)

    def changed(self, *prefixes: str) -> bool:
        return any(change.key.startswith(prefixes) for change in self.changes)

    def changed_since_checkpoint(self, *prefixes: str) -> bool:
        return self.changed(*prefixes) or any(change.key.startswith(prefixes) for change in self.changes_from_trunk)

    @property
    def reopened_at(self) -> int | None:
        """The step at which the run had finished, if it has been extended since."""
        previous = self.previous or RunRecord()
        is_reopened = previous.status == "finished" and not (self.later_steps or self.lost_config)
        return previous.step if is_reopened else previous.reopened_at

    def checkpoint(self) -> index.CheckpointRef | None:
        return index.CheckpointRef(self.folder, self.steps[-1]) if self.steps else None

    @property
    def first_step(self) -> int:
        """The step that the run began at, which is 0 unless it is a branch."""
        return self.trunk.step if self.trunk else (self.previous or RunRecord()).first_step

    def resumed_from(self) -> index.CheckpointRef | None:
        return self.checkpoint() or self.trunk

    @cached_property
    def trunk(self) -> index.CheckpointRef | None:
        """The checkpoint that a branch goes on from, until it has one of its own. A restart uses the same one."""
        reference = self.resolved.config.train.branch_from
        if self.steps or not reference:
            return None
        trunk = index.find_checkpoint((self.previous and self.previous.trunk) or reference)
        if trunk.folder.real_location == self.folder.real_location:
            advice = f"Give another --run-dir, or rewind it with `easylaunch resume {shlex.quote(trunk.reference)}`."
            raise RunError(f"train.branch_from names the run's own folder, {self.folder}. {advice}")
        return trunk

    @cached_property
    def changes_from_trunk(self) -> list[Change]:
        if self.trunk is None:
            return []
        changes = checked_changes(self.trunk, found_changes(self.trunk.folder, self.resolved.config))
        check_skips_lie_ahead(changes, self.trunk.step)
        return changes

    def skip_damaged(self, error: index.Damaged) -> bool:
        """Skips a damaged checkpoint.

        Returns whether there is another starting point to try. No files are moved until a starting point has loaded.
        """
        if error.checkpoint != self.checkpoint() or self.later_steps:
            return False
        if len(self.steps) == 1:
            if self.overwrite:
                self._forget_stored_run()
            return self.overwrite
        self.steps.pop()
        self.damaged.append(error)
        return True

    @cached_property
    def fork(self) -> index.CheckpointRef | None:
        """The checkpoint that the run forks from. A restart uses the same one, even if newer ones exist by then."""
        fork = index.forked_checkpoint(self.folder) if self.previous else None
        if fork is None and self.trunk:
            fork = index.forked_checkpoint(self.trunk.folder)
        if fork is None and (reference := self.resolved.config.train.fork_from):
            fork = index.find_checkpoint(reference)
        if fork and fork.folder.real_location == self.folder.real_location:
            raise RunError(f"train.fork_from names the run's own folder, {self.folder}. Give another --run-dir.")
        return fork

    def check_base(self, context: Context) -> None:
        """Checks that a moved pretrained model has the same weights, and records its new location in a finished run."""
        if self.previous and self.changed("model.pretrained") and (base := context.pretrained) and self.is_finished:
            if context.hosts.is_first:
                self.folder.update(base=(self.previous.base or {}) | reference_to(base, context.inherited.base_ref))
            context.log.info(f"The base of {self.folder} is now {base.name}.")

    def _content(self, context: Context) -> dict[str, str]:
        identify = getattr(context.config.data, "identify", None)
        content = context.local_main_first(lambda: identify(context)) if identify else {}
        for key, (name, revision) in context.config.other_models.items():
            content[key] = context.local_main_first(partial(digest_of, key, name, revision))
        return content

    def identify_data(self, context: Context) -> None:
        self.content = self._content(context)
        check_content(self.folder, self.previous or RunRecord(), self.content, list(context.read_differently))
        if not self.is_finished and self.trunk:
            check_tokenizer(self.trunk, self.content)

    def config_text(self) -> str:
        return to_toml(self.resolved, without=("run_dir", "distributed"), file_name=self.sources.name)
