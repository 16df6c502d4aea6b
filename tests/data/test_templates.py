"""Our mask on each stock template of TRL's, against the generation blocks of its training twin."""

import importlib.util
import re
from pathlib import Path

import pytest

from easylaunch import DataError
from easylaunch.data.chat.conversations import Conversation
from easylaunch.data.chat.encoder import ChatEncoder
from easylaunch.data.fields import Findings
from easylaunch.data.text.tokenizer import Bytes

pytestmark = pytest.mark.slow
MARKER = r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?think>"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Port."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide.", "parameters": PORT}}]
CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
FIRST_ROUND = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"},
]
CALLING = [
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "T1", "thinking": "T1"},
    {"role": "tool", "name": "tide", "tool_call_id": "abc123xyz", "content": "RESULT"},
]
LAST = [{"role": "assistant", "content": "A2", "reasoning_content": "T2", "thinking": "T2"}]

# Each has the templates that it concerns, and what turns the twin's trained text into ours.
ON_PURPOSE = [
    # An empty reasoning block is the template's, and is not trained.
    ("deepseekv4|glm|laguna_v4|lfm3|minicpm5|nemotron|qwen3", r"^(<think>)?</think>", ""),
    # The stock template drops a call's reasoning once an answer follows.
    ("gptoss", r"<\|channel\|>analysis<\|message\|>T1<\|end\|><\|start\|>assistant", ""),
    # With no end of turn, EOS follows the last answer.
    ("glm", r"<\|user\|>$", "<eos>"),
    # The stock template ends the last answer with EOS, and the twin does not.
    ("olmo3_instruct", r"<\|im_end\|>$", "<eos>"),
    # What follows the last end of turn is not trained.
    ("phi3|phi4_mini", "<eos>$", ""),
    # A row's reasoning is trained, though the twin's default is not to reason.
    ("qwen3_5_nothink|laguna$|laguna_v2|minicpmv4_7", "(<tool_call>)(.*)(A2)", r"T1</think>\1\2T2</think>\3"),
]


def squeezed(texts):
    """The line end after an end of turn is not trained, on purpose."""
    return re.sub(r"\s", "", "".join(texts))


def ours(template):
    """With a call and its result, unless the template cannot write those."""
    tokenizer = Bytes()
    tokenizer.size = 400
    tokenizer.add_special(sorted(set(re.findall(MARKER, template))))
    in_parts = False
    try:
        encoder = ChatEncoder(tokenizer, template)
    except DataError:
        encoder, in_parts = ChatEncoder(tokenizer, template, "<image>"), True
    for messages, tools in ((FIRST_ROUND + CALLING + LAST, TOOLS), (FIRST_ROUND + LAST, None)):
        turns, findings = [at for at, one in enumerate(messages) if one["role"] == "assistant"], Findings()
        try:
            rendered = encoder.render(Conversation(messages, turns, tools), "row", findings)
        except DataError as error:
            assert tools and re.search("TemplateError.*(alternate|Only user)", str(error))
            continue
        if not any(re.search("a tool (call|message)", refusal) for refusal in findings.refusals):
            break
    if in_parts:
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    [(ids, trained)] = encoder.encode([rendered])
    return squeezed(tokenizer.decode(ids[trained])), messages, tools


def test_the_mask_on_each_stock_template_is_that_of_its_twin():
    from transformers.utils.chat_template_utils import render_jinja_template

    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    twins = {file.stem.removesuffix("_training"): file.read_text() for file in folder.glob("*_training.jinja")}
    twins = {name: twin for name, twin in twins.items() if re.search(r"\{%-?\s*generation", twin)}
    differing, with_calls = {}, 0
    for name, twin in twins.items():
        trained, messages, tools = ours((folder / f"{name}.jinja").read_text())
        [text], [spans] = render_jinja_template(
            [messages], tools, None, twin, return_assistant_tokens_mask=True, bos_token="<bos>", eos_token="<eos>"
        )
        expected = squeezed(text[start:end] for start, end in spans)
        for names, theirs, replacement in ON_PURPOSE:
            expected = re.sub(theirs, replacement, expected) if re.match(names, name) else expected
        if trained != expected:
            differing[name] = trained, expected
        if tools:
            with_calls += 1
    assert differing == {}
    assert len(twins) > 80 and with_calls > 50


def test_the_templates_of_the_families_that_load_train_only_the_assistant():
    """These include the revisions that have no twin."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    families = r"(gemma[34]|qwen2_5_vl|qwen3_(5|6|8|vl)|olmo3|smollm3|mistral_medium)(?!.*training)"
    files = [file for file in folder.glob("*.jinja") if re.match(families, file.stem)]
    for file in files:
        trained = ours(file.read_text())[0]
        assert re.findall(r"[QA]\d|RESULT|Tide\.|user|system", trained) == ["A1", "A2"], file.stem
    assert len(files) > 25
