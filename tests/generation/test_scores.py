"""Likelihoods, lm-eval's tasks, and a user's metrics on generated replies."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch import ConfigError, RunError, UsageError
from easylaunch.runs.ranking import usual_mode
from local_tasks import by_lm_eval, metrics, of_each_kind, write_task

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def rambling(llama, tmp_path_factory):
    """A model's folder, and tasks that it gets partly right."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)

    def continue_text(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids[:, -58:]
        return tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]).split("e")[0] or "?"

    return llama, of_each_kind(tmp_path_factory.mktemp("tasks"), continue_text)


def theirs(folder, files, **options):
    from lm_eval.models.huggingface import HFLM

    model = HFLM(str(folder), device="cpu", dtype="float32", max_length=64, attn_implementation="eager")
    return by_lm_eval(model, files, **options)


@slow
@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({}, {}),
        (
            {"num_fewshot": 2, "limit": 5, "apply_chat_template": True, "system_instruction": "Hm."},
            {"fsdp": 2, "tensor": 2},
        ),
    ],
)
def test_tasks_score_as_with_lm_evals_own_back_end(rambling, devices, options, mesh):
    folder, files = rambling
    devices(4 if mesh else 1)
    expected = theirs(folder, files, **options)
    state = random.getstate()
    ours = easylaunch.evaluate(folder, {"eval": {"tasks": files, "max_length": 64, **options}, "mesh": mesh})
    assert ours == pytest.approx(expected, rel=1e-4)
    assert random.getstate() == state
    assert options or (0 < ours["reply/exact_match"] < 1 and 0 < ours["last/acc"] < 1)


@slow
def test_lm_evals_client_gets_the_same_scores_from_the_server(rambling):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    folder, files = rambling
    with tiny.serving(folder, "--name", "m", "--context", 66, key="") as server:
        # This client also counts the last target and a generated token, and adds BOS only if told to.
        options = {"model": "m", "tokenizer": str(folder), "max_length": 66, "add_bos_token": True, "batch_size": 4}
        ours = by_lm_eval(LocalCompletionsAPI(base_url=f"{server.url}/completions", max_retries=1, **options), files)
    assert ours == pytest.approx(theirs(folder, files), rel=1e-4)


@slow
def test_a_task_drives_keep_best_and_early_stopping(cli):
    task = write_task(
        ".",
        "prose",
        [{"text": "the " * 30}],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="{{text}}",
        metric_list=metrics("bits_per_byte"),
    )
    Path("text.txt").write_text("the quick brown fox " * 200)
    watched = "eval/prose/bits_per_byte"
    stop = {"type": "early_stopping", "metric": watched, "patience": 1}
    sections = {"data": {"path": "text.txt", "eval_fraction": None}, "hooks": {"stop": stop}, "train": {"steps": 200}}
    tiny.train(**sections, eval={"every": 5, "tasks": [task]}, checkpoint={"keep_best": 1, "best_metric": watched})
    curve = tiny.curve(key=watched)
    best = min(curve, key=curve.get)
    assert max(curve) == best + 5 < 200 and best in tiny.checkpoints()
    assert easylaunch.evaluate("run@best") == {"prose/bits_per_byte": pytest.approx(curve[best], rel=1e-5)}


@slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"doc_to_text": "{{missing}}"}, "lm-eval failed on .*odd.*missing"),
        ({"unsafe_code": True}, "odd executes generated code"),
        ({"generation_kwargs": {"until": ["."], "typical_p": 0.5}}, "generates with typical_p"),
        ({"generation_kwargs": {"until": ["."], "max_gen_toks": 400}}, "400 tokens.*Raise eval.max_length"),
        ({"generation_kwargs": {"until": ["."], "max_gen_toks": 4, "do_sample": True, "num_beams": 2}}, "odd: .*beam"),
    ],
)
def test_a_faulty_task_is_explained_before_training(settings, message):
    settings = {"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "q", **settings}
    with pytest.raises(UsageError, match=message):
        tiny.train(eval={"tasks": [write_task(".", "odd", [{"q": "a"}], **settings)], "max_length": 300})
    assert not Path("run").exists()


@slow
def test_a_run_with_default_lengths_answers_a_task_in_its_own_template():
    """The template ends a turn with text, which is no part of the answer."""
    template = "{% for one in messages %}{{ one.content }}#.{% endfor %}"
    data = {"path": tiny.jsonl("chats.jsonl", [{"prompt": "hi", "completion": "yes"}]), "chat_template": template}
    model = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "attention": "vanilla"}
    train = {"steps": 60, "batch_size": 1}
    easylaunch.train({"run_dir": "run", "data": data, "model": model, "train": train, "optimizer": {"lr": 1e-2}})
    asking = {"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"}
    task = write_task(".", "ask", [{"q": "hi", "a": "yes"}], **asking, generation_kwargs={"max_gen_toks": 9})
    settings = {"eval": {"tasks": [task], "apply_chat_template": True}}
    assert easylaunch.evaluate("run", settings) == {"ask/exact_match": 1}
    assert easylaunch.evaluate("run", settings | {"data": {"chat_template": "chatml"}}) == {"ask/exact_match": 0}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"eval": {"tasks": ["missing.yaml"]}}, "there is no file missing.yaml"),
        ({"eval": {"tasks": ["piqa,arc_easy"]}}, "has a comma"),
        ({"eval": {"num_fewshot": 5}}, "num_fewshot is for lm-eval's tasks"),
        ({"eval": {"metrics": ["exact_match"]}}, "eval.metrics needs prompts"),
        ({"eval": {"metrics": ["org/model"]}}, "a model and no function"),
    ],
)
def test_mistakes_show_before_anything_is_built(sections, message):
    with pytest.raises(ConfigError, match=message):
        tiny.train(**sections)
    assert not Path("run").exists()


