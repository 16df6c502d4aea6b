import json
import random
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.data.chat.prompts import PromptRow
from easylaunch.data.chat.replies import ReplyGroup, SampledReply, reply_batch
from easylaunch.objectives.rewards import TrainerState
from easylaunch.objectives.terms import means, terms

MODEL = {"attention": "vanilla", "initializer_range": 0.3, "num_hidden_layers": 1}
SEEN = []


def letters(completions, completion_ids, number, **_):
    SEEN.append(list(zip(number, completion_ids, strict=True)))
    return [
        sum(map(str.isalpha, one)) / 4 + len(ids) / 100 for one, ids in zip(completions, completion_ids, strict=True)
    ]


def sections(**changes):
    rows = [{"prompt": "ab"[number % 2] * (1 + number % 5), "number": number} for number in range(14)]
    usual = {
        "model": MODEL,
        "data": {"path": tiny.jsonl("prompts.jsonl", rows), "max_completion_length": 5, "seq_len": 32},
        "objective": {"rewards": [letters], "num_generations": 4, "temperature": 0.7},
        "train": {"steps": 4, "batch_size": 4, "micro_batch_size": 2},
    }
    return {name: usual.get(name, {}) | changes.get(name, {}) for name in usual | changes}


def replies(run_dir, **changes):
    SEEN.clear()
    result = tiny.train(run_dir, **sections(**changes))
    return result, list(SEEN)


def test_a_run_logs_its_rewards_and_resumes_bit_for_bit():
    changes = {"objective": {"beta": 0.1, "num_iterations": 2}, "data": {"eval_fraction": 0.15}, "lora": {"rank": 2}}
    whole, seen = replies("whole", **changes)
    assert all(len({tuple(ids) for _, ids in seen[0][start : start + 4]}) == 4 for start in range(0, 16, 4))
    assert max(tiny.curve("whole", "train/logprob_gap").values()) < 1e-4
    assert tiny.curve("whole", "train/reward") == tiny.curve("whole", "train/reward/letters")
    assert tiny.curve("whole", "train/kl")[4] > 0 and whole.metrics["eval/loss"] == -whole.metrics["eval/reward"]
    log = Path("whole/train.log").read_text()
    assert re.search(r"step 1/4  reward \d", log) and "Replies at step 1 to" in log and "4 prompts × 4 replies" in log
    assert replies("run", hooks={"stop": tiny.signal_at(2)}, **changes)[0].step == 2
    resumed, later = replies("run", **changes)
    tiny.assert_same_bits(resumed.state.weights, whole.state.weights)
    assert later == seen[2:]
    assert easylaunch.evaluate("run")["reward"] == whole.metrics["eval/reward"]


@pytest.mark.slow
def test_other_reward_weights_begin_a_new_evaluation_set_and_eval_knows_the_runs_length(capsys):
    Path("judge.py").write_text(
        "def length(completions, trainer_state): return [trainer_state.max_steps] * len(completions)"
    )
    changes = {
        "objective": {"rewards": ["judge.py:length"]},
        "data": {"eval_fraction": 0.15},
        "checkpoint": {"every": 2},
    }
    replies("run", **changes)
    assert easylaunch.evaluate("run@2")["reward"] == 4
    easylaunch.resume("run", train={"steps": 5}, objective={"epsilon": 0.1})
    assert len(tiny.record()["evaluations"]) == 1 and "objective.epsilon has no effect" in capsys.readouterr().err
    easylaunch.resume("run", train={"steps": 6}, objective={"reward_weights": [0.1]})
    assert len(tiny.record()["evaluations"]) == 2


