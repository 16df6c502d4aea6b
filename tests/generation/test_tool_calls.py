"""Reasoning and tool calls are read back from what each family's chat template writes."""

import importlib.util
import random
import re
from pathlib import Path

import pytest

from easylaunch.data.chat.encoder import ChatEncoder
from easylaunch.data.text.tokenizer import Bytes
from easylaunch.generation.generator import Generator
from easylaunch.generation.prompts import PromptEncoder
from easylaunch.generation.reply_formats import format_of
from easylaunch.generation.reply_parser import ReplyParser, ToolCall
from easylaunch.generation.sampling import Pick
from easylaunch.generation.settings import ChatPrompt, Sampling
from easylaunch.generation.text import Detokenizer, joined

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
F = ToolCall("f", {"a": 1})


def parsed(text, sign, cuts, prompt_end="", has_tools=True, **options):
    parser = ReplyParser(
        format_of(sign),
        prompt_end,
        {"f": {"s": {"type": "string"}, "e": {"enum": ["12"]}}} if has_tools else None,
        **options,
    )
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    parts = [parser.add(piece, is_last=at == len(cuts)) for at, piece in enumerate(pieces)]
    calls = [call for one in parts for call in one.tool_calls]
    return "".join(one.reasoning for one in parts), "".join(one.text for one in parts), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" Plain <b>, 1 < 2 \n", {}, ("", " Plain <b>, 1 < 2 \n", [])),
        ("<think>\nHm,  so.\n</think>\n\nYes.", {}, ("Hm,  so.", "Yes.", [])),
        ("Hm.\n</think>\n\nYes.", {"prompt_end": "assistant\n<think>\n"}, ("Hm.", "Yes.", [])),
        ("Yes.", {"prompt_end": "<think>\n\n</think>\n\n"}, ("", "Yes.", [])),
        ("<think>Never done", {}, ("Never done", "", [])),
        ("The tag <think> is text here.", {}, ("", "The tag <think> is text here.", [])),
        (f"<think>Maybe {CALL}</think>No.", {}, (f"Maybe {CALL}", "No.", [])),
        (f"Wait.\n{CALL}\n{CALL}\n", {}, ("", "Wait.", [F, F])),
        (f"Before {CALL} after", {}, ("", "Before after", [F])),
        (f"{CALL}\n{CALL}", {"one_call": True}, ("", "", [F])),
        (CALL, {"has_tools": False}, ("", CALL, [])),
        (CALL.removesuffix("</tool_call>"), {}, ("", "", [F])),
        ("So " + CALL[:30], {}, ("", "So " + CALL[:30], [])),
        (f"<tool_call>[1]</tool_call>{CALL}", {}, ("", "<tool_call>[1]</tool_call>", [F])),
        (
            '<tool_call>{"name": "f", "arguments": {"a": NaN}}',
            {},
            ("", '<tool_call>{"name": "f", "arguments": {"a": NaN}}', []),
        ),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {}, ("", "", [F])),
        (CALL.replace("1", '"</tool_call>"'), {}, ("", "", [ToolCall("f", {"a": "</tool_call>"})])),
        ('{"name": "f", "parameters": {"a": 1}}', {"sign": "ipython"}, ("", "", [F])),
        (
            "<tool_call><function=f><parameter=e>12</parameter></function>",
            {"sign": "<function="},
            ("", "", [ToolCall("f", {"e": "12"})]),
        ),
        ('{"name": "Ada"}', {"sign": "ipython"}, ("", '{"name": "Ada"}', [])),
        ('As in {"name": "f"}', {"sign": "ipython"}, ("", 'As in {"name": "f"}', [])),
        (
            "<tool_call>f<arg_key>s</arg_key><arg_value>3</arg_value><arg_key>n</arg_key><arg_value>3</arg_value>",
            {"sign": "<arg_key>"},
            ("", "", [ToolCall("f", {"s": "3", "n": 3})]),
        ),
    ],
)
def test_a_reply_splits_the_same_however_it_arrives(text, options, expected):
    options, draw = {"sign": "", **options}, random.Random(0)
    some = [sorted(draw.sample(range(len(text)), 3)) for _ in range(20)]
    for cuts in ([], range(len(text)), *some):
        assert parsed(text, cuts=list(cuts), **options) == expected


