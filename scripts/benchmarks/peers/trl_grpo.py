"""The peer: TRL's GRPOTrainer with LoRA. The arguments are the model, the prompts, a reward's file, and settings."""

import json
import runpy
import sys
from typing import Any

import datasets
import peft
import torch
import trl


class Reporting(trl.GRPOTrainer):
    def log(self, *_: Any, **__: Any) -> None:
        length = self._metrics["train"]["completions/mean_length"][-1]
        print(json.dumps({"step": self.state.global_step, "train/reply_length": length}), flush=True)


model, prompts, reward, settings = sys.argv[1:]
usual = {"gradient_checkpointing": False, "bf16": torch.cuda.is_available(), "logging_steps": 1}
quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
Reporting(
    model,
    runpy.run_path(reward)["spread"],
    trl.GRPOConfig("trl", model_init_kwargs={"dtype": "float32"}, **usual | quiet | json.loads(settings)),
    train_dataset=datasets.Dataset.from_json(prompts, cache_dir="datasets"),
    peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
).train()