@pytest.mark.slow
def test_a_step_of_several_updates_that_are_not_finite_is_skipped_once():
    def spoil(run):
        if run.step == 1:
            run.batch["advantages"][:] = np.nan

    result, _ = replies("run", objective={"num_iterations": 3}, hooks={"spoil": tiny.hook(on_step_start=spoil)})
    assert (result.status, result.metrics["train/skipped"]) == ("finished", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"objective": {"concurrent_replies": 6}, "train": {"micro_batch_size": 16}},
        {"mesh": {"data": 2, "fsdp": 2}, "train": {"micro_batch_size": 1}},
        {"mesh": {"fsdp": 2, "tensor": 2}, "objective": {"concurrent_replies": 4}},
        {"mesh": {"fsdp": 2, "sequence": 2}, "train": {"memory_limit": "1GB", "micro_batch_size": "auto"}},
    ],
    ids=str,
)
def test_the_replies_and_the_curve_do_not_depend_on_how_they_are_computed(changes, devices):
    common = {"optimizer": {"lr": 1e-3}}
    common["objective"] = {"beta": 0.1, "rewards": [letters, "length=2"]}
    _, expected = replies("one", **common)
    devices(4 if "mesh" in changes else 1)
    _, found = replies("run", **{name: common.get(name, {}) | changes.get(name, {}) for name in common | changes})
    assert found == expected
    for key in ("loss", "grad_norm", "entropy", "kl"):
        assert tiny.curve("run", f"train/{key}") == pytest.approx(tiny.curve("one", f"train/{key}"), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "sliding_attention"], "sliding_window": 3},
        {"num_experts": 4, "final_logit_softcapping": 2.0, "vocab_size": 272},
    ],
    ids=str,
)
def test_the_sampler_and_the_trainer_agree_after_a_prompt_of_several_chunks(model, devices):
    devices(2)
    rows = [{"prompt": ("abc " * 99)[: 1 + 70 * number], "number": 0} for number in range(4)]
    data = {"path": tiny.jsonl("long.jsonl", rows), "seq_len": 256}
    replies("run", model=model, data=data, train={"steps": 1}, objective={"top_k": 20, "top_p": 0.9})
    assert 0 < tiny.curve(key="train/logprob_gap")[1] < 1e-4


def test_tokens_are_drawn_with_their_probabilities():
    from easylaunch.generation.sampling import draw

    logits = np.full((20_000, 600), -30, np.float32)
    logits[:, [3, 255, 256, 570, 599]] = 2 * np.log([0.1, 0.2, 0.3, 0.4, 1])
    keys = np.random.default_rng(0).integers(2**32, size=(len(logits), 2), dtype=np.uint32)
    sample = jax.jit(draw, static_argnums=range(3, 8))
    tokens, log_probs, _ = sample(logits, keys, np.zeros(len(logits), np.uint32), 599, 2.0, 0, 1.0, 0.0)
    shares = np.bincount(tokens, minlength=600)[[3, 255, 256, 570, 599]] / len(logits)
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.3, 0.4, 0], atol=0.01)
    np.testing.assert_allclose(np.exp(log_probs[tokens == 570]), 0.2, rtol=1e-3)


def test_each_prompt_is_read_once_for_its_group(monkeypatch):
    from easylaunch.generation.cached import Cached

    read, call = [], Cached.__call__
    monkeypatch.setattr(Cached, "__call__", lambda self, inputs: read.extend(inputs) or call(self, inputs))
    _, [seen] = replies("run", train={"steps": 1})
    prompt_tokens = sum(2 + number % 5 for number, _ in seen[::4])
    assert sum(one.end - one.start for one in read) == prompt_tokens - 4 + sum(len(ids) for _, ids in seen)


