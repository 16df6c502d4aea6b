"""The official client, against a real server process."""

import contextlib
import http.client
import io
import json
import random
import signal
import socket
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import easylaunch
import tiny
from easylaunch.serving.worker import Worker
from pictures import data_url, noise, sections

# The client deprecates /v1/completions.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
KEY, HI = "a key", [{"role": "user", "content": "hi"}]
# It never ends by itself, since it keeps to the token that it began with.
ENDLESS = {"model": "wild", "prompt": "a", "presence_penalty": -2, "frequency_penalty": -2, "max_tokens": 398}


class Server:
    def __init__(self, process):
        self.process, self.url = process, process.url
        self.port = urllib.parse.urlsplit(self.url).port
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0)
        self.chat, self.complete = self.client.chat.completions.create, self.client.completions.create

    def send(self, path, body=None, key=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"})
        return connection

    def raw(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        samples = (one for family in text_string_to_metric_families(self.raw("/metrics")[1]) for one in family.samples)
        return sum(one.value for one in samples if one.name.endswith(name) and labels.items() <= one.labels.items())

    def wait_for(self, running):
        deadline = time.monotonic() + 120
        while (self.metric("_running") + self.metric("_waiting") > 0) != running:
            assert time.monotonic() < deadline


@contextlib.contextmanager
def serving(*words):
    with tiny.serving(*words, key=KEY) as process:
        yield Server(process)


@pytest.fixture(scope="module")
def server(models, llama):
    limits = ["--batch-size", 4, "--max-queue", 28, "--max-body", "50kB"]
    names = ["--name", "my/chat", "--name", "wild", "--name", "llama"]
    with serving(models / "chat", models / "wild", llama, *names, *limits) as started:
        yield started


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["my/chat", "wild", "llama"]
    assert server.client.models.retrieve("my/chat").max_model_len == 64
    assert server.raw("/health", key="")[0] == 200
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("HEAD", "/health")
        assert connection.getresponse().status == 200


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, "Hello 🎉 there, END of it", "stop", 28),
        ({"stop": ["ENX", "END"]}, "Hello 🎉 there, ", "stop", 21),
        ({"stop": "🎉", "n": 2}, "Hello ", "stop", 10),
        ({"max_completion_tokens": 8, "tools": [], "logit_bias": None}, "Hello \ufffd", "length", 8),
        ({"max_tokens": 5.0, "stop": "", "extra_body": {"top_k": -1}}, "Hello", "length", 5),
        ({"max_tokens": 20, "stop": "END"}, "Hello 🎉 there, EN", "length", 20),
    ],
)
def test_a_stream_joins_to_the_plain_reply(server, options, text, reason, tokens):
    count, prompt = options.get("n", 1), "User:\nhi\nAssistant:\n"
    usage = {"prompt_tokens": 21, "completion_tokens": count * tokens, "total_tokens": 21 + count * tokens}
    plain = server.chat(model="my/chat", messages=HI, **options)
    assert [(one.message.content, one.finish_reason) for one in plain.choices] == [(text, reason)] * count
    with_usage = {"stream_options": {"include_usage": True, "include_obfuscation": False}}
    chunks = list(server.chat(model="my/chat", messages=HI, stream=True, **with_usage, **options))
    assert plain.usage.to_dict() == chunks[-1].usage.to_dict() == usage
    for index in range(count):
        own = [one for chunk in chunks for one in chunk.choices if one.index == index]
        assert "".join(one.delta.content or "" for one in own) == text and own[0].delta.role == "assistant"
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + [reason]
    asked = {"model": "my/chat", "prompt": prompt, "max_tokens": options.get("max_completion_tokens", 40)}
    asked |= {key: options[key] for key in options.keys() & {"stop", "max_tokens"}}
    assert [(one.text, one.finish_reason) for one in server.complete(**asked).choices] == [(text, reason)]
    assert "".join(chunk.choices[0].text for chunk in server.complete(**asked, stream=True)) == text


