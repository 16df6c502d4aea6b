"""easylaunch generate"""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from easylaunch.cli.arguments import Layers
from easylaunch.config.fields import Verbatim, fields_of, given
from easylaunch.config.units import Count, PathText
from easylaunch.errors import DataError, UsageError
from easylaunch.generation.settings import ChatPrompt, ImageSampling, Sampling, sampling_for

if TYPE_CHECKING:
    from easylaunch.generation.model import Model
    from easylaunch.generation.model_ref import ModelRef
    from easylaunch.generation.text import Reply, ReplyToken


@dataclass(frozen=True, kw_only=True)
class Generate(ImageSampling, Sampling):
    """Generate text or images. With no prompt, it chats. A model's generation config overrides the defaults shown."""

    layers: Layers
    model: Positional[str]
    """RUN, RUN@STEP, RUN@best, a folder or a hub id."""
    prompt: Verbatim | None = None
    """The reply is streamed to standard output. A model with a chat template takes this as the user's turn."""
    prompts: PathText | None = None
    """A JSON Lines file whose rows have `prompt` or `messages`. Each is printed again, with its `completion`."""
    image: tuple[PathText, ...] = ()
    """An image to put before the prompt; repeat the flag for more. For an image generator, the source image."""
    out: PathText | None = None
    """Images: a .png file, or a folder in which they get the next free numbers. By default ./images."""
    count: Count = 1
    """Images: how many to make for each prompt."""
    system: Verbatim | None = None
    """A system turn to put first."""
    tools: PathText | None = None
    """A JSON file with a list of tools that the model may call. Each call is printed as a line of JSON."""
    raw: bool = False
    """Continue the text as it is, with no chat template."""
    context: Count | None = None
    """The most tokens in a prompt and its reply. By default the model's own, up to 4,096."""
    batch_size: Count = 8
    """The number of prompts from --prompts in each batch."""
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        from easylaunch.generation.model_ref import find, makes_images

        options = {key: getattr(self, key) for key in given(self) if key in fields_of(Sampling)}
        sampling_for({}, options)
        if self.prompt is not None and self.prompts:
            raise UsageError("--prompt and --prompts are both given. Leave out one.")
        if self.logprobs is not None and not self.prompts:
            raise UsageError("--logprobs are printed as JSON, with the rows of a file. Add --prompts FILE.")
        if self.image and self.prompts:
            raise UsageError("--image goes with --prompt. In the file of --prompts, give each row its `image`.")
        model_ref = find(self.model, self.context, self.layers.files, self.layers.flags, trust_code=self.trust_code)
        for_images = {*fields_of(ImageSampling), "out", "count"}
        for_text = {*fields_of(Sampling), "system", "tools", "raw"}
        is_image_model = makes_images(model_ref)
        inapplicable = for_text - for_images if is_image_model else for_images - for_text
        if unused_flags := sorted({*given(self)} & inapplicable):
            flag = unused_flags[0].replace("_", "-")
            makes = "images" if is_image_model else "text"
            raise UsageError(f"--{flag} has no effect on a model that makes {makes}. Leave it out.")
        if is_image_model:
            from easylaunch.cli.generate_images import sample_images

            sample_images(self, model_ref)
        else:
            self._generate_text(model_ref, options)

    def _generate_text(self, model_ref: "ModelRef", options: dict[str, Any]) -> None:
        rows = _rows(self.prompts) if self.prompts else {}
        tools = _tools(self.tools) if self.tools else None
        from easylaunch.build.compiling import persistent_cache
        from easylaunch.data.fields import unused_notice
        from easylaunch.distributed.backend import start_backend
        from easylaunch.generation.loading import chats, load_generator
        from easylaunch.generation.model import Model
        from easylaunch.generation.prompt_rows import prompts_of
        from easylaunch.reporting.log import Log

        start_backend()
        with Log(debug=model_ref.resolved.config.debug) as log, persistent_cache():
            generator = load_generator(model_ref, log)
            model = Model(generator, self.batch_size, os.path.dirname(self.prompts or ""))
            turns: list[dict[str, Any]] | None = None
            if chats(model_ref, generator) and not self.raw:
                turns = [] if self.system is None else [{"role": "system", "content": self.system}]
            elif for_chats := [flag for flag in ("image", "system", "tools") if flag in given(self)]:
                raise UsageError(
                    f"--{for_chats[0]} needs a chat template. Set --data.chat_template, and leave out --raw."
                )
            if self.prompts:
                prompts, unused = prompts_of(rows, turns)
                prompts = {where: one._replace(tools=one.tools or tools) for where, one in prompts.items()}
                if unused:
                    log.info(unused_notice("--prompts", unused) + " They are only printed again.")
                for row, reply in zip(rows.values(), model.generate_many(prompts, **options), strict=True):
                    fields = {key: value for key, value in dataclasses.asdict(reply).items() if value is not None}
                    print(_json(row | {"completion": fields.pop("text"), **fields}), flush=True)
            elif self.prompt is not None:
                _stream(model, ChatPrompt(_with_history(self.prompt, turns), self.image, tools), options)
            else:
                _chat(model, turns, list(self.image), tools, options)


