"""lm-eval's tasks on SmolLM2-135M, through `easylaunch eval` and through lm-eval's own transformers back end."""

import json
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from benchmarks.processes import measured
from easylaunch.data.text.tokenizer import load_tokenizer
from easylaunch.hub.files import ModelFiles

MODEL, MAX_LENGTH, PEER_BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M", 1024, 8


def _write_tasks(folder: Path) -> dict[str, Path]:
    """Tasks with the lengths of HellaSwag, GSM8K and WikiText, cut from Python's documentation."""
    words, draw = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)

    def passage(least: int, most: int) -> list[str]:
        start = draw.randrange(len(words) - most)
        return words[start : start + draw.randint(least, most)]

    def question(text: list[str]) -> dict[str, Any]:
        endings = [text[-10:], *(passage(5, 15) for _ in range(3))]
        return {"text": " ".join(text[:-10]), "endings": list(map(" ".join, endings))}

    tasks: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
        "multiple_choice": (
            [question(passage(20, 60)) for _ in range(40)],
            {"doc_to_text": "text", "doc_to_choice": "endings", "doc_to_target": 0},
        ),
        "generate_until": (
            [{"text": " ".join(passage(20, 60))} for _ in range(32)],
            {"doc_to_text": "text", "doc_to_target": "text", "generation_kwargs": {"until": ["."], "max_gen_toks": 48}},
        ),
        "loglikelihood_rolling": (
            [{"text": " ".join(passage(100, 1200))} for _ in range(8)],
            {"doc_to_text": "", "doc_to_target": "text"},
        ),
    }
    for kind, (rows, settings) in tasks.items():
        data = folder / f"{kind}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        data.with_suffix(".yaml").write_text(json.dumps({"task": kind, "output_type": kind, **source, **settings}))
    return {kind: folder / f"{kind}.yaml" for kind in tasks}


def compare(rounds: int) -> None:
    files = ModelFiles(MODEL, None)  # Both run offline, from the folder of one commit.
    model = str(files.weights("model")[0].parent)
    load_tokenizer(MODEL, files.revision)
    print(f"tasks: seconds for the whole command, with an empty compile cache, medians of {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch:
        for kind, task in _write_tasks(Path(scratch)).items():
            ours = ["easylaunch", "eval", model, f"--eval.tasks={task}", f"--eval.max_length={MAX_LENGTH}"]
            commands = {"easylaunch": ours, "lm-eval": ["benchmarks.peers.lm_eval_hf", model, str(task)]}
            commands["lm-eval"] += [str(MAX_LENGTH), str(PEER_BATCH_SIZE)]
            results: dict[str, list[Any]] = {name: [] for name in commands}
            for number in range(rounds):
                for name in list(commands)[:: -1 if number % 2 else 1]:
                    variables = {"HF_DATASETS_CACHE": f"{scratch}/datasets"}
                    results[name].append(measured([sys.executable, "-m", *commands[name]], variables=variables))
            ratios = [theirs.seconds / own.seconds for own, theirs in zip(*results.values(), strict=True)]
            print(f"{kind}: our ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            for name, runs in results.items():
                seconds, peak = median(run.seconds for run in runs), median(run.peak_mib for run in runs)
                scores = next(text for _, text in runs[0].lines if text.startswith("{"))
                print(f"  {name:<12}{seconds:6.1f} s, {peak:,.0f} MiB, {scores.strip()}")
