"""Figures about tokenized data, for `data prepare`."""

import numpy as np

from easylaunch.data.text import Part

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def describe(part: Part, seq_len: int, packing: bool) -> dict[str, str]:
    lengths = np.diff(part.starts)
    marks = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    trained = sum(part.target_counts())
    rows, other_rows = (len(part.rows(seq_len, packed)) for packed in (packing, not packing))
    other = f"{trained / (other_rows * seq_len):.1%} with packing {'off' if packing else 'on'}"
    return {
        "documents": f"{len(lengths):,}",
        "tokens": f"{part.end - part.begin:,}, of which {trained:,} are predicted",
        "document length": ", ".join(f"{name} {int(mark):,}" for name, mark in zip(_PERCENTILES, marks, strict=True)),
        "rows": f"{rows:,} of {seq_len} tokens",
        "packing efficiency": f"{trained / (rows * seq_len):.1%} ({other})",
        "cache": str(part.corpus.folder),
    }
