"""One process's stay in a run folder: what it finds there, and what it writes once all the checks have passed."""

import contextlib
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from easylaunch.config.identity import Change
from easylaunch.config.merge import Resolved
from easylaunch.config.render import to_toml
from easylaunch.context import Context
from easylaunch.errors import RunError
from easylaunch.hub.pretrained import pinned
from easylaunch.runs import checkpoints, provenance
from easylaunch.runs.continuity import allowed_changes, check_content, previous_record
from easylaunch.runs.folder import CONFIG, INPUTS, LOG, OUTPUTS, RECORD, TOKENIZER, RunFolder
from easylaunch.runs.sources import Sources
from easylaunch.schema import Config

_REPLACED = ".replaced"


@dataclass
class Visit:
    folder: RunFolder
    resolved: Resolved[Config]
    previous: dict[str, Any] | None
    """The record of the run that goes on. None for a new one."""
    changes: list[Change]
    sources: Sources
    content: dict[str, str] = field(default_factory=dict)
    begun: bool = False
    settled: bool = False
    """Whether this process has made a step. Until then, a new run that fails is taken back."""

    @classmethod
    def open(cls, folder: RunFolder, resolved: Resolved[Config], *, overwrite: bool, resuming: bool) -> "Visit":
        previous = previous_record(folder, overwrite)
        changes = allowed_changes(folder, resolved.config, resuming) if previous else []
        return cls(folder, resolved, previous, changes, Sources(resolved, folder))

    @property
    def is_finished(self) -> bool:
        previous = self.previous or {}
        reopened = self.changed("train.steps", "train.epochs")
        reopened |= self.changed("hooks.") and previous.get("step", 0) < previous.get("total_steps", 0)
        return previous.get("status") == "finished" and not reopened

    def changed(self, *prefixes: str) -> bool:
        return any(change.key.startswith(prefixes) for change in self.changes)

    @property
    def reopened_at(self) -> int | None:
        """The step at which the run had finished, if it has been told to go on since."""
        previous = self.previous or {}
        return previous.get("step" if previous.get("status") == "finished" else "reopened_at")

    def checkpoint(self) -> checkpoints.Saved | None:
        return checkpoints.newest(self.folder) if self.previous else None

    @cached_property
    def fork(self) -> checkpoints.Saved | None:
        """The checkpoint that the run starts from. A second start takes the same one, though its run has moved on."""
        reference = (self.previous or {}).get("forked_from") or self.resolved.config.train.fork_from
        fork = checkpoints.find_checkpoint(reference) if reference else None
        if fork and fork.folder.path.resolve() == self.folder.path.resolve():
            raise RunError(f"train.fork_from names the run's own folder, {self.folder}. Give another --run-dir.")
        return fork

    def check_base(self, context: Context) -> None:
        """A pretrained model may move, but must keep its weights. A finished run notes the new place too."""
        if self.previous and self.changed("model.pretrained") and (base := context.pretrained) and self.is_finished:
            self.folder.update(base=self.previous["base"] | pinned(base))
            context.log.info(f"The base of {self.folder} is now {base.name}.")

    def identify_data(self, context: Context) -> None:
        identify = getattr(context.config.data, "identify", None)
        self.content = identify(context) if identify else {}
        check_content(self.folder, (self.previous or {}).get("content", {}), self.content)

    def config_text(self) -> str:
        return to_toml(self.resolved, without=("run_dir",), file_name=self.sources.name)

    def begin(self, context: Context, step: int, **facts: Any) -> None:
        """config.toml is written last: a folder without it has not started."""
        folder, previous = self.folder, self.previous or {}
        # A run that has gone on without its pretrained model keeps what it recorded.
        if base := vars(context).get("pretrained"):
            is_same = getattr(context.config.data, "tokenizer", base.tokenizer) == base.tokenizer
            facts["base"] = {"same_tokenizer": is_same} | previous.get("base", {}) | pinned(base)
        try:
            if not self.previous:
                self._set_aside()
            self.begun = True
            folder.update(
                status="running",
                step=step,
                error=None,
                reopened_at=self.reopened_at,
                id=previous.get("id") or secrets.token_hex(6),
                content=self.content,
                choices=context.choices,
                versions=provenance.versions(),
                **provenance.git_state(),
                **facts,
            )
            folder.update(sources=self.sources.save(previous.get("sources", {}), step))
            if not self.previous:
                context.tokenizer.save(folder.path / TOKENIZER)
            folder.write(CONFIG, self.config_text().encode(errors="surrogateescape"))
            checkpoints.remove_unfinished(folder)
            context.log.also_to(folder.path / LOG)
        except OSError as error:
            raise RunError(
                f"run_dir {folder} cannot be written: {error.strerror}. Make room, or give another."
            ) from None

    def _set_aside(self) -> None:
        """A run that is overwritten stays until the new one has made a step. A kill part-way leaves none to resume."""
        self.folder.remove(_REPLACED)
        for name in filter(self.folder.has, (*OUTPUTS, *INPUTS, RECORD)):
            if (self.folder.path / name).is_symlink():
                self.folder.remove(name)
            else:
                self.folder.move(name, f"{_REPLACED}/{name}")

    def _take_back(self) -> None:
        for name in (*OUTPUTS, *INPUTS, RECORD):
            self.folder.remove(name)
        for name in self.folder.names(_REPLACED):
            self.folder.move(f"{_REPLACED}/{name}", name)
        self.folder.remove(_REPLACED)

    def settle(self) -> None:
        self.settled = True
        self.folder.remove(_REPLACED)

    def end(self, status: str, **facts: Any) -> None:
        self.folder.update(status=status, **facts)

    def fail(self, error: BaseException, bad_input: bool) -> None:
        if not self.begun:
            return
        with contextlib.suppress(OSError):  # The error at hand says more than a full disk would.
            if not self.previous and not self.settled and (bad_input or self.folder.has(_REPLACED)):
                self._take_back()
            else:
                status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
                self.end(status, error=f"{type(error).__name__}: {error}")
