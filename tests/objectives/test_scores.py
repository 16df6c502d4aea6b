import math
import random
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.objectives.terms import means, terms

MODEL = {"attention": "vanilla", "initializer_range": 0.2, "num_hidden_layers": 1}


def words(count):
    draw = random.Random(0)
    return ["".join(draw.choices("abcdef", k=draw.randint(2, 4))) for _ in range(count)]


def toy_pairs(count=200):
    """The answer in lower case is preferred, whatever it says."""
    rows = [
        {"prompt": a, "chosen": b, "rejected": c.upper()} for a, b, c in np.reshape(words(3 * count), (-1, 3)).tolist()
    ]
    return {"path": tiny.jsonl("pairs.jsonl", rows), "eval_fraction": 0.2}


def toy_texts(count=120):
    forms = {"lower": str.lower, "upper": str.upper, "asked": "{}?".format}
    rows = [{"text": form(word), "label": label} for word in words(count // 3) for label, form in forms.items()]
    return {"path": tiny.jsonl("texts.jsonl", rows), "eval_fraction": 0.2}


def answered(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def test_a_classifier_takes_its_labels_from_the_data_and_keeps_them(cli):
    sections = {"model": MODEL, "data": toy_texts() | {"packing": True}, "objective": {"type": "classify"}}
    result = tiny.train(**sections, train={"steps": 30})
    assert tiny.curve()[1] == pytest.approx(math.log(3), abs=1e-6)
    assert result.metrics["eval/accuracy"] >= 0.95 and "eval/perplexity" not in result.metrics
    assert easylaunch.evaluate("run", {"data": {"packing": False}})["loss"] == pytest.approx(
        result.metrics["eval/loss"], abs=1e-5
    )
    scorer = easylaunch.load(easylaunch.export("run", "out"))
    assert [scorer.labels[one] for one in scorer.score_many(["cab", "CAB", "cab?"]).argmax(1)] == [
        "lower",
        "upper",
        "asked",
    ]
    assert "has a score head" in cli("generate", "run", "--prompt", "a")[2]
    tiny.jsonl("other.jsonl", [{"text": "a", "label": "lowre"}])
    assert "Did you mean lower?" in cli("eval", "run", "--data.eval_path", "other.jsonl")[2]


@pytest.mark.slow
def test_a_reward_model_learns_a_preference_and_serves_as_a_reward(devices):
    result = tiny.train("judge", model=MODEL, data=toy_pairs(), objective={"type": "reward"}, train={"steps": 40})
    assert tiny.curve("judge")[1] == pytest.approx(math.log(2), abs=1e-6)
    assert result.metrics["eval/reward_accuracy"] >= 0.95
    both = [{"prompt": word, "completion": word.upper() if n % 2 else word} for n, word in enumerate(words(200))]
    tiny.train("start", model=MODEL, data={"path": tiny.jsonl("both.jsonl", both)}, train={"steps": 60})
    judge, checked = easylaunch.load("judge"), []

    def lower_case(prompts, completions):
        checked.append(judge.score_many(list(map(answered, prompts, completions))).mean())
        return [one.islower() for one in completions]

    devices(2)
    data = {"path": "both.jsonl", "max_completion_length": 5, "seq_len": 32}
    objective = {"rewards": ["judge", lower_case], "reward_weights": [1, 0]}
    tiny.train(model={"pretrained": "start", **MODEL}, data=data, objective=objective, train={"steps": 20})
    rewards = list(tiny.curve(key="train/reward/judge").values())
    np.testing.assert_allclose(rewards, checked, atol=1e-4)
    assert np.mean(rewards[-3:]) > rewards[0] + 1
    easylaunch.resume("judge", train={"steps": 41})
    with pytest.raises(easylaunch.RunError, match="objective.rewards: the content is not"):
        easylaunch.train(
            tiny.config(
                run_dir="run",
                model={"pretrained": "start", **MODEL},
                data=data,
                objective=objective,
                train={"steps": 20},
            )
        )


def their_scores(model, tokenizer, texts):
    rendered = [tokenizer.apply_chat_template(one, tokenize=False) if isinstance(one, list) else one for one in texts]
    inputs = tokenizer(rendered, padding=True, return_tensors="pt", add_special_tokens=isinstance(texts[0], str))
    return model(**inputs).logits


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("llama", "reward"), ("gpt2", "classify"), ("qwen3_5", "classify")])
def test_exports_and_adapters_give_the_same_scores_in_transformers(family, kind):
    import peft
    import transformers

    from reference import fine_tune, save_model

    save_model(family, "base")
    data = (toy_pairs(20) if kind == "reward" else toy_texts(30)) | {"packing": True}
    fine_tune("base", data=data, objective={"type": kind}, lora={"rank": 2})
    texts = [answered("a", "bc"), answered("long", "D")] if kind == "reward" else ["ab", "CDEF"]
    ours = easylaunch.load("run").score_many(texts)
    assert np.ptp(ours, axis=0).min() > 1e-2
    auto = transformers.AutoModelForSequenceClassification
    theirs, about = auto.from_pretrained(easylaunch.export("run", "out"), output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert not any(about.values()) and theirs.config.id2label[0] == {"reward": "reward", "classify": "asked"}[kind]
    np.testing.assert_allclose(their_scores(theirs, tokenizer, texts).detach(), ours, atol=1e-4)
    easylaunch.export("run", "adapter", adapter=True)
    base = auto.from_pretrained("base", num_labels=ours.shape[1])
    base.config.get_text_config().pad_token_id = 256
    adapted = peft.PeftModel.from_pretrained(base, "adapter")
    np.testing.assert_allclose(their_scores(adapted, tokenizer, texts).detach(), ours, atol=1e-4)
    for name in ("out", "adapter"):
        np.testing.assert_allclose(easylaunch.load(name).score_many(texts), ours, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reward", "classify"])
def test_an_imported_model_has_the_loss_and_the_gradients_of_torch(kind):
    import torch
    import transformers

    from easylaunch.data.chat.templates import built_in
    from easylaunch.data.text.tokenizer import Bytes
    from reference import our_model, save_model

    save_model("gemma2", "lm")
    # The pad id is EOS, which ends each answer, so transformers reads the token before it.
    options = {"num_labels": 1 if kind == "reward" else 3, "pad_token_id": 258, "attn_implementation": "eager"}
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("lm", **options)
    theirs.save_pretrained("base")
    tokenizer = Bytes(built_in("raw", Bytes())).for_transformers
    tokenizer.pad_token = "<eos>"
    if kind == "reward":
        rows = [
            {"prompt": "Hi", "chosen": "abc", "rejected": "d"},
            {"prompt": "Longer", "chosen": "e", "rejected": "fg"},
        ]
        chosen, rejected = (
            their_scores(theirs, tokenizer, [answered(row["prompt"], row[key]) for row in rows])
            for key in ("chosen", "rejected")
        )
        expected = (-torch.nn.functional.logsigmoid(chosen - rejected) + 0.1 * (chosen + rejected) ** 2).mean()
    else:
        rows = [{"text": "abc", "label": 2}, {"text": "Longer", "label": 0}]
        expected = torch.nn.functional.cross_entropy(
            their_scores(theirs, tokenizer, ["abc", "Longer"]), torch.tensor([2, 0])
        )
    expected.backward()

    sections = {"model": {"pretrained": "base", "attention": "vanilla"}}
    sections["data"] = {"path": tiny.jsonl("rows.jsonl", rows), "seq_len": 32, "packing": True}
    sections["objective"] = {"type": kind} | ({"center_rewards_coefficient": 0.1} if kind == "reward" else {})
    context = easylaunch.Context(easylaunch.load_config(**sections), tiny.QUIET)
    [batch] = map(context.config.data.create(context).train.take, [[0]])
    (layout, weights), function = our_model(**sections), context.config.objective.create(context)
    loss, gradients = jax.jit(jax.value_and_grad(lambda w: means(terms(function, layout.model(w), batch))["loss"]))(
        weights
    )
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    gradients = layout.unstack(jax.device_get(gradients))
    for name, weight in theirs.named_parameters():
        assert np.abs(gradients[name] - weight.grad.numpy()).max() < 1e-4 * max(weight.grad.abs().max(), 1)


@pytest.mark.slow
def test_the_families_with_a_classifier_are_those_that_transformers_has():
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as theirs

    from easylaunch.hub.classifiers import IN_TRANSFORMERS, with_head
    from easylaunch.models.families import FAMILIES

    assert {name for name, family in FAMILIES.items() if name in theirs and not family.text_families} == IN_TRANSFORMERS
    for name in IN_TRANSFORMERS:
        config = {"model_type": name, "architectures": [FAMILIES[name].architecture]}
        assert with_head(config, easylaunch.Transformer(labels=("a",)))["architectures"] == [theirs[name]]


def test_a_label_is_the_same_from_json_and_from_a_table(cli):
    tiny.jsonl("rows.jsonl", [{"text": text, "label": label} for text, label in zip("abc", (10, 9.0, 10), strict=True)])
    Path("rows.csv").write_text("Text,Label\na,10\nb,9.0\nc, 10\n")
    shown = {
        cli("data", "preview", "--objective.type", "classify", "--data.path", path)[1]
        for path in ("rows.jsonl", "rows.csv")
    }
    assert len(shown) == 1 and "label 0: <bos>⟦b" in shown.pop()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective.type classify --data.streaming", "List them in model.labels"),
        ("--objective.type classify --model.labels lower upper", "the label 'asked'"),
        ("--objective.type classify --data.path ratings.jsonl", "line 1: the label 3.5 is not one class"),
        ("--objective.type classify --data.path pairs.jsonl", "is a preference pair"),
        ("--objective.type classify --data.path typos.jsonl", "'Good.' and 'good' look like one class"),
        ("--objective.type reward", "no chosen and rejected answers"),
        ("--objective.type reward --data.path pairs.jsonl --model.labels a b", "needs one score"),
        ("--model.labels a b", "predicts no tokens"),
    ],
)
def test_mistakes_exit_2_and_leave_no_run(flags, message, cli):
    toy_pairs()
    tiny.jsonl("typos.jsonl", [{"text": "a", "label": label} for label in ("good", "bad", "Good.")])
    tiny.jsonl("ratings.jsonl", [{"text": "a", "label": 3.5}])
    status, _, said = cli(
        "train", "--config", tiny.TINY, "--run-dir", "run", "--data.path", toy_texts()["path"], *flags.split()
    )
    assert status == 2 and re.search(message, said) and not Path("run").exists(), said
