"""Distil SmolLM2-360M-Instruct into the 135M model, with LoRA. Give your own chats with --data.path."""

from easylaunch import AdamW, Chat, Config, Distill, Linear, Logging, Lora, Train, Transformer

config = Config(
    model=Transformer(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Chat(path="examples://chats.jsonl", eval_fraction=0.2),
    objective=Distill(teacher="HuggingFaceTB/SmolLM2-360M-Instruct"),
    lora=Lora(rank=16),
    optimizer=AdamW(lr=2e-4, weight_decay=0),
    scheduler=Linear(min_lr_factor=0),
    train=Train(epochs=3, batch_size=2),
    log=Logging(every=1),
)