def test_a_stored_task_file_is_code(stopped):
    """A task's YAML can name Python functions, so one from somebody else's run is not read without consent."""
    config = Path("run/config.toml")
    config.write_text(
        config.read_text().replace("tasks = []", f"tasks = [{json.dumps(str(Path('t.yaml').absolute()))}]")
    )
    with pytest.raises(RunError, match=r"code that you have not run before: .*t\.yaml"):
        easylaunch.evaluate("run")
    assert easylaunch.export("run", "exported")


def test_metrics_score_the_replies_to_the_held_out_prompts(models, answers):
    rows = [{"prompt": [{"role": "user", "content": one}], "completion": answer} for one, answer in answers.items()]
    rows[0]["completion"] = "Something else"
    Path("judge.py").write_text(
        "def letters(completions, completion):\n"
        "    return [len(one[0]['content']) if 'else' in gold else None for one, gold in zip(completions, completion)]"
    )
    settings = {
        "metrics": ["exact_match", "judge.py:letters"],
        "max_tokens": 30,
        "sets": {"two": tiny.jsonl("two.jsonl", rows[1:])},
    }
    found = easylaunch.evaluate(
        models / "chat", {"data": {"eval_path": tiny.jsonl("held.jsonl", rows)}, "eval": settings}
    )
    expected = {"replies/exact_match": 2 / 3, "replies/letters": len(answers["hi"]), "replies/exact_match/two": 1}
    assert {key: value for key, value in found.items() if key.startswith("replies/")} == pytest.approx(expected)


def test_a_run_on_text_scores_a_file_of_prompts_and_stays_a_run_on_text():
    prompts = tiny.jsonl("prompts.jsonl", [{"prompt": "The ", "size": 4}])
    settings = {"metrics": [lambda completion_ids, size: [len(completion_ids[0]) + size[0]]], "max_tokens": 3}
    result = tiny.train(data={"eval_fraction": None}, eval=settings | {"prompts": prompts}, train={"steps": 1})
    assert result.metrics["eval/replies/lambda"] == 3 + 4
    assert "chat_tokens" not in tiny.record() and not list(Path("run").rglob("*.jinja"))


def test_a_fraction_never_scores_a_row_that_was_trained_on():
    """The dropped rows make the same fraction of all the prompts a longer stretch. A bad answer is no reference."""
    from easylaunch.evaluation.replies import held_out_prompts

    rows = [{"prompt": f"q{n}", "completion": "a", "label": 10 <= n < 20} for n in range(21)]
    data = {"type": "chat", "path": tiny.jsonl("rows.jsonl", rows), "eval_fraction": 0.2}
    config = tiny.config(data=data, eval={"metrics": ["exact_match"], "max_tokens": 4})
    prompts = held_out_prompts(config.data, easylaunch.Context(config, tiny.QUIET, training=False))
    assert [one.columns["prompt"] for one in prompts] == ["q19"]


@pytest.mark.parametrize(("row", "expected"), [({}, False), ({"segments": (16,)}, True)])
def test_a_users_mixer_shares_a_row_among_questions_only_if_it_trains_on_packed_rows(row, expected):
    from easylaunch.build.model import build_model
    from easylaunch.evaluation.live import _isolates_segments

    context = easylaunch.Context(tiny.config(), tiny.QUIET, row=row)
    context.layout = build_model(context)
    assert _isolates_segments(context)
    context.config = tiny.config(model={"mixer": tiny.Component()})
    assert _isolates_segments(context) == expected


def test_packed_likelihoods_are_those_of_each_texts_logits(models):
    import jax

    from easylaunch.generation.likelihood import Continuation, Likelihoods
    from easylaunch.generation.loading import _opened, _weights
    from easylaunch.generation.model_ref import find

    draw = np.random.default_rng(0)
    texts = draw.integers(0, 256, (3, 40))
    with _opened(find(str(models / "wild"), None), tiny.QUIET) as (context, compiler), jax.set_mesh(context.mesh):
        weights = _weights(context, None, by_layer=False)
        log_probs = np.asarray(jax.jit(lambda own: jax.nn.log_softmax(context.layout.model(own)(texts)))(weights))
        continuations, expected = [], []
        for row, end, length in [(0, 2, 1), (0, 40, 39), (1, 17, 3), (1, 17, 1), (2, 30, 1), (2, 9, 0)]:
            for last in (texts[row, end - 1], log_probs[row, end - 2].argmax()):
                ids, own = [*texts[row, : end - 1], last], log_probs[row, end - 1 - length : end - 1]
                targets = np.array(ids[end - length :], int)
                continuations.append(Continuation(ids, length))
                expected.append((own[np.arange(length), targets].sum(), (own.argmax(-1) == targets).all()))
        found = Likelihoods(compiler, context.layout, packs=True)(continuations, weights, 400, lambda _: None)
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-5)


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ("eval/piqa/acc_norm", "max"),
        ("eval/wikitext/word_perplexity", "min"),
        ("eval/loss/acc", "min"),
        ("eval/glossary/acc", "max"),
        ("eval/reward_bench/perplexity", "min"),
        ("eval/z_loss/layer_0", "min"),
        ("eval/replies/judge", None),
    ],
)
def test_a_metrics_name_says_which_way_is_better(metric, mode):
    assert usual_mode(metric) == mode
