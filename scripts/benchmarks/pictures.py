"""Trains the two recipes with images, and scores them on their held-out pictures."""

import io
import tempfile
import time
from typing import Any

import numpy as np
from PIL import Image

import easylaunch
from easylaunch.data.images import drawn


def _trained(recipe: str, folder: str) -> tuple[Any, list[dict[str, Any]]]:
    config, start = easylaunch.load_config(recipe, run_dir=folder, log={"progress": "none"}), time.perf_counter()
    easylaunch.train(config)
    print(f"{recipe}: trained in {time.perf_counter() - start:.0f} s")
    rows = list(getattr(drawn, recipe)())
    return easylaunch.load(folder), rows[-round(len(rows) * config.data.eval_fraction) :]


def named_right(model: Any, rows: list[dict[str, Any]], images: list[bytes]) -> float:
    question = {"type": "text", "text": rows[0]["messages"][0]["content"]}
    prompts = [[{"role": "user", "content": [{"type": "image", "image": one}, question]}] for one in images]
    replies = zip(model.generate_many(prompts, max_tokens=20), rows, strict=True)
    return float(np.mean([reply.text == row["messages"][1]["content"] for reply, row in replies]))


def shapes() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, rows = _trained("shapes", folder)
        images = [row["image"] for row in rows]
        own, others = (named_right(model, rows, order) for order in (images, images[1:] + images[:1]))
    print(f"Of {len(rows)}, both shape and colour are right in {own:.1%}; with the images shuffled, in {others:.1%}.")


def edits() -> None:
    with tempfile.TemporaryDirectory() as folder:
        painter, rows = _trained("edits", folder)
        sources = np.stack([np.asarray(Image.open(io.BytesIO(row["source"]))) for row in rows])
        made = {
            name: np.stack([*painter.generate_many([(name, row["source"]) for row in rows], seed=0)])
            for name in drawn.EDITS
        }
    print(f"Each edit of {len(rows)} pictures. Errors are over that of copying the source.")
    print(f"{'':<10}{'squared':>10}{'absolute':>10}{'squared, told another':>24}")
    for name, edit in drawn.EDITS.items():
        truth = np.stack([edit(one) for one in sources]).astype(float)
        copying = abs(sources - truth)
        ratios = {
            (told, n): np.mean(abs(x - truth) ** n) / np.mean(copying**n) for told, x in made.items() for n in (1, 2)
        }
        other = min(ratios[told, 2] for told in made if told != name)
        print(f"{name:<10}{ratios[name, 2]:>10.4f}{ratios[name, 1]:>10.4f}{other:>24.2f}")
