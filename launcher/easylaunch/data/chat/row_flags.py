"""The fields beside a conversation or a pair that say whether, or how much, it is trained."""

from collections.abc import Mapping
from typing import Any

from easylaunch.data.chat.conversations import PAIR_COLUMNS, Row
from easylaunch.data.fields import LOSS_MASKS, MEDIA, OTHER_ANSWERS, TRAIN_FLAGS, VERDICTS, folded, is_empty, truth

_CHOSEN = (*PAIR_COLUMNS["chosen"], *OTHER_ANSWERS["chosen"])
_REJECTED = (*PAIR_COLUMNS["rejected"], *OTHER_ANSWERS["rejected"])
_MAY_MEAN_BAD = ("0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected", "incorrect", "wrong", "thumbs_down")


def is_labelled_false(cells: Mapping[str, Any], label_column: str | None) -> bool:
    names = [folded(label_column)] if label_column else VERDICTS
    return any(folded(key) in names and truth(value) is False for key, value in cells.items())


def is_wanted(row: Row, is_pair: bool) -> bool:
    """False if the row's answer is labelled as bad. Flags that are not supported go to the row's findings."""
    findings = row.findings
    columns = row.names(*row.columns)
    is_good = True
    for key, value in row.cells.items():
        name = folded(key)
        if key in columns or is_empty(value):
            continue
        if name in VERDICTS and not is_pair and "label" not in row.columns:
            if name == "kto_tag" or isinstance(value, bool) or (isinstance(value, str) and _is_boolean(value)):
                row.used.add(key)
                if truth(value) is False:
                    is_good = False
                elif truth(value) is None:
                    findings.refuse(key, f"{key} is neither true nor false", "Mend the row")
            elif folded(value) in _MAY_MEAN_BAD:
                fault = f"{key} is {value!r}, which may mark a bad answer"
                findings.refuse(key, fault, "Write true and false, to leave the bad answers out")
        elif name in _REJECTED and not is_pair and not isinstance(value, bool):
            _refuse_pair(row, key, columns)
        elif name in LOSS_MASKS and truth(value) is None:
            findings.refuse(key, f"{key} marks tokens, but the row is read as messages", "Set data.type to text")
        elif name in TRAIN_FLAGS and _is_a_weight(name, value):
            findings.refuse(key, f"the row's {key} is not 1, and rows are not weighted", "Remove or repeat such rows")
        elif name == "margin" and is_pair and truth(value) is not False:
            findings.refuse(key, "the pair has a margin, which no objective here applies", "Remove it")
        elif name in (*MEDIA, "video", "audio"):
            findings.refuse(key, f"the row has {key}, which no model here reads", "Remove such rows")
    if not is_good:
        findings.changes.append("an answer that is labelled false is no longer trained")
    return is_good


def _is_boolean(text: str) -> bool:
    return folded(text) in ("true", "false")


def _is_a_weight(name: str, value: object) -> bool:
    """Whether a field gives the row a weight other than 1. A number in `loss` or words in `weight` do not count."""
    if name in ("train", "training", "loss"):
        return truth(value) is False
    if name == "weight" and not str(value).replace(".", "", 1).isdecimal():
        return False
    return not truth(value) and value != "default"


def _refuse_pair(row: Row, rejected: str, columns: list[str]) -> None:
    if not any(folded(key) in (*_CHOSEN, *_REJECTED) for key in columns):  # Else data.columns has picked a side.
        advice = "Set data.type to preference; for one answer alone, name it with data.columns completion=NAME"
        row.findings.refuse(rejected, f"the row has {rejected}, so it is a preference pair, not a chat", advice)
