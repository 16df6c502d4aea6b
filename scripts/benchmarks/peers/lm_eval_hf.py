"""Scores one task with lm-eval's transformers back end. It skips listing lm-eval's own tasks, as easylaunch does."""

import json
import sys

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

folder, task, max_length, batch_size = sys.argv[1:]
model = HFLM(folder, device="cpu", dtype="float32", max_length=int(max_length), batch_size=int(batch_size))
manager = TaskManager(include_defaults=False)
results = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0, log_samples=False)
[scores] = results["results"].values()
print("\n" + json.dumps({key: value for key, value in scores.items() if key.endswith(",none") and "stderr" not in key}))
