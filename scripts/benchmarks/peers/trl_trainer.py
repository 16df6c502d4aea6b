"""The peer: TRL's SFTTrainer with LoRA. The arguments are the model, the chats, and SFTConfig's settings as JSON."""

import json
import sys
from typing import Any

import datasets
import peft
import torch
import trl


class Counting(trl.SFTTrainer):
    trained = 0

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        self.trained += int((inputs["labels"] != -100).sum())
        return super().training_step(model, inputs, *others, **options)

    def log(self, *_: Any, **__: Any) -> None:
        print(json.dumps({"step": self.state.global_step, "train/tokens": self.trained}), flush=True)


model, chats, settings = sys.argv[1:]
usual = {"gradient_checkpointing": False, "bf16": torch.cuda.is_available(), "max_length": 512, "logging_steps": 1}
quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
Counting(
    model,
    trl.SFTConfig("trl", model_init_kwargs={"dtype": "float32"}, **usual | quiet | json.loads(settings)),
    train_dataset=datasets.Dataset.from_json(chats, cache_dir="datasets"),
    peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
).train()
