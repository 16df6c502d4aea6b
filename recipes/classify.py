"""Make a classifier of SmolLM2-135M-Instruct, with LoRA. Give your own labelled texts with --data.path."""

from easylaunch import AdamW, Classify, Config, Labelled, Linear, Logging, Lora, Train, Transformer

config = Config(
    model=Transformer(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Labelled(path="examples://tickets.jsonl", eval_fraction=0.2),
    objective=Classify(),
    lora=Lora(rank=16),
    optimizer=AdamW(lr=1e-3, weight_decay=0),
    scheduler=Linear(min_lr_factor=0),
    train=Train(epochs=5, batch_size=8),
    log=Logging(every=1),
)
