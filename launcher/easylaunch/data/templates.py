"""Which chat template a run uses."""

import os
from typing import Any

from easylaunch.data.tokenizer import Tokenizer, load_tokenizer
from easylaunch.decoding import read_text
from easylaunch.errors import ConfigError

_CALLS = "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
_PARTS = "{% for part in message.content or [] %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
_TURN = "{% if message.content is string %}{{ message.content }}{% else %}" + _PARTS + "{% endif %}" + _CALLS
_END = "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
_BUILT_IN = {
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\n' }}Tools: {{ tools | tojson }}{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
        + _TURN
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "plain": (
        "{% if tools %}Tools: {{ tools | tojson ~ '\\n' }}{% endif %}"
        "{% for message in messages %}{{ message.role | capitalize + ':\\n' }}"
        + _TURN
        + _END
        + "{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    ),
    "raw": "{% for message in messages %}" + _TURN + _END + "{% endfor %}",
}


def built_in(name: str, tokenizer: Tokenizer) -> str:
    return "{{ bos_token }}" * (tokenizer.bos_id is not None) + _BUILT_IN[name]


def named_template(name: str, tokenizer: Tokenizer) -> Any:
    """From any value of data.chat_template. A tokenizer may have several, by name."""
    if name in _BUILT_IN:
        return built_in(name, tokenizer)
    if os.path.isfile(name):
        return read_text(name)
    if "{{" in name or "{%" in name:
        return name
    if os.path.isabs(name) and not os.path.isdir(name):
        raise ConfigError(f"data.chat_template: there is no file {name}. Give a Jinja file, or chatml, plain or raw.")
    if not (borrowed := load_tokenizer(name, key="data.chat_template").chat_template):
        raise ConfigError(
            f"data.chat_template: {name} has no chat template. Give a Jinja file, or chatml, plain or raw."
        )
    return borrowed