def test_sampling_options_reach_the_model(server, wild):
    shared = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1, "seed": 3}
    ours = {"top_k": 20, "min_p": 0.02, "repetition_penalty": 1.2}
    counters = "prompt_tokens_total", "completion_tokens_total", "first_token_seconds_count"
    before = [server.metric(name) for name in counters]
    reply = server.complete(model="wild", prompt=["a", "bc"], n=2, extra_body=ours, **shared)
    rises = [server.metric(name) - old for name, old in zip(counters, before, strict=True)]
    assert rises == [2 * 5, reply.usage.completion_tokens, 4]
    expected = [wild.generate(prompt, max_tokens=16, **shared, **ours).text for prompt in ("a", "bc")]
    assert [one.text for one in reply.choices[::2]] == expected != [one.text for one in reply.choices[1::2]]
    assert reply.usage.prompt_tokens == 5 and [one.index for one in reply.choices] == [0, 1, 2, 3]
    assert server.complete(model="wild", prompt=[9, 8]).choices[0].text == wild.generate([9, 8], max_tokens=16).text


def test_echo_gives_the_prompts_logprobs(server, llama):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = "🎉 " + "".join(random.Random(0).choices("abc ", k=200))
    ids = torch.tensor([257, *prompt.encode()])
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(llama)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1)
    asked = {"model": "llama", "prompt": prompt, "echo": True, "logprobs": 1}
    alone, longer = (server.complete(**asked, max_tokens=count).choices[0] for count in (0, 3))
    assert alone.text == prompt and alone.logprobs.token_logprobs[0] is alone.logprobs.top_logprobs[0] is None
    assert alone.logprobs.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    likeliest = [max(one.values()) for one in alone.logprobs.top_logprobs[1:]]
    assert likeliest == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    assert alone.logprobs.text_offset[5:] == list(range(1, len(prompt)))
    assert longer.text == prompt + server.complete(model="llama", prompt=prompt, max_tokens=3).choices[0].text
    chunks = [chunk.choices[0] for chunk in server.complete(**asked, max_tokens=3, stream=True)]
    assert "".join(one.text for one in chunks) == longer.text
    assert [token for one in chunks for token in one.logprobs.tokens] == longer.logprobs.tokens
    assert len(longer.logprobs.tokens) == len(ids) + 3 and server.metric("compiles_total") == 0
    with torch.no_grad():
        after_prompt = model(ids[None]).logits[0, -1].log_softmax(-1)
    assert longer.logprobs.token_logprobs[-3] == pytest.approx(after_prompt.max().item(), abs=1e-4)


def test_a_tool_round_trip(cli, monkeypatch):
    tools = [{"type": "function", "function": {"name": "add"}}]
    question, call = [{"role": "user", "content": "2+3"}], {"name": "add", "arguments": {"x": [2, 3]}}
    calling = {"role": "assistant", "content": "<think>Hm</think>", "tool_calls": [call]}
    answering = [{"role": "tool", "content": "5"}, {"role": "assistant", "content": "Five."}]
    rows = [{"messages": [*question, calling | {"weight": 1}], "tools": tools}]
    rows += [{"messages": [*question, calling | {"content": "", "weight": 0}, *answering], "tools": tools}]
    data = {"path": tiny.jsonl("calls.jsonl", rows), "seq_len": 256, "packing": False, "chat_template": "plain"}
    model = {"hidden_size": 48, "attention": "vanilla"}
    tiny.train(data=data, model=model, train={"steps": 250, "batch_size": 2}, log={"every": 250})
    with serving("run", "--batch-size", 1) as started:
        asked = {"model": "run", "tools": tools}

        def streamed(**options):
            with started.client.chat.completions.stream(**options) as stream:
                return stream.get_final_completion()

        for send in (started.chat, streamed):
            [choice] = send(**asked, messages=question).choices
            [made] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm")
            assert made.function.name == "add" and not choice.message.content
            total = sum(json.loads(made.function.arguments)["x"])
            result = {"role": "tool", "tool_call_id": made.id, "content": str(total)}
            [choice] = send(**asked, messages=[*question, choice.message, result]).choices
            assert (choice.message.content, choice.finish_reason) == ("Five.", "stop")
        assert not started.chat(**asked, messages=question, tool_choice="none").choices[0].message.tool_calls
    Path("tools.json").write_text(json.dumps(tools))
    monkeypatch.setattr("sys.stdin", io.StringIO("2+3\n5\n"))
    status, output, errors = cli("generate", "run", "--tools", "tools.json")
    assert (status, output) == (0, json.dumps(call) + "\nFive.\n") and "Hm" in errors