MARKER = r"<[|｜][^<>\s'\"{}]+>|<\|\"\|>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|function_calls|arg_\w+)>"
PROPERTIES = {
    "port": {"type": "string", "description": "Port."},
    "code": {"type": "string", "description": "Code."},
    "days": {"type": "integer", "description": "Days."},
    "exact": {"type": "boolean", "description": "Exact."},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "Hours."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "description": "Tide.", "parameters": PARAMETERS}}]
ARGUMENTS = {"port": 'Brést "nord", {a: 1}\n🌊', "code": "007", "days": 3, "exact": True, "hours": [1, 2.5]}
QUESTION = [{"role": "user", "content": "When?"}]
TEMPLATES = (
    "deepseekv3 gemma4 glm4_7 glm4moe gptoss llama3_1 llama3_2 mistral_7b_v0_3 mistral_medium_3_5 mistral_nemo "
    "olmo3_instruct qwen2_5 qwen3 qwen3_5_nothink qwen3_5_think qwen3_6 qwen3_8 qwen3_coder qwen3_vl"
)


def read_back(name, answer):
    """Gives the tokens that the template writes for `answer` to a request, as if the model had generated them."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    tokenizer = Bytes((folder / f"{name}.jinja").read_text())
    tokenizer.size = 400
    tokenizer.add_special(sorted(set(re.findall(MARKER, tokenizer.chat_template))))
    generator = Generator.__new__(Generator)  # It needs no model to make a request.
    vars(generator).update(tokenizer=tokenizer, detokenizer=Detokenizer(tokenizer), generation={}, context=10**5)
    tools = None if name == "deepseekv3" else TOOLS  # Its users list the tools in the system prompt.
    kwargs = {"enable_thinking": True}
    prompt = PromptEncoder(tokenizer)(ChatPrompt(QUESTION, (), tools, kwargs), "The prompt")._replace(tools=TOOLS)
    encoder = ChatEncoder(tokenizer, tokenizer.chat_template).with_kwargs(kwargs, "")
    [(ids, _)] = encoder.encode([encoder.render_whole([*QUESTION, answer], tools, "", prompt=False)])
    written, asked = tokenizer.decode(ids), tokenizer.decode(prompt.ids)
    if not written.startswith(asked):  # The prompt opens the reasoning, which the template leaves out of a past turn.
        assert asked.rstrip().endswith("<think>")
        written = asked + "</think>" + written.removeprefix(asked.rstrip().removesuffix("<think>"))
    request = generator.request(prompt, Sampling(max_tokens=10**4), "The prompt")
    tokens = []
    for token in [*encoder.ids_of(written.removeprefix(asked)), tokenizer.eos_id]:
        if not tokens or not tokens[-1].finish_reason:
            tokens.append(request.add_token(Pick(token, 0.0, [])))
    return joined(tokens, 0, False), "Let me see" in written


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES.split())
def test_what_a_real_template_writes_is_read_back(name):
    thought = {"reasoning_content": "Let me see.", "thinking": "Let me see."}
    count = 1 if name.startswith(("llama", "gptoss")) else 2
    calls = [
        {"id": f"abcdefgh{at}", "type": "function", "function": {"name": "get_tide", "arguments": ARGUMENTS}}
        for at in range(count)
    ]
    reply, has_reasoning = read_back(name, {"role": "assistant", "content": "", "tool_calls": calls, **thought})
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert reply.tool_calls == [ToolCall("get_tide", ARGUMENTS)] * count
    assert reply.reasoning == ("Let me see." if has_reasoning else None)

    reply, has_reasoning = read_back(name, {"role": "assistant", "content": "At 6, or 7.", **thought})
    assert (reply.text.strip(), reply.finish_reason, reply.tool_calls) == ("At 6, or 7.", "stop", None)
    assert reply.reasoning == ("Let me see." if has_reasoning else None)
