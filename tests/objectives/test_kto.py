from pathlib import Path

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.build.step import shared_inputs
from easylaunch.objectives.terms import means, terms

MODEL = {"attention": "vanilla", "initializer_range": 0.2, "num_hidden_layers": 1}


def toy_rows(count=64):
    """Answers in lower case are good."""
    words = [f"{number * 7919 % 4096:x}z" for number in range(count)]
    rows = [
        {"prompt": str(n), "completion": word if n % 2 else word.upper(), "label": bool(n % 2)}
        for n, word in enumerate(words)
    ]
    return {"path": tiny.jsonl("rows.jsonl", rows), "eval_fraction": 0.25}


def test_a_label_picks_kto_which_starts_at_one_half_and_learns():
    result = tiny.train(model=MODEL | {"dropout": 0.3}, data=toy_rows(), train={"steps": 30})
    assert tiny.curve()[1] == pytest.approx(0.5, abs=1e-6)
    assert result.metrics["eval/loss"] < 0.45 and result.metrics["eval/reward_margin"] > 0.5
    assert isinstance(tiny.config(data=toy_rows(), objective={"type": "lm"}).data, easylaunch.Chat)


@pytest.mark.slow
def test_the_kl_does_not_depend_on_micro_batches_or_the_mesh(devices):
    # With good answers of one kind, every mismatched answer becomes likelier too, so the estimate is above zero.
    common = {"model": MODEL, "data": toy_rows() | {"packing": True}, "objective": {"undesirable_weight": 0.01}}
    tiny.train("one", train={"batch_size": 8}, **common)
    assert tiny.curve("one", "train/kl")[6] > 0.1
    devices(4)
    common["objective"]["reference"] = "live"
    tiny.train("split", train={"batch_size": 8, "micro_batch_size": 1}, mesh={"data": 2}, **common)
    for key in ("train/kl", "train/loss", "eval/kl", "eval/loss"):
        assert tiny.curve("split", key) == pytest.approx(tiny.curve("one", key), abs=1e-4)


@pytest.mark.slow
def test_the_loss_and_its_gradients_match_the_formula_in_torch():
    import torch

    from reference import our_model, save_model

    theirs = save_model("gemma2", "base")
    examples = [("Hi", "abc", True), ("A longer one", "e", False), ("?", "klmno", True)]
    path = tiny.jsonl("p.jsonl", [dict(zip(("prompt", "completion", "label"), one, strict=True)) for one in examples])
    sections = {"model": {"pretrained": "base", "attention": "vanilla"}, "data": {"path": path, "seq_len": 32}}
    objective = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.5}
    context = easylaunch.Context(easylaunch.load_config(objective=objective, **sections), tiny.QUIET)
    batch = context.config.data.create(context).train.take(range(3))
    others = [
        bytes(row[mask][:-1].tolist()).decode() for row, mask in zip(batch["kl_targets"], batch["kl_mask"], strict=True)
    ]
    assert sorted(others) == ["abc", "e", "klmno"] and all(
        other != one[1] for other, one in zip(others, examples, strict=True)
    )
    reference, kl_reference = -np.array([[27.0, 15, 44], [40, 42, 39]], np.float32)

    def log_prob(prompt, answer):
        ids = torch.tensor([257, *(prompt + answer).encode(), 258])
        return theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) :].sum()

    ratios = torch.stack([log_prob(*one[:2]) for one in examples]) - torch.tensor(reference)
    mismatched = torch.stack([log_prob(one[0], other) for one, other in zip(examples, others, strict=True)])
    kl = (mismatched - torch.tensor(kl_reference)).mean().detach().clamp(min=0)
    good, bad = 1 - torch.sigmoid(0.3 * (ratios[::2] - kl)), 1 - torch.sigmoid(0.3 * (kl - ratios[1]))
    expected = (1.5 * good.sum() + 0.5 * bad) / 3
    expected.backward()
    assert kl > 0

    (layout, weights), function = our_model(**sections), context.config.objective.create(context)
    batch |= {"reference": reference[:, None], "kl_reference": kl_reference[:, None]}
    batch |= jax.jit(lambda w: shared_inputs(function, layout, w, {}, batch, 1))(weights)
    loss, gradients = jax.jit(jax.value_and_grad(lambda w: means(terms(function, layout.model(w), batch))["loss"]))(
        weights
    )
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    gradients = layout.unstack(jax.device_get(gradients))
    for name, weight in theirs.named_parameters():
        assert np.abs(gradients[name] - weight.grad.numpy()).max() < 1e-4 * max(weight.grad.abs().max(), 1)


def test_the_label_is_about_the_last_answer_and_an_imbalance_is_named(cli):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    tiny.jsonl("rows.jsonl", [{"messages": turns, "kto_tag": number > 0} for number in range(4)])
    _, shown, said = cli("data", "preview", "--data.path", "rows.jsonl")
    assert "⟦d" in shown and "⟦b" not in shown and "set objective.undesirable_weight to 3" in said
    Path("rows.csv").write_text("prompt,completion,label\na,b,TRUE\nc,d,maybe\n")
    assert "line 3: the label 'maybe' is neither true nor false" in cli("data", "prepare", "--data.path", "rows.csv")[2]


def test_a_column_that_repeats_the_last_answer_trains_no_earlier_one_and_a_named_label_is_the_only_one():
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate("qXrY")]
    row = {"messages": turns, "response": "Y", "good": True, "label": False}
    data = {"type": "unpaired", "path": tiny.jsonl("rows.jsonl", [row]), "columns": {"label": "good"}}
    assert [text.strip() for text in tiny.documents(**data)] == ["Y"]