def test_logprobs(server, chat):
    expected, asked = chat.generate(HI, logprobs=2), {"model": "my/chat", "messages": HI, "logprobs": True}
    content = server.chat(**asked, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for one in content for byte in one.bytes).decode() == expected.text
    assert [one.logprob for one in content] == pytest.approx(expected.logprobs[:-1], abs=1e-5)
    second = [top[1][1] for top in expected.top_logprobs[:-1]]
    assert [one.top_logprobs[1].logprob for one in content] == pytest.approx(second, abs=1e-4)
    with server.client.chat.completions.stream(**asked, top_logprobs=2) as stream:
        assert [one.token for one in stream.get_final_completion().choices[0].logprobs.content] == [
            one.token for one in content
        ]
    old = (
        server.complete(model="my/chat", prompt="User:\nhi\nAssistant:\n", logprobs=1, max_tokens=11)
        .choices[0]
        .logprobs
    )
    assert old.tokens[5:] == [" ", r"bytes:\xf0", r"bytes:\x9f", r"bytes:\x8e", r"bytes:\x89", " "]
    assert old.text_offset[-1] == 7 and old.top_logprobs[0] == {"H": old.token_logprobs[0]}


@pytest.mark.parametrize(
    ("options", "status", "param", "code"),
    [
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"tool_choice": "required"}, 400, "tool_choice", "unsupported_parameter"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools", None),
        ({"response_format": {"type": "json_object"}}, 400, "response_format", "unsupported_parameter"),
        ({"logit_bias": {"1": 1}}, 400, "logit_bias", "unsupported_parameter"),
        ({"temperature": -1}, 400, "temperature", None),
        ({"max_tokens": True}, 400, "max_tokens", None),
        ({"max_tokens": 4.5}, 400, "max_tokens", None),
        ({"top_logprobs": 2}, 400, "top_logprobs", None),
        ({"n": 33}, 400, "n", None),
        ({"messages": []}, 400, "messages", None),
        ({"messages": [{"role": "humna", "content": "a"}]}, 400, "messages", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages", None),
        ({"max_completion_tokens": 44, "stream": True}, 400, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 60_000}]}, 413, None, "request_too_large"),
        ({"extra_headers": {"Authorization": "Bearer another"}}, 401, None, "invalid_api_key"),
    ],
)
def test_errors_are_openais(server, options, status, param, code):
    with pytest.raises(openai.APIStatusError) as raised:
        server.chat(**{"model": "my/chat", "messages": HI} | options)
    error = raised.value
    assert (error.status_code, error.param, error.code, error.type) == (status, param, code, "invalid_request_error")


def test_bodies_that_no_client_would_send(server):
    start = '{"model": "wild", "prompt": '
    for body in (
        "",
        "[]",
        "{",
        b"\xff",
        start + '"\\ud800"}',
        start + "[" * 5000,
        start + '"a", "top_p": NaN}',
        start + "[300]}",
        start + '[1, "a"]}',
        start + "[[]]}",
    ):
        status, text = server.raw("/v1/completions", body)
        assert status == 400 and json.loads(text)["error"]["message"], body
    assert server.raw("/v1/completions", iter([b" " * 30_000] * 2))[0] == 413
    assert [
        server.raw(path, key=key)[0] for path, key in [("/v2", KEY), ("/metrics", "é"), ("/v1/completions", KEY)]
    ] == [404, 401, 405]


def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_slots(server):
    for stream in (False, True):
        before = server.metric("replies_total", reason="cancelled")
        with contextlib.closing(server.send("/v1/completions", ENDLESS | {"n": 32, "stream": stream})):
            server.wait_for(running=True)
            with pytest.raises(openai.RateLimitError):
                server.complete(model="wild", prompt="a", n=30)
        server.wait_for(running=False)
        assert server.metric("replies_total", reason="cancelled") > before


