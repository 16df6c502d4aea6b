"""GRPO with LoRA on SmolLM2-135M-Instruct, against TRL with the same settings."""

import json
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from benchmarks.lora import MODEL
from benchmarks.processes import measured
from easylaunch.data.text.tokenizer import load_tokenizer
from easylaunch.hub.files import ModelFiles

PROMPTS, REPLIES, TOKENS, STEPS = 2, 8, 48, 3
REWARD = """
def spread(completion_ids, **kwargs):
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
"""
"""It differs within every group, so that no reply is skipped for having no advantage."""


def _write_prompts(path: Path) -> None:
    words, draw = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    starts = (draw.randrange(len(words) - 20) for _ in range(64))
    texts = ("Explain this: " + " ".join(words[start : start + draw.randint(5, 20)]) for start in starts)
    path.write_text("".join(json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n" for text in texts))


def _run(command: list[str], cache: Path) -> dict[str, float]:
    result = measured(command, cache, until=f'{{"step": {STEPS},')
    lines = [(seconds, json.loads(text)) for seconds, text in result.lines if text.startswith('{"step"')]
    rate = PROMPTS * REPLIES * (STEPS - 1) / (lines[-1][0] - lines[0][0])
    length = sum(line["train/reply_length"] for _, line in lines[1:]) / (STEPS - 1)
    return {"replies/s": rate, "tokens in a reply": length, "peak host MiB": result.peak_mib}


def compare(rounds: int, flags: list[str]) -> None:
    files = ModelFiles(MODEL, None)  # The trainers run offline, from the folder of one commit.
    model = str(files.weights("model")[0].parent)
    load_tokenizer(MODEL, files.revision)
    with tempfile.TemporaryDirectory() as scratch:
        cache, prompts, reward = Path(scratch), Path(scratch, "prompts.jsonl"), Path(scratch, "reward.py")
        _write_prompts(prompts)
        reward.write_text(REWARD)
        ours = [sys.executable, "-m", "easylaunch", "train", f"--model.pretrained={model}", f"--data.path={prompts}"]
        ours += [f"--objective.rewards={reward}:spread", f"--objective.num_generations={REPLIES}", "--lora.rank=16"]
        ours += [f"--train.batch_size={PROMPTS}", f"--data.max_completion_length={TOKENS}", "--log.every=1"]
        ours += ["--log.progress=json", *flags]
        settings = {"num_generations": REPLIES, "max_completion_length": TOKENS}
        settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": PROMPTS * REPLIES // 4}
        peer = [
            sys.executable,
            "-m",
            "benchmarks.peers.trl_grpo",
            model,
            str(prompts),
            str(reward),
            json.dumps(settings),
        ]
        commands = {"easylaunch": ours, "TRL": peer}
        results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
        _run(ours, cache)  # This fills the compile cache.
        for number in range(rounds):
            for name in list(commands)[:: -1 if number % 2 else 1]:
                results[name].append(_run(commands[name], cache))
                print(f"round {number + 1}, {name}: {results[name][-1]}", file=sys.stderr)
    print(f"grpo: {PROMPTS} prompts × {REPLIES} replies of up to {TOKENS} tokens, steps 2 to {STEPS}, {rounds} rounds")
    for name, runs in results.items():
        print(f"{name:<12}" + ", ".join(f"{key} {median(run[key] for run in runs):,.2f}" for key in runs[0]))
    ratios = [a["replies/s"] / b["replies/s"] for a, b in zip(*results.values(), strict=True)]
    print(f"our ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
