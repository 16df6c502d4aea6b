"""The settings of evaluation."""

import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from easylaunch.config.fields import Bounds, Convert, Settings, Verbatim
from easylaunch.config.functions import Functions, is_task_file
from easylaunch.config.units import Count, Natural, absolute, shown_path
from easylaunch.data.settings import Location
from easylaunch.errors import ConfigError
from easylaunch.objectives.built_in_rewards import checked_reward, model_named

_TASK_OPTIONS = ("num_fewshot", "limit", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")


def _task(text: str) -> str:
    if is_task_file(text):
        return absolute(text)
    if "," in text:
        raise ValueError("has a comma. Give each task as a value of its own, as in --eval.tasks piqa arc_easy")
    if "/" in text or os.path.isfile(text):
        raise ValueError("is not the name of a task, or a file that ends in .yaml")
    return text


def _metric(text: Any) -> str:
    if model_named(metric := checked_reward(text)):
        raise ValueError(f"holds {text!r}, which is a model and no function. Write file.py:function")
    return metric


@dataclass(frozen=True, kw_only=True)
class Eval(Settings):
    """Evaluation, on the held-out data and on benchmarks. It always runs at the end."""

    every: Count | None = None
    """Steps between evaluations."""
    max_batches: Count | None = None
    """Evaluate only a sample of this many batches, the same each time. By default, all of the data."""
    sets: dict[str, Location | tuple[Location, ...]] = field(default_factory=dict)
    """More evaluation data, by name: wiki=wiki.jsonl. Each is read as data.eval_path is, and gives eval/loss/NAME."""
    tasks: tuple[Annotated[str, Convert("task", _task)], ...] = ()
    """lm-eval's tasks, by name or as YAML files. Each gives eval/TASK/METRIC. It needs the extra `eval`."""
    num_fewshot: Natural | None = None
    """Tasks: solved examples before each question. By default the task's own number."""
    limit: Count | None = None
    """Tasks: use only the first so many questions of each."""
    apply_chat_template: bool = False
    """Tasks: put each prompt through the model's chat template."""
    fewshot_as_multiturn: bool = True
    """Tasks, with the chat template: give the examples as earlier turns, rather than in one message."""
    system_instruction: Verbatim | None = None
    """Tasks: a system prompt."""
    max_length: Annotated[int | None, Bounds(at_least=2)] = None
    """Tasks: the most tokens that the model reads at once. By default the model's context, up to 4,096."""
    metrics: Annotated[tuple[str | Callable[..., Any], ...], Functions("metric", _metric)] = ()
    """Reward functions that score greedy replies to the held-out prompts. Each gives eval/replies/NAME."""
    prompts: Location | tuple[Location, ...] | None = None
    """Metrics: files of prompts, which need no answers. By default the prompts of the evaluation data."""
    max_tokens: Count = 256
    """Metrics: the most tokens in a reply."""
    concurrent_replies: Count = 16
    """Tasks and metrics: the replies that are generated at once. Each needs its own cache."""

    @property
    def has_own_data(self) -> bool:
        """Whether there are scores that need no evaluation data."""
        return bool(self.tasks or self.prompts)

    def task_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _TASK_OPTIONS}

    def problems(self) -> Iterator[str]:
        for name in [name for name in self.sets if not re.fullmatch(r"[\w-]+", name)]:
            yield f"sets has the name {name!r}, which goes into metrics. Use letters, digits, - and _."
        for key in (*_TASK_OPTIONS, "max_length"):
            if not self.tasks and getattr(self, key) != getattr(Eval, key):
                yield f"{key} is for lm-eval's tasks. Set eval.tasks, or remove it."
        for key in ("prompts", "max_tokens"):
            if not self.metrics and getattr(self, key) != getattr(Eval, key):
                yield f"{key} is for eval.metrics. Set that, or remove it."

    def check_tasks(self) -> None:
        """Finds what is missing before anything slow starts."""
        self.check_task_files()
        self.check_lm_eval()

    def check_task_files(self) -> None:
        if missing := [name for name in self.tasks if is_task_file(name) and not os.path.isfile(name)]:
            raise ConfigError(f"eval.tasks: there is no file {shown_path(missing[0])}.")

    def check_lm_eval(self) -> None:
        if self.tasks and not importlib.util.find_spec("lm_eval"):
            raise ConfigError("eval.tasks needs lm-eval, which is an extra. Install it: pip install 'easylaunch[eval]'")
