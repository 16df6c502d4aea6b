"""Rows as text, for `data preview`."""

import itertools
import re

import numpy as np

from easylaunch.data.iterable import FROM_SOURCE, IterableRows
from easylaunch.data.order import rows_at
from easylaunch.data.rows import Rows
from easylaunch.data.text.tokenizer import Tokenizer, any_of


def preview(rows: Rows | IterableRows, count: int, seed: int | None, tokenizer: Tokenizer, colour: bool) -> str:
    """Formats the first rows that training with this `seed` would see. With no seed, the rows are not shuffled."""
    indices = np.arange(count if isinstance(rows, IterableRows) else min(count, len(rows)))
    if seed is not None and not isinstance(rows, IterableRows):
        indices = rows_at(0, len(indices), len(rows), seed)
    batch = rows.take(indices)
    markers = ("\x1b[32m", "\x1b[0m") if colour else ("⟦", "⟧")
    lines = [f"{markers[0]}Trained tokens{markers[1]} are marked. Each segment attends to itself alone."]
    lines[0] += " A backslash is put before text that only spells a special token."
    for place, index in enumerate(indices):
        row = {name: array[place] for name, array in batch.items()}
        source = "".join(f", from {key.removeprefix(FROM_SOURCE)}" for key in row if FROM_SOURCE in key and row[key])
        if {"inputs", "targets", "mask"} <= row.keys():
            trained = int(np.count_nonzero(row["mask"]))
            lines += ["", f"row {index}{source}: {trained} of {len(row['mask'])} tokens trained"]
            lines += _segments(row, tokenizer, markers)
        elif {"text", "text_mask", "has_source"} <= row.keys():
            text = _decoded(row["text"][row["text_mask"]].tolist(), tokenizer)
            size = " × ".join(map(str, row["image"].shape[:2]))
            and_source = "a source and " if row["has_source"] else ""
            lines += ["", f"row {index}: an image of {size}, from {and_source}the text {text!r}"]
        else:
            lines += ["", f"row {index}"]
            lines += [f"  {name}: {np.array2string(array, threshold=20)}" for name, array in row.items()]
    return "\n".join(lines)


def _decoded(ids: list[int], tokenizer: Tokenizer) -> str:
    """Decodes `ids`, with a backslash before ordinary text that spells out a special token."""
    text = tokenizer.decode(ids)
    tokens = any_of(tokenizer.added_tokens)
    real = {token_id for token, token_id in tokenizer.added_tokens.items() if token.strip()}
    if len(tokens.findall(text)) <= sum(one in real for one in ids):  # Decoded in runs, a text may lose spaces.
        return text
    runs = ((is_real, tokenizer.decode(list(run))) for is_real, run in itertools.groupby(ids, real.__contains__))
    return "".join(run if is_real else tokens.sub(r"\\\g<0>", run) for is_real, run in runs)


def _segments(row: dict[str, np.ndarray], tokenizer: Tokenizer, markers: tuple[str, str]) -> list[str]:
    segments = row.get("segments")
    if segments is None:  # Padding may have all its positions at 0.
        positions = row.get("positions", np.arange(len(row["inputs"])))
        segments = np.cumsum(np.diff(positions, prepend=1) < 0)
    lines = []
    for segment, (_, group) in enumerate(itertools.groupby(range(len(segments)), segments.__getitem__), 1):
        places = list(group)
        label = f"segment {segment}"
        ids = np.append(row["inputs"][places[0]], row["targets"][places])
        trained = np.append(False, row["mask"][places] != 0)
        # The last target is not also an input. It is shown with the segment only if it is trained.
        places = list(range(len(ids) if trained[-1] else len(ids) - 1))
        if not ids[places].any() and not trained[places].any():
            lines.append(f"  padding: {len(places)} tokens")
            continue
        if "pairs" in row:
            label = f"pair {(segment + 1) // 2}, {'chosen' if segment % 2 else 'rejected'}"
        elif "label" in row:
            label += f", label {row['label'][segment - 1]}"
        text = ""
        for is_trained, run_places in itertools.groupby(places, trained.__getitem__):
            # Control characters in the data must not reach the terminal as such.
            shown = re.sub(
                r"[\x00-\x1f\x7f-\x9f]",
                lambda found: repr(found[0])[1:-1],
                _decoded(ids[list(run_places)].tolist(), tokenizer),
            )
            text += f"{markers[0]}{shown}{markers[1]}" if is_trained else shown
        text = re.sub("(?:<image>){2,}", lambda run: f"<image>×{run[0].count('<')}", text)
        lines.append(f"  {label}: {text}")
    return lines