def warm_start(seed):
    """A model that answers six digits with any one of them. The task is to answer with the last."""
    draw = random.Random(seed)
    numbers = [f"{number:06}" for number in draw.sample(range(10**6), 6000)]
    guesses = [{"prompt": f"{one}=", "completion": draw.choice(one)} for one in numbers[:5000]]
    model = {"attention": "vanilla", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    data = {"path": tiny.jsonl("guesses.jsonl", guesses), "seq_len": 9}
    train = {"steps": 200, "batch_size": 32}
    tiny.train("start", seed=seed, model=model, data=data, train=train, optimizer={"lr": 5e-3})
    rows = [{"prompt": f"{one}=", "answer": one[-1]} for one in numbers]
    return {"path": tiny.jsonl("train.jsonl", rows[:5600]), "eval_path": tiny.jsonl("held.jsonl", rows[5600:])}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.sampled(3)
def test_a_small_model_learns_a_checkable_task(seed):
    config = {
        "seed": seed,
        "model": {"pretrained": "start", "attention": "vanilla"},
        "data": warm_start(seed) | {"max_completion_length": 3, "seq_len": 64},
        "objective": {"rewards": ["exact_match"], "num_generations_eval": 1},
        "optimizer": {"lr": 3e-3},
        "scheduler": {"type": "wsd"},
        "train": {"steps": 160, "batch_size": 16},
        "log": {"tensorboard": False},
    }
    before = easylaunch.evaluate(config)["reward"]
    after = easylaunch.train(config | {"run_dir": "run"}).metrics["eval/reward"]
    print(f"Held-out reward: {before:.3f} to {after:.3f}")
    assert before < 0.3 and after > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "epsilon_high": 0.28},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.1, "scale_rewards": "batch"},
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_match_trl(settings):
    import datasets
    import torch
    import trl

    from easylaunch.data.text.tokenizer import Bytes
    from reference import our_model, save_model

    theirs, draw = save_model("gemma2", "base").train(), np.random.default_rng(0)
    prompts = [[257, 5, 6], [257, 9], [257, 1, 2, 3]]
    completions = [[*draw.integers(256, size=size).tolist(), 258][:6] for size in (2, 6, 4, 1, 0, 3, 6, 5, 2)]
    rewards = [1.0, 0.0, 0.3, 0.5, 0.5, 0.5, None, 2.0, -1.0]

    def reward(completions, **_):
        return rewards

    arguments = trl.GRPOConfig(
        "trl", num_generations=3, per_device_train_batch_size=9, max_completion_length=6, use_cpu=True, bf16=False,
        gradient_checkpointing=False, report_to=[], **settings,
    )  # fmt: skip
    theirs.config._name_or_path = "base"  # TRL loads its reference from there.
    rows = datasets.Dataset.from_list([{"prompt": "x"}] * 3)
    trainer = trl.GRPOTrainer(theirs, reward, arguments, rows, processing_class=Bytes().for_transformers)
    trainer.current_gradient_accumulation_steps = 1
    trainer._tokenize_prompts = lambda _: ([one for one in prompts for _ in range(3)], None)
    trainer._generate_single_turn = lambda *_: (completions, None, None)
    inputs = trainer._generate_and_score_completions([{"prompt": "x"}] * 9)
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    attended = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    with torch.no_grad():
        now = trainer._get_per_token_logps_and_entropies(theirs, ids, attended, inputs["completion_ids"].shape[1])[0]
    offsets = {name: torch.tensor(draw.normal(0, 0.3, now.shape), dtype=torch.float32) for name in ("old", "ref")}
    inputs |= {f"{name}_per_token_logps": now + offset for name, offset in offsets.items()}
    expected = trainer._compute_loss(theirs, inputs)
    expected.backward()

    model = {"pretrained": "base", "attention": "vanilla"}
    config = easylaunch.load_config(model=model, objective={"rewards": [reward], "num_generations": 3, **settings})
    objective = config.objective.create(easylaunch.Context(config, tiny.QUIET))

    def groups(log_probs):
        sampled = [
            SampledReply(ids, "", ids[-1] != 258, row[: len(ids)].tolist(), 0)
            for ids, row in zip(completions, log_probs, strict=True)
        ]
        asked = [PromptRow(ids, 6, "", [{"content": ""}], None, True, {}) for ids in prompts]
        return [ReplyGroup(prompt, sampled[3 * n : 3 * n + 3]) for n, prompt in enumerate(asked)]

    assessment = objective.assess(groups(now), TrainerState(0, 1))
    np.testing.assert_allclose(assessment.advantages.ravel(), inputs["advantages"], atol=1e-6)
    batch, of_reference = (
        reply_batch(groups(inputs[f"{name}_per_token_logps"]), assessment, 9, 32, 1) for name in offsets
    )
    assert batch["valid"].sum() <= 3
    batch |= {"old_log_probs": batch["sampled_log_probs"], "reference": of_reference["sampled_log_probs"]}
    layout, weights = our_model(model=model)
    found, gradients = jax.jit(jax.value_and_grad(lambda w: means(terms(objective, layout.model(w), batch))["loss"]))(
        weights
    )
    assert float(found) == pytest.approx(expected.item(), abs=1e-4)
    gradients = layout.unstack(jax.device_get(gradients))
    for name, weight in theirs.named_parameters():
        assert np.abs(gradients[name] - weight.grad.numpy()).max() < 1e-4 * max(weight.grad.abs().max(), 1)


