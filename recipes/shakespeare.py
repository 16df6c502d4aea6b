"""A byte-level model of Shakespeare, on nanoGPT's budget for a CPU. It needs the text: add --data.path."""

from easylaunch import Config, Eval, Linear, Logging, Muon, Text, Train, Transformer

config = Config(
    model=Transformer(
        hidden_size=128,
        intermediate_size=332,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=True,
        qk_norm=True,
    ),
    data=Text(seq_len=64, eval_fraction=0.1),
    optimizer=Muon(lr=6e-3),
    scheduler=Linear(warmup_steps=20, decay_ratio=0.8, min_lr_factor=0),
    train=Train(steps=1000, batch_size=24),
    eval=Eval(every=250),
    log=Logging(every=50),
)
