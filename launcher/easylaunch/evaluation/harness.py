"""The model as lm-eval sees it. It encodes, truncates and decodes as lm-eval's transformers back end does."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from easylaunch.errors import ConfigError
from easylaunch.evaluation.live import GenerationRequest, LiveModel
from easylaunch.generation.likelihood import Continuation, Likelihood
from easylaunch.generation.settings import FILTERS

_variables = set(os.environ)
try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
finally:  # Importing lm-eval sets a variable for the hub's client, and our imports change no setting.
    for _name in os.environ.keys() - _variables:
        del os.environ[_name]

_OPTIONS = {"max_gen_toks": "max_tokens", "num_beams": "beams"}
_OPTIONS |= {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "length_penalty")}


class HarnessModel(TemplateLM):
    def __init__(self, model: LiveModel, template_kwargs: Mapping[str, Any]) -> None:
        """Create it before lm-eval's output is captured: the model's own progress goes to the real standard error."""
        super().__init__()
        self._model, self._template_kwargs, self._stderr = model, template_kwargs, sys.stderr
        self.tokenizer = model.tokenizer.for_transformers
        self._prefix_text = self.tokenizer.decode([self.prefix_token_id])

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self._model.tokenizer.digest

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_text)
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._template_kwargs))

    def _likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[Likelihood]:
        """A context that is too long loses its start."""
        most = self._model.max_length
        if (longest := max((len(ids) for _, ids in pairs), default=0)) > most:
            raise ConfigError(f"eval.tasks: an answer has {longest:,} tokens. Raise eval.max_length from {most:,}.")
        continuations = [Continuation([*context, *ids][-most - 1 :], len(ids)) for context, ids in pairs]
        with contextlib.redirect_stderr(self._stderr):
            return self._model.likelihoods(continuations)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return [(one.log_prob, one.is_greedy) for one in self._likelihoods([request[1:] for request in requests])]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self._model.max_length, context_len=1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, likelihood in zip(owners, self._likelihoods(windows), strict=True):
            totals[index] += likelihood.log_prob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        questions = [self.generation_request(request.task_name, *request.args) for request in requests]
        with contextlib.redirect_stderr(self._stderr):
            replies = self._model.replies(questions)
        return [
            postprocess_generated_text(self._model.text_of(reply), question.options["stop"], None)
            for question, reply in zip(questions, replies, strict=True)
        ]

    def generation_request(self, task: str, prompt: str, generation_kwargs: dict[str, Any]) -> GenerationRequest:
        given = normalize_gen_kwargs(generation_kwargs)
        stops, do_sample = given.pop("until"), given.pop("do_sample")
        if unknown := sorted(given.keys() - _OPTIONS.keys()):
            raise ConfigError(f"eval.tasks: {task} generates with {unknown[0]}, which is not implemented. Remove it.")
        options: dict[str, Any] = {"temperature": 1.0 if do_sample else 0.0, "stop": list(filter(None, stops))}
        options |= {_OPTIONS[name]: value for name, value in given.items() if do_sample or name not in FILTERS}
        if (room := self._model.max_length - options["max_tokens"]) < 1:
            fault = f"{task} generates up to {options['max_tokens']:,} tokens, which leaves its prompts no room"
            raise ConfigError(f"eval.tasks: {fault}. Raise eval.max_length from {self._model.max_length:,}.")
        return GenerationRequest(self.tok_encode(prompt)[-room:] or [self.prefix_token_id], options)
