"""A vision-language model that names a shape and its colour, in a few minutes on a CPU."""

from easylaunch import Chat, Config, Eval, Linear, Logging, Muon, Train, VisionLanguage

config = Config(
    model=VisionLanguage(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        vision_hidden_size=64,
        vision_num_hidden_layers=2,
        vision_num_attention_heads=2,
        image_size=32,
        patch_size=8,
    ),
    data=Chat(path="drawn://shapes", chat_template="plain", seq_len=64, packing=False, eval_fraction=0.05),
    optimizer=Muon(lr=3e-3),
    scheduler=Linear(warmup_steps=20, decay_ratio=0.5, min_lr_factor=0),
    train=Train(steps=800, batch_size=32),
    eval=Eval(every=200),
    log=Logging(every=50),
)
