"""Statistics of tokenized data, for `data prepare`."""

import numpy as np

from easylaunch.data.batches import evaluation_batches
from easylaunch.data.chat import dataset
from easylaunch.data.text.dataset import Span

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def _spread(lengths: np.ndarray) -> str:
    values = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return ", ".join(f"{name} {int(value):,}" for name, value in zip(_PERCENTILES, values, strict=True))


def describe_examples(split: dataset.ExampleSplit) -> dict[str, str]:
    rows = split.rows
    trained = sum(int(batch["mask"].sum()) for batch in evaluation_batches(rows, 256, None))
    return {
        "examples": f"{len(rows.spans):,}; {split.truncated:,} truncated, {split.dropped:,} more dropped",
        "tokens": f"{rows.sizes.sum():,}, of which {trained:,} are trained",
        "example length": _spread(split.lengths),
        "rows": f"{len(rows):,} of {rows.width} tokens",
        "packing efficiency": f"{rows.sizes.sum() / (len(rows) * rows.width):.1%}",
        "cache": str(split.corpus.folder),
    }


def describe(split: Span, seq_len: int, packing: bool) -> dict[str, str]:
    lengths = np.diff(split.starts)
    trained = sum(split.target_counts())
    rows, other_rows = (len(split.rows(seq_len, packed)) for packed in (packing, not packing))
    other = f"{trained / (other_rows * seq_len):.1%} with packing {'off' if packing else 'on'}"
    return {
        "documents": f"{len(lengths):,}",
        "tokens": f"{split.end - split.begin:,}, of which {trained:,} are predicted",
        "document length": _spread(lengths),
        "rows": f"{rows:,} of {seq_len} tokens",
        "packing efficiency": f"{trained / (rows * seq_len):.1%} ({other})",
        "cache": split.location,
    }