def test_a_crowd_gets_the_right_answers_and_leaves_nothing_behind(server, wild):
    draw = random.Random(0)
    asked = [
        {"prompt": "".join(draw.choices("abc🎉", k=draw.randrange(150))), "max_tokens": draw.randint(1, 40)}
        | draw.choice([{}, {"temperature": 1.0, "top_p": 0.8, "seed": number}, {"frequency_penalty": 1.0}])
        for number in range(200)
    ]
    kinds = draw.choices(["plain", "stream", "malformed", "oversized", "long", "dropped"], [4, 4, 1, 1, 1, 2], k=200)

    def ask(request, kind):
        if kind == "dropped":
            with server.complete(**ENDLESS, stream=True) as stream:
                return bool(next(stream).choices)
        if kind == "stream":
            return "".join(chunk.choices[0].text for chunk in server.complete(model="wild", stream=True, **request))
        if kind == "plain":
            return server.complete(model="wild", **request).choices[0].text
        bodies = {"malformed": json.dumps(request)[:-1], "oversized": " " * 60_000, "long": ENDLESS | {"prompt": "abc"}}
        return server.raw("/v1/completions", bodies[kind])[0]

    def patiently(*case):
        with contextlib.suppress(openai.RateLimitError):  # One that has just left may still hold its place.
            if (answer := ask(*case)) != 429:
                return answer
        return patiently(*case)

    fixed = {"dropped": True, "malformed": 400, "oversized": 413, "long": 400}
    expected = [fixed.get(kind) or wild.generate(**request).text for request, kind in zip(asked, kinds, strict=True)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(patiently, asked, kinds)) == expected
    server.wait_for(running=False)
    assert server.metric("compiles_total") == server.metric("responses_total", status="500") == 0


def test_sigterm_finishes_the_requests_in_flight(server):
    """It comes after the others that use this server."""
    stream = server.complete(**ENDLESS, n=8, stream=True)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert [one.finish_reason for chunk in stream for one in chunk.choices if one.finish_reason] == ["length"] * 8
    assert server.process.wait(120) == 0 and "Traceback" not in server.process.stderr.read()


def test_a_failed_step_ends_its_replies_and_the_next_are_right(wild, monkeypatch):
    import queue

    from easylaunch.generation.settings import Sampling
    from easylaunch.serving.metrics import Metrics

    expected, generator, pieces = wild.generate("a", max_tokens=1), wild._generator, queue.Queue()

    requests = [generator.request(generator.encode("a", ""), Sampling(max_tokens=1), "") for _ in range(5)]

    def fail_once(*_):
        patch.undo()
        raise RuntimeError

    with contextlib.closing(Worker({"m": generator}, 4, 1, Metrics(), tiny.QUIET)) as worker:
        with monkeypatch.context() as patch:
            patch.setattr(generator.engine(4).runner, "_head", fail_once)
            worker.submit("m", requests, lambda _, piece: pieces.put(piece))
            *running, waiting = (pieces.get(timeout=120) for _ in requests)
        assert all("The model failed" in str(one) for one in running) and [waiting.token] == expected.ids


def test_an_open_address_is_warned_of_and_a_taken_port_is_explained(cli, models):
    from benchmarks.planning import offline

    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = cli("serve", models / "chat", "--port", taken.getsockname()[1])
    assert status == 2 and "Address already in use" in err
    command = [*offline(), *tiny.COMMAND, "serve", models / "chat", "--host", "0.0.0.0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = process.stderr.readline()
        process.kill()
    assert "Anyone who reaches 0.0.0.0" in line


def test_images_come_as_data_urls_and_nothing_is_fetched_or_read(workplace):
    def asking(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]}]

    own = sections(
        "vision_language", model={"initializer_range": 0.5}, train={"steps": 1}, data={"eval_fraction": None}
    )
    easylaunch.train(own | {"run_dir": "run"})
    with serving("run", "--batch-size", 1, "--context", 40) as server, socket.create_server(("127.0.0.1", 0)) as host:
        options = {"model": "run", "max_tokens": 1, "logprobs": True}
        replies = [server.chat(messages=asking(data_url(noise(seed))), **options) for seed in (0, 0, 1)]
        first, same, other = (reply.choices[0].logprobs.content[0].logprob for reply in replies)
        assert first == same != other and server.metric("compiles_total") == 0
        local = f"http://127.0.0.1:{host.getsockname()[1]}/0.png"
        for url in (
            "0.png",
            str(workplace / "0.png"),
            f"file://{workplace}/0.png",
            local,
            "data:image/png;base64,AAAA",
        ):
            with pytest.raises(openai.BadRequestError, match="must be a data URL|no image of a known format"):
                server.chat(messages=asking(url), **options)
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()