def prompts_of(path, **data):
    from easylaunch.data.chat.prompts import prompts_in

    config = tiny.config(
        data={"path": path, "max_completion_length": 4, "seq_len": 64, **data}, objective={"type": "grpo"}
    )
    made = config.data.create(easylaunch.Context(config, tiny.QUIET))
    found = prompts_in(made.train.take(np.arange(1)) | {"valid": np.ones(1, bool)})
    made.close()
    return found[0]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_prompt_keeps_its_columns_and_loses_an_answer_that_ends_it(streaming):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    row = {"messages": turns, "tests": [{"in": 1}], "label": False, "weight": 0.5}
    prompt = prompts_of(tiny.jsonl("rows.jsonl", [row]), streaming=streaming)
    assert bytes(prompt.ids[1:]) == b"User:\nHi\nAssistant:\n" and prompt.columns == row and not prompt.is_text
    prompt = prompts_of(tiny.jsonl("context.jsonl", [row | {"context": "Rain"}]), streaming=streaming)
    assert prompt.messages == [{"role": "user", "content": "Hi\n\nRain"}]
    Path("rows.csv").write_text("Question;Answer\r\nabcdef;42\r\n")
    prompt = prompts_of("rows.csv", streaming=streaming, max_prompt_length=4)
    assert prompt.ids == [257, *b"def"] and prompt.columns["Answer"] == "42" and prompt.is_text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective.type grpo", "objective.rewards is empty"),
        ("--objective.rewards length=2 --objective.reward_weights 1 2", "has 2 for 1 rewards"),
        ("--objective.rewards length=2 --objective.num_generations 1", "at least 2"),
        ("--objective.rewards length=2 --objective.concurrent_replies 4", "must hold the 8 replies"),
        ("--objective.rewards length=2 --data.max_completion_length 64", "leaves a prompt no room"),
        ("--objective.rewards length=2 --train.tokens 1000", "train.tokens cannot count replies"),
        ("--objective.rewards length=2 --data.path text.txt", "plain text, not rows"),
        ("--objective.rewards length=2 --data.path image.jsonl", "replies are generated for text alone"),
        ("--objective.rewards model=./absent", "objective.rewards.*absent"),
        ("--objective.rewards model=base", "has no score head"),
        ("--data.type prompts --objective.type lm", "has no answers to train on"),
    ],
)
def test_mistakes_exit_2_and_leave_no_run(flags, message, cli, made):
    tiny.jsonl("image.jsonl", [{"prompt": "a", "image": "a.png"}])
    usual = ["--data.path", sections()["data"]["path"], "--data.max_completion_length", 4]
    status, _, said = cli("train", "--config", tiny.TINY, "--run-dir", "run", *usual, *flags.split())
    assert status == 2 and re.search(message, said) and not Path("run").exists(), said


def test_prompts_have_no_tokens_to_weigh_a_mix_by():
    data = {"sources": {"a": {"type": "prompts", "path": "a.jsonl"}}, "weight_unit": "tokens"}
    with pytest.raises(easylaunch.ConfigError, match="prompts have none"):
        tiny.config(data=data, objective={"rewards": ["length=2"]})


def test_plan_counts_both_phases(cli):
    flags = (
        "--config llama-3.1-8b --target h100:8 --objective.rewards length=9 --data.seq_len 2048 --train.batch_size 64"
    )
    plan = json.loads(cli("plan", *flags.split(), "--json")[1])
    # Each device has a bfloat16 copy, an eighth of the training state, and the keys and values of its 64 replies.
    parameters, cache = plan["parameters"], 64 * 2048 * 32 * 2 * 8 * 128 * 2
    assert plan["settings"]["mesh"]["fsdp"] * plan["settings"]["mesh"]["tensor"] == 8
    expected = 2 * parameters / plan["settings"]["mesh"]["tensor"] + 12 * parameters / 8 + cache
    assert plan["phases"]["generation"] == pytest.approx(expected, rel=0.03)
    assert plan["peak_bytes"] == max(plan["phases"].values())
