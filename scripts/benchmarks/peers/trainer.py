"""The peer: transformers' Trainer on the benchmark model, with its defaults for speed and our optimizer settings."""

import json
import sys
from typing import Any

import torch
import transformers

from benchmarks.cases import CASES, STEPS, WARM_UP


class Announce(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1 or state.global_step % WARM_UP == 0:
            line = {"step": state.global_step}
            if torch.cuda.is_available():
                torch.cuda.synchronize()
                line["memory/device_gib"] = torch.cuda.max_memory_allocated() / 2**30
            print(json.dumps(line), flush=True)


case = CASES[sys.argv[1]]
batch_size, seq_len = case.batch_size, case.seq_len
shape = transformers.AutoConfig.for_model(case.family, **case.shape, max_position_embeddings=seq_len, use_cache=False)
rows = [
    {"input_ids": ids, "labels": ids} for ids in torch.randint(case.shape["vocab_size"], (STEPS * batch_size, seq_len))
]
is_compiled = "--compile" in sys.argv
micro_batches = max(case.peer_micro_batches // (2 if is_compiled else 1), 1)
arguments = transformers.TrainingArguments(
    "trainer",
    max_steps=STEPS,
    per_device_train_batch_size=batch_size // micro_batches,
    gradient_accumulation_steps=micro_batches,
    learning_rate=3e-4,
    adam_beta2=0.95,
    weight_decay=0.1,
    lr_scheduler_type="cosine",
    bf16=torch.cuda.is_available(),
    torch_compile=is_compiled,
    logging_steps=WARM_UP,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
with torch.device(arguments.device):
    model = transformers.AutoModelForCausalLM.from_config(shape)
if case.experts:
    model.config.output_router_logits = True  # This turns on its balance loss.
    model.set_experts_implementation("eager" if "--eager-experts" in sys.argv else "grouped_mm")
if "--fp8" in sys.argv:
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Announce()]).train()
