import html.parser
import re
from pathlib import Path

import pytest

import tiny
from easylaunch.reporting.comparison import Curve

ODD = "_<script>$x^{$ & b"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def strokes(page):
    """Each line of the plots, with its colour."""
    return set(re.findall(r'<path d="([^"]*)"[^>]*stroke: (#\w+)', page))


def test_a_report_shows_what_differs_and_stands_alone(cli):
    tiny.train("runs/a")
    tiny.train(f"runs/{ODD}", optimizer={"lr": 0.02})
    status, out, _ = cli("report", "runs/a", f"runs/{ODD}")
    rows = {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split(r"  +", line))}
    assert status == 0 and rows["run"] == [ODD, "a"] and rows["optimizer.lr"] == ["0.02", "0.01"]
    assert tiny.curve(f"runs/{ODD}")[6] < tiny.curve("runs/a")[6] and cli("report", "runs", "--out", "none")[1] in out
    assert [key for key in rows if "." in key] == ["optimizer.lr"] and rows["train/loss"][
        1
    ] == f"{tiny.curve('runs/a')[6]:.4f}"
    page = Page(Path("report.html").read_text())
    assert (
        page.tags.count("svg") == 4 and "script" not in page.tags and ODD in page.text and "Gradient norm" in page.text
    )
    page_of_one_order = Path("report.html").read_text()
    cli("report", f"runs/{ODD}", "runs/a")
    assert strokes(Path("report.html").read_text()) == strokes(page_of_one_order)  # As is the header, their legend.
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert cli("report", "runs/a", f"runs/{ODD}", "--out", "a.png")[0] == 0 and Path("a.png").read_bytes().startswith(
        b"\x89PNG"
    )
    assert cli("report", "runs/a", "--out", "a.pdf")[0] == cli("report", "absent")[0] == 2


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    curve = Curve()
    for step in range(100_000):
        curve.add(step, 9.0 if step == 54_321 else step / 100_000)
    steps, values = curve.points()
    assert curve.median == pytest.approx(0.5, abs=0.01) and (steps[0], steps[-1]) == (0, 99_999)
    assert len(steps) <= 1000 and values[steps.index(54_321)] == 9
