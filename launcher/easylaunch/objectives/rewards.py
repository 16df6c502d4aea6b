"""Calls a run's reward functions and reward models on its replies."""

import asyncio
import collections
import functools
import inspect
import math
import os
import re
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from easylaunch.config.functions import NamedFunction
from easylaunch.config.layers import Origin
from easylaunch.data.chat.prompts import PromptRow
from easylaunch.data.chat.replies import ReplyGroup, SampledReply, Sums
from easylaunch.data.fields import shown
from easylaunch.distributed.hosts import Hosts
from easylaunch.errors import DataError, Error
from easylaunch.objectives.built_in_rewards import built_in, missing_columns, model_named

Answered = Sequence[tuple[PromptRow, SampledReply]]
RewardModel = Callable[[Answered], np.ndarray]
"""It runs on the whole mesh, so every process calls it with all the replies."""


class TrainerState(NamedTuple):
    """What a reward function gets as `trainer_state`. The names are transformers'."""

    global_step: int
    max_steps: int


def _name_of(reward: Any) -> str:
    if model := model_named(reward):
        return os.path.basename(model.rstrip("/"))
    if isinstance(reward, str):
        return reward.rpartition(":")[2] if isinstance(reward, NamedFunction) else reward.partition("=")[0]
    return str(getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__))


def reward_names(rewards: Sequence[Any]) -> Iterator[str]:
    """A distinct name for each reward, to go into metrics."""
    seen = collections.Counter[str]()
    for reward in rewards:
        name = re.sub(r"[^\w.-]+", "_", _name_of(reward)).strip("_")
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}_{seen[name]}"


def _arguments(answered: Answered) -> dict[str, list[Any]]:
    """One list for each column, and those of the prompts and the replies. Each has an entry for each reply."""
    names = dict.fromkeys(name for prompt, _ in answered for name in prompt.columns)
    return {name: [prompt.columns.get(name) for prompt, _ in answered] for name in names} | {
        "prompts": [prompt.messages[-1]["content"] if prompt.is_text else prompt.messages for prompt, _ in answered],
        "completions": [reply.text if prompt.is_text else [reply.message] for prompt, reply in answered],
        "completion_ids": [reply.ids for _, reply in answered],
    }


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since an async client is tied to the loop that it was first used in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


