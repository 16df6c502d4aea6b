"""Draws runs' curves, as a PNG or as one HTML page that needs no other file and no script."""

import html
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from easylaunch.reporting.comparison import RunView, ranking, table

_PANELS = {
    "Loss (dots: evaluation)": "train/loss",
    "Learning rate": "train/lr",
    "Gradient norm": "train/grad_norm",
    "Tokens per second": "perf/tokens_per_s",
}
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>easylaunch report</title>
<link rel="icon" href="data:,">
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }}
body {{ max-width: 72rem; margin: 2rem auto; padding: 0 1rem }}
.table {{ overflow-x: auto; margin-bottom: 2rem }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #e4e4e4 }}
tbody th {{ font-weight: normal; color: #666 }}
.plots {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 1rem }}
svg {{ width: 100%; height: auto }}
</style>
<h1>easylaunch report</h1>
<div class="table"><table><thead><tr><th>run</th>{names}</tr></thead><tbody>{rows}</tbody></table></div>
<div class="plots">{plots}</div>
</html>
"""


def _colour(index: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20))


def _draw(axes: Axes, title: str, runs: list[RunView]) -> None:
    key = _PANELS[title]
    for index, run in enumerate(runs):
        steps, values = run.points(key)
        axes.plot(steps, values, color=_colour(index), linewidth=1.3, marker="x" if len(steps) == 1 else None)
        if key == "train/loss":
            axes.plot(
                *run.curves["eval/loss"].points(), "o", color=_colour(index), markersize=5, markeredgecolor="white"
            )
    if key != "train/loss":
        axes.set_ylim(bottom=0)
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)


def png(runs: list[RunView]) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Ignore missing-glyph warnings.
        figure = Figure((12, 8), layout="constrained")
        for axes, title in zip(figure.subplots(2, 2).flat, _PANELS, strict=True):
            _draw(axes, title, runs)
        keys = [Line2D([], [], color=_colour(index)) for index in range(len(runs))]
        figure.legend(keys, [run.name for run in runs], loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()


def _svg(title: str, runs: list[RunView]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((6, 3.8), layout="constrained")
        _draw(figure.subplots(), title, runs)
        figure.savefig(
            image := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + image.getvalue().split("<svg", 1)[1]


def page(runs: list[RunView]) -> str:
    _, ranked, unscored = ranking(runs)
    runs = ranked + unscored  # The table's order, since its header is the plots' legend.
    (_, *names), *rows = ([html.escape(cell) for cell in row] for row in table(runs))
    return _PAGE.format(
        names="".join(
            f'<th><span style="color: {_colour(n)}">●</span>&nbsp;{name}</th>' for n, name in enumerate(names)
        ),
        rows="".join(f"<tr><th>{key}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for key, *cells in rows),
        plots="".join(_svg(title, runs) for title in _PANELS),
    )
