"""A diffusion transformer that inverts, flips or recolours a picture as it is told, in a few minutes on a CPU."""

from easylaunch import Config, Eval, ImagePairs, ImageTransformer, Linear, Logging, Muon, Samples, Train

config = Config(
    model=ImageTransformer(image_size=32, patch_size=4, hidden_size=96, num_hidden_layers=2, num_attention_heads=2),
    data=ImagePairs(path="drawn://edits", eval_fraction=0.03),
    optimizer=Muon(lr=4e-3),
    scheduler=Linear(warmup_steps=20, decay_ratio=0.5, min_lr_factor=0),
    train=Train(steps=1500, batch_size=16),
    eval=Eval(every=500),
    log=Logging(every=50),
    hooks={"samples": Samples(every=500)},
)
