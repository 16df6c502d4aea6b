"""Collects what a resumed run needs from its earlier metrics, in one pass over them."""

from dataclasses import dataclass
from typing import Any

from easylaunch.runs.metrics import Line, read_metrics
from easylaunch.runs.ranking import Ranking, evaluation_starts, with_evaluation
from easylaunch.runs.record import RunRecord
from easylaunch.training.attempt import RunAttempt
from easylaunch.training.evaluation import Evaluator


@dataclass(frozen=True)
class History:
    latest: Line
    """The last value of each key."""
    line: Line
    """The metrics of the step that the run resumes from."""
    ranking: Ranking
    evaluations: list[dict[str, Any]]
    """The first step and the digest of each evaluation set, for run.json."""


def read_history(attempt: RunAttempt, step: int, evaluator: Evaluator | None) -> History:
    record = attempt.previous or (attempt.trunk.folder.record() if attempt.trunk else RunRecord())
    latest, at_step = Line(), Line()
    ranking = Ranking.by_settings(record, vars(attempt.resolved.config.checkpoint))
    saved_steps = set(attempt.steps)
    if attempt.previous:
        for line in read_metrics(attempt.folder, until=step):
            latest |= line
            ranking.add(line, line["step"] in saved_steps)
            if line["step"] == step:
                at_step |= line
    evaluations = record.evaluations
    if evaluator:
        is_evaluated = any(key.startswith("eval/") for key in at_step)
        from_step = step + 1 if is_evaluated or attempt.trunk else step
        # Only a record of version 0.1 has no digest, and that version took the first batches, not a sample.
        has_changed = attempt.changed("data.", "eval.max_batches") or bool(attempt.resolved.config.eval.max_batches)
        evaluations = with_evaluation(record, evaluator.digest, from_step, has_changed)
    ranking.starts = evaluation_starts(RunRecord(evaluations=evaluations))
    return History(latest, at_step, ranking, evaluations)