def _rows(path: str) -> dict[str, dict[str, Any]]:
    from easylaunch.config.units import shown_path
    from easylaunch.data.files.readers import rows

    found = {}
    for where, row in rows(path, shown_path(path), "jsonl", ()):
        found[where] = row = {"prompt": row} if isinstance(row, str) else row
        if not isinstance(row, dict) or (row.get("prompt") is None) == (row.get("messages") is None):
            raise DataError(f'{where}: a row needs either "prompt" or "messages". Mend or remove it.')
    if not found:
        raise DataError(f'{shown_path(path)} has no rows. Write one on each line, as in {{"prompt": "Hello"}}.')
    return found


def _tools(path: str) -> list[Any]:
    from easylaunch.config.units import shown_path
    from easylaunch.data.files.readers import rows

    tools = [row for _, row in rows(path, shown_path(path), "json", ())]
    if not tools or not all(isinstance(tool, dict) and tool.keys() & {"name", "function"} for tool in tools):
        raise DataError(f'{shown_path(path)} is no list of tools. Write [{{"name": "add", "parameters": ...}}].')
    return tools


def _json(row: dict[str, Any]) -> str:
    """Serializes a row as JSON. A lone surrogate in a passed-through field stays escaped, as UTF-8 cannot hold it."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _with_history(prompt: Any, turns: list[dict[str, Any]] | None) -> Any:
    """Appends `prompt` to the conversation `turns`. If `turns` is None, `prompt` is plain text to continue."""
    if turns is None:
        return prompt
    return [*turns, {"role": "user", "content": prompt}] if isinstance(prompt, str) else [*turns, *prompt]


def _stream(model: "Model", prompt: Any, options: dict[str, Any]) -> "Reply":
    """Prints the answer and the tool calls to standard output, and the reasoning to standard error."""
    from easylaunch.generation.text import joined

    tokens: list[ReplyToken] = []
    for token in model.stream_tokens(prompt, **options):
        print(token.reasoning, end="", file=sys.stderr, flush=True)
        is_first_text = token.text and not any(one.text for one in tokens)
        if is_first_text and any(one.reasoning for one in [*tokens, token]):
            print(file=sys.stderr, flush=True)
        print(token.text, end="", flush=True)
        tokens.append(token)
    reply = joined(tokens, 0, with_logprobs=False)
    if reply.reasoning and not reply.text:
        print(file=sys.stderr)
    if reply.text or not reply.tool_calls:
        print(flush=True)
    for call in reply.tool_calls or ():
        print(_json({"name": call.name, "arguments": call.arguments}), flush=True)
    return reply


def _input_lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        print("/reset forgets the conversation. Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        print("> " if is_terminal else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _chat(
    model: "Model",
    opening: list[dict[str, Any]] | None,
    images: list[str],
    tools: list[Any] | None,
    options: dict[str, Any],
) -> None:
    """After a reply with tool calls, each of the next lines is the result of one call."""
    turns = opening
    unanswered: list[str] = []
    for line in _input_lines():
        if line.strip() == "/reset":
            turns, unanswered = opening, []
            continue
        if turns and len(unanswered) > 1:
            turns = [*turns, {"role": "tool", "tool_call_id": unanswered.pop(0), "content": line}]
            continue
        try:
            parts = [{"type": "image", "path": one} for one in images] if turns is opening else []
            user_turn = [{"role": "user", "content": [*parts, {"type": "text", "text": line}]}] if parts else line
            result = [{"role": "tool", "tool_call_id": call_id, "content": line} for call_id in unanswered]
            prompt = _with_history(result or user_turn, turns)
            reply = _stream(model, ChatPrompt(prompt, tools=tools), options)
            turns = None if turns is None else [*prompt, reply.message]
            unanswered = [call.id for call in reply.tool_calls or ()]
        except (UsageError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nerror: {error} /reset starts again." if str(error) else "", file=sys.stderr)