class RewardFunction:
    def __init__(self, subject: str, reward: Any, on_missing: Callable[[str], Any] | None = None) -> None:
        """A column that the rows lack is an error, unless there is an `on_missing` to tell. Then it is None."""
        self._subject, self._function, self._on_missing = subject, _function_of(reward), on_missing
        self._built_in = reward if type(reward) is str else None
        self._parameters = inspect.signature(self._function).parameters.values()

    def start(self, answered: Answered, extras: Mapping[str, Any]) -> Callable[[], list[float]]:
        """Calls the function, and returns a function that waits for its rewards. None has become NaN in those."""
        wait = self._call(answered, extras)

        def rewards() -> list[float]:
            try:
                result = wait()
            except Exception as error:
                raise self._explained(error, answered, extras) from error
            return self._checked(result, answered)

        return rewards

    def _call(self, answered: Answered, extras: Mapping[str, Any]) -> Callable[[], Any]:
        offered = {**_arguments(answered), **extras}
        named = [one for one in self._parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        missing = [one.name for one in named if one.name not in offered and one.default is one.empty]
        if self._on_missing:
            for name in missing_columns(self._built_in, offered) if self._built_in else missing:
                self._on_missing(f"{self._subject}: some rows have no column {name!r}, so it is None for them.")
                offered[name] = [None] * len(answered)
        elif missing:
            columns = ", ".join(map(repr, answered[0][0].columns))
            fault = f"{self._subject} takes {missing[0]!r}, but {answered[0][0].where} has the columns {columns}"
            raise DataError(f"{fault}. Rename one of them, or give the parameter a default.")
        if not any(one.kind is one.VAR_KEYWORD for one in self._parameters):
            offered = {one.name: offered[one.name] for one in named if one.name in offered}
        if not _is_async(self._function):
            return functools.partial(self._result, offered)
        return asyncio.run_coroutine_threadsafe(_awaited(self._function(**offered)), _event_loop()).result

    def _result(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**arguments)
        if inspect.isawaitable(result):  # As from a lambda around an async function.
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
        return result

    def _explained(self, error: Exception, answered: Answered, extras: Mapping[str, Any]) -> DataError:
        """Finds the row by trying each reply alone."""
        if isinstance(error, Error):
            return DataError(f"{self._subject}: {error}")
        where = f"on no row alone, in the batch that has {answered[0][0].where}"
        for prompt, reply in answered:
            try:
                self._call([(prompt, reply)], extras)()
            except Exception as alone:
                if type(alone) is type(error):
                    where, error = f"on {prompt.where}, for the reply {shown(reply.text)}", alone
                    break
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{self._subject} raised {type(error).__name__}: {error} ({Origin(frame.filename, frame.lineno)})"
        return DataError(f"{fault} {where}. Mend it, or return None for a reply that it cannot judge.")

    def _checked(self, result: Any, answered: Answered) -> list[float]:
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(answered):
            found = f"{len(result)} rewards" if isinstance(result, list | tuple) else shown(result)
            raise DataError(
                f"{self._subject} gave {found} for {len(answered)} replies. Return one for each, in a list."
            )
        for value, (prompt, reply) in zip(result, answered, strict=True):
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                fault = f"{self._subject} gave {shown(value)} on {prompt.where}, for the reply {shown(reply.text)}"
                raise DataError(f"{fault}. Return a finite number, or None for a reply that it cannot judge.")
        return [math.nan if value is None else float(value) for value in result]


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _function_of(reward: Any) -> Callable[..., Any]:
    if isinstance(reward, NamedFunction):
        return reward.function
    return built_in(reward) if isinstance(reward, str) else reward


class Rewards:
    """Each process calls the functions on its own share of the groups. Async functions run at the same time."""

    def __init__(
        self,
        rewards: Sequence[Any],
        weights: Sequence[float],
        models: Mapping[str, RewardModel],
        hosts: Hosts,
        key: str = "objective.rewards",
        on_missing: Callable[[str], Any] | None = None,
    ) -> None:
        named = dict(zip(reward_names(rewards), rewards, strict=True))
        self._weights = dict(zip(named, weights or [1.0] * len(named), strict=True))
        self._models = {name: models[model] for name, one in named.items() if (model := model_named(one))}
        self._functions = {
            name: RewardFunction(f"{key}: {name}", one, on_missing)
            for name, one in named.items()
            if name not in self._models
        }
        self._hosts = hosts

    def by_name(self, groups: Sequence[ReplyGroup], progress: TrainerState) -> tuple[dict[str, np.ndarray], Sums]:
        """Each function's reward for each reply, with NaN for None; and the metrics that the functions logged."""
        logged: list[tuple[str, float]] = []
        extras = {"trainer_state": progress, "log_metric": lambda name, value: logged.append((str(name), float(value)))}
        share = np.array_split(range(len(groups)), self._hosts.count)[self._hosts.index]
        # Every share has the whole batch's columns, so that the rewards do not depend on the number of processes.
        blank = dict.fromkeys(name for group in groups for name in group.prompt.columns)
        own = [
            (prompt._replace(columns=blank | prompt.columns), reply)
            for prompt, reply in _answered([groups[index] for index in share])
        ]
        started = {name: function.start(own, extras) for name, function in self._functions.items() if own}
        by_name = {name: model(_answered(groups)) for name, model in self._models.items()}
        shares = self._hosts.all_gather_object("rewards", [{name: wait() for name, wait in started.items()}, logged])
        for name in self._functions:
            by_name[name] = np.concatenate([rewards.get(name, []) for rewards, _ in shares])
        sums: Sums = {}
        for name, value in (pair for _, pairs in shares for pair in pairs):
            total, number = sums.get(f"logged/{name}", (0, 0))
            sums[f"logged/{name}"] = total + value, number + 1
        return by_name, sums

    def __call__(self, groups: Sequence[ReplyGroup], progress: TrainerState) -> tuple[np.ndarray, Sums]:
        """The weighted sums of the rewards as [groups, replies], with NaN where all are None; and their metrics."""
        by_name, logged = self.by_name(groups, progress)
        weighted = np.stack([weight * by_name[name] for name, weight in self._weights.items()])
        is_scored = ~np.isnan(weighted).all(0)
        count = int(is_scored.sum())
        sums: Sums = {"reward": (np.nansum(weighted), count)}
        sums |= {f"reward/{name}": (np.nansum(row), count) for name, row in zip(self._weights, weighted, strict=True)}
        return np.where(is_scored, np.nansum(weighted, 0), np.nan).reshape(len(groups), -1), sums | logged


def _answered(groups: Sequence[ReplyGroup]) -> Answered:
    return [(group.prompt, reply) for group in groups for reply in group.replies]
