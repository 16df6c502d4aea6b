"""One stream of greedy tokens, against transformers' `generate`."""

import time
from collections.abc import Callable
from statistics import median

import easylaunch

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M", "The history of the city begins", 128


def measure(rounds: int) -> None:
    import torch
    import transformers

    ours = easylaunch.load(MODEL, model={"dtype": "float32"})
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)])
    ids = ids.to("cuda" if torch.cuda.is_available() else "cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(ids.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": TOKENS, "pad_token_id": 0}
    writers: dict[str, Callable[[], list[int]]] = {
        "easylaunch": lambda: ours.generate(PROMPT, max_tokens=TOKENS).ids,
        "transformers": lambda: theirs.generate(ids, **options)[0, ids.shape[1] :].tolist(),
    }
    first, second = (write() for write in writers.values())
    rates: dict[str, list[float]] = {name: [] for name in writers}
    for number in range(rounds):
        for name in list(writers)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            rates[name].append(len(writers[name]()) / (time.perf_counter() - start))
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    print(f"decoding: {len(first)} tokens, {'the same' if first == second else 'OTHERS'} in transformers")
    print(", ".join(f"{name} {median(own):.1f} tokens/s" for name, own in rates.items()))
    print(f"our ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) in {rounds} rounds")
