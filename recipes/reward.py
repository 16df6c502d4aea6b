"""Make a reward model of SmolLM2-135M-Instruct, with LoRA. Give your own pairs with --data.path."""

from easylaunch import AdamW, Config, Linear, Logging, Lora, Preference, Reward, Train, Transformer

config = Config(
    model=Transformer(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Preference(path="examples://pairs.jsonl", eval_fraction=0.2),
    objective=Reward(),
    lora=Lora(rank=16),
    optimizer=AdamW(lr=5e-4, weight_decay=0),
    scheduler=Linear(min_lr_factor=0),
    train=Train(epochs=2, batch_size=4),
    log=Logging(every=1),
)
