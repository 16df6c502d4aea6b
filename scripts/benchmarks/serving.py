"""A server process: its start, one client against eight, and its memory under a crowd."""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.decoding import MODEL, PROMPT
from easylaunch.hub.files import ModelFiles

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _post(url: str, body: dict[str, Any] | str) -> Any:
    text = body if isinstance(body, str) else json.dumps({"model": MODEL} | body)
    return _DIRECT.open(f"{url}/completions", text.encode(), timeout=600)


def _metrics(url: str) -> dict[str, float]:
    text = _DIRECT.open(url.removesuffix("v1") + "metrics").read().decode()
    return {one.name: one.value for family in text_string_to_metric_families(text) for one in family.samples}


def _rate(url: str, clients: int) -> float:
    def ask(number: int) -> int:
        body = {"prompt": f"{PROMPT} in {1400 + number}", "max_tokens": 96}
        return int(json.load(_post(url, body))["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, range(clients))) / (time.perf_counter() - start)


def _mixed(url: str, seed: int) -> str:
    draw = random.Random(seed)
    kind = draw.choices(["plain", "stream", "dropped", "malformed", "oversized", "long"], [4, 4, 2, 1, 1, 1])[0]
    body = {"prompt": "word " * draw.randint(1, 30), "max_tokens": draw.randint(1, 16), "top_p": 0.9, "seed": seed}
    bodies: dict[str, Any] = {
        "plain": body,
        "stream": body | {"stream": True},
        "dropped": body | {"stream": True, "max_tokens": 900},
        "malformed": "{",
        "oversized": " " * 70_000,
        "long": body | {"max_tokens": 5000},
    }
    try:
        with _post(url, bodies[kind]) as response:
            response.read(1 if kind == "dropped" else None)
            return f"{kind} {response.status}"
    except urllib.error.HTTPError as error:
        return f"{kind} {error.code}"


def measure(rounds: int) -> None:
    command = [sys.executable, "-m", "easylaunch", "serve", MODEL, "--model.dtype=float32", "--port=0"]
    command += ["--context=1024", "--max-body=64kB"]
    ModelFiles(MODEL, None).weights("model")  # The download is not timed.
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        environment = os.environ | {"EASYLAUNCH_API_KEY": "", "EASYLAUNCH_CACHE": cache}
        launched = time.perf_counter()
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        stack.callback(process.terminate)
        lines = process.stdout or iter("")
        next(line for line in lines if line.startswith("Compiling"))
        loaded = time.perf_counter()
        url = next(line for line in lines if line.startswith("http")).strip()
        print(f"serving: loads in {loaded - launched:.1f} s, and warms up in {time.perf_counter() - loaded:.1f} s")
        threading.Thread(target=sys.stderr.writelines, args=[lines], daemon=True).start()
        rates = [(_rate(url, 1), _rate(url, 8)) for _ in range(rounds)]
        one, eight, ratios = *map(median, zip(*rates, strict=True)), [b / a for a, b in rates]
        print(f"one client {one:.1f} tokens/s, eight {eight:.1f}")
        print(f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) in {rounds} rounds")
        for start in range(0, 600, 200):
            with ThreadPoolExecutor(32) as pool:
                ends = Counter(pool.map(_mixed, [url] * 200, range(start, start + 200)))
            time.sleep(1)
            found = _metrics(url)
            figures = {name: found[f"easylaunch_{name}"] for name in ("running", "compiles_total")}
            memory = found["process_resident_memory_bytes"] / 2**20
            print(f"after {start + 200} mixed requests: {memory:,.0f} MiB, {figures}, {dict(ends)}", flush=True)
