import asyncio
import math
import tomllib
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.build.tally import Tally
from easylaunch.config.code import users_files
from easylaunch.config.identity import changes
from easylaunch.config.render import to_toml
from easylaunch.data.chat.prompts import PromptRow
from easylaunch.data.chat.replies import ReplyGroup, SampledReply
from easylaunch.distributed.hosts import Hosts
from easylaunch.objectives.built_in_rewards import built_in
from easylaunch.objectives.grpo import advantages_of
from easylaunch.objectives.rewards import Rewards, TrainerState
from easylaunch.runs.stored_code import code_references
from easylaunch.schema.loading import resolve
from easylaunch.schema.trunk import stored_layer


def group(*texts, where="rows.jsonl, line 1", is_text=True, **columns):
    prompt = PromptRow([1], 8, where, [{"role": "user", "content": "Q"}], None, is_text, columns)
    return ReplyGroup(prompt, [SampledReply(list(text.encode()), text, False, [], 0.0) for text in texts])


def rewarded(rewards, *groups, weights=()):
    return Rewards(rewards, weights, {}, Hosts())(groups, TrainerState(3, 10))


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("So 3 + 4 = 7.", "7", 1),
        ("7, or rather 8", 7, 0),
        ("It costs $1,234.50", "Add them up. #### 1234.5", 1),
        ("1,2,3", 3, 1),
        ("10-3", 3, 1),
        ("x = -3", 3, 0),
        ("a loss of −$3", -3, 1),
        (r"\boxed{.5}", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("42.0", ["41", "42"], 1),
        ("no idea", 0, 0),
        ("5", None, math.nan),
    ],
)
def test_the_final_number(reply, answer, expected):
    np.testing.assert_equal(rewarded(["final_number"], group(reply, Answer=answer))[0], [[expected]])


def test_the_other_built_in_rewards_and_their_weighted_shares():
    rewards = ["exact_match=gold", r"pattern=^<a>.*:</a>$", "length=4"]
    totals, sums = rewarded(rewards, group(" yes", "<a>\n:</a>", is_text=False, gold="yes"), weights=(1, 0.5, 2))
    np.testing.assert_allclose(totals, [[1, 0.5 - 2 * 5 / 4]])
    assert sums == {
        "reward": (-1, 2),
        "reward/exact_match": (1, 2),
        "reward/pattern": (0.5, 2),
        "reward/length": (-2.5, 2),
    }


def test_a_function_gets_what_trl_gives_and_none_counts_nowhere():
    seen = {}

    def everything(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("calls", 2)
        return np.array([1, 2, 3, 4.0])

    def some(completions, topic):
        return [10 if one == "maths" else None for one in topic]

    groups = group("a", "b", topic="maths"), group("c", "d", is_text=False, level=2)
    totals, sums = rewarded([everything, some], *groups)
    assert totals.tolist() == [[11, 12], [3, 4]] and sums["logged/calls"] == (2, 1)
    assert seen["prompts"][1:3] == ["Q", [{"role": "user", "content": "Q"}]]
    assert seen["completions"][1:3] == ["b", [{"role": "assistant", "content": "c"}]]
    assert seen["completion_ids"][0] == [97] and seen["level"] == [None, None, 2, 2]
    assert seen["trainer_state"].global_step == 3
    totals, sums = rewarded([some], *groups)
    assert np.isnan(totals[1]).all() and sums["reward"] == (20, 2)


def test_async_functions_run_at_the_same_time():
    has_started = asyncio.Event()

    async def waits(completions):
        await asyncio.wait_for(has_started.wait(), 60)
        return [1]

    async def starts(completions):
        has_started.set()
        return [2]

    assert rewarded([waits, starts, lambda completions: starts(completions)], group("a"))[0] == [[5]]


def divides(completions, **_):
    return [1 / len(one) for one in completions]


async def divides_later(completions):
    return divides(completions)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (divides, r"divides raised ZeroDivisionError.*test_rewards.py.* on b.csv, line 9, for the reply ''"),
        (divides_later, r"divides_later raised ZeroDivisionError.* on b.csv, line 9"),
        (lambda completions: [1, math.inf], "lambda gave inf on b.csv, line 9"),
        (lambda completions: [1, math.nan], "gave nan on b.csv, line 9.*or None"),
        (lambda completions: ["1", 1], "gave '1' on rows.jsonl, line 1"),
        (lambda completions: [1], "gave 1 rewards for 2 replies"),
        (lambda completions: 1.0, "gave 1.0 for 2 replies"),
        (lambda completions, solution: [1, 1], "takes 'solution', but rows.jsonl, line 1 has the columns 'gold'"),
        ("exact_match", "exact_match: the rows have no column 'answer'"),
    ],
)
def test_a_faulty_reward_names_the_function_and_the_row(reward, message):
    with pytest.raises(easylaunch.DataError, match=message):
        rewarded([reward], group("a", gold=1), group("", where="b.csv, line 9", gold=2))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("exact_mach", "Did you mean exact_match"),
        ("pattern=(", "is not a regular expression"),
        ("length", "Write length=TOKENS"),
        ("rewards.py", "Write file.py:function"),
        ("absent.py:reward", "absent.py"),
    ],
)
def test_a_faulty_entry_is_refused_with_the_config(entry, message):
    with pytest.raises(easylaunch.ConfigError, match=message):
        tiny.config(objective={"rewards": [entry]}, data={"max_completion_length": 4})


