"""Teach SmolLM2-135M-Instruct from good and bad answers, with KTO and LoRA. Give your own with --data.path."""

from easylaunch import KTO, AdamW, Config, Linear, Logging, Lora, Train, Transformer, Unpaired

config = Config(
    model=Transformer(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Unpaired(path="examples://unpaired.jsonl", eval_fraction=0.2),
    objective=KTO(beta=0.1),
    lora=Lora(rank=16),
    optimizer=AdamW(lr=1e-4, weight_decay=0),
    scheduler=Linear(min_lr_factor=0),
    train=Train(epochs=2, batch_size=4),
    log=Logging(every=1),
)
