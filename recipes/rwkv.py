"""A small RWKV on Python's documentation, in a few minutes on a CPU."""

from easylaunch import RWKV, AdamW, Config, Cosine, Eval, Logging, Samples, Text, Train

config = Config(
    model=RWKV(hidden_size=128, num_hidden_layers=3),
    data=Text(path="pydoc://topics", seq_len=128, eval_fraction=0.05),
    optimizer=AdamW(lr=4e-3),
    scheduler=Cosine(warmup_steps=20),
    train=Train(steps=500, batch_size=8),
    eval=Eval(every=250),
    log=Logging(every=25),
    hooks={"samples": Samples(prompts=("The ",))},
)
