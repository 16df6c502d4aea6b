"""Runs the lm-eval tasks of eval.tasks."""

import contextlib
import hashlib
import io
import itertools
import json
import numbers
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from easylaunch.build.compiling import Compiler
from easylaunch.config.functions import is_task_file
from easylaunch.config.units import shown_path
from easylaunch.context import Context
from easylaunch.data.chat.examples import choose_template
from easylaunch.errors import ConfigError, Error, did_you_mean, first_line, naming
from easylaunch.evaluation.live import LiveModel, Stopped
from easylaunch.generation.prompts import PromptDefaults, PromptEncoder
from easylaunch.generation.settings import sampling_for
from easylaunch.models.layout import Weights
from easylaunch.reporting.log import Log
from easylaunch.schema.evaluation import Eval

_PYTHON_SEED, _NUMPY_SEED, _FEWSHOT_SEED = 0, 1234, 1234
"""The default seeds of lm-eval's command, so that few-shot prompts are the same as there."""


@contextlib.contextmanager
def _inside_lm_eval(subject: str, log: Log) -> Iterator[None]:
    """Seeds the global generators that some tasks shuffle with, hides lm-eval's own bars, and explains its errors."""
    states = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            yield
    except (Error, Stopped, RuntimeError, MemoryError):  # Ours, and XLA's.
        raise
    except Exception as error:
        fault = f"lm-eval failed on {subject}, with {type(error).__name__}: {first_line(error).rstrip('.')}"
        raise ConfigError(f"eval.tasks: {fault}. Check the task and its data; --debug shows where.") from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        log.debug(output.getvalue())


def _load_tasks(settings: Eval, log: Log) -> dict[str, Any]:
    """Reads the tasks and their data, as lm-eval's "tasks" and "groups"."""
    from lm_eval.tasks import TaskManager

    names = [name for name in settings.tasks if not is_task_file(name)]
    files = [name for name in settings.tasks if is_task_file(name)]
    with _inside_lm_eval(", ".join(map(shown_path, settings.tasks)), log):
        # Listing lm-eval's own tasks takes seconds. A group's file names tasks that are its own or in the same folder.
        groups = [file for file in files if _is_group(file)]
        folders = [file.rpartition("/")[0] for file in groups]
        manager = TaskManager(include_path=folders, include_defaults=bool(names or groups))
        if unknown := [name for name in names if name not in manager.all_tasks]:
            guess = did_you_mean(unknown[0], manager.all_tasks)
            raise ConfigError(f"eval.tasks: lm-eval has no task {unknown[0]}.{guess} `lm-eval ls tasks` lists them.")
        loaded: dict[str, Any] = manager.load(list(settings.tasks))
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise ConfigError(f"eval.tasks: {name} executes generated code, which easylaunch never does. Remove it.")
        if getattr(task, "MULTIMODAL", False):
            raise ConfigError(f"eval.tasks: {name} has images or sound, and tasks run on text alone. Remove it.")
        own = task.get_config("num_fewshot")
        if own == 0 and settings.num_fewshot:
            log.warning(f"eval.num_fewshot does not apply to {name}, whose own config allows no examples.")
        elif settings.num_fewshot is not None or own is None:
            task.set_config(key="num_fewshot", value=settings.num_fewshot or 0)
    return loaded


def _is_group(file: str) -> bool:
    from lm_eval.tasks._yaml_loader import load_yaml

    return "group" in load_yaml(file, resolve_func=False, recursive=False)


def _digest(questions: Iterable[Any], limit: int | None) -> str:
    content = json.dumps(list(itertools.islice(questions, limit)), default=lambda value: type(value).__name__)
    return hashlib.sha256(content.encode()).hexdigest()


class TaskScores:
    def __init__(self, context: Context, compiler: Compiler) -> None:
        from easylaunch.evaluation.harness import HarnessModel

        self._settings = settings = context.config.eval
        self._log = context.log
        tokenizer = context.tokenizer
        template = getattr(context.config.data, "chat_template", None)
        if template and not context.config.reads_data(context.training):  # Otherwise reading the data has applied it.
            choose_template(context.config.data, context)
        if settings.apply_chat_template and not tokenizer.chat_template:
            raise ConfigError("eval.apply_chat_template is on, but the model has no chat template. Switch it off.")
        if tokenizer.eos_id is None:
            raise ConfigError("eval.tasks needs a tokenizer with an end-of-text token. Give data.tokenizer one.")
        self._loaded = context.local_main_first(lambda: _load_tasks(settings, context.log))
        ending = PromptEncoder(tokenizer).chat.end_of_turn if settings.apply_chat_template else None
        self._model = LiveModel(context, compiler, ending)
        trained = PromptDefaults.of(context.run_record or context.record)
        template_kwargs = {
            **(trained.template_kwargs or {}),
            **getattr(context.config.data, "chat_template_kwargs", {}),
        }
        self._harness_model = HarnessModel(self._model, template_kwargs)
        tasks = self._loaded["tasks"]
        self._prompt_options = {
            "system_instruction": settings.system_instruction,
            "apply_chat_template": settings.apply_chat_template,
            "fewshot_as_multiturn": settings.apply_chat_template and settings.fewshot_as_multiturn,
        }
        if context.training:
            for name, task in tasks.items():
                self._try_first_question(name, task)
        files = [Path(name).read_bytes() for name in settings.tasks if is_task_file(name)]
        questions = {name: _digest(tasks[name].eval_docs, settings.limit) for name in sorted(tasks)}
        self.identity = files, questions, settings.task_options(), self._model.max_length
        """Scores can be compared only if this is the same."""

    def _try_first_question(self, name: str, task: Any) -> None:
        """Builds one prompt, since a fault in the task would otherwise show only after the training."""
        model = self._harness_model
        with _inside_lm_eval(name, self._log):
            template = model.apply_chat_template if self._settings.apply_chat_template else None
            task.build_all_requests(limit=1, chat_template=template, **self._prompt_options)
        if task.get_config("output_type") == "generate_until":
            request = model.generation_request(name, "", task.get_config("generation_kwargs") or {})
            with naming(f"eval.tasks: {name}"):
                sampling_for({}, request.options)

    def __call__(self, weights: Weights, step: int, should_stop: Callable[[], Any]) -> dict[str, float]:
        from lm_eval.evaluator import evaluate

        settings, tasks = self._settings, self._loaded["tasks"]
        with self._model.using(weights, should_stop), _inside_lm_eval(", ".join(tasks), self._log):
            for task in tasks.values():
                task.set_fewshot_seed(_FEWSHOT_SEED)
            results = evaluate(
                self._harness_model,
                self._loaded,
                limit=settings.limit,
                bootstrap_iters=0,
                log_samples=False,
                **self._prompt_options,
            )
        # A metric's key is METRIC,FILTER. Standard errors and counts are left out.
        return {
            f"{task}/{key.removesuffix(',none')}": float(value)
            for task, metrics in results["results"].items()
            for key, value in metrics.items()
            if "," in key and "_stderr," not in key and isinstance(value, numbers.Real)
        }
