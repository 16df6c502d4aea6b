import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.objectives.terms import means, terms
from easylaunch_kernels.divergence import Criterion, Head, divergence

MODEL = {"attention": "vanilla", "num_hidden_layers": 1}


def test_no_array_holds_all_the_logits():
    student, teacher = (Head(np.ones((96, size), np.float32), np.ones((1000, size), np.float32)) for size in (8, 12))

    def loss(hidden, matrix):
        arguments = teacher, np.zeros(96, int), np.ones(96), Criterion(0.5, 2.0, 0.1)
        return divergence(Head(hidden, matrix), *arguments, chunk_size=16).total

    text = jax.jit(jax.grad(loss, (0, 1))).lower(*student[:2]).as_text()
    sizes = {int(np.prod(list(map(int, shape.split("x"))))) for shape in re.findall(r"tensor<([\dx]+)xf32>", text)}
    assert 16 * 1000 in sizes and max(sizes) < 96 * 1000 / 3


def test_a_model_does_not_diverge_from_itself_and_a_teacher_must_stay_the_same(made):
    sections = {"model": {"pretrained": "base"}, "objective": {"teacher": "first"}, "train": {"steps": 1}}
    metrics = tiny.train(**sections).metrics
    assert metrics["train/loss"] == pytest.approx(0, abs=1e-6) and metrics["train/agreement"] == 1
    easylaunch.resume("run", objective={"teacher": "first@6"}, train={"steps": 2})
    with pytest.raises(easylaunch.RunError, match="objective.teacher: the content is not"):
        easylaunch.resume("run", objective={"teacher": "base"}, train={"steps": 3})


def test_a_teacher_with_another_vocabulary_is_refused(made, cli):
    assert cli("data", "tokenizer", "bpe", "--data.path", "text.txt", "--vocab-size", 264)[0] == 0
    with pytest.raises(easylaunch.ConfigError, match="objective.teacher has another vocabulary: the id of"):
        tiny.train(data={"tokenizer": "bpe"}, objective={"teacher": "base"})
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_distilled_student_beats_the_same_student_alone():
    """The student has only a few hundred bytes of the teacher's text."""
    text = Path("text.txt").read_text()
    Path("little.txt").write_text(text[:200])
    Path("held.txt").write_text(text[2500:])
    Path("text.txt").write_text(text[:2500])
    tiny.train("teacher", model=MODEL | {"hidden_size": 32}, train={"steps": 200, "batch_size": 8})
    student = {"model": MODEL, "data": {"path": "little.txt", "eval_path": "held.txt"}, "train": {"steps": 300}}
    tiny.train("alone", **student, eval={"every": 20})
    distilled = tiny.train("distilled", **student, objective={"teacher": "teacher", "teacher_quantization": "int8"})
    best_alone = min(tiny.curve("alone", "eval/loss").values())
    assert distilled.metrics["eval/nll"] < best_alone


@pytest.mark.slow
@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.sampled(2)
def test_the_curve_is_the_same_on_a_mesh_and_after_a_resume(on_policy, devices):
    tiny.train(
        "teacher", model=MODEL | {"hidden_size": 24, "num_experts": 2, "vocab_size": 272}, data={"tokenizer": "bytes"}
    )
    prompts = {"path": tiny.jsonl("prompts.jsonl", [{"prompt": str(n)} for n in range(20)]), "max_completion_length": 6}
    common = {"model": MODEL | {"vocab_size": 272}, "objective": {"teacher": "teacher"}, "optimizer": {"lr": 3e-3}}
    common["data"] = (prompts if on_policy else {}) | {"eval_fraction": 0.2}
    one = tiny.train("one", train={"batch_size": 8}, **common)
    assert tiny.curve("one")[6] < tiny.curve("one")[1] and ("train/reply_length" in one.metrics) == on_policy
    assert not any("balance" in key for key in one.metrics)
    tiny.train("resumed", train={"batch_size": 8}, hooks={"stop": tiny.signal_at(3)}, **common)
    tiny.assert_same_bits(tiny.train("resumed", train={"batch_size": 8}, **common).state.weights, one.state.weights)
    devices(8)
    tiny.train("split", train={"batch_size": 8, "micro_batch_size": 1}, mesh={"data": 2, "tensor": 2}, **common)
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        assert tiny.curve("split", key) == pytest.approx(tiny.curve("one", key), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "beta"),
    [
        ({"lm_weight": 0.25}, 0),
        ({"divergence": "reverse_kl", "temperature": 2}, 1),
        ({"divergence": "jsd", "beta": 0.3}, 0.3),
    ],
)
def test_the_loss_and_its_gradients_match_trl(settings, beta):
    import torch
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    from easylaunch.build.step import constants_of
    from reference import our_model, save_model

    student, teacher = save_model("gemma2", "student"), save_model("qwen3", "teacher")
    rows = [{"prompt": "Hi", "completion": "abc"}, {"prompt": "A longer one", "completion": "e"}]
    data = {"path": tiny.jsonl("rows.jsonl", rows), "seq_len": 32, "packing": False}
    sections = {"model": {"pretrained": "student", "attention": "vanilla"}, "data": data}
    context = easylaunch.Context(
        easylaunch.load_config(objective={"teacher": "teacher", **settings}, **sections), tiny.QUIET
    )
    batch = context.config.data.create(context).train.take(range(2))
    ids, targets, mask = (torch.tensor(batch[key]).long() for key in ("inputs", "targets", "mask"))
    hidden = [model.model(ids).last_hidden_state for model in (student, teacher)]
    options = {
        "temperature": settings.get("temperature", 1),
        "student_final_logit_softcapping": student.config.final_logit_softcapping,
    }
    heads = student.lm_head.weight, teacher.lm_head.weight.detach()
    expected = _chunked_divergence_loss(hidden[0], hidden[1].detach(), *heads, mask, beta, **options)[0]
    nll = torch.nn.functional.cross_entropy(student(ids).logits[mask > 0], targets[mask > 0])
    expected = torch.lerp(expected, nll, settings.get("lm_weight", 0.0))
    expected.backward()

    (layout, weights), function = our_model(**sections), context.config.objective.create(context)

    def loss(weights, constants):
        return means(terms(function, layout.model(weights), batch | constants))["loss"]

    found, gradients = jax.jit(jax.value_and_grad(loss))(weights, constants_of(function))
    assert float(found) == pytest.approx(expected.item(), abs=1e-4)
    gradients = layout.unstack(jax.device_get(gradients))
    for name, weight in student.named_parameters():
        assert np.abs(gradients[name] - weight.grad.numpy()).max() < 1e-4 * max(weight.grad.abs().max(), 1)


def test_plan_counts_the_teacher(made, cli):
    def weights(*flags):
        return json.loads(cli("plan", "--config", tiny.TINY, "--target", "h100:1", "--json", *flags)[1])["estimate"][
            "weights"
        ]

    assert weights("--objective.teacher", "base") - weights() == 2 * tiny.record("first")["parameters"]
