"""Reward SmolLM2-135M-Instruct for right sums in a set form, with GRPO and LoRA. Give your own with --data.path."""

from easylaunch import GRPO, AdamW, Config, Linear, Logging, Lora, Prompts, Train, Transformer

config = Config(
    model=Transformer(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Prompts(path="examples://prompts.jsonl", eval_fraction=0.1, max_completion_length=16),
    objective=GRPO(rewards=(r"pattern=^\d+ \+ \d+ = \d+$", "final_number"), num_generations=8),
    lora=Lora(rank=16),
    optimizer=AdamW(lr=3e-4, weight_decay=0),
    scheduler=Linear(min_lr_factor=0),
    train=Train(steps=12, batch_size=2),
    log=Logging(every=1),
)
