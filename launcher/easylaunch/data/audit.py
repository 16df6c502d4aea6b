"""Acts on the findings from reading rows: logs unused fields and refuses rows that would be misread.

It also stops a run from resuming if its rows would now be tokenized differently.
"""

import collections
import contextlib
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from easylaunch.context import Context
from easylaunch.data.fields import Findings, folded, unused_notice
from easylaunch.data.files import paths
from easylaunch.data.settings import Files
from easylaunch.data.streaming.samples import evenly_spaced, first_documents, once_if_on_hub
from easylaunch.data.streaming.streams import Documents
from easylaunch.data.text.tokenizer import any_of
from easylaunch.errors import ConfigError, DataError, RunError

ROW_RULES = 2
"""The version of the rules that turn rows into tokens. A run.json without it has rules 1, from easylaunch 0.1."""
CHANGED, SPELLED = "changed", "spelled"
QUOTED = "spell out a special token, which is kept as text. data.special_tokens parse reads it as that token."
_UNUSED, _REFUSED = "unused:", "refused:"
_MOST_COUNTS = 1000
"""The most distinct names that are counted. Rows that use their keys as data would otherwise add a name each."""

_FEWEST_SPELLED, _FULL_SHARE = 3, 0.2
_ROW_CHARACTERS = 4096
"""A long text counts as one row for every this many characters."""
_JUDGED_ROWS, _SAMPLED_ROWS = 4096, 256
_SAMPLED_LOCAL_FILES, _SAMPLED_REMOTE_FILES = 8, 1


def rules_of(context: Context) -> int:
    """The version of the row rules that the run began with."""
    return context.inherited.record.row_rules if context.inherited.record else ROW_RULES


class Audit:
    """Collects the findings of one pass over rows. `counts` has all that the log needs, so a token cache can keep it.

    A run that began under earlier rules may resume with a row that is now refused, since its tokens are the same. It
    cannot resume with a row whose tokens have changed.
    """

    def __init__(self, settings: Files, context: Context, key: str = "data.path") -> None:
        self.counts = collections.Counter[str]()
        self._context = context
        self.ignored = frozenset(map(folded, settings.ignore_fields))
        self._is_strict = rules_of(context) == ROW_RULES
        self.resumes_old_run = not self._is_strict and context.training and key == "data.path"
        """Whether these are the training rows of a run that began under earlier rules, so no token may change."""
        self.refuses_spelled_tokens = self._is_strict and settings.special_tokens is None and not settings.streaming
        """Whether a file that is full of special tokens is refused. A stream is checked only once, at its start."""
        self._special = any_of(context.tokenizer.special_tokens) if settings.special_tokens is None else None
        self._file = ""
        self._rows = 0.0
        self._hits = 0.0
        self._spelled = collections.Counter[str]()
        self.rules = [ROW_RULES, self._is_strict, self.resumes_old_run, sorted(self.ignored), settings.special_tokens]
        """The settings that go into the token cache's hash."""
        self.rules.append(sorted(context.tokenizer.special_tokens))

    def take(self, findings: Findings, where: str) -> None:
        if findings.refusals and self._is_strict:
            raise DataError(f"{where}: {findings.refusals[0]}")
        if findings.changes and self.resumes_old_run:
            run = shlex.quote(str(self._context.config.run_dir))
            raise RunError(
                f"{where}: {findings.changes[0]}. Version 0.1, which began this run, made other tokens of that row, so "
                f"the run cannot resume. To keep its weights, use --train.fork_from {run} and a new --run-dir."
            )
        if findings.changes:
            self.counts[CHANGED] += 1
        for name in findings.unused:
            self.count(_UNUSED + name)
        for refusal in findings.refusals:
            self.count(_REFUSED + refusal.partition(". ")[0])

    def count(self, name: str) -> None:
        if name in self.counts or len(self.counts) < _MOST_COUNTS:
            self.counts[name] += 1

    def scan(self, file: str, text: str, is_row: bool = True) -> int:
        """Counts the special tokens that the text spells out. Returns 0 if data.special_tokens is set."""
        if self._special is None:
            return 0
        if file != self._file:
            self.check_special_tokens_in_file()
            self._file = file
            self._rows = 0.0
            self._hits = 0.0
            self._spelled = collections.Counter()
        found = self._special.findall(text)
        size = len(text) / _ROW_CHARACTERS
        before = self._rows
        self._rows += max(size, 1) if is_row else size
        if found:
            self._hits += min(len(found), max(size, 1)) if is_row else len(found)
            self._spelled.update(found)
        if before < _JUDGED_ROWS <= self._rows:  # A large file need not be tokenized to its end.
            self.check_special_tokens_in_file()
        return len(found)

    def check_special_tokens_in_file(self) -> None:
        """With `refuses_spelled_tokens`, refuses the last scanned file if it is full of spelled-out special tokens."""
        is_full = self._spelled.total() >= _FEWEST_SPELLED and self._hits >= _FULL_SHARE * self._rows
        if self.refuses_spelled_tokens and is_full:
            tokens = ", ".join(token for token, _ in self._spelled.most_common(3))
            raise ConfigError(
                f"{self._file} is full of text that spells out special tokens ({tokens}). Set data.special_tokens to "
                "parse if they are meant as those tokens, or to text if they are only quoted."
            )


def check_special_tokens_in_stream(
    settings: Files, context: Context, columns: Sequence[str], read: Callable[[Documents, Audit], Iterable[Any]]
) -> None:
    """Refuses a stream if the first rows of a sampled file are full of special tokens.

    `read` must pass the documents' text to the audit's `scan`.
    """
    if settings.special_tokens or context.inherited.record:
        return
    paths.check_paths(settings, context.training)
    shards = paths.shards_of(settings, context, "data.eval_path" if settings.path is None else "data.path")
    is_local = all(os.path.isdir(shard.folder) for shard in shards[:1] + shards[-1:])
    most = _SAMPLED_LOCAL_FILES if is_local else _SAMPLED_REMOTE_FILES
    sampled = evenly_spaced(shards, most)

    def fault() -> str:
        audit = Audit(settings, context)
        audit.refuses_spelled_tokens = True
        try:
            for shard in sampled:
                for document in first_documents(shard, columns, _SAMPLED_ROWS):
                    with contextlib.suppress(DataError):  # The stream reports it.
                        list(read([document], audit))
            audit.check_special_tokens_in_file()
        except ConfigError as error:
            return str(error)
        return ""

    if found := once_if_on_hub(["special_tokens", repr(settings)], sampled, fault):
        raise ConfigError(found)


class AuditLog:
    """Logs what audits have counted, each finding once. The constructor records the run's row rules for run.json."""

    def __init__(self, settings: Files, context: Context) -> None:
        self._log = context.log
        self._logged: set[str] = set()
        context.record.row_rules = rules_of(context)
        if settings.special_tokens == "parse":
            context.record.parses_special_tokens = True

    def add(self, counts: Mapping[str, int], key: str) -> None:
        new = sorted(counts.keys() - self._logged)
        self._logged.update(new)
        if unused := [name.removeprefix(_UNUSED) for name in new if name.startswith(_UNUSED)]:
            self._log.info(unused_notice(key, unused))
        for fault in (name.removeprefix(_REFUSED) for name in new if name.startswith(_REFUSED)):
            self._log.warning(f"{key}: in some rows, {fault}. This run began so, and goes on. A new one is refused.")
