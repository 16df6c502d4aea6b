"""Task files for lm-eval, with their data, since no data set downloads in the tests."""

import json
import random
from pathlib import Path

import yaml

WORDS = ["red", "green", "blue", "🎉", "one", "two", "three", "cat", "dog"]


def write_task(folder, name, rows, **settings):
    data = Path(folder, f"{name}.jsonl").absolute()
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(data), "train": str(data)}}
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "fewshot_split": "train",
    }
    data.with_suffix(".yaml").write_text(yaml.safe_dump(task | settings))
    return str(data.with_suffix(".yaml"))


def metrics(*names):
    return [{"metric": name} for name in names]


def of_each_kind(folder, continue_text):
    """`continue_text(prompt)` is the model's greedy continuation, which makes some of the answers right."""
    draw = random.Random(0)

    def words(least, most):
        return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    questions = [{"q": words(1, 14), "choices": [words(1, 3) for _ in range(3)], "a": n % 3} for n in range(9)]
    choice = {"output_type": "multiple_choice", "doc_to_text": "{{q}}:", "doc_to_target": "a"}
    choice["metric_list"] = metrics("acc", "acc_norm", "brier_score")
    prompts = [words(1, 9) + ":" for _ in range(6)]
    answers = [{"q": one, "a": continue_text(one) if n % 2 else "no"} for n, one in enumerate(prompts)]
    answering = {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "target_delimiter": ""}
    generation = {"until": ["\n", "e"], "max_gen_toks": 6, "do_sample": False}
    return [
        write_task(folder, "words", questions, **choice, doc_to_choice="choices"),
        write_task(folder, "letters", questions, **choice, doc_to_choice=["A", "B", "C"]),
        write_task(
            folder, "last", answers, output_type="loglikelihood", **answering, metric_list=metrics("acc", "perplexity")
        ),
        write_task(
            folder,
            "reply",
            answers,
            output_type="generate_until",
            **answering,
            generation_kwargs=generation,
            metric_list=metrics("exact_match"),
        ),
        write_task(
            folder,
            "prose",
            [{"text": words(2, 60)} for _ in range(4)],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="{{text}}",
            num_fewshot=0,
            metric_list=metrics("bits_per_byte", "byte_perplexity"),
        ),
    ]


def by_lm_eval(model, files, **options):
    """The scores that lm-eval's own entry point gives, by our keys."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, tasks=files, task_manager=manager, bootstrap_iters=0, **options)["results"]
    return {
        f"{task}/{key.removesuffix(',none')}": value
        for task, found in results.items()
        for key, value in found.items()
        if key.endswith(",none") and "stderr" not in key
    }