def test_a_pattern_or_a_url_with_a_colon_is_not_code():
    Path("config.toml").write_text('[objective]\nrewards = ["pattern=x.py:f", "model=gs://b/r", "gs://b/r", "r.py:f"]')
    assert [one.place for one in code_references(stored_layer("config.toml"))] == ["r.py"]


def test_advantages_worked_out_on_paper():
    rewards = np.array([[1, 3, np.nan], [0.1, 0.1, 0.1], [np.nan, np.nan, 5], [np.nan] * 3])
    signs = np.array([[-1, 1, 0], *np.zeros((3, 3))])
    np.testing.assert_array_equal(advantages_of(rewards, "none"), signs)
    np.testing.assert_allclose(advantages_of(rewards, "group"), signs / (math.sqrt(2) + 1e-4))
    np.testing.assert_allclose(advantages_of(rewards, "batch"), signs / (np.nanstd(rewards, ddof=1) + 1e-4))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([{"from": "human", "value": "2+2"}, {"from": "gpt", "value": "4"}], [1, 0]),
        ([{"role": "assistant", "content": [{"type": "text", "text": "4"}]}], [1, 0]),
        ('[{"role": "assistant", "content": "4"}]', [1, 0]),
        ([{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}], [None, None]),
        ('{"from": "Brest"}', [0, 0]),
    ],
)
def test_an_answer_may_be_the_last_message_in_any_format(answer, expected):
    assert built_in("exact_match=messages")(completions=["4", ""], messages=[answer] * 2) == expected


def test_each_row_of_a_mix_has_its_own_answer_column_or_none():
    groups = group("1", answer=1), group("2", solution=2), group("3", topic="x")
    np.testing.assert_equal(rewarded(["final_number"], *groups)[0], [[1], [1], [np.nan]])
    notices = []
    rewards = ["final_number", "exact_match=gold", lambda completions, level: [5 if level == [None] else 0]]
    totals, _ = Rewards(rewards, (), {}, Hosts(), on_missing=notices.append)(groups[2:], TrainerState(0, 1))
    assert totals == [[5]] and [one.split("'")[1] for one in notices] == ["answer", "gold", "level"]


def test_a_metric_that_only_some_steps_log_is_the_mean_of_those():
    tally = Tally.from_metadata({"sums": {"loss": 4.0}, "steps": 2})
    tally.add({"loss": 5.0, "logged/x": 1.0}, {})
    tally.add({"loss": 3.0}, {})
    assert tally.take_means(4) == {"loss": 3.0, "logged/x": 1.0}


def test_functions_of_one_name_in_two_files_are_two_runs_wherever_the_files_lie():
    Path("moved").mkdir()
    folders = []
    for file in ("strict.py", "lenient.py", "moved/strict.py"):
        Path(file).write_text("def reward(completions): ...")
        folders.append(
            tiny.config(objective={"rewards": [f"{file}:reward"]}, data={"max_completion_length": 4}).run_dir
        )
    assert folders[0] == folders[2] != folders[1]


def test_a_recipes_list_with_a_lambda_is_the_same_when_it_is_read_back():
    Path("recipe.py").write_text(
        "def good(completions): ...\nconfig = {'objective': {'rewards': [good, 'length=3', lambda completions: 0]}}"
    )
    resolved = resolve(["recipe.py"])
    Path("saved.toml").write_text(to_toml(resolved))
    assert changes(tomllib.loads(to_toml(resolved)), resolve(["saved.toml"]).config) == []


def test_a_module_beside_the_config_is_among_the_users_files():
    Path("exp").mkdir()
    Path("exp/marks.py").write_text("import functools\nscore = functools.partial(max, 0)")
    Path("exp/grpo.toml").write_text('[objective]\nrewards = ["marks:score"]')
    assert [Path(one.file).name for one in users_files(resolve(["exp/grpo.toml"]))] == ["marks.py"]
